"""Part two's budgets follow from arithmetic, so an H100's compiler passes the same answers."""

from dataclasses import replace

import pytest

from tests.exercises.answers import Fitted, every_answer
from tpucourse import exercises
from tpucourse.checking.handover import hand_over
from tpucourse.checking.judging import judge
from tpucourse.exercises.definition import Task
from tpucourse.models import meshes

GPU = "h100-8"
CASES = [
    pytest.param(task, answer, status, id=f"{task.id}-{number}")
    for lesson, listed in exercises.by_lesson().items()
    for task in listed
    if lesson > "11"
    and isinstance(task, Task)
    and not task.cost  # a mark to beat is one compiler's
    for number, (answer, status, _) in enumerate(every_answer(lesson)[task.id])
    if status in ("correct", "over budget") and not isinstance(answer, Fitted)
]


@pytest.mark.gpu
@pytest.mark.pinned
@pytest.mark.parametrize(("task", "answer", "status"), CASES)
def test_answer(task, answer, status, monkeypatch):
    monkeypatch.setattr(meshes, "machines", lambda: [GPU])
    task = replace(task, ranked_on=task.ranked_on and GPU)
    verdict = judge(task, hand_over(task, answer), "public")
    assert (verdict.status == "correct") == (status == "correct"), verdict.message
    assert "Compiled for an h100-8" in verdict.message and not verdict.doubt
