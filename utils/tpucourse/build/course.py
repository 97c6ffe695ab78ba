"""A course's settings and scripts, and the notebooks that are installed with the package."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tpumem.model import TpumemError

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Course:
    root: Path  # holds course/, lessons/ and solutions/
    settings: dict[str, Any]

    @classmethod
    def find(cls, start: Path) -> Self:
        """The course that `start` is in."""
        start = start.resolve()
        for root in (start, *start.parents):
            path = root / "course" / "course.toml"
            if path.is_file():
                try:
                    return cls(root, tomllib.loads(path.read_text(encoding="utf-8-sig")))
                except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
                    raise TpumemError(f"{path}: {error}") from error
        raise TpumemError(f"no course/course.toml in {start} or above; run this in the checkout")

    def sources(self, wanted: list[str] | None = None) -> list[Path]:
        """The lessons' scripts: all of them, or those asked for by number or name."""
        paths = sorted((self.root / "course").glob("[0-9][0-9]_*.py"))
        chosen = set()
        for name in wanted or []:
            matches = [p for p in paths if p.stem == name or p.stem[:2] == name.zfill(2)]
            if not matches:
                known = ", ".join(path.stem for path in paths)
                raise TpumemError(f"there is no lesson {name!r}; choose from {known}")
            chosen.update(matches)
        return sorted(chosen) or paths


def shipped_notebooks() -> list[Path]:
    """The students' notebooks, which travel inside the package."""
    for folder in (_PACKAGE / "lessons", _PACKAGE.parent.parent / "lessons"):  # wheel, checkout
        if found := sorted(folder.glob("[0-9][0-9]_*.ipynb")):
            return found
    raise TpumemError("this copy of tpumem holds no lessons; in its checkout, run `tpumem build`")


def copy_lessons(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each lesson's path in `folder`, and whether it is new. What is there is kept."""
    sources = shipped_notebooks()
    if folder.exists() and not folder.is_dir():
        raise TpumemError(f"{folder} is a file; name a folder for the lessons")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        target = folder / source.name
        try:
            with target.open("xb") as copy:
                copy.write(source.read_bytes())
        except FileExistsError:
            yield target, False
        else:
            yield target, True
