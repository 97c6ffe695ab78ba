"""Exercises of lesson 5, The CrossReplicaSum spike."""

from functools import cache
from typing import Any

import jax

from tpucourse.exercises.definition import Question, Sizes, seeded_rng
from tpucourse.exercises.tasks import busiest, head_task, logits_bytes
from tpucourse.models import head
from tpumem.compiler.meshes import mesh
from tpumem.compiler.profiling import profile
from tpumem.cost.collectives import Collective, collectives
from tpumem.model import Profile

LESSON = "05_cross_replica_sum"

_MESHES = [
    ("v3-8", {"vocab": 4, "hidden": 2}),
    ("v3-32", {"hidden": 2, "vocab": 16}),
    ("v3-32", {"vocab": 16, "hidden": 2}),
    ("v5e-16", {"hidden": 2, "vocab": 8}),
    ("v5e-16", {"vocab": 8, "hidden": 2}),
]


@cache
def _mystery(variant: str) -> Profile:
    roll = seeded_rng(variant, LESSON)
    device, axes = roll.choice(_MESHES)
    arguments = head.shapes(
        mesh(device, **axes),
        batch=roll.randrange(16, 65, 8),
        sequence=roll.randrange(1024, 4097, 256),
        vocab=axes["vocab"] * roll.randrange(5000, 9000, 8),
    )
    return profile(jax.value_and_grad(head.loss, (0, 1)), *arguments, cycles=False)


def _logits(mystery: Any) -> tuple[int, ...]:
    return mystery.peak_buffers[0].shape.dims


def _model(mystery: Any, shards: int) -> dict[str, int]:
    batch, sequence, _, words = _logits(mystery)
    return {"batch": batch, "sequence": sequence, "vocab": words * shards}


def _spike_sum(mystery: Profile) -> Collective:
    return max(collectives(mystery), key=lambda c: c.bytes)


def _with_bytes(mystery: Profile, groups: Any) -> tuple[Any, int]:
    return groups, _spike_sum(mystery).bytes


def _in_order(answer: Any) -> list[Any]:
    groups, n_bytes = answer
    return [sorted(map(sorted, groups if isinstance(groups[0], list) else [groups])), n_bytes]


def _bytes_along(mystery: Profile, axis: str) -> list[int]:
    return [c.total_bytes for c in collectives(mystery) if c.mesh_axes == (axis,)]


def _still_summed(compiled: Profile, sizes: Sizes) -> str | None:
    most = busiest(compiled)
    if most.kind != "all-reduce" or most.mesh_axes != ("hidden",):
        return None
    if most.total_bytes < logits_bytes(sizes):
        return None
    return "The logits are still summed over the hidden axis: is an input split on it?"


EXERCISES = [
    Question(
        id="name-the-axes",
        title="From a shape to a model",
        answer="model_sizes",
        given=_mystery,
        expected=lambda mystery: _model(mystery, dict(mystery.mesh)["vocab"]),
        mistakes=lambda mystery: [
            (
                _model(mystery, 1),
                "That is one core's share of the words. A profile shows one core, so multiply "
                "by the number of shards.",
            ),
            (
                _model(mystery, mystery.device.count),
                "The words are split along the vocab axis of the mesh only, not over every core.",
            ),
            (_model(mystery, 4), "This mesh does not have four vocabulary shards: see `.mesh`."),
        ],
        form='a dict with the whole model\'s "batch", "sequence" and "vocab"',
        why="A shape in a profile is one core's share. The mesh tells you the rest.",
        hints=[
            "`mystery.peak_buffers[0].shape.dims` is (batch, sequence, 1, words on this core).",
            '`dict(mystery.mesh)["vocab"]` is the number of vocabulary shards.',
        ],
    ),
    Question(
        id="spike-cores",
        title="Who sums with whom?",
        answer="groups_and_bytes",
        given=_mystery,
        expected=lambda mystery: _with_bytes(mystery, _spike_sum(mystery).groups),
        mistakes=lambda mystery: [
            (
                _with_bytes(mystery, mystery.peak_buffers[0].shape.layout),
                "That is the layout: an order of axes in memory. It says nothing about cores.",
            ),
            (
                _with_bytes(mystery, [[0, 4], [1, 5], [2, 6], [3, 7]]),
                "Those are the pairs on the lesson's mesh. This program has another mesh.",
            ),
            *(
                (
                    _with_bytes(mystery, c.groups),
                    "Those cores sum along the vocab axis. The spike's sum is another.",
                )
                for c in collectives(mystery)
                if c.mesh_axes == ("vocab",)
            ),
        ],
        normalize=_in_order,
        form="a pair of a list of groups and a number of bytes, such as `[[0, 1], [2, 3]], 4096`",
        why="Each group is the cores that differ only in their place along the hidden axis.",
        hints=[
            "`tpumem.diagnose(mystery).spike.collective` is the sum that makes the spike.",
            "A collective's `.groups` are its replica groups, and `.bytes` is its size.",
        ],
    ),
    Question(
        id="vocab-traffic",
        title="The other sums",
        answer="vocab_bytes",
        given=_mystery,
        expected=lambda mystery: sum(_bytes_along(mystery, "vocab")),
        mistakes=lambda mystery: [
            (
                sum(c.total_bytes for c in collectives(mystery)),
                "That counts every collective. Leave out those along the hidden axis.",
            ),
            (sum(_bytes_along(mystery, "hidden")), "That is the hidden axis, with the spike."),
            (max(_bytes_along(mystery, "vocab")), "That is the largest of them. Add them all."),
        ],
        form="a whole number of bytes, added up over the collectives along the vocab axis",
        why="Nearly all of it is the gradient for `h`, which is far smaller than the logits.",
        hints=[
            "`tpumem.diagnose(mystery).collectives` lists them all.",
            'Add up `.bytes` of those whose `.mesh_axes` is `("vocab",)`.',
        ],
    ),
    head_task(
        id="no-cross-replica-sum",
        title="A head with no CrossReplicaSum of logits",
        answer="gathered_loss",
        memory=None,
        traffic=lambda sizes: logits_bytes(sizes) // 3,
        explain_traffic=_still_summed,
        hints=[
            "The sum is needed because a core has only half of the hidden axis. Give it all of "
            "that axis before the einsum.",
            "`with_sharding_constraint(h, P())` puts the whole of `h` on every core.",
            'Do likewise for `w`, but keep its words split: `P(None, "vocab", None)`.',
        ],
    ),
]
