"""The static half of `unstack`: how a call is cut into chunks, and what each chunk computes.

`Arguments` says which inputs hold the batch, `Slicing` how it is cut, and `Output` how each result
is put together again. `trace` makes a `Program` from these, with a jaxpr for each chunk size.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from tpumem.fixes.sharding import Axes, vary, varying

REDUCTIONS = ("sum", "mean", "concat")


@dataclass(frozen=True)
class Arguments:
    """A call's flattened arguments. `axes` maps the position of each batched leaf to its axis."""

    tree: Any
    leaves: list[Any]
    axes: dict[int, int]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> "Arguments":
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        if isinstance(in_axes, tuple) and len(in_axes) != len(args):
            raise ValueError(
                f"unstack: in_axes has {len(in_axes)} entries, "
                f"but the call has {len(args)} positional arguments"
            )
        wanted = per_leaf("in_axes", in_axes, args, "the arguments")
        wanted += [0 if getattr(x, "ndim", 0) else None for x in jax.tree.leaves(kwargs)]
        names = [*named_leaves(args, kwargs)]
        leaves, tree = jax.tree.flatten((args, kwargs))
        axes = {}
        for i, axis in enumerate(wanted):
            if axis is not None:
                axes[i] = checked_axis("in_axes", axis, names[i], np.shape(leaves[i]))
                leaves[i] = jnp.asarray(leaves[i])
        _check_one_batch({names[i]: leaves[i].shape[axis] for i, axis in axes.items()})
        return cls(tree, leaves, axes)

    @property
    def batched(self) -> list[jax.Array]:
        return [self.leaves[i] for i in self.axes]

    @property
    def batch(self) -> int:
        i, axis = next(iter(self.axes.items()))
        return self.leaves[i].shape[axis]

    def call(self, fn: Callable[..., Any], slices: Sequence[jax.Array]) -> Any:
        """Call `fn` with `slices` in place of the batched leaves; the rest arrive untouched."""
        sliced = dict(zip(self.axes, slices, strict=True))
        args, kwargs = self.tree.unflatten(updated(self.leaves, sliced))
        return fn(*args, **kwargs)

    def varying_over(self, axes: Axes) -> "Arguments":
        """The same call, with every floating-point array marked as differing along `axes`."""
        return replace(self, leaves=[vary(x, axes) if _is_float(x) else x for x in self.leaves])


