"""How long a student waits for each code exercise's first check: a new process, an empty cache.

python -m benchmarks.checks [LESSON ...]
"""

import os
import subprocess
import sys
import tempfile

from tests.exercises.answers import every_answer, verdict
from tpucourse import exercises
from tpucourse.exercises.definition import Task
from tpucourse.notebook.setup import use_cpu_devices


def time_one(lesson: str, exercise: str) -> None:
    """With the first right answer of the tests' table."""
    use_cpu_devices()
    answer = next(row[0] for row in every_answer(lesson)[exercise] if row[1] == "correct")
    before = sum(os.times()[:4])  # with the compiler's process
    status = verdict(exercise, answer).status
    print(f"| {lesson[:2]} | {exercise} | {status} | {sum(os.times()[:4]) - before:.0f} s |")


def main(numbers: list[int]) -> None:
    for lesson, listed in exercises.by_lesson().items():
        for task in listed:
            if isinstance(task, Task) and (not numbers or int(lesson[:2]) in numbers):
                code = f"from benchmarks.checks import time_one; time_one{lesson, task.id}"
                with tempfile.TemporaryDirectory() as cache:
                    variables = os.environ | {"TPUMEM_CACHE": cache}
                    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])])
