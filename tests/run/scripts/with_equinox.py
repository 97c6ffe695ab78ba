"""Equinox, whose model has a function as a field."""

import equinox as eqx
import jax
import numpy as np
import optax

OPTIMIZER = optax.adam(1e-3)


def train_step(x, model, state):
    gradients = eqx.filter_grad(lambda model: jax.vmap(model)(x).var())(model)
    updates, state = OPTIMIZER.update(gradients, state)
    return eqx.apply_updates(model, updates), state


def build(devices):
    model = eqx.nn.MLP(256, 10, 512, 1, activation=jax.nn.gelu, key=jax.random.key(0))
    state = OPTIMIZER.init(eqx.filter(model, eqx.is_array))
    step = eqx.filter_jit(train_step, donate="all-except-first")
    return step, np.ones((32, 256), "float32"), model, state


if __name__ == "__main__":
    step, *args = build(jax.devices())
    step(*args)
    raise AssertionError("the step ran")
