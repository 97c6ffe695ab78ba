# %% [markdown]
# # Lesson 10: Many ideas, quickly
#
# Somebody hands you a speech recognizer that you have never seen. It fits a v3-8, just, and they
# want it to need less than half of that memory. Nobody will tell you where the waste is. In about
# 45 minutes you will:
#
# - try several ideas at once, and let the figures choose among them;
# - find three different causes of waste, and remove each;
# - leave with a routine for your own code.
#
# **Predict** before you run the next two cells: from what you have seen in this course, what might
# a model's memory be wasted on? Write down three things.

# %% tags=["nbval-ignore-output"]
import jax
import jax.numpy as jnp
import numpy as np
from IPython.display import display

import tpumem
from tpumem import size
from tpucourse import check, given, hints, listener, machine, progress, show_source

mesh = tpumem.mesh(machine(), data=8)
state, frames, words = listener.shapes(mesh)
as_it_is = tpumem.profile(listener.step, state, frames, words, cycles=False)
tpumem.viewer(as_it_is)

# %% [markdown]
# ## Meet the model
#
# The listener takes *frames*, a vector for each moment of a recording, and passes them through a
# stack of layers. It then scores every word at every moment. Its mesh has one axis, `data`. This is
# plain *data parallelism*: each core holds all the weights and an eighth of the batch. The step
# returns a new `state`, which is the weights and three running averages of the same shapes.

# %%
print(listener.SIZES)
for part in [
    listener.block,
    listener.encode,
    listener.transcript_loss,
    listener.loss,
    listener.step,
]:
    display(show_source(part))

# %% [markdown]
# Always start in the same place, with the buffers that are live at the peak. Read each shape
# against the sizes above, remembering that a core has 16 of the 128 examples.
#
# **Predict** from the code: which array is the largest, and which has an axis for the layers?

# %% tags=["nbval-ignore-output"]
print(f"Compiled for a {machine()}:")
for b in as_it_is.peak_buffers[:4]:
    print(
        f"{size(b.bytes):>10}  {b.shape.brief:24} {b.kind:10} {b.source.brief if b.source else ''}"
    )

print()
for kind in ["temporary", "argument", "output"]:
    print(f"{size(sum(b.bytes for b in as_it_is.peak_buffers if b.kind == kind)):>10}  {kind}")

# %% [markdown]
# **Recorded** for a v3-8:
#
# ```text
#   4.00 GiB  f32[16,1024,65536]       temporary  listener.py:28
#   2.25 GiB  bf16[18,16,1024,4096]    temporary  listener.py:23
#   1.12 GiB  pred[18,16,1024,4096]    temporary  listener.py:18
#  576.0 MiB  bf16[18,16,1024,1024]    temporary  listener.py:23
#   7.94 GiB  temporary
#   3.31 GiB  argument
#   3.25 GiB  output
# ```
#
# The TPU's compiler keeps what only a matrix product will read as `bf16`. The CPU's keeps `f32`,
# and holds the scores several times over.
#
# No single buffer is the problem, so no single fix will do. Before you work on a cause, size it up:
# its bytes at the peak are the most that removing it can save.
#
# ### Exercise: size up a cause
#
# Three of the recorded buffers are residuals that the loop over layers has stacked up, a slice for
# each layer. The team's next model has the sizes in `planned`, on the same mesh. On paper, work out
# how many bytes those three will take on one core of a v3-8.

# %%
planned = given("stacked-on-paper")
print(planned)

### BEGIN SOLUTION
narrow = planned["depth"] * planned["batch"] // 8 * planned["time"] * planned["width"]
wide = 4 * narrow
stacked_bytes = 2 * wide + 1 * wide + 2 * narrow  # bf16, pred and bf16
### END SOLUTION

# %%
check("stacked-on-paper", stacked_bytes)

# %%
hints("stacked-on-paper")

# %% [markdown]
# ## Sweep
#
# Most ideas fail, and you cannot tell which by thinking. What counts is how cheaply you can try
# one. `tpumem.sweep` takes versions of a function and compiles them side by side. It also runs each
# on small arrays, to see whether its results still equal the first one's. Here are four ideas from
# a meeting, each a new loss for the same step, and one of them has a mistake in it.
#
# **Predict** which of them save memory, and which change the answer.


# %%
def step_with(loss):
    def step(state, frames, words):
        value, grads = jax.value_and_grad(loss)(state["params"], frames, words)
        return listener.descend(state, grads), value

    return step


