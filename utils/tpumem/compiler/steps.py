"""Any way of writing a step, to the one jitted program that calling it would run.

`nnx.jit`, `eqx.filter_jit`, `pmap` and their like all end in a call of `jax.jit`. So the step is
traced, and if all it does is make such a call, that call is the program.
"""

import copy
import functools
import inspect
import re
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import numpy as np
from jax.extend import source_info_util

from tpumem.compiler import jax_internals
from tpumem.compiler.jax_internals import JitCall
from tpumem.model import TpumemError

ARRAY_TYPES = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
BACKWARD = "transpose("  # how the scope of a backward pass starts
OLD_PMAP = (
    "this jax compiles pmap in a way of its own, which tpumem cannot follow; use jax 0.8 or later"
)
_SCALAR_TYPES = (bool, int, float, complex)
# How `nnx.jit` and `eqx.filter_jit` name an array: by its place in a list of leaves.
_FLATTENED = re.compile(r"(dynamic_(?:no)?donate)\[.*|.*\.states\[\d+\]\[\d+\]")
JIT_TYPE = type(jax.jit(abs))

source_info_util.register_exclusion(__file__)  # the wrappers here are no lines of the user's


@dataclass(frozen=True)
class Step:
    """`traced` is a `jax.stages.Traced`, and `run` is called with the step's own arguments.

    `paths` pairs each argument that a library passed under a number with its path in the step's.
    """

    traced: Any
    run: Callable[..., Any]
    notes: tuple[str, ...] = ()
    paths: tuple[tuple[str, str], ...] = ()


class _OutsideModule(Exception):
    pass


