"""Signs that the examples of a batch affect each other, so that splitting it changes results."""

import re

from tpumem.diagnosis.flow import Flow, dims_of, is_move, results_of
from tpumem.diagnosis.lifetimes import phase
from tpumem.diagnosis.roles import Roles
from tpumem.model import Op

_BATCH_NORM = re.compile(r"batch_?norm[^/]*/(.*/)?reduce_sum", re.I)  # at inference it sums nothing


def find_coupling(flow: Flow, roles: Roles) -> tuple[Op, str] | None:
    """An op of the forward pass that mixes examples, and what it does. `None` proves nothing."""
    batch = roles.batch
    if not batch or batch == 1:
        return None
    of_examples = {batch, roles.sequence, batch * (roles.sequence or 1)}
    features = {(n,) for n in roles.weight_lengths - of_examples}
    statistics: dict[str, Op] = {}  # values with one number for each feature, and where each began
    for op in flow.ops.values():
        is_forward = phase(op) == ("forward" if flow.has_gradient else "update")
        results = results_of(op)
        if op.opcode in ("parameter", "tuple", "while") or not (is_forward or is_move(op)):
            continue
        if is_forward and _BATCH_NORM.search(op.scope):
            return op, "takes statistics over the batch"
        is_pairs = (batch, batch) in results and batch != roles.sequence
        if is_pairs and batch not in roles.weight_lengths and "dot_general" in op.scope:
            return op, "scores every example against every other"
        read = next((statistics[name] for name in op.operands if name in statistics), None)
        if read and not is_move(op) and any(dims[1:] and dims[0] == batch for dims in results):
            return read, "takes statistics over the batch"
        operands = map(dims_of, flow.operands(op))
        reduces = not is_move(op) and any(dims[1:] and dims[0] == batch for dims in operands)
        if (read or reduces) and not features.isdisjoint(results):
            statistics[op.name] = read or op
    return None
