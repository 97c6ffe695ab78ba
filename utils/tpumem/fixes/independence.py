"""Whether a function gives the same result a chunk at a time as on its whole batch.

The batch axis is followed through the whole batch's jaxpr by the rules of `axes`, and each value is
classed by how the chunks' values relate to it. A fault is reported only if it reaches an output.
Whatever the rules cannot follow is `unknown`, and is given the benefit of the doubt.
"""

import linecache
import math
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tpumem.fixes.axes import CALLS, COPIES, Factors, after_reshape, factors, inner_jaxprs
from tpumem.fixes.chunks import Output

Site = tuple[Any, ...]  # an equation, after the calls and loops that hold it

# The first two blanks name ops, with their source lines.
_FAULTS = {
    "unfinished": (
        "{0} sums over the batch, and {1} needs the finished sum. For a masked mean or the like, "
        "return the sums under reduce='sum' and finish outside. For batch normalization, use "
        "jax.checkpoint in place of unstack"
    ),
    "combined": (
        "{0} combines different examples. Unstack only the part of fn that treats each example by "
        "itself, or another axis"
    ),
    "data": (
        "{0} pairs the examples with the rows of an array that is not sliced. Pass that array as "
        "an argument, with its batch axis in in_axes"
    ),
    "index": (
        "{0} uses each example's position in the batch, which starts again in every chunk. Pass "
        "the positions as an argument, with their batch axis in in_axes"
    ),
    "random": (
        "{0} uses random numbers from a key that all chunks share, so they repeat in every chunk. "
        "Split the key, pass one key for each example, and draw under jax.vmap"
    ),
    "unequal": (
        "{0} adds a sum over the batch to a mean, or to a term such as weight decay that every "
        "chunk would add again. Add that term outside, or make all terms means"
    ),
    "mean": "{0} makes {name} a mean over the batch, but reduce is {reduce!r}. Use 'mean' for it",
    "sum": "{0} makes {name} a sum over the batch, but reduce is {reduce!r}. Use 'sum' for it",
    "constant": (
        "{name} does not depend on the batch, so 'sum' counts it once for each chunk. Use 'mean' "
        "for it, or compute it outside"
    ),
    "scaled": (
        "{0} leaves {name} scaled by the batch size, and in fn that is the chunk's size. Apply "
        "that factor outside"
    ),
    "shape": (
        "{0} leaves {name} with a shape that changes with the batch size in a way that "
        "reduce={reduce!r} cannot join. Reduce over the batch inside fn, or keep the batch as an "
        "axis of its own and use 'concat'"
    ),
}


@dataclass(frozen=True)
class Value:
    """How a value for the whole batch relates to its values in the `n` chunks.

    Its kind is one of
        "shared"    n ** power times the value in any chunk
        "examples"  n ** power times the chunks' values, side by side along `axis`
        "total"     n ** power times their sum; so a mean has the power -1
        "faulty"    none of these, for the reason `fault`
        "unknown"
    """

    kind: str
    power: int | None = 0  # None if it is not known
    any_power: bool = False  # zero or infinite, so that no factor changes it
    axis: int = 0
    stride: Any = 1  # how many entries of `axis` lie between one example and the next
    varies: frozenset[int] = frozenset()  # the axes along which a shared value is known to differ
    origin: str = ""  # "index", "data" or "random"
    fault: str = ""
    sites: tuple[Site, ...] = field(default=(), compare=False)


UNKNOWN = Value("unknown")
_ORIGINS = ("", "index", "data", "random")  # in a mixture, the last of these prevails

