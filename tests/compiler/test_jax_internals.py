"""When a new JAX moves a private name, the test that fails here is named after it."""

import re

import jax
import pytest

from tpucourse import PACKAGES
from tpumem import CompilerError
from tpumem.compiler.jax_internals import Global, OfLowered

PRIVATE = re.compile(r"jax\._src|(from|import) jaxlib|jaxlib\.\w|\._lowering|jax(\.\w+)*\._[a-z]")


@pytest.mark.parametrize("name", Global, ids=str)
def test_jax_still_has(name):
    assert name.get() is not None


@pytest.mark.parametrize("name", OfLowered, ids=str)
def test_a_lowered_still_has(name):
    on_first = jax.device_put(1.0, jax.devices()[0])
    assert name.get(jax.jit(jax.numpy.sin).lower(on_first)) is not None


def test_a_name_that_has_moved_is_named_in_the_error(monkeypatch):
    monkeypatch.delattr(Global.COMPILE.replace(":", "."))
    with pytest.raises(CompilerError, match=r"has moved jax\._src\.compiler:compile_or_get_cached"):
        Global.COMPILE.get()


def test_no_other_module_uses_a_private_name():
    paths = (path for package in PACKAGES for path in package.rglob("*.py"))
    using = [path.name for path in paths if PRIVATE.search(path.read_text(encoding="utf-8"))]
    assert using == ["jax_internals.py"]
