"""The `tpumem` command.

A subcommand is a class with `configure(parser)` and `run(args)`, whose docstring is its help.
"""

import argparse
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

from tpucourse import cli as course
from tpumem import __version__
from tpumem.cli import commands as library
from tpumem.model import TpumemError, printable

COMMANDS: dict[str, Any] = {
    "run": library.Run,
    "report": library.Report,
    "shape": library.Shape,
    "export": library.Export,
    "doctor": library.Doctor,
    "lessons": course.Lessons,
    "build": course.Build,
    "record": course.Record,
    "release": course.Release,
    "grade": course.Grade,
    "gradescope": course.Gradescope,
}


def _parser() -> argparse.ArgumentParser:
    about = "See why a JAX training step runs out of TPU memory."
    parser = argparse.ArgumentParser(prog="tpumem", description=about)
    parser.add_argument("--version", action="version", version=f"tpumem {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command_class in COMMANDS.items():
        command, about = command_class(), inspect.getdoc(command_class) or ""
        subparser = subparsers.add_parser(name, help=about.split("\n")[0], description=about)
        command.configure(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Bad input gets one line on standard error and exit status 2."""
    args = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):  # a Windows pipe cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TpumemError, OSError) as error:
        print(f"tpumem: {printable(str(error))}", file=sys.stderr)  # it may quote a file
        return 2
    except KeyboardInterrupt:
        return 130
    return status
