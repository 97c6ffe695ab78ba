from functools import partial

import jax

from tests.exercises.answers import assert_verdict, cases, right
from tpucourse.exercises.lesson14 import gather_first, whole_update
from tpucourse.exercises.llama_tasks import adam

gather = partial(jax.lax.all_gather, axis_name="data", tiled=True)
scatter = partial(jax.lax.psum_scatter, axis_name="data", tiled=True)


def held(job, gradients=4, zero_two=False):
    n, devices = job["parameters"], job["devices"]
    whole = 4 * n + (gradients * n / devices if zero_two else gradients * n)
    total = (12 + gradients) * n
    return {"data parallel": total, "zero-1": whole + 8 * n / devices, "fsdp": total / devices}


def tokens(rates, sent=8):
    seconds = sent * (1 - 1 / rates["devices"]) / rates["link_bytes_a_second"]
    return seconds * rates["flops_a_second"] / 6


def mine(x):
    return x.reshape(8, -1, x.shape[1])[jax.lax.axis_index("data")]


def zero_one(weights, mean, square, grads, summed=scatter):
    new, *moments = adam(mine(weights), mean, square, summed(grads))
    return gather(new), *moments


def gathering_updates(weights, mean, square, grads):
    update, *moments = adam(0, mean, square, scatter(grads))
    return weights + gather(update), *moments


def untiled(weights, mean, square, grads):
    own = jax.lax.psum_scatter(grads.reshape(8, *mean.shape), "data")
    new, *moments = adam(mine(weights), mean, square, own)
    return jax.lax.all_gather(new, "data").reshape(weights.shape), *moments


def layer(x, w):
    return x + jax.nn.silu(x @ gather(w[0])) @ gather(w[1]), None


def one_at_a_time(x, w):
    wide = jax.checkpoint(lambda x, up: x @ gather(up))(x, w[0])
    return x + jax.checkpoint(lambda wide, down: jax.nn.silu(wide) @ gather(down))(wide, w[1]), None


def scanning(layer):
    return lambda weights, x: jax.lax.scan(layer, x, weights)[0]


ANSWERS = {
    "bytes-by-strategy": [
        (held, "correct", "at best halve"),
        (partial(held, gradients=0), "wrong", "gradients too"),
        (partial(held, zero_two=True), "wrong", "ZeRO-2"),
    ],
    "zero-one": [
        (
            partial(zero_one, summed=lambda g: mine(jax.lax.psum(g, "data"))),
            "over budget",
            "all-reduce",
        ),
        (partial(zero_one, summed=mine), "wrong", "the new `weights`"),
    ],
    "fsdp-by-hand": [(scanning(layer), "over budget", "the gradient saves them all")],
    "hide-the-traffic": [
        (tokens, "correct", "cancels out"),
        (partial(tokens, sent=6), "wrong", "gradient at 4"),
        (lambda rates: rates["devices"] * tokens(rates), "wrong", "whole batch"),
    ],
}
MORE_ANSWERS = {
    "zero-one": [
        *right(zero_one, gathering_updates, untiled),
        (whole_update, "over budget", "all-reduce"),
    ],
    "fsdp-by-hand": [
        *right(
            scanning(jax.checkpoint(layer)),
            scanning(jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)),
            scanning(one_at_a_time),
        ),
        (jax.checkpoint(gather_first), "over budget", "Every layer's whole weights"),
        (gather_first, "over budget", "Every layer's whole weights"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
