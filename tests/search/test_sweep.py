import json
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tpumem
from tpucourse import recorded
from tpumem.compiler import compiling
from tpumem.model import find_device
from tpumem.run.equivalence import Checker, mismatch

HOSTILE = "_<b>$x^$</b>"
RNG = np.random.default_rng(0)
SMALL = RNG.standard_normal((8, 16), "float32"), RNG.standard_normal((16, 32), "float32")


def loss(x, w):
    return jax.nn.logsumexp(x @ w, axis=-1).sum()


def wrong_gradient(x, w):
    return loss(x, jax.lax.stop_gradient(w))


def described(mesh):
    return (
        jax.ShapeDtypeStruct((4096, 256), "float32", sharding=NamedSharding(mesh, P(None, "a"))),
        jax.ShapeDtypeStruct((256, 4096), "float32", sharding=NamedSharding(mesh, P("a", "b"))),
    )


@pytest.fixture(scope="module")
def mesh():
    return tpumem.mesh("cpu-8", a=2, b=4)


def swept(mesh):
    def by_hand(x, w):  # names the mesh to compile for, and is still run on JAX's own devices
        def logits(x, w):
            return jax.lax.psum(x @ w, "a")

        specs = {"in_specs": (P(None, "a"), P("a", "b")), "out_specs": P(None, "b")}
        return jax.nn.logsumexp(jax.shard_map(logits, mesh=mesh, **specs)(x, w), axis=-1).sum()

    variants = {
        "by hand": by_hand,
        "plain": loss,
        "cheat": wrong_gradient,
        HOSTILE: lambda x, w: w @ w,
    }
    return tpumem.sweep(variants, *described(mesh), grad=(0, 1), check=SMALL, reference="plain")


@pytest.fixture(scope="module")
def result(mesh):
    return swept(mesh)


@pytest.fixture(scope="module")
def timed(result):
    """The same rows, with recorded profiles that have cycles. The cheat's is the quickest."""
    profiles = [recorded(name) for name in ("head_chunk_1", "head_checkpoint", "head")]
    profiles.sort(key=lambda profile: -tpumem.cost(profile).seconds)
    pairs = zip(result.rows[:3], profiles, strict=True)
    rows = [replace(row, profile=profile, cost=tpumem.cost(profile)) for row, profile in pairs]
    return replace(result, rows=(*rows, result.rows[3]))


@pytest.mark.tpu("cycles")
def test_a_sweep_for_a_tpu_is_checked_timed_and_cached(monkeypatch):
    mesh = tpumem.mesh("v3-8", a=2, b=4)
    result = swept(mesh)
    assert [row.equal for row in result] == [True, True, False, None]
    assert result["cheat"].seconds < result.best().seconds
    monkeypatch.setattr(compiling, "compile_job", None)
    alone = tpumem.profile(jax.value_and_grad(loss, (0, 1)), *described(mesh))
    assert result["plain"].profile.peak_bytes == alone.peak_bytes
    assert result["plain"].seconds == tpumem.cost(alone).seconds > 0


def test_rows_follow_the_reference_and_say_whether_they_agree(result):
    assert [(row.name, row.equal) for row in result] == [
        ("plain", True),
        ("by hand", True),
        ("cheat", False),
        (HOSTILE, None),
    ]
    assert "result[1][1] is off by" in result["cheat"].remark
    assert result[HOSTILE].error.startswith("TypeError: dot_general")


def test_a_row_is_what_profile_and_cost_give_and_is_cached(result, mesh, monkeypatch):
    monkeypatch.setattr(compiling, "compile_job", None)
    alone = tpumem.profile(jax.value_and_grad(loss, (0, 1)), *described(mesh))
    record = json.loads(json.dumps(result.records()))[0]
    assert record["peak_bytes"] == alone.peak_bytes
    assert (record["flops"], record["seconds"]) == (tpumem.cost(alone).flops, None)


def test_the_best_is_never_one_that_differs(timed):
    assert timed["cheat"].seconds < timed.best().seconds
    assert timed.best().name == "by hand"
    assert timed.records()[0]["seconds"] == timed["plain"].cost.seconds > 0
    assert timed.best(budget=1) is None


def test_without_cycles_variants_are_ranked_by_work(result):
    work = {row.name: row.cost.roofline() for row in result if row.cost}
    assert min(work, key=work.get) == "cheat"
    assert result.best().name == min(("plain", "by hand"), key=work.get)
    assert result.best(budget=1) is None
    text = str(result)
    assert text.splitlines()[0].split()[:4] == ["variant", "peak", "temporaries", "GFLOPs"]
    assert "1.00×" in text.splitlines()[3] and "ranked by work" in text
    assert "cpu-8: memory compiled." in text and "Mcycles" not in text
    assert text.count("The CPU's compiler made this plan") == 1


def test_tables_label_their_figures_and_keep_names_as_text(timed):
    text, html = str(timed), timed._repr_html_()
    assert "v3-8: memory compiled; cycles and time estimated" in text
    assert "DIFFERENT" in text.splitlines()[3] and "failed" in text.splitlines()[4]
    assert "<b>" not in html and "&lt;b&gt;" in html


