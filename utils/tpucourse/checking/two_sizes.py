"""Whether the program that was compiled is the one whose values were checked, only larger.

An answer could be the wasteful original at the size that runs, and lean nonsense when large.
"""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tpucourse.checking.handover import operations
from tpucourse.checking.programs import Program, compile_program
from tpucourse.exercises.definition import Task
from tpucourse.models.meshes import cpu_mesh
from tpumem.cost.estimate import cost
from tpumem.model import Profile

NEARLY_ALL = 0.9  # of the work. The compiler drops a few products that no result needs.


def _flops(jaxpr: Any) -> int:
    """Of the matrix products."""
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * terms * eqn.outvars[0].aval.size
        total += eqn.params.get("length", 1) * sum(map(_flops, jaxprs_in_params(eqn.params)))
    return total


def share_of_products(task: Task, program: Program, compiled: Profile) -> float:
    """A core's matrix FLOPs, as a share of what the reference, as written, gives it to do."""
    mesh = cpu_mesh(**task.axes)
    arguments = task.arguments(mesh, **program.sizes)
    is_replicated = all(each.sharding.is_fully_replicated for each in jax.tree.leaves(arguments))
    cores = 1 if is_replicated else mesh.size
    with jax.set_mesh(mesh):
        whole = _flops(jax.make_jaxpr(task.wrap(task.reference))(*arguments).jaxpr)
    return cost(compiled).flops * cores / whole if whole else 1


def share_of_work(
    task: Task, large: Program, small: Program, compiled: Profile, machine: str
) -> float:
    """How much of `small`'s work `large` still does, by its matrix products.

    It is 0 if `large` ignores an input that `small` needs, and 1 wherever it cannot be told.
    """
    if set(small.exported.module_kept_var_idx) - set(large.exported.module_kept_var_idx):
        return 0
    uncounted = any(op.opcode == "while" and op.trips is None for op in compiled.ops)
    if uncounted or not task.needs_products:
        return 1
    if (share := share_of_products(task, large, compiled)) >= NEARLY_ALL:
        return 1
    when_small = min(1, share_of_products(task, small, compile_program(task, small, machine)))
    return share / when_small if when_small > share else 1


def looks_different(large: Program, small: Program, compiled: Profile) -> bool:
    """Whether it computes with other ops, or has a branch that was settled when it was compiled."""
    ops = operations(large.exported)
    settled = "case" in ops and not any(op.opcode == "conditional" for op in compiled.ops)
    return settled or ops != operations(small.exported)
