"""Exercises of lesson 15, Project: fit a Llama."""

from typing import Any

import jax
import numpy as np

from tpucourse.exercises.definition import UNSHARDED, Question, Sizes, Task, seeded_rng
from tpucourse.exercises.llama_tasks import (
    WEIGHTS,
    config_of,
    loss_and_gradients,
    narrow,
    parameters,
    planned_llama,
    sizes_of,
)
from tpucourse.exercises.tasks import busiest, explain_donation
from tpucourse.models import llama, training
from tpucourse.models.meshes import STAND_IN
from tpumem.model import GiB, MiB, Profile

LESSON = "15_fit_a_llama"

BUDGET = 30 * GiB
FITS_COST = 1.08  # what `tpumem.fit` reaches in the lesson, rounded down; a test holds it to that

_ADAPTERS = [f"{name}.lora_{ab}" for name in WEIGHTS[:-2] if "norm" not in name for ab in "ab"]
_TOY = {"layers": 2, "hidden": 16, "heads": 4, "kv_heads": 2, "mlp": 32, "vocab": 64}
_ONE_HEAD = _TOY | {"layers": 1, "heads": 1, "kv_heads": 1}


def _early_in_training(model: Any, opt_state: Any, *data: Any) -> tuple[Any, ...]:
    """Small moments, so that the new ones show the gradient."""
    adam, rest = opt_state
    mean = jax.tree.map(np.zeros_like, adam.mu)
    square = jax.tree.map(lambda x: np.full_like(x, 1e-8), adam.nu)
    return model, (adam._replace(mu=mean, nu=square), rest), *data


def _unpinned(compiled: Profile, sizes: Sizes) -> str | None:
    """FSDP sends weights and gradients, and neither has the batch and the sequence as axes."""
    sent = busiest(compiled).op.shape
    arrays = (sent.elements or [sent]) if sent else []
    if any(array.dims[:2] == (sizes["batch"], sizes["sequence"]) for array in arrays):
        return "Devices exchange the whole batch's activations. Are the layers still `pinned`?"
    return None


def _step_task(**fields: Any) -> Task:
    weights = (*WEIGHTS, "unembed")
    return Task(
        arguments=lambda mesh, batch, sequence, **sizes: training.fsdp_shapes(
            mesh, config_of(sizes), batch, sequence
        ),
        axes={"data": 8},
        large=sizes_of(llama.LLAMA_8B, batch=16, sequence=4096),
        small=[
            *(_TOY | {"sequence": n} for n in (128, 512)),
            _TOY | {"sequence": 1024, "batch": 8},
            _TOY | {"sequence": 128, "layers": 32},
            _TOY | {"sequence": 128, "hidden": 128, "heads": 32, "kv_heads": 8},
            _ONE_HEAD | {"sequence": 2048},
        ],
        long=[
            _ONE_HEAD | {"batch": 2},
            _ONE_HEAD | {"sequence": 2048},
            _TOY | {"sequence": 256, "layers": 32},
            _TOY | {"sequence": 256, "hidden": 128, "heads": 32, "kv_heads": 8},
        ],
        prepare=_early_in_training,
        reference=training.step_with(training.fsdp_loss),
        outputs=[
            *(f"the new `{name}`" for name in weights),
            "Adam's count",
            *(f"Adam's `{moment}` for `{name}`" for moment in ("mu", "nu") for name in weights),
            "the loss",
        ],
        peak=lambda sizes: BUDGET,
        ranked_on=STAND_IN,
        explain_memory=lambda compiled, sizes: (
            explain_donation(compiled) or _unpinned(compiled, sizes)
        ),
        **fields,
    )


def _lora_arguments(mesh: Any, batch: int, sequence: int, **sizes: int) -> Any:
    model, _, *data = training.shapes(config_of(sizes, tied=True), batch, sequence)
    return training.copied((model, *data), mesh)


