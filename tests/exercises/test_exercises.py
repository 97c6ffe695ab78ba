"""What holds for the course's exercises as a whole."""

from collections import Counter

import pytest

import tpumem
from tests.exercises.answers import every_answer, verdict
from tpucourse import exercises
from tpucourse.exercises.definition import Question, Task
from tpucourse.exercises.retired import RETIRED

ALL = [exercise for listed in exercises.by_lesson().values() for exercise in listed]
QUESTIONS = [exercise for exercise in ALL if isinstance(exercise, Question)]
TASKS = [exercise for exercise in ALL if isinstance(exercise, Task)]


def test_there_are_enough_and_their_ids_are_unique():
    assert len({exercise.id for exercise in ALL}) == len(ALL) >= 35
    budgeted = [e for e in ALL if isinstance(e, Task) and (e.memory or e.peak or e.traffic)]
    assert len(budgeted) >= 15


def test_a_retired_id_has_a_successor_and_is_not_used_again():
    ids = {exercise.id for exercise in ALL}
    assert ids.isdisjoint(RETIRED) and {each.successor for each in RETIRED.values()} <= ids


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_the_cpu_has_a_budget_of_each_kind_that_the_tpu_has(task):
    on_cpu = {what.replace("all-gathers", "traffic") for what in task.budgets("cpu")}
    assert on_cpu == task.budgets("tpu").keys()


@pytest.mark.parametrize("lesson", exercises.by_lesson())
def test_each_is_tested_with_right_answers_and_wrong_ones(lesson):
    table, listed = every_answer(lesson), exercises.by_lesson()[lesson]
    assert len({exercise.answer for exercise in listed}) == len(listed)
    for exercise in listed:
        counts = Counter(status == "correct" for _, status, _ in table[exercise.id])
        assert counts[True] >= (3 if isinstance(exercise, Task) else 1), exercise.id
        assert counts[False] >= 2, exercise.id


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_the_sizes_that_run_divide_the_exercises(task):
    for sizes in (sizes for run in task.runs.values() for sizes in run.sizes):
        assert [axis for axis, n in task.large.items() if n % sizes[axis]] == []


@pytest.mark.slow
@pytest.mark.pinned
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_the_unimproved_function_is_over_budget(task):
    assert verdict(task.id, task.reference).status == "over budget"


@pytest.mark.slow
@pytest.mark.parametrize("question", QUESTIONS, ids=lambda e: e.id)
def test_the_public_answer_is_wrong_in_another_variant(question):
    public = question.expected(question.given("public"))
    assert verdict(question.id, question.expected, "s02").status == "correct"
    assert verdict(question.id, lambda _: public, "s02").status == "wrong"


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda e: e.id)
def test_no_answer_is_right_for_half_of_a_class(question):
    answers = Counter(repr(question.expected(question.given(f"s{n}"))) for n in range(12))
    assert max(answers.values()) < 6


@pytest.mark.parametrize(  # that one takes a compile for each variant
    "question", [e for e in QUESTIONS if e.id != "name-the-axes"], ids=lambda e: e.id
)
def test_variants_differ_and_in_each_the_right_answer_is_no_known_mistake(question):
    drawn = [question.given(str(variant)) for variant in range(60)]
    assert len({str(question.expected(given)) for given in drawn}) >= 5
    for given in drawn:
        assert question.expected(given) not in [wrong for wrong, _ in question.mistakes(given)]


@pytest.mark.parametrize("lesson", [lesson for lesson in exercises.by_lesson() if lesson > "11"])
def test_part_two_has_code_in_each_lesson_and_its_sums_hold_in_every_variant(lesson):
    listed, table = exercises.by_lesson()[lesson], every_answer(lesson)
    assert len(listed) >= 4 and sum(isinstance(each, Task) for each in listed) >= 2
    for question in (each for each in listed if isinstance(each, Question)):
        for variant in map(str, range(8)):
            assert verdict(question.id, table[question.id][0][0], variant).status == "correct"


def test_an_unknown_id_is_explained():
    with pytest.raises(tpumem.TpumemError, match="no exercise 'headrom'"):
        exercises.find("headrom")
