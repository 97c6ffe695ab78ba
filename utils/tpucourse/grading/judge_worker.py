"""Turn hand-overs into verdicts. It is told a variant and a seed, and never the secret."""

from typing import Any

from tpucourse.grading.worker_protocol import Report, serve
from tpucourse.notebook.checks import verdict_picture


def work(job: Any, report: Report) -> None:
    from tpucourse import exercises
    from tpucourse.checking import judging
    from tpucourse.grading.hidden_sizes import judge_at_hidden_sizes

    # The supervisor's limits take over. They count CPU time, and end a program that runs on.
    judging.COMPILE_SECONDS = judging.RUN_SECONDS = 10**6
    for name, handover in job["handovers"].items():
        report(step=name)
        verdict, doubt = judge_at_hidden_sizes(
            exercises.find(name), handover, job["variant"], job["seed"]
        )
        found = {"status": verdict.status, "message": verdict.message, "doubt": doubt}
        report(exercise=name, picture=verdict_picture(verdict), **found)  # a picture, never HTML


if __name__ == "__main__":
    serve(work)
