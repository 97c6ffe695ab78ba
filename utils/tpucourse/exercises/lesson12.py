"""Exercises of lesson 12, Recompute, accumulate, offload."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpucourse.exercises.definition import UNSHARDED, Question, Sizes, Task, seeded_rng
from tpucourse.exercises.lesson11 import mlp_task
from tpucourse.exercises.llama_tasks import (
    WEIGHTS,
    config_of,
    loss_and_gradients,
    marking_what_is_saved,
    sizes_of,
)
from tpucourse.exercises.tasks import explain_unrolling
from tpucourse.models import llama, training
from tpumem.model import GiB, MiB, Profile

LESSON = "12_recompute_accumulate_offload"

_TOY = {"layers": 2, "hidden": 48, "heads": 6, "kv_heads": 2, "mlp": 64, "vocab": 64}


def _model_and_tokens(mesh: Any, batch: int, sequence: int, **sizes: int) -> Any:
    model, _, tokens, _ = training.shapes(config_of(sizes, tied=True), batch, sequence)
    return training.copied((model, tokens), mesh)


def _padded_batch(mesh: Any, **sizes: int) -> Any:
    model, tokens = _model_and_tokens(mesh, **sizes)
    return model, tokens, tokens, training.copied(jax.ShapeDtypeStruct(tokens.shape, bool), mesh)


def _of_many_lengths(model: Any, tokens: Any, targets: Any, _: Any) -> tuple[Any, ...]:
    """Half of the sequences are all padding, so that no microbatch can count on having a token."""
    batch, sequence = tokens.shape
    lengths = np.linspace(sequence, -sequence, batch)
    return model, tokens, targets, np.arange(sequence) < lengths[:, None]


def masked_gradient(model: Any, tokens: Any, targets: Any, is_real: Any) -> Any:
    def mean(model: llama.Llama) -> jax.Array:
        logits = model(tokens) @ model.head()
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return jnp.where(is_real, losses, 0).sum() / is_real.sum()

    return jax.value_and_grad(mean)(model)


def _explain_microbatches(compiled: Profile, sizes: Sizes) -> str | None:
    """Residuals have the layers and then the examples as their first axes."""
    largest = next((b.shape for b in compiled.peak_buffers if b.kind == "temporary"), None)
    dims = largest.dims if largest else ()
    if dims[:2] == (sizes["layers"], sizes["batch"]):
        return "The residuals of the whole batch are live at once."
    if dims[1:2] == (sizes["layers"],):
        return "The gradient is taken outside your loop, so the loop stacks each trip's values."
    return explain_unrolling(compiled)


def _job(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, "microbatches-on-paper")
    count, example = roll.randrange(8, 30) * 10**8, roll.randrange(900, 2000) * MiB
    batch = roll.choice([60, 72, 84, 90, 96, 120, 144, 180, 240])
    room = roll.choice([n for n in range(7, 24) if batch % n and batch % (n + 1) == 0] or [13])
    budget = (20 * count + room * example + example // 2) // MiB * MiB
    return {"parameters": count, "batch": batch, "example_bytes": example, "budget": budget}


def _fitting(job: Sizes, each_parameter: int = 20) -> range:
    """The numbers of microbatches that fit, whether or not they divide the batch."""
    room = (job["budget"] - each_parameter * job["parameters"]) // job["example_bytes"]
    return range(math.ceil(job["batch"] / room), job["batch"] + 1)


def _microbatches(job: Sizes, each_parameter: int = 20) -> int:
    return next(n for n in _fitting(job, each_parameter) if job["batch"] % n == 0)


def _offloading(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, "offload-or-recompute")
    return {
        "flops_a_second": roll.randrange(150, 700, 10) * 10**12,
        "host_bytes_a_second": roll.randrange(16, 64, 2) * 10**9,
    }


def _break_even(rates: Sizes) -> float:
    """Two bytes there and two back, against 2 × hidden FLOPs."""
    return 2 * rates["flops_a_second"] / rates["host_bytes_a_second"]


EXERCISES = [
    mlp_task(
        id="recompute-the-cheap-part",
        title="Recompute only what is cheap",
        answer="lean_stack",
        saved=lambda sizes: 10 * GiB,
        hints=[
            "The budget leaves room for `x` and two wide arrays a layer. From which two can all "
            "the others be made with no matrix product?",
            "A checkpoint saves its arguments, and a product outside it saves its operands. Which "
            "product was not run again in the table above, and why?",
        ],
    ),
    Task(
        id="choose-a-policy",
        title="Choose a policy",
        answer="lean_body",
        arguments=_model_and_tokens,
        axes=UNSHARDED,
        large=sizes_of(llama.LLAMA_3B, batch=2, sequence=1024),
        small=[_TOY | {"sequence": 16}, _TOY | {"batch": 1}],
        reference=lambda model, tokens: model(tokens),
        wrap=marking_what_is_saved,
        outputs=loss_and_gradients(*WEIGHTS),
        saved=lambda sizes: 15 * GiB // 4,
        flops=1.14,
        hints=[
            "Turn the budget into values for each token and layer, and take off the layer's "
            "input. Then list each name's width, and the FLOPs that saving it avoids.",
            "A value of a product costs twice the length of the axis that is summed over. For "
            "five of the names that is `hidden`. What is it for `attended`?",
        ],
    ),
    Task(
        id="accumulate",
        title="Gradient accumulation by hand",
        answer="accumulated",
        arguments=_padded_batch,
        axes=UNSHARDED,
        large={"batch": 32, "sequence": 1024}
        | sizes_of(llama.Config(32_768, hidden=768, layers=12, heads=6, kv_heads=2, mlp=2048)),
        small=[_TOY | {"sequence": 16}, _TOY | {"batch": 8}],
        prepare=_of_many_lengths,
        reference=masked_gradient,
        outputs=loss_and_gradients(*WEIGHTS),
        memory=lambda sizes: 10 * GiB,
        flops=1.05,
        explain_memory=_explain_microbatches,
        usual_fault="Microbatches differ in their numbers of real tokens, and some have none.",
        hints=[
            "Carry the running sums through a `lax.scan` over microbatches, and take each "
            "microbatch's gradient inside it.",
            "A mean of means is the mean only if all have as many terms. What can you count "
            "before the loop starts?",
        ],
    ),
    Question(
        id="microbatches-on-paper",
        title="How many microbatches?",
        answer="microbatches",
        given=_job,
        expected=_microbatches,
        mistakes=lambda job: [
            (
                _microbatches(job, 16),
                "That leaves room for one gradient. A loop holds this trip's, and the running sum.",
            ),
            *(
                (n, "That many would fit, but they would not be equal.")
                for n in _fitting(job)
                if job["batch"] % n
            ),
        ],
        form="the smallest number of equal microbatches that fits",
        why="Accumulation divides the activations, and adds to the floor.",
        hints=[
            "List all that is live at the end of one trip's backward pass, in bytes a parameter.",
            "Find how many examples fit beside that. Then mind that the microbatches are equal.",
        ],
    ),
    Question(
        id="offload-or-recompute",
        title="Offload or recompute?",
        answer="break_even",
        given=_offloading,
        expected=_break_even,
        mistakes=lambda rates: [
            (_break_even(rates) / 2, "A value travels twice: to the host, and back."),
            (
                _break_even(rates) * 2,
                "A term of a product is 2 FLOPs, and a bfloat16 value is 2 bytes.",
            ),
        ],
        tolerance=0.01,
        form="the hidden size at which both take as long, to within 1%",
        why="Few models are that wide, so offloading pays only where it overlaps other work.",
        hints=[
            "Work it out for one value of `gate`: the seconds to move it, and the seconds to make "
            "it again.",
            "Only one of those two times depends on the hidden size.",
        ],
    ),
]
