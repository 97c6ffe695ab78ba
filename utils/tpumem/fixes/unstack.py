"""Run a function of a batch a few examples at a time.

The loop here calls the function on each chunk. It runs where `proof.py` shows that to be exact, or
on the user's word. Any other function goes to `whole_batch.py`.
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
from jax.extend.core import ClosedJaxpr

from tpumem.fixes import derivatives
from tpumem.fixes.chunks import (
    REDUCTIONS,
    Arguments,
    Program,
    Slicing,
    per_leaf,
    trace,
    updated,
    widened,
)
from tpumem.fixes.mutations import check_kept, trace_whole
from tpumem.fixes.proof import is_proved
from tpumem.fixes.sharding import communicates_over, explicit_shards, varying, zeros
from tpumem.fixes.whole_batch import WholeBatch, run_cut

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

    The result is `fn`'s own. Where the examples are proved to be independent, `fn` is called on
    slices that keep their batch axis, `[chunk, ...]`. Otherwise its ops on the whole batch are put
    in loops, so a masked mean, weight decay, dropout and batch statistics keep their meaning.

    When the result is one scalar, its gradient is taken inside the loop: nothing is kept for the
    backward pass and nothing is recomputed. Any other result is recomputed chunk by chunk, and so
    is a function with float16 values or a custom derivative.

    Args:
        fn: A function of a batch. It may close over traced values.
        in_axes: The batch axis of each positional argument, or None to pass it whole; a pytree
            prefix, as for `jax.vmap`. Keyword arrays are sliced on axis 0, as there; other
            keyword values are passed whole.
        chunk: Examples in a slice. It need not divide the batch.
        reduce: What `fn` does over its batch: "sum", "mean", or "concat" if it keeps the axis.
            A pytree prefix of the output chooses for each part, as in `("mean", "concat")`.
            It changes the result only under `check=False`.
        out_axes: The batch axis of each "concat" output; a pytree prefix of the output.
        has_aux: `fn` returns `(output, aux)`, and no gradient flows through `aux`.
        batch_shards: How many ways the batch axis is split over devices. Each device then slices
            its own part, and `fn` gets `batch_shards * chunk` examples. Required under Auto mesh
            axes to avoid gathering the batch; under Explicit ones it is read from the arguments.
        check: Pass False to vouch that the examples are independent. `fn` then sees only chunks,
            and their results are combined as `reduce` says.

    Returns:
        A function with the arguments, result and derivatives of `fn`. It raises a `TpumemError`,
        which names the op and its line, if an op such as a kernel leaves no memory to save.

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
        chunks = partial(trace, fn, arguments, slicing, reduce, out_axes)
        if not check:
            program, shared, batched, _ = chunks()
            _check_reduced(fn, arguments, program)
            return _in_chunks(has_aux, program, shared, batched)
        whole, result, replaced = trace_whole(fn, arguments)
        if replaced:
            check_kept(fn, arguments, replaced)
        per_leaf("reduce", reduce, result, "fn's output")
        out_tree: Any = jax.tree.structure(result)
        if proved := _proved_loop(chunks, whole, out_tree):
            return _in_chunks(has_aux, *proved)
        # What fn closes over becomes an input, since it may be traced.
        jaxpr = whole.jaxpr.replace(
            constvars=[], invars=[*whole.jaxpr.constvars, *whole.jaxpr.invars]
        )
        axes = *[None] * len(whole.consts), *arguments.axes.values()
        cut = WholeBatch(ClosedJaxpr(jaxpr, []), axes, slicing, _main_leaves(out_tree, has_aux))
        with jax.named_scope("unstack"):
            return out_tree.unflatten(run_cut(cut, *whole.consts, *arguments.batched))

    return unstacked


def check_count(name: str, value: Any) -> None:
    """Raise unless `value` is a positive integer known before tracing."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _check_reduced(fn: Callable[..., Any], arguments: Arguments, program: Program) -> None:
    """Raise if an output that is to be added up keeps its batch axis."""
    length, avals = program.slicing.chunk * program.slicing.shards, []
    if any(out.axis is None and length in out.aval.shape for out in program.outputs):
        with suppress(Exception):  # fn may be written for one chunk size only
            avals = trace_whole(fn, arguments)[0].out_avals
    for out, aval in zip(program.outputs, avals, strict=False):
        out.check(aval.shape, arguments.batch)


