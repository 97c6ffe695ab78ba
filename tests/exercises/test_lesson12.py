from functools import partial

import jax
import jax.numpy as jnp
import optax

import tpumem
from tests.exercises.answers import assert_verdict, cases, right
from tests.exercises.llamas import saving, summed
from tpucourse.exercises.lesson12 import masked_gradient


def stack(mlp):
    return lambda weights, x: jax.lax.scan(lambda x, w: (x + mlp(x, *w), None), x, weights)[0]


def gated(gate, up):
    return jax.nn.silu(gate) * up


def plain(x, gate, up, down):
    return gated(x @ gate, x @ up) @ down


def cheap_part(x, gate, up, down):
    return jax.checkpoint(lambda a, b: gated(a, b) @ down)(x @ gate, x @ up)


def named(x, gate, up, down):
    return gated(*jax.ad_checkpoint.checkpoint_name((x @ gate, x @ up), "wide")) @ down


def body(wrap):
    return lambda model, tokens: model(tokens, wrap=wrap)


def total(model, tokens, targets, is_real):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens) @ model.head(), targets)
    return (losses * is_real).sum()


def accumulated(model, *data, count=8):
    sums = summed(partial(jax.value_and_grad(total), model), *data, count=count)
    return jax.tree.map(lambda x: x / data[-1].sum(), sums)


def mean_of_means(model, *data):
    def mean(model, *data):
        return total(model, *data) / jnp.maximum(data[-1].sum(), 1) / 8

    return summed(partial(jax.value_and_grad(mean), model), *data, count=8)


def gradient_outside(model, *data):
    return jax.value_and_grad(lambda m: summed(partial(total, m), *data, count=8) / data[-1].sum())(
        model
    )


def unrolled(model, *data):
    parts = [jax.value_and_grad(total)(model, *(x[i::8] for x in data)) for i in range(8)]
    return jax.tree.map(lambda *each: sum(each) / data[-1].sum(), *parts)


def fewest(job, each=20):
    batch, floor = job["batch"], each * job["parameters"]
    sizes = [n for n in range(1, batch + 1) if floor + n * job["example_bytes"] <= job["budget"]]
    return batch // max(n for n in sizes if batch % n == 0)


def width(rates, trips=2):
    return trips * 2 / rates["host_bytes_a_second"] / (2 / rates["flops_a_second"])


ANSWERS = {
    "recompute-the-cheap-part": [
        (
            stack(lambda x, gate, up, down: jax.checkpoint(gated)(x @ gate, x @ up) @ down),
            "over budget",
            "3 × f32[16,16384,4096]",
        ),
    ],
    "choose-a-policy": [(body(saving("gate", "up")), "over budget", "2 × f32[28,2,1024,8192]")],
    "accumulate": [(mean_of_means, "wrong", "some have none")],
    "microbatches-on-paper": [
        (fewest, "correct", "adds to the floor"),
        (partial(fewest, each=16), "wrong", "running sum"),
        (lambda job: fewest(job) - 1, "wrong", "not be equal"),
        (lambda job: job["batch"], "wrong", "not the right value"),
    ],
    "offload-or-recompute": [
        (width, "correct", "overlaps"),
        (partial(width, trips=1), "wrong", "travels twice"),
        (partial(width, trips=4), "wrong", "2 FLOPs"),
    ],
}
MORE_ANSWERS = {
    "recompute-the-cheap-part": [
        *right(
            stack(cheap_part),
            stack(saving("wide")(named)),
            stack(jax.checkpoint(plain, policy=jax.checkpoint_policies.dots_saveable)),
        ),
        (stack(jax.checkpoint(plain)), "over budget", "a second time"),
        (stack(plain), "over budget", "6 × f32[16,16384,4096]"),
    ],
    "choose-a-policy": [
        *right(
            body(saving("query", "key", "value", "gate")),
            body(saving("query", "key", "value", "up")),
            body(
                partial(
                    jax.checkpoint,
                    policy=jax.checkpoint_policies.save_from_both_policies(
                        jax.checkpoint_policies.save_only_these_names("query", "key", "value"),
                        jax.checkpoint_policies.save_only_these_names("up"),
                    ),
                )
            ),
        ),
        (body(saving("attended", "key", "value", "gate")), "over budget", "a second time"),
        (body(saving("query", "gate")), "over budget", "a second time"),
        (body(jax.checkpoint), "over budget", "a second time"),
        (lambda model, tokens: model(tokens), "over budget", "f32[28,2,24,1024,1024]"),
    ],
    "accumulate": [
        *right(
            accumulated,
            partial(accumulated, count=32),
            tpumem.rewrite(masked_gradient, microbatches=8),
        ),
        (gradient_outside, "over budget", "outside your loop"),
        (unrolled, "over budget", "A Python loop is unrolled"),
        (masked_gradient, "over budget", "whole batch"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
