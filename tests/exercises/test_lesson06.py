import jax
import jax.numpy as jnp

import tpumem
from tests.exercises.answers import assert_verdict, cases
from tpucourse import head

unstacked = tpumem.unstack(head.loss, in_axes=(0, None, 0))


def each(h, w, targets, wrap=lambda f: f):
    return jax.lax.map(wrap(lambda x: head.loss(x[0][None], w, x[1][None])), (h, targets))


def counted(h, w, targets):
    def add(i, total):
        return total + head.loss(h[i][None], w, targets[i][None])

    return jax.lax.fori_loop(0, h.shape[0], add, 0.0)


def python_loop(h, w, targets):
    return sum(head.loss(h[i : i + 1], w, targets[i : i + 1]) for i in range(len(h)))


def by_tokens(h, w, targets):
    tiles = h.reshape(-1, 512, h.shape[-1]), w, targets.reshape(-1, 512)
    return each(*tiles, jax.checkpoint).sum()


def weighted(h, w, targets, keep):
    def one(h, targets, keep):
        return head.loss(h, w, targets) * keep[0]

    return tpumem.unstack(one)(h, targets, keep) / keep.sum()


def values(run):
    return run["batch"] * run["sequence"] * run["vocab"] / 4


ANSWERS = {
    "map-forward": [
        (counted, "correct", "temporaries"),
        (python_loop, "over budget", "32 slices such as f32[1,2048,1,12608] are live at once"),
        (lambda *a: each(*a).mean(), "wrong", "0.125 times"),
        (each, "wrong", "should have shape ()"),
    ],
    "kept-by-gradient": [
        (lambda run: values(run) * 4, "correct", "As much as the spike"),
        (lambda run: values(run) * 4 / run["batch"], "wrong", "one example's share"),
        (values, "wrong", "4 bytes"),
    ],
    "map-gradient": [
        (unstacked, "correct", "temporaries"),
        (by_tokens, "correct", "temporaries"),
        (lambda *a: each(*a).sum(), "over budget", "the gradient keeps all 32 slices"),
        (jax.checkpoint(lambda *a: each(*a).sum()), "over budget", "keeps all 32 slices"),
        (lambda h, w, t: unstacked(h, jax.lax.stop_gradient(w), t), "wrong", "`w` is zero"),
    ],
    "masked-mean": [
        (weighted, "correct", "temporaries"),
        (
            lambda h, w, t, keep: (each(h, w, t, jax.checkpoint) * keep).mean(),
            "wrong",
            "the loss is",
        ),
        (lambda h, w, t, keep: jnp.mean(each(h, w, t), where=keep), "over budget", "keeps all"),
        (lambda h, w, t, keep: each(h, w, t)[keep].mean(), "error", "NonConcreteBooleanIndex"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
