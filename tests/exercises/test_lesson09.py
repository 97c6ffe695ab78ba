import re

import jax

import tpumem
from tests.exercises import heads
from tests.exercises.answers import Fitted, assert_verdict, cases, right
from tpucourse import head
from tpucourse.exercises.tasks import each_example


def printed(message):
    return [float(figure) for figure in re.findall(r"([\d.]+)G", message)]


def searched(job):
    build, budget = job
    return tpumem.largest(build, budget=budget).value


def by_straight_line(job):
    build, budget = job
    near = searched(job)
    low, high = (tpumem.profile(*build(n), cycles=False).needed_bytes for n in (near, near + 1))
    return near + (budget - low) // (high - low)


ANSWERS = {
    "over-by": [
        (lambda m: round(printed(m)[0] - printed(m)[1], 2), "correct", "must save"),
        (lambda m: printed(m)[0], "wrong", "all that it needs"),
        (lambda m: printed(m)[0] - 16, "wrong", "less than 16 GiB"),
    ],
    "largest-batch": [
        (by_straight_line, "correct", "nothing had to crash"),
        (lambda job: searched(job) + 1, "wrong", "does not fit"),
        (lambda job: searched(job) // 2, "wrong", "not the right value"),
    ],
    "evaluate-many": [
        (
            tpumem.unstack(lambda *a: head.loss(*a)[None], (0, None, 0), reduce="concat"),
            "correct",
            "batch 256",
        ),
        (lambda *a: heads.each(*a, batch_size=16), "correct", "2.05 GiB, budget 3.08 GiB"),
        (tpumem.unstack(head.loss, (0, None, 0)), "wrong", "should have shape (256,)"),
        (
            jax.vmap(lambda h, w, t: head.loss(h[None], w, t[None]), (0, None, 0)),
            "over budget",
            "whole batch",
        ),
    ],
}
MORE_ANSWERS = {
    "evaluate-many": right(
        tpumem.unstack(each_example, (0, None, 0), chunk=16, reduce="concat"),
        heads.each_in_shard_map,
        Fitted(each_example, 3 * 2**30),
        lambda *a: tpumem.tiled_cross_entropy(*a, reduce="none").sum(axis=1),
    ),
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
