# %% [markdown]
# # Lesson 13: Long sequences
#
# Every activation grows with the number of tokens, but one grows with the square of the sequence:
# attention has a score for each pair of tokens. No microbatch helps, since one sequence is already
# too much. In about 55 minutes you will:
#
# - see the scores take over, and work out how long a sequence can be;
# - write attention in blocks, and a softmax that never sees a whole row;
# - use a flash kernel, and size the cache that serving a model needs.
#
# **Predict:** a step has 16,384 tokens. Does it matter whether they are 16 sequences or one?

# %%
from functools import partial

import jax
import jax.numpy as jnp

import tpumem
from tpumem import size
from tpucourse import check, diagrams, given, hints, large_machine, llama
from tpucourse import progress, show_source, training

diagrams.scores()

# %% tags=["parameters"]
device = large_machine()  # or a GPU's name, such as "h100-8"

# %% [markdown]
# ## The square
#
# This is the Llama's attention. Each token's *query* is held against the *key* of every token up to
# itself, which gives the scores. A softmax turns each row of them into weights, and the result is
# the *values*, mixed by those weights.

# %%
show_source(llama.attention)

# %% [markdown]
# Put a checkpoint on each of the 3B model's layers. On paper, the step then holds every layer's
# input, and the scores of just one layer, `[batch, heads, sequence, sequence]`. We keep the number
# of tokens fixed, so that only the scores change.

# %%
config, lengths = llama.LLAMA_3B, [1024, 4096, 16_384]
print("On paper, the layers' inputs:", size(4 * config.layers * 16_384 * config.hidden))
for sequence in lengths:
    print(f"scores of {16_384 // sequence:2} × {sequence:5}: ", end="")
    print(size(4 * 16_384 * config.heads * sequence))

# %% [markdown]
# Now the gradient of the layers, compiled. **Predict** how many arrays of the scores' size are live
# at its peak.