def in_bfloat16(params, frames, words):
    params, frames = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, frames))
    return listener.loss(params, frames, words).astype(jnp.float32)


ideas = {
    "as it is": listener.loss,
    "checkpoint it all": jax.checkpoint(listener.loss),
    "bfloat16": in_bfloat16,
    "unstack it all": tpumem.unstack(listener.loss, (None, 0, 0), chunk=4, batch_shards=8),
    "half the time": lambda params, frames, words: listener.loss(params, frames[:, ::2], words),
}

# %% tags=["demonstration", "nbval-ignore-output"]
rng = np.random.default_rng(0)
*described, tiny_words = listener.shapes(mesh, batch=64, time=4, width=8, depth=2, vocab=16)
tiny = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), described)

steps = {name: step_with(loss) for name, loss in ideas.items()}
small = (*tiny, rng.integers(16, size=tiny_words.shape))
tried = tpumem.sweep(steps, state, frames, words, cycles=False, check=small)
print(tried)
tried.plot()

# %% [markdown]
# **Recorded** for a v3-8:
#
# ```text
# variant                 peak  temporaries  fits    network
# as it is           14.50 GiB     7.94 GiB  yes   832.0 MiB
# checkpoint it all  14.56 GiB     8.00 GiB  yes   832.0 MiB
# bfloat16           12.50 GiB     5.94 GiB  yes   416.0 MiB
# unstack it all      8.13 GiB     1.56 GiB  yes    2.50 GiB
# ```
#
# With no cycle estimates, your table ranks the ideas by their FLOPs, the bytes that they move to
# and from memory, and their traffic.
#
# The failure is one row, and the rest went on. A checkpoint around everything saves nothing, since
# the backward pass then makes all the same buffers again. `bfloat16` saves some memory, and its
# results are a little off, as rounding to 16 bits must make them. That is no bug, and most large
# models are trained so, but it is a decision about the model. Unstacking the whole model, known as
# *gradient accumulation*, saves the most. It also sums the gradients across cores on every trip, so
# it sends three or four times as much. And on a v3-8 none of the four gets under half.
#
# ## Three causes, three fixes
#
# Aimed fixes can save as much as the blanket one, without its traffic. Take the causes one at a
# time: each check compiles only its own part, and draws its curve. All three also hold you to a
# budget for traffic. As in lesson 8, on a cpu-8 only the all-gathers count, since its compiler
# leaves a gradient's sum across cores inside any loop.
#
# ### Exercise: a lean encoder
#
# Write a version of `listener.encode` that keeps far less for the backward pass. You may use
# `listener.block`.
#
# **Budget:** 2.12 GiB of temporaries and 1.62 GiB of traffic, for batch 128, time 1024, width 1024,
# depth 18, vocab 65536. On a cpu-8: 3.00 GiB of temporaries and 256.0 MiB of all-gathers.


# %%
def lean_encode(layers, frames):
    ### BEGIN SOLUTION
    block = jax.checkpoint(listener.block)
    return jax.lax.scan(lambda x, layer: (block(x, layer), None), frames, layers)[0]
    ### END SOLUTION


# %%
check("lean-encoder", lean_encode)

# %%
hints("lean-encoder")

# %% [markdown]
# ### Exercise: a lean output layer
#
# Now make a lean `listener.transcript_loss(out, heard, words)`. Size it up before you write it: one
# example at a time is not enough here, and the check holds you to that on either compiler. And
# remember how the batch is laid out: with `batch_shards`, `chunk` counts the examples of each
# shard.
#
# **Budget:** 320.0 MiB of temporaries and 1.62 GiB of traffic, for batch 128, time 1024, width
# 1024, depth 18, vocab 65536. On a cpu-8: 1.50 GiB of temporaries and 256.0 MiB of all-gathers.


# %%
def lean_transcript_loss(out, heard, words):
    ### BEGIN SOLUTION
    # Time is not split over the cores, so each can slice it without gathering anything.
    return tpumem.unstack(listener.transcript_loss, (None, 1, 1), chunk=16)(out, heard, words)
    ### END SOLUTION


# %%
check("lean-scores", lean_transcript_loss)

# %%
hints("lean-scores")

# %% [markdown]
# ### Exercise: the whole step, under budget
#
# Make `lean_step(state, frames, words)`, which returns what `listener.step` returns. You may use
# `step_with`. This time the budget is on the whole peak, and your two fixes are not enough to meet
# it. The third cause is yours to find.
#
# **Budget:** 6.19 GiB at the peak and 1.62 GiB of traffic, for batch 128, time 1024, width 1024,
# depth 18, vocab 65536. On a cpu-8: 7.00 GiB at the peak and 256.0 MiB of all-gathers.


