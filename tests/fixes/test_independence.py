"""`unstack` warns when its result differs from the function's, and only then."""

import inspect
import warnings
from contextlib import nullcontext
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tpumem
from tpumem import UnstackWarning
from tpumem.fixes import tiled_cross_entropy, unstack, vocab_parallel_cross_entropy

pytestmark = pytest.mark.usefixtures("quick_cpu_compiles")

# Every axis has the batch's size, so that nothing can be told from sizes alone.
N = 6
_rng = np.random.default_rng(0)
X, W = (_rng.standard_normal(shape, np.float32) for shape in [(N, N, N), (N, N)])
Y, KEY = _rng.integers(N, size=(N, N), dtype=np.int32), jax.random.key(0)
LABELS = jnp.asarray(W)


def mesh(**axes):
    devices = np.array(jax.devices()[: np.prod(list(axes.values()))]).reshape(*axes.values())
    return Mesh(devices, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def entropy(x, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ W, y)


def layers(x, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w), h.sum(-1))), x, X)[0]


def recurrent(x, start):
    def cell(h, step):
        return (jnp.tanh(h @ W + step),) * 2

    return lax.scan(cell, start, x.swapaxes(0, 1))[1]


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def picked(x, y, arange):
    return x[:, 0][arange(len(x)), y[:, 0]]


def by_expert(x, y):
    order = jnp.argsort(y.reshape(-1))
    return jnp.tanh(x.reshape(-1, N)[order])[jnp.argsort(order)].reshape(x.shape)


def own_keys(x, y):
    keys = jax.vmap(lambda seed: jax.random.fold_in(KEY, seed))(y[:, 0])
    return x * jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (N, N)))(keys)


def on_devices(x):
    local = jax.shard_map(
        lambda x: lax.psum(x @ W[:3], "model"),
        mesh=mesh(model=2),
        in_specs=P(None, None, "model"),
        out_specs=P(),
    )
    return local(x)


