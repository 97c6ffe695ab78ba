# %% [markdown]
# # Lesson 14: Shard the state
#
# Llama 3 8B takes 16 bytes a parameter before it sees a token, and no trick with activations
# touches that. But eight devices need not each hold a copy. In about 55 minutes you will:
#
# - go from data parallelism to ZeRO-1 to FSDP, and say what each holds and sends;
# - write the last two by hand, collective by collective;
# - get the same from the compiler, and catch it doing something else.
#
# **Predict:** ZeRO-1 holds far less than data parallelism. How much more does it send?

# %%
import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import tpumem
from tpumem import size
from tpucourse import check, cpu_mesh, diagrams, given, hints, large_machine, llama
from tpucourse import progress, show_source, training

diagrams.shardings()

# %% tags=["parameters"]
device = large_machine()  # or the name of eight GPUs, such as "h100-8"

# %% [markdown]
# ## Three ways to hold a model
#
# In all three, each device works on its own examples. Under plain *data parallelism* each also
# holds everything else, and all make the very same update. *ZeRO-1* gives each device a part of the
# update to make, and so it needs only that part of Adam's moments. *FSDP*, fully sharded data
# parallelism, splits the weights and gradients too, and borrows a layer's weights as it needs them.
#
# ### Exercise: three ways, on paper
#
# The job in `job` trains in float32 with Adam. Under each way, how many bytes of weights, gradients
# and moments does one device hold? Leave out the one layer that FSDP has borrowed. Answer as
# `{"data parallel": ..., "zero-1": ..., "fsdp": ...}`.

# %%
job = given("bytes-by-strategy")
print(job)

### BEGIN SOLUTION
whole, part = job["parameters"], job["parameters"] / job["devices"]
held = {"data parallel": 16 * whole, "zero-1": 8 * whole + 8 * part, "fsdp": 16 * part}
### END SOLUTION

# %%
check("bytes-by-strategy", held)

# %%
hints("bytes-by-strategy")

# %% [markdown]
# ## An all-reduce has two halves
#
# A *reduce-scatter*, `jax.lax.psum_scatter`, sums an array over the devices, and leaves each with
# only its own rows of the sum. An *all-gather* joins everybody's rows. One after the other they
# make an all-reduce, and that is how a network does one. Here four devices each start with 8 rows.
# `tiled=True` splits or joins along an axis that is there, and does not remove or add one.


# %% tags=["demonstration"]
@partial(jax.shard_map, mesh=cpu_mesh(data=4), in_specs=P("data"), out_specs=P("data"))
def in_two_halves(x):
    mine = jax.lax.psum_scatter(x, "data", tiled=True)
    joined = jax.lax.all_gather(mine, "data", tiled=True)
    print("each device has", x.shape, "then", mine.shape, "then", joined.shape)
    return joined == jax.lax.psum(x, "data")


print("equal to an all-reduce:", jax.jit(in_two_halves)(jnp.arange(96).reshape(32, 3)).all())

# %% [markdown]
# Take an array of `B` bytes and `n` devices. A device has one part in `n` already, so it must send,
# or be sent, the rest. The course's *traffic* is a simpler count, the bytes of each result.
#
# | Collective | Over each device's link | Counted as traffic |
# |---|---|---|
# | all-gather | `B (n − 1) / n` | `B` |
# | reduce-scatter | `B (n − 1) / n` | `B / n` |
# | all-reduce | `2 B (n − 1) / n` | `B` |
#
# So the update can go *between* the two halves, where each device has only its own rows. Then
# ZeRO-1 sends exactly what data parallelism does.
#
# ### Exercise: ZeRO-1 by hand
#
# Write one device's part of the update; the check runs it under `shard_map`, on 8 devices along the
# axis `"data"`. `weights` is whole, `[rows, columns]`. So is `grads`, but it comes from this
# device's examples alone, and the update needs the sum over all. `mean` and `square` are this
# device's eighth of the rows. Return the whole new weights, and this device's new moments.
# `jax.lax.axis_index("data")` says which device this is.
#
# **Budget:** 1.25 GiB of traffic, for rows 16384, columns 16384.


# %%
def adam(weights, mean, square, grads):
    mean = 0.9 * mean + 0.1 * grads
    square = 0.999 * square + 0.001 * grads**2
    return weights - 0.001 * mean / (jnp.sqrt(square) + 1e-8), mean, square


def zero_one(weights, mean, square, grads):
    ### BEGIN SOLUTION
    rows = len(mean)
    mine = jax.lax.dynamic_slice_in_dim(weights, rows * jax.lax.axis_index("data"), rows)
    mine, mean, square = adam(mine, mean, square, jax.lax.psum_scatter(grads, "data", tiled=True))
    return jax.lax.all_gather(mine, "data", tiled=True), mean, square
    ### END SOLUTION


# %%
check("zero-one", zero_one)

