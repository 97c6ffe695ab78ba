"""An answer as data that another process can judge: a plain value, or exported programs.

This is the only step that runs a student's code. A judge trusts nothing that it produces.
"""

import base64
import math
import re
import signal
import struct
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import jax
import numpy as np

from tpucourse import PACKAGES
from tpucourse.exercises.definition import Exercise, Run, Sizes, Task, spelled
from tpucourse.models.meshes import cpu_mesh, machine
from tpumem.compiler import meshes
from tpumem.model import Shape, TpumemError
from tpumem.search.fit_result import Fit

FORMAT = 3
TRACE_SECONDS = 60

# {"format": 3, "exercise": id, "kind": kind, ...}, where the kind is one of
#   "missing"
#   "error"     with "message"
#   "wrong"     with "message", when tracing it already shows that its result is wrong
#   "value"     with "value"
#   "program"   with "large" and each of the task's runs, such as "small" (jax.export, in base64),
#               "sizes" (those of each run) and "donated" (indices of argument leaves)
Handover = dict[str, Any]

READ_THE_SHAPES = (
    "Values are checked at smaller sizes, so read each size from the arguments' shapes, and do not "
    "write it in."
)
# Errors whose own words do not name their usual cause.
_CAUSES = {
    r"NoneType|(got:?|produced) None": "A function gives `None` when its `return` is missing.",
    r"specified backend cpu is different|require devices to be present": (
        "An answer cannot call back into Python, so take out any `jax.debug.print` or callback."
    ),
    r"Run tpumem.fit again": "What `tpumem.fit` returns takes one size only, so check it as it is.",
}

_FRAMES = "jax_traceback_in_locations_limit"
# Ops that only move values about. Which of them JAX emits depends on the sizes.
_MOVES = re.compile(
    "broadcast_in_dim|concatenate|constant|convert|iota|pad|reshape|slice|transpose"
    "|all_gather|reduce_scatter|partition_id|remainder"  # the last two are `axis_index`
)


class _Unusable(Exception):
    """Its text is a whole message for the student."""


class _Wrong(Exception):
    """Likewise, for an answer that can be traced and cannot be right."""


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


def _outline(result: Any) -> str:
    """How a result is nested, as in `(array, (array, array))`. A list passes for a tuple."""
    if isinstance(result, Mapping):
        return "{" + ", ".join(f"{key!r}: {_outline(result[key])}" for key in sorted(result)) + "}"
    if isinstance(result, list | tuple):
        return "(" + ", ".join(map(_outline, result)) + ")"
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
) -> tuple[jax.export.Exported, list[int]]:
    """The program, and the arguments that it donates."""

    def like_the_reference(*args: Any) -> Any:
        if (result := answer(*args)) is None:
            raise _Unusable("it returns nothing. Is a `return` missing?")
        found, wanted = _outline(result), _outline(jax.eval_shape(task.reference, *args))
        if found != wanted:
            raise _Wrong(f"It returns `{found[:200]}`, and should return `{wanted}`.")
        return result

    arguments, tree = jax.tree.flatten(task.arguments(mesh.abstract_mesh, **sizes))

    @jax.jit
    def flat(*leaves: Any) -> list[Any]:  # an exported program cannot hold a module's structure
        return jax.tree.leaves(task.wrap(like_the_reference)(*jax.tree.unflatten(tree, leaves)))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        donated = _donated(flat.trace(*arguments))
        # One platform only: the judge runs on the CPU the program that a TPU would get.
        return jax.export.export(flat, platforms=["tpu"])(*arguments), donated


def _export_at_other_sizes(task: Task, answer: Any, mesh: Any, sizes: Sizes) -> jax.export.Exported:
    """What `tpumem.fit` returns takes one size only, and has the values of the step it wraps."""
    try:
        return _export(task, answer, mesh, sizes)[0]
    except TpumemError:
        if not hasattr(answer, "__wrapped__"):
            raise
        return _export_at_other_sizes(task, answer.__wrapped__, mesh, sizes)


def _constants(exported: jax.export.Exported) -> set[float]:
    """Its scalars, less the integer powers of two: those may be the lengths of slices."""
    text = exported.mlir_module()
    integers = map(int, re.findall(r"dense<(\d+)>", text))
    decimals = map(float, re.findall(r"dense<(\d+\.[\de+]+)>", text, re.IGNORECASE))
    bits = map(bytes.fromhex, re.findall(r"dense<0x(\w{8})>", text))
    floats = [*decimals, *(struct.unpack(">f", each)[0] for each in bits)]
    return {*floats, *(n for n in integers if n.bit_count() > 1)}


