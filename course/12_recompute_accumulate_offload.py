# %% [markdown]
# # Lesson 12: Recompute, accumulate, offload
#
# The backward pass needs activations that do not fit. You can make them again, make fewer at a
# time, or keep them somewhere else, and each has its price. In about 55 minutes you will:
#
# - choose what a layer saves, first by hand and then with a remat policy;
# - write gradient accumulation that stays right when sequences are padded;
# - work out when it pays to send an activation to the host.
#
# **Predict:** a checkpoint around each layer runs the forward pass twice. By what factor does that
# multiply a step's FLOPs?

# %%
from functools import partial

import jax
import jax.numpy as jnp
import optax

import tpumem
from tpumem import size
from tpucourse import check, diagrams, given, hints, large_machine, llama
from tpucourse import progress, show_source, training

diagrams.trades()

# %% tags=["parameters"]
device = large_machine()  # or a GPU's name, such as "h100-8"

# %% [markdown]
# ## Recompute everything
#
# A product with a weight takes 2 FLOPs for each parameter and token. The backward pass does two
# such products, one for each operand's gradient. So a step is three forward passes' worth, and one
# more makes four. In return, a layer saves only its input. Here are both sums for the layers of
# the 3B Llama, in float32, at 2 sequences of 1024 tokens.

# %%
config = llama.LLAMA_3B
model, _, tokens, targets = training.shapes(config, batch=2, sequence=1024)

each_value = 4 * config.layers * tokens.size  # bytes, for one value a token in every layer
print(f"On paper: {size(each_value * config.hidden)} saved, for {4 / 3:.2f}× the FLOPs")

# %% [markdown]
# The Llama applies `wrap` to its layer, inside the scan. We leave out the head, which part one has
# dealt with, and compile the gradient with and without a checkpoint. In plain JAX,
# `compiled.cost_analysis()["flops"]` gives a count too, but of only one trip of each loop.


# %% tags=["demonstration", "nbval-ignore-output"]
def body(wrap):
    return lambda model, tokens: jnp.square(model(tokens, wrap=wrap)).mean()


def compare(wraps):
    print(f"Compiled for one device of {device}:\n{'':22}  JAX saves  temporaries  FLOPs")
    flops = []
    for name, wrap in {"keep it all": lambda layer: layer, **wraps}.items():
        saved = [x for x in training.saved(body(wrap), model, tokens) if "<host>" not in str(x)]
        p = tpumem.profile(jax.grad(body(wrap)), model, tokens, device=device, cycles=False)
        flops.append(tpumem.cost(p).flops)
        sizes = f"{size(training.total_bytes(saved)):>11}{size(p.temp_bytes):>13}"
        print(f"{name:22}{sizes}  {flops[-1] / flops[0]:.3f}×")


compare({"checkpoint": jax.checkpoint})

# %% [markdown]
# There are two gaps. The temporaries are above what is saved, because the backward pass has one
# layer's activations live as it makes them again. And the FLOPs are below 1.33×: the backward pass
# needs what goes *into* `down`, the layer's last product, and never what comes out. So that one is
# not run again.
#
# ## Recompute what is cheap
#
# Nearly all of the FLOPs are in the products, while most of the saved bytes come from elementwise
# steps between them. Those can be made again for next to nothing.
#
# ### Exercise: recompute only what is cheap
#
# This stack of MLPs saves six wide arrays in each layer. Write one that saves two, and repeats no
# matrix product. One `jax.checkpoint` will do, around the right part of the layer.
#
# **Budget:** 10.00 GiB saved and 1.05× the FLOPs, for tokens 16384, layers 16, hidden 1024, mlp
# 4096.


# %%
def mlp_stack(weights, x):  # x is [tokens, hidden], and each weight has the layers first
    def layer(x, w):
        gate, up, down = w
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, None

    return jax.lax.scan(layer, x, weights)[0]


def lean_stack(weights, x):
    ### BEGIN SOLUTION
    @jax.checkpoint
    def finish(gated, raised, down):
        return (jax.nn.silu(gated) * raised) @ down

    def layer(x, w):
        gate, up, down = w
        return x + finish(x @ gate, x @ up, down), None

    return jax.lax.scan(layer, x, weights)[0]
    ### END SOLUTION


# %%
check("recompute-the-cheap-part", lean_stack)

# %%
hints("recompute-the-cheap-part")

# %% [markdown]
# ## Policies
#
# To cut a real model up like that would make it unreadable. A *remat policy* says the same from
# outside: `jax.checkpoint(f, policy=...)` saves the values inside `f` that the policy allows, and
# makes the rest again. It can choose them by the op that made them, or by a name that
# `checkpoint_name` gave. Our attention names four values, and the MLP two more, `gate` and `up`.

# %%
show_source(llama.Attention.__call__)

