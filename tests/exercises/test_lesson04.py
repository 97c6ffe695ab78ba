import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import tpumem
from tests.exercises.answers import Fitted, assert_verdict, cases, right
from tpucourse import exercises

ROWS = P("devices")


def replay(program, free=True):
    live, peak = {}, 0
    for i, (name, _, mib) in enumerate(program):
        live[name] = mib
        peak = max(peak, sum(live.values()))
        wanted = "".join(reads for _, reads, _ in program[i + 1 :])
        live = {name: mib for name, mib in live.items() if name in wanted or not free}
    return peak


def scanned(x, ws, readouts):
    def one(carry, layer):
        x = jnp.tanh(carry[0] @ layer[0])
        return (x, carry[1] + x @ layer[1]), None

    return jax.lax.scan(one, (x, jnp.zeros((x.shape[0], 128))), (ws, readouts))[0][1]


def stacked(x, ws, readouts):
    outputs = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w),) * 2, x, ws)[1]
    return jnp.einsum("ltd,ldo->to", outputs, readouts)


def side_by_side(x, ws, readouts):
    return sum(jnp.tanh(x @ w) @ readout for w, readout in zip(ws, readouts, strict=True))


def update(weights, grads, momentum, average):
    momentum = 0.9 * momentum + grads
    weights = weights - 0.1 * momentum
    return weights, momentum, 0.9 * average + 0.1 * weights


def block(x, up, down):
    return x + jnp.tanh(x @ up) @ down


def network(block):
    def loss(ups, downs, x):
        for up, down in zip(ups, downs, strict=True):
            x = block(x, up, down)
        return (x**2).mean()

    return loss


def scanned_network(ups, downs, x):
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (block(x, *w), None)), x, (ups, downs))
    return (x**2).mean()


def running_total(x, ws, readouts):
    total = 0
    for w, readout in zip(ws, readouts, strict=True):
        x = jnp.tanh(x @ w)
        total = total + x @ readout
    return total


def by_tokens(x, ws, readouts):
    slices = jax.lax.map(lambda x: stacked(x, ws, readouts), x.reshape(-1, 2048, x.shape[1]))
    return slices.reshape(-1, 128)


donating = jax.jit(update, donate_argnums=(0, 2, 3))


def network_by_tokens(ups, downs, x):
    return tpumem.unstack(network(block), (None, None, 0), 4096, "mean")(ups, downs, x)


ANSWERS = {
    "peak-on-paper": [
        (replay, "correct", "every position"),
        (lambda program: replay(program, free=False), "wrong", "keeps everything"),
        (lambda program: max(op[2] for op in program), "wrong", "largest buffer"),
    ],
    "flatten-a-tower": [
        (scanned, "correct", "temporaries"),
        (stacked, "over budget", "gathered in one array"),
        (side_by_side, "wrong", "is off by"),
    ],
    "donate": [
        (jax.jit(update, donate_argnames=("weights", "momentum", "average")), "correct", "peak"),
        (jax.jit(update, donate_argnums=0), "over budget", "for 2 of the three results"),
        (jax.jit(update), "over budget", "No argument is donated"),
    ],
    "checkpoint-blocks": [
        (scanned_network, "correct", "temporaries"),
        (jax.checkpoint(network(block)), "over budget", "checkpoint is around all of them"),
        (
            network(lambda x, up, down: block(x, jax.lax.stop_gradient(up), down)),
            "wrong",
            "`ups` is zero",
        ),
    ],
}
MORE_ANSWERS = {
    "flatten-a-tower": right(
        running_total,
        by_tokens,
        Fitted(stacked, 500 * 2**20),
        jax.shard_map(running_total, in_specs=(ROWS, P(), P()), out_specs=ROWS),
    ),
    "donate": right(
        lambda *arrays: donating(*arrays),
        jax.jit(update, donate_argnums=(0, 1, 2)),
        jax.jit(jax.vmap(update), donate_argnums=(0, 2, 3)),
    ),
    "checkpoint-blocks": [
        *right(network(jax.checkpoint(block)), network_by_tokens),
        (network(block), "over budget", "Nothing is under a `jax.checkpoint`"),
        (
            network(lambda x, up, down: x + jax.checkpoint(jnp.tanh)(x @ up) @ down),
            "over budget",
            "outside your checkpoint, or are its inputs",
        ),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)


def test_variants_differ_and_a_replay_gives_each_answer():
    question = exercises.find("peak-on-paper")
    drawn = [question.given(str(variant)) for variant in range(200)]
    assert len({replay(program) for program in drawn}) > 140
    for program in drawn:
        assert question.expected(program) == replay(program)
