"""Every example in a docstring runs, and prints what it says."""

import doctest
from importlib import import_module

import jax
import pytest

import tpumem
from tpucourse import PACKAGES

MODULES = sorted(
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in PACKAGES
    for path in package.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.pinned
@pytest.mark.parametrize("name", MODULES)
def test_examples(name):
    names = {"jax": jax, "jnp": jax.numpy, "tpumem": tpumem}
    result = doctest.testmod(import_module(name), extraglobs=names, verbose=False)
    assert result.attempted and not result.failed
