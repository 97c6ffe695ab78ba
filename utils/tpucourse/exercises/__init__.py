"""The course's exercises: a module for each lesson, with `LESSON` and `EXERCISES`."""

import pkgutil
from functools import cache
from importlib import import_module

from tpucourse.exercises.definition import Exercise
from tpumem.model import TpumemError


@cache
def by_lesson() -> dict[str, tuple[Exercise, ...]]:
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if m.name.startswith("lesson"))
    modules = [import_module(f"{__name__}.{name}") for name in names]
    return {module.LESSON: tuple(module.EXERCISES) for module in modules}


def find(exercise_id: str) -> Exercise:
    for exercises in by_lesson().values():
        for exercise in exercises:
            if exercise.id == exercise_id:
                return exercise
    raise TpumemError(f"there is no exercise {exercise_id!r}; keep the name that the lesson gave")