_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
_ADDITIONS = ("add", "add_any", "sub")
_SIDE_BY_SIDE = ("optimization_barrier", "device_put", "psum", "psum_invariant")
_MOVES = "reshape transpose broadcast_in_dim squeeze slice rev pad concatenate stack unstack split"
_SUMS = "neg real imag conj tile reduce_sum cumsum reduce_window_sum"
# The operands in which a primitive is linear. The others only choose among them.
_LINEAR = {
    **dict.fromkeys([*COPIES, *_ADDITIONS, *_SIDE_BY_SIDE], slice(None)),
    **dict.fromkeys([*_MOVES.split(), *_SUMS.split()], slice(None)),
    **dict.fromkeys(["gather", "dynamic_slice", "select_and_scatter_add"], slice(1)),
    **dict.fromkeys(["scatter", "scatter-add", "scatter_add"], slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
_COMBINING = ("reduce", "arg", "cum", "sort", "top_k", "rev", "fft", "pmax", "pmin")  # prefixes


def find_fault(
    whole: Any, chunk: Any, in_axes: Sequence[int], outputs: Sequence[Output]
) -> str | None:
    """Why chunks do not give the result of `whole`, or None if no reason is found.

    `whole` and `chunk` are one function's closed jaxprs, for all examples and for one chunk.
    """
    batch, length = (each.in_avals[0].shape[in_axes[0]] for each in (whole, chunk))
    follower = _Follower(batch, _constants(whole, chunk, batch, length))
    values = follower.run(whole, [Value("examples", axis=axis) for axis in in_axes], ())
    makers = {id(var): (eqn,) for eqn in whole.jaxpr.eqns for var in eqn.outvars}
    for output, value, var in zip(outputs, values, whole.jaxpr.outvars, strict=True):
        if output.reduce == "concat" and var.aval.shape == output.aval.shape:
            continue  # one result for each chunk, as in `loss(x)[None]`, is what was asked for
        fault = value.fault or _output_fault(output, value, var.aval.shape, batch)
        if fault:
            (op, place), *later = map(_describe, value.sites or [makers.get(id(var), ())])
            ops = [op + place] + [op if at == place else op + at for op, at in later]
            return _FAULTS[fault].format(*ops, name=output.name, reduce=output.reduce)
    return None


def _output_fault(output: Output, value: Value, shape: tuple[Any, ...], batch: Any) -> str:
    if shape != output.shape(batch):
        return "shape"
    if output.reduce == "concat":
        if value.kind == "shared":
            return value.origin if output.axis in value.varies else ""
        if value.kind == "total":
            return "combined"
        return "scaled" if value.power and not value.any_power else ""
    power = _power_as_total(value)
    if value.kind in ("examples", "unknown") or value.any_power or power is None:
        return ""
    found = {0: "sum", -1: "mean"}.get(power, "scaled")
    if found == output.reduce:
        return ""
    return "constant" if value.kind == "shared" and found == "mean" else found


def _power_as_total(value: Value) -> int | None:
    """A shared value is the mean of its copies."""
    return value.power - 1 if value.kind == "shared" and value.power is not None else value.power


def _constants(whole: Any, chunk: Any, batch: Any, length: int) -> dict[int, Value]:
    """A Value for each constant of `whole`, by its id.

    A jaxpr does not say that its 8 is the batch size. The chunk's jaxpr shows it, by having another
    number in the same place. Likewise an array that both hold was closed over, and any other was
    built to fit the batch.
    """
    ours, theirs = (_constants_by_place(closed) for closed in (whole, chunk))
    chunks = batch / length if isinstance(batch, int) else math.nan
    values: dict[int, Value] = {}
    for place, group in ours.items():
        others = [constant for _, constant in theirs[place]]
        for i, (holder, constant) in enumerate(group):
            if place[0] == "array":  # its twin is most likely at the same index
                value = _array(holder.aval, constant, others[i:] + others[:i])
            else:
                twins = {others[i]} if len(others) == len(group) else set(others)
                value = _number(holder.aval, constant, twins, chunks)
            # JAX may use one cached jaxpr in two places.
            values[id(holder)] = _either(values.get(id(holder), value), value)
    return values


def _constants_by_place(closed: Any) -> dict[Any, list[tuple[Any, Any]]]:
    """Each constant's variable or literal, with its array or, for a number, its magnitude."""
    places = defaultdict(list)

    def visit(closed: Any, calls: tuple[str, ...]) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            places["array", var.aval.shape].append((var, array))
        uses = [(eqn.primitive.name, eqn.invars) for eqn in jaxpr.eqns]
        for name, atoms in [*uses, ("result", jaxpr.outvars)]:
            for i, atom in enumerate(atoms):
                if isinstance(atom, Literal) and np.ndim(atom.val):
                    places["array", np.shape(atom.val)].append((atom, atom.val))
                elif isinstance(atom, Literal):
                    magnitude = abs(complex(np.asarray(atom.val)))
                    places["number", (calls, name, i)].append((atom, magnitude))
        for eqn in jaxpr.eqns:
            for inner in inner_jaxprs(eqn):
                visit(inner, (*calls, eqn.params.get("name", eqn.primitive.name)))

    visit(closed, ())
    return places


def _array(aval: Any, array: Any, others: list[Any]) -> Value:
    def same(other: Any) -> bool:
        if isinstance(array, jax.Array) or isinstance(other, jax.Array):
            return other is array
        return np.array_equal(other, array)  # each trace makes its own copy of a NumPy array

    if any(map(same, others)):
        return Value("shared", varies=_long_axes(aval.shape), origin="data")
    return Value("shared", None, origin="index" if _is_integer(aval) else "")


def _number(aval: Any, size: float, twins: set[float], chunks: float) -> Value:
    """`twins` are the magnitudes that the chunk's jaxpr may have in this number's place."""
    if size == 0 or not math.isfinite(size):
        # A zero that is another number for a chunk, such as `len(x) - 8`, has no power.
        return Value("shared", any_power=True) if size or 0 in twins else Value("shared", None)
    if twins == {size}:
        return Value("shared")
    precision = 1e-2 if aval.dtype.itemsize < 4 else 1e-6
    powers = {
        power
        for power in (-2, -1, 0, 1, 2)
        if any(math.isclose(size, x * chunks**power, rel_tol=precision) for x in twins)
    }
    return Value("shared", powers.pop() if len(powers) == 1 else None)


@dataclass(frozen=True)
class _Follower:
    """Evaluates a jaxpr on Values."""

    batch: Any
    constants: dict[int, Value]

    def run(self, closed: Any, inputs: Sequence[Value], within: Site) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = {id(var): value for var, value in zip(jaxpr.invars, inputs, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [values.get(id(atom)) or self.constants[id(atom)] for atom in atoms]

        for eqn in jaxpr.eqns:
            results = self.step(eqn, read(eqn.invars), (*within, eqn))
            values.update(zip(map(id, eqn.outvars), results, strict=True))
        return read(jaxpr.outvars)

    def step(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "custom_jvp_call" and str(eqn.source_info.name_stack).endswith("unstack"):
            return _of_own_loop(eqn, inputs, site)
        if name in CALLS:
            return self.run(inner_jaxprs(eqn)[0], inputs, site)
        if name == "scan":
            return self.scan(eqn, inputs, site)
        if name == "while":
            start = params["cond_nconsts"] + params["body_nconsts"]
            fixed = inputs[params["cond_nconsts"] : start]
            return self.loop(params["body_jaxpr"], fixed, inputs[start:], [], site)
        if name == "cond" and inputs[0].kind == "shared":
            branches = [self.run(branch, inputs[1:], site) for branch in params["branches"]]
            return [_either(*values) for values in zip(*branches, strict=True)]
        if name == "dim_as_value":  # a symbolic size of jax.export
            is_batch = not isinstance(self.batch, int) and params["dim"] % self.batch == 0
            return [Value("shared", 1 if is_batch else None)]
        rule = factors(eqn)
        if rule is None:
            if all(x.kind == "shared" for x in inputs) and not eqn.effects:
                return [Value("shared", None)] * len(eqn.outvars)
            lost = _lost(eqn.invars, inputs) if len(eqn.outvars) == 1 else UNKNOWN
            return [lost] * len(eqn.outvars)
        results = []
        for k, var in enumerate(eqn.outvars):
            own = slice(k, k + 1) if name in _SIDE_BY_SIDE else slice(None)
            part = Factors(rule.operands[own], [rule.results[k]], rule.summed)
            results.append(
                _Op(site, part, eqn.invars[own], inputs[own], var.aval).result(self.batch)
            )
        return results

    def scan(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        body = eqn.params["jaxpr"]
        # What is scanned over, or stacked, has one axis more outside the body than inside.
        end = sum(x.aval.ndim == y.ndim for x, y in zip(eqn.invars, body.in_avals, strict=True))
        carried = sum(
            x.aval.ndim == y.ndim for x, y in zip(eqn.outvars, body.out_avals, strict=True)
        )
        fixed, carry, xs = inputs[: end - carried], inputs[end - carried : end], inputs[end:]
        if not any(x.kind == "examples" and x.axis == 0 for x in xs):
            results = self.loop(body, fixed, carry, [_shifted(x, -1) for x in xs], site)
            return results[:carried] + [_shifted(y, 1) for y in results[carried:]]
        # A loop over the examples may add them up, but must not hand a state from one to the next.
        state = [Value("faulty", fault="combined", sites=(site,))] * carried
        fixed = [x if x.kind == "faulty" else UNKNOWN for x in fixed]
        slices = [x if x.kind == "faulty" else UNKNOWN for x in xs]
        ys = self.run(body, fixed + state + slices, site)[carried:]
        return [UNKNOWN] * carried + [y if y.kind == "faulty" else UNKNOWN for y in ys]

    def loop(
        self, body: Any, fixed: list[Value], carry: list[Value], xs: list[Value], site: Site
    ) -> list[Value]:
        """A carry that holds for every trip, and then the body's other results."""
        # The number of trips may be the batch size, so a shared count has no known power.
        while True:
            results = self.run(body, fixed + carry + xs, site)
            widened = [_either(old, new) for old, new in zip(carry, results, strict=False)]
            if widened == carry:
                carry = [replace(x, power=None) if x.kind == "shared" else x for x in widened]
                return carry + results[len(carry) :]
            carry = widened


@dataclass(frozen=True)
class _Op:
    """One result of an equation that has factors."""

    site: Site
    factors: Factors
    operands: Sequence[Any]
    inputs: Sequence[Value]
    aval: Any

    @property
    def name(self) -> str:
        return self.site[-1].primitive.name

    def faulty(self, fault: str, *earlier: Site) -> Value:
        return Value("faulty", fault=fault, sites=(*earlier, self.site))

    def result(self, batch: Any) -> Value:
        kinds = {x.kind: x for x in self.inputs}
        indexed = self.name.startswith(("gather", "scatter", "dynamic_"))
        if "unknown" in kinds or ("faulty" in kinds and indexed):
            return _lost(self.operands, self.inputs)
        if "faulty" in kinds:
            return next(x for x in self.inputs if x.kind == "faulty")
        if "total" in kinds:
            if "examples" in kinds:
                return self.faulty("unfinished", *kinds["total"].sites)
            return self.of_totals()
        return self.of_examples(batch) if "examples" in kinds else self.of_shared()

    def scaled(self, kind: str, **fields: Any) -> Value:
        """A result, with the power that follows from the operands' powers."""
        powers: list[Any] = [x.power for x in self.inputs]
        if self.name in _LINEAR:
            terms = self.inputs[_LINEAR[self.name]]
            return Value(kind, _common_power(terms), all(x.any_power for x in terms), **fields)
        if self.name in (*_PRODUCTS, "div"):
            sign = -1 if self.name == "div" else 1
            power = None if None in powers else powers[0] + sign * powers[1]
            return Value(kind, power, any(x.any_power for x in self.inputs), **fields)
        return Value(kind, 0 if set(powers) <= {0} else None, **fields)

    def of_shared(self) -> Value:
        name, inputs, long = self.name, self.inputs, _long_axes(self.aval.shape)
        labelled = list(zip(inputs, self.factors.operands, strict=True))
        varying = {labels[i] for x, labels in labelled for i in x.varies} - {None}
        varies = {i for i, label in enumerate(self.factors.results[0]) if label in varying}
        sources = [x for x in inputs if x.varies] or inputs
        origin = max((x.origin for x in sources), key=_ORIGINS.index, default="")
        if name == "iota":
            varies, origin = {self.site[-1].params["dimension"]}, "index"
        elif name in ("random_bits", "random_split"):
            varies |= set(range(self.operands[0].aval.ndim, self.aval.ndim))
        elif name in ("slice", "dynamic_slice", "sort"):
            varies |= inputs[0].varies
        elif name == "reshape" and inputs[0].varies == _long_axes(self.operands[0].aval.shape):
            varies |= long
        elif name == "rem":  # it may repeat for every example, as positions in a sequence do
            varies = set()
        if name.startswith("random_"):
            origin = "random"
        value = self.scaled("shared", varies=long & varies, origin=origin)
        for operand, (_, labels) in zip(self.operands, labelled, strict=True):
            if (
                {labels[i] for i in _long_axes(operand.aval.shape)} & self.factors.summed
            ) - varying:
                return replace(value, power=None)  # it may add up one copy for each example
        return value

    def of_totals(self) -> Value:
        """Only a linear function of the chunks' sums is the sum of its values in the chunks."""
        at = [i for i, x in enumerate(self.inputs) if x.kind == "total"]
        sites = self.inputs[at[0]].sites
        if (self.name in _PRODUCTS and len(at) == 1) or (self.name == "div" and at == [0]):
            return self.scaled("total", sites=sites)
        linear = range(len(self.inputs))[_LINEAR.get(self.name, slice(0))]
        if not set(at) <= set(linear):
            return self.faulty("unfinished", *sites)
        terms = [replace(x, power=_power_as_total(x)) for x in self.inputs[_LINEAR[self.name]]]
        known = {x.power for x in terms if not x.any_power} - {None}
        if len(known) > 1 and self.name in _ADDITIONS:
            return self.faulty("unequal")
        return Value("total", _common_power(terms), sites=sites)

    def of_examples(self, batch: Any) -> Value:
        name, inputs = self.name, self.inputs
        labelled = list(zip(inputs, self.factors.operands, strict=True))
        batched = [(x, labels[x.axis]) for x, labels in labelled if x.kind == "examples"]
        if name.startswith("scatter") and inputs[1].origin == "index":
            return UNKNOWN  # as in x.at[arange(len(x)), labels]
        if name == "gather" and inputs[1].kind == "examples" and inputs[1].origin == "index":
            batched = batched[-1:]  # as in x[arange(len(x)), labels]
        first, factor = batched[0]
        if any(label is None for _, label in batched):
            return self.across_examples(batch)
        if any(label != factor for _, label in batched):
            return self.faulty("combined")
        if any(x.stride != first.stride for x, _ in batched):
            return UNKNOWN
        # Positions in the batch are harmless for as long as they may be indices into it.
        indices = _is_integer(self.aval) and any(x.origin == "index" for x in inputs)
        for x, labels in labelled:
            if any(labels[i] == factor for i in x.varies) and not (indices and x.origin == "index"):
                return self.faulty(x.origin)
        if factor in self.factors.summed:
            return self.scaled("total", sites=(self.site,))
        axis = self.factors.results[0].index(factor)
        origin = "index" if indices else ""
        return self.scaled("examples", axis=axis, stride=first.stride, origin=origin)

    def across_examples(self, batch: Any) -> Value:
        """The result of an op that needs the axis with the examples whole."""
        name, params, first = self.name, self.site[-1].params, self.inputs[0]
        shape = self.operands[0].aval.shape
        if name == "reshape" and params["dimensions"] is None:
            place = after_reshape(shape, self.aval.shape, first.axis, batch, first.stride)
            return replace(first, axis=place[0], stride=place[1]) if place else UNKNOWN
        if name == "concatenate":  # two views of each example, to go through a model together
            alike = len(
                {(x, y.aval.shape) for x, y in zip(self.inputs, self.operands, strict=True)}
            )
            return first if alike == 1 else UNKNOWN
        if name in ("slice", "dynamic_slice"):  # equal parts may be a loop over all the examples
            size = self.aval.shape[first.axis]
            combines = shape[first.axis] == batch and size != 0 and batch % size != 0
        elif name == "gather":
            combines = self.inputs[1].kind == "examples" or self.inputs[1].origin in _ORIGINS[2:]
        elif name == "conv_general_dilated":  # under vmap, each example is a group
            combines = params["feature_group_count"] == params["batch_group_count"] == 1
        else:
            combines = name.startswith(_COMBINING)
        return self.faulty("combined") if combines else UNKNOWN


def _of_own_loop(eqn: Any, inputs: Sequence[Value], site: Site) -> list[Value]:
    """The results of an `unstack` inside the function, which slices rows without mixing them."""
    kinds = {(x.kind, x.power) for x in inputs}
    is_loss = str(eqn.source_info.name_stack).endswith("tiled_cross_entropy/unstack")
    if is_loss and kinds == {("examples", 0), ("shared", 0)} and not eqn.outvars[0].aval.shape:
        return [Value("total", sites=(site,))]
    lost = _lost(eqn.invars, inputs) if len(eqn.outvars) == 1 else UNKNOWN
    return [lost] * len(eqn.outvars)


def _lost(operands: Sequence[Any], inputs: Sequence[Value]) -> Value:
    """The result where the batch cannot be followed.

    A fault survives in numbers. In indices it may not: tokens sorted by expert are put back later.
    """
    pairs = zip(operands, inputs, strict=True)
    faults = (
        x for var, x in pairs if x.kind == "faulty" and jnp.issubdtype(var.aval.dtype, jnp.inexact)
    )
    return next(faults, UNKNOWN)


def _common_power(terms: Iterable[Value]) -> int | None:
    powers = {x.power for x in terms if not x.any_power} or {0}
    return powers.pop() if len(powers) == 1 else None


def _either(*values: Value) -> Value:
    """What holds in all branches, or trips of a loop. It only loses detail, so loops settle."""
    for kind in ("faulty", "unknown"):
        if found := [x for x in values if x.kind == kind]:
            return found[0]
    origin = max((x.origin for x in values), key=_ORIGINS.index)
    batched = [x for x in values if x.kind != "shared"]
    if not batched:
        varies = frozenset().union(*(x.varies for x in values))
        first = Value("shared", varies=varies, origin=origin)
    elif len({(x.kind, x.axis, x.stride) for x in batched}) == 1:
        first = batched[0]
    else:
        return UNKNOWN
    if first.kind == "total":
        values = tuple(replace(x, power=_power_as_total(x)) for x in values)
    return replace(first, power=_common_power(values), any_power=all(x.any_power for x in values))


def _shifted(value: Value, by: int) -> Value:
    """`value` with a first axis added or removed."""
    varies = frozenset(i + by for i in value.varies if i + by >= 0)
    return replace(value, axis=value.axis + by if value.kind == "examples" else 0, varies=varies)


def _long_axes(shape: tuple[Any, ...]) -> frozenset[int]:
    return frozenset(i for i, n in enumerate(shape) if n != 1)


def _is_integer(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.integer)


def _describe(site: Site) -> tuple[str, str]:
    """An op's name, and its scope and the user's line, as in " in Net/Norm_0 at a.py:3"."""
    if not site:
        return "fn", ""
    scope = "/".join(filter(None, (str(eqn.source_info.name_stack) for eqn in site)))
    place = ""
    for eqn in site:
        frames = getattr(eqn.source_info.traceback, "frames", ())
        if frame := next((f for f in frames if not _is_library(f.file_name)), None):
            line = linecache.getline(frame.file_name, frame.line_num).strip()
            place = f" at {Path(frame.file_name).name}:{frame.line_num}"
            place += f" (`{line}`)" if line else ""
        # A jitted library function is traced once, so its ops hold the lines of its first caller.
        if eqn.primitive.name == "jit" and _is_library(
            eqn.params["jaxpr"].jaxpr.debug_info.func_filename or ""
        ):
            break
    return f"`{site[-1].primitive.name}`", f" in {scope}{place}" if scope else place


def _is_library(filename: str) -> bool:
    folders = sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<frozen"
    return (
        filename.startswith(folders) or "site-packages" in filename or "dist-packages" in filename
    )
