from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import tpumem
from tests.exercises.answers import Fitted, assert_verdict, cases, right, verdict
from tests.exercises.llamas import in_blocks, in_triangle, saving, summed
from tpucourse import exercises, llama, training
from tpucourse.exercises.lesson15 import BUDGET, FITS_COST
from tpucourse.exercises.llama_tasks import config_of

PLAIN = training.step_with(training.fsdp_loss)


def room(job, each=16):
    tokens = job["batch"] * job["sequence"] / job["devices"]
    left = job["budget"] - each * job["parameters"] / job["devices"] - job["working_bytes"]
    return (left - 4 * job["layers"] * tokens * job["hidden"]) / (4 * job["layers"] * tokens)


def lora_bytes(job, each=16):
    config = replace(config_of(job), lora_rank=job["rank"], param_dtype=jnp.bfloat16)
    _, adapters, frozen = nnx.split(llama.described(config), nnx.LoRAParam, ...)
    return training.total_bytes(frozen) + each * training.total_bytes(adapters) // 4


def parallel_head(h, w, targets):
    return tpumem.vocab_parallel_cross_entropy(h, w, targets, vocab_axis="data", batch_axis="data")


def step(attend, *names, head=parallel_head, pin=training.pinned):
    def loss(model, tokens, targets):
        options = {"attend": attend, "wrap": lambda layer: saving(*names)(pin(layer))}
        if head is None:
            return llama.loss(model, tokens, targets, **options)
        return head(model(tokens, **options), model.head(), targets)

    return training.step_with(loss)


def tiled_heads(q, k, v):
    """Groups its heads as 0, 1, 0, 1, where the Llama has 0, 0, 1, 1."""
    group = 4 if q.shape[2] == 32 else min(2, q.shape[2])
    return in_triangle(q, *(jnp.tile(x[:, :, ::group], (1, 1, group, 1)) for x in (k, v)))


def block_diagonal(q, k, v, n=2048):
    starts, one = range(0, q.shape[1], n), jax.checkpoint(llama.attention)
    return jnp.concatenate([one(*(x[:, i : i + n] for x in (q, k, v))) for i in starts], axis=1)


def in_a_while(attend):
    """With a loop of unknown trips, which `tpumem.cost` counts once, and so could hide work."""

    def quick(model, opt_state, tokens, targets):
        model, opt_state, value = step(attend)(model, opt_state, tokens, targets)
        return model, opt_state, jax.lax.while_loop(lambda x: x > 1e9, lambda x: x / 2, value)

    return jax.jit(quick, donate_argnums=(0, 1))


def tiled(model, tokens, targets, **options):
    return tpumem.tiled_cross_entropy(model(tokens, **options), model.head(), targets)


def lora(count, loss=llama.loss, **options):
    def gradient(model, tokens, targets):
        one = partial(training.lora_gradient, model, loss=partial(loss, **options))
        slices = min(count, len(tokens))
        return jax.tree.map(lambda x: x / slices, summed(one, tokens, targets, count=slices))

    return gradient


HEAD_START = step(llama.attention, head=None)
TWO_MICROBATCHES = tpumem.rewrite(step(in_blocks, head=None), microbatches=2)

ANSWERS = {
    "room-to-save": [
        (room, "correct", "policies"),
        (partial(room, each=12), "wrong", "gradients too"),
        (lambda job: room(job) + job["hidden"], "wrong", "input in any case"),
    ],
    "llama-8b": [(step(tiled_heads), "wrong", "heads 4, kv_heads 2")],
    "beat-fit": [(in_a_while(in_triangle), "over budget", "cannot count")],
    "lora-on-paper": [
        (lora_bytes, "correct", "in place of 16"),
        (partial(lora_bytes, each=4), "wrong", "is trained"),
        (partial(lora_bytes, each=12), "wrong", "gradients too"),
    ],
    "lora-3b": [],
}
MORE_ANSWERS = {
    "llama-8b": [
        *right(step(in_blocks), step(in_triangle), Fitted(PLAIN, BUDGET)),
        (step(in_blocks, head=None, pin=lambda layer: layer), "over budget", "still `pinned`"),
        (step(llama.attention, head=None), "over budget", "f32[2,32,4096,4096]"),
        (step(in_blocks, head=None).__wrapped__, "over budget", "Nothing is donated"),
        (step(partial(in_blocks, block=1024, offset=0)), "wrong", "Adam's `mu`"),
        (step(block_diagonal), "wrong", "sequence 4096"),
        (PLAIN, "over budget", "f32[32,2,32,4096,4096]"),
    ],
    "beat-fit": [
        *right(
            step(in_blocks, "attended"),
            step(in_triangle),
            step(partial(in_blocks, block=512), head=None),
        ),
        (Fitted(HEAD_START, BUDGET), "over budget", "`tpumem.cost`"),
        (TWO_MICROBATCHES, "over budget", "`tpumem.cost`"),
    ],
    "lora-3b": [
        *right(
            lora(16, wrap=jax.checkpoint),
            lora(16, tiled, wrap=saving("query", "key", "value", "attended")),
            lora(8, tiled, wrap=saving("attended"), attend=in_blocks),
        ),
        (
            lora(1, tiled, wrap=jax.checkpoint, attend=in_blocks),
            "over budget",
            "f32[28,16,2048,3072]",
        ),
        (
            lora(16, wrap=jax.checkpoint, attend=partial(block_diagonal, n=1024)),
            "wrong",
            "sequence 2048",
        ),
        (lora(16), "over budget", "f32[28,1,24,2048,2048]"),
        (training.lora_gradient, "over budget", "f32[28,16,24,2048,2048]"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)


@pytest.mark.slow
@pytest.mark.pinned
def test_the_mark_to_beat_is_what_fit_reaches():
    assert exercises.find("beat-fit").cost == FITS_COST
    assert 0 < verdict("llama-8b", Fitted(HEAD_START, BUDGET)).cost - FITS_COST < 0.01
