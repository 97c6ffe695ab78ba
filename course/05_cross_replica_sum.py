# %% [markdown]
# # Lesson 5: The CrossReplicaSum spike
#
# An engineer opens a memory profile, and at the top of the spike finds this:
#
#     CrossReplicaSum   F32[32,2048,1,12608][1,3,0,2]
#
# There is no such name in their code, and no array of that shape. In about 40 minutes you will
# work back from that line to:
#
# - the line of Python that it came from, and the meaning of every number in it;
# - the cores that take part, and the sharding that makes them;
# - whether the sum is to blame for the memory at all.
#
# **Predict** before you run the next two cells: which of those numbers, if any, say which cores
# take part?

# %%
import jax
import jax.numpy as jnp
from jax.lax import with_sharding_constraint
from jax.sharding import PartitionSpec as P

import tpumem
from tpumem import size
from tpucourse import check, cpu_mesh, given, head, hints, progress, recorded, show_source
from tpucourse.notebook.explorers import mesh_explorer

step = recorded("gpt")  # the GPT step of lesson 1, compiled for a v3-8
tpumem.viewer(step)

# %% [markdown]
# ## From the buffer to the line
#
# Click the spike in the viewer, then its largest buffer. The card tells you which op wrote it and
# which op reads it last. The compiler also remembers where each op came from: a line of Python,
# and a *scope*, the path of JAX transformations and names that leads to that line. `diagnose` finds
# the spike for you, and hands over the same facts as data.

# %%
spike = tpumem.diagnose(step).spike
logits = spike.buffer

print("shape ", logits.shape)
print("size  ", size(logits.bytes))
print("op    ", logits.opcode, "which old profiles call", spike.collective.old_name)
print("scope ", logits.scope)
print("source", logits.source.brief)

# %%
show_source(head.loss)

# %% [markdown]
# The scope reads from the outside in: in the jitted `train_step`, in the forward half (`jvp`) of
# the part named `head`, a matrix product (`dot_general`). So the line is the `einsum`, which
# multiplies each token's hidden vector by the weights to score every word. It says nothing about
# adding across cores. The compiler put that in, and we will see why.
#
# ## Name every axis
#
# This line is all we need, so from here on we compile the head alone, with its gradient. The eight
# cores form a *mesh*, a grid with named axes: 2 along `hidden` and 4 along `vocab`. A rule of thumb
# says that the 2048 in the shape is the hidden size. The way to name an axis is to change one size
# and see which number moves.
#
# **Predict:** what does the shape become when the hidden size is halved?

# %% tags=["demonstration"]
mesh = tpumem.mesh("v3-8", hidden=2, vocab=4)


def profile_head(mesh, loss=head.loss, **sizes):
    with_gradient = jax.value_and_grad(loss, argnums=(0, 1))
    return tpumem.profile(with_gradient, *head.shapes(mesh, **sizes), cycles=False)


usual = profile_head(mesh)
print(f"{'as in the GPT':20}", usual.peak_buffers[0].shape.brief)
for change in [{"hidden": 512}, {"sequence": 1024}, {"batch": 24}, {"vocab": 40_000}]:
    print(f"{change!s:20}", profile_head(mesh, **change).peak_buffers[0].shape.brief)

# %% [markdown]
# The rule of thumb is wrong. Logits have no hidden axis, since the product sums it away, and 2048
# is the length of the sequence. The 32 is the batch. The last two axes are the vocabulary: its
# 50,432 words are stored as 4 *shards* of 12,608, and a profile shows one core, which holds 1 of
# those 4 shards. So the spike grows with the batch, the sequence and the vocabulary, but not with
# the hidden size or the number of layers.
#
# ### Exercise: from a shape to a model
#
# `mystery` is the profile of this head at other sizes, on another mesh, perhaps of another TPU.
# `dict(mystery.mesh)` gives the size of each mesh axis. Work out the whole model's sizes, as
# `{"batch": ..., "sequence": ..., "vocab": ...}`.

# %%
mystery = given("name-the-axes")
print(mystery.device.name, dict(mystery.mesh))

### BEGIN SOLUTION
batch, sequence, _, words = mystery.peak_buffers[0].shape.dims
model_sizes = {"batch": batch, "sequence": sequence, "vocab": words * dict(mystery.mesh)["vocab"]}
### END SOLUTION

# %%
check("name-the-axes", model_sizes)

# %%
hints("name-the-axes")

# %% [markdown]
# ## Why there is a sum
#
# A `PartitionSpec`, `P` for short, says for each axis of an array which mesh axis it is split over,
# or `None`. Both `h` and `w` have their hidden axis split in two, and that is the axis that the
# product sums over. So a core can add up only half of the terms of each logit. Two cores hold the
# two halves, and must add them together. Here is that on small arrays, by hand.

# %% tags=["demonstration"]
for name, array in zip(["h", "w"], head.shapes(mesh), strict=False):
    print(name, array.shape, array.sharding.spec, "->", array.sharding.shard_shape(array.shape))

h, w, _ = jax.device_get(head.example(cpu_mesh(), hidden=32))
first_core = jnp.einsum("bsh,hkv->bskv", h[..., :16], w[:16])
second_core = jnp.einsum("bsh,hkv->bskv", h[..., 16:], w[16:])
whole = jnp.einsum("bsh,hkv->bskv", h, w)

print("\nhalf of the terms, all of the shape:", first_core.shape == whole.shape)
print("the two add up to the logits:", jnp.allclose(first_core + second_core, whole, atol=0.05))

