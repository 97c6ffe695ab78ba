"""`--budget` and `--baseline`."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import tpumem
from tpucourse import recorded
from tpumem.cli import main

RELEASED = Path(__file__).parents[1] / "released" / "data"


@cache
def attention(tokens):
    def attend(q):
        return jax.nn.softmax(q @ q.T) @ q

    q = jax.ShapeDtypeStruct((tokens, 64), "float32")
    return tpumem.profile(jax.grad(lambda q: attend(q).var()), q, device="cpu")


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tpumem.save(attention(4096), "small.tpumem")
    tpumem.save(attention(8192), "large.tpumem")
    return lambda line: (main(["report", *line.split()]), *capsys.readouterr())


def test_a_budget_is_held_to_the_byte(report):
    needed = attention(4096).needed_bytes
    assert report(f"small.tpumem --budget {needed}")[0] == 0
    status, out, _ = report(f"small.tpumem --budget {needed - 1}B")
    assert status == 1 and "which is 1 B over the budget" in out


@pytest.mark.parametrize(
    ("text", "read"), [("1.5GiB", "1.50 GiB"), ("2g", "2.00 GiB"), ("2GB", "1.86 GiB")]
)
def test_units(report, text, read):
    assert f"within the budget of {read}" in report(f"small.tpumem --budget {text}")[1]


@pytest.mark.parametrize("option", ["--budget=12", "--budget=-1G", "--budget=nan", "--tolerance=x"])
def test_a_limit_that_cannot_be_meant_is_refused(report, option):
    with pytest.raises(SystemExit, match="2"):
        report(f"small.tpumem {option}")


@pytest.mark.parametrize("baseline", ["small.tpumem", "small.json"])
def test_growth_over_a_baseline_names_the_buffers(report, baseline):
    Path("small.json").write_text(report("small.tpumem --json")[1], encoding="utf-16")
    status, out, _ = report(f"small.tpumem --baseline {baseline} --json")
    assert (status, json.loads(out)["gate"]["grew"]) == (0, [])
    status, out, _ = report(f"large.tpumem --baseline {baseline}")
    grew, shrank = out.split("New or larger")[1].split("Gone or smaller")
    assert status == 1 and "[8192,8192] from test_gate.py" in grew and "[4096,4096]" in shrank
    assert report(f"large.tpumem --baseline {baseline} --tolerance 400%")[0] == 0
    assert report(f"large.tpumem --baseline {baseline} --tolerance 400 --budget 1MiB")[0] == 1


def test_json_from_the_released_version_is_a_baseline(report):
    status, out, _ = report(f"{RELEASED / 'head.tpumem'} --baseline {RELEASED / 'report.json'}")
    assert status == 0 and "within the baseline" in out


def test_what_has_no_peak_never_passes(report):
    Path("error.txt").write_text("Attempting to allocate 2.00G. That was not possible.")
    assert report("error.txt --budget 99GiB")[0] == 1
    tpumem.save(recorded("head"), "tpu.tpumem")  # the error is a TPU's
    status, _, err = report("tpu.tpumem --baseline error.txt")
    assert status == 2 and "the baseline does not give its peak" in err
    assert report("small.tpumem --baseline absent")[0] == 2


def test_a_baseline_is_never_written_over(report):
    status, _, err = report("large.tpumem --baseline small.tpumem --save small.tpumem")
    assert status == 2 and "this would change" in err


@pytest.mark.pinned
@pytest.mark.tpu("plan")
def test_rematerialization_is_reported_wherever_the_peak_is_trusted(report):
    def build(rows):
        def loss(weights, x):
            for w in weights:
                x = x + jnp.tanh(jnp.tanh(x @ w) @ w.T)
            return x.var()

        weights = [jax.ShapeDtypeStruct((256, 2048), "float32")] * 8
        return jax.grad(loss), weights, jax.ShapeDtypeStruct((rows * 1024, 256), "float32")

    found = tpumem.largest(build, device="v2-8", candidates=[16, 128])
    roomy, squeezed = (trial.profile for trial in found.tried)
    assert squeezed.fits and squeezed.peak_bytes < 7 * roomy.peak_bytes
    assert "rematerialized" not in str(tpumem.diagnose(roomy))
    assert "XLA has rematerialized" in str(tpumem.diagnose(squeezed))
    assert "XLA has rematerialized" in str(found)
    tpumem.save(squeezed, "squeezed.tpumem")
    assert "may hide growth" in report("squeezed.tpumem --budget 8GiB --json")[2]


def test_a_missed_budget_brings_the_remedies_that_cost_more(report):
    def step(weights, state, x):
        gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(weights)
        updates, state = optax.adam(1e-3).update(gradient, state)
        return weights + updates, state

    weights, x = (jax.ShapeDtypeStruct((rows, 8192), "float32") for rows in (8192, 64))
    state = jax.eval_shape(optax.adam(1e-3).init, weights)
    profile = tpumem.profile(jax.jit(step, donate_argnums=(0, 1)), weights, state, x, device="cpu")
    tpumem.save(profile, "adam.tpumem")
    for options in ("", "--json"):
        assert "adafactor" not in report(f"adam.tpumem {options}")[1]
        assert "adafactor" in report(f"adam.tpumem --budget 512MiB {options}")[1]
    assert "adafactor" in str(tpumem.diagnose(profile, budget=2**29))
    with pytest.raises(tpumem.TpumemError, match="number of bytes"):
        tpumem.diagnose(profile, budget="1GiB")
