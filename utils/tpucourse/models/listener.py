"""A speech recognizer, as somebody first wrote it: the model that lesson 10 hands over."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from tpucourse.models.meshes import sharded

Params = dict[str, Any]

AXES = {"data": 8}
SIZES = {"batch": 128, "time": 1024, "width": 1024, "depth": 18, "vocab": 65_536}


def block(x: jax.Array, layer: Params) -> jax.Array:
    return x + jax.nn.relu(x @ layer["up"]) @ layer["down"] / 4


def encode(layers: Params, frames: jax.Array) -> jax.Array:
    """frames: [batch, time, width], to as many vectors that say what was heard."""
    return jax.lax.scan(lambda x, layer: (block(x, layer), None), frames, layers)[0]


def transcript_loss(out: jax.Array, heard: jax.Array, words: jax.Array) -> jax.Array:
    """Cross-entropy, summed. out: [width, vocab]   heard: [batch, time, width]"""
    scores = heard @ out
    right = jnp.where(jnp.arange(out.shape[1]) == words[..., None], scores, 0).sum(axis=-1)
    return (jax.nn.logsumexp(scores, axis=-1) - right).sum()


def loss(params: Params, frames: jax.Array, words: jax.Array) -> jax.Array:
    return transcript_loss(params["out"], encode(params["layers"], frames), words)


def descend(state: Params, grads: Params) -> Params:
    """An update in the manner of Adam, and a running average of the weights to evaluate with."""
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
    rms = jax.tree.map(lambda r, g: jnp.sqrt(0.99 * r**2 + 0.01 * g**2), state["rms"], grads)
    params = jax.tree.map(lambda p, m, r: p - 1e-4 * m / (r + 1e-3), state["params"], mean, rms)
    average = jax.tree.map(lambda a, p: 0.99 * a + 0.01 * p, state["average"], params)
    return {"params": params, "mean": mean, "rms": rms, "average": average}


def step(state: Params, frames: jax.Array, words: jax.Array) -> tuple[Params, jax.Array]:
    value, grads = jax.value_and_grad(loss)(state["params"], frames, words)
    return descend(state, grads), value


def shapes(mesh: Any, **sizes: Any) -> tuple[Any, ...]:
    """`state`, `frames` and `words`. Each core has the whole state and an eighth of the batch."""
    batch, time, width, depth, vocab = (SIZES | sizes).values()
    params = {
        "layers": {
            "up": sharded(mesh, (depth, width, 4 * width), P()),
            "down": sharded(mesh, (depth, 4 * width, width), P()),
        },
        "out": sharded(mesh, (width, vocab), P()),
    }
    frames = sharded(mesh, (batch, time, width), P("data"))
    words = sharded(mesh, (batch, time), P("data"), "int32")
    return dict.fromkeys(("params", "mean", "rms", "average"), params), frames, words
