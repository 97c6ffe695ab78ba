"""Programs as plain JAX compiles them for the CPU, with none of tpumem's options."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import tpumem
from tests.compiler.machines import with_room_of
from tests.diagnosis.unseen import array
from tpumem.diagnosis.evidence import Evidence
from tpumem.model import MiB

pytestmark = pytest.mark.pinned


def plainly(step, *args):
    return tpumem.load(step.lower(*args).compile())


def recurrent(wrap):
    def loss(w, xs):
        def cell(h, x):
            reset, keep = jax.nn.sigmoid(x @ w[0] + h @ w[1]), jax.nn.sigmoid(x @ w[2] + h @ w[3])
            h = (1 - keep) * jnp.tanh(x @ w[4] + reset * (h @ w[5])) + keep * h
            return h, h

        return (jax.lax.scan(wrap(cell), jnp.zeros(xs.shape[1:]), xs)[1] ** 2).mean()

    return plainly(jax.jit(jax.grad(loss)), [array(128, 128)] * 6, array(200, 1024, 128))


def test_time_steps_are_not_the_batch():
    before = recurrent(lambda cell: cell)
    found = tpumem.diagnose(before.on(tpumem.Device("small", capacity_bytes=1000 * MiB)))
    assert found.remedies[0].kind == "checkpoint" and "each of its 200 trips" in str(found)
    assert "batch" not in str(found) and "unstack" not in str(found)
    peaks = before.peak_bytes / MiB, recurrent(jax.checkpoint).peak_bytes / MiB
    assert peaks == pytest.approx((1201, 401), rel=0.02)


def test_a_weight_s_first_axis_is_not_the_batch():
    def averaged(w, x):
        return jax.lax.pmean(jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), "i")

    profile = plainly(jax.pmap(averaged, "i"), array(1, 1024, 1024), array(1, 64, 1024))
    assert Evidence(profile).roles.batch == 64
    assert "1024 is the batch" not in str(tpumem.diagnose(profile))
    assert tpumem.cost(profile).collective_bytes == 0


def test_a_checkpoint_that_the_compiler_undid_is_not_blamed_on_its_policy():
    def loss(weights, x):
        for up, down in weights:
            x = jax.checkpoint(lambda x, up, down: x + jnp.tanh(x @ up) @ down)(x, up, down)
        return jnp.square(x).sum()

    step, args = jax.grad(loss), ([(array(256, 2048), array(2048, 256))] * 8, array(16, 1024, 256))
    undone, kept = plainly(jax.jit(step), *args), tpumem.profile(step, *args, device="cpu")
    said = str(tpumem.diagnose(undone))
    assert "undoes a checkpoint" in said and "policy" not in said and "Try a check" not in said
    assert kept.peak_bytes < 0.6 * undone.peak_bytes
    assert "undoes" not in str(tpumem.diagnose(with_room_of("v3-8", kept)))


def test_a_freed_place_that_is_used_again_is_not_overwritten_in_place():
    step = jax.jit(lambda x, weights: functools.reduce(jnp.matmul, weights, x).sum())
    profile = plainly(step, array(4096, 512), [array(512, 512)] * 6)
    assert {len(chain) for chain in Evidence(profile).chains} == {1}
    assert "in place" not in str(tpumem.diagnose(profile))


def test_a_peak_that_holds_the_spikes_own_buffer_is_not_said_to_be_behind_it():
    def loss(w, h, targets):
        return optax.softmax_cross_entropy_with_integer_labels(h @ w, targets).mean()

    targets = jax.ShapeDtypeStruct((32, 1024), "int32")
    arguments = array(256, 50_304), array(32, 1024, 256), targets
    text = str(tpumem.diagnose(tpumem.profile(jax.grad(loss), *arguments, device="cpu")))
    assert "The same buffer is part of the next peak" in text and "behind it" not in text
