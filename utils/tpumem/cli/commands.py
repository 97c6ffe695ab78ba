"""The library's subcommands."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from tpumem.compiler.doctor import Level, examine
from tpumem.formats import limits
from tpumem.formats.files import naming, read_up_to
from tpumem.formats.loading import load, modules
from tpumem.formats.shapes import explain_shape
from tpumem.formats.xplane import export
from tpumem.model import TpumemError, printable
from tpumem.views import report
from tpumem.views.page import write_page


class Report:
    """Explain the peak of a profile or of an out-of-memory error.

    PATH is a TensorBoard log folder, an XLA dump, a profile file, or a text file that holds the
    error. `-` reads standard input.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "path", metavar="PATH", help="a file, a folder, or - for standard input"
        )
        parser.add_argument(
            "--module", metavar="NAME", help="the program (default: the highest peak)"
        )
        parser.add_argument("--device", help="hold the peak against this TPU's capacity, e.g. v3-8")
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        either = parser.add_mutually_exclusive_group()
        either.add_argument(
            "--html", metavar="FILE", type=Path, help="also write the viewer as a page"
        )
        either.add_argument("--list", action="store_true", help="list the programs in PATH instead")

    def run(self, args: argparse.Namespace) -> None:

        try:
            print(_listing(args) if args.list else _report(args))
        except TpumemError as error:  # it may quote a name from the file
            raise TpumemError(printable(str(error))) from error


class Shape:
    """Say how many bytes a shape takes on a TPU, and which axis pads it."""

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "shape", help="in quotes, such as 'f32[32,2048,1,12608]{1,3,0,2:T(8,128)}'"
        )
        parser.add_argument("--json", action="store_true", help="print one JSON object")

    def run(self, args: argparse.Namespace) -> None:

        explained = explain_shape(args.shape)
        facts = {
            "shape": str(explained.shape),
            "bytes": explained.bytes,
            "unpadded_bytes": explained.unpadded_bytes,
            "padded_axes": [asdict(axis) for axis in explained.padded_axes],
            "causes": explained.causes,
            "assumptions": explained.assumptions,
        }
        print(json.dumps(facts, indent=2) if args.json else explained)


class Export:
    """Write a profile as a log folder for the memory viewer of TensorBoard and XProf."""

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("path", help="a saved profile, an XLA dump or a trace; - reads stdin")
        parser.add_argument("--logdir", required=True, type=Path, help="the folder to add a run to")
        parser.add_argument("--module", help="which program; the default has the highest peak")

    def run(self, args: argparse.Namespace) -> None:

        source = sys.stdin.buffer.read() if args.path == "-" else Path(args.path)
        if isinstance(source, Path) and args.logdir.resolve().is_relative_to(source.resolve()):
            raise TpumemError(
                f"{args.logdir}: is in {source}, which is only read; choose another folder"
            )
        profile = load(source, args.module)
        try:
            folder = export(profile, args.logdir)
        except TpumemError as error:
            raise TpumemError(f"{args.path}: {error}") from None
        print(f"Wrote {profile.module} to {folder}")
        print(f"Run `xprof --logdir {shlex.quote(str(args.logdir))}` and choose Memory Viewer.")


class Doctor:
    """Check this installation, and say how to mend it. Exits with 1 if something is broken."""

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--quick", action="store_true", help="skip the trial compile")

    def run(self, args: argparse.Namespace) -> int:

        broken = False
        for finding in examine(trial=not args.quick):
            print(f"{finding.level:<7}{finding.text}", flush=True)
            broken = broken or finding.level is Level.BROKEN
        return int(broken)


def _source(path: str) -> bytes | Path:

    if path != "-":
        return Path(path)
    with naming("standard input"):
        return read_up_to(sys.stdin.buffer, limits.PROGRAM_BYTES)


def _listing(args: argparse.Namespace) -> str:

    found = modules(_source(args.path))
    return json.dumps(report.modules_data(found)) if args.json else report.module_list(found)


def _report(args: argparse.Namespace) -> str:

    source = _source(args.path)
    page = args.html and args.html.expanduser().resolve()
    if page and isinstance(source, Path) and page.is_relative_to(source.expanduser().resolve()):
        raise TpumemError(f"--html {args.html}: this would change {source}; choose another place")
    profile = load(source, args.module, device=args.device)
    if page:
        write_page(profile, args.html)
    return json.dumps(report.report_data(profile)) if args.json else report.report(profile)
