"""Exercises of lesson 13, Long sequences."""

import math
from typing import Any

import jax
import numpy as np

from tpucourse.exercises.definition import Question, Sizes, seeded_rng
from tpucourse.exercises.llama_tasks import loss_and_gradients, narrow, parameters, planned_llama
from tpucourse.exercises.tasks import explain_stacking, explain_unrolling, one_core_task
from tpucourse.models import llama
from tpumem.model import GiB, MiB

LESSON = "13_long_sequences"


def read_memory(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.softmax(q @ k.T) @ v


def _with_gradients(attend: Any) -> Any:
    return jax.value_and_grad(lambda *qkv: jax.numpy.square(attend(*qkv) + 1).sum(), (0, 1, 2))


def _long_run(variant: str) -> dict[str, int]:
    sizes = planned_llama(variant, "longest-sequence")
    room = seeded_rng(variant, "longest-sequence/room").randrange(20, 61) * GiB
    return {name: sizes[name] for name in ("layers", "hidden", "heads")} | {"room": room}


def _longest(run: Sizes, squares: float = 3) -> float:
    """The root of a × sequence² + b × sequence = room."""
    a, b = 4 * squares * run["heads"], 4 * run["layers"] * run["hidden"]
    return (math.sqrt(b * b + 4 * a * run["room"]) - b) / (2 * a)


def _serving(variant: str) -> dict[str, int]:
    sizes, roll = planned_llama(variant, "kv-cache"), seeded_rng(variant, "kv-cache/load")
    sizes |= {"parameters": parameters(sizes), "context": roll.choice([8192, 16_384, 32_768])}
    needed = 2 * sizes["parameters"] + (roll.randrange(12, 40) + 0.4) * _cache_bytes(sizes)
    return sizes | {"budget": int(needed) // MiB * MiB}


def _cache_bytes(job: Sizes) -> int:
    return 2 * 2 * job["layers"] * narrow(job) * job["context"]


def _conversations(job: Sizes, each_parameter: int = 2, times: float = 1) -> int:
    return int((job["budget"] - each_parameter * job["parameters"]) / (times * _cache_bytes(job)))


EXERCISES = [
    Question(
        id="longest-sequence",
        title="The longest sequence, on paper",
        answer="longest",
        given=_long_run,
        expected=_longest,
        mistakes=lambda run: [
            (_longest(run, 1), "The backward pass holds three arrays of the scores' size at once."),
            (
                _longest(run, 3 * run["layers"]),
                "Under a checkpoint on each block, only one layer's scores are live at a time.",
            ),
            (
                _longest(run | {"layers": 0}),
                "That is the scores alone. Every layer's input is saved too.",
            ),
        ],
        tolerance=0.005,
        form="the number of tokens, to within 0.5%",
        why="Four times the memory would buy only about twice the length.",
        hints=[
            "Write the bytes as a function of the sequence. One term is linear, and one a square.",
            "Solve the quadratic, or try lengths in a loop.",
        ],
    ),
    one_core_task(
        lambda batch, sequence, heads, width: [(batch, sequence, heads, width)] * 3,
        id="query-blocks",
        title="Attention in blocks",
        answer="blockwise_attention",
        large={"batch": 2, "sequence": 32_768, "heads": 4, "width": 128},
        small=[{"sequence": n, "heads": 2, "width": 8} for n in (1024, 2048, 4096)]
        + [{"sequence": 1024}],
        long=[{"batch": 1, "sequence": 8192, "heads": 1, "width": 8}, {"sequence": 2048}],
        prepare=lambda q, k, v: (10 * q, k, v),
        reference=llama.attention,
        wrap=_with_gradients,
        outputs=loss_and_gradients("q", "k", "v"),
        needs_products=False,  # half of the scores are masked, and may be skipped
        memory=lambda sizes: 4 * GiB,
        explain_memory=lambda p, sizes: explain_stacking(p, "block") or explain_unrolling(p),
        usual_fault="Does each block's mask know where in the sequence that block starts?",
        hints=[
            "This is lesson 9's contrastive loss again: slice one argument, and leave the others "
            "whole. How large are one block's scores?",
            "`jnp.tri` is the mask of the first block only. What must a trip of the loop be told, "
            "to build its own?",
        ],
    ),
    one_core_task(
        lambda queries, keys, width: [(queries, width), (keys, width), (keys, width)],
        id="online-softmax",
        title="A softmax in pieces",
        answer="lean_read",
        large={"queries": 64, "keys": 2**24, "width": 64},
        small=[{"keys": 2**17, "width": 8}, {"keys": 2**17}],
        # Some rows are nearly flat, and some would overflow without their maximum taken off.
        prepare=lambda q, k, v: (q * np.geomspace(1, 200, len(q))[:, None], k, v),
        reference=read_memory,
        outputs=["the result"],
        memory=lambda sizes: 32 * MiB,
        hints=[
            "For each query, carry three things from block to block: the largest score so far, "
            "the sum of the exponentials, and the sum of the values weighted by them.",
            "Both sums were taken with the old maximum subtracted. What one factor makes them as "
            "if it had been the new one? Divide only at the end.",
        ],
    ),
    Question(
        id="kv-cache",
        title="Size a KV cache",
        answer="conversations",
        given=_serving,
        expected=_conversations,
        mistakes=lambda job: [
            (_conversations(job, times=0.5), "The cache holds both keys and values, in bfloat16."),
            (
                _conversations(job, times=job["heads"] / job["kv_heads"]),
                "The cache holds `kv_heads` heads. They are shared out only as they are read.",
            ),
            (_conversations(job, each_parameter=0), "The weights need their room first."),
        ],
        form="the largest whole number of conversations",
        why="The cache grows with the length, not its square, but it is held for every user.",
        hints=[
            "What must be kept of an earlier token, so that a new one can attend to it?",
            "Find the bytes for one token, over all the layers. Serving needs no gradients and no "
            "optimizer.",
        ],
    ),
]
