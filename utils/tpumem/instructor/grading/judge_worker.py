"""Turn hand-overs into verdicts. It is told a variant and a seed, and never the secret."""

from typing import Any

from tpumem.instructor.grading.working import Report, serve
from tpumem.teaching.self_check import verdict_picture


def work(job: Any, report: Report) -> None:
    from tpumem.instructor.grading.scrutiny import scrutinize
    from tpumem.teaching import exercises, program_judging

    # The supervisor's limits take over. They count CPU time, and end a program that runs on.
    program_judging.COMPILE_SECONDS = program_judging.RUN_SECONDS = 10**6
    for name, handover in job["handovers"].items():
        report(step=name)
        verdict, doubt = scrutinize(exercises.find(name), handover, job["variant"], job["seed"])
        found = {"status": verdict.status, "message": verdict.message, "doubt": doubt}
        report(exercise=name, picture=verdict_picture(verdict), **found)  # a picture, never HTML


if __name__ == "__main__":
    serve(work)
