"""Which of a notebook's cells to run, and when to collect each answer.

Every cell that the student wrote or changed is run. Of a cell that is still as the lesson gave it,
only the statements are run that set a name which those need.
"""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from tpucourse.build.assignments import Assignment
from tpucourse.exercises.definition import Exercise

Step = dict[str, Any]  # {"cell": number, "source": code} or {"exercise": id}

_START = re.compile(r"""^(?:tpucourse|teaching)\.start\((?:['"]([^'"\n]*)['"])?\)""", re.MULTILINE)
_SETTINGS = re.compile(r"config\.update\(|^jax\.set_mesh\(|os\.environ\[|sys\.path", re.MULTILINE)
# Notebooks that were handed out with version 0.1.0 import the course under its older names.
_COURSE_IMPORT = re.compile(
    r"from (tpucourse|tpumem\.teaching|tpumem\.views\.explorers)\b.* import "
)
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "sort"}


@dataclass(frozen=True)
class _Cell:
    number: int  # among the code cells, from 1
    source: str
    own: bool  # written or changed by the student
    sets: frozenset[str]
    uses: frozenset[str]


def normalized(source: str) -> str:
    """A cell without what is no work of a student's: white space, and imports of the course."""
    lines = (line.rstrip() for line in source.splitlines())
    return "\n".join(line for line in lines if line and not _COURSE_IMPORT.match(line))


def variant_in(cells: list[str]) -> str | None:
    """The variant that the setup cell names; "" for the public one."""
    return next((found[1] or "" for cell in cells if (found := _START.search(cell))), None)


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


def _mutated(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        target: Any = None
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node.value
        elif isinstance(node, ast.Attribute) and (node.attr in _MUTATORS or node.attr[:3] == "def"):
            target = node.value  # also `f.defvjp(...)`
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id


@lru_cache(maxsize=4096)
def _names(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that a cell may set, and those that it may use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree, top = ast.parse(source), symtable.symtable(source, "cell", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # perhaps IPython can read it
        words = frozenset(re.findall(r"[^\W\d]\w*", source))
        return words, words
    symbols = [s for t in _scopes(top) for s in t.get_symbols() if t is top or s.is_global()]
    uses = {s.get_name() for s in symbols if s.is_referenced()}
    increased = [node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)]
    uses |= {target.id for target in increased if isinstance(target, ast.Name)}
    sets = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    return frozenset(sets | (set(_mutated(tree)) & uses)), frozenset(uses)


def _is_setup(source: str, assignment: Assignment) -> bool:
    """The setup cell, which differs from one release to another."""
    first = normalized(assignment.cells[0]).partition("\n")[0]
    lines = normalized(source).splitlines()
    return bool(lines) and lines[0] == first and bool(_START.fullmatch(lines[-1]))


def _cells(assignment: Assignment, sources: list[str]) -> list[_Cell]:
    given = set(map(normalized, assignment.cells[1:]))  # the setup cell is always run
    cells = [
        _Cell(number, source, normalized(source) not in given, *_names(source))
        for number, source in enumerate(sources, 1)
        if source.strip()
    ]
    # A stub that was left below a filled-in copy of itself must not undo the answer.
    for stub in [
        c for c in cells if not c.own and re.search("# Your (code|answer) here", c.source)
    ]:
        filled = [c for c in cells if c.own and c.sets & stub.sets]
        if filled and filled[0].number < stub.number:
            cells.remove(stub)
            cells.insert(cells.index(filled[0]), stub)
    return cells


def _statements(cell: _Cell) -> list[_Cell]:
    try:
        ends = sorted({node.end_lineno or 0 for node in ast.parse(cell.source).body})
    except SyntaxError:  # a magic
        return [cell]
    lines = cell.source.split("\n")
    parts = ("\n".join(lines[start:end]) for start, end in pairwise([0, *ends]))
    return [_Cell(cell.number, part, False, *_names(part)) for part in parts]


def _needed(cells: list[_Cell], answers: set[str]) -> list[_Cell]:
    cells = [part for cell in cells for part in ([cell] if cell.own else _statements(cell))]
    chosen = {cell for cell in cells if cell.own or _SETTINGS.search(cell.source)}
    while True:
        wanted = answers.union(*(cell.uses for cell in chosen))
        more = {cell for cell in cells if cell.sets & wanted or "import *" in cell.source} - chosen
        if not more:
            return [cell for cell in cells if cell in chosen]
        chosen |= more


def _moment(exercise: Exercise, cells: list[_Cell]) -> _Cell:
    """Where the student last checked or set the answer. Later cells may redefine its helpers."""
    checks = re.compile(
        rf"""check\(\s*['"]{re.escape(exercise.id)}['"]\s*,\s*{exercise.answer}\b"""
    )
    setting = [cell for cell in cells if exercise.answer in cell.sets]
    seen = [c for c in cells if checks.search(c.source) or (c.own and c in setting)]
    return (seen or setting or cells)[-1]


def plan(assignment: Assignment, sources: list[str], every_cell: bool = False) -> list[Step]:
    """No steps at all if the student has changed nothing."""
    cells = _cells(assignment, sources)
    if not any(cell.own and not _is_setup(cell.source, assignment) for cell in cells):
        return []
    answers = {exercise.answer for exercise in assignment.exercises}
    chosen = cells if every_cell else _needed(cells, answers)
    moments = {exercise.id: _moment(exercise, cells) for exercise in assignment.exercises}
    steps: list[Step] = []
    for cell in cells:
        if parts := [part.source for part in chosen if part.number == cell.number]:
            steps.append({"cell": cell.number, "source": "\n".join(parts)})
        steps += [{"exercise": name} for name, moment in moments.items() if moment is cell]
    return steps
