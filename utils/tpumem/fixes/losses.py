"""A language model's output projection and cross-entropy, with only a tile of logits at once."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from tpumem.fixes.chunks import widened
from tpumem.fixes.sharding import vary, varying
from tpumem.fixes.unstack import check_count, unstack

_PARALLEL = "vocab_parallel_cross_entropy"
Names = tuple[str, ...]

Stats = tuple[jax.Array, jax.Array, jax.Array]


def tiled_cross_entropy(
    h: ArrayLike,
    w: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    tile: int = 512,
    reduce: str = "mean",
    batch_shards: int | None = None,
) -> jax.Array:
    """Softmax cross-entropy of the logits `h @ w`, of which only `tile` rows exist at once.

    It follows whatever sharding `h` and `w` have, and needs no mesh.

    Args:
        h: Final hidden states, `[*tokens, hidden]`, such as `[batch, sequence, hidden]`.
        w: Output weights, `[hidden, vocab]`, or `[hidden, shards, vocab / shards]`.
        targets: Word ids, `[*tokens]`. One outside the vocabulary gives NaN, unless it is masked.
        mask: Flags or weights, `[*tokens]`. A token whose entry is 0 does not count.
        tile: Tokens at a time on each device. It need not divide their number.
        reduce: "mean" over the mask's total, "sum", or "none" for `[*tokens]` losses. The
            gradient of "none" recomputes the logits; the others recompute nothing.
        batch_shards: How many ways the first axis is split over devices, as for `unstack`.

    Returns:
        The loss, in float32 or wider.

    Example:
        >>> h, w = jnp.ones((2, 5, 8)), jnp.zeros((8, 100))
        >>> loss = tiled_cross_entropy(h, w, jnp.zeros((2, 5), int), tile=4)
        >>> round(float(jnp.exp(loss)))
        100
    """
    h, w, targets, weights = _checked_inputs("tiled_cross_entropy", h, w, targets, mask, reduce)
    check_count("tiled_cross_entropy: tile", tile)

    def one_tile(w: jax.Array, h: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        logits = _logits(h, _read_in_loop(w, targets))
        normalizer, target = _normalizer_and_target(logits, targets)
        losses = _weighted(normalizer - target, targets, weights, math.prod(w.shape[1:]))
        return losses if reduce == "none" else losses.sum()

    how = "concat" if reduce == "none" else "sum"
    all_tiles = unstack(one_tile, (None, 0, 0, 0), tile, how, batch_shards=batch_shards)
    with jax.named_scope("tiled_cross_entropy"):
        result = all_tiles(w, *(_flatten_tokens(x, targets.ndim) for x in (h, targets, weights)))
        if reduce == "none":
            return result.reshape(targets.shape)
        return _averaged(result, weights.sum()) if reduce == "mean" else result


@jax.custom_jvp
def _read_in_loop(w: jax.Array, step: jax.Array) -> jax.Array:
    """`w`, made to look as if it depended on `step`.

    XLA otherwise hoists a bfloat16 copy of float32 weights out of the loop, and holds it beside
    the logits. This way the conversion stays fused into each product.
    """
    if jnp.finfo(w.dtype).bits < 32:
        return w
    one, _ = jax.lax.optimization_barrier((jnp.ones((), w.dtype), step))
    return w * one


@_read_in_loop.defjvp
def _read_in_loop_jvp(primals: Any, tangents: Any) -> Any:
    w = _read_in_loop(*primals)
    return w, vary(tangents[0], varying(w))


def vocab_parallel_cross_entropy(
    h: ArrayLike,
    w: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    vocab_axis: str | Names = "vocab",
    hidden_axis: str | Names | None = None,
    batch_axis: str | Names | None = None,
    tile: int = 1024,
    reduce: str = "mean",
) -> jax.Array:
    """`tiled_cross_entropy` in which each device forms whole logits for its part of the vocabulary.

    To finish the softmax, devices exchange three numbers a token. Where the hidden axis is
    sharded, they first trade it for a share of the tokens, so no partial logits are summed.

    Args:
        h: Final hidden states, `[*tokens, hidden]`.
        w: Output weights, `[hidden, vocab]`, or `[hidden, shards, vocab / shards]`.
        targets: Word ids, `[*tokens]`. One outside the vocabulary gives NaN, unless it is masked.
        mask: Flags or weights, `[*tokens]`. A token whose entry is 0 does not count.
        mesh: The devices. By default, the mesh of `jax.set_mesh` or of an enclosing `shard_map`.
        vocab_axis: The mesh axis, or axes, that split the second axis of `w`.
        hidden_axis: Those that split the hidden axis of `h` and `w`, if any.
        batch_axis: Those that split the first axis of `h`, `targets` and `mask`, if any.
        tile: Tokens at a time on each device. It need not divide their number.
        reduce: "mean" over the mask's total, "sum", or "none" for `[*tokens]` losses.

    Returns:
        The loss over all devices, in float32 or wider.

    Example:
        >>> mesh = Mesh(jax.devices(), ("vocab",))
        >>> h, w = jnp.ones((2, 5, 8)), jnp.zeros((8, 64))
        >>> loss = vocab_parallel_cross_entropy(h, w, jnp.zeros((2, 5), int), mesh=mesh)
        >>> round(float(jnp.exp(loss)))
        64
    """
    arrays = _checked_inputs(_PARALLEL, h, w, targets, mask, reduce)
    check_count(f"{_PARALLEL}: tile", tile)
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    vocab, hidden, batch = _axis_names(mesh, vocab_axis, hidden_axis, batch_axis)
    local = partial(_on_one_device, vocab, hidden, batch, tile, reduce)
    if set(vocab) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return local(*arrays)

    _check_divides(mesh, "vocab_axis", vocab, "the second axis of w", arrays[1].shape[1])
    _check_divides(mesh, "hidden_axis", hidden, "the hidden size", arrays[1].shape[0])
    _check_divides(mesh, "batch_axis", batch, "the first axis of h", arrays[0].shape[0])
    per_token = P(batch or None)
    h_spec = P(batch or None, *[None] * (arrays[0].ndim - 2), hidden or None)
    specs = (h_spec, P(hidden or None, vocab), per_token, per_token)
    out_spec = per_token if reduce == "none" else P()
    sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=out_spec)
    return sharded(*map(partial(_placed, mesh), arrays, specs))


@jax.named_scope(_PARALLEL)
def _on_one_device(
    vocab: Names, hidden: Names, batch: Names, tile: int, reduce: str, *arrays: jax.Array
) -> jax.Array:
    h, w, targets, weights = arrays
    peers = lax.axis_size(hidden)
    count = math.prod(targets.shape)
    rows = [_flatten_tokens(x, targets.ndim) for x in (h, targets, weights)]
    if spare := -count % peers:  # every tile must deal out evenly; the filling has weight 0
        rows = [jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in rows]
    if hidden:
        w = lax.all_gather(w, hidden, tiled=True)
    one_tile = partial(_one_tile, vocab, hidden, reduce)
    how = "concat" if reduce == "none" else "sum"
    result = unstack(one_tile, (None, 0, 0, 0), tile * peers, how)(w, *rows)
    if reduce == "none":
        return result[:count].reshape(targets.shape)
    total = lax.psum(result, batch)
    return _averaged(total, lax.psum(weights.sum(), batch)) if reduce == "mean" else total


def _one_tile(vocab: Names, hidden: Names, reduce: str, *arrays: jax.Array) -> jax.Array:
    w, h, targets, weights = arrays
    length, words = h.shape[0], math.prod(w.shape[1:])
    if hidden:
        h = lax.all_to_all(h, hidden, split_axis=0, concat_axis=1, tiled=True)
        start = lax.axis_index(hidden) * h.shape[0]
        targets, weights = (lax.dynamic_slice_in_dim(x, start, len(h)) for x in (targets, weights))
    local_targets = targets - lax.axis_index(vocab) * words
    normalizer, target = _normalizer_and_target(_logits(h, w), local_targets)
    top = lax.pmax(lax.stop_gradient(normalizer), vocab)
    total, target = lax.psum((jnp.exp(normalizer - top), target), vocab)
    losses = top + jnp.log(total) - target
    losses = _weighted(losses, targets, weights, words * lax.axis_size(vocab))
    if reduce != "none":
        return lax.psum(losses.sum(), hidden)
    if hidden:
        losses = lax.dynamic_update_slice_in_dim(jnp.zeros(length, losses.dtype), losses, start, 0)
    return lax.psum(losses, hidden)


def _axis_names(mesh: Any, *options: str | Names | None) -> list[Names]:
    if mesh.empty:
        raise ValueError(f"{_PARALLEL}: pass mesh=, or call it under jax.set_mesh or shard_map")
    groups = [(names,) if isinstance(names, str) else tuple(names or ()) for names in options]
    for option, names in zip(("vocab_axis", "hidden_axis", "batch_axis"), groups, strict=True):
        if set(names) - set(mesh.axis_names):
            raise ValueError(
                f"{_PARALLEL}: {option} is {names}, but the mesh has {mesh.axis_names}"
            )
    named = [name for names in groups for name in names]
    if not groups[0] or len(set(named)) < len(named):
        raise ValueError(
            f"{_PARALLEL}: vocab_axis must name a mesh axis, and hidden_axis and batch_axis other "
            f"ones, but they are {options}"
        )
    return groups


def _check_divides(mesh: Any, option: str, names: Names, what: str, size: int) -> None:
    devices = math.prod(mesh.shape[name] for name in names)
    if size % devices != 0:
        raise ValueError(
            f"{_PARALLEL}: the {devices} devices of {option} do not divide {what}, {size}"
        )


def _placed(mesh: Any, x: jax.Array, spec: P) -> jax.Array:
    """Under Explicit mesh axes, `shard_map` leaves it to its caller to move the arguments."""
    if any(kind != AxisType.Explicit for kind in mesh.axis_types):
        return x
    reshard = getattr(jax, "reshard", None) or jax.sharding.reshard
    return reshard(x, NamedSharding(mesh, spec))


def _checked_inputs(
    caller: str, h: ArrayLike, w: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, reduce: str
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """`h`, `w`, int32 targets and a floating-point weight for each token."""
    h, w, targets = jnp.asarray(h), jnp.asarray(w), jnp.asarray(targets)
    if reduce not in ("sum", "mean", "none"):
        raise ValueError(f"{caller}: reduce must be 'sum', 'mean' or 'none', not {reduce!r}")
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(f"{caller}: targets must hold integer word ids, not {targets.dtype}")
    if h.ndim < 2 or targets.shape != h.shape[:-1]:
        raise ValueError(
            f"{caller}: h must be [*tokens, hidden] and targets [*tokens], "
            f"but they are {h.shape} and {targets.shape}"
        )
    if w.ndim < 2 or w.shape[0] != h.shape[-1]:
        raise ValueError(
            f"{caller}: w must be [hidden, vocab] with hidden = {h.shape[-1]}, not {w.shape}. "
            "For tied embeddings pass the table's transpose"
        )
    dtype = widened(jnp.result_type(h, w))
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (h, w)):
        raise TypeError(f"{caller}: h and w must be floating-point, not {h.dtype} and {w.dtype}")
    weights = jnp.ones_like(targets, dtype) if mask is None else jnp.asarray(mask).astype(dtype)
    if weights.shape != targets.shape:
        raise ValueError(f"{caller}: mask is {weights.shape}, but targets is {targets.shape}")
    return h, w, targets.astype(jnp.int32), weights


def _flatten_tokens(x: jax.Array, token_axes: int) -> jax.Array:
    """`[*tokens, ...]` to `[tokens, ...]`."""
    return x.reshape(math.prod(x.shape[:token_axes]), *x.shape[token_axes:])


def _weighted(losses: jax.Array, targets: jax.Array, weights: jax.Array, vocab: int) -> jax.Array:
    """Each token's loss times its weight: NaN if it counts but its target is not a word."""
    wrong = (weights != 0) & ((targets < 0) | (targets >= vocab))
    return jnp.where(wrong, jnp.nan, losses * weights)


