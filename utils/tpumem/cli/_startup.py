"""What a short-lived command may do to its own process, and a library call may not."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import LazyLoader, find_spec, module_from_spec


@contextmanager
def reading_quickly() -> Iterator[None]:
    """For the block that imports the readers and uses them."""
    # protobuf imports its pure-Python parser even where its compiled one does all the work.
    defer("google.protobuf.internal.python_message")
    gc.disable()  # a profile is many small objects with no cycles, so collecting only costs time
    try:
        yield
    finally:
        gc.freeze()  # nor need Python look through them as it exits
        gc.enable()


def defer(name: str) -> None:
    """Have a submodule run when it is first used, and not when it is imported."""
    if name in sys.modules or not (spec := find_spec(name)) or not spec.loader:
        return
    spec.loader = LazyLoader(spec.loader)
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    package, _, short = name.rpartition(".")
    setattr(sys.modules[package], short, module)