def trace_step(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    if not callable(fn):
        raise TpumemError(f"the first argument must be a function, not a {type(fn).__name__}")
    if isinstance(fn, JIT_TYPE):
        return Step(cast(Any, fn).trace(*args, **kwargs), fn)
    thread, calls, tracers = threading.get_ident(), list[JitCall](), list[Any]()
    function, keep_traced = as_pure(fn, args, kwargs, tracers.extend)
    jitted, given = jax.jit(function), keep_traced((args, kwargs))

    def record(call: JitCall) -> None:
        if threading.get_ident() == thread and call.function is not function:
            calls[:] = [call]  # an outer call ends after those inside it
            if _passes_an_outside_module(call):
                raise _OutsideModule

    def inner_step(*notes: str) -> Step:
        originals = dict(zip(map(id, tracers), jax.tree.leaves(given), strict=True))
        arguments = (calls[0].args, calls[0].kwargs)
        args, kwargs = jax.tree.map(lambda leaf: originals.get(id(leaf), leaf), arguments)
        return Step(calls[0].jitted().trace(*args, **kwargs), fn, notes)

    try:
        with jax_internals.PATCHING, jax_internals.watch_jit_calls(record):
            traced = jitted.trace(*given[0], **given[1])
    except Exception as error:
        if not isinstance(error, _OutsideModule) and type(error).__name__ != "TraceContextError":
            raise
        if not calls or is_builtin(calls[0]) or not _tracers_in(calls[0]) <= set(map(id, tracers)):
            raise TpumemError(
                "the step updates a Flax module that is not among its arguments; pass it as one"
            ) from error
        if hasattr(getattr(fn, "func", None), "lower"):  # a partial, which does nothing else
            return inner_step()
        return inner_step(
            f"This is {call_name(calls[0])} alone: the function around it updates a module that it "
            "closes over, and so was followed no further than that call."
        )
    if calls and _does_nothing_else(traced.jaxpr.jaxpr, calls[0], tracers):
        return replace(inner_step(), paths=tuple(_lost_paths(traced.jaxpr.jaxpr, calls[0])))

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = keep_traced((args, kwargs))
        return jitted(*args, **kwargs)

    return Step(traced, run, tuple(_notes_on_inner_calls(traced.jaxpr.jaxpr)))


def as_pure(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    on_call: Callable[[list[Any]], None] = lambda leaves: None,
    all_state: bool = False,
) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """A function for `jax.jit`, and one that takes out of `(args, kwargs)` what it can't trace.

    The first closes over those leaves. If `fn` changes arrays in place, as in a Flax NNX module, it
    returns their new values too, or else the compiler would drop the work of making them.
    With `all_state` it returns the result and every array that `fn` could have changed.
    """
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    is_plain = traces_every_leaf(fn, leaves)
    is_traced = [is_plain or isinstance(leaf, ARRAY_TYPES) for leaf in leaves]

    def keep_traced(arguments: Any) -> Any:
        pairs = zip(jax.tree.leaves(arguments), is_traced, strict=True)
        return tree.unflatten(leaf if traced else None for leaf, traced in pairs)

    @functools.wraps(fn, updated=())  # for the names of the function and of its arguments
    def pure(*args: Any, **kwargs: Any) -> Any:
        given = jax.tree.leaves((args, kwargs))
        on_call(given)
        remaining, pairs = iter(given), zip(leaves, is_traced, strict=True)
        args, kwargs = tree.unflatten(next(remaining) if traced else x for x, traced in pairs)
        result, stored = call_on_a_copy(fn, args, kwargs)
        known = set(map(id, (*given, *jax.tree.leaves(result))))
        after = jax.tree.leaves((args, kwargs, [*stored.values()]))
        state = [x for x in after if isinstance(x, jax.core.Tracer)]
        if all_state or (state := [x for x in state if id(x) not in known]):
            result = result, state
        return jax.tree.map(lambda x: x if _is_jax_value(x) else None, result)

    pure.__name__ = function_name(fn)
    return pure, keep_traced


def traces_every_leaf(fn: Callable[..., Any], leaves: list[Any]) -> bool:
    """Python numbers are traced where a bare `jax.jit` would do. Another jit decides for itself."""
    return not hasattr(fn, "lower") and all(map(_is_jax_value, leaves))


def call_on_a_copy(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The result, and the attributes that a method set. A copy of `self` takes those tracers."""
    attributes: dict[str, Any] = {}
    if inspect.ismethod(fn) and isinstance(getattr(fn.__self__, "__dict__", None), dict):
        with suppress(Exception):  # it can be any class at all
            owner = copy.copy(fn.__self__)
            fn, attributes = types.MethodType(fn.__func__, owner), vars(owner)
    before = dict(attributes)
    result = fn(*args, **kwargs)
    return result, {name: x for name, x in attributes.items() if x is not before.get(name)}


def _is_jax_value(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES + _SCALAR_TYPES)


def function_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def call_name(call: JitCall) -> str:
    """The name of the function that was jitted. `pmap` jits one of its own, around the user's."""
    return function_name(jax_internals.pmapped_function(call.function) or call.function)


def takes_gradient(jaxpr: Any) -> bool:
    return any(BACKWARD in str(eqn.source_info.name_stack) for eqn in _equations(jaxpr))


def is_builtin(call: JitCall) -> bool:
    """Whether JAX jitted one of its own functions, as it does for `jnp.tanh`."""
    function = call.function
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.startswith("jax.") and not jax_internals.pmapped_function(function)


def _passes_an_outside_module(call: JitCall) -> bool:
    """Whether an `nnx.jit` was given a module that the step closes over.

    After the call Flax would refuse to put tracers in that module, and leave it half emptied.
    """

    def is_module(node: Any) -> bool:
        return type(node).__name__ == "NodeStates"

    nodes = jax.tree.leaves((call.args, call.kwargs), is_leaf=is_module)
    arrays = jax.tree.leaves([node for node in nodes if is_module(node)])
    return any(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in arrays)


def _tracers_in(call: JitCall) -> set[int]:
    leaves = jax.tree.leaves((call.args, call.kwargs))
    return {id(leaf) for leaf in leaves if isinstance(leaf, jax.core.Tracer)}


def _does_nothing_else(jaxpr: Any, call: JitCall, arguments: list[Any]) -> bool:
    """Whether `jaxpr` only makes `call`, and passes it all of its `arguments` that it uses."""
    if [eqn.primitive.name for eqn in jaxpr.eqns] != ["jit"] or is_builtin(call):
        return False
    passed, used = (
        _tracers_in(call),
        set(map(id, jaxpr.eqns[0].invars)) & set(map(id, jaxpr.invars)),
    )
    return passed <= set(map(id, arguments)) and len(passed) == len(used)


def _lost_paths(jaxpr: Any, call: JitCall) -> Iterator[tuple[str, str]]:
    """`jaxpr` only makes `call`. Equinox's prefix is kept, since it tells how to donate."""
    paths = dict(zip(map(id, jaxpr.invars), jax_internals.argument_names(jaxpr), strict=False))
    names = jax_internals.argument_names(call.jaxpr)
    for name, passed in zip(
        names[::-1], jaxpr.eqns[0].invars[::-1], strict=False
    ):  # constants lead
        if (flat := _FLATTENED.fullmatch(name)) and (path := paths.get(id(passed))):
            yield name, f"{flat[1]}.{path}" if flat[1] else path


def _notes_on_inner_calls(jaxpr: Any) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "xla_pmap":
            raise TpumemError(OLD_PMAP)
        if eqn.primitive.name == "jit" and any(eqn.params["donated_invars"]):
            yield (
                f"{eqn.params['name']} donates its arguments, but the function around it does more "
                "than call it, and so they were compiled as one program with no donation. "
                "Profile the jitted function itself."
            )


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of every jaxpr inside it that will run."""
    for eqn in jaxpr.eqns:
        yield eqn
        for value in eqn.params.values():
            value = getattr(value, "solve", value)  # a linear solve also holds its own transpose
            for part in value if isinstance(value, tuple | list) else [value]:
                if hasattr(part, "eqns"):
                    yield from _equations(part)