def pooled(x):
    features = lax.conv(x[:, None], X[:2, None, :3, :3], (1, 1), "SAME")
    return lax.reduce_window(features, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


# Functions that keep the examples apart, and that the rules follow to the end.
FOLLOWED = {
    "cross-entropy": entropy,
    "one_hot": lambda x, y: optax.softmax_cross_entropy(x, jax.nn.one_hot(y, N)),
    "take_along_axis": lambda x, y: jnp.take_along_axis(x, y[..., None], -1),
    "arange as an index": lambda x, y: picked(x, y, jnp.arange),
    "embedding": lambda x, y: LABELS[y] * x + jnp.take(W, y, axis=0),
    "positions": lambda x, y: x + LABELS[jnp.arange(N)] + jnp.arange(N)[:, None],
    "tiled token": lambda x, y: jnp.concatenate([jnp.tile(W[:1], (len(x), 1, 1)), x], 1),
    "layer norm": lambda x, y: jax.nn.standardize(x) / x.std(-1, keepdims=True),
    "attention": lambda x, y: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "merge and split": lambda x, y: jnp.tanh(x.reshape(-1, N) @ W).reshape(len(x), 2, -1),
    "merge behind": lambda x, y: (x.swapaxes(0, 1).reshape(-1, N) @ W).reshape(N, -1, N).sum(0),
    "tiled over merged": lambda x, y: (x.reshape(-1, N) + jnp.tile(W, (len(x), 1))).reshape(
        x.shape
    ),
    "scan over layers": lambda x, y: layers(x),
    "remat": lambda x, y: layers(x, jax.checkpoint),
    "scan over time": lambda x, y: recurrent(x, jnp.zeros((len(x), N))).swapaxes(0, 1),
    "while": lambda x, y: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ W), (0, x)
    )[1],
    "cond": lambda x, y: lax.cond(LABELS[0, 0] > 0, jnp.sin, jnp.zeros_like, x),
    "vmap of cond": lambda x, y: jax.vmap(lambda r: lax.cond(r.sum() > 0, jnp.sin, jnp.cos, r))(x),
    "vmap of indexing": lambda x, y: jax.vmap(lambda r, i: r.at[i[0]].add(r[i[1]]))(x, y),
    "custom derivatives": lambda x, y: clipped(jax.nn.relu(x)),
    "sort and cumsum": lambda x, y: jnp.sort(x).cumsum(1)[:, ::-1, :2] + lax.top_k(x, 2)[0],
    "stack and pad": lambda x, y: jnp.pad(
        jnp.stack(jnp.split(x, 2, 1), -1), [(0, 0), *[(1, 1)] * 3]
    ),
    "a key for each example": own_keys,
    "one mask for all examples": lambda x, y: x * jax.random.bernoulli(KEY, 0.5, (1, N, N)),
    "convolution": lambda x, y: pooled(x),
    "sharding constraint": lambda x, y: lax.with_sharding_constraint(
        x, NamedSharding(mesh(model=2), P(None, "model"))
    ),
    "shard_map": lambda x, y: on_devices(x),
    "unused statistics": lambda x, y: (x, x - x.mean(0))[0],
    "huber and cosine": lambda x, y: optax.huber_loss(x).sum(-1) + optax.cosine_distance(x, x + 1),
    "focal": lambda x, y: optax.sigmoid_focal_loss(x[..., 0], y > 2),
}
# These keep the examples apart too, in ways that the rules follow only in part.
ALSO_RIGHT = {
    "numpy's arange": lambda x, y: picked(x, y, np.arange),
    "numpy's zeros": lambda x, y: recurrent(x, np.zeros((len(x), N), "f4")).swapaxes(0, 1),
    "scatter by arange": lambda x, y: (
        x[:, 0] * jnp.zeros((len(x), N)).at[jnp.arange(len(x)), y[:, 0]].add(1)
    ),
    "a Python loop": lambda x, y: jnp.stack([x[i] @ W for i in range(len(x))]),
    "lax.map": lambda x, y: lax.map(jnp.sin, x),
    "two views": lambda x, y: jnp.subtract(*jnp.split(jnp.tanh(jnp.concatenate([x, 2 * x])), 2)),
    "tokens sorted by expert": by_expert,
    "repeated positions": lambda x, y: (x.reshape(-1) * (jnp.arange(x.size) % N)).reshape(x.shape),
    "an unknown primitive": lambda x, y: jnp.linalg.cholesky(x @ x.mT + 9 * np.eye(N)),
    "CTC": lambda x, y: optax.ctc_loss(x, jnp.zeros(y.shape), y[:, :2], jnp.zeros((len(x), 2))),
    "unstack": lambda x, y: unstack(jnp.sin, reduce="concat")(x),
    "the tiled loss": lambda x, y: tiled_cross_entropy(x, W, y, y > 0, tile=4, reduce="none"),
    "the parallel loss": lambda x, y: vocab_parallel_cross_entropy(
        x, W, y, mesh=mesh(vocab=2), tile=4, reduce="none"
    ),
}
RIGHT_TOTALS = {
    "a sum over the batch size as a constant": ("sum", lambda x, y: x.sum() / N),
    "a sum of means": ("sum", lambda x, y: 0.1 * x.mean((1, 2)).sum() - x.sum(0).mean()),
    "a total and a count": ("sum", lambda x, y: ((x[..., 0] * (y > 1)).sum(), (y > 1).sum())),
    "the batch size as a count": ("sum", lambda x, y: (x.sum(), len(x), jnp.ones_like(y).sum())),
    "a mean times the batch size": ("sum", lambda x, y: x.mean() * len(x)),
    "a constant for each example": ("sum", lambda x, y: x.sum() + x.size * np.log(2 * np.pi)),
    "Python's sum": ("sum", lambda x, y: sum(x[:, i].sum() for i in range(2)) + 0 * LABELS.sum()),
    "a histogram": ("sum", lambda x, y: jnp.bincount(y.reshape(-1), length=N)),
    "a Gram matrix": ("sum", lambda x, y: x[:, 0].T @ x[:, 1]),
    "a sum in a scan": (
        "sum",
        lambda x, y: lax.scan(lambda c, w: (c + (x @ w).sum(), 0), 0.0, X)[0],
    ),
    "a loop over examples": (
        "sum",
        lambda x, y: lax.fori_loop(0, len(x), lambda i, c: (c[0] + x[i].sum(), c[1] + 1), (0.0, 0)),
    ),
    "a mean and weight decay": ("mean", lambda x, y: entropy(x, y).mean() + (LABELS**2).sum()),
    "a mean in steps": ("mean", lambda x, y: x.mean(0).mean(0).mean(0)),
    "a mean by a reciprocal": ("mean", lambda x, y: x.sum() * (1 / len(x))),
    "a mean over ones": ("mean", lambda x, y: x.sum() / jnp.ones_like(x).sum()),
    "a mean over numpy's ones": (
        "mean",
        lambda x, y: jnp.average(x[:, 0, 0], weights=np.ones(len(x))),
    ),
    "an accuracy": ("mean", lambda x, y: (x.argmax(-1) == y).mean()),
    "a gradient": ("mean", lambda x, y: jax.grad(lambda w: jnp.tanh(w[y] * x @ w).mean())(LABELS)),
    "our mean": ("mean", lambda x, y: tiled_cross_entropy(x, W, y, tile=4)),
}
WRONG = {
    "batch norm": ("concat", lambda x, y: x - x.mean(0), "`reduce_sum`.*`sub`.*finished sum"),
    "a variance": ("mean", lambda x, y: x.var(), "`reduce_sum`.*finished sum"),
    "a masked mean": ("mean", lambda x, y: x[..., 0].mean(where=y > 0), "`div`.*finish outside"),
    "a root mean square": ("mean", lambda x, y: jnp.sqrt((x**2).mean()), "`sqrt`"),
    "batch norm by vmap": (
        "concat",
        lambda x, y: jax.vmap(lambda r: r - lax.pmean(r, "b"), axis_name="b")(x),
        "finished sum",
    ),
    "batch norm in a scan": (
        "sum",
        lambda x, y: lax.scan(lambda h, w: (jnp.tanh(h @ w - h.mean(0)), 0), x, X)[0].sum(),
        "finished sum",
    ),
    "contrastive": (
        "mean",
        lambda x, y: jnp.tanh(x[:, 0] @ x[:, 1].T).mean(),
        "`dot_general`.*different examples",
    ),
    "all pairs": ("sum", lambda x, y: jnp.abs(x[:, None] - x).sum(), "`sub`.*different examples"),
    "a softmax over the batch": ("concat", lambda x, y: jax.nn.softmax(x, 0), "`reduce_max`"),
    "a maximum": ("sum", lambda x, y: x.max(), "`reduce_max`"),
    "a running sum": ("concat", lambda x, y: x.cumsum(0), "`cumsum`"),
    "the next example": ("concat", lambda x, y: x - jnp.roll(x, 1, 0), "`slice`"),
    "mixup": ("concat", lambda x, y: x + x[jax.random.permutation(KEY, len(x))], "`gather`"),
    "a recurrence": (
        "concat",
        lambda x, y: lax.scan(lambda h, r: (h + r,) * 2, LABELS, x)[1],
        "`scan`",
    ),
    "closed-over labels": (
        "sum",
        lambda x, y: ((x.sum(1) - LABELS) ** 2).sum(),
        "`sub`.*as an argument",
    ),
    "numpy labels": (
        "sum",
        lambda x, y: ((x.sum(1) - W.astype("f8")) ** 2).sum(),
        "`sub`.*as an argument",
    ),
    "labels under jit": (
        "sum",
        jax.jit(lambda x, y: ((x.sum(1) - W) ** 2).sum()),
        "`sub`.*as an argument",
    ),
    "closed-over classes": (
        "sum",
        lambda x, y: (x * jax.nn.one_hot(Y, N)).sum(),
        "`mul`.*as an argument",
    ),
    "gathered classes": (
        "sum",
        lambda x, y: jnp.take_along_axis(x, Y[..., None], -1).sum(),
        "as an argument",
    ),
    "the first labels": (
        "concat",
        lambda x, y: x[:, 0] * LABELS[: len(x)],
        "`mul`.*as an argument",
    ),
    "positions": ("concat", lambda x, y: x[:, 0, 0] * jnp.arange(len(x)), "position in the batch"),
    "dropout": (
        "concat",
        lambda x, y: x * jax.random.bernoulli(KEY, 0.5, x.shape),
        "Split the key",
    ),
    "a key split inside": (
        "concat",
        lambda x, y: x[:, 0, 0] + jax.vmap(jax.random.normal)(jax.random.split(KEY, len(x))),
        "Split the key",
    ),
    "noise alone": ("concat", lambda x, y: jax.random.normal(KEY, x.shape), "Split the key"),
    "flattened": ("sum", lambda x, y: (x**2).reshape(-1), "`reshape`.*'concat'"),
    "a mean": ("sum", lambda x, y: (x**2).mean(), "`reduce_sum`.*Use 'mean'"),
    "a mean by hand": ("sum", lambda x, y: x.sum() / x.shape[0], "Use 'mean'"),
    "a mean in aux": (
        "sum",
        lambda x, y: (x.sum(), {"hits": (y > 1).mean()}),
        r"output\[1\]\['hits'\] a mean",
    ),
    "a mean's gradient": (
        "sum",
        lambda x, y: jax.grad(lambda w: jnp.tanh(w[y] * x @ w).mean())(LABELS),
        "Use 'mean'",
    ),
    "a sum": ("mean", lambda x, y: x.sum() / N, "Use 'sum'"),
    "weight decay": ("sum", lambda x, y: x.sum() + 0.1 * (LABELS**2).sum(), "`add`.*outside"),
    "a sum and a mean": ("sum", lambda x, y: x.sum() + x.mean(), "`add`"),
    "a constant": ("sum", lambda x, y: (x.sum(), LABELS.sum()), "once for each chunk"),
    "divided by the batch size": (
        "concat",
        lambda x, y: x / len(x),
        "`div`.*scaled by the batch size",
    ),
}


