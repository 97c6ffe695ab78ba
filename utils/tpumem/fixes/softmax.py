"""The softmax of a tile of logits, in one pass that is accurate in any order of summation."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpumem.fixes.sharding import Names, position, vary, varying

# Some words' leading logit, their sum of exp(logit - lead), that sum's rounding error, and the
# target's logit if it is among them.
Partial = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def softmax_terms(
    vocab_axes: Names, logits: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's cross-entropy, and its log-sum-exp as `shift + log_total`.

    `logits` is `[tokens, *vocab]`, and `targets` `[tokens]` indexes the flattened vocabulary,
    which the `shard_map` axes `vocab_axes` split. The log-sum-exp stays in two parts because
    adding them would round away a confident model's whole loss.
    """
    words = math.prod(logits.shape[1:])
    own_targets = targets - position(vocab_axes) * words
    lead, excess, target = _one_pass(logits, _is_target(logits, own_targets))
    shift = lax.stop_gradient(lead)
    if vocab_axes:
        shift = lax.pmax(shift, vocab_axes)
    # The target's device takes 1 off the total here, before it can swamp the small terms.
    gap, holds_target = lead - shift, (own_targets >= 0) & (own_targets < words)
    excess = excess * jnp.exp(gap) + jnp.where(holds_target, jnp.expm1(gap), jnp.exp(gap))
    excess, target = lax.psum((excess, target), vocab_axes)
    log_total = jnp.log1p(excess)
    return (shift - target) + log_total, shift, log_total


@softmax_terms.defjvp
def _softmax_terms_jvp(vocab_axes: Names, primals: Any, tangents: Any) -> Any:
    (logits, targets), (direction, _) = primals, tangents
    vocab = tuple(range(1, logits.ndim))
    terms = softmax_terms(vocab_axes, logits, targets)
    loss, shift, log_total = (jnp.expand_dims(x, vocab) for x in terms)
    probabilities = jnp.exp((logits - shift) - log_total)
    own_targets = targets - position(vocab_axes) * math.prod(logits.shape[1:])
    errors = jnp.where(_is_target(logits, own_targets), jnp.expm1(-loss), probabilities)
    d_loss, d_log_total = (
        lax.psum((x * direction).sum(vocab), vocab_axes) for x in (errors, probabilities)
    )
    return terms, (d_loss, jnp.zeros_like(terms[1]), d_log_total)


def _one_pass(logits: jax.Array, is_target: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A logit near the largest, `sum(exp(logits - it)) - 1`, and the target's logit or 0.

    A pass over the logits costs about as much as the product that made them, and the arithmetic
    within a pass next to nothing. So the sum is rescaled as it goes, and needs no maximum first.
    """
    lowest = jnp.finfo(logits.dtype).min
    picked = jnp.where(is_target, logits, 0)
    # Plain constants here would break lax.reduce's own derivative.
    ones, zeros = (jnp.where(False, logits, x) for x in (1, 0))
    operands = jnp.where(logits < lowest, lowest, logits), ones, zeros, picked
    lead, total, error, target = lax.reduce(
        tuple(vary(x, varying(picked)) for x in operands),
        tuple(vary(jnp.array(x, logits.dtype), varying(picked)) for x in (lowest, 0, 0, 0)),
        _combine,
        range(1, logits.ndim),
    )
    return lead, (total - 1) + error, target


def _combine(a: Partial, b: Partial) -> Partial:
    """Kahan's compensated sum, in which a long tail of small terms is not lost."""
    # A sum of many words keeps its lead against a slightly larger logit. Otherwise rising logits
    # would rescale it, and round it, at every word.
    cap = lax.full_like(a[1], 4)
    a_leads = a[0] + lax.min(a[1], cap) > b[0] + lax.min(b[1], cap)
    lead, total, error = (lax.select(a_leads, a[i], b[i]) for i in range(3))
    other_lead, other_total, other_error = (lax.select(a_leads, b[i], a[i]) for i in range(3))
    term = (other_total + other_error) * lax.exp(other_lead - lead) + error
    new_total = total + term
    return lead, new_total, term - (new_total - total), a[3] + b[3]


def _is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # One iota for each axis: reshaping a flat range would store it, and gather it when sharded.
    shape = (1, *logits.shape[1:])
    words = sum(
        lax.broadcasted_iota(jnp.int32, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(1, len(shape))
    )
    return jnp.expand_dims(targets, range(1, len(shape))) == words
