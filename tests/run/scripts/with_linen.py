"""Flax Linen, with a TrainState and a jitted `init` before the step."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


@jax.jit
def evaluate(state, x):
    return state.apply_fn(state.params, x).mean()


def train_step(state, x):
    gradients = jax.grad(lambda params: state.apply_fn(params, x).var())(state.params)
    return state.apply_gradients(grads=gradients)


def build(devices):
    model, x = nn.Sequential([nn.Dense(512), nn.relu, nn.Dense(10)]), np.ones((32, 256), "float32")
    params = jax.jit(model.init)(jax.random.key(0), x)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
    return jax.jit(train_step, donate_argnums=0), state, x


if __name__ == "__main__":
    step, *args = build(jax.devices())
    print("before training:", evaluate(*args))
    step(*args)
    raise AssertionError("the step ran")
