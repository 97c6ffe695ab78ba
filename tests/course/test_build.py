import nbformat
import pytest

import tpumem
from tpucourse.build.notebooks import without_answers
from tpumem.cli import main

SCRIPT = """\
# %% [markdown]
# # A lesson

# %%
### BEGIN SOLUTION
half = 21
answer = 2 * half
### END SOLUTION
print("answer", answer)
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "course").mkdir()
    (tmp_path / "course" / "course.toml").write_text('title = "A course"')
    (tmp_path / "course" / "01_tiny.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_build_writes_both_notebooks_and_keeps_a_students_work(checkout, capsys):
    student, script = checkout / "lessons" / "01_tiny.ipynb", checkout / "course" / "01_tiny.py"
    assert main(["build", "--check"]) == 1 and not student.exists()
    assert main(["build"]) == 0 and main(["build", "--check"]) == 0
    solution = nbformat.read(checkout / "solutions" / "01_tiny.ipynb", 4)
    assert solution.cells[-1].outputs[0].text == "answer 42\n"
    notebook = nbformat.read(student, 4)
    assert notebook.cells[-1].source.startswith("answer = ...") and not notebook.cells[-1].outputs

    script.write_text(SCRIPT.replace("A lesson", "The lesson"))
    assert main(["build", "--check"]) == 1
    notebook.cells[-1].source = "answer = 41"
    nbformat.write(notebook, student)
    assert main(["build"]) == 2
    assert "has been edited" in capsys.readouterr().err and "answer = 41" in student.read_text()


def test_the_syllabus_gets_colab_links_to_the_repository(checkout):
    (checkout / "course" / "01_tiny.py").unlink()
    (checkout / "course" / "course.toml").write_text('repository = "owner/name"')
    syllabus = checkout / "course" / "syllabus.md"
    syllabus.write_text("[Colab][01_tiny]\n\n[01_tiny]: https://example.com\n")
    assert main(["build"]) == 0
    assert syllabus.read_text().endswith("/github/owner/name/blob/main/lessons/01_tiny.ipynb\n")


def test_a_failing_solution_is_named_and_not_written(checkout, capsys):
    (checkout / "course" / "01_tiny.py").write_text(SCRIPT.replace("2 * half", "half / 0"))
    assert main(["build"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert not (checkout / "solutions").exists()


def test_an_unknown_lesson_or_folder_is_explained(checkout, capsys, monkeypatch):
    assert main(["build", "7"]) == 2
    monkeypatch.chdir(checkout.parent)
    assert main(["build"]) == 2
    errors = capsys.readouterr().err
    assert "no lesson '7'; choose from 01_tiny" in errors and "no course/course.toml" in errors


def test_an_answer_in_a_function_becomes_a_raise():
    code = "def f():\n    ### BEGIN SOLUTION\n    return 1\n    ### END SOLUTION"
    assert without_answers(code) == "def f():\n    # Your code here.\n    raise NotImplementedError"


@pytest.mark.parametrize(
    "code",
    [
        "### BEGIN SOLUTION\nx = 1",
        "## begin solution\nx = 1\n## end solution",
        "### BEGIN SOLUTION\nx = 1\n### BEGIN SOLUTION\ny = 1\n### END SOLUTION",
        "### BEGIN SOLUTION\nprint(1)\n### END SOLUTION",
    ],
)
def test_a_marker_that_would_leak_an_answer_is_refused(code):
    with pytest.raises(tpumem.TpumemError, match=r"SOLUTION|solution|assigning"):
        without_answers(code)
