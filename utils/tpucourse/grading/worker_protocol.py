"""A worker's side of the protocol: read the job, report events, and exit."""

import json
import os
import resource
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

Report = Callable[..., None]

GRADER_FAILED = "grader failed"  # how a run ends when the student is not the cause


def serve(work: Callable[[Any, Report], None]) -> NoReturn:
    """Events go out as lines of JSON on standard output, and all else on standard error."""
    folder, home = Path(sys.argv[1]), Path(os.environ["HOME"])
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))
    shutil.copytree(folder / "cache", home / "cache")
    (home / "work").mkdir()
    os.chdir(home / "work")

    def report(**event: Any) -> None:
        print(json.dumps(event), file=reports, flush=True)

    try:
        work(json.loads((folder / "job.json").read_text()), report)
        report(done=True)
    except Exception:
        traceback.print_exc()
        report(done=GRADER_FAILED)
    os._exit(0)  # a student's program may still be running in a thread
