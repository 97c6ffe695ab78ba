"""An answer as data that another process can judge: a plain value, or exported programs.

This is the only step that runs a student's code. A judge trusts nothing that it produces.
"""

import base64
import re
import signal
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from tpucourse import PACKAGES
from tpucourse.exercises.definition import Exercise, Sizes, Task, spelled
from tpucourse.models.meshes import cpu_mesh
from tpumem.compiler import meshes
from tpumem.model import Shape, TpumemError, UnstackWarning

FORMAT = 2
TRACE_SECONDS = 60

# {"format": 2, "exercise": id, "kind": kind, ...}, where the kind is one of
#   "missing"
#   "error"     with "message"
#   "wrong"     with "message", when `unstack` warned that it changes the result
#   "value"     with "value"
#   "program"   with "large" and "small" (jax.export, in base64), "sizes" (those of "small"),
#               "donated" (indices of argument leaves) and "returns" (see `outline`)
Handover = dict[str, Any]

_FRAMES = "jax_traceback_in_locations_limit"
# Ops that only move values about. Which of them JAX emits depends on the sizes.
_MOVES = re.compile(
    "broadcast_in_dim|concatenate|constant|convert|iota|pad|reshape|slice|transpose"
)


class _Unusable(Exception):
    """Its text is a whole message for the student."""


class _TooSlow(BaseException):  # so that an `except Exception` in the answer cannot catch it
    pass


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
        yield
        return

    def stop(*_: Any) -> None:
        raise _TooSlow

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def plain(value: Any) -> Any:
    """`value` as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.size <= 10_000:
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Shape):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item) for item in value), key=repr)
    raise TypeError(f"a {type(value).__name__} is not a number, a string or a list of them")


def _unanswered(answer: Any) -> bool:
    if isinstance(answer, Mapping | list | tuple) and answer:
        return all(map(_unanswered, answer.values() if isinstance(answer, Mapping) else answer))
    return answer is ... or answer is None


def outline(result: Any) -> str:
    """How a result is nested, as in `(array, (array, array))`. A list passes for a tuple."""
    if isinstance(result, Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(result[key])}" for key in sorted(result)) + "}"
    if isinstance(result, list | tuple):
        return "(" + ", ".join(map(outline, result)) + ")"
    return "None" if result is None else "array"


def operations(exported: jax.export.Exported) -> set[str]:
    """The kinds of op that a program computes with."""
    names = re.findall(r"\bstablehlo\.(\w+)[\s\"(]", exported.mlir_module())
    return {name for name in names if not _MOVES.fullmatch(name)}


def _donated(traced: Any) -> list[int]:
    """The arguments that the program gives away to a `jax.jit`."""
    jaxpr = traced.jaxpr.jaxpr
    given_away = [
        id(variable)
        for call in jaxpr.eqns
        for variable, donated in zip(
            call.invars, call.params.get("donated_invars", ()), strict=False
        )
        if donated
    ]
    return [i for i, variable in enumerate(jaxpr.invars) if id(variable) in given_away]


def _export(
    task: Task, answer: Callable[..., Any], mesh: Any, sizes: Sizes
) -> tuple[jax.export.Exported, dict[str, Any]]:
    facts: dict[str, Any] = {}

    def must_return(*args: Any) -> Any:
        if (result := answer(*args)) is None:
            raise _Unusable("it returns nothing. Is a `return` missing?")
        return result

    @jax.jit
    def flat(*args: Any) -> list[Any]:
        result = task.wrap(must_return)(*args)
        facts["returns"] = outline(result)
        return jax.tree.leaves(result)

    arguments = task.arguments(mesh.abstract_mesh, **sizes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        facts["donated"] = _donated(flat.trace(*arguments))
        # One platform only: the judge runs on the CPU the program that a TPU would get.
        return jax.export.export(flat, platforms=["tpu"])(*arguments), facts


def _export_at_other_sizes(task: Task, answer: Any, mesh: Any, sizes: Sizes) -> jax.export.Exported:
    """What `tpumem.fit` returns takes one size only, and has the values of the step it wraps."""
    try:
        return _export(task, answer, mesh, sizes)[0]
    except TpumemError:
        if not hasattr(answer, "__wrapped__"):
            raise
        return _export_at_other_sizes(task, answer.__wrapped__, mesh, sizes)


def _has_length_written_in(task: Task, small: jax.export.Exported, sizes: Sizes) -> bool:
    """Whether it holds as a constant the full length of a shortened axis, or a core's share."""
    shortened = [n for axis, n in task.large.items() if sizes[axis] != n]
    lengths = {n // cores for n in shortened for cores in (1, *task.axes.values())}
    telling = [n for n in lengths if n.bit_count() > 1]  # a power of two may be a slice's length
    return any(f"dense<{n}>" in small.mlir_module() for n in telling)


def _export_small(
    task: Task, answer: Callable[..., Any], mesh: Any, large: jax.export.Exported
) -> tuple[jax.export.Exported, Sizes]:
    """At the first sizes where the answer is the same kind of program as `large`, if any.

    A slice of a fixed length may not fit a shortened axis, or may leave a loop with no trips.
    """
    traced, errors = [], []
    for sizes in task.sizes_to_run:
        try:
            small = _export_at_other_sizes(task, answer, mesh, sizes)
        except Exception as error:
            errors.append(f"at {spelled(sizes)} it raises {_describe(error)}")
            continue
        is_alike = operations(small) == operations(large)
        if is_alike and not _has_length_written_in(task, small, sizes):
            return small, sizes
        traced.append((small, sizes))
    if not traced:
        raise _Unusable(
            f"it works at the exercise's sizes, but {errors[0]} Values are checked at smaller "
            "sizes, so read each size from the arguments' shapes, and do not write it in."
        )
    return traced[0]


def _programs(task: Task, answer: Any) -> dict[str, Any]:
    if not callable(answer):
        raise _Unusable(f"it should be a function, not a {type(answer).__name__}.")
    try:
        mesh = meshes.mesh(task.device, **task.axes)
        large, facts = _export(task, answer, mesh, task.large)
    except ValueError as error:
        if "context mesh" not in str(error):
            raise
        mesh = cpu_mesh(**task.axes)  # which a `shard_map` may name, as in lesson 8
        large, facts = _export(task, answer, mesh, task.large)
    small, sizes = _export_small(task, answer, mesh, large)
    large_text, small_text = (base64.b64encode(e.serialize()).decode() for e in (large, small))
    return facts | {"large": large_text, "small": small_text, "sizes": dict(sizes)}


def _describe(error: BaseException) -> str:
    first = str(error).strip().split("\n")[0][:400].rstrip(".")
    ours_and_pythons = (*map(str, PACKAGES), sysconfig.get_path("stdlib"))
    installed = ("site-packages", "dist-packages", "<frozen", *ours_and_pythons)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.line and not any(part in f.filename for part in installed)]
    where = f" (at `{own[-1].line}`)" if own else ""
    cause = ""
    if re.search(r"NoneType|got:? None", first):
        cause = " A function gives `None` when its `return` is missing."
    return f"{type(error).__name__}: {first}{where}.{cause}"


