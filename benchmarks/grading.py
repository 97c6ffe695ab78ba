"""What it costs to grade lesson 6, in a sandbox and from a cold start.

python -m benchmarks.grading [--students 8] [--jobs 2]
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from tpucourse.build.course import Course
from tpucourse.build.notebooks import make_notebook
from tpucourse.grading import grade_class
from tpucourse.grading.sandbox import Supervisor

COURSE = Course.find(Path(__file__))
CLASS, CORES = 200, 2


def hand_in(folder: Path, student: int, same_programs: bool) -> None:
    """The solution with a comment of the student's own, and perhaps a constant of their own."""
    notebook = make_notebook(COURSE, COURSE.sources(["6"])[0], answers=True)
    own = "" if same_programs else f" + {student + 1}e-9"
    for cell in notebook.cells:
        if "BEGIN SOLUTION" in cell.source:
            cell.source = cell.source.replace(".sum()\n", f".sum(){own}\n") + f"\n# s{student}"
    (folder / f"s{student:03}.ipynb").write_text(json.dumps(notebook))


def measure(students: int, jobs: int, same_programs: bool) -> None:
    spent: list[tuple[str, float]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(grade_class, "Supervisor", lambda *a: Supervisor(*a, spent=spent)),
    ):
        (source := Path(scratch, "in")).mkdir()
        for student in range(students):
            hand_in(source, student, same_programs)
        wall, own = time.monotonic(), time.process_time()
        marks = grade_class.grade(
            COURSE, source, Path(scratch, "out"), jobs=jobs, say=lambda _: None
        )
        wall, own = time.monotonic() - wall, time.process_time() - own
    assert all(mark.score == mark.max_score for mark in marks)
    parts = Counter({"supervision": own})
    for worker, seconds in spent:
        parts[worker] += seconds
    once = parts["warm_worker"] + (parts["judge_worker"] if same_programs else 0)
    each = (parts.total() - once) / students
    print(f"{students} submissions, {'the same' if same_programs else 'all different'} programs")
    print(
        f"  measured: {wall:.0f} s by the clock with {jobs} at once, {parts.total():.0f} s of CPU"
    )
    print("  of which:", ", ".join(f"{name} {seconds:.1f}" for name, seconds in parts.items()))
    print(f"  {each:.1f} s of CPU for each submission, and {once:.1f} s once")
    print(f"  estimated for {CLASS} on {CORES} cores: {(once + CLASS * each) / CORES / 60:.0f} min")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--students", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=CORES)
    args = parser.parse_args()
    for same in (False, True):
        measure(args.students, args.jobs, same)