def _proved_loop(
    chunks: Callable[[], Any], whole: Any, out_tree: Any
) -> tuple[Program, Arrays, Arrays] | None:
    """The loop over chunks and its inputs, if it gives what the jaxpr `whole` does."""
    if not derivatives.has_plain_derivative(whole):
        return None
    try:
        program, shared, batched, traces = chunks()
    except Exception:  # fn may fit only the whole batch, as when it closes over the labels
        return None
    is_plain = all(map(derivatives.has_plain_derivative, traces.values()))
    if not is_plain or program.out_tree != out_tree:
        return None
    is_whole = program.slicing.examples == program.slicing.chunk
    if is_whole and all(out.dtype == out.aval.dtype for out in program.outputs):
        return program, shared, batched
    return (program, shared, batched) if is_proved(program, whole, traces) else None


def _in_chunks(has_aux: bool, program: Program, shared: Arrays, batched: Arrays) -> Any:
    with jax.named_scope("unstack"):
        totals = _run_loop(program, _main_leaves(program.out_tree, has_aux), shared, batched)
        return program.out_tree.unflatten(
            out.finish(x, program.slicing) for out, x in zip(program.outputs, totals, strict=True)
        )


def _main_leaves(out_tree: Any, has_aux: bool) -> int:
    """How many leaves of the output have a derivative."""
    if not has_aux:
        return out_tree.num_leaves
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
            outs = program.bodies[size](updated(shared, params), updated(slices, inputs))
            return outs[loss].reshape(()) * program.outputs[loss].weight(size, slicing), outs

        sums, buffers = state
        sources = zip(updated(split, buffers), axes, strict=True)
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


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_loop(program: Program, differentiable: int, shared: Arrays, batched: Arrays) -> Arrays:
    """`_loop_values`, of which only the first `differentiable` outputs have a derivative."""
    return _loop_values(program, shared, batched)


@partial(_run_loop.defjvp, symbolic_zeros=True)
def _run_loop_jvp(program: Program, differentiable: int, primals: Any, tangents: Any) -> Any:
    wrt = [[derivatives.is_nonzero(t) for t in group] for group in tangents]
    found = (derivatives.live_outputs(b.jaxpr, b.operands(*wrt)) for b in program.bodies.values())
    live = sorted(i for i in set[int]().union(*found) if i < differentiable)
    if not live:
        outs, moved = _loop_values(program, *primals), {}
    elif _is_one_loss(program, live) and _devices_agree(program, live[0], primals, wrt):
        outs, moved = _in_the_loop(program, live[0], primals, tangents, wrt)
    else:
        outs, moved = _by_recomputing(program, live, primals, tangents)
    return outs, derivatives.with_zeros(outs, moved)


def _is_one_loss(program: Program, live: Sequence[int]) -> bool:
    return (
        derivatives.is_one_loss([program.outputs[i].aval for i in live])
        and program.outputs[live[0]].reduce != "concat"
        and all(derivatives.has_plain_derivative(body.jaxpr) for body in program.bodies.values())
    )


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
    groups = zip(gradients, tangents, strict=True)
    pairs = ((x, directions[i]) for group, directions in groups for i, x in group.items())
    return outs, {loss: derivatives.directional(outs[loss], pairs)}


def _by_recomputing(program: Program, live: Sequence[int], primals: Any, tangents: Any) -> Any:
    tree: Any
    inputs, tree = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if derivatives.is_nonzero(t)}

    def values(some: Some) -> tuple[Some, Arrays]:
        outs = _loop_values(program, *tree.unflatten(updated(inputs, some)))
        return {i: outs[i] for i in live}, outs

    _, moved, outs = jax.jvp(values, ({i: inputs[i] for i in moving},), (moving,), has_aux=True)
    return outs, moved