def _unfinished(error: NotImplementedError) -> Handover:
    """An untouched stub names nothing but its arguments and this error."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    code = frame.f_code
    if code.co_names == ("NotImplementedError",) and code.co_nlocals == code.co_argcount:
        return {"kind": "missing"}
    message = f"`{code.co_name}` still reaches `raise NotImplementedError`. Delete that line."
    return {"kind": "error", "message": message}


@contextmanager
def _without_source_lines() -> Iterator[None]:
    """So that programs that differ only in comments and layout are compiled and judged once."""
    usual = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES, usual)


def _content(exercise: Exercise, answer: Any) -> Handover:
    if _unanswered(answer):
        return {"kind": "missing"}
    try:
        with _time_limit(TRACE_SECONDS), _without_source_lines(), warnings.catch_warnings():
            warnings.simplefilter("error", UnstackWarning)
            if isinstance(exercise, Task):
                return {"kind": "program"} | _programs(exercise, answer)
            return {"kind": "value", "value": plain(answer)}
    except _TooSlow:
        message = f"it was still running after {TRACE_SECONDS} s. Is there an endless loop?"
    except _Unusable as error:
        message = str(error)
    except UnstackWarning as warning:
        # Its last sentence says how to silence it, which no exercise calls for.
        return {"kind": "wrong", "message": str(warning).rpartition(" If that is meant")[0]}
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError and not error.args:
            return _unfinished(error)
        message = _describe(error)
    return {"kind": "error", "message": message}


def hand_over(exercise: Exercise, answer: Any) -> Handover:
    """Whatever goes wrong in the answer is part of what is handed over; nothing is raised."""
    return {"format": FORMAT, "exercise": exercise.id} | _content(exercise, answer)
