"""What holds for the course's exercises as a whole."""

from collections import Counter
from importlib import import_module

import pytest

import tpumem
from tests.exercises.answers import verdict
from tpucourse import exercises
from tpucourse.exercises.definition import Question, Task

ALL = [exercise for listed in exercises.by_lesson().values() for exercise in listed]


def test_there_are_enough_and_their_ids_are_unique():
    assert len({exercise.id for exercise in ALL}) == len(ALL) >= 35
    budgeted = [e for e in ALL if isinstance(e, Task) and (e.memory or e.peak or e.traffic)]
    assert len(budgeted) >= 15


@pytest.mark.parametrize("lesson", exercises.by_lesson())
def test_each_is_tested_with_a_second_right_answer_and_two_wrong_ones(lesson):
    table = import_module(f"tests.exercises.test_lesson{lesson[:2]}").ANSWERS
    listed = exercises.by_lesson()[lesson]
    assert len({exercise.answer for exercise in listed}) == len(listed)
    for exercise in listed:
        counts = Counter(status == "correct" for _, status, _ in table[exercise.id])
        assert counts[True] >= 1 and counts[False] >= 2, exercise.id


@pytest.mark.slow
@pytest.mark.parametrize(
    "question", [e for e in ALL if isinstance(e, Question)], ids=lambda e: e.id
)
def test_the_public_answer_is_wrong_in_another_variant(question):
    public = question.expected(question.given("public"))
    assert verdict(question.id, question.expected, "s02").status == "correct"
    assert verdict(question.id, lambda _: public, "s02").status == "wrong"


def test_an_unknown_id_is_explained():
    with pytest.raises(tpumem.TpumemError, match="no exercise 'headrom'"):
        exercises.find("headrom")
