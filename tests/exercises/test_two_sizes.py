"""Answers that are one program where they run, and another where they are compiled."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.exercises import heads
from tests.exercises.answers import verdict
from tpucourse import exercises, head
from tpucourse.checking import programs
from tpucourse.checking.handover import hand_over
from tpucourse.checking.judging import judge

FORWARD = exercises.find("map-forward")


def mapped(*args):
    return heads.each(*args).sum()


def by_python(when_large):
    return lambda h, w, targets: (when_large if h.size > 2**25 else head.loss)(h, w, targets)


def by_cond(when_large):
    return lambda h, *rest: jax.lax.cond(
        jnp.asarray(h.size) > 2**25, when_large, head.loss, h, *rest
    )


def first_example(h, w, targets):
    return head.loss(h[:1], w, targets[:1])


@pytest.mark.parametrize(
    "answer",
    [
        by_python(lambda h, w, targets: h.sum()),
        by_python(first_example),
        lambda h, w, targets: mapped(h[:, :1024], w, targets[:, :1024]),
        pytest.param(by_cond(first_example), marks=pytest.mark.slow),
    ],
)
def test_a_program_that_skips_its_work_when_large_is_wrong(answer):
    given = verdict("map-forward", answer)
    assert given.status == "wrong" and "when large" in given.message and given.doubt


@pytest.mark.parametrize("switch", [by_python, pytest.param(by_cond, marks=pytest.mark.slow)])
def test_one_that_does_its_work_in_another_way_passes_and_is_flagged(switch):
    given = verdict("map-forward", switch(mapped))
    assert given.status == "correct" and "switch on a size" in given.doubt


def test_one_that_drops_a_quarter_of_its_work_when_large_is_flagged():
    assert verdict("map-forward", lambda h, w, t: mapped(h[:, :1536], w, t[:, :1536])).doubt


def test_a_factor_that_is_written_in_is_checked_at_sizes_that_keep_it():
    given = verdict("map-forward", lambda h, w, t: mapped(h, w, t) / t.size * (32 * 2048))
    assert given.status == "correct" and not given.doubt


def test_a_factor_that_no_smaller_sizes_keep_is_named():
    def written_in(ups, downs, x):
        return exercises.find("checkpoint-blocks").reference(ups, downs, x) * x.size / (32768 * 512)

    given = verdict("checkpoint-blocks", written_in)
    assert given.status == "wrong" and "holds the number 16777216 at every size" in given.message


@pytest.mark.parametrize(("public", "secret"), [(3, 0.5), (0.5, 3)])
def test_near_the_tolerance_the_grader_says_what_the_self_check_said(monkeypatch, public, secret):
    def results(task, program, seed):
        return [(np.float64(1 + (secret if seed else public) * task.tolerance), np.float64(1))]

    monkeypatch.setattr(programs, "run_program", results)
    handover = hand_over(FORWARD, mapped)
    said = [judge(FORWARD, handover, "public", seed).status for seed in (0, 7)]
    assert said == 2 * ["correct" if public < 1 else "wrong"]


def test_a_hand_over_cannot_name_its_own_sizes():
    handover = hand_over(FORWARD, mapped)
    assert judge(FORWARD, handover | {"large": handover["small"]}, "public").status == "error"
    assert judge(FORWARD, handover | {"sizes": {"small": {"batch": 1}}}, "public").status == "error"


@pytest.mark.slow
def test_traffic_in_a_loop_of_unknown_trips_is_over_budget():
    def looped(h, w, targets):
        def add(i, total):
            return total + head.loss(h[i][None], w, targets[i][None])

        trips = h.shape[0] + jnp.minimum(targets.min(), 0)
        return jax.lax.fori_loop(0, trips, add, 0.0)

    task = replace(FORWARD, memory=None, on_cpu=None, traffic=lambda sizes: 2**30)
    given = judge(task, hand_over(task, looped), "public")
    assert given.status == "over budget" and "cannot count" in given.message
