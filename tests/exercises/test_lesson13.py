from functools import partial

import jax
import jax.numpy as jnp

from tests.exercises.answers import assert_verdict, cases, right
from tests.exercises.llamas import in_blocks, summed
from tpucourse import llama
from tpucourse.exercises.lesson13 import read_memory


def longest(run, squares=3, inputs=1):
    def needs(n):
        return 4 * n * (inputs * run["layers"] * run["hidden"] + squares * run["heads"] * n)

    return max(n for n in range(100_000) if needs(n) <= run["room"])


def conversations(job, heads="kv_heads", arrays=2):
    cache = arrays * job["layers"] * job["context"] * job[heads] * 128 * 2
    return (job["budget"] - 2 * job["parameters"]) // cache


def online(q, k, v, block=4096, rescale=jnp.exp):
    def add(carry, kv):
        top, total, weighted = carry
        scores = q @ kv[0].T
        new = jnp.maximum(top, scores.max(1, keepdims=True))
        old, weights = rescale(top - new), jnp.exp(scores - new)
        return (
            new,
            old * total + weights.sum(1, keepdims=True),
            old * weighted + weights @ kv[1],
        ), 0

    start = jnp.full((len(q), 1), -jnp.inf), jnp.zeros((len(q), 1)), jnp.zeros_like(q)
    _, total, weighted = jax.lax.scan(
        add, start, [x.reshape(-1, block, q.shape[1]) for x in (k, v)]
    )[0]
    return weighted / total


def two_passes(q, k, v, find_top=True):
    blocks = k.reshape(-1, 4096, k.shape[1])
    top = jax.lax.map(lambda k: (q @ k.T).max(1, keepdims=True), blocks).max(0) if find_top else 0

    def sums(k, v):
        weights = jnp.exp(q @ k.T - top)
        return weights @ v, weights.sum(1, keepdims=True)

    return jnp.divide(*summed(sums, k, v, count=len(blocks)))


def by_heads(q, k, v):
    def one(qkv):
        return in_blocks(*(x[:, :, None] for x in qkv), block=1024)[:, :, 0]

    return jnp.moveaxis(jax.lax.map(one, [jnp.moveaxis(x, 2, 0) for x in (q, k, v)]), 0, 2)


ANSWERS = {
    "longest-sequence": [
        (longest, "correct", "twice the length"),
        (partial(longest, squares=1), "wrong", "three arrays"),
        (partial(longest, inputs=0), "wrong", "scores alone"),
    ],
    "query-blocks": [(partial(in_blocks, offset=0), "wrong", "where in the sequence")],
    "online-softmax": [
        (partial(online, rescale=jnp.ones_like), "wrong", "the result is off"),
        (partial(two_passes, find_top=False), "wrong", "NaN or infinity"),
    ],
    "kv-cache": [
        (conversations, "correct", "every user"),
        (partial(conversations, heads="heads"), "wrong", "`kv_heads` heads"),
        (partial(conversations, arrays=1), "wrong", "both keys and values"),
    ],
}
MORE_ANSWERS = {
    "query-blocks": [
        *right(in_blocks, partial(in_blocks, block=512), by_heads),
        (
            partial(in_blocks, wrap=lambda f: f),
            "over budget",
            "Nothing is under a `jax.checkpoint`",
        ),
        (jax.checkpoint(llama.attention), "over budget", "32768,32768]"),
        (partial(in_blocks, block=2048, offset=0), "wrong", "sequence 8192"),
        (llama.attention, "over budget", "32768,32768]"),
    ],
    "online-softmax": [
        *right(online, partial(online, block=16_384), two_passes),
        (
            lambda q, k, v: jax.lax.map(lambda q: read_memory(q, k, v), q),
            "over budget",
            "16777216]",
        ),
        (partial(online, block=65_536), "over budget", "just over the budget"),
        (read_memory, "over budget", "16777216]"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
