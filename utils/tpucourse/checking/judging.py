"""From a hand-over to a verdict.

A program is judged twice: its values on CPU devices, and its memory on the TPU compiler.
"""

import base64
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpucourse.checking.handover import FORMAT, Handover, cannot_take_sizes, plain
from tpucourse.exercises.definition import Exercise, Question, Sizes, Task, Verdict
from tpucourse.models.meshes import cpu_mesh
from tpumem.compiler import equivalence, meshes, runtime
from tpumem.compiler.profiling import profile
from tpumem.cost.collectives import collectives
from tpumem.model import CompilerError, Profile, size

COMPILE_SECONDS = 120
RUN_SECONDS = 60

# A program may call out only for these, which are annotations or plain arithmetic.
_HARMLESS = re.compile(
    r"shape_assertion|Sharding|SPMD\w+|LayoutConstraint|AllocateBuffer|ApproxTopK"
    r"|(xla\.sdy|mhlo|stablehlo)\.\w+"
)


def judge(
    exercise: Exercise, handover: Handover, variant: str, seed: int = 0, large: Sizes | None = None
) -> Verdict:
    """A grader passes a `seed` for the inputs and `large` sizes that the student has not seen."""
    kind = handover.get("kind") if handover.get("format") == FORMAT else None
    if kind == "missing":
        return Verdict("not attempted", f"Fill in `{exercise.answer}`, then run this cell again.")
    if kind == "error":
        return Verdict("error", f"Your answer could not be used: {handover.get('message')}")
    if kind == "wrong":
        return Verdict("wrong", str(handover.get("message")))
    if kind == "value" and isinstance(exercise, Question):
        return _judge_value(exercise, handover.get("value"), variant)
    if kind == "program" and isinstance(exercise, Task):
        return judge_program(exercise, handover, seed, large or exercise.large)
    return Verdict("error", "What the notebook handed over is not an answer to this exercise.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _same(a: Any, b: Any, tolerance: float) -> bool:
    if _is_number(a) and _is_number(b):
        return a == b or math.isclose(a, b, rel_tol=tolerance)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key], tolerance) for key in a)
    if isinstance(a, str) and isinstance(b, str):
        return a.strip().lower() == b.strip().lower()
    return type(a) is type(b) and a == b


def _judge_value(question: Question, value: Any, variant: str) -> Verdict:
    given = question.given(variant)

    def matches(other: Any) -> bool:
        other = question.normalize(plain(other))
        try:
            return _same(question.normalize(value), other, question.tolerance)
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError):
            return False  # not even the right form

    if matches(question.expected(given)):
        return Verdict("correct", question.why)
    for mistake, remark in question.mistakes(given):
        if matches(mistake):
            return Verdict("wrong", remark)
    return Verdict("wrong", f"You gave {str(value)[:200]}. The answer should be {question.form}.")


class _Rejected(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def _exported(handover: Handover) -> Any:
    exported = jax.export.deserialize(bytearray(base64.b64decode(handover["export"])))
    calls = re.findall(r'custom_call @"?([^\s("]+)', exported.mlir_module())
    foreign = [call for call in calls if not _HARMLESS.fullmatch(call)]
    if foreign or exported.platforms != ("tpu",) or cannot_take_sizes(exported):
        what = f"calls {foreign[0]}" if foreign else "is not one program for the TPU"
        raise _Rejected(Verdict("error", f"Your answer {what}. Use plain JAX operations only."))
    return replace(exported, disabled_safety_checks=(jax.export.DisabledSafetyCheck.platform(),))


def _inputs(task: Task, described: Any, sizes: Sizes, seed: int) -> Any:
    rng = np.random.default_rng(seed)

    def draw(leaf: Any) -> jax.Array:
        if np.issubdtype(leaf.dtype, np.integer):
            values = rng.integers(task.integers_below(sizes), size=leaf.shape)
        elif leaf.dtype == bool:
            values = rng.random(leaf.shape) < 0.7
        else:
            values = 0.3 * rng.standard_normal(leaf.shape, np.float32)
        return jax.device_put(np.asarray(values, leaf.dtype), leaf.sharding)

    return jax.tree.map(draw, described)


def _run(fn: Callable[..., Any], inputs: Any) -> list[np.ndarray]:
    try:
        outputs = equivalence.run(fn, inputs, RUN_SECONDS)
    except TimeoutError:
        message = f"It was still running after {RUN_SECONDS} s. Is there an endless loop?"
        raise _Rejected(Verdict("error", f"{message} Restart the kernel to stop it.")) from None
    return [np.asarray(output, np.float64) for output in jax.tree.leaves(outputs)]


def _difference(name: str, got: np.ndarray, want: np.ndarray, tolerance: float) -> str | None:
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
            f"{name} is {factor:.3g} times what it should be. Look for a missing or extra factor."
        )
    if got.ndim:
        return f"{name} is off by up to {gap / scale:.1%} of its largest value."
    ratio = f", {factor:.3g} times the" if 0 < abs(factor) < 0.6 or abs(factor) > 1.6 else ", not"
    return f"{name} is {float(got):.5g}{ratio} {float(want):.5g} that the original gives."


