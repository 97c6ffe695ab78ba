"""Run a function of a batch a few examples at a time.

The gradient is taken inside the loop wherever that is exact. A scalar's derivative in any direction
is its gradient dotted with that direction. So a JVP rule that computes the gradient chunk by chunk
serves forward mode, transposes into one multiplication for reverse mode, and can be differentiated
again.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from tpumem.fixes.chunks import REDUCTIONS, Arguments, Program, Slicing, trace, trace_whole, widened
from tpumem.fixes.independence import find_fault
from tpumem.fixes.sharding import communicates_over, explicit_shards, varying, zeros
from tpumem.model.errors import UnstackWarning

Arrays = list[jax.Array]
Some = dict[int, jax.Array]  # some entries of a list, by position


def unstack(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    chunk: int = 1,
    reduce: Any = "sum",
    *,
    out_axes: Any = 0,
    has_aux: bool = False,
    batch_shards: int | None = None,
    check: bool = True,
) -> Callable[..., Any]:
    """Make `fn` work through its batch `chunk` examples at a time, so its temporaries shrink.

    `fn` is unchanged: it gets slices that keep their batch axis, `[chunk, ...]`. The examples
    must not depend on each other, as they do in batch normalization or a contrastive loss. Where
    the result would differ from `fn`'s, an `UnstackWarning` names the op and says what to do.

    When the result is one scalar, its gradient is taken inside the loop: nothing is kept for the
    backward pass and nothing is recomputed. Any other result is recomputed chunk by chunk.

    Args:
        fn: A function of a batch. It may close over traced values.
        in_axes: The batch axis of each positional argument, or None to pass it whole; a pytree
            prefix, as for `jax.vmap`. Keyword arrays are sliced on axis 0, as there; other
            keyword values are passed whole.
        chunk: Examples in a slice. It need not divide the batch.
        reduce: What `fn` does over its batch: "sum", "mean", or "concat" if it keeps the axis.
            A pytree prefix of the output chooses for each part, as in `("mean", "concat")`.
        out_axes: The batch axis of each "concat" output; a pytree prefix of the output.
        has_aux: `fn` returns `(output, aux)`, and no gradient flows through `aux`.
        batch_shards: How many ways the batch axis is split over devices. Each device then slices
            its own part, and `fn` gets `batch_shards * chunk` examples. Required under Auto mesh
            axes to avoid gathering the batch; under Explicit ones it is read from the arguments.
        check: Trace `fn` on the whole batch too, and warn if chunks would give another result.
            Pass False where that is meant.

    Returns:
        A function with the arguments, result and derivatives of `fn`.

    Example:
        >>> import jax.numpy as jnp
        >>> def loss(h, w):  # [batch, hidden], [hidden, vocab]
        ...     return jax.nn.logsumexp(h @ w, axis=-1).sum()
        >>> lean = unstack(loss, in_axes=(0, None), chunk=2)
        >>> jax.grad(lean, argnums=1)(jnp.ones((5, 3)), jnp.ones((3, 7))).shape
        (3, 7)
    """
    if not callable(fn):
        raise TypeError(f"unstack: fn must be a function, not {type(fn).__name__}")
    check_count("unstack: chunk", chunk)
    if batch_shards is not None:
        check_count("unstack: batch_shards", batch_shards)
    for how in jax.tree.leaves(reduce, is_leaf=lambda x: x is None):
        if how not in REDUCTIONS:
            raise ValueError(f"unstack: reduce must be 'sum', 'mean' or 'concat', not {how!r}")

    # Copying fn's __dict__ would copy the methods of a jax.jit, which bypass the loop.
    @functools.wraps(fn, updated=())
    def unstacked(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs, in_axes)
        shards = batch_shards or max(
            map(explicit_shards, arguments.batched, arguments.axes.values())
        )
        slicing = Slicing.of(arguments.batch, int(chunk), int(shards))
        program, shared, batched, one_chunk = trace(fn, arguments, slicing, reduce, out_axes)
        differentiable = _main_leaves(program.out_tree) if has_aux else len(program.outputs)
        _compare_with_whole(fn, arguments, program, one_chunk, check)
        with jax.named_scope("unstack"):
            totals = _run_loop(program, differentiable, shared, batched)
            return program.out_tree.unflatten(
                out.finish(x, slicing) for out, x in zip(program.outputs, totals, strict=True)
            )

    return unstacked


def check_count(name: str, value: Any) -> None:
    """Raise unless `value` is a positive integer known before tracing."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _compare_with_whole(
    fn: Callable[..., Any], arguments: Arguments, program: Program, one_chunk: Any, check: bool
) -> None:
    """Raise if an output to be added up keeps its batch axis, and warn of any other difference."""
    length = program.slicing.chunk * program.slicing.shards
    may_keep_batch = any(o.reduce != "concat" and length in o.aval.shape for o in program.outputs)
    if length == arguments.batch or not (check or may_keep_batch):
        return
    if (whole := trace_whole(fn, arguments)) is None:
        return
    if may_keep_batch and not program.slicing.tail:  # a last, shorter chunk has shown it already
        for output, aval in zip(program.outputs, whole.out_avals, strict=True):
            output.check(aval.shape, arguments.batch)
    fault = None
    with suppress(Exception):  # a jaxpr that the rules misread must not stop a call that works
        fault = check and find_fault(whole, one_chunk, program.in_axes, program.outputs)
    if fault:
        message = f"unstack changes the result: {fault}. If that is meant, pass check=False."
        warnings.warn(message, UnstackWarning, stacklevel=3)


