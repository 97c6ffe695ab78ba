"""What every lesson must have, read from the saved notebooks."""

import re
from itertools import starmap
from pathlib import Path

import pytest

from tests.course.saved import LESSONS, ROOT, printed, read, written
from tpucourse import exercises
from tpucourse.build.course import Course
from tpucourse.build.notebooks import stale
from tpucourse.exercises.definition import Task, spelled
from tpumem import size

pytestmark = pytest.mark.parametrize("lesson", LESSONS)

FIGURE = re.compile(r"(?<![\w.,])\d[\d.,]*(?: (?:[KMG]iB|ms|µs|million cycles)\b|×|%)")
RECORDED = re.compile(r"\*\*Recorded\*\* for a v3-8:\n\n```text\n(.*?)```", re.S)
BUDGET = re.compile(r"\*\*Budget:\*\* ((?:.+\n)*?.+\.)$", re.M)


def test_notebooks_are_not_stale(lesson):
    assert stale(Course.find(ROOT), [lesson]) == []


def on_a_tpu(lesson):
    path = Path(__file__).with_name("data") / f"{lesson}.txt"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def figures(text):
    return set(FIGURE.findall(" ".join(text.split())))


def test_what_is_called_recorded_was_printed_by_the_tpus_compiler(lesson):
    notebook, evidence = read("solutions", lesson), " ".join(on_a_tpu(lesson).split())
    errors = re.findall(r'"""(RESOURCE_EXHAUSTED.*?)"""', written(notebook, "code"), re.S)
    quoted = "\n".join([*RECORDED.findall(written(notebook, "markdown")), *errors])
    assert [line for line in quoted.splitlines() if " ".join(line.split()) not in evidence] == []


def test_figures_in_the_prose_are_recorded_or_hold_on_both_compilers(lesson):
    notebook = read("solutions", lesson)
    prose, on_a_cpu = written(notebook, "markdown"), printed(notebook)
    notebook.cells = [cell for cell in notebook.cells if is_the_same_everywhere(cell)]
    known = figures(printed(notebook)) | figures("".join(RECORDED.findall(prose)))
    known |= figures(on_a_cpu) & figures(on_a_tpu(lesson))
    assert figures(BUDGET.sub("", prose)) - known == set()


def is_the_same_everywhere(cell):
    is_check = cell.source.startswith("check(")
    return not is_check and "nbval-ignore-output" not in cell.metadata.get("tags", ())


def test_a_picture_comes_within_three_cells(lesson):
    outputs = read("solutions", lesson).cells[2].outputs
    assert any("image/png" in str(output.get("data")) for output in outputs)


def test_it_has_every_part(lesson):
    prose = written(read("lessons", lesson), "markdown")
    assert prose.count("**Predict") >= 3
    assert "you will" in prose and "## Recap" in prose and "**To take away.**" in prose
    assert re.search(r"## Further reading\n\n- \[", read("lessons", lesson).cells[-1].source)


def test_the_last_problem_is_solved_in_the_solutions_alone(lesson):
    def solving(folder):
        cells = read(folder, lesson).cells
        return [c for c in cells if "solution" in c.metadata.get("tags", ())]

    code, explanation = solving("solutions")
    assert code.outputs and explanation.cell_type == "markdown" and not solving("lessons")


def test_each_exercise_has_a_stub_a_check_and_hints(lesson):
    code = written(read("lessons", lesson), "code")
    listed = exercises.by_lesson()[lesson]
    assert len(listed) >= 3 and "SOLUTION" not in code
    for exercise in listed:
        assert re.search(rf'check\(\s*"{exercise.id}",\s*{exercise.answer},?\s*\)', code)
        assert f'hints("{exercise.id}")' in code and exercise.hints
    assert code.endswith(f"progress({int(lesson[:2])})")


def spoken(what, most):
    if what in ("FLOPs", "cost"):
        return f"{most:.2f}× the {what}"
    return " ".join([size(most), {"peak": "at the peak", "saved": "saved"}.get(what, f"of {what}")])


def test_the_text_states_the_budgets_and_sizes_that_are_judged(lesson):
    def words(task, platform):
        return " and ".join(starmap(spoken, task.budgets(platform).items()))

    def statement(task):
        tpu, cpu = words(task, "tpu"), words(task, "cpu")
        return f"{tpu}, for {spelled(task.large)}." + (f" On a cpu-8: {cpu}." if cpu != tpu else "")

    stated = BUDGET.findall(written(read("lessons", lesson), "markdown"))
    tasks = [task for task in exercises.by_lesson()[lesson] if isinstance(task, Task)]
    assert [" ".join(text.split()) for text in stated] == list(map(statement, tasks))


@pytest.mark.parametrize("folder", ["lessons", "solutions"])
def test_it_is_small_and_names_no_path_of_the_machine_that_ran_it(lesson, folder):
    assert (ROOT / folder / f"{lesson}.ipynb").stat().st_size < 1_000_000
    assert not re.search(r"(?<![\w.])/(tmp|root|home|work|Users)/", printed(read(folder, lesson)))
