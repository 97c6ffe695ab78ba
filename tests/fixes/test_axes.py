"""Slicing along a factor that a rule gives yields slices, or terms, of the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Literal

from tpumem.fixes.axes import after_reshape, factors

pytestmark = pytest.mark.usefixtures("quick_cpu_compiles")

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
IDS = np.array([[0, 2, 1], [1, 1, 0]])


def labels(f, *args):
    """The last equation's factors, as an einsum, and the summed ones."""
    rule = factors(jax.make_jaxpr(f)(*args).eqns[-1])
    letters = {None: "_"}

    def spell(each):
        return "".join(letters.setdefault(x, chr(96 + len(letters))) for x in each)

    text = "->".join(",".join(map(spell, side)) for side in (rule.operands, rule.results))
    return text, "".join(sorted(letters[x] for x in rule.summed))


def test_the_factors_read_as_an_einsum():
    assert labels(jnp.matmul, X, X.mT) == ("abc,acd->abd", "c")
    assert labels(jnp.add, X, X[:, :1]) == ("abc,a_c->abc", "")
    assert labels(lambda x: x.max(1), X) == ("a_b->ab", "")
    assert labels(lambda x: x.reshape(6, 4), X) == ("__a->_a", "")
    assert factors(jax.make_jaxpr(lax.linalg.qr)(X).eqns[-1]) is None


@pytest.mark.parametrize(
    ("new", "expected"),
    [((24,), (0, 4)), ((6, 4), (0, 1)), ((2, 6, 2), (1, 2)), ((3, 8), None), ((2, 2, 6), None)],
)
def test_a_merged_axis_is_followed_through_a_reshape(new, expected):
    assert after_reshape((2, 3, 4), new, axis=1, size=3, stride=1) == expected


def program(x, ids):
    image = lax.conv(x[:, None], x[:, None, :2, :2], (1, 1), "SAME")
    pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 1, 1, 2), (1, 1, 1, 2), "VALID")
    parts = [
        pooled,
        jnp.einsum("abc,adc->dab", x, x[:, ::-1]),
        x[0][ids],
        jnp.take_along_axis(x, ids[..., None], -1),
        x.at[:, 1].set(x[:, 0]),
        jnp.pad(jnp.concatenate([x, x], 1), [(0, 0), (0, 0), (1, 0)]).cumsum(1),
        lax.dynamic_update_slice(x, x[:, :2], (0, ids[0, 0], 0)),
        jnp.stack([x, x], 1).reshape(2, 6, 4),
        lax.top_k(x, 2)[0],
    ]
    return sum((part**2).sum() for part in parts)


@pytest.mark.slow
def test_a_result_slice_depends_only_on_its_own_operand_slices():
    """Change slice 0 of a factor in every operand: no other slice of a result may move."""
    checked = set()

    def evaluate(jaxpr, consts, args):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atoms):
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for eqn in jaxpr.eqns:
            inputs = read(eqn.invars)
            if eqn.primitive.name == "jit":
                results = evaluate(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, inputs)
            else:
                results = run(eqn, inputs)
                check(eqn, inputs, results)
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def run(eqn, inputs):
        results = eqn.primitive.bind(*inputs, **eqn.params)
        return results if eqn.primitive.multiple_results else [results]

    def zeroed(x, own, factor, part):
        x = np.array(x)
        if factor in own:
            np.moveaxis(x, own.index(factor), 0)[part] = 0
        return x

    def check(eqn, inputs, results):
        rule = factors(eqn)
        for factor in {x for each in rule.operands for x in each} - {None}:
            pairs = list(zip(inputs, rule.operands, strict=True))
            changed = run(eqn, [zeroed(x, own, factor, 0) for x, own in pairs])
            if factor in rule.summed:
                rest = run(eqn, [zeroed(x, own, factor, slice(1, None)) for x, own in pairs])
                start = 0 if factor in rule.operands[0] else inputs[0]
                np.testing.assert_allclose(changed[0] + rest[0] - start, results[0], 1e-4, 1e-3)
            else:
                for a, b, own in zip(changed, results, rule.results, strict=True):
                    assert factor in own
                    np.testing.assert_allclose(*(zeroed(x, own, factor, 0) for x in (a, b)), 1e-5)
            checked.add(eqn.primitive.name.replace("-", "_"))

    closed = jax.make_jaxpr(jax.value_and_grad(program))(X, IDS)
    evaluate(closed.jaxpr, closed.consts, [X, IDS])
    assert {"conv_general_dilated", "dot_general", "gather", "scatter_add", "pad"} <= checked
