# %% [markdown]
# # Lesson 11: Count it on paper
#
# Part one removed a spike. Part two fits a real model, a Llama, and each lesson goes the same way:
# estimate on paper, compile, and explain the gap. In about 50 minutes you will:
#
# - add up a model's weights, gradients, optimizer state and activations;
# - hold that sum against a compiler, with `tpumem` and in plain JAX;
# - write mixed precision by hand, and see what it does and does not shrink.
#
# Llama 3.2 3B is 28 of the blocks below, between an embedding and a head. **Predict:** can it take
# one step of Adam, on a single sequence of 2048 tokens, in 80 GiB of memory?

# %%
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import tpumem
from tpumem import size
from tpucourse import check, diagrams, given, hints, large_machine, llama
from tpucourse import progress, show_source, training

diagrams.block()

# %% [markdown]
# The text of part two quotes only sums on paper, which hold everywhere. The cells print what your
# compiler makes of them, for the `device` below: eight large TPUs if you have the TPU's compiler,
# and otherwise a cpu-8. With the `gpu` extra installed you can name a GPU there, and you need not
# own one. Remember from lesson 9 that when a step is over a device's capacity, the compiler
# rematerializes by itself, which lowers the figure. The checks take no notice of `device`.

# %% tags=["parameters"]
device = large_machine()  # or "h100-8", or "a100-8"

# %% [markdown]
# ## Meet the model
#
# It is written in Flax NNX, where a module is a pytree of its weights, and so can go straight into
# `jax.grad`. This is the lower half of the diagram; `checkpoint_name` does nothing until lesson 12.
# The step is the usual one, and donates its state.

# %%
print(llama.LLAMA_3B)
show_source(llama.MLP.__call__)

# %%
show_source(training.step_with)

# %% [markdown]
# The very same code trains at a toy size. Here it learns to count.

# %% tags=["demonstration", "nbval-ignore-output"]
step = training.step_with(llama.loss)
toy = jax.jit(lambda: llama.Llama(llama.TOY, nnx.Rngs(0)))()
state = toy, training.OPTIMIZER.init(toy)
text = (jnp.arange(0, 64, 4)[:, None] + jnp.arange(13)) % 64

for n in range(31):
    *state, value = step(*state, text[:, :-1], text[:, 1:])
    if n % 10 == 0:
        print(f"step {n:2}: loss {value:.2f}")

# %% [markdown]
# ## The floor
#
# Attention gives each token a *query*, a *key* and a *value*, and cuts each into *heads*, which are
# `hidden / heads` wide. In each head, every query gets a *score* against every key, and takes a mix
# of the values by those scores. A Llama saves work by making only `kv_heads` heads of keys and
# values, which the query heads share.
#
# ### Exercise: count the parameters
#
# Work out the number of parameters of a Llama with the sizes in `planned`, from the diagram. The
# embedding has a vector for each word. The 3B model's head uses those same weights, which is called
# *tying* them, but this model's head has a matrix of its own. You may leave out the norms.

# %%
planned = given("count-parameters")
print(planned)

### BEGIN SOLUTION
hidden = planned["hidden"]
narrow = hidden // planned["heads"] * planned["kv_heads"]
each_block = 2 * hidden * hidden + 2 * hidden * narrow + 3 * hidden * planned["mlp"]
parameter_count = planned["layers"] * each_block + 2 * planned["vocab"] * hidden
### END SOLUTION

# %%
check("count-parameters", parameter_count)

# %%
hints("count-parameters")

# %% [markdown]
# In float32 each parameter takes 4 bytes, its gradient 4 more, and Adam's two running averages, its
# *moments*, 8. That makes **16 bytes a parameter**, which no smaller batch can lower. In part two
# we call that the *floor*. Twelve of those bytes are the state, and the gradients are temporaries.
#
# ## The activations
#
# The backward pass needs the input of every product and of every nonlinear function. So go along
# the diagram, and count what enters each box. Six arrays are `hidden` wide: the input of each norm,
# the output of each norm, the queries, and the mix of values. All are kept for every layer and
# every token, and the head adds its logits.


