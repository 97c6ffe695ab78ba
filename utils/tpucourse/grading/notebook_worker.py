"""Run the steps of one notebook under papermill, and report each error and hand-over."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpucourse.build import without_slow_imports
from tpucourse.grading.worker_protocol import Report, serve

with without_slow_imports():
    import papermill
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError
    from nbformat.v4 import new_code_cell, new_notebook
    from papermill.engines import Engine, papermill_engines

OUTPUT_CHARACTERS = 20_000_000  # for one cell
_IN_KERNEL = "__import__('importlib').import_module('tpucourse.grading.in_kernel')"


class _Client(NotebookClient):
    """Carries on after a cell that raises, and counts output instead of keeping it."""

    job: Any
    report: Report
    _printed = 0

    def process_message(self, msg: Any, cell: Any, cell_index: int) -> Any:
        self._printed += len(str(msg["content"]))
        if self._printed > OUTPUT_CHARACTERS:
            self.report(done="output limit")
            os._exit(0)
        if msg["msg_type"] == "status":
            super().process_message(msg, cell, cell_index)

    def _run(self, source: str) -> CellExecutionError | None:
        self._printed = 0
        self.nb.cells = [new_code_cell(source)]
        try:
            self.execute_cell(self.nb.cells[0], 0)
        except CellExecutionError as error:
            return error
        return None

    def _cell(self, step: Any) -> bool:
        """Whether a name that the cell uses was not defined."""
        self.report(step=step["cell"])
        error = self._run(step["source"])
        self.report(cell=step["cell"], error=error and [error.ename, error.evalue[:300]])
        return error is not None and error.ename == "NameError"

    def _collect(self, exercise: str) -> bool:
        """Whether there was an answer to hand over."""
        self.report(step=exercise)
        path, handover = Path(os.environ["HOME"], "handover.json"), None
        path.unlink(missing_ok=True)
        self._run(f"{_IN_KERNEL}.collect({exercise!r}, globals(), {str(path)!r})")
        with suppress(OSError, ValueError, RecursionError):
            handover = json.loads(path.read_bytes())
        self.report(exercise=exercise, handover=handover)
        return isinstance(handover, dict) and handover.get("kind") in ("value", "program", "wrong")

    def run_steps(self) -> None:
        with self.setup_kernel():
            prepare = f"{_IN_KERNEL}.prepare({self.job['lesson']!r})"
            if error := self._run(f"{prepare}\nimport tpucourse\nfrom tpumem import teaching"):
                raise error
            steps = self.job["steps"]
            open_ = [step["exercise"] for step in steps if "exercise" in step]
            too_early = []
            for step in steps:
                if "exercise" in step and self._collect(step["exercise"]):
                    open_.remove(step["exercise"])
                elif "cell" in step and open_ and self._cell(step):
                    too_early.append(step)
            for step in too_early if open_ else []:  # a cell may have been moved up
                self._cell(step)
            for exercise in open_:
                self._collect(exercise)


class _Engine(Engine):
    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **options: Any) -> None:
        sockets = str(Path(os.environ["HOME"], "kernel"))
        manager = AsyncKernelManager(kernel_name=kernel_name, transport="ipc", ip=sockets)
        client = _Client(new_notebook(), km=manager, startup_timeout=600, timeout=None)
        client.extra_arguments = ["--HistoryManager.enabled=False"]
        client.job, client.report = options["job"], options["report"]
        client.run_steps()


def work(job: Any, report: Report) -> None:
    os.environ["TPUMEM_VARIANT"] = job["variant"]
    papermill_engines.register("grading", _Engine)
    papermill.execute_notebook(
        new_notebook(metadata={"language_info": {"name": "python"}}),
        None,
        engine_name="grading",
        kernel_name="python3",
        progress_bar=False,
        job=job,
        report=report,
    )


if __name__ == "__main__":
    serve(work)
