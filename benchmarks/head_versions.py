"""The versions of the story's head, and of Llama-3's, that `benchmarks.fixes` compares."""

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
    """A summed `loss(h, w, targets)`. Resharded inputs split the batch, not the hidden axis.

    A `loss` that is `differentiated` returns its value and both gradients.
    """

    loss: Callable[..., jax.Array]
    resharded: bool = False
    differentiated: bool = False

    def profile(self, device: str, cache: bool = True) -> tpumem.Profile:
        """The loss with its gradients, which come out sharded as `h` and `w` went in."""
        h, w, targets = self.shapes(self.mesh(device))
        step = self.loss if self.differentiated else jax.value_and_grad(self.loss, (0, 1))
        step = jax.jit(step, out_shardings=(None, (h.sharding, w.sharding)))
        # Tokamax chooses its kernels by asking for the default device, which here is a CPU.
        with mock.patch(
            "jax.extend.backend.get_default_device", lambda: h.sharding.mesh.devices.flat[0]
        ):
            return tpumem.profile(step, h, w, targets, cache=cache, progress=False)

    def mesh(self, device: str) -> Mesh:
        return tpu_mesh(device)

    def shapes(self, mesh: Mesh, **sizes: int) -> tuple[Any, ...]:
        described = head.shapes(mesh, **sizes)
        if not self.resharded:
            return described
        specs = P("hidden"), P(None, "vocab"), P("hidden")
        pairs = zip(described, specs, strict=True)
        return tuple(sharded(mesh, x.shape, spec, x.dtype) for x, spec in pairs)


@dataclass(frozen=True)
class FsdpVersion(Version):
    """By default Llama-3 8B's head, in bfloat16. One mesh axis splits the batch and `w`."""

    vocab: int = 128_256

    def mesh(self, device: str) -> Mesh:
        return tpumem.mesh(device, fsdp=8)

    def shapes(self, mesh: Mesh, **sizes: int) -> tuple[Any, ...]:
        arrays = (
            ((32, 4096, 4096), "bfloat16"),
            ((4096, self.vocab), "bfloat16"),
            ((32, 4096), "int32"),
        )
        return tuple(sharded(mesh, shape, P("fsdp"), dtype) for shape, dtype in arrays)


def plain_fsdp(h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    logits = jax.lax.with_sharding_constraint(h @ w, P("fsdp")).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()


def with_microbatch(h: jax.Array, w: jax.Array, targets: jax.Array) -> Any:
    """Optax's way: the gradient is taken first, and then accumulated."""
    kinds = optax.microbatching.AccumulationType
    joined = kinds.SUM, (kinds.CONCAT, kinds.SUM)
    return optax.microbatch(jax.value_and_grad(head.loss, (0, 1)), (0, 2), 1, joined)(h, w, targets)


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
    "`optax.microbatch`, size 1": Version(with_microbatch, differentiated=True),
    "`lax.map` of `checkpoint`": Version(map_of_checkpoint),
    "Tokamax, XLA": Version(partial(with_tokamax, "xla")),
    "Tokamax, Pallas kernel": Version(partial(with_tokamax, "mosaic_tpu")),
}
LLAMA = {
    WHOLE: FsdpVersion(plain_fsdp),
    "`unstack`, `batch_shards=8`": FsdpVersion(unstack(plain_fsdp, (0, None, 0), batch_shards=8)),
    "tiled": FsdpVersion(_tiled),
    "tiled, `batch_shards=8`": FsdpVersion(partial(_tiled, batch_shards=8)),
    "vocabulary-parallel": FsdpVersion(partial(_parallel, vocab_axis="fsdp", batch_axis="fsdp")),
}
