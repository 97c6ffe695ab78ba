# %% [markdown]
# # Lesson 1: A first spike
#
# You are training a GPT on a TPU v3-8, a machine with eight cores. A slightly larger model
# crashes for lack of memory, and yet the weights take only a small part of it. Where does the
# rest go? In about 30 minutes you will:
#
# - get a memory profile of a training step, with no TPU attached;
# - read its peak against the capacity of a core;
# - find the one buffer that sets the peak, and remove it.
#
# **Predict** before you run the next two cells: during one training step, is the memory in use
# roughly level, a hill, or something else?

# %%
import numpy as np

import tpumem
from tpumem import size
from tpucourse import check, given, gpt, head, hints, progress

step, state, tokens, targets = gpt.program()
before = tpumem.profile(step, state, tokens, targets, cycles=False)
tpumem.plot(before)

# %% [markdown]
# ## What you are looking at
#
# The height is the memory in use on **one** core. That memory is called HBM, for high-bandwidth
# memory. The eight cores run the same program, each on its own share of the arrays, so one
# picture stands for them all. The horizontal axis is not time. It is *program order*: the
# compiler turns your function into a list of operations, or *ops*, and a *position* is a place in
# that list. A loop appears once, however often it runs.
#
# Nothing was run to draw this. Before a TPU program starts, its compiler has already given every
# array a place in memory, called a *buffer*. `tpumem.profile` calls that real compiler and reads
# its plan, so we call these figures **compiled**. (`cycles=False` skips the compiler's time
# estimates, which are slow to make. Lesson 7 uses them.) The arguments hold no data at all, only a
# shape and a *sharding*, which says how an array is split over the cores.

# %%
print(gpt.FULL)
print(f"{gpt.parameters() / 1e6:.0f} million parameters\n")

weights = state["params"]["unembed"]
print(type(weights).__name__, weights.shape, "is split as", weights.sharding.spec)
print("so one core holds", weights.sharding.shard_shape(weights.shape))

# %% [markdown]
# ## Peak and capacity
#
# A step runs only if its *peak*, the highest point of the curve, is below the *capacity* of a
# core. Engineers quote 14.5 to 15 GB as what a v3 core really holds, since whatever else you keep
# on the device comes out of the same memory. We count as the compiler does, in powers of 1024:
# a MiB is 1024² bytes and a GiB is 1024³.
#
# **Predict:** the arguments are the weights and the optimizer's two running averages of each
# weight's gradient. What share of the peak are they: most, half, or a tenth?

# %%
arguments = sum(b.bytes for b in before.live_at(0) if b.kind == "argument")

print("capacity ", size(before.capacity_bytes))
print("peak     ", size(before.peak_bytes), "at position", before.peak_position)
print("arguments", size(arguments), f"or {arguments / before.peak_bytes:.0%} of the peak")
print("fits     ", before.fits)

# %% [markdown]
# The model itself is 9% of the peak. The rest is *temporaries*: values that the step makes, uses
# and throws away. That is why counting parameters tells you so little about whether a run fits.
#
# ### Exercise: room to spare
#
# A colleague trains the same kind of model at other sizes, and `run` is the profile of their step.
# How many bytes of a core are still free at its peak? Replace the `...` with your answer, then run
# the check below it. The hints open one at a time.

# %%
run = given("headroom")

### BEGIN SOLUTION
headroom_bytes = run.capacity_bytes - run.peak_bytes
### END SOLUTION

# %%
check("headroom", headroom_bytes)

# %%
hints("headroom")

# %% [markdown]
# ## Memory is spiky
#
# The curve is a plain sequence, `before.curve`, with a number of bytes for each position. So you
# can ask it questions. The median tells you how much memory a typical op has around it.
#
# **Predict:** at what share of its positions does the step use even half of its peak?

# %%
curve = np.array(before.curve)

print("median         ", size(np.median(curve)))
print("peak           ", size(curve.max()))
print("above half peak", f"{np.mean(curve > curve.max() / 2):.0%} of {len(curve)} positions")

# %% [markdown]
# Only 7% of the positions come anywhere near the peak. A short, tall stretch like this is a
# *spike*. It is good news, in a way. If the curve were level, making room would mean shrinking
# everything. With a spike, one change in one place may do it.
#
# ### Exercise: how spiky?
#
# How many times higher than its median is the peak of your colleague's `run`?

# %%
### BEGIN SOLUTION
spikiness = run.peak_bytes / np.median(run.curve)
### END SOLUTION

# %%
check("spikiness", spikiness)

# %%
hints("spikiness")