def _averaged(total: jax.Array, weight: jax.Array) -> jax.Array:
    """The mean over the tokens that count, and 0 when there is none."""
    return total / jnp.where(weight == 0, 1, weight)


def _logits(h: jax.Array, w: jax.Array) -> jax.Array:
    """`[tokens, hidden]` by `[hidden, *vocab]` to logits of at least 32 bits."""
    spec = PartitionSpec(jax.typeof(h).sharding.spec[0], *tuple(jax.typeof(w).sharding.spec)[1:])
    # Under Explicit mesh axes, a sum over a sharded axis must say where its result goes.
    out_sharding = jax.typeof(w).sharding.update(spec=spec) if _explicit(w) else None
    dtype = widened(jnp.result_type(h, w))
    return jnp.einsum(
        "th,h...->t...", h, w, preferred_element_type=dtype, out_sharding=out_sharding
    )


@jax.custom_jvp
def _normalizer_and_target(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's log-sum-exp, and its target's logit (0 if the target is not among them).

    `logits` is `[tokens, *vocab]`, and `targets` `[tokens]` indexes the flattened vocabulary.
    A pass over the logits costs about as much as the product that made them, so the maximum, the
    sum and the target's logit are all found in one, by rescaling the sum as the maximum grows.
    """
    picked = jnp.where(_is_target(logits, targets), logits, 0)
    ones = jnp.where(False, logits, 1)  # a plain constant here breaks lax.reduce's own derivative
    starts = (jnp.finfo(logits.dtype).min, 0, 0)
    top, total, target = lax.reduce(
        tuple(vary(x, varying(picked)) for x in (logits, ones, picked)),
        tuple(vary(jnp.array(x, logits.dtype), varying(picked)) for x in starts),
        _combine,
        range(1, logits.ndim),
    )
    return top + jnp.log(total), target


@_normalizer_and_target.defjvp
def _normalizer_and_target_jvp(primals: Any, tangents: Any) -> Any:
    (logits, targets), (direction, _) = primals, tangents
    vocab = tuple(range(1, logits.ndim))
    normalizer, target = _normalizer_and_target(logits, targets)
    probabilities = jnp.exp(logits - jnp.expand_dims(normalizer, vocab))
    picked = jnp.where(_is_target(logits, targets), direction, 0)
    return (normalizer, target), ((probabilities * direction).sum(vocab), picked.sum(vocab))


def _combine(a: Stats, b: Stats) -> Stats:
    (top_a, total_a, target_a), (top_b, total_b, target_b) = a, b
    a_leads = top_a > top_b  # one choice throughout keeps second derivatives right at a tie
    shrink = lax.exp(lax.select(a_leads, top_b - top_a, top_a - top_b))
    total = lax.select(a_leads, total_a + total_b * shrink, total_a * shrink + total_b)
    return lax.select(a_leads, top_a, top_b), total, target_a + target_b


def _is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # One iota an axis: reshaping a flat range would store it, and gather it when sharded.
    shape = (1, *logits.shape[1:])
    words = sum(
        lax.broadcasted_iota(jnp.int32, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(1, len(shape))
    )
    return jnp.expand_dims(targets, range(1, len(shape))) == words


def _explicit(x: jax.Array) -> bool:
    return any(jax.typeof(x).sharding.spec)
