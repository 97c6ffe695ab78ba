"""Turn hand-overs into verdicts. It is told a variant and a seed, and never the secret."""

from typing import Any

from tpucourse import exercises
from tpucourse.checking import programs
from tpucourse.checking.judging import judge
from tpucourse.grading.worker_protocol import Report, serve
from tpucourse.notebook.verdicts import verdict_picture


def work(job: Any, report: Report) -> None:
    # The supervisor's limits take over. They count CPU time, and end a program that runs on.
    programs.COMPILE_SECONDS = programs.RUN_SECONDS = 10**6
    passed = set()
    for key, handover in job["handovers"].items():
        if (exercise := exercises.find(handover["exercise"])).id in passed:
            continue
        report(step=key)
        verdict = judge(exercise, handover, job["variant"], job["seed"])
        found = {"status": verdict.status, "message": verdict.message, "doubt": verdict.doubt}
        picture = verdict_picture(verdict)  # and never HTML
        report(key=key, picture=picture, cost=verdict.cost, **found)
        if verdict.status == "correct":
            passed.add(exercise.id)


if __name__ == "__main__":
    serve(work)