@pytest.fixture(autouse=True)
def let_the_check_fail(monkeypatch):
    """`unstack` hides a failure of its check, and a test must not."""
    module = import_module("tpumem.fixes.unstack")
    monkeypatch.setattr(module, "suppress", lambda *_: nullcontext())


def complaints(fn, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(unstack(fn, **options), *(args or (X, Y)))
    return [str(each.message) for each in caught if each.category is UnstackWarning]


def agrees(fn, reduce):
    lean = unstack(fn, reduce=reduce, check=False)
    got, expected = (jax.tree.leaves(jax.jit(f)(X, Y)) for f in (lean, fn))
    pairs = zip(got, expected, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


@pytest.mark.parametrize("name", [*FOLLOWED, *ALSO_RIGHT])
def test_independent_examples_never_warn(name):
    fn = (FOLLOWED | ALSO_RIGHT)[name]
    assert complaints(fn, reduce="concat") == []
    assert complaints(lambda x, y: fn(x, y).sum(), chunk=2) == []
    assert complaints(lambda x, y: fn(x, y).mean(), reduce="mean", chunk=4) == []


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_batch_is_followed_to_the_end(name):
    (message,) = complaints(lambda x, y: FOLLOWED[name](x, y).mean())
    assert "Use 'mean'" in message


@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.parametrize("name", RIGHT_TOTALS)
def test_right_totals_never_warn(name, chunk):
    reduce, fn = RIGHT_TOTALS[name]
    assert complaints(fn, reduce=reduce, chunk=chunk) == []


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_is_told_why(name):
    reduce, fn, advice = WRONG[name]
    with pytest.warns(UnstackWarning, match=advice) as caught:
        jax.eval_shape(unstack(fn, reduce=reduce), X, Y)
    assert len(caught) == 1
    assert name == "a constant" or " at test_independence.py:" in str(caught[0].message)


@pytest.mark.slow
def test_the_cases_are_right_or_wrong_as_listed():
    right = {name: ("concat", fn) for name, fn in (FOLLOWED | ALSO_RIGHT).items()} | RIGHT_TOTALS
    assert [name for name, (reduce, fn) in right.items() if not agrees(fn, reduce)] == []
    assert [name for name, (reduce, fn, _) in WRONG.items() if agrees(fn, reduce)] == []


def test_the_warning_gives_the_line_of_this_call_of_a_cached_function():
    jax.make_jaxpr(lambda x: x.var(0))(X)

    def fn(x):
        with jax.named_scope("norm"):
            spread = x.var(0)
        return spread

    line = inspect.getsourcelines(fn)[1] + 2
    (message,) = complaints(fn, X[..., :2].repeat(3, -1), reduce="mean", chunk=2)
    assert f"in norm at test_independence.py:{line} (`spread = x.var(0)`)" in message


def test_nothing_is_said_or_traced_when_it_is_meant_or_one_chunk_is_all():
    sizes = []

    def fn(x, y):
        sizes.append(len(x))
        return x.var()

    assert complaints(fn, check=False) == complaints(fn, chunk=N + 1) == []
    assert sizes == [1, N]


def test_a_function_written_for_one_example_is_left_alone():
    assert complaints(lambda x, y: x.reshape(N, N).mean()) == []
    assert complaints(lambda x, y: x[0].mean()) == []
    assert complaints(lambda x, y: x.var()[None], reduce="concat") == []


def test_a_check_that_fails_does_not_stop_the_call(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("tpumem.fixes.independence.factors", lambda eqn: 1 / 0)
    assert complaints(lambda x, y: x.mean()) == []


def test_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, s, 4"), "float32")

    def fn(x):
        return jnp.tanh(x.reshape(-1, 4)).reshape(x.shape).sum((1, 2))

    assert complaints(lambda x: fn(x).sum(), x, chunk=2) == []
    assert complaints(lambda x: fn(x).mean(), x, reduce="mean") == []
    assert complaints(lambda x: x.mean(), x, reduce="mean") == []
    assert complaints(lambda x: x.mean(1).sum(), x) == []
    assert "Use 'mean'" in complaints(lambda x: fn(x).mean(), x)[0]
    assert "finished sum" in complaints(lambda x: fn(x - x.sum(0)).sum(), x)[0]


def test_under_grad_vmap_and_shard_map():
    def step(reduce):
        def loss(w, x):
            lean = unstack(lambda w, x: jnp.tanh(x @ w).mean(), (None, 0), reduce=reduce)
            return lax.pmean(jax.vmap(lean, (None, 1))(w, x).sum(), "data")

        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        return jax.shard_map(jax.grad(loss), mesh=mesh(data=2), **specs)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UnstackWarning)
        assert jax.eval_shape(step("mean"), W, X).shape == W.shape
    with pytest.warns(UnstackWarning, match="Use 'mean'"):
        jax.eval_shape(step("sum"), W, X)


def linen_model(norm):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            mask = nn.make_causal_mask(x[..., 0])
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
            return x + nn.Dense(N)(nn.gelu(nn.Dense(12)(nn.RMSNorm()(x)))), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, y):
            image = nn.max_pool(nn.Conv(N, (3, 3))(x[..., None]), (2, 2), (2, 2))
            image = nn.Conv(N, (3, 3), feature_group_count=N)(norm(nn)(image))
            embed = nn.Embed(N, N)
            h = embed(y) + nn.avg_pool(image, (2, 2)).mean((1, 2))[:, None]
            stack = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            return embed.attend(nn.RNN(nn.LSTMCell(N))(stack()(h, None)[0]))

    def loss(variables, x, y):
        logits, _ = Net().apply(variables, x, y, mutable=["batch_stats"], rngs={"dropout": KEY})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return loss, jax.eval_shape(Net().init, KEY, X, Y)


@pytest.mark.parametrize(
    ("norm", "reduce", "expected"),
    [
        (lambda nn: nn.GroupNorm(2), "mean", None),
        (lambda nn: nn.BatchNorm(use_running_average=True), "sum", "Use 'mean'"),
        (lambda nn: nn.BatchNorm(use_running_average=False), "mean", "in Net/BatchNorm_0 at"),
        (lambda nn: nn.Dropout(0.1, deterministic=False), "mean", "Split the key"),
    ],
)
def test_a_linen_model(norm, reduce, expected):
    loss, variables = linen_model(norm)
    found = complaints(loss, variables, X, Y, in_axes=(None, 0, 0), reduce=reduce)
    assert found == [] if expected is None else expected in found[0]


@pytest.mark.slow
def test_gradient_accumulation_of_a_linen_model():
    loss, variables = linen_model(lambda nn: nn.GroupNorm(2))
    options = {"in_axes": (None, 0, 0), "chunk": 2}
    assert complaints(jax.grad(loss), variables, X, Y, reduce="mean", **options) == []
    assert "Use 'mean'" in complaints(jax.grad(loss), variables, X, Y, **options)[0]


def test_an_nnx_model():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(N, N, rngs=rngs),
        nnx.MultiHeadAttention(2, N, decode=False, rngs=rngs),
        nnx.LayerNorm(N, rngs=rngs),
        nnx.Conv(N, N, 3, rngs=rngs),
        nnx.GroupNorm(N, 2, rngs=rngs),
    )
    assert complaints(lambda y: model(y).mean(), Y, reduce="mean") == []
    assert "Use 'mean'" in complaints(lambda y: model(y).mean(), Y)[0]


@pytest.mark.parametrize("tile", [4, 512])
@pytest.mark.parametrize("tokens", [(6,), (6, 5)])
@pytest.mark.parametrize(
    ("inner", "outer", "masked", "says"),
    [
        ("mean", "mean", False, None),
        ("sum", "sum", True, None),
        ("none", "concat", True, None),
        ("mean", "sum", False, "Use 'mean'"),
        ("sum", "mean", False, "Use 'sum'"),
        ("mean", "mean", True, "needs the finished sum"),
    ],
)
def test_the_tiled_loss_inside_unstack(tile, tokens, inner, outer, masked, says):
    def loss(h, targets):
        mask = targets > 0 if masked else None
        return tpumem.tiled_cross_entropy(h, jnp.eye(4), targets, mask, tile=tile, reduce=inner)

    lean = tpumem.unstack(loss, chunk=2, reduce=outer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tpumem.UnstackWarning)
        jax.eval_shape(lean, jnp.ones((*tokens, 4)), jnp.ones(tokens, int))
    assert [says in str(warning.message) for warning in caught] == ([True] if says else [])