# %%
### BEGIN SOLUTION
def lean_loss(params, frames, words):
    return lean_transcript_loss(params["out"], lean_encode(params["layers"], frames), words)


lean_step = jax.jit(step_with(lean_loss), donate_argnums=0)
### END SOLUTION

# %%
check("under-budget", lean_step)

# %%
hints("under-budget")

# %% [markdown]
# ## Your own code
#
# Finish the last exercise before you read on.
#
# You did by hand what `tpumem.diagnose` tries to do from the profile alone. Compare its advice with
# what you found. Each estimate is for that one change on its own, and is no more than an estimate:
# compile to find out.

# %% tags=["demonstration", "nbval-ignore-output"]
for remedy in tpumem.diagnose(as_it_is).remedies:
    print("-", remedy, "\n")

# %% [markdown]
# The routine is the same for any program:
#
# 1. **Get a profile.** From code, `tpumem.profile(step, *args, device="v5e-1")` or `"cpu"`, or
#    shard the arguments over a `tpumem.mesh`.
#    `jax.eval_shape(init)` describes a model's state without making
#    it. From a TensorBoard folder or a pasted error, `tpumem.load`.
# 2. **Read the peak.** Name every axis of its largest buffers, and ask why each is still live.
# 3. **Sweep a few ideas**, with a check of values and an eye on traffic.
# 4. **Keep the best, and profile again.** The peak will have moved.
#
# Two tools go further. `tpumem run train.py` profiles a script with no change to it, and
# `tpumem.fit(step, *args, budget=...)` searches for the loops and checkpoints that you have just
# written by hand. Part two, from lesson 11, takes the routine to a real model.
#
# ## Recap
#
# - A new model wastes memory in old ways: whole-batch logits, stacked residuals, and a floor that
#   is higher than it need be.
# - Size up a cause before you work on it.
# - Try ideas side by side, and let a failure be a row in a table.
# - A smaller peak counts only with the same values and a time that you can accept.

# %%
progress(10)

# %% [markdown]
# **To take away.** More than half of what `lean_step` needs is the state, and every core holds the
# same copy. Split the three running averages over `data`, by changing the shardings in `state`, and
# see what that does to the peak and to the traffic. If the traffic leaps, look for a collective
# inside a loop. Sharding the optimizer state is known as *ZeRO*, and sharding the weights as well
# as *FSDP*, for fully sharded data parallelism. Then put a step of your own through the four points
# above.

# %% tags=["solution", "nbval-ignore-output"]
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def split(x):  # along its second axis, which is a multiple of 8 in every weight
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P(None, "data")))


split_state = jax.tree.map(split, state) | {"params": state["params"]}
print(f"Compiled for a {machine()}:")
for name, start in [("copies", state), ("split", split_state)]:
    # The new state must be sharded as the old one is, or it cannot take its memory.
    placed = jax.tree.map(lambda x: x.sharding, start), None
    jitted = jax.jit(step_with(lean_loss), donate_argnums=0, out_shardings=placed)
    p = tpumem.profile(jitted, start, frames, words, cycles=False)
    cost = tpumem.cost(p)
    print(f"{name:7} peak {size(p.peak_bytes)}, traffic {size(cost.collective_bytes)}", end=", ")
    print(f"most of it in {cost.collectives[0].messages} × {cost.collectives[0].kind}")

# %% [markdown] tags=["solution"]
# **Recorded** for a v3-8:
#
# ```text
# copies  peak 5.52 GiB, traffic 832.0 MiB
# split   peak 2.60 GiB, traffic 17.38 GiB
# ```
#
# Each core now keeps an eighth of the three averages, and the peak falls by about half. But the
# traffic leaps: that much can only come from a collective on every trip of a loop. On a cpu-8 you
# can see it in both rows, where the output layer's gradient is summed across cores for each slice.
# A loop inside `shard_map`, with one `psum` after it, leaves no compiler that choice.

# %% [markdown]
# ## Further reading
#
# - [How to Parallelize a Transformer for
#   Training](https://jax-ml.github.io/scaling-book/training/), under "Fully-Sharded Data
#   Parallelism".
# - [Gradient checkpointing](https://docs.jax.dev/en/latest/gradient-checkpointing.html), from JAX:
#   policies that keep some residuals and make the rest again.