# %% tags=["demonstration", "nbval-ignore-output"]
def profile(sequence, attend=llama.attention):
    def loss(model, tokens):
        return jnp.square(model(tokens, attend=attend, wrap=jax.checkpoint)).mean()

    model, _, tokens, _ = training.shapes(config, 16_384 // sequence, sequence)
    return tpumem.profile(jax.grad(loss), model, tokens, device=device, cycles=False)


profiles = [profile(sequence) for sequence in lengths]
print(f"Compiled for one device of {device}:")
for sequence, p in zip(lengths, profiles, strict=True):
    print(f"sequence {sequence:5}: {size(p.temp_bytes)} of temporaries")
for buffer in profiles[-1].peak_buffers[:5]:
    print(f"{size(buffer.bytes):>12}  {buffer.shape.brief}")
tpumem.plot(*profiles, labels=[f"{16_384 // n} × {n}" for n in lengths], highlight=False)

# %% [markdown]
# We counted 24.00 GiB for the longest, and the compiler holds that about three times over. The
# backward pass of a softmax reads the weights and their gradient, and writes the gradient of the
# scores. Your peak may well be in the forward pass, where the mask is built at full size beside the
# scores and their exponentials. Either way, count three.
#
# ### Exercise: the longest sequence, on paper
#
# The model in `run` trains on one sequence at a time, in float32, with a checkpoint on each layer.
# It has `room` bytes for the layers' inputs and for those three arrays. How long can the sequence
# be?

# %%
run = given("longest-sequence")
print(run)

### BEGIN SOLUTION
square, linear = 3 * 4 * run["heads"], 4 * run["layers"] * run["hidden"]
longest = int((-linear + (linear**2 + 4 * square * run["room"]) ** 0.5) / (2 * square))
### END SOLUTION

# %%
check("longest-sequence", longest)

# %%
hints("longest-sequence")

# %% [markdown]
# ## Blocks of queries
#
# A softmax runs along a row, and no row needs another. So the queries can be unstacked, as the
# examples were in lesson 6, while each block of them sees all of the keys and values. That is the
# middle of the diagram: the live scores go from sequence × sequence to block × sequence.
#
# ### Exercise: attention in blocks
#
# Write a function with the results and the gradients of `llama.attention`. Work out the block that
# the budget allows before you choose one, and take a power of two. Two things need care: the mask,
# and what the loop saves for the backward pass.
#
# **Budget:** 4.00 GiB of temporaries, for batch 2, sequence 32768, heads 4, width 128.


# %%
def blockwise_attention(q, k, v):  # each is [batch, sequence, heads, width]
    ### BEGIN SOLUTION
    block, sequence = min(512, q.shape[1]), q.shape[1]

    @jax.checkpoint
    def one(start):
        queries = jax.lax.dynamic_slice_in_dim(q, start, block, axis=1)
        scores = jnp.einsum("bsnd,btnd->bnst", queries, k) / q.shape[-1] ** 0.5
        is_visible = start + jnp.arange(block)[:, None] >= jnp.arange(sequence)
        weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        return jnp.einsum("bnst,btnd->bsnd", weights, v)

    blocks = jax.lax.map(one, jnp.arange(0, sequence, block))  # [blocks, batch, block, ...]
    return blocks.swapaxes(0, 1).reshape(q.shape)
    ### END SOLUTION


# %%
check("query-blocks", blockwise_attention)

# %%
hints("query-blocks")

# %% [markdown]
# Keep that function for lesson 15. Once it passes, `profile(16_384, blockwise_attention)` shows
# what it does for the whole model.
#
# ## Blocks of keys
#
# To cut along the keys is harder, since a softmax divides by a sum over the whole row, and first
# takes off the row's maximum so that nothing overflows. Neither is known until the last block. But
# a sum that was taken with one maximum can be put right for another. **Predict** the missing factor
# before you read the cell.

# %%
row = jnp.array([1.0, 3.0, 2.0, 6.0])
first, second = row[:2], row[2:]

so_far = jnp.exp(first - first.max()).sum()
top = jnp.maximum(first.max(), second.max())
total = so_far * jnp.exp(first.max() - top) + jnp.exp(second - top).sum()
print(f"in two parts: {total:.4f}   at once: {jnp.exp(row - row.max()).sum():.4f}")

# %% [markdown]
# ### Exercise: a softmax in pieces
#
# That is the *online softmax*. Here a few queries read a memory of 16 million keys, with no mask,
# no scale and no gradient. One query's row is already over the budget, so no block of queries will
# do. Loop over blocks of keys and values. Some scores are large enough to overflow an exponential.
#
# **Budget:** 32.0 MiB of temporaries, for queries 64, keys 16777216, width 64.


# %%
def read(q, k, v):  # q is [queries, width]; k and v are [keys, width]
    return jax.nn.softmax(q @ k.T) @ v


def lean_read(q, k, v):
    ### BEGIN SOLUTION
    def add(carry, block):
        (top, total, mixed), (keys, values) = carry, block
        scores = q @ keys.T
        new_top = jnp.maximum(top, scores.max(axis=1, keepdims=True))
        fade, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
        total = fade * total + weights.sum(axis=1, keepdims=True)
        return (new_top, total, fade * mixed + weights @ values), None

    start = jnp.full((len(q), 1), -jnp.inf), jnp.zeros((len(q), 1)), jnp.zeros_like(q)
    blocks = [x.reshape(-1, 8192, x.shape[1]) for x in (k, v)]
    _, total, mixed = jax.lax.scan(add, start, blocks)[0]
    return mixed / total
    ### END SOLUTION


# %%
check("online-softmax", lean_read)

# %%
hints("online-softmax")

# %% [markdown]
# ## A flash kernel
#
# *Flash attention* is your two loops, one inside the other, written as a *kernel*: a single op that
# is programmed by hand, and that the compiler does not look into. Its tile is small enough for the
# chip's own fast memory, so no score is ever written to HBM. That makes it quicker as well as
# leaner, which a loop in plain JAX is not.
#
# JAX ships one for the TPU, called splash attention. It wants the heads before the sequence, takes
# one example, and leaves the scale to you. With `interpret=True` it is turned into ordinary ops, so
# that we can check its values on any machine. On a TPU you would leave that out.

# %% tags=["demonstration"]
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def flash_attention(q, k, v):
    _, sequence, heads, width = q.shape
    mask = splash.MultiHeadMask([splash.CausalMask((sequence, sequence))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, interpret=True)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q / width**0.5, k, v))).swapaxes(1, 2)


with jax.default_device(jax.devices("cpu")[0]):
    small = jax.random.normal(jax.random.key(0), (3, 1, 256, 2, 128))
    error = jax.jit(flash_attention)(*small) - jax.jit(llama.attention)(*small)
print("equal on the CPU:", jnp.abs(error).max() < 1e-4)

# %% [markdown]
# An interpreted kernel's profile would say nothing about the real one's. But what it saves for the
# backward pass is the same either way, and JAX can list that.
#
# **Predict:** is `jax.nn.dot_product_attention`, as it comes, a flash kernel?

