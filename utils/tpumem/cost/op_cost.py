"""What one execution of an HLO instruction does: matrix FLOPs, and bytes to and from HBM."""

import math
from functools import lru_cache
from typing import Any

from tpumem.hlo.program import Graph, read_shape
from tpumem.model import HBM, Shape

Instructions = dict[str, tuple[Any, Any]]  # each with the computation that holds it

# These only name, place or wait for data. The ops inside a loop or a call are counted themselves.
_IDLE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("while", "conditional", "call", "async-start", "async-update"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}
_IDLE_CALLS = ("AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound")
_SLICES = ("slice", "dynamic-slice", "gather")


def by_name(graph: Graph) -> Instructions:
    computations = graph.computations.values()
    return {i.name: (owner, i) for owner in computations for i in owner.instructions}


def is_idle(instruction: Any) -> bool:
    return (
        instruction.opcode in _IDLE
        or instruction.opcode.endswith("-done")
        or instruction.custom_call_target in _IDLE_CALLS
    )


def is_kernel(instruction: Any) -> bool:
    """Whether it is a Pallas kernel or a GPU library's, whose inside the HLO does not show."""
    return bool(instruction.custom_call_target.startswith(("tpu_custom_call", "__cu")))


def flops(graph: Graph, computation: Any, instruction: Any) -> int:
    """Two for each multiply-add of a matrix product. Elementwise arithmetic is not counted."""
    total = 0
    for owner, part in graph.fused(computation, instruction):
        if part.opcode == "dot":
            left = graph.operands(owner, part)[0].shape.dims
            depth = math.prod(left[axis] for axis in part.dot.lhs_contracting)
            total += 2 * math.prod(part.shape.dims) * depth
        elif part.opcode == "convolution":
            total += _convolution_flops(part, *graph.operands(owner, part)[:2])
    return total


def _convolution_flops(part: Any, left: Any, kernel: Any) -> int:
    """The TPU compiler writes every product as a convolution, with batch axes as windows."""
    axes, out = part.convolution, part.shape.dims
    depth = kernel.shape.dims[axes.kernel_input_feature]
    total = 2 * depth * out[axes.output_batch] * out[axes.output_feature]
    spatial = zip(part.window.dimensions, axes.input_spatial, axes.output_spatial, strict=False)
    for w, i, o in spatial:
        steps = w.stride, w.padding_low, w.window_dilation, w.base_dilation
        total *= _taps(left.shape.dims[i], out[o], w.size, *steps)
    return total


@lru_cache(maxsize=1024)
def _taps(n: int, out: int, size: int, stride: int, low: int, dilation: int, spread: int) -> int:
    """Pairs of an output and a window element that land on an input, not on padding or a hole."""
    stride, dilation, spread = stride or 1, dilation or 1, spread or 1
    period, total = spread // math.gcd(spread, dilation), 0
    for start in range(-low, out * stride - low, stride):
        first = max(0, -(start // dilation))
        stop = min(size, ((n - 1) * spread - start) // dilation + 1)
        if math.gcd(spread, dilation) == 1:
            first += (-start * pow(dilation, -1, spread) - first) % spread
            total += len(range(first, stop, period))
        else:
            total += sum((start + k * dilation) % spread == 0 for k in range(first, stop))
    return total


def hbm_bytes(graph: Graph, computation: Any, instruction: Any) -> int:
    """Each operand read once and each result written once; of a slice, only the slice."""
    operands = graph.operands(computation, instruction)
    read = sum(
        _read(graph, computation, instruction, index)
        for index, operand in enumerate(operands)
        if _in_hbm(read_shape(operand.shape))
    )
    return read + _written(graph, computation, instruction, read_shape(instruction.shape))


def _in_hbm(shape: Shape) -> int:
    if shape.dtype == "tuple":
        return sum(map(_in_hbm, shape.elements))
    return shape.bytes if shape.memory_space == HBM else 0


def _read(graph: Graph, computation: Any, user: Any, index: int) -> int:
    """The bytes that `user` reads of its operand at `index`."""
    whole = read_shape(graph.operands(computation, user)[index].shape).bytes
    if user.opcode == "fusion":
        (inner,) = graph.called(user)
        inputs = {i.parameter_number: i for i in inner.instructions if i.opcode == "parameter"}
        return min(whole, _read_by_users(graph, inner, inputs[index]))
    if user.opcode == "bitcast":
        return _read_by_users(graph, computation, user)
    if index == 0 and user.opcode in _SLICES:
        return min(whole, read_shape(user.shape).bytes)
    return 0 if index == 0 and user.opcode == "dynamic-update-slice" else whole


def _read_by_users(graph: Graph, computation: Any, value: Any) -> int:
    if value.name == graph.root(computation).name:
        return read_shape(value.shape).bytes
    return sum(
        _read(graph, computation, user, index)
        for user in computation.instructions
        for index, operand in enumerate(graph.operands(computation, user))
        if operand.name == value.name
    )


def _written(graph: Graph, computation: Any, maker: Any, result: Shape) -> int:
    """The HBM bytes that `maker` writes. `result` is its shape as the outermost op has it."""
    operands = graph.operands(computation, maker)
    if maker.opcode == "fusion":
        (inner,) = graph.called(maker)
        return _written(graph, inner, graph.root(inner), result)
    if maker.opcode == "bitcast":
        return _written(graph, computation, operands[0], result)
    if maker.opcode == "tuple":
        parts = zip(operands, result.elements, strict=False)
        return sum(_written(graph, computation, *part) for part in parts)
    if maker.opcode == "copy-start":  # its result is the destination, the source and a flag
        return _in_hbm(result.elements[0])
    if maker.opcode == "dynamic-update-slice":  # in place
        return min(_in_hbm(result), read_shape(operands[1].shape).bytes)
    return _in_hbm(result)
