"""Parts from which the tables of lessons 12 to 15 build their answers."""

from functools import partial

import jax
import jax.numpy as jnp


def saving(*names):
    return partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))


def some_queries(q, k, v, start):
    scores = jnp.einsum("bsnd,btnd->bnst", q, k) / q.shape[-1] ** 0.5
    is_visible = start + jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
    return jnp.einsum("bnst,btnd->bsnd", weights, v)


def in_blocks(q, k, v, block=256, wrap=jax.checkpoint, offset=1):
    def one(start):
        return some_queries(jax.lax.dynamic_slice_in_dim(q, start, block, 1), k, v, offset * start)

    blocks = jax.lax.map(wrap(one), jnp.arange(0, q.shape[1], block))
    return blocks.swapaxes(0, 1).reshape(q.shape)


def in_triangle(q, k, v, blocks=4):
    """Each block of queries meets only the keys that it may see."""
    n, one = q.shape[1] // blocks, jax.checkpoint(some_queries, static_argnums=3)
    starts = range(0, q.shape[1], n)
    parts = [one(q[:, i : i + n], k[:, : i + n], v[:, : i + n], i) for i in starts]
    return jnp.concatenate(parts, axis=1)


def summed(fn, *arrays, count):
    """The sum of `fn` over `count` slices of the arrays."""
    slices = [x.reshape(count, -1, *x.shape[1:]) for x in arrays]
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *(x[0] for x in slices)))
    return jax.lax.scan(lambda s, xs: (jax.tree.map(jnp.add, s, fn(*xs)), None), zeros, slices)[0]
