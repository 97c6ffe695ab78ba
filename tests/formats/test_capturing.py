import jax
import jax.numpy as jnp
import pytest

import tpumem


def test_a_cpu_figure_says_that_it_is_one(tmp_path):
    x = jnp.ones((256, 256))
    profile = tpumem.capture(lambda x: jnp.tanh(x @ x) @ x, x, logdir=tmp_path)
    assert (profile.origin, profile.device.name, profile.fits) == ("trace", "CPU", None)
    assert "On a TPU its memory would differ" in profile.notes[0]
    assert profile.peak_bytes >= 2 * x.nbytes  # the argument and the result
    # A trace also holds whatever earlier tests compiled, some of it for a TPU.
    labels = {module.peak_bytes: module.label for module in tpumem.modules(tmp_path)}
    assert tpumem.load(tmp_path, labels[profile.peak_bytes]).device.name == "CPU"


def test_the_right_compile_of_a_function_is_found():
    double = jax.jit(lambda x: x * 2)
    for n in (1000, 3000, 2000, 1000):
        assert tpumem.capture(double, jnp.ones(n)).peak_buffers[0].shape.dims == (n,)


def test_donation_and_static_arguments_are_kept():
    scale = jax.jit(lambda x, by: x * by, donate_argnums=0, static_argnames="by")
    assert tpumem.capture(scale, jnp.ones(4096), by=3).peak_buffers[0].donated


def test_shapes_cannot_be_run():
    with pytest.raises(tpumem.TpumemError, match="needs arrays"):
        tpumem.capture(jnp.sin, jax.ShapeDtypeStruct((4,), "float32"))


def repeated_products(x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ x), None), x, length=5)[0].sum()


@pytest.mark.parametrize("fn", [lambda x: jnp.tanh(x @ x.T) @ x, jax.grad(repeated_products)])
def test_the_peak_of_a_cpu_executable_counts_its_temporaries(fn):
    compiled = jax.jit(fn).lower(jnp.ones((256, 256))).compile()
    stats = compiled.memory_analysis()
    total = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    assert stats.temp_size_in_bytes > 0
    assert tpumem.load(compiled).peak_bytes == pytest.approx(total, rel=0.01)
