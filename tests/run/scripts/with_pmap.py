"""Data parallelism by `pmap`."""

import jax
import jax.numpy as jnp
import numpy as np


def train_step(w, x):
    gradient = jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)
    return w - 0.1 * jax.lax.pmean(gradient, "batch")


def build(devices):
    step = jax.pmap(train_step, "batch", donate_argnums=0, devices=devices)
    n = len(devices)
    return step, np.ones((n, 256, 512), "float32"), np.ones((n, 32, 256), "float32")


if __name__ == "__main__":
    step, *args = build(jax.devices())
    step(*jax.pmap(lambda *copies: copies)(*args))
    raise AssertionError("the step ran")
