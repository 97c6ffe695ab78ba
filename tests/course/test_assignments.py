import tomllib
from dataclasses import replace

import pytest

from tests.grading.classroom import COURSE, LESSON
from tpucourse.build.assignments import assignments
from tpumem.model import TpumemError


def configured(text):
    return assignments(replace(COURSE, settings=tomllib.loads(text)), ["6"])[LESSON]


def test_points_and_due_dates_come_from_the_settings():
    lesson = configured(
        f"grading.task = 3\n[lessons.{LESSON}]\ndue = 2027-02-05T23:59:00Z\n"
        "points.map-forward = 0.5"
    )
    assert [lesson.points[k] for k in ("map-forward", "kept-by-gradient", "map-gradient")] == [
        0.5,
        1,
        3,
    ]
    assert lesson.due == "2027-02-05T23:59:00+00:00"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("grading.tsak = 1", "'tsak'"),
        ("grading.over_budget = 50", "from 0 to 1"),
        ("grading.task = nan", "should be a number"),
        ("lessons.6.due = 2027-02-05", "'6'"),
        (f"lessons.{LESSON}.points.nothing = 1", "'nothing'"),
        (f"lessons.{LESSON}.due = 'Friday'", "without quotes"),
    ],
)
def test_a_slip_in_the_settings_is_named(text, says):
    with pytest.raises(TpumemError, match=says):
        configured(text)