# %%
def values_a_token(config, sequence):  # in one layer
    narrow = config.hidden // config.heads * config.kv_heads
    return 6 * config.hidden + 2 * narrow + 3 * config.mlp + config.heads * sequence


config, sequence = llama.LLAMA_3B, 2048
model, opt_state, tokens, targets = training.shapes(config, batch=1, sequence=sequence)

count = sum(weights.size for weights in jax.tree.leaves(model))
activations = 4 * sequence * (config.layers * values_a_token(config, sequence) + config.vocab)
print(f"{count / 1e9:.2f} billion parameters, at 16 bytes: {size(16 * count)}")
print("activations:", size(activations))
print(f"in all, on paper: {size(16 * count + activations)} of the 80 GiB")

# %% [markdown]
# So on paper it fits, at 68.98 GiB. Now compile. `training.shapes` made no arrays, only their
# descriptions, so this takes a few seconds and no memory.
#
# **Predict:** is the compiler's figure above the sum or below it, and by how much?

# %% tags=["demonstration", "nbval-ignore-output"]
plain = tpumem.profile(step, model, opt_state, tokens, targets, device=device, cycles=False)
print(f"Compiled for one device of {device}: {size(plain.needed_bytes)}")
tpumem.plot(plain)

# %% [markdown]
# ## Explain the gap
#
# The grey band is the state, as we said. (For a GPU, the line is JAX's share of the card, which by
# default is three quarters.) But the hill is far higher than gradients and activations should make
# it. We counted the least that a backward pass could do with,
# but JAX differentiates one small operation at a time, and each saves what it needs. We can ask it
# what, with no compiler: `training.saved` lists the arrays that `jax.vjp` would hold, less the
# arguments. Plain JAX prints the same with `jax.ad_checkpoint.print_saved_residuals`.


# %%
def show_saved(fn, *args):
    saved = training.saved(fn, *args)
    print("JAX saves", size(training.total_bytes(saved)))
    alike = Counter(saved)
    for kind in sorted(alike, key=lambda x: -training.total_bytes([x] * alike[x]))[:5]:
        print(f"{size(training.total_bytes([kind] * alike[kind])):>12}  {alike[kind]} of {kind}")


show_saved(llama.loss, model, tokens, targets)

# %% [markdown]
# That is 42.40 GiB, or twice our 21.10 GiB. Read the shapes: 28 is the layers, and 2048 the tokens.
# The scores are kept twice, before the softmax's division and after it. The MLP keeps six wide
# arrays and not three, since `silu(gate) * up` is a sigmoid and two multiplications. A compiler may
# fuse some of that away, but very little when the layers are in a `lax.scan`, as here. Treat a sum
# on paper as the least that you could hope for.
#
# ## The same in plain JAX
#
# You need no library for the total. Lower the step on the same descriptions, compile it, and ask
# for its `memory_analysis()`. That compiles for JAX's default device, so on your own machine it
# gives that machine's figures. Here we keep to the CPU.

# %% tags=["demonstration", "nbval-ignore-output"]
with jax.default_device(jax.devices("cpu")[0]):
    stats = step.lower(model, opt_state, tokens, targets).compile().memory_analysis()

print("Compiled for the CPU, with JAX's own options:")
for part in ["argument", "output", "alias", "temp"]:
    print(f"{part:9}{size(getattr(stats, f'{part}_size_in_bytes')):>10}")

# %% [markdown]
# ### Exercise: what must fit
#
# `analysis` holds those four figures for a colleague's step, which returns its new state and
# nothing else. The *alias* counts the bytes of outputs that take over an argument's memory. They
# donated the weights, and forgot the optimizer state. How many bytes does the step need now, and
# how many would it need with all of the state donated? Give the two as a pair.

# %%
analysis = given("read-memory-analysis")
print(analysis)

