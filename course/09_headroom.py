# %% [markdown]
# # Lesson 9: Spending the headroom
#
# Memory that you save is worth only what you buy with it. So far our GPT has always fitted; now we
# push it until it crashes. In about 35 minutes you will:
#
# - read an out-of-memory error, in its short form and its long one;
# - profile the very program that crashed;
# - find the largest batch and the largest model that fit, with the spike and without.
#
# At a batch of 32 the step's peak was about a quarter of a core. **Predict** before you run the
# next two cells: does a batch of 144 fit?

# %%
import jax

import tpumem
from tpumem import size
from tpucourse import check, given, gpt, head, hints, progress, tpu_mesh

step, *arguments = gpt.program(gpt.Config(batch=144))
too_large = tpumem.profile(step, *arguments, cycles=False)
tpumem.plot(too_large)

# %% [markdown]
# ## The error
#
# It does not. Without `tpumem` you would have learned that from an exception, on the first call of
# your jitted step. It comes from the compiler, before anything runs, so we can provoke the real one
# here by compiling in plain JAX.
#
# **Predict:** will the message tell you which array is to blame?

# %% tags=["demonstration"]
try:
    with jax.set_mesh(tpu_mesh()):
        step.lower(*arguments).compile()
except jax.errors.JaxRuntimeError as error:
    print(error)
    crash = tpumem.load(error)

print("\nneeded", size(crash.needed_bytes), "of", size(crash.capacity_bytes))
print("buffers listed:", len(crash.buffers))

# %% [markdown]
# It gives two totals and nothing else. Its G means GiB, and despite the words "HLO temporaries" the
# first figure counts arguments and outputs too. The second settles a rule of thumb: the compiler
# allows 15.48 GiB of a v3 core's memory. People quote less, because any other arrays that they keep
# on the device come out of the same amount. In that case the error comes at run time, and begins
# "Attempting to allocate" or "Attempting to reserve".
#
# ### Exercise: read the error
#
# `message` is the error from another program. By how many GiB is that program too large?

# %%
message = given("over-by")
print(message)

### BEGIN SOLUTION
read = tpumem.load(message)
over_gib = (read.needed_bytes - read.capacity_bytes) / 2**30
### END SOLUTION

# %%
check("over-by", over_gib)

# %%
hints("over-by")

# %% [markdown]
# Older compilers say much more, and theirs is the form that you will find in most bug reports. This
# is the start of what jax 0.7.2 prints for our head at a batch of 160, with its longest lines cut
# short. Every part of the first entry should look familiar by now. `tpumem.load` reads such a
# paste, however it was mangled on the way.

# %% tags=["demonstration"]
pasted = """
Ran out of memory in memory space hbm. Used 16.05G of 15.48G hbm. Exceeded hbm capacity by 578.27M.

Total hbm usage >= 16.56G:
    reserved        530.01M
    program          15.40G
    arguments       665.88M

  Largest program allocations in hbm:

  1. Size: 15.39G
     Operator: op_name="jit(loss)/jvp(bsh,hkv->bskv)/dot_general"
     Shape: f32[160,2048,1,12608]{1,3,0,2:T(8,128)}
     Unpadded size: 15.39G
     XLA label: all-reduce = all-reduce(convolution_bitcast_fusion), channel_id=1, ...
     Allocation type: HLO temp
"""
tpumem.plot(tpumem.load(pasted))

# %% [markdown]
# ## Profile the crash
#
# It used to be said that a crashed run cannot be profiled, since a profiler records a program as it
# runs. But the picture at the top of this lesson is such a profile. The compiler plans every buffer
# first, and only then finds that the plan is too large. `tpumem.profile` keeps the plan, so there
# is a whole curve to diagnose, where the error had two numbers.

# %% tags=["demonstration"]
diagnosis = tpumem.diagnose(too_large)
print("fits:", too_large.fits, "  over by:", size(diagnosis.over_bytes))
print("largest buffer:", too_large.peak_buffers[0].shape.brief)
print(diagnosis.remedies[0])

