"""What one execution of an HLO instruction does: matrix FLOPs, and bytes to and from HBM."""

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tpumem.hlo.program import Graph, backend_config, read_shape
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
_LIBRARY_PRODUCTS = ("__cublas$gemm", "__cublas$lt$matmul", "__cudnn$conv")
_KERNELS = (
    "tpu_custom_call",
    "mosaic_gpu",
    "__gpu$xla.gpu.triton",
    "__cublas",
    "__cudnn",
    "cusolver",
)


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
    target = instruction.custom_call_target
    return target.startswith(_KERNELS) and not target.startswith(_LIBRARY_PRODUCTS)


def products(graph: Graph, computation: Any, instruction: Any) -> Iterator[tuple[int, str]]:
    """The FLOPs of each matrix product, two for each multiply-add, and its operands' dtype."""
    for owner, part in graph.fused(computation, instruction):
        target = part.custom_call_target
        if part.opcode not in ("dot", "convolution") and not target.startswith(_LIBRARY_PRODUCTS):
            continue
        left, right = (operand.shape for operand in graph.operands(owner, part)[:2])
        result = (part.shape.elements or [part.shape])[0]  # a library's has a workspace beside it
        if part.opcode == "dot" or "cublas" in target:
            depth = math.prod(left.dims[axis] for axis in _contracted_axes(graph, part))
            flops = 2 * math.prod(result.dims) * depth
        elif target.endswith("BackwardInput"):  # cuDNN describes each by its forward convolution
            flops = _convolution_flops(part, result.dims, right.dims, left.dims)
        elif target.endswith("BackwardFilter"):
            flops = _convolution_flops(part, left.dims, result.dims, right.dims)
        else:
            flops = _convolution_flops(part, left.dims, right.dims, result.dims)
        yield flops, read_shape(left).dtype


def _contracted_axes(graph: Graph, product: Any) -> list[int]:
    if product.opcode == "dot":
        return product.dot.lhs_contracting
    config = json.loads(backend_config(graph.module, product))
    axes = config.get("gemm_backend_config", config)["dot_dimension_numbers"]
    return [int(axis) for axis in axes["lhs_contracting_dimensions"]]


def _convolution_flops(part: Any, left: Any, kernel: Any, out: Any) -> int:
    """The TPU compiler writes every product as a convolution, with batch axes as windows."""
    axes = part.convolution
    depth = kernel[axes.kernel_input_feature]
    total = 2 * depth * out[axes.output_batch] * out[axes.output_feature]
    spatial = zip(part.window.dimensions, axes.input_spatial, axes.output_spatial, strict=False)
    for w, i, o in spatial:
        steps = w.stride, w.padding_low, w.window_dilation, w.base_dilation
        total *= _taps(left[i], out[o], w.size, *steps)
    return total


@lru_cache(maxsize=1024)
def _taps(n: int, out: int, size: int, stride: int, low: int, dilation: int, spread: int) -> int:
    """Pairs of an output and a window element that land on an input, not on padding or a hole."""
    stride, dilation, spread = stride or 1, dilation or 1, spread or 1
    common = math.gcd(spread, dilation)
    period, total = spread // common, 0
    for start in range(-low, out * stride - low, stride):
        if start % common == 0:  # or else every element lands on a hole
            first = max(0, -(start // dilation))
            first += (-start // common * pow(dilation // common, -1, period) - first) % period
            stop = min(size, ((n - 1) * spread - start) // dilation + 1)
            total += len(range(first, stop, period))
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
    is_library = maker.custom_call_target.startswith(_LIBRARY_PRODUCTS) and result.elements
    if maker.opcode == "copy-start" or is_library:  # then come a source and a flag, or a workspace
        return _in_hbm(result.elements[0])
    if maker.opcode == "dynamic-update-slice":  # in place
        return min(_in_hbm(result), read_shape(operands[1].shape).bytes)
    return _in_hbm(result)