### BEGIN SOLUTION
at_best = analysis["argument_size_in_bytes"] + analysis["temp_size_in_bytes"]
unaliased = analysis["output_size_in_bytes"] - analysis["alias_size_in_bytes"]
needed = (at_best + unaliased, at_best)
### END SOLUTION

# %%
check("read-memory-analysis", needed)

# %%
hints("read-memory-analysis")

# %% [markdown]
# ## Mixed precision
#
# A bfloat16 takes 2 bytes. It has float32's range, but only 8 significant bits, or between two and
# three decimal digits. That is enough for an activation, which is used once. **Predict** whether it
# is enough for a weight, which must add up a great many small updates.

# %%
for dtype in [jnp.float32, jnp.bfloat16]:
    weight = jax.lax.fori_loop(0, 1000, lambda _, w: w + 1e-3, dtype(1))
    print(f"1 and a thousand updates of 0.001, in {weight.dtype}: {float(weight):.2f}")

# %% [markdown]
# Each update is rounded away. So *mixed precision* keeps the weights in float32, as the *master
# copy*, and rounds them to bfloat16 only for the products.
#
# ### Exercise: mixed precision by hand
#
# Below is a stack of MLPs in float32. Write one that takes the same float32 arguments, and does its
# work in bfloat16. Your values need only be close. Most of what it saves must be bfloat16, and it
# may repeat no product.
#
# The CPU's compiler would mislead here: it widens bfloat16 to float32 for most ops, and would show
# no saving. So the check goes by what JAX saves, as `show_saved` does.
#
# **Budget:** 15.00 GiB saved and 1.05× the FLOPs, for tokens 16384, layers 16, hidden 1024, mlp
# 4096.


# %%
def mlp_stack(weights, x):  # x is [tokens, hidden], and each weight has the layers first
    def layer(x, w):
        gate, up, down = w
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, None

    return jax.lax.scan(layer, x, weights)[0]


def mixed_stack(weights, x):
    ### BEGIN SOLUTION
    def layer(x, w):  # the running sum `x` stays in float32, where small terms are not lost
        narrow, gate, up, down = (each.astype(jnp.bfloat16) for each in (x, *w))
        return x + (jax.nn.silu(narrow @ gate) * (narrow @ up)) @ down, None

    return jax.lax.scan(layer, x, weights)[0]
    ### END SOLUTION


# %%
check("mixed-precision", mixed_stack)

# %%
hints("mixed-precision")

# %% [markdown]
# Flax does the same when a layer's `dtype` is bfloat16 and its `param_dtype` is float32.
#
# **Predict:** does that halve what the Llama saves?

# %%
mixed = training.shapes(replace(config, dtype=jnp.bfloat16), batch=1, sequence=sequence)
show_saved(llama.loss, mixed[0], tokens, targets)

# %% tags=["demonstration", "nbval-ignore-output"]
in_bfloat16 = tpumem.profile(step, *mixed, device=device, cycles=False)
print(f"Compiled for one device of {device}:")
print("float32:", size(plain.needed_bytes), "  mixed:", size(in_bfloat16.needed_bytes))

# %% [markdown]
# Far from it: 42.40 GiB becomes 34.44 GiB. The softmax and the norms stay in float32 on purpose,
# since they add up many terms. And something new is saved: each layer's weights, rounded, at 2
# bytes a parameter. That cost does not grow with the batch, so a larger batch gains more. If you
# compiled for a cpu-8, the step even grew. That is the widening, and no fact about a TPU or a GPU.
#
# ### Exercise: the largest batch, on paper
#
# Go back to the sum on paper, and let it be the best case. The run in `run` uses Adam and mixed
# precision: all that `values_a_token` counts is bfloat16, while the logits stay float32. Leave out
# the rounded weights. How many sequences fit in its `budget` of bytes?

# %%
run = given("batch-on-paper")
print(run)

### BEGIN SOLUTION
sizes = llama.Config(**{name: run[name] for name in ["hidden", "heads", "kv_heads", "mlp"]})
a_token = 2 * run["layers"] * values_a_token(sizes, run["sequence"]) + 4 * run["vocab"]
largest_batch = (run["budget"] - 16 * run["parameters"]) // (run["sequence"] * a_token)
### END SOLUTION

