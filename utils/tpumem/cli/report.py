"""Explain the peak of a profile or of an out-of-memory error.

PATH is a TensorBoard log folder, an XLA dump, a profile file, or a text file that holds the
error. `-` reads standard input.
"""

import argparse
import json
import sys
from pathlib import Path

from tpumem.cli._startup import reading_quickly
from tpumem.model import TpumemError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder, or - for standard input")
    parser.add_argument("--module", metavar="NAME", help="the program (default: the highest peak)")
    parser.add_argument("--device", help="hold the peak against this TPU's capacity, e.g. v3-8")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--html", metavar="FILE", type=Path, help="also write the viewer as a page")
    either.add_argument("--list", action="store_true", help="list the programs in PATH instead")


def run(args: argparse.Namespace) -> None:
    from tpumem.analysis.words import printable

    try:
        with reading_quickly():
            print(_listing(args) if args.list else _report(args))
    except TpumemError as error:  # it may quote a name from the file
        raise TpumemError(printable(str(error))) from error


def _source(path: str) -> bytes | Path:
    from tpumem.formats import limits
    from tpumem.formats.files import naming, read_up_to

    if path != "-":
        return Path(path)
    with naming("standard input"):
        return read_up_to(sys.stdin.buffer, limits.PROGRAM_BYTES)


def _listing(args: argparse.Namespace) -> str:
    from tpumem.formats.loading import modules
    from tpumem.views import text

    found = modules(_source(args.path))
    return json.dumps(text.modules_data(found)) if args.json else text.module_list(found)


def _report(args: argparse.Namespace) -> str:
    from tpumem.formats.loading import load
    from tpumem.views import text

    source = _source(args.path)
    page = args.html and args.html.expanduser().resolve()
    if page and isinstance(source, Path) and page.is_relative_to(source.expanduser().resolve()):
        raise TpumemError(f"--html {args.html}: this would change {source}; choose another place")
    profile = load(source, args.module, device=args.device)
    if page:
        from tpumem.views.page import write_page

        write_page(profile, args.html)
    return json.dumps(text.report_data(profile)) if args.json else text.report(profile)