def size_written_in(
    task: Task, large: jax.export.Exported, small: jax.export.Exported, sizes: Sizes
) -> int | None:
    """A constant of both programs that looks as if it should have shrunk with `sizes`.

    That is a product of full lengths of which one was shortened, or a core's share of it. Any
    program may hold a 1, a 2 or a 4.
    """
    in_both = (_constants(large) & _constants(small)) - {1, 2, 4}
    for count in range(1, len(task.large) + 1):
        for axes in combinations(task.large, count):
            full, shortened = (math.prod(s[axis] for axis in axes) for s in (task.large, sizes))
            for cores in (1, *task.axes.values()):
                if full != shortened and full // cores in in_both:
                    return full // cores
    return None


def _export_small(
    task: Task, answer: Callable[..., Any], mesh: Any, large: jax.export.Exported, run: Run
) -> tuple[jax.export.Exported, Sizes]:
    """At the first sizes where the answer is the same kind of program as `large`, if any.

    A slice of a fixed length may not fit a shortened axis, or may leave a loop with no trips.
    """
    traced, errors = [], []
    for sizes in run.sizes:
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be about the small sizes
                small = _export_at_other_sizes(task, answer, mesh, sizes)
        except Exception as error:
            errors.append(f"at {spelled(sizes)} it raises {_describe(error)}")
            continue
        is_alike = operations(small) == operations(large)
        if is_alike and not size_written_in(task, large, small, sizes):
            return small, sizes
        traced.append((small, sizes))
    if not traced:
        raise _Unusable(f"it works at the exercise's sizes, but {errors[0]} {READ_THE_SHAPES}")
    return traced[0]


def _programs(task: Task, answer: Any) -> dict[str, Any]:
    if isinstance(answer, Fit):
        answer = answer.fn
    if isinstance(answer, jax.Array):
        raise _Unusable("it should be a function, not an array. Pass it without calling it.")
    if not callable(answer):
        raise _Unusable(f"it should be a function, not a {type(answer).__name__}.")
    try:
        mesh = meshes.mesh(machine(), **task.axes)
        large, donated = _export(task, answer, mesh, task.large)
    except ValueError as error:
        if "context mesh" not in str(error):
            raise
        mesh = cpu_mesh(**task.axes)  # which a `shard_map` may name, as in lesson 8
        large, donated = _export(task, answer, mesh, task.large)
    exports, sizes = {"large": large}, {}
    for name, run in task.runs.items():
        on = mesh if run.axes == task.axes else cpu_mesh(**run.axes)
        exports[name], sizes[name] = _export_small(task, answer, on, large, run)
    texts = {name: base64.b64encode(each.serialize()).decode() for name, each in exports.items()}
    return {**texts, "sizes": sizes, "donated": donated}


def _describe(error: BaseException) -> str:
    first = str(error).strip().split("\n")[0].rstrip(".")
    causes = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, first)]
    ours_and_pythons = (*map(str, PACKAGES), sysconfig.get_path("stdlib"))
    installed = ("site-packages", "dist-packages", "<frozen", *ours_and_pythons)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.line and not any(part in f.filename for part in installed)]
    where = f" (at `{own[-1].line}`)" if own else ""
    shown = first if len(first) <= 400 else first[:400].rsplit(" ", 1)[0] + " …"
    return " ".join([f"{type(error).__name__}: {shown}{where}.", *causes])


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
        with _time_limit(TRACE_SECONDS), _without_source_lines():
            if isinstance(exercise, Task):
                return {"kind": "program"} | _programs(exercise, answer)
            return {"kind": "value", "value": plain(answer)}
    except _TooSlow:
        message = f"it was still running after {TRACE_SECONDS} s. Is there an endless loop?"
    except _Unusable as error:
        message = str(error)
    except _Wrong as error:
        return {"kind": "wrong", "message": str(error)}
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError and not error.args:
            return _unfinished(error)
        message = _describe(error)
    return {"kind": "error", "message": message}


def hand_over(exercise: Exercise, answer: Any) -> Handover:
    """Whatever goes wrong in the answer is part of what is handed over; nothing is raised."""
    return {"format": FORMAT, "exercise": exercise.id} | _content(exercise, answer)
