"""Whether the program that was compiled is the one whose values were checked, only larger.

An answer could be the wasteful original at the size that runs, and lean nonsense when large.
"""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tpucourse.checking.handover import operations
from tpucourse.checking.programs import Program, compile_program, reference_program
from tpucourse.exercises.definition import Task
from tpucourse.models.meshes import cpu_mesh
from tpumem.cost.estimate import cost
from tpumem.model import Profile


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


def _share_of_products(task: Task, program: Program, compiled: Profile) -> float:
    """A core's matrix FLOPs, as a share of what the reference gives it to do."""
    mesh = cpu_mesh(**task.axes)
    arguments = jax.tree.leaves(task.arguments(mesh, **program.sizes))
    cores = 1 if all(each.sharding.is_fully_replicated for each in arguments) else mesh.size
    whole = _flops(reference_program(task, program.sizes)[0])
    return min(1, cost(compiled).flops * cores / whole) if whole else 1


def skips_work(task: Task, large: Program, small: Program, compiled: Profile) -> bool:
    """Whether `large` ignores an input that `small` needs, or most of its matrix products."""
    if set(small.exported.module_kept_var_idx) - set(large.exported.module_kept_var_idx):
        return True
    uncounted = any(op.opcode == "while" and op.trips is None for op in compiled.ops)
    if uncounted or not task.needs_products:
        return False
    if (share := _share_of_products(task, large, compiled)) >= 0.5:
        return False
    return share < _share_of_products(task, small, compile_program(task, small)) / 2


def looks_different(large: Program, small: Program, compiled: Profile) -> bool:
    """Whether it computes with other ops, or has a branch that was settled when it was compiled."""
    ops = operations(large.exported)
    settled = "case" in ops and not any(op.opcode == "conditional" for op in compiled.ops)
    return settled or ops != operations(small.exported)
