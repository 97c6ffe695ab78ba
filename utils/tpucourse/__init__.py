"""The course's models, exercises, checks and grader. The lessons import the names below.

They are imported on first use, so that `start` can run before jax is imported.
"""

import pkgutil
from pathlib import Path
from typing import Any

import tpumem

PACKAGES = (Path(tpumem.__file__).parent, Path(__file__).parent)  # the folders of our own code
CPU_ONLY = "TPUMEM_CPU_ONLY"  # a variable that has the course do without the TPU's compiler

_LAZY = {
    "start": "notebook.setup:start",
    "check": "notebook.checks:check",
    "given": "notebook.checks:given",
    "hints": "notebook.checks:hints",
    "progress": "notebook.checks:progress",
    "show_source": "notebook.displays:show_source",
    "diagrams": "notebook.diagrams:",
    "gpt": "models.gpt:",
    "head": "models.head:",
    "listener": "models.listener:",
    "llama": "models.llama:",
    "networks": "models.networks:",
    "training": "models.training:",
    "cpu_mesh": "models.meshes:cpu_mesh",
    "large_machine": "models.meshes:large_machine",
    "machine": "models.meshes:machine",
    "tpu_mesh": "models.meshes:tpu_mesh",
    "recorded": "models.recordings:recorded",
}

__all__ = sorted(_LAZY)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tpucourse' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_LAZY[name]}")