# %% tags=["demonstration"]
versions = {
    "llama.attention": llama.attention,
    "dot_product_attention": partial(jax.nn.dot_product_attention, is_causal=True),
    "flash_attention": flash_attention,
}
x = jax.ShapeDtypeStruct((1, 16_384, config.heads, 128), "float32")
for name, attend in versions.items():
    saved = training.saved(attend, x, x, x)
    largest = max(saved, key=training.total_bytes)
    print(f"{name:22} saves {size(training.total_bytes(saved)):>10}, the largest {largest}")

# %% [markdown]
# It is not, unless you ask: on an NVIDIA card, `implementation="cudnn"` picks that maker's kernel,
# for 16-bit inputs. The flash kernel saves its inputs, its result, and one log-sum-exp for each
# row. From that number the backward pass can make any tile of weights again, with no second search
# for the maximum. Nothing that it saves has the sequence twice.
#
# ## The KV cache
#
# A model that writes text makes one token at a time, so it has one query and no square. But that
# query needs the keys and values of every earlier token, in every layer. They are kept, in the *KV
# cache*. This is why a Llama has fewer heads of keys and values than of queries, which is called
# *grouped-query attention*: a group of query heads shares one.
#
# ### Exercise: size a KV cache
#
# The model in `job` is served from one device, with its weights and its cache in bfloat16. Each
# conversation has room for `context` tokens. How many conversations fit in the `budget` of bytes?

# %%
job = given("kv-cache")
print(job)

### BEGIN SOLUTION
narrow = job["hidden"] // job["heads"] * job["kv_heads"]
each = 2 * 2 * job["layers"] * job["context"] * narrow  # keys and values, at 2 bytes
conversations = (job["budget"] - 2 * job["parameters"]) // each
### END SOLUTION

# %%
check("kv-cache", conversations)

# %%
hints("kv-cache")

# %% [markdown]
# ## Recap
#
# - Scores take batch × heads × sequence² values, and the backward pass holds that three times.
# - Blocks of queries need only a loop, a checkpoint and the right mask.
# - Blocks of keys need a running maximum, and sums that are rescaled when it moves.
# - A flash kernel does both, and saves one number a row in place of the scores.
# - In serving, what grows is the KV cache: with the context, and with the number of users.

# %%
progress(13)

# %% [markdown]
# **To take away.** Your blockwise attention computes the crossed tiles of the diagram too, and then
# masks them. A block of queries needs only the keys up to its own end. Those differ in number from
# block to block, so the loop must be Python's. On paper, what share of the FLOPs is left with 8
# blocks? Compile the gradient, and see what has become of the memory.


# %% tags=["solution", "nbval-ignore-output"]
def triangular_attention(q, k, v, blocks=8):
    @jax.checkpoint
    def one(queries, keys, values):  # the queries are those of the last keys
        rows, columns = queries.shape[1], keys.shape[1]
        scores = jnp.einsum("bsnd,btnd->bnst", queries, keys) / q.shape[-1] ** 0.5
        is_visible = jnp.tri(rows, columns, columns - rows, dtype=bool)
        weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        return jnp.einsum("bnst,btnd->bsnd", weights, values)

    n = q.shape[1] // blocks
    ends = range(n, q.shape[1] + 1, n)
    return jnp.concatenate([one(q[:, e - n : e], k[:, :e], v[:, :e]) for e in ends], axis=1)


x = jax.ShapeDtypeStruct((1, 4096, config.heads, 128), "float32")
print(f"On paper, {sum(range(1, 9)) / 64:.2f} of the FLOPs. Compiled for one device of {device}:")
for name, attend in [("blocks", blockwise_attention), ("triangle", triangular_attention)]:
    gradient = jax.grad(lambda *qkv, attend=attend: jnp.square(attend(*qkv)).sum(), (0, 1, 2))
    p = tpumem.profile(gradient, x, x, x, device=device, cycles=False)
    print(f"{name:9} {tpumem.cost(p).flops / 1e9:4.0f} billion FLOPs, {size(p.temp_bytes)}")

# %% [markdown] tags=["solution"]
# The blocks meet 1, 2, and so on up to 8 blocks of keys: 36 tiles of 64, and nearer a half with
# more blocks. The price is lesson 6's. A Python loop is unrolled, so the compiler may hold several
# blocks at once, and the program takes longer to compile. A flash kernel skips those tiles inside
# its own loop, and pays neither.

# %% [markdown]
# ## Further reading
#
# - [Self-attention Does Not Need O(n²) Memory](https://arxiv.org/abs/2112.05682), by Rabe and
#   Staats: both loops, in JAX.
# - [FlashAttention](https://arxiv.org/abs/2205.14135), by Dao and others: why it is quicker too.
# - [All About Transformer Inference](https://jax-ml.github.io/scaling-book/inference/): the KV
#   cache, and what it does to the speed of serving.
