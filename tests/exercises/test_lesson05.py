import numpy as np
from jax.lax import with_sharding_constraint as constrain
from jax.sharding import PartitionSpec as P

import tpumem
from tests.exercises import heads
from tests.exercises.answers import assert_verdict, cases, right
from tpucourse import head


def sizes(mystery, shards):
    batch, sequence, _, words = mystery.peak_buffers[0].shape.dims
    return {"vocab": words * shards, "sequence": sequence, "batch": batch}


def groups_from_mesh(mystery, axis):
    axes = dict(mystery.mesh)
    grid = np.arange(mystery.device.count).reshape(tuple(axes.values()))
    return np.moveaxis(grid, list(axes).index(axis), -1)[::-1]


def sized(mystery, groups):
    return groups, mystery.peak_buffers[0].bytes


def traffic(mystery, counted):
    return sum(c.bytes for c in tpumem.diagnose(mystery).collectives if counted(c))


ANSWERS = {
    "name-the-axes": [
        (lambda m: sizes(m, m.device.count // 2), "correct", "one core's share"),
        (lambda m: sizes(m, 1), "wrong", "multiply"),
        (lambda m: sizes(m, m.device.count), "wrong", "not over every core"),
    ],
    "spike-cores": [
        (lambda m: sized(m, groups_from_mesh(m, "hidden")), "correct", "hidden axis"),
        (lambda m: sized(m, groups_from_mesh(m, "vocab")), "wrong", "along the vocab axis"),
        (lambda m: sized(m, m.peak_buffers[0].shape.layout), "wrong", "That is the layout"),
        (
            lambda m: (groups_from_mesh(m, "hidden"), 4),
            "wrong",
            "right in the first part, but the second part is not",
        ),
        (lambda m: 4, "wrong", "a list of groups"),
    ],
    "vocab-traffic": [
        (lambda m: traffic(m, lambda c: c.group_size > 2), "correct", "gradient"),
        (lambda m: traffic(m, lambda c: True), "wrong", "every collective"),
        (lambda m: traffic(m, lambda c: c.group_size == 2), "wrong", "the hidden axis"),
    ],
    "no-cross-replica-sum": [
        (lambda h, w, t: head.loss(h, constrain(w, P(None, "vocab")), t), "correct", "traffic"),
        (head.loss, "over budget", "still summed over the hidden axis"),
        (tpumem.unstack(head.loss, (0, None, 0)), "over budget", "still summed"),
    ],
}
MORE_ANSWERS = {
    "no-cross-replica-sum": right(
        heads.batch_in_shard_map,
        lambda *a: tpumem.vocab_parallel_cross_entropy(*a, batch_axis="hidden", reduce="sum"),
        lambda h, w, t: heads.unstacked(constrain(h, P()), constrain(w, P(None, "vocab")), t),
    ),
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
