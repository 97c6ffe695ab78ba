"""An answer as data that another process can judge: a plain value, or an exported program.

This is the only step that runs a student's code. A judge trusts nothing that it produces.
"""

import base64
import signal
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from tpucourse import PACKAGES
from tpucourse.exercises.definition import Exercise, Sizes, Task
from tpumem.model import Shape, UnstackWarning

FORMAT = 1
TRACE_SECONDS = 60

# {"format": 1, "exercise": id, "kind": kind, ...}, where the kind is one of
#   "missing"
#   "error"     with "message"
#   "wrong"     with "message", when `unstack` warned that it changes the result
#   "value"     with "value"
#   "program"   with "export" (jax.export, in base64), "donated" (indices of argument leaves)
#               and "pinned" (see Task.at)
Handover = dict[str, Any]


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


def cannot_take_sizes(exported: Any) -> bool:
    """JAX 0.10 can crash the process as it fills in the symbolic sizes of a `shard_map`."""
    symbolic = any(not isinstance(n, int) for aval in exported.in_avals for n in aval.shape)
    return symbolic and "manual_computation" in exported.mlir_module()


def _export(task: Task, answer: Any, sizes: Sizes) -> dict[str, Any]:
    kinds = (AxisType.Auto,) * len(task.axes)
    mesh = AbstractMesh(tuple(task.axes.values()), tuple(task.axes), kinds)
    arguments, program = task.arguments(mesh, **sizes), task.wrap(answer)
    with jax.sharding.use_abstract_mesh(mesh):
        donated = []
        if isinstance(program, jax.stages.Wrapped):
            info = jax.tree.leaves(program.trace(*arguments).args_info)
            donated = [i for i, argument in enumerate(info) if argument.donated]
        # One platform only: the judge runs on the CPU the very program that it compiles.
        flat = jax.jit(lambda *args: jax.tree.leaves(program(*args)))
        exported = jax.export.export(flat, platforms=["tpu"])(*arguments)
    if cannot_take_sizes(exported):
        raise ValueError("a shard_map needs real sizes")
    return {"export": base64.b64encode(exported.serialize()).decode(), "donated": donated}


def _program(task: Task, answer: Any) -> dict[str, Any]:
    if not callable(answer):
        raise TypeError(f"{task.answer} should be a function, not a {type(answer).__name__}")
    dims = jax.export.symbolic_shape(", ".join(task.symbolic.values()))
    symbolic = dict(zip(task.symbolic, dims, strict=True))
    for pinned in range(len(task.pinnable) + 1):
        with suppress(Exception):  # if real sizes are not what it lacks, it fails again below
            return _export(task, answer, task.at(symbolic, pinned)) | {"pinned": pinned}
    return _export(task, answer, task.fixed) | {"pinned": None}


def _describe(error: BaseException) -> str:
    first = str(error).strip().split("\n")[0][:400]
    installed = ("site-packages", "dist-packages", *map(str, PACKAGES), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.line and not any(part in f.filename for part in installed)]
    return f"{type(error).__name__}: {first}" + (f" (at `{own[-1].line}`)" if own else "")


def hand_over(exercise: Exercise, answer: Any) -> Handover:
    """Whatever goes wrong in the answer is part of what is handed over; nothing is raised."""
    head = {"format": FORMAT, "exercise": exercise.id}
    if _unanswered(answer):
        return head | {"kind": "missing"}
    try:
        with _time_limit(TRACE_SECONDS), warnings.catch_warnings():
            warnings.simplefilter("error", UnstackWarning)
            if isinstance(exercise, Task):
                return head | {"kind": "program"} | _program(exercise, answer)
            return head | {"kind": "value", "value": plain(answer)}
    except _TooSlow:
        message = f"it was still running after {TRACE_SECONDS} s. Is there an endless loop?"
    except UnstackWarning as warning:
        # Its last sentence says how to silence it, which no exercise calls for.
        return head | {"kind": "wrong", "message": str(warning).rpartition(" If that is meant")[0]}
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError and not error.args:
            return head | {"kind": "missing"}
        message = _describe(error)
    return head | {"kind": "error", "message": message}