# %%
hints("zero-one")

# %% [markdown]
# ## Borrow one layer at a time
#
# ZeRO-1 ends by gathering the weights, and holds them until the next update. FSDP puts that gather
# off until a layer is about to run, and drops the result straight afterwards. You need not write
# the reduce-scatter: it is the gradient of an all-gather, so JAX puts it in the backward pass.
#
# ### Exercise: FSDP by hand
#
# Again this is one device's part. `x` holds its own tokens. `weights` is `(up, down)`, of which it
# has `[layers, hidden / 8, mlp]` and `[layers, mlp / 8, hidden]`. The version below is right, but
# holds the whole model. Write one that never does, in the forward pass or in the backward pass.
#
# **Budget:** 3.00 GiB of temporaries and 18.00 GiB of traffic, for tokens 4096, layers 32, hidden
# 4096, mlp 8192.


# %%
def gather_first(weights, x):
    def layer(x, w):
        up, down = w
        return x + jax.nn.silu(x @ up) @ down, None

    whole = [jax.lax.all_gather(w, "data", axis=1, tiled=True) for w in weights]
    return jax.lax.scan(layer, x, whole)[0]


def fsdp_stack(weights, x):
    ### BEGIN SOLUTION
    @jax.checkpoint  # with the gather inside, or its result would be saved for every layer
    def layer(x, w):
        up, down = (jax.lax.all_gather(part, "data", tiled=True) for part in w)
        return x + jax.nn.silu(x @ up) @ down, None

    return jax.lax.scan(layer, x, weights)[0]
    ### END SOLUTION


# %%
check("fsdp-by-hand", fsdp_stack)

# %%
hints("fsdp-by-hand")

# %% [markdown]
# ## Let the compiler write them
#
# Under `jit` you write no collective. You say how each argument is sharded, and the compiler works
# out the rest, so one step serves for all three. `training.split` shards each array along its
# hidden axis, and `training.copied` leaves it whole. First the sums, for the 8B model on 8 devices,
# with one sequence of 2048 tokens each and a checkpoint on every layer.

# %%
config = llama.LLAMA_8B
model, opt_state, tokens, targets = training.shapes(config, batch=8, sequence=2048)
weights = training.total_bytes(model)

on_paper = {  # in whole models of float32: what is held, and the gathers and scatters
    "data parallel": (4, 1, 1),
    "ZeRO-1": (2 + 2 / 8, 1, 1),
    "FSDP": (4 / 8, 2, 1),
}
print(f"{'':14}      holds  over a link    traffic")
for name, (kept, gathers, scatters) in on_paper.items():
    traffic = 1 if name == "data parallel" else gathers + scatters / 8  # it has one all-reduce
    row = kept, (gathers + scatters) * 7 / 8, traffic
    print(f"{name:14}", *(f"{size(n * weights):>11}" for n in row))

# %% [markdown]
# Activations come on top of that. The new state must be sharded as the old one is, which
# `out_shardings` says. **Predict** which of the three rows will be furthest from its sum.

# %% tags=["demonstration", "nbval-ignore-output"]
mesh = tpumem.mesh(device, data=8)
copied = partial(training.copied, mesh=mesh)
split = partial(training.split, mesh=mesh, length=config.hidden)
batch = training.split((tokens, targets), mesh, length=8)


def report(name, state, wrap=jax.checkpoint, show=0):
    step = training.step_with(partial(llama.loss, wrap=wrap)).__wrapped__
    placed = *jax.tree.map(lambda x: x.sharding, state), None
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=placed)
    p = tpumem.profile(jitted, *state, *batch, cycles=False)
    cost = tpumem.cost(p)
    print(f"{name:14} needs {size(p.needed_bytes):>10}, traffic {size(cost.collective_bytes)}")
    for each in cost.collectives[:show]:
        arrays = [array.brief for array in each.op.shape.elements or [each.op.shape]]
        arrays = arrays[-1:] if each.kind == "all-gather" else arrays  # a GPU lists its input too
        print(f"{each.messages:6} × {each.kind} of", *arrays[:3], "…" * (len(arrays) > 3))


print(f"Compiled for {device}:")
report("data parallel", (copied(model), copied(opt_state)))
report("ZeRO-1", (copied(model), split(opt_state)))
report("FSDP", (split(model), split(opt_state)), show=3)

# %% [markdown]
# ## Explain the gap
#
# Data parallelism is as we said. ZeRO-1 may need *less* than its sum: the compiler sees that only a
# device's own part of each gradient is used, and can drop the rest layer by layer. That is known as
# ZeRO-2. And if its traffic is nearly twice the sum, your compiler did a whole all-reduce and then
# sliced it, as the CPU's does, in place of a reduce-scatter.
#
# Now read the shapes under FSDP. If they start with `[8,2048`, they are the whole batch's
# activations, and this is not FSDP at all. A product of `x`, split by examples, with a weight,
# split along `hidden`, needs one of them to give way. We meant the weight to be gathered. But we
# never said so, and the compiler is as free to split `x` along `hidden` too, and all-reduce every
# result. That is lesson 5's tensor parallelism, by accident.
#
# So say it. One constraint on each layer's input is enough. **Predict** which shapes travel now.

