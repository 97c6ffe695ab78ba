"""What each buffer is for, and which sizes are the batch and the sequence.

What the program does with an argument counts before the argument's name. Where neither tells,
the answer is "unplaced", or `None`.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, get_args

from tpumem.diagnosis.flow import Flow, dims_of
from tpumem.diagnosis.lifetimes import Lifetime, phase
from tpumem.model import Buffer, Profile

Role = Literal[
    "parameters",
    "optimizer state",
    "gradients",
    "saved activations",
    "copies of weights",
    "other temporaries",
    "inputs",
    "outputs",
    "constants",
    "unplaced",
]
ROLES: tuple[Role, ...] = get_args(Role)

# The first of these words in an argument's path gives its role.
_NAMES: dict[Role, str] = {
    "parameters": r"param(eter)?s?|weights?|kernels?|theta|frozen",
    "optimizer state": r"opt|optim|adam\w*|momentum|ema",
    "inputs": r"batch(es)?|inputs?|data|images?|tokens?|labels?|targets|ids|obs|(kv)?caches?|kv",
}
# Under a field like these, an optimizer repeats a parameter's path, whose words then say nothing.
_MOMENT = re.compile(r"\b(mu|nu|trace|velocit(y|ies)|moments?|sum_of_squares|[mv](_row|_col)?)\b.*")
# These count only at the start of the path, and where the argument's use says nothing.
_WEAK_NAMES: dict[Role, str] = {
    "optimizer state": r"optimi[sz]er|mu|nu",
    "parameters": r"[pw]s?\d*|model|variables|layers?|bias|scale|embed\w*|adapters?",
    "inputs": r"[xyh]s?|masks?|rngs?|keys?|frames",
}
# The compiler's own names, such as `param.24.0` or an op's scope, and words that would mislead.
_NO_NAME = re.compile(r"^param(eter)?(\.\d+)+$|^p?jit\(.*|^dynamic_\w+\.|batch_?(stats|norm)")
_APPLIES_WEIGHTS = re.compile(r"dot_general|conv_general|pallas_call")
_CACHE = re.compile(r"cache|kv|rng|key", re.I)  # inputs whose first axis is not the batch
_INDICES = ("s32", "u32", "s64", "u64", "s16", "u16", "pred")


def _named(label: str, names: dict[Role, str], most: int | None = None) -> Role | None:
    """By the first `most` words of its path."""
    for word in re.findall(r"[a-z0-9]+", _NO_NAME.sub("", label.lower()))[:most]:
        for role, words in names.items():
            if re.fullmatch(words, word):
                return role
    return None


def long_dims(dims: Sequence[int]) -> tuple[int, ...]:
    """What XLA leaves unchanged as it reorders axes, and drops those of length 1."""
    return tuple(sorted(n for n in dims if n > 1))


def is_index(buffer: Buffer) -> bool:
    """Whether it holds whole numbers, as tokens and labels do. Quantized weights are narrower."""
    return buffer.shape is not None and buffer.shape.dtype in _INDICES


def slice_dims(life: Lifetime) -> tuple[int, ...]:
    """The dims of what one trip of a loop adds to a stack, or else all the dims."""
    return life.dims[1:] if life.stacked else life.dims


class Roles:
    """`of` gives a lifetime's role.

    Attributes:
        batch_input: the argument whose first axis is taken for the batch, if there is evidence.
    """

    def __init__(self, profile: Profile, flow: Flow, lifetimes: Sequence[Lifetime]) -> None:
        self._profile, self._flow = profile, flow
        self._arguments = [b for b in profile.buffers if b.kind == "argument"]
        self._by_name = {buffer.op.name: buffer for buffer in self._arguments}
        self._updated = {old.op.name for old, _ in flow.replacements}
        self._new_values = {id(new) for _, new in flow.replacements}
        known = {buffer.op.name: self._by_use_or_name(buffer) for buffer in self._arguments}
        self._has_device_axis = {dims_of(b)[:1] for b in self._arguments} == {(1,)}  # under pmap
        self._trips = {op.trips for op in profile.ops}
        self._bytes_with = self._bytes_by_axis(lifetimes)
        self.batch_input = self._batch_input(known)
        self._roles = {b.op.name: known[b.op.name] or self._by_shape(b) for b in self._arguments}

    def _by_use_or_name(self, buffer: Buffer) -> Role | None:
        name, flow = buffer.op.name, self._flow
        is_updated = buffer.donated or name in self._updated
        is_trained = is_updated and flow.has_gradient and self._profile.has_program
        if is_trained and name not in flow.read_forward:
            return _named(_MOMENT.sub("", buffer.label), _NAMES) or "optimizer state"
        if named := _named(buffer.label, _NAMES):
            # Some optimizers keep the weights in their state, and the forward pass reads those.
            is_weight = name in flow.read_forward and name not in flow.carried and dims_of(buffer)
            return "parameters" if named == "optimizer state" and is_weight else named
        if is_trained:
            return "parameters" if dims_of(buffer) and not is_index(buffer) else "inputs"
        return "inputs" if is_index(buffer) else _named(buffer.label, _WEAK_NAMES, most=1)

    def _example_dims(self, buffer: Buffer) -> tuple[int, ...]:
        """An argument's dims, less an axis of devices, or one of microbatches of tokens."""
        dims = dims_of(buffer)[self._has_device_axis :]
        is_microbatched = is_index(buffer) and len(dims) == 3 and dims[0] in self._trips
        return dims[is_microbatched:]

    def _bytes_by_axis(self, lifetimes: Sequence[Lifetime]) -> Counter[int]:
        """The bytes of temporaries by their first axis. One shaped like an argument counts 0."""
        like_argument = {long_dims(dims_of(buffer)) for buffer in self._arguments}
        found: Counter[int] = Counter()
        for life in lifetimes:
            if life.is_temporary and (dims := slice_dims(life)):
                is_new = long_dims(life.dims) not in like_argument
                found[dims[0]] += life.bytes if is_new else 0
        return found

    def _batch_input(self, known: dict[str, Role | None]) -> Buffer | None:
        """The input that most temporaries start like. Examples need parameters to share."""

        def evidence(buffer: Buffer) -> tuple[bool, int, bool, bool, bool, int]:
            dims = self._example_dims(buffer)
            starts = [n for n in (dims[0], math.prod(dims[:2])) if n in self._bytes_with]
            alike = max((self._bytes_with[n] for n in starts), default=0)
            # In `x @ w`, only the weight's first axis is the other's last.
            is_left = dims[0] not in last_axes and dims[-1] in first_axes
            is_input = known[buffer.op.name] == "inputs"
            return is_input, alike, is_left, bool(starts), is_index(buffer), buffer.bytes

        candidates = [
            buffer
            for buffer in self._arguments
            if known[buffer.op.name] in ("inputs", None) and self._example_dims(buffer)
            if not _CACHE.search(buffer.label) and self._example_dims(buffer) != (2,)  # a key
        ]
        first_axes = {self._example_dims(buffer)[0] for buffer in candidates}
        last_axes = {dims_of(buffer)[-1] for buffer in candidates}
        best = max(candidates, key=evidence, default=None)
        if best is None or not any(evidence(best)[:4]):
            return None
        if not self._profile.has_program:  # too few buffers are known for their shapes to tell
            return best if known[best.op.name] == "inputs" else None
        if not any(_APPLIES_WEIGHTS.search(op.scope) for op in self._profile.ops):
            return None
        own = self._example_dims(best)
        scans = {op.trips for op in self._profile.ops if "unstack" not in op.scope}
        if own[0] in scans and self._bytes_with[own[0]] < best.bytes:  # they may be time steps
            return None
        others = [self._example_dims(b) for b in self._arguments if known[b.op.name] != "inputs"]
        return best if is_index(best) or any(dims not in ((), own) for dims in others) else None

    def _by_shape(self, buffer: Buffer) -> Role:
        dims = self._example_dims(buffer)
        if self.batch is None or not dims:
            return "unplaced"
        return "inputs" if dims[0] == self.batch else "parameters"

    def arguments(self, role: Role) -> list[Buffer]:
        return [buffer for buffer in self._arguments if self._roles[buffer.op.name] == role]

    @cached_property
    def batch(self) -> int | None:
        """The number of examples on one device."""
        return self._example_dims(self.batch_input)[0] if self.batch_input else None

    @cached_property
    def sequence(self) -> int | None:
        """The second axis of tokens, `[batch, sequence]`, or of `[batch, sequence, features]`."""
        for buffer in sorted(self.arguments("inputs"), key=is_index, reverse=True):
            dims = self._example_dims(buffer)
            if (
                len(dims) == (2 if is_index(buffer) else 3)
                and dims[0] == self.batch
                and dims[1] > 1
            ):
                # Tokens are often one longer, to be cut into inputs and targets.
                used = Counter(n for b in self._profile.buffers for n in dims_of(b))
                return max(dims[1], dims[1] - 1, key=used.__getitem__)
        return None

    @cached_property
    def weight_lengths(self) -> set[int]:
        """The length of every axis of every parameter."""
        return {n for buffer in self.arguments("parameters") for n in dims_of(buffer)}

    @cached_property
    def _weight_sizes(self) -> set[tuple[int, ...]]:
        """Of each parameter, and of one layer of those that a loop runs over."""
        whole = [dims_of(buffer) for buffer in self.arguments("parameters")]
        layers = [dims[1:] for dims in whole if len(dims) > 2 and dims[0] in self._trips]
        return set(map(long_dims, whole + layers)) - {()}

    @cached_property
    def _input_sizes(self) -> set[tuple[int, ...]]:
        return {long_dims(dims_of(buffer)) for buffer in self.arguments("inputs")}

    def original(self, life: Lifetime) -> Buffer | None:
        """The argument of which a temporary is only a copy, a cast or a slice."""
        origin = self._flow.origins.get(life.producer.name, "")
        return self._by_name.get(origin) if life.is_temporary and not life.stacked else None

    def copied(self, life: Lifetime) -> Buffer | None:
        """The same, if that argument is a parameter or optimizer state."""
        original = self.original(life)
        role = original and self._roles[original.op.name]
        return original if role in ("parameters", "optimizer state") else None

    def of(self, life: Lifetime) -> Role:
        buffer = life.buffer
        if self._profile.message_kind:  # a message does not say what its buffers are for
            return "unplaced"
        if buffer.kind == "argument":
            return self._roles[buffer.op.name]
        if buffer.kind == "constant":
            return "constants"
        sizes, made = long_dims(life.dims), phase(buffer.op)
        is_like_weight = sizes in self._weight_sizes
        if buffer.kind == "output":
            # `unstack` takes gradients inside the forward pass, and stacks them there.
            is_stacked = made == "forward" and self._flow.reads_backward(buffer.op)
            is_gradient = made == "backward" or is_stacked or (made != "update" and is_like_weight)
            is_new = id(buffer) in self._new_values or not self._flow.has_gradient
            return "gradients" if is_gradient and not is_new else "outputs"
        if self.copied(life):
            return "copies of weights"
        if is_like_weight and sizes not in self._input_sizes:
            # Sums over devices are merged into one op, which takes the scope of any of them.
            is_summed = buffer.op.collective in ("all-reduce", "reduce-scatter")
            is_backward = made == "backward" and "rematted_computation" not in buffer.scope
            is_per_example = bool({self.batch, self.sequence} & set(life.dims[:2]) - {1})
            is_zeros = buffer.opcode == "broadcast" and made is None  # for a loop to add to
            is_sum = (is_summed or is_zeros) and self._flow.has_gradient and not is_per_example
            if is_backward or is_sum:
                return "gradients"
            if made == "forward" and not is_per_example:
                return "copies of weights"
        return "saved activations" if life.reason == "saved" else "other temporaries"

    def is_activation(self, life: Lifetime) -> bool:
        return len(life.dims) > 0 and self.of(life) in ("saved activations", "other temporaries")

    @cached_property
    def label_counts(self) -> set[int]:
        """How many whole numbers each input has. Tokens may be one longer than their labels."""
        shapes = [self._example_dims(b) for b in self.arguments("inputs") if is_index(b)]
        shapes += [(dims[0], dims[1] - 1) for dims in shapes if len(dims) == 2]
        return set(map(math.prod, shapes)) - {0, 1}

    def grows_with_batch(self, life: Lifetime) -> bool:
        """As `has_batch`, or its first axes hold the tokens in other groups, such as by expert."""
        tokens, dims = (self.batch or 0) * (self.sequence or 0), slice_dims(life)
        is_regrouped = tokens > 0 and len(dims) > 2 and math.prod(dims[:-1]) % tokens == 0
        is_weight = long_dims(life.dims) in self._weight_sizes
        return self.has_batch(life) or (is_regrouped and self.is_activation(life) and not is_weight)

    def has_batch(self, life: Lifetime) -> bool:
        """Whether it is an activation with an axis of examples, or of all their tokens."""
        if self.batch is None or not self.is_activation(life):
            return False
        dims, sizes = slice_dims(life), long_dims(life.dims)
        if sizes in self._weight_sizes and sizes not in self._input_sizes:
            return False
        if self.sequence and self.batch * self.sequence in dims[:1]:
            return True
        is_ambiguous = self.batch in self.weight_lengths and dims[:1] != (self.batch,)
        return self.batch in dims and (not is_ambiguous or self.sequence in dims)
