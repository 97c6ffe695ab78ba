"""Which devices take part in a collective together, from any of XLA's three encodings."""

import math
import re
from collections.abc import Sequence
from typing import Any

Groups = tuple[tuple[int, ...], ...]

# {{0,4},{1,5}}, then [4,2]<=[2,4]T(1,0), then mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0)) {'y'}
_LISTED = r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d, ]+\},? ?)+)\}"
_IOTA = r"replica_groups=\[\d+,(\d{1,9})\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?"
_MESH = r"""(?x)replica_groups=mesh\[(?P<axes>[^\]]+)\],?\s*
    (?:device_ids=\((?:\[(?P<reshape>[\d,]+)\](?:T\((?P<transpose>[\d,]+)\))?|(?P<ids>[\d,]+))\))?
    \s*\{(?P<over>[^}]*)\}"""


def _transposed(ids: Sequence[int], dims: Sequence[int], order: Sequence[int]) -> list[int]:
    """`ids.reshape(dims).transpose(order).ravel()`, for a list."""
    offsets = [0]
    for axis in order:
        stride = math.prod(dims[axis + 1 :])
        offsets = [offset + i * stride for offset in offsets for i in range(dims[axis])]
    return [ids[offset] for offset in offsets]


def _split(ids: Sequence[int], size: int) -> Groups:
    return tuple(tuple(ids[i : i + size]) for i in range(0, len(ids), size))


def _iota(reshape: Sequence[int], transpose: Sequence[int]) -> list[int]:
    if math.prod(reshape) > 1 << 20:
        raise ValueError("a collective over more than a million devices")
    return _transposed(range(math.prod(reshape)), reshape, transpose or range(len(reshape)))


def iota_groups(size: int, reshape: Sequence[int], transpose: Sequence[int]) -> Groups:
    """What `[4,2]<=[2,4]T(1,0)` stands for: `iota_groups(2, [2, 4], [1, 0])`."""
    return _split(_iota(reshape, transpose), size)


def _mesh_groups(spec: Any) -> Groups:
    sizes = [axis.size for axis in spec.mesh.axes]
    ids = list(spec.mesh.device_ids) or _iota(
        list(spec.mesh.iota.reshape) or sizes, spec.mesh.iota.transpose
    )
    # A group may run over part of an axis. Cut the row-major grid at every boundary that is
    # named; a boundary is known by the number of blocks before it.
    spans = []
    for ref in spec.axes:
        before = math.prod(sizes[: ref.index]) * (ref.part.pre_size or 1)
        spans.append((before, before * (ref.part.size or sizes[ref.index])))
    cuts = sorted({1, len(ids), *(cut for span in spans for cut in span)})
    dims = [cuts[i + 1] // cuts[i] for i in range(len(cuts) - 1)]
    within = [i for low, high in spans for i in range(len(dims)) if low <= cuts[i] < high]
    order = [i for i in range(len(dims)) if i not in within] + within
    return _split(_transposed(ids, dims, order), math.prod(dims[i] for i in within))


def read_groups(instruction: Any) -> Groups | None:
    """The groups of a collective; for a permute, its (source, target) pairs."""
    listed = instruction.replica_groups or instruction.device_list.groups
    if listed:
        return tuple(tuple(group.ids) for group in listed)
    for iota in (instruction.iota_groups, instruction.device_list.iota):
        if iota.size:
            return iota_groups(iota.size, list(iota.reshape), iota.transpose)
    if instruction.mesh_groups.mesh.axes:
        return _mesh_groups(instruction.mesh_groups)
    return tuple((pair.source, pair.target) for pair in instruction.pairs) or None


def _numbers(text: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", text or "")]


def _write_mesh(spec: Any, printed: re.Match[str]) -> None:
    axes = dict(re.findall(r"'?([^',=\s]+)'?=(\d+)", printed["axes"]))
    for length in axes.values():
        spec.mesh.axes.add(size=int(length))
    if printed["reshape"]:
        spec.mesh.iota.reshape.extend(_numbers(printed["reshape"]))
        spec.mesh.iota.transpose.extend(_numbers(printed["transpose"]))
    spec.mesh.device_ids.extend(_numbers(printed["ids"]))
    for name, before, length in re.findall(r"'?([^',:\s]+)'?(?::\((\d+)\)(\d+))?", printed["over"]):
        ref = spec.axes.add(index=list(axes).index(name))
        ref.part.pre_size, ref.part.size = int(before or 0), int(length or 0)


def write_groups(instruction: Any, attributes: str) -> None:
    """Give `instruction` the groups that its printed attributes name, in any notation."""
    if listed := re.search(_LISTED, attributes):
        for group in map(_numbers, re.findall(r"\{[^{}]*\}", listed[1])):
            instruction.replica_groups.add(ids=group)  # pairs read the same as groups of two
    elif iota := re.search(_IOTA, attributes):
        instruction.iota_groups.size = int(iota[1])
        instruction.iota_groups.reshape.extend(_numbers(iota[2]))
        instruction.iota_groups.transpose.extend(_numbers(iota[3]))
    elif mesh := re.search(_MESH, attributes):
        _write_mesh(instruction.mesh_groups, mesh)
