"""What the grader calls inside a student's kernel. Changing it cannot raise a mark."""

import json
from pathlib import Path
from typing import Any, NoReturn

import jax

from tpucourse import exercises
from tpucourse.checking.handover import hand_over
from tpucourse.exercises.definition import Question
from tpumem.model import TpumemError

_FRAMES = "jax_traceback_in_locations_limit"


def _refuse(given: Any) -> NoReturn:
    raise TpumemError("an answer may not ask the exercise for its answer")


def prepare(lesson: str) -> None:
    for exercise in exercises.by_lesson()[lesson]:
        if isinstance(exercise, Question):
            vars(exercise).update(expected=_refuse, mistakes=_refuse)


def collect(exercise_id: str, namespace: dict[str, Any], path: str) -> None:
    exercise = exercises.find(exercise_id)
    # Without source lines, programs that differ only in comments and layout are judged once.
    usual = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        handover = hand_over(exercise, namespace.get(exercise.answer))
    finally:
        jax.config.update(_FRAMES, usual)
    Path(path).write_text(json.dumps(handover))
