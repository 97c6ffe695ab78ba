"""What the first cell of a lesson sets up: devices to run on, and the student's variant."""

import os
from contextlib import suppress

from tpumem import __version__
from tpumem.compiler import runtime

PUBLIC = "public"
_variant: str | None = None


def variant() -> str:
    """The name from which an exercise draws its sizes. A grader sets it from outside."""
    return os.environ.get("TPUMEM_VARIANT") or _variant or PUBLIC


def has_started() -> bool:
    return _variant is not None


def use_cpu_devices() -> None:
    """Ask for 8 CPU devices, and keep JAX from looking for a TPU that is not there."""
    if not runtime.tpu_attached():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    import jax

    if not runtime.tpu_attached() and not jax.config.jax_platforms:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")
    with suppress(RuntimeError):  # JAX has started; `cpu_mesh` says what to do if it matters
        jax.config.update("jax_num_cpu_devices", 8)


def start(variant: str = PUBLIC) -> None:
    """Get ready for a lesson, and print what was found."""
    global _variant
    _variant = variant
    use_cpu_devices()
    import jax

    libtpu = runtime.installed("libtpu") or "not installed"
    print(f"tpumem {__version__}, jax {jax.__version__}, libtpu {libtpu}")
    devices = jax.devices()
    if reason := runtime.problem():
        print(f"Cannot compile for a TPU: {reason}")
    elif devices[0].platform == "tpu":
        print(f"Attached: {len(devices)} × {devices[0].device_kind}.")
    else:
        print("No TPU is attached, and none is needed: the TPU compiler runs without one.")
    if jax.__version__ != runtime.PINNED_JAX:
        print(f"The text quotes jax {runtime.PINNED_JAX}, so your figures may differ from it.")
