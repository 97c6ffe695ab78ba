"""A handed-over program: open it, compile it, and compare its values on CPU devices."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from tpucourse.checking.handover import Handover, hand_over
from tpucourse.exercises.definition import Sizes, Task
from tpucourse.models.meshes import cpu_mesh
from tpumem.compiler import meshes
from tpumem.compiler.profiling import profile
from tpumem.model import CompilerError, Profile
from tpumem.run import equivalence

COMPILE_SECONDS = 120
RUN_SECONDS = 60

# A program may call out only for these, which are annotations or plain arithmetic.
_HARMLESS = re.compile(
    r"shape_assertion|Sharding|SPMD\w+|LayoutConstraint|AllocateBuffer|ApproxTopK"
    r"|(xla\.sdy|mhlo|stablehlo)\.\w+"
)


class AnswerError(Exception):
    """The program is at fault, and not the machine or our code. Its text is for the student."""


@dataclass(frozen=True)
class Program:
    exported: jax.export.Exported
    sizes: Sizes
    axes: Mapping[str, int]
    donated: tuple[int, ...]


@contextmanager
def _blaming_the_answer() -> Iterator[None]:
    """A student's program can fail in any way, but a full disk or a crash is not its doing."""
    try:
        yield
    except TimeoutError:
        raise AnswerError(
            f"Your answer was still running after {RUN_SECONDS} s. Is there an endless loop? "
            "Restart the kernel to stop it."
        ) from None
    except (AnswerError, OSError, MemoryError):
        raise
    except Exception as error:
        first = str(error).strip().split("\n")[0][:400]
        if not isinstance(error, CompilerError):
            raise AnswerError(
                f"Your answer could not be run: {type(error).__name__}: {first}"
            ) from error
        if "rejected the program" in first:
            raise AnswerError(f"Your answer did not compile: {first}") from error
        raise


def _deserialize(text: str) -> jax.export.Exported:
    exported = jax.export.deserialize(bytearray(base64.b64decode(text)))
    calls = re.findall(r'custom_call @"?([^\s("]+)', exported.mlir_module())
    foreign = [call for call in calls if not _HARMLESS.fullmatch(call)]
    if foreign or exported.platforms != ("tpu",):
        what = f"calls {foreign[0]}" if foreign else "is not one program for the TPU"
        raise AnswerError(f"Your answer {what}. A check runs no kernel, callback or offloading.")
    return replace(exported, disabled_safety_checks=(jax.export.DisabledSafetyCheck.platform(),))


def open_programs(task: Task, handover: Handover) -> list[Program]:
    """The program to compile, and then those to run."""
    with _blaming_the_answer():
        donated = tuple(handover["donated"])
        programs = [Program(_deserialize(handover["large"]), task.large, task.axes, donated)]
        for name, run in task.runs.items():
            sizes = run.sizes[run.sizes.index(handover["sizes"][name])]
            programs.append(Program(_deserialize(handover[name]), sizes, run.axes, donated))
    return programs


def compile_program(task: Task, program: Program, machine: str) -> Profile:
    mesh = meshes.mesh(machine, **task.axes)
    leaves = jax.tree.leaves(task.arguments(mesh, **program.sizes))

    def your_answer(*leaves: Any) -> Any:
        return program.exported.call(*leaves)

    with _blaming_the_answer():
        jitted = jax.jit(your_answer, donate_argnums=program.donated)
        return profile(jitted, *leaves, cycles=False, timeout=COMPILE_SECONDS)


def compile_reference(task: Task, machine: str) -> Profile:
    """By the same route as an answer, so that the reference's own figures are exactly 1×."""
    unrun = replace(task, small=(), long=())
    (program,) = open_programs(unrun, hand_over(unrun, task.reference))
    return compile_program(task, program, machine)


def _inputs(task: Task, mesh: Any, sizes: Sizes, seed: int) -> Any:
    rng = np.random.default_rng(seed)

    def draw(leaf: Any) -> np.ndarray:
        if np.issubdtype(leaf.dtype, np.integer):
            values = rng.integers(task.integers_below(sizes), size=leaf.shape)
        elif leaf.dtype == bool:
            values = rng.random(leaf.shape) < 0.7
        else:
            values = 0.3 * rng.standard_normal(leaf.shape, np.float32)
        return np.asarray(values)

    def place(values: np.ndarray, leaf: Any) -> jax.Array:
        return jax.device_put(np.asarray(values, leaf.dtype), leaf.sharding)

    arguments = task.arguments(mesh, **sizes)
    return jax.tree.map(place, task.prepare(*jax.tree.map(draw, arguments)), arguments)


def _run(task: Task, fn: Callable[..., Any], like: Program, seed: int) -> list[np.ndarray]:
    mesh = cpu_mesh(**like.axes)
    with jax.set_mesh(mesh):
        inputs = _inputs(task, mesh, like.sizes, seed)
        return jax.tree.leaves(equivalence.run(fn, inputs, RUN_SECONDS))


_right_results: dict[str, list[np.ndarray]] = {}  # a student checks one task many times


def run_program(task: Task, program: Program, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each output on random inputs, with the reference's."""
    if (key := f"{task.id} {program.sizes} {seed}") not in _right_results:
        for older in list(_right_results)[:-1]:  # a task has at most two runs
            del _right_results[older]
        _right_results[key] = _run(task, task.wrap(task.reference), program, seed)
    with _blaming_the_answer():
        got = _run(task, lambda *a: program.exported.call(*jax.tree.leaves(a)), program, seed)
        pairs = zip(got, _right_results[key], strict=True)
        return [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in pairs]


def difference(name: str, got: np.ndarray, want: np.ndarray, tolerance: float) -> str | None:
    if got.shape != want.shape:
        return f"{name} has shape {got.shape}, and should have shape {want.shape}."
    gap, scale = equivalence.largest_error(got, want)
    scale = scale or 1.0
    if gap <= tolerance * scale:
        return None
    if not np.isfinite(got).all():
        return f"{name} holds NaN or infinity."
    if not got.any():
        return f"{name} is zero throughout, so nothing flows into it."
    factor = float(np.vdot(got, want) / np.vdot(want, want)) if want.any() else 0.0
    if got.ndim and np.abs(got - factor * want).max() <= tolerance * scale * abs(factor):
        return (
            f"{name} is {factor:.4g} times what it should be. Look for a missing or extra factor."
        )
    if got.ndim:
        return f"{name} is off by up to {gap / scale:.2%} of its largest value."
    is_far = 0 < abs(factor) < 0.6 or abs(factor) > 1.6
    ratio = f" Yours is {factor:.3g} times the original's." if is_far else ""
    return f"{name} is {float(got):.6g}, and the original gives {float(want):.6g}.{ratio}"
