# %% [markdown]
# # Lesson 15: Project: fit a Llama
#
# This time nobody tells you which fix to use. Allow two or three hours, in which you will:
#
# - fit a training step of Llama 3 8B on eight devices, at the least cost that you can;
# - race `tpumem.fit`, and the rest of your class;
# - fit Llama 3.2 3B on one device, with LoRA;
# - do the same for a script of your own.
#
# The 8B step trains in float32 with Adam and FSDP, on 16 sequences of 4096 tokens. Below is a
# device's budget, with the least that lessons 12 and 14 would leave in it. **Predict** how many
# times over that budget the step is, as it stands.

# %%
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from IPython.display import display

import tpumem
from tpumem import size
from tpucourse import check, diagrams, given, hints, llama, progress, show_source, training

config, budget = llama.LLAMA_8B, 30 * 2**30
share = training.total_bytes(llama.described(config)) / 8
inputs = 4 * config.layers * (16 // 8 * 4096) * config.hidden
diagrams.budget({"state": 3 * share, "gradients": share, "layers'\ninputs": inputs}, budget)

# %% [markdown]
# ## The rules
#
# A step must return what the original does, so its precision, its optimizer and the shardings of
# its arguments stay as they are. All else is yours to change. Steps that fit are ranked by their
# *cost*: `tpumem.cost(profile).roofline()`, as a multiple of the original's. That adds up the time
# that each op's FLOPs or bytes would take at peak rates, and the time of the traffic. For a
# cpu-8, a byte to or from memory counts as about 170 FLOPs, and a byte of traffic as about 5,000.
# The original moves so many bytes that a leaner step can cost less, though it does more FLOPs. The
# cost is an estimate for ranking, and no measurement.
#
# Costs can be compared only on one compiler, so the 8B step is judged for a cpu-8, whatever else
# you have. Name another `device` to see how far your choices carry over.
#
# | Part | Points | Marked by |
# |---|---|---|
# | The two sums on paper | 1 each | `check` |
# | The 8B step fits | 2 | `check` |
# | It costs less than what `tpumem.fit` finds | 2 | `check` |
# | The 3B model fits | 2 | `check` |
# | Your account, at the end | 4 | your instructor |

# %% tags=["parameters"]
device = "cpu-8"  # or the name of eight GPUs, such as "h100-8"

# %% [markdown]
# ## The step as it stands
#
# `training.step_with(loss)` makes a step from any loss, and donates its state. The model takes two
# options: `wrap` goes around each layer, and `attend` takes the place of its attention.

# %%
for part in [training.fsdp_loss, llama.loss, llama.Llama.__call__]:
    display(show_source(part))

# %% [markdown]
# `measure` is your tool for this project. It is quicker than a check, since it compares no values.


# %% tags=["nbval-ignore-output"]
def measure(step, show=4):
    arguments = training.fsdp_shapes(tpumem.mesh(device, data=8), config, batch=16, sequence=4096)
    before, after = (tpumem.profile(s, *arguments, cycles=False) for s in (original, step))
    old, new = tpumem.cost(before), tpumem.cost(after)
    print(f"For {device}: needs {size(after.needed_bytes)}, compiled. Estimated cost ", end="")
    print(f"{new.roofline() / old.roofline():.3f}×: FLOPs {new.flops / old.flops:.2f}×, ", end="")
    print(f"bytes {new.hbm_bytes / old.hbm_bytes:.2f}×, ", end="")
    print(f"traffic {new.collective_bytes / old.collective_bytes:.2f}×")
    for b in [b for b in after.peak_buffers if b.kind == "temporary"][:show]:
        print(f"{size(b.bytes):>12}  {b.shape.brief:26} {b.source.brief if b.source else ''}")
    return after


original = training.step_with(training.fsdp_loss)

# %% tags=["demonstration", "nbval-ignore-output"]
tpumem.plot(measure(original), budget=budget - 3 * share)

# %% [markdown]
# ### Exercise: what there is room to save
#
# Start on paper, so as not to compile policies that cannot fit. `job` is another run like ours,
# with a checkpoint on each layer. Whatever its policy, it needs `working_bytes` on each device for
# the layer or the head that it is working on. How many more float32 values can its policy save, for
# each token in each layer? Then do the same sum for our own step, taking `working_bytes` to be a
# quarter of the budget.

# %%
job = given("room-to-save")
print(job)

### BEGIN SOLUTION
left = job["budget"] - 16 * job["parameters"] / job["devices"] - job["working_bytes"]
tokens_here = job["batch"] // job["devices"] * job["sequence"]
room = left / (4 * job["layers"] * tokens_here) - job["hidden"]
### END SOLUTION

# %%
check("room-to-save", room)

# %%
hints("room-to-save")

# %% [markdown]
# ### Exercise: Llama 8B on eight devices
#
# Make `lean_step(model, opt_state, tokens, targets)`. Change one thing at a time, `measure` it, and
# note what you expected and what you got, for your account. You may use your answers from earlier
# lessons, and anything in `tpumem`. Values are compared on a small model, so read its sizes from
# the arrays, or from `model.config`.
#
# **Budget:** 30.00 GiB at the peak, for batch 16, sequence 4096, layers 32, hidden 4096, heads 32,
# kv_heads 8, mlp 14336, vocab 128256.


# %%
### BEGIN SOLUTION
def some_queries(queries, k, v, start):
    scores = jnp.einsum("bsnd,btnd->bnst", queries, k) / k.shape[-1] ** 0.5
    is_visible = start + jnp.arange(queries.shape[1])[:, None] >= jnp.arange(k.shape[1])
    weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
    return jnp.einsum("bnst,btnd->bsnd", weights, v)


def blockwise(q, k, v):
    @jax.checkpoint
    def one(start):
        return some_queries(jax.lax.dynamic_slice_in_dim(q, start, 512, axis=1), k, v, start)

    return jax.lax.map(one, jnp.arange(0, q.shape[1], 512)).swapaxes(0, 1).reshape(q.shape)


def recomputed(layer):
    return jax.checkpoint(training.pinned(layer))


lean_step = training.step_with(partial(llama.loss, wrap=recomputed, attend=blockwise))
### END SOLUTION

# %%
check("llama-8b", lean_step)

# %%
hints("llama-8b")

# %% [markdown]
# ## Race the machine
#
# `tpumem.fit` searches for loops and checkpoints by itself, and knows nothing of Llamas. We give
# it a head start, the checkpoint on each layer. It says what else it did, and at which line. This
# takes up to a minute.
#
# **Predict:** will its step cost more than yours, or less?

# %% tags=["demonstration", "nbval-ignore-output"]
arguments = training.fsdp_shapes(tpumem.mesh(device, data=8), config, batch=16, sequence=4096)
begun = partial(llama.loss, wrap=lambda layer: jax.checkpoint(training.pinned(layer)))
found = tpumem.fit(training.step_with(begun), *arguments, budget=budget)
measure(found.fn, show=0)
found

# %% [markdown]
# ### Exercise: beat the search
#
# The cost of `found.fn` for a cpu-8 is the mark to beat. If `lean_step` does so already, the points
# are yours: set `quick_step = lean_step`. The ranking is another matter. Memory under the budget
# earns nothing, so spend it, and look for work that need not be done at all. For each of the two
# exercises your last step that passes is taken, and the cheaper is ranked.
#
# **Budget:** 30.00 GiB at the peak and 1.08× the cost, for batch 16, sequence 4096, layers 32,
# hidden 4096, heads 32, kv_heads 8, mlp 14336, vocab 128256.


# %%
### BEGIN SOLUTION
def triangular(q, k, v):  # it skips the masked tiles, and so moves far fewer bytes
    n, one = q.shape[1] // 4, jax.checkpoint(some_queries, static_argnums=3)
    starts = range(0, q.shape[1], n)
    parts = [one(q[:, i : i + n], k[:, : i + n], v[:, : i + n], i) for i in starts]
    return jnp.concatenate(parts, axis=1)


quick_step = training.step_with(partial(llama.loss, wrap=recomputed, attend=triangular))
### END SOLUTION

# %%
check("beat-fit", quick_step)

# %%
hints("beat-fit")

# %% [markdown]
# ## One device, with LoRA
#
# With one device there is nothing to shard over. But to adapt a trained model, you need not train
# all of it. *LoRA*, low-rank adaptation, freezes each matrix `W` of a block, and computes
# `x @ W + (x @ A) @ B`. If `W` is `[m, n]`, then `A` is `[m, rank]` and `B` is `[rank, n]`, for a
# small rank. Only these *adapters* have gradients and moments.
#
# ### Exercise: LoRA on paper
#
# The model in `tuning` gets an adapter on each of the seven matrices of each block. Its own
# `parameters` are frozen, in bfloat16. The adapters train in float32, with Adam. How many bytes are
# all the weights, gradients and moments?

# %%
tuning = given("lora-on-paper")
print(tuning)

### BEGIN SOLUTION
hidden, mlp = tuning["hidden"], tuning["mlp"]
narrow = hidden // tuning["heads"] * tuning["kv_heads"]
edges = 2 * (hidden + hidden) + 2 * (hidden + narrow) + 3 * (hidden + mlp)
lora_bytes = 2 * tuning["parameters"] + 16 * tuning["layers"] * tuning["rank"] * edges
### END SOLUTION

# %%
check("lora-on-paper", lora_bytes)

# %%
hints("lora-on-paper")

# %% [markdown]
# Our 3B model keeps its frozen weights in float32, since the CPU's compiler would only widen them.
# We take just the gradient, as the adapters' moments are too small to matter.
#
# **Predict:** the floor has fallen from 16 bytes a parameter to 4. What has become of the
# activations?

# %%
tuned = replace(llama.LLAMA_3B, lora_rank=16)
model, _, tokens, targets = training.shapes(tuned, batch=16, sequence=2048)
_, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
print(
    "frozen:",
    size(training.total_bytes(frozen)),
    " adapters:",
    size(training.total_bytes(adapters)),
)
show_source(training.lora_gradient)

# %% tags=["demonstration", "nbval-ignore-output"]
p = tpumem.profile(training.lora_gradient, model, tokens, targets, device=device, cycles=False)
print(f"Compiled for one device of {device}: {size(p.needed_bytes)}")

# %% [markdown]
# They are all still there. The first layer has adapters, so the backward pass has to go all the way
# down to it.
#
# ### Exercise: Llama 3B on one device
#
# Return what `training.lora_gradient(model, tokens, targets)` does. You may call it, with a `loss`
# of your own. What was best for the 8B model need not be best here.
#
# **Budget:** 18.00 GiB at the peak and 1.50× the FLOPs, for batch 16, sequence 2048, lora_rank 16,
# layers 28, hidden 3072, heads 24, kv_heads 8, mlp 8192, vocab 128256.


# %%
def lean_lora(model, tokens, targets):
    ### BEGIN SOLUTION
    def one(example):  # the gradients are small enough to stack, and none crosses a network
        return training.lora_gradient(model, *example, partial(llama.loss, wrap=jax.checkpoint))

    each = jax.lax.map(one, (tokens[:, None], targets[:, None]))
    return jax.tree.map(lambda x: x.mean(axis=0), each)
    ### END SOLUTION


# %%
check("lora-3b", lean_lora)

# %%
hints("lora-3b")

# %% [markdown]
# ## Your account
#
# Add a cell here, and write about 300 words on the 8B step. Each of these earns a point:
#
# 1. Your sum on paper for the step that you handed in, beside its compiled figure.
# 2. The gap between the two, explained by naming buffers and their axes.
# 3. One idea that failed, with its figures and the reason.
# 4. What you would try first if precision or sharding could change, with an estimate.
#
# ## Recap
#
# - Do the floor on paper first. If that does not fit, shard it or freeze it.
# - Then go round: compile, name the largest buffers, remove one cause.
# - Many steps fit a budget. Choose among them by FLOPs, bytes and traffic.
# - The best fix depends on the job: accumulation is dear under FSDP, and nearly free with LoRA.

# %%
progress(15)

# %% [markdown]
# **To take away.** Bring a training script of your own, in JAX, Flax, Equinox or Keras. Estimate
# its step on paper. Then, in a terminal, run
#
# ```sh
# tpumem run --device cpu-8 --fit --budget 2GiB train.py
# ```
#
# with a budget of about half your estimate. That stops the script at its first training step,
# explains the step's memory, and says what `fit` would do. All that comes before the step really
# runs, so the model must fit your machine. The last line says FAILED, since it judges the script as
# it stands. If you have no script, write a short one that trains a
# Llama of four layers.

# %% tags=["solution", "nbval-ignore-output"]
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = """
import jax.numpy as jnp
from flax import nnx
from tpucourse import llama, training

config = llama.Config(vocab=8192, hidden=256, layers=4, heads=4, kv_heads=2, mlp=768)
model = llama.Llama(config, nnx.Rngs(0))
state, step = (model, training.OPTIMIZER.init(model)), training.step_with(llama.loss)
for tokens in jnp.zeros((100, 16, 1025), int):
    *state, loss = step(*state, tokens[:, :-1], tokens[:, 1:])
"""
a_token = 4 * (6 * 256 + 2 * 128 + 3 * 768 + 4 * 1024) + 8192
print("On paper:", size(16 * 7.3e6 + 4 * 16 * 1024 * a_token), "\n")

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "train.py").write_text(SCRIPT)
    command = ["tpumem", "run", "--device", device, "--fit", "--budget", "1.25GiB", "train.py"]
    ran = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True
    )
print(ran.stdout or ran.stderr)

# %% [markdown] tags=["solution"]
# As in lesson 11, the compiler needs about twice the sum, and the report names the same causes.
# This model is small and its batch is large, so `fit` has an easy job. The command ends with status
# 1 while the script is over its budget, which lets a project's CI hold a step to what it has won.

# %% [markdown]
# ## Further reading
#
# - [LoRA: Low-Rank Adaptation of Large Language Models](https://arxiv.org/abs/2106.09685), by Hu
#   and others.
# - [Training LLaMA 3 on TPUs](https://jax-ml.github.io/scaling-book/applied-training/): the same
#   sums for 70B parameters and thousands of chips.