def _main_leaves(out_tree: Any) -> int:
    result = out_tree.unflatten(range(out_tree.num_leaves))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"unstack: has_aux=True needs fn to return (output, aux), not {out_tree}")
    return len(jax.tree.leaves(result[0]))


def _loop_values(program: Program, shared: Arrays, batched: Arrays) -> Arrays:
    """The outputs, summed but not yet averaged. Differentiating this recomputes each chunk."""
    slicing, axes = program.slicing, program.in_axes
    dtypes = [x.dtype for x in shared]
    # The backward loop adds up a shared input's gradient in the type that the input has here.
    wide = [x if x.dtype == widened(x.dtype) else x.astype(widened(x.dtype)) for x in shared]

    def visit(state: None, size: int, parts: Arrays) -> tuple[None, Arrays]:
        def chunk(wide: Arrays, parts: Arrays) -> Arrays:
            narrow = [x if x.dtype == t else x.astype(t) for x, t in zip(wide, dtypes, strict=True)]
            return program.bodies[size](narrow, list(map(slicing.merge, parts, axes)))

        # Inside a loop, the compiler cannot merge the recomputation back into the forward pass.
        return state, jax.checkpoint(chunk, prevent_cse=size == slicing.tail)(wide, parts)

    split = list(map(slicing.split, batched, axes))
    tail = [
        slicing.split(slicing.take(x, axis, slicing.tail_start, slicing.tail), axis)
        for x, axis in zip(split, axes, strict=True)
        if slicing.tail
    ]
    return _loop(program, visit, None, list(map(slicing.stack, split, axes)), tail)[1]


def _loop_values_and_gradients(
    program: Program, shared: Arrays, batched: Arrays, loss: int, wrt: Sequence[Sequence[bool]]
) -> tuple[Arrays, Some, Some]:
    """`_loop_values`, and the gradients of scalar output `loss` for the inputs marked in `wrt`."""
    slicing, axes = program.slicing, program.in_axes
    split = list(map(slicing.split, batched, axes))
    params = {i: x for i, x in enumerate(shared) if wrt[0][i]}

    def visit(state: tuple[Some, Some], size: int, start: Any) -> tuple[tuple[Some, Some], Arrays]:
        def chunk(params: Some, inputs: Some) -> tuple[jax.Array, Arrays]:
            outs = program.bodies[size](_updated(shared, params), _updated(slices, inputs))
            return outs[loss].reshape(()) * program.outputs[loss].weight(size, slicing), outs

        sums, buffers = state
        sources = zip(_updated(split, buffers), axes, strict=True)
        slices = [slicing.take(x, axis, start, size) for x, axis in sources]
        inputs = {i: slices[i] for i in buffers}
        (d_params, d_inputs), outs = jax.grad(chunk, (0, 1), has_aux=True)(params, inputs)
        sums = {i: x + d_params[i].astype(x.dtype) for i, x in sums.items()}
        buffers = {i: slicing.put(x, axes[i], start, d_inputs[i]) for i, x in buffers.items()}
        return (sums, buffers), outs

    sums = {i: zeros(jax.typeof(x), widened(x.dtype)) for i, x in params.items()}
    # Each batched input is carried, and a chunk of it overwritten by that chunk's gradient. Were
    # it only read, XLA would hoist a bfloat16 copy of the whole input out of the loop.
    buffers = {i: x for i, x in enumerate(split) if wrt[1][i]}
    starts = jnp.arange(slicing.steps) * slicing.chunk
    (sums, buffers), outs = _loop(program, visit, (sums, buffers), starts, slicing.tail_start)
    return outs, sums, {i: slicing.merge(x, axes[i]) for i, x in buffers.items()}


