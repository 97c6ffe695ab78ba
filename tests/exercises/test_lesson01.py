import numpy as np

import tpumem
from tests.exercises import heads
from tests.exercises.answers import assert_verdict, cases, right
from tpucourse import head

AXES = (0, None, 0)
ANSWERS = {
    "headroom": [
        (lambda run: run.capacity_bytes - np.max(run.curve), "correct", "Only the peak"),
        (lambda run: (run.capacity_bytes - run.peak_bytes) / 2**30, "wrong", "in GiB"),
        (lambda run: run.capacity_bytes - run.temp_bytes, "wrong", "leaves out the weights"),
        (lambda run: round((run.capacity_bytes - run.peak_bytes) / 2**30, 1), "wrong", "in GiB"),
        (lambda run: run, "error", "a Profile is not a number"),
    ],
    "spikiness": [
        (lambda run: round(max(run.curve) / np.median(run.curve), 2), "correct", "idle"),
        (lambda run: run.peak_bytes / np.mean(run.curve), "wrong", "Use the median"),
        (lambda run: [1, 2], "wrong", "asks for one number"),
        (lambda run: "2.5", "wrong", "is text"),
        (lambda run: round(max(run.curve) / np.median(run.curve), 1), "wrong", "rounded too far"),
    ],
    "largest-buffer": [
        (lambda run: np.array(run.peak_buffers[0].shape.dims), "correct", "logits"),
        (lambda run: run.live_at(0)[0].shape.dims, "wrong", "at the start"),
        (lambda run: run.peak_buffers[0].shape, "wrong", "only its sizes"),
        (lambda run: (32, 2048, 1, 12608), "wrong", "other sizes"),
        (
            lambda run: (*run.peak_buffers[0].shape.dims[:3], 7),
            "wrong",
            "the third part, but the fourth part is not the right value",
        ),
    ],
    "two-at-a-time": [
        (tpumem.unstack(lambda *a: head.loss(*a)[None], AXES, 2), "wrong", "has shape (1,)"),
        (
            lambda h, w, t: tpumem.unstack(lambda h, t: head.loss(h, w, t), chunk=2)(h, t),
            "correct",
            "",
        ),
        (tpumem.unstack(head.loss, AXES, chunk=2, reduce="mean"), "wrong", "Use 'sum' for it"),
        (tpumem.unstack(head.loss, AXES, 2, "mean", check=False), "wrong", "times the"),
        (tpumem.unstack(head.loss, chunk=2), "error", "unstack"),
        (tpumem.unstack(head.loss, AXES, chunk=16), "over budget", "logits of 16 whole examples"),
        (heads.unstacked, "wrong", "two examples at a time, and it takes 1."),
    ],
}
MORE_ANSWERS = {
    "two-at-a-time": [
        *right(
            lambda *a: heads.each(*a, batch_size=2).sum(),
            heads.in_tiles(4096),
            lambda *a: heads.library_shards(*a, tile=4096),
        ),
        (tpumem.unstack(head.loss, AXES, chunk=4), "wrong", "it takes 4."),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
