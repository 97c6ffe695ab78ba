from dataclasses import replace
from math import gcd

import jax
import jax.numpy as jnp
import pytest

from tpucourse import exercises, head
from tpucourse.checking.handover import hand_over
from tpucourse.checking.judging import judge
from tpucourse.exercises.definition import Task
from tpucourse.grading import hidden_sizes
from tpucourse.grading.hidden_sizes import judge_at_hidden_sizes

TASKS = [e for found in exercises.by_lesson().values() for e in found if isinstance(e, Task)]
FORWARD = exercises.find("map-forward")


def mapped(h, w, targets):
    return jax.lax.map(lambda x: head.loss(x[0][None], w, x[1][None]), (h, targets)).sum()


def if_small(h, w, targets, otherwise):
    small = jnp.asarray(h.shape[0] * h.shape[1]) < 20_000
    return jax.lax.cond(small, head.loss, otherwise, h, w, targets)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_unseen_sizes_keep_what_is_pinned_and_what_divides_the_seen_ones(task):
    for pinned in range(len(task.pinnable) + 1):
        for sizes in (
            hidden_sizes.sizes_to_run(task, pinned, 1),
            hidden_sizes.sizes_to_compile(task, pinned, 1),
        ):
            assert sizes == task.at(sizes, pinned)
            for axis in task.symbolic:
                assert sizes[axis] % gcd(task.small[axis], task.fixed[axis], task.large[axis]) == 0


def test_sizes_depend_on_the_seed_and_fit_the_export():
    for draw in (hidden_sizes.sizes_to_run, hidden_sizes.sizes_to_compile):
        drawn = [draw(FORWARD, 0, seed) for seed in range(20)]
        assert len({tuple(sizes.values()) for sizes in drawn}) > 5
        assert FORWARD.large not in drawn and FORWARD.small not in drawn
        assert not any(s["batch"] % 8 or s["sequence"] % 8 or s["vocab"] % 4 for s in drawn)


def test_a_program_that_skips_its_work_when_large_passes_only_the_self_check():
    handover = hand_over(FORWARD, lambda *a: if_small(*a, lambda h, w, targets: h.sum()))
    assert judge(FORWARD, handover, "public").status == "correct"
    verdict, _ = judge_at_hidden_sizes(FORWARD, handover, "public", 1)
    assert verdict.status == "wrong" and "when large" in verdict.message


@pytest.mark.slow
def test_a_program_that_is_another_when_large_is_shown_to_the_instructor():
    handover = hand_over(FORWARD, lambda *a: if_small(*a, mapped))
    assert "switch on a size" in judge_at_hidden_sizes(FORWARD, handover, "public", 1)[1]


@pytest.mark.slow
def test_a_near_miss_is_judged_at_the_lessons_own_size():
    handover = hand_over(FORWARD, mapped)
    taken = judge(FORWARD, handover, "public").profile.temp_bytes
    tight = replace(
        FORWARD, memory=lambda sizes: taken if sizes == FORWARD.large else taken * 2 // 3
    )
    assert judge_at_hidden_sizes(tight, handover, "public", 1)[0].status == "correct"


@pytest.mark.slow
def test_traffic_in_a_loop_of_unknown_trips_is_over_budget():
    def looped(h, w, targets):
        def add(i, total):
            return total + head.loss(h[i][None], w, targets[i][None])

        trips = h.shape[0] + jnp.minimum(targets.min(), 0)
        return jax.lax.fori_loop(0, trips, add, 0.0)

    task = replace(FORWARD, memory=None, traffic=lambda sizes: 2**30)
    verdict = judge(task, hand_over(task, looped), "public")
    assert verdict.status == "over budget" and "cannot count" in verdict.message