def test_the_plot_has_a_point_for_each_variant_that_compiled(timed):
    figure = timed.plot("temp_bytes", budget=2**20)
    figure.draw_without_rendering()
    (ax,) = figure.axes
    points = [line.get_xydata().tolist() for line in ax.lines[: len(timed)]]
    drawn = [[[row.seconds * 1e3, row.profile.temp_bytes / 2**30]] for row in timed.rows[:3]]
    assert points == [*drawn, []]
    assert ax.get_legend().get_texts()[3].get_text().endswith("failed")


def test_a_grid_of_memory_only_compiles():
    def build(rows, dtype):
        return jnp.tanh, jax.ShapeDtypeStruct((2**20 // rows * rows**2, 1024), dtype)

    grid = {"rows": [0, 1, 3], "dtype": ["float32"]}
    device = replace(find_device("cpu"), capacity_bytes=16 * 2**30)
    result = tpumem.sweep(build, grid=grid, device=device, cycles=False)
    assert [(r["rows"], r["fits"]) for r in result.records()] == [(0, None), (1, True), (3, False)]
    assert result["rows=0, dtype=float32"].error.startswith("ZeroDivisionError")
    assert [round(bar.get_width()) for bar in result.plot().axes[0].patches] == [0, 8, 24]


def test_a_compile_that_fails_is_a_row(mesh):
    result = tpumem.sweep({"slow": loss}, *described(mesh), timeout=0.01, cache=False)
    assert "stopped after" in result["slow"].error
    with pytest.raises(tpumem.TpumemError, match="nothing to plot"):
        result.plot()


def test_the_check_can_use_more_devices_than_jax_started_with():
    mesh = tpumem.mesh("cpu-16", a=4, b=4)
    checker, program = Checker(SMALL, None), (described(mesh), tuple(mesh.shape.items()))
    assert checker.difference(loss, *program, is_reference=True) is None
    found = checker.difference(lambda *a: loss(*a) + 1, *program, is_reference=False)
    assert "off by" in found.text


def test_the_check_takes_keys_static_arguments_and_donation():
    step = jax.jit(
        lambda n, x, key: (x + jax.random.normal(key, (n,)), jax.random.split(key)),
        static_argnums=0,
        donate_argnums=1,
    )
    small = 4, jnp.ones(4), jax.random.key(0)
    checker = Checker(small, None)
    assert checker.difference(step, small, (), is_reference=True) is None
    assert checker.difference(step, small, (), is_reference=False) is None


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.float32([1, 2.00001]), None),
        (np.float32([1, 2.01]), "off by 0.01"),
        (np.float32([1, np.nan]), "not finite"),
        (np.float32([[1, 2]]), "has shape (1, 2)"),
        ((np.float32([1, 2]),), "different structure"),
        (np.array([1, 2.01], jnp.bfloat16), None),
    ],
)
def test_what_counts_as_different(result, message):
    found = mismatch(result, np.float32([1, 2]), None)
    assert found is None if message is None else message in found.text


@pytest.mark.parametrize(
    ("variants", "options", "message"),
    [
        ({}, {}, "no variants"),
        (loss, {}, "or a function and grid="),
        ({"a": loss}, {"grid": {"n": [1]}}, "first argument is a function"),
        (loss, {"grid": {"n": 4}}, "list of values"),
        (loss, {"grid": {"n": [1, 1]}}, "both named 'n=1'"),
        ({"a": loss}, {"reference": "b"}, "not one of a"),
        ({"a": loss}, {"device": "v9"}, "unknown device"),
        ({"a": loss}, {"workers": 0}, "workers=0"),
        ({"a": loss}, {"check": [jax.ShapeDtypeStruct((), "float32")]}, "needs arrays"),
    ],
)
def test_bad_input(variants, options, message):
    with pytest.raises(tpumem.TpumemError, match=message):
        tpumem.sweep(variants, **options)


def test_an_interrupted_sweep_leaves_no_compiler_running(monkeypatch):
    def compilers():
        children = psutil.Process().children()
        return [child for child in children if "tpumem.compiler.worker" in child.cmdline()]

    def interrupt(*_, **__):
        while not compilers():
            time.sleep(0.01)
        raise KeyboardInterrupt

    def slow(x):
        for _ in range(200):
            x = jax.nn.softmax(x @ x)
        return x

    monkeypatch.setattr("tpumem.search.sweep.wait", interrupt)
    x = jax.ShapeDtypeStruct((2048, 2048), "float32")
    with pytest.raises(KeyboardInterrupt):
        tpumem.sweep({"slow": slow}, x, device="cpu", cache=False)
    assert compilers() == []


def test_the_worst_difference_is_the_one_reported():
    reference = np.float32([1, 2]), np.float32([10, 20])
    found = mismatch((np.float32([1, 2.02]), np.float32([10, 25])), reference, None)
    assert found.share == pytest.approx(0.25) and "result[1] is off by 5," in found.text


def test_a_module_is_compared_by_its_state_after_the_call_whichever_jit_is_around_it():
    nnx = pytest.importorskip("flax.nnx")

    def normalize(module, x):
        return module(x)

    variants = {
        "plain": normalize,
        "jitted": nnx.jit(normalize),
        "updated twice": lambda module, x: [module(x), module(x)][0],
    }
    for layer in (nnx.LayerNorm, nnx.BatchNorm):
        arguments = layer(16, rngs=nnx.Rngs(0)), SMALL[0]
        text = str(tpumem.sweep(variants, *arguments, device="cpu", check=arguments))
        assert text.count("DIFFERENT") == text.count("after the call") == (layer is nnx.BatchNorm)