# %%
show_source(training.pinned)


# %% tags=["demonstration", "nbval-ignore-output"]
def recomputed(layer):
    return jax.checkpoint(training.pinned(layer))


print(f"Compiled for {device}:")
report("FSDP, pinned", (split(model), split(opt_state)), recomputed, show=3)

# %% [markdown]
# Now it is weights and their gradients that travel, once or twice for each of the 32 layers. What
# is held above the 14.96 GiB on paper comes from the layers' inputs, the logits, and the largest
# thing that has to be borrowed whole, the head's matrix. They are not all live at once. The traffic
# is near its sum: under it, since the embedding and the head are not gathered twice; or on a cpu-8
# over it, by that same all-reduce.
#
# In plain JAX, the collectives are in the text of the compiled program, and a sharding tells you
# one device's share of a shape. Here is the toy model, on CPU devices.

# %% tags=["demonstration", "nbval-ignore-output"]
with jax.set_mesh(cpu_mesh(data=8)):
    toy = training.fsdp_shapes(cpu_mesh(data=8), llama.TOY, batch=8, sequence=16)
    compiled = training.step_with(training.fsdp_loss).lower(*toy).compile()

gate = toy[0].blocks.mlp.gate.kernel.get_value()
print("gate is", gate.shape, "and a device holds", gate.sharding.shard_shape(gate.shape))
print(Counter(re.findall(r" (all-\w+|reduce-scatter)\(", compiled.as_text())))

# %% [markdown]
# ### Exercise: enough work to hide the traffic
#
# A device can fetch the next layer's weights while it computes this one's. That hides FSDP's
# traffic, if the computing takes at least as long. Say that a step does 6 FLOPs for each parameter
# and token. Weights are gathered in bfloat16, going forward and again going back, and gradients are
# summed in float32. With the speeds in `rates`, how many tokens must each device have in a step?

# %%
rates = given("hide-the-traffic")
print(rates)

### BEGIN SOLUTION
over_the_link = (2 + 2 + 4) * (rates["devices"] - 1) / rates["devices"]  # bytes a parameter
least_tokens = over_the_link / rates["link_bytes_a_second"] * rates["flops_a_second"] / 6
### END SOLUTION

# %%
check("hide-the-traffic", least_tokens)

# %%
hints("hide-the-traffic")

# %% [markdown]
# ## Recap
#
# - An all-reduce is a reduce-scatter and an all-gather. ZeRO-1 updates between them, for nothing.
# - FSDP divides all 16 bytes by the devices, and sends half as much again.
# - A gathered weight is an activation: unless it is under a checkpoint, it is saved.
# - Shardings of arguments leave the compiler a choice. Pin the activations, and read the shapes of
#   the collectives.

# %%
progress(14)

# %% [markdown]
# **To take away.** Lesson 12 said that gradient accumulation costs only a second gradient. Estimate
# what it does to FSDP's traffic, for 32 sequences in 4 microbatches. Then compile it, with
# `training.fsdp_shapes` and `tpumem.rewrite`. What does that mean for the last exercise's answer?

# %% tags=["solution", "nbval-ignore-output"]
step = training.step_with(partial(llama.loss, wrap=recomputed))
arguments = training.fsdp_shapes(mesh, config, batch=32, sequence=2048)

print(f"Compiled for {device}:")
for name, fn in {"one batch": step, "4 microbatches": tpumem.rewrite(step, microbatches=4)}.items():
    p = tpumem.profile(fn, *arguments, cycles=False)
    print(
        f"{name:15} needs {size(p.needed_bytes)}, traffic {size(tpumem.cost(p).collective_bytes)}"
    )

# %% [markdown] tags=["solution"]
# Every microbatch borrows every layer again, so the traffic grows about fourfold, for the same
# FLOPs. The tokens that must hide it are those of one *microbatch*. Under FSDP, then, recompute
# first, and accumulate only for what is left. The second gradient matters less here, since it is
# split like the first.

# %% [markdown]
# ## Further reading
#
# - [ZeRO: Memory Optimizations Toward Training Trillion Parameter
#   Models](https://arxiv.org/abs/1910.02054), by Rajbhandari and others. Its third stage is FSDP.
# - [How to Parallelize a Transformer for
#   Training](https://jax-ml.github.io/scaling-book/training/): when to add tensor parallelism.
# - [Manual parallelism with `shard_map`](https://docs.jax.dev/en/latest/notebooks/shard_map.html),
#   from JAX: each collective, with pictures.
