"""When a gradient may be taken inside a loop, and how it then serves as a derivative.

A scalar's derivative in any direction is its gradient dotted with that direction. So a JVP rule
that computes the gradient chunk by chunk serves forward mode, transposes into one multiplication
for reverse mode, and can be differentiated again.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from tpumem.fixes.axes import inner_jaxprs
from tpumem.fixes.chunks import is_narrow, variables, widened
from tpumem.fixes.sharding import varying

_OURS = (str(Path(__file__).with_name(f"{name}.py")) for name in ("unstack", "losses", "softmax"))
_KNOWN_RULES = (str(Path(jax.__file__).with_name("_src")), *_OURS)


def has_plain_derivative(jaxpr: Any) -> bool:
    """Whether the derivative follows from the ops, and scales with any factor on the result.

    A custom rule may clip a gradient or mix examples, and float16 may overflow or underflow.
    """
    for eqn in jaxpr.eqns:
        if any(is_narrow(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            return False
        if eqn.primitive.name.startswith("custom_vjp") or _is_unknown_jvp(eqn):
            return False
        if not all(map(has_plain_derivative, inner_jaxprs(eqn))):
            return False
    return True


def _is_unknown_jvp(eqn: Any) -> bool:
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or ""
    if source.endswith("custom_derivatives.py"):  # `defjvps` hides whose rule it is
        function = eqn.params["call_jaxpr"].jaxpr.debug_info
        source = function.func_filename if function.func_name.startswith("relu") else ""
    return not (source or "").startswith(_KNOWN_RULES)


def is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def live_outputs(jaxpr: Any, wrt: Sequence[bool]) -> set[int]:
    """The places of the outputs that may have a derivative for the inputs marked True."""
    reached = {*compress(jaxpr.invars, wrt)}
    for eqn in jaxpr.eqns:
        if reached & variables(eqn.invars):
            reached.update(eqn.outvars)
    outputs = ((i, var) for i, var in enumerate(jaxpr.outvars) if reached & variables([var]))
    return {i for i, var in outputs if jnp.issubdtype(var.aval.dtype, jnp.inexact)}


def is_one_loss(avals: Sequence[Any]) -> bool:
    return len(avals) == 1 and avals[0].size == 1 and jnp.issubdtype(avals[0].dtype, jnp.floating)


def directional(loss: jax.Array, pairs: Iterable[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """The tangent of `loss`, from each input's gradient and tangent."""
    terms = []
    for gradient, tangent in pairs:
        wide = widened(gradient.dtype)
        term = jnp.sum(gradient.astype(wide) * tangent.astype(wide)).real
        if spread := varying(term) - varying(loss):
            term = jax.lax.psum(term, tuple(sorted(spread, key=str)))
        terms.append(term.astype(loss.dtype))
    return sum(terms[1:], terms[0]).reshape(loss.shape)


def with_zeros(outputs: Sequence[jax.Array], tangents: Mapping[int, jax.Array]) -> list[Any]:
    """A tangent for each output, from those that are not zero."""
    return [
        tangents[i] if i in tangents else zero_from_primal(x, symbolic_zeros=True)
        for i, x in enumerate(outputs)
    ]
