"""The files that a machine needs in order to run this checkout's solutions."""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

import nbformat

from scripts.environments import ROOT, build_wheel
from tpucourse.build import setup_cell
from tpucourse.build.course import Course
from tpumem.model import TpumemError


@dataclass(frozen=True)
class Staged:
    runner: Path
    wheel: Path
    notebooks: list[Path]


def add_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="a number; default: all")
    parser.add_argument("--out", type=Path, default=ROOT / out, help=f"results; default: {out}")
    parser.add_argument(
        "--published",
        action="store_true",
        help="install from the repository in course.toml, as students do, and not this checkout",
    )


def _copy_solution(course: Course, lesson: str, folder: Path, published: bool) -> Path:
    path = course.root / "solutions" / f"{lesson}.ipynb"
    if not path.is_file():
        raise TpumemError(f"{path} is missing; run `tpumem build`")
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "setup" in cell.metadata.get("tags", []) and not published:
            cell.source = setup_cell.setup_cell(Course(course.root, {}))
    nbformat.write(notebook, folder / path.name)
    return folder / path.name


def stage(course: Course, lessons: list[str], folder: Path, published: bool = False) -> Staged:
    """Fill `folder`. Unless `published`, each setup cell installs the wheel that is put there."""
    notebooks = [
        _copy_solution(course, source.stem, folder, published) for source in course.sources(lessons)
    ]
    runner = shutil.copy(Path(__file__).with_name("run_notebooks.py"), folder)
    return Staged(Path(runner), build_wheel(folder), notebooks)
