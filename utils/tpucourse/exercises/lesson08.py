"""Exercises of lesson 8, Less traffic."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from tpucourse.exercises.definition import Question, Sizes, Task, seeded_rng
from tpucourse.exercises.tasks import explain_gathers, head_task, logits_bytes
from tpucourse.models import head
from tpucourse.models.meshes import sharded

LESSON = "08_less_traffic"

_WORDS = P(None, "vocab")


def _plan(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, LESSON)
    return {
        "tokens": roll.randrange(16, 129) * 2048,
        "hidden": roll.randrange(1024, 8193, 256),
        "vocab": roll.randrange(30_000, 130_000, 512),
    }


def _gradient_bytes(plan: Sizes, token_shards: int = 2, word_shards: int = 4) -> int:
    return 4 * plan["hidden"] * (plan["tokens"] // token_shards + plan["vocab"] // word_shards)


def _logits_and_targets(mesh: Any, tokens: Any, vocab: Any) -> tuple[Any, ...]:
    return sharded(mesh, (tokens, vocab), _WORDS), sharded(mesh, (tokens,), P(), "int32")


def _on_each_core(fn: Callable[..., Any], *specs: P) -> Callable[..., Any]:
    """Every core's result is kept, so that all of them are compared."""
    return jax.shard_map(
        lambda *args: fn(*args)[None], in_specs=specs, out_specs=P("vocab"), check_vma=False
    )


def _whole(logits: jax.Array) -> jax.Array:
    return jax.lax.all_gather(logits, "vocab", axis=1, tiled=True)


def _shard_task(**fields: Any) -> Task:
    return Task(
        arguments=_logits_and_targets,
        large={"tokens": 16_384, "vocab": head.VOCAB},
        small=[{"vocab": 64}, {"tokens": 32}],
        traffic=lambda sizes: 32 * 4 * sizes["tokens"],
        **fields,
    )


def _resharded(mesh: Any, **sizes: Any) -> tuple[Any, ...]:
    specs = P("hidden"), _WORDS, P("hidden")
    pairs = zip(head.shapes(mesh, **sizes), specs, strict=True)
    return tuple(sharded(mesh, x.shape, spec, x.dtype) for x, spec in pairs)


EXERCISES = [
    head_task(
        id="split-the-tokens",
        title="Split the tokens",
        answer="resharded_loss",
        memory=lambda sizes: logits_bytes(sizes) * 2 // 3,
        traffic=lambda sizes: logits_bytes(sizes) // 5,
        hints=[
            "A mesh axis may split any axis of an array, whatever its name. Use the one called "
            "`hidden` for the batch.",
            '`h` becomes `P("hidden", None, None)` and `w` becomes `P(None, "vocab", None)`.',
            "Call `plain_loss`. `head.loss` would ask for the whole batch on every core again.",
        ],
    ),
    Question(
        id="gradient-traffic",
        title="What is left, on paper",
        answer="gradient_bytes",
        given=_plan,
        expected=_gradient_bytes,
        mistakes=lambda plan: [
            (_gradient_bytes(plan, 1, 1), "Those are the whole arrays. Count one core's share."),
            (_gradient_bytes(plan, 4, 2), "Tokens are split 2 ways and words 4 ways."),
            (_gradient_bytes(plan) // 4, "That counts values. An f32 takes 4 bytes."),
        ],
        form="the bytes of one core's share of `h`, plus those of its share of `w`",
        why="Neither term multiplies tokens by words, which is what made the logits so large.",
        hints=[
            "A gradient has the shape and the sharding of its array.",
            "A core has tokens / 2 × hidden values of `h`, and hidden × vocab / 4 of `w`.",
        ],
    ),
    _shard_task(
        id="sharded-logsumexp",
        title="Log-sum-exp across cores",
        answer="shard_logsumexp",
        reference=lambda logits: jax.nn.logsumexp(_whole(logits), axis=1),
        # The second scale makes logits large enough to overflow an exponential.
        wrap=lambda fn: (
            lambda logits, _: [_on_each_core(fn, _WORDS)(scale * logits) for scale in (3, 1000)]
        ),
        outputs=["the result", "the result for large logits"],
        hints=[
            "Take the largest of this core's logits for each token, then `jax.lax.pmax` of that.",
            "Subtract it, exponentiate, add up this core's words, then `jax.lax.psum` of that.",
            "The result is `largest + jnp.log(total)`.",
        ],
    ),
    _shard_task(
        id="sharded-target",
        title="The target's logit across cores",
        answer="shard_target_logit",
        reference=lambda logits, targets: jnp.take_along_axis(
            _whole(logits), targets[:, None], axis=1
        )[:, 0],
        wrap=lambda fn: _on_each_core(fn, _WORDS, P()),
        outputs=["the result"],
        hints=[
            'This core\'s first word is `jax.lax.axis_index("vocab") * logits.shape[1]`.',
            "Compare this core's word ids with the targets. A core that lacks the word gives 0.",
            "Exactly one core has each target, so a `psum` finishes the job.",
        ],
    ),
    head_task(
        id="lean-and-quiet",
        title="Little memory and little traffic",
        answer="final_loss",
        arguments=_resharded,
        memory=lambda sizes: logits_bytes(sizes) // 12,
        traffic=lambda sizes: logits_bytes(sizes) // 5,
        explain_traffic=explain_gathers,
        hints=[
            "Unstack `plain_loss`, and tell `unstack` how the batch is split.",
            "The batch is split over a mesh axis of 2, so `batch_shards=2`.",
        ],
    ),
]
