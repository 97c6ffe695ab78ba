import pytest

from tests.exercises.answers import assert_verdict, cases
from tpucourse import exercises


def largest_temporary(step):
    live = [b for b in step.live_at(step.peak_position) if b.kind == "temporary"]
    return max(live, key=lambda b: b.bytes)


def bar(step, **changed):
    b = largest_temporary(step)
    return {"height": b.bytes, "left": b.start, "right": b.end} | changed


def peaks(job):
    return [max(module.curve) / 2**20 for module in job]


def without_arguments(held):
    arguments = held["weights, passed to the step"] + held["batch, passed to the step"]
    return sum(held.values()) - arguments


ANSWERS = {
    "highest-module": [
        (lambda job: round(max(peaks(job)), 2), "correct", "need not be the one that trains"),
        (lambda job: min(peaks(job)), "wrong", "the other's is higher"),
        (lambda job: sum(peaks(job)), "wrong", "take turns"),
        (lambda job: round(max(m.needed_bytes for m in job) / 2**20, 2), "wrong", "fragmentation"),
    ],
    "lifetime-bar": [
        (bar, "correct", "backward pass"),
        (lambda step: bar(step, height=step.peak_bytes), "wrong", "whole curve"),
        (lambda step: bar(step, left=0, right=len(step.ops) - 1), "wrong", "whole program"),
        (lambda step: list(bar(step).values()), "wrong", "asks for a dict"),
        (
            lambda step: bar(step, left=-3),
            "wrong",
            "and `height`, but `left` is not",
        ),
        (lambda step: {"left": 1, "right": 2}, "wrong", "lacks `height`"),
    ],
    "beside-the-module": [
        (without_arguments, "correct", "can still run out"),
        (lambda held: sum(held.values()), "wrong", "arguments twice"),
        (lambda held: max(held.values()), "wrong", "never sees"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)


@pytest.mark.slow
@pytest.mark.parametrize("exercise_id", ANSWERS)
def test_variants_differ_and_no_mistake_is_right(exercise_id):
    question = exercises.find(exercise_id)
    drawn = [question.given(variant) for variant in ("public", "a", "b")]
    assert len({str(question.expected(given)) for given in drawn}) == len(drawn)
    for given in drawn:
        assert question.expected(given) not in [wrong for wrong, _ in question.mistakes(given)]
