"""The GPT's last layer and its loss, where the spike is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tpucourse.models.meshes import sharded

VOCAB = 50_432


def loss(h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    """Cross-entropy, summed over all tokens.

    h: [batch, sequence, hidden]   w: [hidden, shard, word]   targets: [batch, sequence]
    """
    logits = jnp.einsum("bsh,hkv->bskv", h, w)
    logits = jax.lax.with_sharding_constraint(logits, P(None, None, "vocab", None))
    words = jnp.arange(w.shape[1] * w.shape[2]).reshape(w.shape[1:])
    is_target = words == targets[..., None, None]
    target_logit = jnp.where(is_target, logits, 0).sum(axis=(2, 3))
    return (jax.nn.logsumexp(logits, axis=(2, 3)) - target_logit).sum()


def shapes(
    mesh: Any, batch: Any = 32, sequence: Any = 2048, hidden: int = 1024, vocab: int = VOCAB
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Descriptions of `h`, `w` and `targets`, sharded over a mesh with axes hidden and vocab."""
    shards = mesh.shape["vocab"]
    return (
        sharded(mesh, (batch, sequence, hidden), P(None, None, "hidden")),
        sharded(mesh, (hidden, shards, vocab // shards), P("hidden", "vocab", None)),
        sharded(mesh, (batch, sequence), P(), "int32"),
    )


def example(
    mesh: Mesh,
    batch: int = 8,
    sequence: int = 16,
    hidden: int = 32,
    vocab: int = 256,
    seed: int = 0,
) -> tuple[jax.Array, ...]:
    """Random `h`, `w` and `targets`, small enough to run, on a mesh of real devices."""
    h, w, targets = described = shapes(mesh, batch, sequence, hidden, vocab)
    rng = np.random.default_rng(seed)
    values = (
        rng.standard_normal(h.shape, np.float32),
        rng.standard_normal(w.shape, np.float32) / np.float32(hidden**0.5),
        rng.integers(vocab, size=targets.shape, dtype=np.int32),
    )
    return tuple(jax.device_put(x, d.sharding) for x, d in zip(values, described, strict=True))
