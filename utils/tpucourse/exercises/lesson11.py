"""Exercises of lesson 11, Count it on paper."""

import math
from typing import Any

import jax

from tpucourse.exercises.definition import UNSHARDED, Question, Sizes, Task, seeded_rng
from tpucourse.exercises.llama_tasks import (
    adam,
    for_adam,
    loss_and_gradients,
    marking_what_is_saved,
    narrow,
    parameters,
    planned_llama,
)
from tpucourse.exercises.tasks import explain_donation
from tpucourse.models import training
from tpumem.model import GiB, MiB, Profile

LESSON = "11_count_it_on_paper"


def mlp_stack(weights: Any, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        gate, up, down = w
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, None

    return jax.lax.scan(layer, x, weights)[0]


def mlp_task(**fields: Any) -> Task:
    """A Task on `mlp_stack`, with a budget for what is saved, and none for computing again."""

    def arguments(mesh: Any, tokens: int, layers: int, hidden: int, mlp: int) -> Any:
        wide, down = (layers, hidden, mlp), (layers, mlp, hidden)
        *weights, x = (
            jax.ShapeDtypeStruct(d, "float32") for d in (wide, wide, down, (tokens, hidden))
        )
        return training.copied((tuple(weights), x), mesh)

    return Task(
        arguments=arguments,
        axes=UNSHARDED,
        large={"tokens": 16_384, "layers": 16, "hidden": 1024, "mlp": 4096},
        small=[{"tokens": 1024, "layers": 4, "hidden": 16, "mlp": 32}, {"hidden": 4, "mlp": 8}],
        prepare=lambda weights, x: (tuple(w / 2 for w in weights), x),
        reference=mlp_stack,
        wrap=marking_what_is_saved,
        outputs=loss_and_gradients("gate", "up", "down"),
        flops=1.05,
        **fields,
    )


def _planned_run(variant: str) -> dict[str, int]:
    sizes = planned_llama(variant, "batch-on-paper") | {"sequence": 1024}
    roll = seeded_rng(variant, "batch-on-paper/budget")
    needed = 16 * parameters(sizes) + (roll.randrange(5, 20) + 0.3) * _example_bytes(sizes)
    return sizes | {"parameters": parameters(sizes), "budget": int(needed) // MiB * MiB}


def _example_bytes(sizes: Sizes, scores: int = 1, each_value: int = 2) -> int:
    layer = 6 * sizes["hidden"] + 2 * narrow(sizes) + 3 * sizes["mlp"]
    layer += scores * sizes["heads"] * sizes["sequence"]
    return sizes["sequence"] * (each_value * sizes["layers"] * layer + 4 * sizes["vocab"])


def _batch(run: Sizes, each_parameter: int = 16, example: float = 0) -> float:
    return (run["budget"] - each_parameter * run["parameters"]) / (example or _example_bytes(run))


def _analysis(variant: str) -> dict[str, int]:
    """Figures for a problem on paper, under the names that `memory_analysis()` gives them."""
    roll = seeded_rng(variant, "read-memory-analysis")
    weights, batch = roll.randrange(900, 4000) * MiB, roll.randrange(20, 200) * MiB
    return {
        "argument_size_in_bytes": 3 * weights + batch,
        "output_size_in_bytes": 3 * weights,
        "alias_size_in_bytes": weights,
        "temp_size_in_bytes": roll.randrange(3000, 9000) * MiB,
    }


def _needed(analysis: Sizes) -> list[int]:
    arguments, outputs, aliased, temporaries = analysis.values()
    return [arguments + outputs - aliased + temporaries, arguments + temporaries]


def _adam_arguments(mesh: Any, rows: int, columns: int) -> Any:
    types = ("float32", "bfloat16", "float32", "float32")
    return training.copied(tuple(jax.ShapeDtypeStruct((rows, columns), t) for t in types), mesh)


def _unreused(compiled: Profile, sizes: Sizes) -> str | None:
    if undonated := explain_donation(compiled):
        return undonated
    if any(buffer.kind == "output" and buffer.bytes > MiB for buffer in compiled.buffers):
        return "A result found no donated argument of its own size and type to take over."
    return _widened_mean(compiled, sizes)


def _widened_mean(compiled: Profile, sizes: Sizes) -> str | None:
    """With `grads` donated too, a float32 mean finds room, until the next step."""
    donated = sum(buffer.bytes for buffer in compiled.buffers if buffer.donated)
    if donated > 10 * math.prod(sizes.values()):
        return "The new `mean` is float32, so the next step would start with a larger state."
    return None


EXERCISES = [
    Question(
        id="count-parameters",
        title="Count the parameters",
        answer="parameter_count",
        given=lambda variant: planned_llama(variant, "count-parameters"),
        expected=parameters,
        mistakes=lambda sizes: [
            (
                parameters(sizes | {"kv_heads": sizes["heads"]}),
                "`key` and `value` are narrower than `query`: they make only `kv_heads` heads.",
            ),
            (
                parameters(sizes) - sizes["hidden"] * sizes["vocab"],
                "This model is not tied, so the embedding and the head each have a matrix.",
            ),
            (
                parameters(sizes) - sizes["layers"] * sizes["hidden"] * sizes["mlp"],
                "The MLP has three matrices: `gate`, `up` and `down`.",
            ),
        ],
        tolerance=1e-3,
        form="the number of parameters, to within 0.1%",
        why="Nearly all are in the matrices, and most of those are the MLP's.",
        hints=[
            "Each blue box of the diagram is a matrix, from the width that enters it to the width "
            "that leaves it.",
            "A head is `hidden // heads` wide. Try your sum on `llama.LLAMA_8B`, which has 8.03 "
            "billion.",
        ],
    ),
    Question(
        id="read-memory-analysis",
        title="What must fit",
        answer="needed",
        given=_analysis,
        expected=_needed,
        mistakes=lambda analysis: [
            (
                [_needed(analysis)[0] + n * analysis["alias_size_in_bytes"], _needed(analysis)[1]],
                "Aliased bytes are in both the arguments and the outputs, and exist once.",
            )
            for n in (1, 2)
        ],
        form="two numbers of bytes: what it needs now, and with all of the state donated",
        why="An alias that is far below the outputs is the sign of a donation that was missed.",
        hints=[
            "Draw the arguments and the outputs as two bars. Where do they overlap?",
            "The step returns nothing but its new state. How large would the alias be, if every "
            "output took an argument's place?",
        ],
    ),
    mlp_task(
        id="mixed-precision",
        title="Mixed precision by hand",
        answer="mixed_stack",
        saved=lambda sizes: 15 * GiB,
        saved_as="bf16",
        tolerance=4e-2,
        hints=[
            "`training.saved(mixed_stack, weights, x)` lists the types that are saved. Which of "
            "them are still float32?",
            "What type does a bfloat16 array times a float32 one have? And a scan's carry must "
            "leave each trip with the type that it came in with.",
        ],
    ),
    Question(
        id="batch-on-paper",
        title="The largest batch, on paper",
        answer="largest_batch",
        given=_planned_run,
        expected=lambda run: int(_batch(run)),
        mistakes=lambda run: [
            (int(_batch(run, 12)), "The gradients need room too, beside the state."),
            (
                int(_batch(run, 8)),
                "Mixed precision halves the activations. Weights, gradients and Adam stay float32.",
            ),
            (int(_batch(run, example=_example_bytes(run, scores=0))), "Count the scores too."),
            (
                int(_batch(run, example=_example_bytes(run, each_value=4))),
                "What a block saves is bfloat16 here, at 2 bytes a value.",
            ),
        ],
        form="the largest whole number of sequences in a batch",
        why="The sum is a floor and so much a sequence. A compile would allow fewer, as you saw.",
        hints=[
            "Split the sum into what does not grow with the batch, and what one sequence adds.",
            "`values_a_token` counts values. Which of them take 2 bytes now, and which 4?",
        ],
    ),
    Task(
        id="adam-in-place",
        title="Adam in ten bytes",
        answer="lean_adam",
        arguments=_adam_arguments,
        axes=UNSHARDED,
        large={"rows": 16_384, "columns": 16_384},
        small=[{"rows": 64, "columns": 64}],
        prepare=for_adam,
        reference=adam,
        outputs=["the new `weights`", "the new `mean`", "the new `square`"],
        peak=lambda sizes: 17 * math.prod(sizes.values()),
        explain_memory=_unreused,
        objection=_widened_mean,
        tolerance=1e-2,
        hints=[
            "The arguments alone take 14 bytes a parameter. Where can the results go?",
            "Look at the types of your results, with `jax.eval_shape`. Lesson 4 says when a "
            "donated argument can be used again.",
        ],
    ),
]
