from dataclasses import replace

from tests.grading.classroom import KEPT, LEAN, LESSON, MAPPED, answered, known
from tpucourse.grading.planning import plan


def script(cells, lesson=None, **options):
    steps = plan(lesson or known()[LESSON], cells, **options)
    return "\n".join(step.get("source") or f"<{step['exercise']}>" for step in steps)


def test_demonstrations_are_skipped_even_within_a_cell():
    cells = answered(mapped_loss=MAPPED, kept_bytes=KEPT)
    assert "import jax" in script(cells) and MAPPED in script(cells)
    assert "profile(" not in script(cells) and "tpumem.plot(" not in script(cells)
    assert "tpumem.plot(" in script(cells, every_cell=True)


def test_what_an_answer_uses_is_run_with_all_that_it_needs():
    given = ["setup", "a = 1\nb = [a]\nc = 3", "b.append(2)\nprint(c)", "kept_bytes = ..."]
    lesson = replace(known()[LESSON], cells=given)
    for answer in ("kept_bytes = sum(b)", "%time kept_bytes = sum(b)"):
        ran = script([*given[:-1], answer], lesson)
        assert "a = 1\nb = [a]\nb.append(2)" in ran and "c = 3" not in ran


def test_an_answer_is_collected_before_a_later_cell_redefines_its_helper():
    ran = script([*answered(mapped_loss="return helper(h)"), "def helper(x): ..."])
    assert ran.index("<map-forward>") < ran.index("def helper")


def test_a_stub_below_a_filled_copy_does_not_undo_it():
    cells = answered()
    stub = next(i for i, cell in enumerate(cells) if "def lean_loss" in cell)
    cells.insert(stub, answered(lean_loss=LEAN)[stub])
    between = script(cells).partition(LEAN)[2].partition("<map-gradient>")[0]
    assert "def lean_loss" not in between


def test_an_untouched_notebook_is_not_run():
    assert plan(known()[LESSON], [cell + " \n" for cell in answered()]) == []
