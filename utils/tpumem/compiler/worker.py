"""The process in which libtpu compiles: `python -m tpumem.compiler.worker FOLDER`.

A process of its own can be stopped early, can crash without taking a notebook with it, and
keeps its log lines to itself.
"""

import ctypes
import json
import signal
import sys
from pathlib import Path

from tpumem.compiler.jax_internals import compile_with_libtpu

_PR_SET_PDEATHSIG = 1


def compile_in(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    bytecode, options = ((folder / name).read_bytes() for name in ("module", "options"))
    try:
        compile_with_libtpu(bytecode, options, job["devices"], job["libtpu"], job["topology"])
    except RuntimeError as error:
        (folder / "error").write_text(str(error))


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # end with a killed kernel
    compile_in(Path(sys.argv[1]))