# %% [markdown]
# ## What is in the spike?
#
# A buffer is *live* from the op that writes it to the last op that reads it, and the curve is the
# sum of the live buffers. The viewer stacks them up. Click on the spike to list what is live there,
# then click the largest buffer to pin its card. In Python, `before.live_at(position)` gives the
# same list, the largest first, and `before.peak_buffers` is that list at the peak.
#
# **Predict:** is the spike many middling buffers, or one large one?

# %% tags=["demonstration"]
tpumem.viewer(before)

# %%
for buffer in before.live_at(before.peak_position)[:4]:
    print(f"{size(buffer.bytes):>10}  {buffer.shape.brief:24}", end="")
    print(f"{buffer.opcode:12}{buffer.source.brief}")

# %% [markdown]
# One buffer is 3.08 GiB of the 4.07 GiB. Its shape, `f32[32,2048,1,12608]`, says that it holds
# 32-bit floats: for each of 32 examples and 2048 tokens, a score for each of this core's 12,608
# words. These scores are the *logits*, made by the model's last layer, its *head*. The op that
# leaves them there is an `all-reduce`, which adds up an array across cores. Older profiles call it
# a **CrossReplicaSum**. Lesson 5 takes it apart, and the other rows can wait too.
#
# ### Exercise: what is in the spike?
#
# Give the sizes of the axes of the largest buffer at the peak of `run`. A buffer's `shape.dims`
# holds them as a tuple.

# %%
### BEGIN SOLUTION
spike_dims = run.live_at(run.peak_position)[0].shape.dims
### END SOLUTION

# %%
check("largest-buffer", spike_dims)

# %%
hints("largest-buffer")

# %% [markdown]
# ## Remove it
#
# The head is the function `head.loss(h, w, targets)`. It adds up a loss over the examples, and no
# example needs another's logits. So why make all 32 sets at once? `tpumem.unstack` turns a function
# of a batch into a loop over that batch. `in_axes` names the batch axis of each argument: `h` and
# `targets` have it first, and the weights `w` have none.
#
# **Predict:** the logits will be 32 times smaller. How many times lower will the peak be?

# %% tags=["demonstration"]
lean_loss = tpumem.unstack(head.loss, in_axes=(0, None, 0))

after = tpumem.profile(*gpt.program(loss=lean_loss), cycles=False)
print(tpumem.compare(before, after))
tpumem.plot(before, after, labels=["whole batch", "unstacked"])

# %% [markdown]
# The spike is gone, and the peak is 2.9× lower, not 32 times. A peak falls only as far as the next
# highest point, which here is in the backward pass. And even that much needs a model whose
# attention already works through the batch one example at a time, as ours does.
#
# A leaner program is no use if it learns something else. The same code runs at toy size on eight
# CPU devices, which stand in for the cores. The task is to count: each token is the one before
# it, plus one.

# %% tags=["demonstration"]
import matplotlib.pyplot as plt

whole, unstacked = gpt.train(gpt.TOY), gpt.train(gpt.TOY, loss=lean_loss)
print("same loss at every step:", np.allclose(whole, unstacked, rtol=1e-3))

plt.figure(figsize=(6, 2.5), layout="constrained")
plt.plot(whole, label="whole batch", linewidth=5, alpha=0.4)
plt.plot(unstacked, label="unstacked", color="black")
plt.gca().set(xlabel="step", ylabel="loss", title="Measured on 8 CPU devices, at toy size")
plt.legend()
plt.show()

# %% [markdown]
# ### Exercise: two at a time
#
# One example at a time is not the only choice: `unstack` also takes `chunk`, the number of examples
# in a slice. Make a version of `head.loss` that takes two at a time. This check runs your function
# against the original, compiles it for the v3-8 with its gradient, and draws its memory against a
# budget.
#
# **Budget:** 525.3 MiB of temporaries, for batch 32, sequence 2048, hidden 1024, vocab 50432.

# %%
### BEGIN SOLUTION
loss_in_pairs = tpumem.unstack(head.loss, in_axes=(0, None, 0), chunk=2)
### END SOLUTION

# %%
check("two-at-a-time", loss_in_pairs)

# %%
hints("two-at-a-time")

# %% [markdown]
# ## Recap
#
# - The compiler plans every buffer before a program runs, so a profile needs no TPU.
# - The peak decides whether a step fits, and it is mostly temporaries.
# - Here one buffer, the logits of the whole batch, makes a spike.
# - Unstacking the batch removes it, and the peak falls to the next highest point.
#
# **To take away.** `gpt.program(gpt.Config(batch=64))` is the step at another batch size. From two
# profiles, work out the largest batch that fits with the spike, then compile it to see whether you
# were right. Is `peak_bytes` a straight line in the batch size? What does `fits` say one step on?

# %%
progress(1)