# %% [markdown]
# ### Exercise: make it fit
#
# An evaluation script wants the loss of *each* example, for 256 examples at once, and it crashes.
# No gradient is needed. Return an array of shape `[batch]`, whose entry `i` is `head.loss` of
# example `i`.
#
# **Budget:** 3.08 GiB of temporaries, for batch 256, sequence 2048, hidden 1024, vocab 50432.


# %%
def example_losses(h, w, targets):
    ### BEGIN SOLUTION
    return jax.lax.map(lambda one: head.loss(one[0][None], w, one[1][None]), (h, targets))
    ### END SOLUTION


# %%
check("evaluate-many", example_losses)

# %%
hints("evaluate-many")

# %% [markdown]
# ## The largest batch
#
# When a compile takes seconds and a failure costs nothing, you can search. `tpumem.largest` takes a
# function from a size to a program, that is, to a function and its arguments. It compiles a few
# sizes, follows the curve through them, and stops when it has one that fits next to one that does
# not. The search starts at `low` and goes in multiples of `step`. What must fit is `needed_bytes`,
# the peak with its fragmentation, and a `budget` in bytes takes the place of the core's capacity.
#
# **Predict:** how many times larger can the batch be without the spike?

# %% tags=["demonstration"]
lean_loss = tpumem.unstack(head.loss, in_axes=(0, None, 0))
losses = {"with the spike": head.loss, "unstacked": lean_loss}


def largest(size_name, loss, **where):
    return tpumem.largest(lambda n: gpt.program(gpt.Config(**{size_name: n}), loss), **where)


batches = {name: largest("batch", loss, low=96, step=16) for name, loss in losses.items()}
print(batches["with the spike"], "\n")
print({name: found.value for name, found in batches.items()})
print(f"{batches['unstacked'].value / batches['with the spike'].value:.1f}× the batch")

# %% [markdown]
# That is 4.2× the batch, more than the fall in the peak that lesson 1 found. The weights take the
# same room at any batch, so what counts here is the memory that each further example adds, and most
# of that was its logits.
#
# The rows marked *rematerialized* are near the limit. There the compiler chooses by itself to
# compute a few results again rather than keep them, as `jax.checkpoint` does at your request.
#
# ### Exercise: the largest batch
#
# `build(batch)` gives the head at other sizes, with its arguments. You share the core with other
# arrays, and may use only `budget` bytes of it. What is the largest batch that you can have?

# %%
build, budget = given("largest-batch")
print("budget:", size(budget))

### BEGIN SOLUTION
largest_batch = tpumem.largest(build, budget=budget).value
### END SOLUTION

# %%
check("largest-batch", largest_batch)

# %%
hints("largest-batch")

# %% [markdown]
# ## The largest model
#
# The rule of thumb promises more: that without the spike, the *model* can be three times larger. We
# keep the batch at 32 and the 12 layers, and search for the largest hidden size.
#
# **Predict**, remembering what the logits do and do not grow with.

# %% tags=["demonstration"]
widths = {name: largest("hidden", loss, low=5120, step=256) for name, loss in losses.items()}
counts = {name: gpt.parameters(gpt.Config(hidden=found.value)) for name, found in widths.items()}

for name, found in widths.items():
    print(f"{name:15} hidden {found.value}, {counts[name] / 1e9:.2f} billion parameters")
print(f"{counts['unstacked'] / counts['with the spike']:.2f}× the model")
tpumem.plot(*[found.profile for found in widths.values()], labels=list(widths), highlight=False)

# %% [markdown]
# Not at all: 1.00× the model. The logits have no hidden axis, so the spike stays the same size
# while everything else grows past it. You can still see it in the left picture, between the two
# loops, but the peak is now in the backward pass, on top of a floor of weights and optimizer state.
# The rule of thumb holds only for a model whose spike is still its highest point when it runs out
# of memory.
#
# ## Recap
#
# - A compile-time error gives the total and the capacity, and in older versions the largest
#   buffers.
# - A program that does not fit still has a whole profile.
# - Search for the largest size by compiling, not by crashing.
# - A fix buys more of whatever the removed buffer grew with, and little of anything else.
#
# **To take away.** The logits grow with the vocabulary too. Find the largest `vocab` that fits with
# the spike and without, in steps of 4096. Predict the ratio first. What sets the limit once the
# spike is gone? Then try `layers`.

# %%
progress(9)
