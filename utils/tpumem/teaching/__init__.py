"""Forwards to `tpucourse`, for notebooks that were handed out with version 0.1.0."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tpucourse

__all__ = tpucourse.__all__
__getattr__ = tpucourse.__getattr__

_MOVED = {
    "at_hand": "notebook.run_on_device",
    "exercise": "exercises.definition",
    "exercises": "exercises",
    "gpt": "models.gpt",
    "handover": "checking.handover",
    "head": "models.head",
    "judging": "checking.judging",
    "lifetime_chart": "notebook.displays",
    "listener": "models.listener",
    "listing": "notebook.displays",
    "meshes": "models.meshes",
    "recordings": "models.recordings",
    "self_check": "notebook.checks",
    "session": "notebook.setup",
    "transformer": "models.transformer",
    "xprof_page": "notebook.xprof_page",
}


class _Forwarder(MetaPathFinder, Loader):
    """Importing `tpumem.teaching.head` gives the very module `tpucourse.models.head`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        return ModuleSpec(name, self) if package == __name__ and module in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = _MOVED[module.__name__.rpartition(".")[2]]
        sys.modules[module.__name__] = import_module(f"tpucourse.{home}")


sys.meta_path.append(_Forwarder())
