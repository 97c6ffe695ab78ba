import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import tpumem
from tests.exercises.answers import assert_verdict, cases, right


def tiled(dims, fastest, second):
    up = {fastest: 128, second: 8}
    return 4 * math.prod(math.ceil(n / up.get(i, 1)) * up.get(i, 1) for i, n in enumerate(dims))


def by_hand(text, pick):
    shape = tpumem.shape(text)
    return tiled(shape.dims, *pick(shape.layout))


def every_layout(dims):
    return [tiled(dims, *pair) for pair in itertools.permutations(range(3), 2)]


def strided(x):
    return functools.reduce(jnp.maximum, [x[i::4] for i in range(4)])


def windowed(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (4,), (4,), "VALID")


def outer_products(a, b):
    return sum(a[:, :, j, None] * b[:, None, j, :] for j in range(4))


def in_slices(fn, length):
    def sliced(*arrays):
        slices = [x.reshape(-1, length, *x.shape[1:]) for x in arrays]
        results = jax.lax.map(lambda xs: fn(*xs), slices)
        return results.reshape(-1, *results.shape[2:])

    return sliced


def scanned_terms(a, b):
    def add(total, j):
        return total + a[:, :, j, None] * b[:, None, j, :], None

    return jax.lax.scan(add, jnp.zeros_like(a), jnp.arange(4))[0]


ANSWERS = {
    "shape-to-bytes": [
        (lambda text: by_hand(text, lambda layout: layout[:2]), "correct", "any f32 buffer"),
        (lambda text: by_hand(text, lambda layout: (2, 1)), "wrong", "last two axes"),
        (lambda text: by_hand(text, lambda layout: layout[:0:-1]), "wrong", "backwards"),
        (lambda text: tpumem.shape(text).unpadded_bytes, "wrong", "values alone"),
    ],
    "best-layout": [
        (lambda dims: min(every_layout(dims)), "correct", "stretches least"),
        (lambda dims: tiled(dims, 2, 1), "wrong", "{2,1,0}. Another pads less"),
        (lambda dims: 4 * math.prod(dims), "wrong", "free of padding"),
    ],
    "loudest-of-four": [
        (strided, "correct", "temporaries"),
        (windowed, "correct", "temporaries"),
        (lambda x: x.reshape(-1, 4).T.max(axis=0), "over budget", "length 4, and takes 128"),
        (lambda x: x.reshape(4, -1).max(axis=0), "wrong", "is off by"),
    ],
    "small-matrices": [
        (outer_products, "correct", "temporaries"),
        (lambda a, b: (a[..., None] * b[:, None]).sum(2), "correct", "temporaries"),
        (lambda a, b: jnp.einsum("nij,njk->nik", a, b), "over budget", "length 4, and takes 128"),
        (lambda a, b: outer_products(b, a), "wrong", "is off by"),
    ],
}
MORE_ANSWERS = {
    "loudest-of-four": right(
        in_slices(lambda x: x.reshape(-1, 4).max(axis=1), 2**16),
        jax.shard_map(strided, in_specs=P("devices"), out_specs=P("devices")),
    ),
    "small-matrices": right(scanned_terms, in_slices(outer_products, 4096)),
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
