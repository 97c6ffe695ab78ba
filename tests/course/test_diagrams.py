from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from tests.course.saved import LESSONS, read, written
from tpucourse import diagrams

ARGUMENTS = {"budget": ({"state": 11e9, "gradients": 4e9, "inputs": 4e9}, 30e9)}
NAMES = "chip gpt all_reduce splits loops block trades scores shardings budget"

pytestmark = pytest.mark.parametrize("name", NAMES.split())


def test_its_words_are_on_opaque_paper_and_clear_of_each_other(name):
    figure = getattr(diagrams, name)(*ARGUMENTS.get(name, ()))
    FigureCanvasAgg(figure).draw()
    assert figure.get_facecolor() == (1, 1, 1, 1)
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    words = [(text.get_text(), text.get_window_extent()) for text in texts]
    assert len(words) > 5
    assert [text for text, box in words if figure.bbox.count_contains(box.corners()) < 4] == []
    assert [(a, b) for (a, x), (b, y) in combinations(words, 2) if x.overlaps(y)] == []


def test_a_lesson_shows_it(name):
    assert any(f"diagrams.{name}(" in written(read("lessons", n), "code") for n in LESSONS)