# %%
check("batch-on-paper", largest_batch)

# %%
hints("batch-on-paper")

# %% [markdown]
# ## A smaller optimizer
#
# Mixed precision left the floor where it was. To lower that, look at Adam, which updates each
# parameter from its gradient like this, apart from a correction in the first steps:
#
# ```text
# mean    ← 0.9 × mean + 0.1 × grads
# square  ← 0.999 × square + 0.001 × grads²
# weights ← weights − 0.001 × mean / (√square + 1e-8)
# ```
#
# `mean` changes by a tenth on each step, which bfloat16 can hold. `square` changes by a thousandth,
# and would stick, as our weight did.
#
# ### Exercise: Adam in ten bytes
#
# Write `lean_adam(weights, mean, square, grads)`, which returns the new `weights`, `mean` and
# `square`. It gets `mean` in bfloat16 and the rest in float32, so the state is 10 bytes a
# parameter. The budget is on the whole peak, and leaves no room for a second copy of anything.
#
# **Budget:** 4.25 GiB at the peak, for rows 16384, columns 16384.


# %%
### BEGIN SOLUTION
def update(weights, mean, square, grads):
    wide_mean = 0.9 * mean + 0.1 * grads  # float32, since `grads` is
    square = 0.999 * square + 0.001 * grads**2
    weights = weights - 0.001 * wide_mean / (jnp.sqrt(square) + 1e-8)
    return weights, wide_mean.astype(mean.dtype), square


lean_adam = jax.jit(update, donate_argnums=(0, 1, 2))
### END SOLUTION

# %%
check("adam-in-place", lean_adam)

# %%
hints("adam-in-place")

# %% [markdown]
# In Optax that is `optax.adam(rate, mu_dtype=jnp.bfloat16)`.
#
# ## Recap
#
# - Adam in float32 takes 16 bytes a parameter: 12 of state, and 4 of gradients.
# - Activations are tokens × layers × values a token. JAX saves about twice the least that would do,
#   and will tell you what.
# - A step needs its arguments, outputs and temporaries, less the alias.
# - Mixed precision shrinks some activations, and none of the floor.

# %%
progress(11)

# %% [markdown]
# **To take away.** `jax.eval_shape(optimizer.init, model)` describes any optimizer's state without
# making it. Estimate the bytes a parameter for `optax.sgd` with momentum, for `optax.adam` with
# `mu_dtype=jnp.bfloat16`, and for `optax.adafactor`, which keeps one mean square for each row and
# each column of a matrix. Then ask JAX. With the leanest, how low can the 3B model's floor go?

# %% tags=["solution"]
optimizers = {
    "Adam": optax.adam(1e-3),
    "Adam, mean in bfloat16": optax.adam(1e-3, mu_dtype=jnp.bfloat16),
    "momentum": optax.sgd(1e-3, momentum=0.9),
    "Adafactor": optax.adafactor(1e-3),
}
for name, optimizer in optimizers.items():
    kept = training.total_bytes(jax.eval_shape(optimizer.init, model))
    print(f"{name:23} {kept / count:.3f} bytes a parameter, floor {size(8 * count + kept)}")

# %% [markdown] tags=["solution"]
# Adafactor's state all but vanishes, since a row and a column are nothing beside their matrix. The
# floor still only halves, because the weights and their gradients remain. To go lower you must
# split them over devices, as in lesson 14, or freeze most of them, as in lesson 15. Another
# optimizer also trains differently, which no memory profile will show.

# %% [markdown]
# ## Further reading
#
# - [All the Transformer Math You Need to Know](https://jax-ml.github.io/scaling-book/transformers/):
#   parameters and FLOPs, matrix by matrix.
# - [Mixed Precision Training](https://arxiv.org/abs/1710.03740), by Micikevicius and others: the
#   master copy, and the loss scaling that float16 needs and bfloat16 does not.