# %% [markdown]
# Each partial result is as large as the finished one, and all of it must cross the network. An op
# in which cores exchange data is a *collective*. In an `all-reduce`, every core of a *replica
# group* gives an array and gets back the sum. Another rule of thumb says that `[1,3,0,2]` lists the
# cores of that group. We can test that too, by laying out the mesh the other way round.
#
# **Predict:** with the mesh axes swapped, will `{1,3,0,2}` change?

# %% tags=["demonstration"]
swapped = tpumem.mesh("v3-8", vocab=4, hidden=2)

for p in [usual, profile_head(swapped)]:
    found = tpumem.diagnose(p).spike
    print(dict(p.mesh), found.buffer.shape, "cores", found.collective.listed)

# %% [markdown]
# The cores changed and `{1,3,0,2}` did not. It is the *layout* of lesson 3, the order of the four
# axes in memory. The cores are in the op's replica groups, and they are pairs: those that differ
# only in their place along `hidden`. The explorer draws the groups of each collective on the mesh.
# Pick the other collectives too, and see along which axis they run.

# %% tags=["demonstration"]
mesh_explorer(usual)

# %% [markdown]
# ### Exercise: who sums with whom?
#
# Give the replica groups of the sum that makes the spike in `mystery`, as a list of lists of cores,
# and the bytes that each core gives to it, as a pair. Try to work the groups out from its mesh
# before you look them up: cores are numbered row by row, with the last mesh axis counting fastest.

# %%
### BEGIN SOLUTION
spike_sum = tpumem.diagnose(mystery).spike.collective
groups_and_bytes = spike_sum.groups, spike_sum.bytes
### END SOLUTION

# %%
check("spike-cores", groups_and_bytes)

# %%
hints("spike-cores")

# %% [markdown]
# ## The other sums
#
# The words are split as well, so anything that runs over the whole vocabulary needs a collective
# along `vocab`: the largest logit, the sum of exponentials, the target's logit, and the gradient
# for `h`.
#
# **Predict:** four collectives against one. Which side moves more bytes?

# %% tags=["demonstration"]
for c in tpumem.diagnose(usual).collectives:
    print(f"{size(c.bytes):>10}  {c.kind} of {c.shape.brief:22} along {c.mesh_axes}")

# %% [markdown]
# It is not close: 3.08 GiB against 128.0 MiB and three crumbs. The three small ones move a single
# value for each token, because each core first reduces its own words. That is the pattern to aim
# for, and lesson 8 does.
#
# ### Exercise: the other sums
#
# How many bytes do the collectives along the `vocab` axis of `mystery` add up to?

# %%
### BEGIN SOLUTION
along_vocab = [c for c in tpumem.diagnose(mystery).collectives if c.mesh_axes == ("vocab",)]
vocab_bytes = sum(c.bytes for c in along_vocab)
### END SOLUTION

# %%
check("vocab-traffic", vocab_bytes)

# %%
hints("vocab-traffic")

# %% [markdown]
# ## Is the sum to blame?
#
# A profile names a buffer after the op that last wrote it, which makes the CrossReplicaSum look
# guilty. You now know enough to remove it. `with_sharding_constraint(x, spec)` tells the compiler
# to have `x` sharded as `spec` at that point, and to move data if it must.
#
# ### Exercise: a head with no CrossReplicaSum of logits
#
# Reshard `h` and `w` so that each core can finish its logits alone, then call `head.loss`. The
# budget is on *traffic*, the bytes in collectives. **Predict** what your memory curve will look
# like before the check draws it.
#
# **Budget:** 1.03 GiB of traffic, for batch 32, sequence 2048, hidden 1024, vocab 50432.


# %%
def gathered_loss(h, w, targets):
    ### BEGIN SOLUTION
    h = with_sharding_constraint(h, P())
    w = with_sharding_constraint(w, P(None, "vocab", None))
    return head.loss(h, w, targets)
    ### END SOLUTION


# %%
check("no-cross-replica-sum", gathered_loss)

# %%
hints("no-cross-replica-sum")

# %% [markdown]
# Did your curve lose its spike? To see why, follow the bytes of the original spike. Buffers
# with the same `storage` take turns in the same memory, each op overwriting the last one's result
# *in place*.

# %% tags=["demonstration"]
for b in usual.buffers:
    if b.storage == usual.peak_buffers[0].storage:
        print(f"positions {b.start} to {b.end}: {size(b.bytes)} written by {b.name}")

last_reader = next(op for op in usual.ops if op.name == usual.peak_buffers[0].last_user)
print("last read by", last_reader.scope)

# %% [markdown]
# The matrix product (the compiler calls it a convolution) makes the buffer, and the sum adds not
# one byte to it. It then stays live until the backward pass, marked `transpose`, has read it. The
# CrossReplicaSum is where the *traffic* is. The *memory* is there because the logits of the whole
# batch exist at once, and that is what the next lesson changes.
#
# ## Recap
#
# - A buffer leads to its op, and an op to its scope and source line.
# - A shape in a profile is one core's share. Name an axis by changing one size.
# - Splitting the axis that a product sums over costs an all-reduce of the product's result.
# - `{1,3,0,2}` is the layout. The cores are in the replica groups.
# - The op named at a spike need not be its cause.
#
# **To take away.** There are four ways to give the eight cores to `hidden` and `vocab`: 1 and 8,
# 2 and 4, 4 and 2, 8 and 1. Work out the size of the logits on one core for each, then check with
# `profile_head`. Which mesh does not fit once the batch is 48? Which needs no large sum at all?

# %%
progress(5)
