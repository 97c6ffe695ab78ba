"""Flax NNX, whose step updates the model and the optimizer in place."""

import jax
import numpy as np
import optax
from flax import nnx


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: model(x).var())(model)
    optimizer.update(model, gradients)
    return loss


def build(devices):
    model = nnx.Linear(256, 512, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    x = np.arange(32 * 256, dtype="float32").reshape(32, 256)
    return nnx.jit(train_step, donate_argnums=(0, 1)), model, optimizer, x


if __name__ == "__main__":
    step, *args = build(jax.devices())
    step(*args)
    raise AssertionError("the step ran")
