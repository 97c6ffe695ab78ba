"""What a student calls in a notebook: `given`, `check`, `hints` and `progress`."""

import base64
import io
import os
import re
from html import escape
from typing import Any

from tpucourse import exercises
from tpucourse.checking.handover import hand_over
from tpucourse.checking.judging import judge
from tpucourse.exercises.definition import Question, Status, Verdict
from tpucourse.notebook import setup
from tpumem.model import TpumemError
from tpumem.views.notebook import Output
from tpumem.views.palette import GREEN, GREY, ORANGE, VERMILION

_LOOKS: dict[Status, tuple[str, str]] = {
    "correct": ("✓", GREEN),
    "over budget": ("△", ORANGE),
    "wrong": ("✗", VERMILION),
    "error": ("✗", VERMILION),
    "not attempted": ("○", GREY),
}
_statuses: dict[str, Status] = {}


def _html(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def given(exercise_id: str) -> Any:
    """What an exercise is about. Its sizes depend on your variant of the course."""
    exercise = exercises.find(exercise_id)
    if not isinstance(exercise, Question):
        raise TpumemError(f"the exercise {exercise_id!r} asks for a function, and gives nothing")
    return exercise.given(setup.variant())


def verdict_picture(verdict: Verdict) -> str:
    """The answer's memory curve as a PNG in base64; empty if nothing was compiled."""
    if (compiled := verdict.profile) is None:
        return ""
    from tpumem.views.plots import plot

    visible = (b for b in compiled.peak_buffers if b.bytes > (compiled.peak_bytes or 0) / 50)
    largest = next((b for b in visible if b.kind == "temporary"), False)
    figure = plot(compiled, budget=verdict.budget, labels=["Your answer"], highlight=largest)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90, metadata={"Software": None})
    return base64.b64encode(png.getvalue()).decode()


def verdict_html(title: str, verdict: Verdict) -> str:
    """A verdict with the answer's own memory curve, for a notebook or a feedback page."""
    mark, colour = _LOOKS[verdict.status]
    picture = ""
    if data := verdict_picture(verdict):
        alt = "The memory curve of your answer, against the budget"
        picture = f'<img alt="{alt}" style="max-width:100%" src="data:image/png;base64,{data}">'
    return (
        f'<div style="border-left:4px solid {colour};padding:2px 12px">'
        f"<p><b>{mark} {escape(title)}: {verdict.status}.</b> {_html(verdict.message)}</p>"
        f"{picture}</div>"
    )


def check(exercise_id: str, answer: Any) -> Output | None:
    """Judge an answer as the grader will, and say why if it fails."""
    if os.environ.get("TPUMEM_GRADING"):  # the grader collects the answers and judges them itself
        return None
    exercise = exercises.find(exercise_id)
    verdict = judge(exercise, hand_over(exercise, answer), setup.variant())
    _statuses[exercise_id] = verdict.status
    text = f"{_LOOKS[verdict.status][0]} {exercise.title}: {verdict.status}. {verdict.message}"
    return Output(text, verdict_html(exercise.title, verdict))


def hints(exercise_id: str) -> Output:
    """Hints that open one at a time."""
    texts = exercises.find(exercise_id).hints
    html = "".join(
        f'<details><summary style="cursor:pointer">Hint {i} of {len(texts)}</summary>'
        f"<p>{_html(text)}</p>"
        for i, text in enumerate(texts, 1)
    )
    return Output(f"({len(texts)} hints)", html + "</details>" * len(texts))


def progress(lesson: int) -> Output:
    """Where you stand in a lesson, by the checks that you have run since the kernel started."""
    found = [e for name, e in exercises.by_lesson().items() if int(name[:2]) == lesson]
    if not found:
        raise TpumemError(f"there is no lesson {lesson!r}")
    rows = [(e.title, _statuses.get(e.id, "not attempted")) for e in found[0]]
    done = sum(status == "correct" for _, status in rows)
    lines = [f"{_LOOKS[status][0]} {title}: {status}" for title, status in rows]
    return Output("\n".join([f"Lesson {lesson}: {done} of {len(rows)} done", *lines]))
