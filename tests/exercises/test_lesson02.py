from tests.exercises.answers import assert_verdict, cases


def without_arguments(held):
    arguments = held["state, passed to the step"] + held["batch, passed to the step"]
    return sum(held.values()) - arguments


def without(job):
    run, names = job
    positions = range(len(run.curve))
    return [sum(b.bytes for b in run.live_at(i) if b.name not in names) / 2**20 for i in positions]


def step_by_step(jobs, first_step=1):
    found = {}
    for letter, job in jobs.items():
        start, growth = job["readings"][0], job["readings"][2] - job["readings"][1]
        needs = [job["peak"] + start + growth * n - job["arguments"] for n in range(1000)]
        fails = next((step for step, n in enumerate(needs, first_step) if n > 15_850), None)
        if growth:
            found |= {"leak": letter, "leak fails at step": fails}
        elif fails is not None:
            found["plan" if start == job["arguments"] else "resident"] = letter
    return found


ANSWERS = {
    "next-peak": [
        (lambda job: max(without(job)), "correct", "less than its size"),
        (lambda job: without(job)[job[0].peak_position], "wrong", "still the"),
        (lambda job: max(without(job)) * 2**20, "wrong", "in bytes"),
    ],
    "three-failures": [
        (step_by_step, "correct", "memory profile"),
        (lambda jobs: step_by_step(jobs, first_step=0), "wrong", "last step that runs"),
        (lambda jobs: step_by_step(jobs) | {"plan": "E"}, "wrong", "`plan`"),
    ],
    "beside-the-step": [
        (without_arguments, "correct", "can still run out"),
        (lambda held: sum(held.values()), "wrong", "arguments twice"),
        (lambda held: max(held.values()), "wrong", "never sees"),
    ],
}


@cases(ANSWERS)
def test_answer(exercise_id, answer, status, says):
    assert_verdict(exercise_id, answer, status, says)
