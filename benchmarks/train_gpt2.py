"""GPT-2 small in Flax Linen, data parallel with Adam: the script that `benchmarks.run` profiles.

With `--no-step` it does all but call the step, which gives the time of its own start.
"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

LAYERS, HEADS, WIDTH, VOCAB, SEQUENCE, BATCH_PER_DEVICE = 12, 12, 768, 50_257, 1024, 8


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, mask = nn.Embed(VOCAB, WIDTH), nn.make_causal_mask(tokens)
        x = embed(tokens) + nn.Embed(SEQUENCE, WIDTH)(np.arange(tokens.shape[1]))
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


def train_step(state, tokens):
    def loss(params):
        logits = state.apply_fn(params, tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


def main():
    mesh, model = Mesh(np.array(jax.devices()), ("data",)), GPT2()
    params = model.init(jax.random.key(0), np.zeros((1, 8), np.int32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(3e-4))
    tokens = np.zeros((BATCH_PER_DEVICE * mesh.size, SEQUENCE), np.int32)
    tokens = jax.device_put(tokens, NamedSharding(mesh, PartitionSpec("data")))
    jax.block_until_ready(state)
    if "--no-step" not in sys.argv:
        jax.jit(train_step, donate_argnums=0)(state, tokens)


if __name__ == "__main__":
    main()