def _loop(
    program: Program, visit: Callable[..., tuple[Any, Arrays]], state: Any, xs: Any, tail: Any
) -> tuple[Any, Arrays]:
    """Call `visit(state, size, x)` for each of `xs` and for `tail`, and combine its outputs."""
    slicing, outputs = program.slicing, program.outputs
    joined = {i: out.axis for i, out in enumerate(outputs) if out.axis is not None}

    def step(carry: tuple[Any, Some], x: Any, size: int = slicing.chunk) -> tuple[Any, Some]:
        state, outs = visit(carry[0], size, x)
        totals = {
            i: total + outs[i].astype(total.dtype) * outputs[i].weight(size, slicing)
            for i, total in carry[1].items()
        }
        return (state, totals), {i: slicing.split(outs[i], axis) for i, axis in joined.items()}

    totals = {i: zeros(o.aval, widened(o.dtype)) for i, o in enumerate(outputs) if i not in joined}
    carry, stacked = jax.lax.scan(step, (state, totals), xs)
    last: Some = {}
    if slicing.tail:
        carry, last = step(carry, tail, slicing.tail)
    state, totals = carry
    results = totals | {i: slicing.join(stacked[i], last.get(i), a) for i, a in joined.items()}
    return state, [results[i] for i in range(len(outputs))]


def _updated(items: Arrays, some: Some) -> Arrays:
    return [some.get(i, x) for i, x in enumerate(items)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_loop(program: Program, differentiable: int, shared: Arrays, batched: Arrays) -> Arrays:
    """`_loop_values`, of which only the first `differentiable` outputs have a derivative."""
    return _loop_values(program, shared, batched)


@partial(_run_loop.defjvp, symbolic_zeros=True)
def _run_loop_jvp(program: Program, differentiable: int, primals: Any, tangents: Any) -> Any:
    wrt = [[_moves(t) for t in group] for group in tangents]
    reached = [body.reached(*wrt) for body in program.bodies.values()]
    live = [
        i
        for i, output in enumerate(program.outputs[:differentiable])
        if any(each[i] for each in reached) and jnp.issubdtype(output.aval.dtype, jnp.inexact)
    ]
    if not live:
        outs, moved = _loop_values(program, *primals), {}
    elif _is_one_loss(program, live) and _devices_agree(program, live[0], primals, wrt):
        outs, moved = _in_the_loop(program, live[0], primals, tangents, wrt)
    else:
        outs, moved = _by_recomputing(program, live, primals, tangents)
    still = partial(zero_from_primal, symbolic_zeros=True)
    return outs, [moved[i] if i in moved else still(x) for i, x in enumerate(outs)]


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _is_one_loss(program: Program, live: Sequence[int]) -> bool:
    output = program.outputs[live[0]]
    scalar = output.reduce != "concat" and output.aval.size == 1
    return len(live) == 1 and scalar and jnp.issubdtype(output.dtype, jnp.floating)


def _devices_agree(program: Program, loss: int, primals: Any, wrt: Any) -> bool:
    """Whether each device's gradient scales with its own copy of the loss alone.

    Under `shard_map` a scalar may be a different number on each device, and the caller may weigh
    each differently. If the gradient mixes devices, it cannot be taken before those weights exist.
    """
    inputs, marks = [*primals[0], *primals[1]], [*wrt[0], *wrt[1]]
    differs = varying(program.outputs[loss].aval)
    used = frozenset().union(*(communicates_over(b.jaxpr) for b in program.bodies.values()))
    if mixed := used - (varying(*inputs) - differs):
        why = (
            f"fn communicates over {sorted(map(str, mixed))}, and its result is not known to be "
            "the same along that axis. Use check_vma=True, and psum the result inside fn"
        )
    elif any(marked and differs - varying(x) for x, marked in zip(inputs, marks, strict=True)):
        why = "fn reads replicated parameters that it does not get as arguments. Pass them in"
    else:
        return True
    warnings.warn(f"unstack recomputes each chunk in the backward pass: {why}.", stacklevel=1)
    return False


def _in_the_loop(program: Program, loss: int, primals: Any, tangents: Any, wrt: Any) -> Any:
    outs, *gradients = _loop_values_and_gradients(program, primals[0], primals[1], loss, wrt)
    terms = []
    for group, directions in zip(gradients, tangents, strict=True):
        for i, gradient in group.items():
            wide = widened(gradient.dtype)
            term = jnp.sum(gradient.astype(wide) * directions[i].astype(wide)).real
            if spread := varying(term) - varying(outs[loss]):
                term = jax.lax.psum(term, tuple(sorted(spread, key=str)))
            terms.append(term.astype(outs[loss].dtype))
    return outs, {loss: sum(terms[1:], terms[0]).reshape(outs[loss].shape)}


def _by_recomputing(program: Program, live: Sequence[int], primals: Any, tangents: Any) -> Any:
    tree: Any
    inputs, tree = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if _moves(t)}

    def values(some: Some) -> tuple[Some, Arrays]:
        outs = _loop_values(program, *tree.unflatten(some.get(i, x) for i, x in enumerate(inputs)))
        return {i: outs[i] for i in live}, outs

    _, moved, outs = jax.jvp(values, ({i: inputs[i] for i in moving},), (moving,), has_aux=True)
    return outs, moved
