from functools import partial

import jax
import jax.numpy as jnp
import optax

from tests.exercises.answers import assert_verdict, cases, right
from tests.exercises.test_lesson12 import cheap_part, stack
from tpucourse import llama, training
from tpucourse.exercises.lesson11 import mlp_stack
from tpucourse.exercises.llama_tasks import adam

BF16 = jnp.bfloat16


def counted(sizes, **changes):
    return training.total_bytes(llama.described(llama.Config(**sizes | changes))) // 4


def needed(analysis, aliased=1):
    held = analysis["argument_size_in_bytes"] + analysis["temp_size_in_bytes"]
    return held + analysis["output_size_in_bytes"] - aliased * analysis["alias_size_in_bytes"], held


def largest(run, each=16):
    hidden, sequence = run["hidden"], run["sequence"]
    values = 6 * hidden + 2 * 128 * run["kv_heads"] + 3 * run["mlp"] + run["heads"] * sequence
    example = sequence * (2 * values * run["layers"] + 4 * run["vocab"])
    return max(n for n in range(999) if each * run["parameters"] + n * example <= run["budget"])


def cast(weights, x, narrow_x=True, narrow_w=True):
    def layer(x, w):
        gate, up, down = (each.astype(BF16) if narrow_w else each for each in w)
        h = x.astype(BF16) if narrow_x else x
        return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down, None

    return jax.lax.scan(layer, x, weights)[0]


def narrowed(weights, mean, square, grads):
    weights, mean, square = adam(weights, mean, square, grads)
    return weights, mean.astype(BF16), square


def by_optax(weights, mean, square, grads):
    state = optax.ScaleByAdamState(jnp.array(10**6), mean, square)  # too late for any correction
    updates, state = optax.scale_by_adam(mu_dtype=BF16).update(grads, state)
    return weights - 1e-3 * updates, state.mu, state.nu


ANSWERS = {
    "count-parameters": [
        (counted, "correct", "matrices"),
        (partial(counted, tied=True), "wrong", "not tied"),
        (lambda sizes: counted(sizes, kv_heads=sizes["heads"]), "wrong", "narrower"),
    ],
    "read-memory-analysis": [
        (needed, "correct", "donation"),
        (partial(needed, aliased=0), "wrong", "exist once"),
        (lambda analysis: needed(analysis)[::-1], "wrong", "reverse order"),
    ],
    "batch-on-paper": [
        (largest, "correct", "a floor"),
        (partial(largest, each=12), "wrong", "gradients need room"),
        (partial(largest, each=8), "wrong", "stay float32"),
    ],
    "mixed-precision": [
        (partial(cast, narrow_w=False), "over budget", "× f32[16,16384,4096]"),
        (stack(cheap_part), "wrong", "should be bf16"),
        (jax.checkpoint(mlp_stack), "over budget", "a second time"),
    ],
    "adam-in-place": [
        (jax.jit(adam, donate_argnums=(0, 1, 2)), "over budget", "own size and type"),
        (jax.jit(adam, donate_argnums=(0, 2, 3)), "over budget", "`mean` is float32"),
    ],
}
MORE_ANSWERS = {
    "mixed-precision": [
        *right(
            cast,
            lambda *args: mlp_stack(*jax.tree.map(lambda x: x.astype(BF16), args)),
            lambda weights, x: cast(weights, x.astype(BF16)).astype(jnp.float32),
        ),
        (partial(cast, narrow_x=False), "over budget", "f32[16,16384,4096]"),
        (mlp_stack, "over budget", "f32[16,16384,4096]"),
        (lambda w, x: mlp_stack(*jax.tree.map(jnp.float16, (w, x))), "wrong", "should be bf16"),
    ],
    "adam-in-place": [
        *right(
            jax.jit(narrowed, donate_argnums=(0, 1, 2)),
            jax.jit(narrowed, donate_argnums=(0, 1, 2, 3)),
            jax.jit(by_optax, donate_argnums=(0, 1, 2)),
        ),
        (narrowed, "over budget", "Nothing is donated"),
        (lambda w, *rest: (w, *narrowed(w, *rest)[1:]), "wrong", "the new `weights`"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
