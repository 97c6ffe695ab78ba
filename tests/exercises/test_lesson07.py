import jax
import jax.numpy as jnp

import tpumem
from tests.exercises.answers import assert_verdict, cases
from tpucourse import head, recorded

unstacked = tpumem.unstack(head.loss, in_axes=(0, None, 0))


def checkpointed(h, w, targets):
    one = jax.checkpoint(lambda x: head.loss(x[0][None], w, x[1][None]))
    return jax.lax.map(one, (h, targets)).sum()


def last_gradient_only(h, w, targets):
    def one(carry, x):
        loss, (dh, dw) = jax.value_and_grad(head.loss, (0, 1))(x[0][None], w, x[1][None])
        return (carry[0] + loss, dw), dh[0]

    (loss, dw), dh = jax.lax.scan(one, (0.0, jnp.zeros_like(w)), (h, targets))
    return loss, (dh, dw)


@jax.custom_vjp
def ignores_g(h, w, targets):
    return unstacked(h, w, targets)


ignores_g.defvjp(jax.value_and_grad(unstacked, (0, 1)), lambda saved, g: (*saved, None))


def seconds(plan):
    return plan["tokens"] * plan["hidden"] * plan["vocab"] * 6 / (8 * plan["flops_per_second"])


def choice(budget, index):
    spare = [(n, budget - recorded(f"head_chunk_{n}").temp_bytes) for n in (1, 2, 4, 8, 16)]
    return spare[sum(left >= 0 for _, left in spare) + index]


ANSWERS = {
    "paper-time": [
        (lambda plan: float(f"{seconds(plan):.4g}"), "correct", "yardstick"),
        (lambda plan: seconds(plan) / 3, "wrong", "two more"),
        (lambda plan: seconds(plan) * 8, "wrong", "one core"),
    ],
    "gradient-in-the-loop": [
        (jax.value_and_grad(unstacked, (0, 1)), "correct", "traffic"),
        (jax.value_and_grad(checkpointed, (0, 1)), "over budget", "summed across cores twice"),
        (last_gradient_only, "wrong", "the gradient for `w` is off"),
    ],
    "custom-gradient": [
        (unstacked, "correct", "traffic"),
        (ignores_g, "wrong", "2 times what it should be"),
        (checkpointed, "over budget", "summed across cores twice"),
    ],
    "choose-chunk": [
        (lambda budget: list(choice(budget, -1)), "correct", "Memory doubles"),
        (lambda budget: choice(budget, 0), "wrong", "over the budget"),
        (lambda budget: choice(budget, -1)[0], "wrong", "Also give"),
    ],
    "token-tiles": [
        (lambda *a: tpumem.tiled_cross_entropy(*a, reduce="sum"), "correct", "temporaries"),
        (unstacked, "over budget", "fewer tokens than a whole example"),
        (lambda h, w, t: unstacked(h[:, :512], w, t[:, :512]), "wrong", "the loss is"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