def per_leaf(option: str, prefix: Any, tree: Any, what: str) -> list[Any]:
    """Repeat each entry of a pytree prefix once for every leaf of `tree` under it."""
    structure: Any
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError:
        raise ValueError(
            f"unstack: {option}={prefix!r} does not match the structure of {what}, "
            f"{jax.tree.structure(tree)}"
        ) from None
    return [e for e, sub in zip(entries, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


def leaf_names(root: str, tree: Any) -> list[str]:
    """Names such as `args[0]['tokens']`, for error messages."""
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def named_leaves(args: Any, kwargs: Any) -> dict[str, Any]:
    names = leaf_names("args", args) + leaf_names("kwargs", kwargs)
    return dict(zip(names, jax.tree.leaves((args, kwargs)), strict=True))


def checked_axis(option: str, axis: Any, name: str, shape: tuple[int, ...]) -> int:
    """`axis` as a non-negative index into `shape`."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"unstack: {option} for {name} must be an integer, not {axis!r}")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"unstack: {option} asks for axis {axis} of {name}, whose shape is {shape}"
        )
    return int(axis) % len(shape)


def _check_one_batch(sizes: dict[str, int]) -> None:
    if not sizes:
        raise ValueError("unstack: in_axes gives no array a batch axis")
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(
            f"unstack: the batch sizes differ: {found}. "
            "An array without a batch axis must be a positional argument with None in in_axes"
        )


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


@dataclass(frozen=True)
class Slicing:
    """`steps` chunks of `chunk` examples from each of `shards` parts, then one of `tail`.

    With several shards the batch axis is *split* into `[shards, examples]`, and only the second
    of those is cut, so that no example leaves its device.
    """

    shards: int
    chunk: int
    steps: int
    tail: int

    @classmethod
    def of(cls, batch: int, chunk: int, shards: int) -> "Slicing":
        """Plan the cuts. `batch` may be one of `jax.export`'s symbolic sizes."""
        if batch == 0:
            raise ValueError("unstack: the batch is empty")
        if batch % shards != 0:
            raise ValueError(f"unstack: batch_shards={shards} does not divide the batch of {batch}")
        local = batch // shards
        if isinstance(local, int):
            chunk = min(chunk, local)
        if not isinstance(local % chunk, int):
            raise ValueError(
                f"unstack: chunk={chunk} is not known to divide the symbolic batch {batch}; "
                f"declare the batch as a multiple, such as '{chunk * shards}*b'"
            )
        return cls(shards, chunk, local // chunk, local % chunk)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The distinct chunk sizes, for one shard."""
        return (self.chunk, self.tail) if self.tail else (self.chunk,)

    @property
    def tail_start(self) -> int:
        return self.steps * self.chunk

    @property
    def examples(self) -> int:
        """Those of one shard."""
        return self.tail_start + self.tail

    def split(self, x: jax.Array, axis: int) -> jax.Array:
        """`[..., batch, ...]` to `[..., shards, batch / shards, ...]`."""
        return x if self.shards == 1 else unflatten(x, axis, self.shards)

    def merge(self, x: jax.Array, axis: int) -> jax.Array:
        """The inverse of `split`."""
        return x if self.shards == 1 else lax.collapse(x, axis, axis + 2)

    def take(self, x: jax.Array, axis: int, start: jax.Array | int, size: int) -> jax.Array:
        """One chunk of a split array, as `[..., shards * size, ...]`."""
        cut = self._cut_axis(axis)
        part = lax.dynamic_slice_in_dim(x, start, size, cut, allow_negative_indices=False)
        return self.merge(part, axis)

    def put(self, x: jax.Array, axis: int, start: jax.Array | int, part: jax.Array) -> jax.Array:
        """Overwrite the chunk that `take` reads."""
        return lax.dynamic_update_slice_in_dim(
            x, self.split(part, axis), start, self._cut_axis(axis), allow_negative_indices=False
        )

    def stack(self, x: jax.Array, axis: int) -> jax.Array:
        """All full chunks of a split array, still split, along a new first axis."""
        cut = self._cut_axis(axis)
        if self.tail:
            x = lax.slice_in_dim(x, 0, self.tail_start, axis=cut)
        return jnp.moveaxis(unflatten(x, cut, self.steps), cut, 0)

    def join(self, stacked: jax.Array, tail: jax.Array | None, axis: int) -> jax.Array:
        """The whole batch in its original order, from `stack`'s form and the split tail."""
        cut = self._cut_axis(axis)
        whole = lax.collapse(jnp.moveaxis(stacked, 0, cut), cut, cut + 2)
        return self.merge(whole if tail is None else jnp.concatenate([whole, tail], cut), axis)

    def _cut_axis(self, axis: int) -> int:
        return axis if self.shards == 1 else axis + 1


def unflatten(x: jax.Array, axis: int, parts: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])


def widened(dtype: Any) -> Any:
    """The type to add in: bfloat16 holds 8 bits, so a long sum in it stops growing."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
        return jnp.dtype(jnp.float32)
    return dtype


def is_narrow(aval: Any) -> bool:
    """Whether its type overflows far sooner than float32, as float16 does and bfloat16 does not."""
    is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)
    return is_float and jnp.finfo(aval.dtype).maxexp < 128


def updated(items: Sequence[Any], some: dict[int, Any]) -> list[Any]:
    return [some.get(i, x) for i, x in enumerate(items)]


@dataclass(frozen=True)
class Output:
    """One leaf of the function's result. `aval` is its type for a full chunk."""

    name: str
    aval: Any
    reduce: str
    axis: int | None  # the batch axis, for "concat"

    @property
    def dtype(self) -> Any:
        """The type that the caller gets: a mean of integers is a float, a sum of flags a count."""
        if self.reduce == "mean" and not jnp.issubdtype(self.aval.dtype, jnp.inexact):
            return jnp.result_type(float)
        if self.reduce == "sum" and self.aval.dtype == bool:
            return jnp.result_type(int)
        return self.aval.dtype

    def weight(self, size: int, slicing: Slicing) -> float:
        """What a chunk of `size` examples counts for, beside a full one."""
        return size / slicing.chunk if self.reduce == "mean" else 1

    def finish(self, total: jax.Array, slicing: Slicing) -> jax.Array:
        if self.reduce == "mean":
            total = total * slicing.chunk / slicing.examples
        return total if self.reduce == "concat" else total.astype(self.dtype)

    def shape(self, length: int) -> tuple[int, ...]:
        """The shape that it should have for `length` examples."""
        return tuple(length if i == self.axis else n for i, n in enumerate(self.aval.shape))

    def check(self, shape: tuple[int, ...], length: int) -> None:
        """Raise unless `shape`, returned for `length` examples, can join the other chunks'."""
        if shape == self.shape(length):
            return
        if self.reduce == "concat":
            raise ValueError(
                f"unstack: reduce='concat' needs the batch on axis {self.axis} of {self.name} "
                f"and on no other, but for a batch of {length} its shape is {shape}. "
                "Set out_axes, or use 'sum' or 'mean'"
            )
        raise ValueError(
            f"unstack: reduce={self.reduce!r} needs fn to reduce over its batch, but the shape of "
            f"{self.name} changes with it: {self.aval.shape}, then {shape}. Use 'concat' for that "
            f"output, as in reduce=({self.reduce!r}, 'concat')"
        )


def _describe_outputs(
    result: Any, avals: list[Any], reduce: Any, out_axes: Any
) -> tuple[Output, ...]:
    """An Output for each leaf of `result`; `reduce` and `out_axes` are pytree prefixes of it."""
    outputs = []
    for name, aval, how, axis in zip(
        leaf_names("output", result),
        avals,
        per_leaf("reduce", reduce, result, "fn's output"),
        per_leaf("out_axes", out_axes, result, "fn's output"),
        strict=True,
    ):
        if how == "concat" and not aval.shape:
            raise ValueError(
                f"unstack: reduce='concat' needs a batch axis, but {name} is a scalar; "
                "use 'sum' or 'mean' for it"
            )
        if how != "concat" and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            raise TypeError(f"unstack: reduce={how!r} cannot add up {name}, which is a random key")
        axis = checked_axis("out_axes", axis, name, aval.shape) if how == "concat" else None
        outputs.append(Output(name, aval, how, axis))
    return tuple(outputs)


@dataclass(frozen=True)
class Body:
    """A jaxpr that takes the shared inputs at the positions `reads`, and then a chunk's slices."""

    jaxpr: Any
    reads: tuple[int, ...]

    def operands(self, shared: Sequence[Any], slices: Sequence[Any]) -> list[Any]:
        return [*(shared[i] for i in self.reads), *slices]

    def __call__(self, shared: Sequence[Any], slices: Sequence[Any]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *self.operands(shared, slices))


def _hoist_closures(traces: dict[int, Any]) -> tuple[dict[int, Body], list[Any]]:
    """A Body for each closed jaxpr, and the values that they close over.

    A parameter that several of them read appears once, so it gets one gradient buffer.
    """
    shared: list[Any] = []
    positions: dict[tuple[int, Axes], int] = {}

    def position(value: Any, axes: Axes) -> int:
        if (id(value), axes) not in positions:
            positions[id(value), axes] = len(shared)
            shared.append(vary(value, axes))
        return positions[id(value), axes]

    bodies = {}
    for size, closed in traces.items():
        jaxpr, constants = _without_constants(closed)
        bodies[size] = Body(jaxpr, tuple(position(x, varying(var.aval)) for var, x in constants))
    return bodies, shared


def _without_constants(closed: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    eqns = []
    for eqn in jaxpr.eqns:
        # Under shard_map, a replicated parameter's gradient is summed over devices wherever it is
        # marked as varying. That mark is moved before the loop, so the sum happens once.
        is_constant = (not isinstance(var, Literal) and var in constants for var in eqn.invars)
        if eqn.primitive.name == "pvary" and all(is_constant):
            constants.update(zip(eqn.outvars, map(constants.get, eqn.invars), strict=True))
        else:
            eqns.append(eqn)
    used = variables([*jaxpr.outvars, *(var for eqn in eqns for var in eqn.invars)])
    constants = {var: x for var, x in constants.items() if var in used}
    plain = jaxpr.replace(constvars=[], invars=[*constants, *jaxpr.invars], eqns=eqns)
    return plain, list(constants.items())


def variables(atoms: Sequence[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


@dataclass(frozen=True, eq=False)
class Program:
    """Everything static about one call. It holds no array, so a derivative rule may keep it."""

    slicing: Slicing
    bodies: dict[int, Body]  # by chunk size
    in_axes: tuple[int, ...]
    outputs: tuple[Output, ...]
    out_tree: Any


def trace(
    fn: Callable[..., Any], arguments: Arguments, slicing: Slicing, reduce: Any, out_axes: Any
) -> tuple[Program, list[Any], list[jax.Array], dict[int, Any]]:
    """The program, the inputs that all chunks share, the batched ones, and each chunk's jaxpr."""
    traced = {size: _trace_chunk(fn, arguments, slicing, size) for size in slicing.sizes}
    as_written = {size: closed for size, (closed, _) in traced.items()}
    arguments, traces = _with_local_gradients(fn, arguments, slicing, as_written)
    result = traced[slicing.chunk][1]
    outputs = _describe_outputs(result, traces[slicing.chunk].out_avals, reduce, out_axes)
    out_tree: Any = jax.tree.structure(result)
    if any(out_tree != jax.tree.structure(each) for _, each in traced.values()):
        raise ValueError("unstack: the structure of fn's output changes with the batch size")
    for size, each in traces.items():
        for output, aval in zip(outputs, each.out_avals, strict=True):
            output.check(aval.shape, size * slicing.shards)

    bodies, shared = _hoist_closures(traces)
    program = Program(slicing, bodies, tuple(arguments.axes.values()), outputs, out_tree)
    return program, shared, arguments.batched, as_written


def _trace_chunk(
    fn: Callable[..., Any], arguments: Arguments, slicing: Slicing, size: int
) -> tuple[Any, Any]:
    def first_chunk() -> list[jax.Array]:
        pairs = zip(arguments.batched, arguments.axes.values(), strict=True)
        return [slicing.take(slicing.split(x, axis), axis, 0, size) for x, axis in pairs]

    def chunk(*slices: jax.Array) -> Any:
        return arguments.call(fn, slices)

    return jax.make_jaxpr(chunk, return_shape=True)(*jax.make_jaxpr(first_chunk)().out_avals)


def _with_local_gradients(
    fn: Callable[..., Any], arguments: Arguments, slicing: Slicing, traces: dict[int, Any]
) -> tuple[Arguments, dict[int, Any]]:
    """Under `shard_map`, sum a replicated argument's gradient over devices once, not per chunk."""
    avals = traces[slicing.chunk].out_avals
    local = arguments.varying_over(varying(*arguments.batched, *avals))
    if any(new is not old for new, old in zip(local.leaves, arguments.leaves, strict=True)):
        with suppress(TypeError, ValueError):  # fn may rely on an argument being replicated
            retraced = {size: _trace_chunk(fn, local, slicing, size)[0] for size in traces}
            if retraced[slicing.chunk].out_avals == avals:
                return local, retraced
    return arguments, traces
