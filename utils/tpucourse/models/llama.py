"""A Llama in Flax NNX. The caller chooses its attention, and what each block recomputes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

Attend = Callable[[Array, Array, Array], Array]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Config:
    """By default, the sizes of Llama 3 8B."""

    vocab: int = 128_256
    hidden: int = 4096
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8  # each serves heads // kv_heads query heads
    mlp: int = 14_336
    tied: bool = False  # whether the head uses the embedding's weights
    rope_base: float = 500_000.0
    dtype: Any = jnp.float32  # of activations
    param_dtype: Any = jnp.float32
    lora_rank: int = 0  # above 0, each matrix of a block gets an adapter of nnx.LoRAParam


LLAMA_8B = Config()
# Llama 3.2 also rescales its rotary frequencies. That changes no shape, and is left out.
LLAMA_3B = Config(hidden=3072, layers=28, heads=24, mlp=8192, tied=True)
TOY = Config(vocab=64, hidden=32, layers=2, heads=4, kv_heads=2, mlp=96)


def attention(q: Array, k: Array, v: Array) -> Array:
    """Causal attention that makes every score at once. All are [batch, sequence, heads, width]."""
    scores = jnp.einsum("bsnd,btnd->bnst", q, k, preferred_element_type=jnp.float32)
    is_visible = jnp.tri(q.shape[1], dtype=bool)
    weights = jax.nn.softmax(jnp.where(is_visible, scores / q.shape[-1] ** 0.5, -jnp.inf))
    return jnp.einsum("bnst,btnd->bsnd", weights.astype(v.dtype), v)


def rotate(x: Array, base: float) -> Array:
    """Rotary positions: turn each pair of a head's features further at each position."""
    _, sequence, _, width = x.shape
    angles = jnp.arange(sequence)[:, None, None] * base ** (-jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _linear(inputs: int, outputs: int, config: Config, rngs: nnx.Rngs) -> nnx.Linear:
    dtype, rank = config.dtype, config.lora_rank
    options = {"use_bias": False, "dtype": dtype, "param_dtype": config.param_dtype, "rngs": rngs}
    if rank:
        return nnx.LoRALinear(inputs, outputs, lora_rank=rank, lora_dtype=dtype, **options)
    return nnx.Linear(inputs, outputs, **options)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.hidden, epsilon=1e-5, dtype=config.dtype, param_dtype=config.param_dtype, rngs=rngs
    )


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        narrow = config.hidden // config.heads * config.kv_heads
        self.norm = _norm(config, rngs)
        self.query = _linear(config.hidden, config.hidden, config, rngs)
        self.key = _linear(config.hidden, narrow, config, rngs)
        self.value = _linear(config.hidden, narrow, config, rngs)
        self.out = _linear(config.hidden, config.hidden, config, rngs)

    def __call__(self, x: Array, attend: Attend) -> Array:
        config, x = self.config, self.norm(x)
        by_head = (*x.shape[:2], -1, config.hidden // config.heads)
        q = checkpoint_name(rotate(self.query(x).reshape(by_head), config.rope_base), "query")
        k = checkpoint_name(rotate(self.key(x).reshape(by_head), config.rope_base), "key")
        v = checkpoint_name(self.value(x).reshape(by_head), "value")
        k, v = (jnp.repeat(one, config.heads // config.kv_heads, axis=2) for one in (k, v))
        return self.out(checkpoint_name(attend(q, k, v), "attended").reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.norm = _norm(config, rngs)
        self.gate = _linear(config.hidden, config.mlp, config, rngs)
        self.up = _linear(config.hidden, config.mlp, config, rngs)
        self.down = _linear(config.mlp, config.hidden, config, rngs)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x)
        gate, up = checkpoint_name(self.gate(x), "gate"), checkpoint_name(self.up(x), "up")
        return self.down(jax.nn.silu(gate) * up)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attention = Attention(config, rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x: Array, attend: Attend) -> Array:
        with jax.named_scope("attention"):
            x = x + self.attention(x, attend)
        with jax.named_scope("mlp"):
            return x + self.mlp(x)


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(
            config.vocab, config.hidden, param_dtype=config.param_dtype, rngs=rngs
        )
        # One Block, whose every array has the layers as its first axis.
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = jax.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = _norm(config, rngs)
        if not config.tied:
            shape = (config.hidden, config.vocab)
            self.unembed = nnx.Param(
                nnx.initializers.lecun_normal()(rngs.params(), shape, config.param_dtype)
            )

    def head(self) -> Array:
        """The weights that turn a hidden vector into logits, [hidden, vocab]."""
        weights = self.embed.embedding[...].T if self.config.tied else self.unembed[...]
        return weights.astype(self.config.dtype)

    def __call__(
        self, tokens: Array, attend: Attend = attention, wrap: Wrap = lambda layer: layer
    ) -> Array:
        """tokens: [batch, sequence], to h: [batch, sequence, hidden].

        `wrap`, such as `jax.checkpoint`, is applied to `layer(x, block) -> x`. A remat policy can
        save values by these names: query, key, value, attended, gate and up.
        """
        layer = wrap(lambda x, block: block(x, attend))
        with jax.named_scope("embed"):
            x = self.embed(tokens).astype(self.config.dtype)
        x, _ = jax.lax.scan(lambda x, block: (layer(x, block), None), x, self.blocks)
        return self.norm(x)


def described(config: Config) -> Llama:
    """A Llama with shapes in the place of its arrays. It takes no memory."""
    return nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))


def loss(model: Llama, tokens: Array, targets: Array, **options: Any) -> Array:
    """The mean cross-entropy, from all the logits at once. `options` go to the model."""
    h = model(tokens, **options)
    with jax.named_scope("head"):
        logits = jnp.matmul(h, model.head(), preferred_element_type=jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
