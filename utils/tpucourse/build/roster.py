"""Who is in the class, under every name that a submission may carry."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tpucourse.build.spreadsheets import read_table
from tpumem.model import TpumemError

_EMAILS = ("email", "e mail", "email address", "e mail address")
# The first of these that a student has is their id in releases and grades.
_IDS = (
    *("sis login id", "sis user id", "student id", "studentid", "student number", "sid", "id"),
    *("user id", "username", "user name", "login", "login id", "netid", "net id", *_EMAILS),
)
_NAMES = ("name", "student", "student name", "full name")
_NOT_STUDENTS = ("points possible", "student, test", "test student")  # rows that Canvas adds


@dataclass(frozen=True)
class Student:
    id: str
    name: str = ""
    aliases: tuple[str, ...] = ()
    canvas_id: str = ""
    sis_user_id: str = ""
    sis_login_id: str = ""
    section: str = ""


def canonical(text: str) -> str:
    """An id without what spreadsheets and file systems change: case, accent form, leading zeros."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", canonical(name))


class Roster:
    def __init__(self, students: Iterable[Student] = ()) -> None:
        self.students = list(students)
        self._known: dict[tuple[str, str], set[Student]] = defaultdict(set)
        for student in self.students:
            self._known["id", canonical(student.id)].add(student)
            self._known["canvas", canonical(student.canvas_id)].add(student)
            self._known["name", _letters(student.name)].add(student)
            for alias in student.aliases:
                self._known["alias", canonical(alias)].add(student)

    def find(self, text: str, canvas_id: str = "") -> Student | None:
        """The one student that `text` stands for. Of two with the same name, neither is taken."""
        tries = [("canvas", canonical(canvas_id)), ("id", canonical(text))]
        for kind, wanted in [*tries, ("alias", canonical(text)), ("name", _letters(text))]:
            found = self._known.get((kind, wanted), set()) if wanted else set()
            found = {s for s in found if kind == "canvas" or not (canvas_id and s.canvas_id)}
            if len(found) == 1:
                return next(iter(found))
        return None


def _id(text: str, where: str) -> str:
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+|\d{1,3}([., '’]\d{3})+([.,]0+)?", text, re.IGNORECASE):
        raise TpumemError(
            f"{where}: a spreadsheet has turned an id into the number {text}. "
            "Format that column as text, fill it in again and save"
        )
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _student(row: dict[str, str], where: str) -> Student | None:
    parts = [row.get("last name", ""), row.get("first name", "")]
    name = next((row[key] for key in _NAMES if key in row), ", ".join(filter(None, parts)))
    ids = {key: _id(row[key], where) for key in _IDS if key in row}
    if name.lower() in _NOT_STUDENTS or not (ids or name):
        return None
    if not ids:
        raise TpumemError(f"{where}: {name!r} has no id. Give one, or delete the row")
    logins = [ids[key].partition("@")[0] for key in _EMAILS if key in ids]
    from_canvas = "id" in ids and bool({"sis login id", "sis user id", "section"} & row.keys())
    return Student(
        id=next(iter(ids.values())),
        name=name,
        aliases=(*ids.values(), *logins),
        canvas_id=ids["id"] if from_canvas and row.keys().isdisjoint(["name"]) else "",
        sis_user_id=ids.get("sis user id", ""),
        sis_login_id=ids.get("sis login id", ""),
        section=row.get("section", ""),
    )


def read_roster(path: Path) -> Roster:
    """A gradebook exported from Canvas, Gradescope's roster, or any sheet with a column of ids."""
    wanted = "a column of ids, called id, student id, username, email or SIS Login ID"
    table = read_table(path, lambda headings: not headings.isdisjoint(_IDS), wanted)
    seen: dict[str, tuple[int, Student]] = {}
    for line, row in table.rows:
        if student := _student(row, f"{path}, line {line}"):
            first_line, first = seen.setdefault(canonical(student.id), (line, student))
            if first.name != student.name:  # a student in two sections is listed twice
                raise TpumemError(
                    f"{path}: lines {first_line} and {line} give the id {student.id!r} to two names"
                )
    if not seen:
        raise TpumemError(f"{path}: has a header and no students")
    return Roster(student for _, student in seen.values())
