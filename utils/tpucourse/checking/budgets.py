"""Hold a program with the right values to its budgets, and say why it misses one."""

import re
from collections import Counter

from tpucourse.checking.programs import AnswerError, Program, compile_reference
from tpucourse.checking.two_sizes import share_of_products
from tpucourse.exercises.definition import Spending, Task, Verdict, spelled
from tpucourse.exercises.llama_tasks import SAVED_MARK
from tpucourse.exercises.tasks import brief, busiest, temporaries_at_peak
from tpumem.cost.collectives import collectives
from tpumem.cost.estimate import cost
from tpumem.model import Profile, Shape, an, find_device, size

_UNCOUNTED = (
    "But {} inside a loop whose trips the compiler cannot count, so the {} has no bound. Use "
    "`lax.scan` or `lax.map`."
)


def _largest(compiled: Profile, memory: Spending) -> str:
    listed = [brief(b) for b in temporaries_at_peak(compiled) if b.bytes >= memory.taken / 50]
    return f"The largest temporaries at the peak: {', '.join(listed[:3])}." if listed else ""


def _most_traffic(compiled: Profile) -> str:
    most = busiest(compiled)
    named = f"{most.kind} of {most.shape.brief if most.shape else most.op.name}"
    times = f", {most.executions} times over" if most.executions > 1 else ""
    return f"The most traffic is from the {named}{times}: {size(most.total_bytes)}."


def _padded_on_paper(task: Task, large: Program, budget: float) -> str | None:
    """Speak if one of the task's `padded_ops` makes an array whose tiles exceed the budget."""
    made = re.findall(r"stablehlo\.(\w+).* -> tensor<((?:\d+x)+)", large.exported.mlir_module())
    for op, lengths in made:
        dims = tuple(map(int, lengths[:-1].split("x")))
        shape = Shape("f32", dims, tuple(reversed(range(len(dims)))), ((8, 128),))
        if op in task.padded_ops and len(dims) > 1 and shape.bytes > budget:
            return (
                f"But this compiler pads nothing. A `{op}` of yours makes {shape.brief}, whose "
                f"last axis has length {dims[-1]}, and takes 128 in a TPU's tiles. There it "
                f"would be up to {size(shape.bytes)}, which is over the budget."
            )
    return None


def _saved(large: Program) -> list[Shape]:
    """What crosses the barrier of `marking_what_is_saved`."""
    marked = re.search(rf"optimization_barrier (.*){SAVED_MARK}", large.exported.mlir_module())
    if marked is None:
        raise AnswerError("What the notebook handed over does not show what it saves.")
    names = {"i1": "pred", "i32": "s32"}
    return [
        Shape(names.get(kind, kind), tuple(map(int, lengths.split("x")[:-1])))
        for lengths, kind in re.findall(r"tensor<((?:\d+x)*)(\w+)>", marked[1])
    ]


def _bytes(arrays: list[Shape]) -> int:
    return sum(array.bytes for array in arrays)


def _largest_saved(arrays: list[Shape]) -> str:
    alike = sorted(Counter(arrays).items(), key=lambda each: -each[1] * each[0].bytes)
    listed = [f"{n} × {array.brief} ({size(n * array.bytes)})" for array, n in alike[:3]]
    return f"The most is saved in: {', '.join(listed)}."


def _saved_in_another_type(dtype: str, arrays: list[Shape]) -> str | None:
    if not dtype or 2 * _bytes([x for x in arrays if x.dtype == dtype]) >= _bytes(arrays):
        return None
    return f"Most of what it saves should be {dtype}. {_largest_saved(arrays)}"


def _taken(task: Task, large: Program, compiled: Profile, machine: str) -> dict[str, float]:
    sent = collectives(compiled)
    taken: dict[str, float] = {
        "temporaries": compiled.temp_bytes or 0,
        "peak": compiled.needed_bytes or 0,
        "traffic": sum(c.total_bytes for c in sent),
        "all-gathers": sum(c.total_bytes for c in sent if c.kind == "all-gather"),
    }
    if task.flops:  # a compiler may rematerialize the reference, so that is counted on paper
        taken["FLOPs"] = share_of_products(task, large, compiled)
    if task.ranked_on:
        taken["cost"] = (
            cost(compiled).roofline() / cost(compile_reference(task, machine)).roofline()
        )
    return taken


def hold_to_budgets(task: Task, large: Program, compiled: Profile, machine: str) -> Verdict:
    saved = _saved(large) if task.saved else []
    taken = _taken(task, large, compiled, machine) | {"saved": _bytes(saved)}
    sizes, platform = large.sizes, find_device(machine).platform
    spent = {what: Spending(what, taken[what], n) for what, n in task.budgets(platform).items()}
    over = {what for what, spending in spent.items() if spending.is_over}
    memory = spent.get("temporaries") or spent.get("peak")
    traffic = spent.get("traffic") or spent.get("all-gathers")
    endless = {op.name for op in compiled.ops if op.opcode == "while" and op.trips is None}
    listed = [*map(str, spent.values())]
    if task.ranked_on and not task.cost:
        listed.append(f"cost {taken['cost']:.3f}× the original's")
    figures = f"Compiled for {an(machine)} ({spelled(sizes)}): {'; '.join(listed)}."
    causes = []
    if memory and memory.is_over:
        causes += [task.explain_memory(compiled, sizes), _largest(compiled, memory)]
    elif memory and platform == "cpu":
        unseen = _padded_on_paper(task, large, memory.budget), task.over_on_cpu(compiled, sizes)
        causes += filter(None, unseen)
    if "saved" in over:
        causes.append(_largest_saved(saved))
    if traffic and traffic.is_over:
        causes += [task.explain_traffic(compiled, sizes), _most_traffic(compiled)]
    elif traffic and any(endless.intersection(c.op.inside) for c in collectives(compiled)):
        causes.append(_UNCOUNTED.format("cores talk", "traffic"))
    if "FLOPs" in over:
        causes.append("It computes too many matrix products a second time.")
    elif "cost" in over:
        causes.append("`tpumem.cost` of its profile shows the FLOPs, bytes and traffic in that.")
    elif endless and (task.flops or task.ranked_on):
        causes.append(_UNCOUNTED.format("it works", "work"))
    drawn = None if task.saved else compiled  # the CPU's curve would show bfloat16 widened
    if causes:
        message = " ".join(["The values are right.", figures, *filter(None, causes)])
        return Verdict("over budget", message, drawn, memory)
    if objection := task.objection(compiled, sizes) or _saved_in_another_type(task.saved_as, saved):
        return Verdict("wrong", f"{objection} {figures}", drawn, memory)
    message = f"The values match the original's. {figures}"
    return Verdict(
        "correct", message, drawn, memory, cost=taken["cost"] if task.ranked_on else None
    )
