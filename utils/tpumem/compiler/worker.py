"""The process in which libtpu compiles: `python -m tpumem.compiler.worker`, in a job's folder.

A process of its own can be stopped early, can crash without taking a notebook with it, and
keeps its log lines to itself.
"""

import json
from pathlib import Path

from tpumem.compiler import runtime
from tpumem.compiler.jax_internals import compile_with_libtpu


def compile_in(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    bytecode, options = ((folder / name).read_bytes() for name in ("module", "options"))
    try:
        compile_with_libtpu(bytecode, options, job["places"], job["libtpu"], job["topology"])
    except RuntimeError as error:
        (folder / "error").write_text(str(error))


if __name__ == "__main__":
    runtime.die_with_parent()
    compile_in(Path())