def _check_values(task: Task, call: Callable[..., Any], sizes: Sizes, seed: int) -> None:
    mesh = cpu_mesh(**task.axes)
    with jax.set_mesh(mesh):
        inputs = _inputs(task, task.arguments(mesh, **sizes), sizes, seed)
        wanted, got = _run(task.wrap(task.reference), inputs), _run(call, inputs)
    if len(got) != len(wanted):
        message = f"It returns {len(got)} arrays, and should return: {', '.join(task.outputs)}."
        raise _Rejected(Verdict("wrong", message))
    for name, ours, theirs in zip(task.outputs, wanted, got, strict=True):
        if difference := _difference(name, theirs, ours, task.tolerance):
            at = ", ".join(f"{axis} {n}" for axis, n in sizes.items())
            raise _Rejected(Verdict("wrong", f"On random inputs ({at}), {difference}"))


def _compile(task: Task, call: Callable[..., Any], donated: Any, sizes: Sizes) -> Profile:
    leaves, tree = jax.tree.flatten(task.arguments(meshes.mesh(task.device, **task.axes), **sizes))

    def your_answer(*leaves: Any) -> Any:
        return call(*jax.tree.unflatten(tree, leaves))

    jitted = jax.jit(your_answer, donate_argnums=tuple(donated))
    return profile(jitted, *leaves, cycles=False, timeout=COMPILE_SECONDS)


def compile_answer(task: Task, handover: Handover, sizes: Sizes) -> Profile:
    return _compile(task, _exported(handover).call, handover["donated"], sizes)


def compile_reference(task: Task, sizes: Sizes) -> Profile:
    return _compile(task, task.wrap(task.reference), (), sizes)


def budgets(task: Task, compiled: Profile, sizes: Sizes) -> Iterator[tuple[str, int, int]]:
    """What is limited, how much of it the program takes, and how much it may."""
    if task.memory:
        yield "temporaries", compiled.temp_bytes or 0, task.memory(sizes)
    if task.peak:
        yield "peak", compiled.needed_bytes or 0, task.peak(sizes)
    if task.traffic:
        moved = sum(c.bytes * c.executions for c in collectives(compiled))
        yield "traffic", moved, task.traffic(sizes)


def _largest(compiled: Profile) -> str:
    worth_naming = (compiled.temp_bytes or 0) / 50
    listed = [
        f"{b.shape.brief} ({size(b.bytes)})"
        for b in compiled.peak_buffers
        if b.kind == "temporary" and b.shape and b.bytes >= worth_naming
    ]
    return f"The largest temporaries at the peak: {', '.join(listed[:3])}." if listed else ""


def _has_uncounted_traffic(compiled: Profile) -> bool:
    endless = {op.name for op in compiled.ops if op.opcode == "while" and op.trips is None}
    return any(endless.intersection(c.op.inside) for c in collectives(compiled))


def _hold_to_budgets(task: Task, compiled: Profile, sizes: Sizes) -> Verdict:
    taken = list(budgets(task, compiled, sizes))
    spent = "; ".join(f"{what} {size(n)}, budget {size(limit)}" for what, n, limit in taken)
    at = ", ".join(f"{axis} {n}" for axis, n in sizes.items())
    figures = f"Compiled for a {task.device} ({at}): {spent}."
    line = task.memory(sizes) if task.memory else None
    if task.peak and line is None:  # what the budget leaves once arguments and outputs are in
        line = max(0, task.peak(sizes) - (compiled.needed_bytes or 0) + (compiled.temp_bytes or 0))
    over = [what for what, n, limit in taken if n > limit]
    if not over and task.traffic and _has_uncounted_traffic(compiled):
        message = (
            "The values are right, but cores talk inside a loop whose trips the compiler cannot "
            "count, so the traffic has no bound. Use `lax.scan` or `lax.map`."
        )
        return Verdict("over budget", message, compiled, line)
    if not over:
        return Verdict("correct", f"The values match the original's. {figures}", compiled, line)
    advice = [task.explain(compiled, sizes), _largest(compiled) if over != ["traffic"] else None]
    message = " ".join(["The values are right.", figures, *filter(None, advice)])
    return Verdict("over budget", message, compiled, line)


def judge_program(task: Task, handover: Handover, seed: int, large: Sizes) -> Verdict:
    runtime.prepare()  # a missing compiler is not the student's mistake
    try:
        exported = _exported(handover)
        run_at, compile_at = (task.at(sizes, handover["pinned"]) for sizes in (task.small, large))
        compiled = _compile(task, exported.call, handover["donated"], compile_at)
        _check_values(task, exported.call, run_at, seed)
    except _Rejected as rejection:
        return rejection.verdict
    except CompilerError as error:
        return Verdict("error", f"Your answer did not compile: {str(error)[:400]}")
    except Exception as error:  # the program is the student's, and can fail in any way
        first = str(error).strip().split("\n")[0][:400]
        return Verdict("error", f"Your answer could not be run: {type(error).__name__}: {first}")
    return _hold_to_budgets(task, compiled, compile_at)
