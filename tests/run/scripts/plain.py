"""Plain JAX, with a Mesh of its own that shards the weights and the batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def build(devices):
    rows = NamedSharding(Mesh(np.array(devices), ("data",)), PartitionSpec("data"))

    def train_step(w, x):
        def loss(w):
            return jnp.tanh(jax.lax.with_sharding_constraint(x @ w, rows)).mean()

        value, gradient = jax.value_and_grad(loss)(w)
        return w - 0.1 * gradient, value

    step = jax.jit(train_step, in_shardings=rows, out_shardings=(rows, None), donate_argnums=0)
    return step, np.ones((1024, 512), np.float32), np.ones((64, 1024), np.float32)


if __name__ == "__main__":
    step, *args = build(jax.devices())
    step(*args)
    raise AssertionError("the step ran")