# %% [markdown]
# `dots_saveable` keeps the result of every product. `dots_with_no_batch_dims_saveable` keeps only
# those of products with a weight, and so leaves out attention's two, which are done for each
# example and head.
#
# **Predict** the order of the four rows, by bytes and by FLOPs.

# %% tags=["demonstration", "nbval-ignore-output"]
policies = jax.checkpoint_policies
choices = {
    "products with weights": policies.dots_with_no_batch_dims_saveable,
    "gate and up": policies.save_only_these_names("gate", "up"),
    "all products": policies.dots_saveable,
    "attended": policies.save_only_these_names("attended"),
}
compare({name: partial(jax.checkpoint, policy=policy) for name, policy in choices.items()})

# %% [markdown]
# Each byte saved buys some FLOPs back, but not at one rate. One value of a product took twice as
# many FLOPs as the length of the axis that was summed over. For a score, that is a head's width of
# 128, and for `gate` it is the hidden size of 3072. So the scores are the first thing to drop.
#
# ### Exercise: choose a policy
#
# Return `model(tokens, wrap=...)`, with a policy that meets both budgets and offloads nothing.
# There are 64 sets of names and a check takes some seconds, so choose on paper. `config` and
# `each_value` above are for these very sizes.
#
# **Budget:** 3.75 GiB saved and 1.14× the FLOPs, for batch 2, sequence 1024, layers 28, hidden
# 3072, heads 24, kv_heads 8, mlp 8192, vocab 128256.


# %%
def lean_body(model, tokens):
    ### BEGIN SOLUTION
    # There is room for about 14,000 values a token beside the input, so not for both `gate` and
    # `up`. A value of `attended` sums over 1024 keys, and so avoids a third of what the others do.
    policy = jax.checkpoint_policies.save_only_these_names("query", "key", "value", "gate")
    return model(tokens, wrap=partial(jax.checkpoint, policy=policy))
    ### END SOLUTION


# %%
check("choose-a-policy", lean_body)

# %%
hints("choose-a-policy")

# %% [markdown]
# ## Accumulate
#
# The gradient of a sum is the sum of the gradients. So cut the batch into *microbatches*, take each
# one's gradient in turn, and add them up before the optimizer runs. This is lesson 7's gradient in
# the loop, around the whole model. Activations shrink by the number of microbatches, and no product
# is done twice.
#
# ### Exercise: gradient accumulation by hand
#
# Real sequences differ in length. Here `is_real` is false where a token only pads, and the loss is
# the mean over the real tokens of the whole batch. Some sequences are nothing but padding. Return
# what `masked_gradient` returns. A gradient is a pytree like the model, so `jax.tree.map` adds two.
#
# **Budget:** 10.00 GiB of temporaries and 1.05× the FLOPs, for batch 32, sequence 1024, layers 12,
# hidden 768, heads 6, kv_heads 2, mlp 2048, vocab 32768.


# %%
def token_losses(model, tokens, targets):  # [batch, sequence]
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens) @ model.head(), targets)


def masked_gradient(model, tokens, targets, is_real):
    def mean(model):
        return jnp.where(is_real, token_losses(model, tokens, targets), 0).sum() / is_real.sum()

    return jax.value_and_grad(mean)(model)


def accumulated(model, tokens, targets, is_real):
    ### BEGIN SOLUTION
    real_tokens = is_real.sum()  # of the whole batch

    def share(model, tokens, targets, is_real):
        return jnp.where(is_real, token_losses(model, tokens, targets), 0).sum() / real_tokens

    def add(sums, microbatch):
        return jax.tree.map(jnp.add, sums, jax.value_and_grad(share)(model, *microbatch)), None

    microbatches = [x.reshape(8, -1, x.shape[1]) for x in (tokens, targets, is_real)]
    return jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, model)), microbatches)[0]
    ### END SOLUTION


# %%
check("accumulate", accumulated)

# %%
hints("accumulate")

# %% [markdown]
# `optax.microbatch` writes such a loop for a function that you give it. `tpumem.rewrite` puts one
# into a finished step, and keeps a masked mean right by itself. We use it on the 3B model's whole
# step, with a checkpoint on each layer.
#
# **Predict:** do 4 microbatches need less memory than one batch, at 4 sequences? And at 64?

# %% tags=["demonstration", "nbval-ignore-output"]
step = training.step_with(partial(llama.loss, wrap=jax.checkpoint))
steps = {"one batch": step, "4 microbatches": tpumem.rewrite(step, microbatches=4)}

print(f"Compiled for one device of {device}:")
for batch in [4, 64]:
    arguments = training.shapes(config, batch, sequence=1024)
    for name, fn in steps.items():
        p = tpumem.profile(fn, *arguments, device=device, cycles=False)
        print(f"{batch:2} sequences, {name:15}{size(p.needed_bytes):>11}")

