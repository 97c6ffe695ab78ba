import jax

import tpumem
from tests.exercises.answers import assert_verdict, cases
from tpucourse import listener

AXES = (None, 0, 0)
lean_output = tpumem.unstack(listener.transcript_loss, AXES, batch_shards=8)


def counted(layers, frames):
    @jax.checkpoint
    def one(x, i):
        return listener.block(x, jax.tree.map(lambda w: w[i], layers)), None

    return jax.lax.scan(one, frames, jax.numpy.arange(layers["up"].shape[0]))[0]


def lean_encode(layers, frames):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (listener.block(x, w), None)), frames, layers)[
        0
    ]


def step(encode=lean_encode, output=lean_output, donate=(0,)):
    def run(state, frames, words):
        def loss(params):
            return output(params["out"], encode(params["layers"], frames), words)

        value, grads = jax.value_and_grad(loss)(state["params"])
        return listener.descend(state, grads), value

    return jax.jit(run, donate_argnums=donate)


def from_the_loop(run):
    return [b.bytes for b in run.peak_buffers if b.kind == "temporary" and b.shape.dims[3:]]


ANSWERS = {
    "saved-by-layers": [
        (lambda run: float(sum(from_the_loop(run))), "correct", "checkpoint"),
        (lambda run: max(from_the_loop(run)), "wrong", "keeps several"),
        (lambda run: run.temp_bytes, "wrong", "every temporary"),
    ],
    "lean-encoder": [
        (counted, "correct", "temporaries"),
        (jax.checkpoint(listener.encode), "over budget", "inside of every layer is kept"),
        (lambda layers, x: lean_encode(jax.lax.stop_gradient(layers), x), "wrong", "is zero"),
    ],
    "lean-transcript": [
        (
            lambda out, heard, words: tpumem.tiled_cross_entropy(
                heard, out, words, reduce="sum", batch_shards=8
            ),
            "correct",
            "temporaries",
        ),
        (tpumem.unstack(listener.transcript_loss, AXES), "over budget", "gathers the batch"),
        (listener.transcript_loss, "over budget", "scores of many examples"),
    ],
    "under-budget": [
        (step(donate=(0, 1)), "correct", "peak"),
        (step(donate=()), "over budget", "old state and the new state"),
        (step(encode=listener.encode), "over budget", "inside of every layer"),
        (step(output=listener.transcript_loss), "over budget", "scores of many examples"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
