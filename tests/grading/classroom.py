"""Submissions of lesson 6, whose question needs no compile."""

import csv
import json
from functools import cache
from pathlib import Path

from tpucourse import exercises
from tpucourse.build.assignments import assignments
from tpucourse.build.course import Course

ROOT = Path(__file__).resolve().parents[2]
COURSE = Course.find(ROOT)
LESSON = "06_unstacking"

KEPT = 'planned["batch"] * planned["sequence"] * planned["vocab"]'
ONE = "lambda x: head.loss(x[0][None], w, x[1][None])"
MAPPED = f"return jax.lax.map({ONE}, (h, targets)).sum()"
LEAN = f"return jax.lax.map(jax.checkpoint({ONE}), (h, targets)).sum()"
MEAN = (
    f"return jnp.where(keep, jax.lax.map(jax.checkpoint({ONE}), (h, targets)), 0).sum()"
    " / keep.sum()"
)


@cache
def known():
    return assignments(COURSE)


def number_for(variant):
    question = exercises.find("kept-by-gradient")
    return str(question.expected(question.given(variant)))


def answered(**answers):
    """The lesson's code cells, with these values and function bodies in the place of the stubs."""
    cells = list(known()[LESSON].cells)
    for name, code in answers.items():
        (i,) = [i for i, c in enumerate(cells) if f"def {name}(" in c or f"{name} = ..." in c]
        cells[i] = cells[i].replace("raise NotImplementedError", code)
        cells[i] = cells[i].replace(f"{name} = ...", f"{name} = {code}")
    return cells


def after_imports(cells, *added):
    return [*cells[:2], *added, *cells[2:]]


def notebook(cells, outputs=()):
    """As bare as Colab or a text editor may leave it: no metadata at all."""
    code = [{"cell_type": "code", "source": c.splitlines(True), "outputs": outputs} for c in cells]
    return json.dumps({"cells": code, "nbformat": 4})


def hand_in(folder, files):
    """`files` maps a path to a list of cells or to the file's text."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else notebook(content))
    return folder


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
