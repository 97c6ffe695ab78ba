"""Run the whole batch's jaxpr in the loops of `rewrite`, which keep any function's meaning.

Those loops have lost the custom derivatives, so they are never differentiated. Each derivative is
taken of the whole batch's jaxpr, and is then cut in its turn.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from tpumem.fixes import derivatives
from tpumem.fixes.chunks import Slicing, updated
from tpumem.fixes.rewrite.chunking import chunk_batch
from tpumem.fixes.rewrite.graph import Graph, evaluate
from tpumem.fixes.rewrite.jaxprs import read_body
from tpumem.fixes.rewrite.regions import Cut
from tpumem.model.errors import TpumemError


@dataclass(frozen=True, eq=False)
class WholeBatch:
    """A closed jaxpr that holds no tracer. `axes` holds each input's batch axis, or None.

    Only the first `differentiable` outputs have a derivative.
    """

    jaxpr: Any
    axes: tuple[int | None, ...]
    slicing: Slicing
    differentiable: float = math.inf

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        return jaxpr_as_fun(self.jaxpr)(*inputs)

    def derived(
        self, fn: Callable[..., Any], inputs: Sequence[Any], axes: Sequence[int | None] = ()
    ) -> "WholeBatch":
        """That of `fn`. Inputs that follow this one's have no batch axis unless `axes` says so."""
        axes = (*(axes or self.axes), *[None] * len(inputs))[: len(inputs)]
        return WholeBatch(jax.make_jaxpr(fn)(*inputs), axes, self.slicing)

    @cached_property
    def loops(self) -> Graph:
        graph, units = read_body(self.jaxpr).pruned(), self.slicing.examples
        if units == self.slicing.chunk:
            return graph
        if not all(isinstance(n, int) for x in graph.inputs for n in x.shape):
            raise _refusal("its shapes are symbolic, and its examples may depend on each other")
        pairs = zip(graph.inputs, self.axes, strict=True)
        cuts = {x: Cut(axis, units, 1) for x, axis in pairs if axis is not None}
        chunked = chunk_batch(graph, cuts, self.slicing.chunk)
        if isinstance(chunked, str):
            raise _refusal(chunked)
        return chunked


def _refusal(why: str) -> TpumemError:
    return TpumemError(
        f"unstack can save no memory in fn: {why}. Unstack only a part of fn, or another axis. "
        "If fn does treat each example by itself, pass check=False and the right `reduce`"
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_cut(whole: WholeBatch, *inputs: Any) -> list[jax.Array]:
    return [*map(jnp.asarray, evaluate(whole.loops, *inputs))]


@partial(run_cut.defjvp, symbolic_zeros=True)
def _run_cut_jvp(whole: WholeBatch, primals: Any, tangents: Any) -> Any:
    marks = [*map(derivatives.is_nonzero, tangents)]
    wrt, avals = tuple(i for i, x in enumerate(marks) if x), whole.jaxpr.out_avals
    found_live = derivatives.live_outputs(whole.jaxpr.jaxpr, marks)
    live = tuple(sorted(i for i in found_live if i < whole.differentiable))
    directions = [tangents[i] for i in wrt]
    if (
        derivatives.is_one_loss([avals[i] for i in live])
        and derivatives.has_plain_derivative(whole.jaxpr)
        and not jax.sharding.get_abstract_mesh().manual_axes  # devices may weigh it differently
    ):

        def with_gradients(*inputs: Any) -> list[Any]:
            f, at = _restricted((whole, wrt, live), inputs)
            [loss], pullback, outs = jax.vjp(f, *at, has_aux=True)
            return [*outs, *pullback([jnp.ones_like(loss)])]

        results = run_cut(whole.derived(with_gradients, primals), *primals)
        outs, pairs = results[: len(avals)], zip(results[len(avals) :], directions, strict=True)
        found = [derivatives.directional(outs[live[0]], pairs)]
    else:
        outs = run_cut(whole, *primals)
        found = _tangents_p.bind(*primals, *directions, of=(whole, wrt, live)) if live else []
    return outs, derivatives.with_zeros(outs, dict(zip(live, found, strict=True)))


def _restricted(of: Any, inputs: Sequence[Any]) -> tuple[Any, Any]:
    """The outputs `live`, and then all, as a function of the inputs `wrt`; and those inputs."""
    whole, wrt, live = of

    def f(*some: Any) -> tuple[list[Any], list[Any]]:
        outs = whole(*updated(inputs, dict(zip(wrt, some, strict=True))))
        return [jnp.asarray(outs[i]) for i in live], outs

    return f, tuple(inputs[i] for i in wrt)


def _push_forward(*operands: Any, of: Any) -> list[jax.Array]:
    whole, wrt, _ = of

    def tangents(*xs: Any) -> Any:
        return jax.jvp(*_restricted(of, xs[: -len(wrt)]), xs[-len(wrt) :], has_aux=True)[1]

    axes = *whole.axes, *(whole.axes[i] for i in wrt)
    return run_cut(whole.derived(tangents, operands, axes), *operands)


def _pull_back(cotangents: Any, *operands: Any, of: Any) -> list[Any]:
    count = len(of[0].axes)

    def gradients(*xs: Any) -> Any:
        f, at = _restricted(of, xs[:count])
        return jax.vjp(f, *at, has_aux=True)[1]([*xs[count:]])

    inputs = *operands[:count], *map(ad.instantiate_zeros, cotangents)
    found = zip(operands[count:], run_cut(of[0].derived(gradients, inputs), *inputs), strict=True)
    return [None] * count + [x if ad.is_undefined_primal(linear) else None for linear, x in found]


def _mapped(operands: Any, dims: Any, of: Any) -> Any:
    whole, wrt, live = of
    owners = [*range(len(whole.axes)), *wrt]  # an input and its tangent are mapped alike
    sizes = {i: x.shape[d] for i, x, d in zip(owners, operands, dims, strict=True) if d is not None}
    operands = [
        batching.bdim_at_front(x, d, sizes[i]) if i in sizes else x
        for i, x, d in zip(owners, operands, dims, strict=True)
    ]
    axes = [a if a is None else a + (i in sizes) for i, a in enumerate(whole.axes)]
    mapped = jax.vmap(whole, tuple(0 if i in sizes else None for i in range(len(axes))))
    whole = whole.derived(mapped, operands[: len(axes)], axes)
    return _tangents_p.bind(*operands, of=(whole, wrt, live)), [0] * len(live)


def _second_derivative(primals: Any, tangents: Any, of: Any) -> Any:
    return jax.jvp(
        partial(_push_forward, of=of), [*primals], [*map(ad.instantiate_zeros, tangents)]
    )


# The outputs' tangents, from the inputs and theirs. A `custom_vjp` would rule out forward mode.
_tangents_p = Primitive("unstack_tangents")
_tangents_p.multiple_results = True
_tangents_p.def_impl(_push_forward)
_tangents_p.def_abstract_eval(lambda *_, of: [of[0].jaxpr.out_avals[i] for i in of[2]])
mlir.register_lowering(_tangents_p, mlir.lower_fun(_push_forward, multiple_results=True))
ad.primitive_jvps[_tangents_p] = _second_derivative
ad.primitive_transposes[_tangents_p] = _pull_back
batching.primitive_batchers[_tangents_p] = _mapped
