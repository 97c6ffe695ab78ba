"""The versions of the story's head that `benchmarks.fixes` compares: ours, and their peers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import jax
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import tpumem
from tpucourse import head
from tpucourse.models.meshes import sharded, tpu_mesh
from tpumem.fixes import tiled_cross_entropy, unstack, vocab_parallel_cross_entropy


@dataclass(frozen=True)
class Version:
    """A summed `loss(h, w, targets)`. Resharded inputs split the batch, not the hidden axis."""

    loss: Callable[..., jax.Array]
    resharded: bool = False

    def profile(self, device: str, cache: bool = True) -> tpumem.Profile:
        """The loss with its gradients, which come out sharded as `h` and `w` went in."""
        h, w, targets = self.shapes(tpu_mesh(device))
        step = jax.value_and_grad(self.loss, (0, 1))
        step = jax.jit(step, out_shardings=(None, (h.sharding, w.sharding)))
        # Tokamax chooses its kernels by asking for the default device, which here is a CPU.
        with mock.patch(
            "jax.extend.backend.get_default_device", lambda: h.sharding.mesh.devices[0, 0]
        ):
            return tpumem.profile(step, h, w, targets, cache=cache, progress=False)

    def shapes(self, mesh: Mesh, **sizes: int) -> tuple[Any, ...]:
        described = head.shapes(mesh, **sizes)
        if not self.resharded:
            return described
        specs = P("hidden"), P(None, "vocab"), P("hidden")
        pairs = zip(described, specs, strict=True)
        return tuple(sharded(mesh, x.shape, spec, x.dtype) for x, spec in pairs)


def with_optax(h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    logits = jax.lax.with_sharding_constraint(h @ w.reshape(len(w), -1), P(None, None, "vocab"))
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()


def map_of_checkpoint(h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    @jax.checkpoint
    def one(example: tuple[jax.Array, jax.Array]) -> jax.Array:
        return head.loss(example[0][None], w, example[1][None])

    return jax.lax.map(one, (h, targets)).sum()


def with_tokamax(implementation: str, h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    import tokamax

    loss = partial(tokamax.linear_softmax_cross_entropy_loss, implementation=implementation)
    count = math.prod(targets.shape)
    args = h.reshape(count, -1), targets.reshape(count), w.reshape(len(w), -1)
    if implementation == "xla":
        return loss(*args)
    # XLA cannot partition a Pallas kernel, so each device gets all of `w` and an eighth of the
    # tokens.
    devices = ("hidden", "vocab")
    return jax.shard_map(
        lambda *args: jax.lax.psum(loss(*args), devices),
        in_specs=(P(devices), P(devices), P()),
        out_specs=P(),
        check_vma=False,
    )(*args)


_tiled = partial(tiled_cross_entropy, reduce="sum")
_parallel = partial(vocab_parallel_cross_entropy, reduce="sum")

WHOLE = "whole batch"
OURS = {
    WHOLE: Version(head.loss),
    "`unstack`, chunk 1": Version(unstack(head.loss, (0, None, 0))),
    "tiled, 1024 tokens": Version(partial(_tiled, tile=1024)),
    "tiled, 512 tokens (default)": Version(_tiled),
    "tiled, inputs resharded": Version(partial(_tiled, batch_shards=2), resharded=True),
    "vocabulary-parallel": Version(partial(_parallel, hidden_axis="hidden")),
    "vocabulary-parallel, inputs resharded": Version(
        partial(_parallel, batch_axis="hidden"), resharded=True
    ),
}
PEERS = {
    "Optax's cross-entropy": Version(with_optax),
    "`lax.map` of `checkpoint`": Version(map_of_checkpoint),
    "Tokamax, XLA": Version(partial(with_tokamax, "xla")),
    "Tokamax, Pallas kernel": Version(partial(with_tokamax, "mosaic_tpu")),
}
