"""`tpumem.profile`: what the TPU compiler makes of a function's memory."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpumem.compiler import runtime
from tpumem.compiler.progress import QUIET_SECONDS, Progress
from tpumem.hlo.proto import read_hlo_proto
from tpumem.model import Profile

if TYPE_CHECKING:
    from tpumem.compiler.lowering import Lowered


def profile(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: str | None = None,
    cycles: bool = True,
    cache: bool = True,
    progress: bool = True,
    timeout: float | None = None,
    **kwargs: Any,
) -> Profile:
    """Compile `fn(*args, **kwargs)` for a TPU and return one device's memory. Nothing is run.

    A program that is too large for the device still has a profile, with `fits == False`.

        >>> x = jax.ShapeDtypeStruct((8192, 8192), "float32")
        >>> profile(lambda x: (x @ x) @ x, x, device="v5e-1").fits
        True

    Args:
        fn: a function, or a `jax.jit`, whose donation and shardings are kept.
        args: arrays or `jax.ShapeDtypeStruct`s, or pytrees of them. Only shapes are read.
        device: the TPU, where the arguments are not sharded over a `tpumem.mesh`.
        cycles: False stops once buffers are assigned. That is many times quicker and gives
            the same memory, but not the cycle estimates that `tpumem.cost` needs.
        cache: whether to use the disk cache.
        progress: whether to show a line during a long compile.
        timeout: seconds after which to give up with a `CompilerError`.
    """
    runtime.prepare()
    from tpumem.compiler.lowering import lower

    lowered = lower(fn, args, kwargs, device)
    return profile_lowered(lowered, cycles=cycles, cache=cache, progress=progress, timeout=timeout)


def profile_lowered(
    lowered: Lowered,
    *,
    cycles: bool = True,
    cache: bool = True,
    progress: bool = True,
    timeout: float | None = None,
) -> Profile:
    """The half of `profile` that follows tracing. Several threads may be in it at once."""
    from tpumem.compiler import compiling

    path = compiling.cache_path(lowered)
    compiled = compiling.read_cache(path) if cache else None
    if compiled is None or (cycles and compiled.cycles is None):
        with Progress(progress) as line:

            def tick(seconds: float) -> None:
                if seconds > QUIET_SECONDS:
                    line.show(f"Compiling for a {lowered.device.name}: {seconds:.0f} s")

            compiled = compiling.compile_for_tpu(lowered, cycles, timeout, tick)
        if cache:
            compiling.write_cache(path, compiled)
    return read_hlo_proto(
        compiled.hlo_proto,
        compiled.cycles if cycles else None,
        lambda file, line: linecache.getline(file, line).strip(),
        device=lowered.device,
        mesh=lowered.mesh,
        out_of_memory=compiled.out_of_memory,
    )