def _larger_job(variant: str) -> dict[str, int]:
    sizes, roll = planned_llama(variant, "room-to-save"), seeded_rng(variant, "room-to-save/job")
    job = {name: sizes[name] for name in ("layers", "hidden")} | {
        "parameters": parameters(sizes),
        "devices": roll.choice([4, 16]),
        "batch": roll.choice([32, 48, 64]),
        "sequence": roll.choice([2048, 4096]),
        "working_bytes": roll.randrange(4, 12) * GiB,
    }
    needed = _floor(job) + roll.uniform(1.5, 4) * job["hidden"] * _each_value(job)
    return job | {"budget": int(needed) // MiB * MiB}


def _floor(job: Sizes, each_parameter: int = 16) -> float:
    return each_parameter * job["parameters"] / job["devices"] + job["working_bytes"]


def _each_value(job: Sizes) -> float:
    return 4 * job["layers"] * job["batch"] // job["devices"] * job["sequence"]


def _room(job: Sizes, each_parameter: int = 16) -> float:
    return (job["budget"] - _floor(job, each_parameter)) / _each_value(job) - job["hidden"]


def _tuning(variant: str) -> dict[str, int]:
    sizes = planned_llama(variant, "lora-on-paper")
    rank = seeded_rng(variant, "lora-on-paper/rank").choice([16, 32, 64])
    return sizes | {"parameters": parameters(sizes), "rank": rank}


def _adapters(job: Sizes) -> int:
    return job["layers"] * job["rank"] * (9 * job["hidden"] + 2 * narrow(job) + 3 * job["mlp"])


def _lora_bytes(job: Sizes, frozen: int = 2, trained: int = 16) -> int:
    return frozen * job["parameters"] + trained * _adapters(job)


EXERCISES = [
    Question(
        id="room-to-save",
        title="What there is room to save",
        answer="room",
        given=_larger_job,
        expected=_room,
        mistakes=lambda job: [
            (_room(job) + job["hidden"], "A checkpoint saves each layer's input in any case."),
            (_room(job, 12), "Each device holds its share of the gradients too."),
        ],
        tolerance=0.005,
        form="the float32 values for each token and layer, to within 0.5%",
        why="Set that against the names' widths, and you know which policies are worth a compile.",
        hints=[
            "Take off the budget all that no policy can change.",
            "Share the rest among the layers, and among the tokens that one device has.",
        ],
    ),
    _step_task(
        id="llama-8b",
        title="Llama 8B on eight devices",
        answer="lean_step",
        hints=[
            "Go round: compile, name the largest temporaries at the peak, remove the cause, and "
            "compile again. Start with what has the layers as its first axis.",
            "The Llama takes a `wrap` and an `attend`, and `wrap` has two jobs to do here. Two "
            "of lessons 12 to 14's fixes are enough, if you keep the third's.",
        ],
    ),
    _step_task(
        id="beat-fit",
        title="Beat the search",
        answer="quick_step",
        cost=FITS_COST,
        hints=[
            "Compare `tpumem.cost` of your step with that of the original. Which of FLOPs, bytes "
            "and traffic has grown most?",
            "What does a loop over microbatches do to FSDP's gathers? And how many times does "
            "your step compute each score?",
        ],
    ),
    Question(
        id="lora-on-paper",
        title="LoRA on paper",
        answer="lora_bytes",
        given=_tuning,
        expected=_lora_bytes,
        mistakes=lambda job: [
            (_lora_bytes(job, trained=4), "An adapter is trained: it has a gradient, and moments."),
            (_lora_bytes(job, trained=12), "Count the adapters' gradients too."),
            (_lora_bytes(job, frozen=4), "The frozen weights are bfloat16 here."),
            (_lora_bytes(job, trained=0), "That is the frozen weights alone."),
        ],
        tolerance=1e-3,
        form="the bytes of all the weights, gradients and moments, to within 0.1%",
        why="About 2 bytes a parameter, in place of 16.",
        hints=[
            "List the seven matrices of lesson 11's diagram, each with its two sizes.",
            "A frozen parameter and a trained one take different numbers of bytes.",
        ],
    ),
    Task(
        id="lora-3b",
        title="Llama 3B on one device",
        answer="lean_lora",
        arguments=_lora_arguments,
        axes=UNSHARDED,
        large=sizes_of(llama.LLAMA_3B, batch=16, sequence=2048, lora_rank=16),
        small=[*(_TOY | {"sequence": n} for n in (128, 512)), _ONE_HEAD],
        long=[_ONE_HEAD | {"batch": 2}, _ONE_HEAD],
        reference=training.lora_gradient,
        outputs=loss_and_gradients(*_ADAPTERS),
        peak=lambda sizes: 18 * GiB,
        flops=1.5,
        hints=[
            "The frozen weights leave about 6 GiB. What would the layers' inputs alone take, for "
            "the whole batch?",
            "Which fix was dear for the 8B model because of its gradients and its traffic, and "
            "costs next to nothing here?",
        ],
    ),
]
