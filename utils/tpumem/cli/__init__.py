"""The `tpumem` command.

Each of `COMMANDS` is a module of this package, with a docstring, `configure(parser)` and
`run(args)`. They import what they need inside `run`, which keeps start-up quick.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from tpumem import __version__
from tpumem.model import TpumemError

COMMANDS = (
    *("report", "shape", "export", "doctor", "lessons"),
    *("build", "record", "release", "grade", "gradescope"),
)


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    # argparse makes a formatter for every argument, and one with no width imports three codecs.
    quick = partial(argparse.HelpFormatter, width=80)
    about = "See why a JAX training step runs out of TPU memory."
    parser = argparse.ArgumentParser(prog="tpumem", description=about, formatter_class=quick)
    parser.add_argument("--version", action="version", version=f"tpumem {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        module = import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(
            name, help=about.split("\n")[0], description=about, formatter_class=quick
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    for each in (parser, *commands.choices.values()):
        each.formatter_class = argparse.HelpFormatter  # help itself fits the terminal
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Bad input gets one line on standard error and exit status 2."""
    argv = sys.argv[1:] if argv is None else argv
    chosen = argv[:1] if argv and argv[0] in COMMANDS else COMMANDS  # import no other
    args = _parser(chosen).parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):  # a Windows pipe cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TpumemError, OSError) as error:
        print(f"tpumem: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
