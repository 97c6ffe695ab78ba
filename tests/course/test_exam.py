"""The exam's answers, worked out from the sizes that its questions state."""

import math
import re
from dataclasses import replace
from itertools import permutations

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.course.saved import ROOT
from tpucourse import recorded
from tpucourse.models.training import saved, total_bytes
from tpumem import cost, profile, shape, size
from tpumem.model import GiB, MiB, duration

QUESTIONS, ANSWERS = (
    dict(enumerate(re.split(r"^\d+\. ", part, flags=re.M)[1:], 1))
    for part in (ROOT / "course/exam.md").read_text(encoding="utf-8").split("## Answers")
)


def stated(number):
    """The numbers in a question's prose, in their order."""
    prose = re.sub(r"`[^`]*`|question \d+|v3-8|ZeRO-1", "", QUESTIONS[number])
    return [float(n.replace(",", "")) for n in re.findall(r"\d[\d,]*(?:\.\d+)?", prose)]


def shapes(number):
    return [shape(text) for text in re.findall(r"`(f32\[[^`]*)`", QUESTIONS[number])]


def state():
    millions, cores = stated(1)
    weights = jax.ShapeDtypeStruct((int(millions * 1e6 / cores),), "float32")
    averages = jax.eval_shape(optax.adam(1e-3).init, weights)
    return [size(sum(4 * x.size for x in jax.tree.leaves((weights, averages))))]


def logits():
    batch, sequence, words, cores, chunk = stated(2)
    return [size(4 * n * sequence * words / cores) for n in (batch, chunk)]


def padding():
    (given,) = shapes(4)
    best = min((replace(given, layout=p) for p in permutations(range(3))), key=lambda s: s.bytes)
    return [size(given.bytes), f"{{{','.join(map(str, best.layout))}}}", size(best.bytes)]


def donation():
    kept, temporaries = stated(5)
    return [size((copies * kept + temporaries) * GiB) for copies in (2, 1)]


def checkpoints():
    blocks, residuals, inputs = stated(6)
    return [size(blocks * residuals * MiB), size((blocks * inputs + residuals - inputs) * MiB)]


def all_reduce():
    """JAX itself partitions the product, for CPU devices."""
    mesh = Mesh(np.reshape(jax.devices(), [int(n) for n in stated(7)]), ("data", "model"))
    arguments = [
        jax.ShapeDtypeStruct(x.dims, "float32", sharding=NamedSharding(mesh, spec))
        for x, spec in zip(shapes(7), [P("data", "model"), P("model", None)], strict=True)
    ]
    text = jax.jit(jax.numpy.matmul).lower(*arguments).compile().as_text()
    groups = ", ".join(f"{{{','.join(map(str, row))}}}" for row in mesh.device_ids)
    return [groups, *re.findall(r"(f32\[[\d,]*\])\S* all-reduce\(", text)]


def least_time():
    tokens, hidden, words, trillions = stated(9)
    return [duration(n * 2 * tokens * hidden * words / 8 / trillions / 1e12) for n in (3, 4)]


def splits():
    tokens, hidden, words, _ = stated(9)
    return [size(4 * tokens * hidden * words / split) for split in (hidden, words, tokens)]


def largest_batch():
    low, few, high, many, capacity = stated(11)
    return [str(math.floor(few + (capacity - low) * (many - few) / (high - low)))]


def floors():
    (billions,) = stated(13)
    weights = jax.ShapeDtypeStruct((int(billions * 1e6), 1000), "float32")
    moments = [jax.eval_shape(optax.adam(1, mu_dtype=t).init, weights) for t in (None, "bfloat16")]
    return [size(total_bytes((weights, weights, each))) for each in (moments[0], *moments)]


def analysis():
    arguments, outputs, alias, temporaries = stated(14)
    return [size((arguments + outputs - n + temporaries) * GiB) for n in (alias, outputs)]


def policies():
    """JAX itself says what is saved, and the compiler counts the FLOPs."""
    layers, hidden, mlp, tokens = map(int, stated(15))
    sizes = (layers, hidden, mlp), (layers, hidden, mlp), (layers, mlp, hidden), (tokens, hidden)
    *weights, x = (jax.ShapeDtypeStruct(dims, "bfloat16") for dims in sizes)

    def layer(x, w):
        return (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2], None

    def stack(policy):
        return lambda w, x: jax.lax.scan(jax.checkpoint(layer, policy=policy), x, w)[0].sum()

    def flops(policy):
        gradient = jax.value_and_grad(stack(policy))
        return cost(profile(gradient, weights, x, device="cpu")).flops

    inputs, products = None, jax.checkpoint_policies.dots_saveable
    kept = [size(total_bytes(saved(stack(each), weights, x))) for each in (inputs, products)]
    return [kept[0], f"{flops(inputs) / flops(products):.2f}×", kept[1]]


def means():
    few, low, many, high = stated(16)
    return [f"{np.average([low, high], weights=w):.1f}" for w in ([few, many], None)]


def scores():
    sequence, heads, block = stated(17)
    return [size(4 * heads * queries * sequence) for queries in (sequence, block)]


def cache():
    *lengths, room = stated(18)
    each = 2 * 2 * math.prod(lengths)
    return [size(each), str(int(room * GiB / each))]


def strategies():
    billions, devices = stated(19)
    weights = 4e9 * billions
    held = [size(weights * (whole + (4 - whole) / devices)) for whole in (2, 0)]
    return held + [size(n * weights * (devices - 1) / devices) for n in (2, 3)]


def adapter():
    rows, columns, rank = map(int, stated(20))
    lora = nnx.eval_shape(lambda: nnx.LoRA(rows, rank, columns, rngs=nnx.Rngs(0)))
    return [f"{total_bytes(lora) // 4:,}"]


WORKED = {
    1: state,
    2: logits,
    3: list,
    4: padding,
    5: donation,
    6: checkpoints,
    7: all_reduce,
    8: lambda: logits()[:1],
    9: least_time,
    10: splits,
    11: largest_batch,
    12: lambda: [size(recorded("gpt_unstacked").peak_bytes)],
    13: floors,
    14: analysis,
    15: policies,
    16: means,
    17: scores,
    18: cache,
    19: strategies,
    20: adapter,
}


@pytest.mark.parametrize("number", QUESTIONS)
def test_the_figures_of_an_answer(number):
    assert re.findall(r"\*\*(.*?)\.?\*\*", ANSWERS[number]) == WORKED[number]()


def test_the_question_on_the_gpt_quotes_the_compiler():
    step, (peak, spike, times, predicted) = recorded("gpt"), stated(12)
    compiled = [step.peak_bytes / GiB, step.peak_buffers[0].bytes / GiB]
    assert [peak, spike] == pytest.approx(compiled, abs=0.005)
    assert predicted == round(peak - spike + spike / times, 2)