# %% [markdown]
# At a small batch, accumulation makes things worse. The scan over layers gives a whole gradient,
# and only then is that added to the running sum. So the loop holds two gradients, where the plain
# step held one. That is a fixed cost, which pays only if the activations are larger still.
#
# ### Exercise: how many microbatches?
#
# The job in `job` trains in float32 with Adam. Each example in a microbatch takes `example_bytes`
# of activations, which are live at the same time as both gradients. The microbatches must be equal.
# What is the smallest number of them that fits the `budget`?

# %%
job = given("microbatches-on-paper")
print(job)

### BEGIN SOLUTION
room = (job["budget"] - (12 + 2 * 4) * job["parameters"]) // job["example_bytes"]
microbatches = job["batch"] // max(n for n in range(1, room + 1) if job["batch"] % n == 0)
### END SOLUTION

# %%
check("microbatches-on-paper", microbatches)

# %%
hints("microbatches-on-paper")

# %% [markdown]
# ## Offload
#
# The *host*, the computer that an accelerator is plugged into, has far more memory than the device.
# A policy can send a value there in the forward pass, and fetch it for the backward pass. JAX marks
# such an array's type with `<host>`.

# %%
to_host = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["gate", "up"],
    offload_src="device",
    offload_dst="pinned_host",
)
offloading = partial(jax.checkpoint, policy=to_host)

saved = training.saved(lambda model, tokens: model(tokens, wrap=offloading), model, tokens)
for kind in sorted(saved, key=lambda x: -x.size)[:3]:
    print(f"{size(training.total_bytes(kind)):>10}  {kind}")

# %% tags=["demonstration", "nbval-ignore-output"]
compare({"gate and up, on host": offloading})

# %% [markdown]
# Set that row beside "gate and up" above. On paper, two arrays of 1.75 GiB leave the device, with
# no more FLOPs. For a CPU the host *is* the device, so a cpu-8's temporaries do not fall; name a
# GPU to see that. What no column shows is the time on the link to the host, which is many times
# slower than the device's own memory.
#
# ### Exercise: offload or recompute?
#
# One value of `gate`, in bfloat16, can be sent to the host and fetched again, or be made again from
# the layer's input. `rates` gives a device's speed and its link's. Suppose that a transfer overlaps
# nothing. At what hidden size do the two take the same time?

# %%
rates = given("offload-or-recompute")
print(rates)

### BEGIN SOLUTION
there_and_back = 2 * 2 / rates["host_bytes_a_second"]
break_even = there_and_back * rates["flops_a_second"] / 2  # a value takes 2 × hidden FLOPs
### END SOLUTION

# %%
check("offload-or-recompute", break_even)

# %%
hints("offload-or-recompute")

# %% [markdown]
# ## Recap
#
# | | Shrinks | Costs | Reach for it when |
# |---|---|---|---|
# | Recompute the elementwise steps | about half of what is saved, or more | no products | always |
# | Recompute whole layers | all but their inputs | up to a third more FLOPs | that is not enough |
# | Accumulate | all activations | a second gradient | the batch is large |
# | Offload | what you name | time on the host's link | other work can hide that time |

# %%
progress(12)

# %% [markdown]
# **To take away.** A layer's input is the one thing that a checkpoint cannot drop, and at long
# sequences those inputs are most of what is left. Name the input with
# `jax.ad_checkpoint.checkpoint_name`, inside your own `wrap`, and try to offload it. See from
# `training.saved` whether it worked. Why is this the one value that is worth the transfer?


# %% tags=["solution"]
def inputs_on_host(layer):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def named(x, block):
        return layer(jax.ad_checkpoint.checkpoint_name(x, "input"), block)

    return jax.checkpoint(named, policy=policy)


for name, wrap in [("checkpoint", jax.checkpoint), ("inputs on host", inputs_on_host)]:
    saved = training.saved(lambda model, tokens, wrap=wrap: model(tokens, wrap=wrap), model, tokens)
    print(f"{name:15}", *[str(x) for x in saved if x.shape[:2] == (config.layers, len(tokens))])

# %% [markdown] tags=["solution"]
# The backward pass now starts from the named value, so the stack of inputs is on the host, and none
# is left on the device. It is worth it because an input can be made again only by running every
# layer before it. And it is small: one `hidden`-wide array travels while a whole layer computes, so
# there is plenty of work to hide the transfer behind.

# %% [markdown]
# ## Further reading
#
# - [Gradient checkpointing](https://docs.jax.dev/en/latest/gradient-checkpointing.html), from JAX:
#   the list of policies.
# - [Host offloading](https://docs.jax.dev/en/latest/notebooks/host-offloading.html), from JAX:
#   weights and optimizer state can be sent there too.
# - [Reducing Activation Recomputation in Large Transformer
#   Models](https://arxiv.org/abs/2205.05198), by Korthikanti and others.
