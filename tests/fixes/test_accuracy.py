"""On logits like a trained model's, both losses are as near to float64 as Optax's is."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from tpumem.fixes import tiled_cross_entropy, vocab_parallel_cross_entropy

TOKENS = 4
ROUNDING = 4 * np.finfo(np.float32).eps  # Optax may be exact by luck


def trained_logits(rng, vocab, lead, kind):
    """A long tail, and one or two words `lead` above it. Returns logits and targets."""
    tail = {
        "flat": np.zeros((TOKENS, vocab)),
        "zipf": -np.log1p(np.arange(vocab)) * 0.3 + rng.standard_normal((TOKENS, vocab)),
    }.get(kind, rng.standard_normal((TOKENS, vocab)))
    logits = tail + rng.uniform(-30, 30, (TOKENS, 1))
    logits[:, 0] += lead
    if kind == "two likely words":
        logits[:, 1] = logits[:, 0] - 0.5
    return logits.astype(np.float32), np.full(TOKENS, 7 if kind == "confidently wrong" else 0)


def in_each_order(rng, logits, targets):
    """Reordering the words stands for a backend that sums in another order."""
    rising = np.argsort(logits, -1)
    yield logits, targets
    for order in (rising, rising[:, ::-1], rng.permuted(rising, axis=-1)):
        yield np.take_along_axis(logits, order, -1), (order == targets[:, None]).argmax(-1)


def in_float64(logits, targets):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    is_target = np.arange(logits.shape[1]) == targets[:, None]
    others, own = np.where(is_target, 0, np.exp(shifted)), np.exp(shifted[is_target])[:, None]
    rest = others.sum(-1, keepdims=True)
    return np.log1p(rest / own).mean(), np.where(is_target, -rest, others) / (rest + own) / TOKENS


def with_optax(h, w, targets):
    return optax.softmax_cross_entropy_with_integer_labels(h @ w, targets).mean()


@pytest.fixture(scope="module")
def steps():
    mesh = Mesh(np.array(jax.devices()[:4]), ("vocab",))
    losses = with_optax, tiled_cross_entropy, partial(vocab_parallel_cross_entropy, mesh=mesh)
    return [jax.jit(jax.value_and_grad(loss, 1)) for loss in losses]


def errors(step, logits, targets):
    """With the identity as `h`, the logits are exactly `w`, and their gradient is that of `w`."""
    got = step(np.eye(TOKENS, dtype=np.float32), logits, targets)
    pairs = zip(got, in_float64(logits, targets), strict=True)
    return np.array([np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.parametrize("vocab", [50_304, pytest.param(262_144, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", ["normal", "flat", "zipf", "two likely words", "confidently wrong"]
)
def test_as_accurate_as_optax(steps, kind, vocab):
    rng = np.random.default_rng(vocab)
    for lead in (0, 8, 14, 17, 20, 25, 40):
        for case in in_each_order(rng, *trained_logits(rng, vocab, lead, kind)):
            theirs, *ours = (errors(step, *case) for step in steps)
            assert (np.array(ours) <= 2 * theirs + ROUNDING).all(), (lead, theirs, ours)
            # At 40 the loss is near 1e-12, and Optax's is 0.
            assert np.max(ours) < (1e-3 if lead < 40 else 1e-2), (lead, ours)
