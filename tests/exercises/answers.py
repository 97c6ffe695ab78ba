"""Tests of one lesson's exercises, from a table of answers to them."""

import pytest

from tpucourse import exercises
from tpucourse.checking.handover import hand_over
from tpucourse.checking.judging import judge
from tpucourse.exercises.definition import Question


def verdict(exercise_id, answer, variant="public"):
    """The answer to a Question is written as a function of what the student is given."""
    exercise = exercises.find(exercise_id)
    if isinstance(exercise, Question):
        answer = answer(exercise.given(variant))
    return judge(exercise, hand_over(exercise, answer), variant)


def cases(table):
    """Parameters from `{exercise id: [(answer, status, part of the message), ...]}`.

    Each lesson's own solution is checked by running its notebook.
    """
    return pytest.mark.parametrize(
        ("exercise_id", "answer", "status", "says"),
        [
            pytest.param(exercise_id, *row, id=f"{exercise_id}-{number}")
            for exercise_id, rows in table.items()
            for number, row in enumerate(rows)
        ],
    )


def assert_verdict(exercise_id, answer, status, says):
    given = verdict(exercise_id, answer)
    assert given.status == status, given.message
    assert says in given.message
