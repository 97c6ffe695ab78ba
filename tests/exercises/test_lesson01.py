import numpy as np

import tpumem
from tests.exercises.answers import assert_verdict, cases
from tpucourse import head

AXES = (0, None, 0)
ANSWERS = {
    "headroom": [
        (lambda run: run.capacity_bytes - np.max(run.curve), "correct", "Only the peak"),
        (lambda run: (run.capacity_bytes - run.peak_bytes) / 2**30, "wrong", "in GiB"),
        (lambda run: run.capacity_bytes - run.temp_bytes, "wrong", "leaves out the weights"),
        (lambda run: run, "error", "a Profile is not a number"),
    ],
    "spikiness": [
        (lambda run: round(max(run.curve) / np.median(run.curve), 2), "correct", "idle"),
        (lambda run: run.peak_bytes / np.mean(run.curve), "wrong", "Use the median"),
        (lambda run: "very", "wrong", "should be one number"),
    ],
    "largest-buffer": [
        (lambda run: np.array(run.peak_buffers[0].shape.dims), "correct", "logits"),
        (lambda run: run.live_at(0)[0].shape.dims, "wrong", "at the start"),
        (lambda run: run.peak_buffers[0].shape, "wrong", "only its sizes"),
        (lambda run: (32, 2048, 1, 12608), "wrong", "other sizes"),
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
        (tpumem.unstack(head.loss, AXES, chunk=8), "over budget", "too thick"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
