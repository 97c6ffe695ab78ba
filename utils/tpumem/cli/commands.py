"""The library's subcommands."""

import argparse
import json
import re
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tpumem.compiler import backends
from tpumem.diagnosis.gate import gate
from tpumem.doctor import Level, examine
from tpumem.formats import limits
from tpumem.formats.files import naming, read_up_to
from tpumem.formats.loading import load, modules
from tpumem.formats.saved import save
from tpumem.formats.shapes import explain_shape
from tpumem.formats.xplane import export
from tpumem.model import KiB, Profile, TpumemError, find_device
from tpumem.run.script import Script, profile_script
from tpumem.views import report
from tpumem.views.page import write_page


class Run:
    """Profile a training script's step, without changing the script.

    The script runs on as many CPU devices as the machine has, and is stopped just before its first
    step. Put tpumem's options before SCRIPT: all that follows it goes to the script.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--device", help="as in v3-8, h100-8 or cpu-8 (default: v5e-1, or an attached GPU)"
        )
        parser.add_argument(
            "--function",
            metavar="NAME",
            help="a jitted function (default: the first with a gradient)",
        )
        parser.add_argument(
            "--fit", action="store_true", help="also say what tpumem.fit makes of the step"
        )
        parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
        _add_report_options(parser)
        parser.add_argument(
            "script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments"
        )

    def run(self, args: argparse.Namespace) -> int:
        target, *rest = args.script[1:] if args.script[0] == "--" else args.script
        args.device = args.device or backends.default_name()
        script = Script(target, rest, args.is_module, args.device, args.function)
        then = None
        if args.fit:
            from tpumem.search.fit import fit_data
            from tpumem.search.largest import require_limit

            require_limit(find_device(args.device), args.budget)
            then = partial(fit_data, args.device, args.budget)
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # end the script too
        try:
            return _report(args, Path(target), lambda: profile_script(script, then))
        finally:
            signal.signal(signal.SIGTERM, before)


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
        parser.add_argument(
            "--device", help="hold the peak against this device's capacity, e.g. v3-8"
        )
        parser.add_argument("--list", action="store_true", help="list the programs in PATH instead")
        _add_report_options(parser)

    def run(self, args: argparse.Namespace) -> int:
        source = _source(args.path)
        if not args.list:
            return _report(
                args, source, lambda: (load(source, args.module, device=args.device), None)
            )
        if any(getattr(args, name) is not None for name in ("html", "save", "budget", "baseline")):
            raise TpumemError("--list goes with none of --html, --save, --budget and --baseline")
        found = modules(source)
        print(json.dumps(report.modules_data(found)) if args.json else report.module_list(found))
        return 0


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
        source = _source(args.path)
        if isinstance(source, Path) and _is_within(args.logdir, source):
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
        parser.add_argument("--quick", action="store_true", help="skip the trial compiles")
        parser.add_argument(
            "--device", help="a machine that must compile (default: one for each compiler here)"
        )

    def run(self, args: argparse.Namespace) -> int:
        broken = False
        for finding in examine(not args.quick, args.device):
            print(f"{finding.level:<7}{finding.text}", flush=True)
            broken = broken or finding.level is Level.BROKEN
        return int(broken)


def _source(path: str) -> bytes | Path:
    if path != "-":
        return Path(path)
    with naming("standard input"):
        return read_up_to(sys.stdin.buffer, limits.PROGRAM_BYTES)


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write the viewer as a page")
    parser.add_argument("--save", metavar="FILE", type=Path, help="also save the profile")
    group = parser.add_argument_group("limits", "The exit status is 1 if the program needs more.")
    group.add_argument("--budget", metavar="SIZE", type=_bytes, help="for one device, e.g. 12GiB")
    group.add_argument("--baseline", metavar="FILE", type=Path, help="an earlier --save or --json")
    group.add_argument(
        "--tolerance",
        metavar="PERCENT",
        type=_share,
        default=0.0,
        help="over the baseline (default: 0)",
    )


def _bytes(text: str) -> int:
    """GB is a power of 1000. GiB is a power of 1024, and so is G, as in the compiler's messages."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([KMGT])(IB|I|B)?|(B))?", text.strip().upper())
    if not found or not (found[2] or found[4] or float(found[1]) >= KiB):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 12GiB or 500MiB")
    power = "KMGT".index(found[2]) + 1 if found[2] else 0
    return round(float(found[1]) * (1000 if found[3] == "B" else 1024) ** power)


def _share(percent: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", percent):
        raise argparse.ArgumentTypeError(f"{percent!r} is not a percentage such as 2 or 0.5%")
    return float(percent.removesuffix("%")) / 100


def _report(
    args: argparse.Namespace, source: bytes | Path, make: Callable[[], tuple[Profile, Any]]
) -> int:
    """Options are checked before `make` is called, since it may take minutes.

    It returns the profile, and the outcome of `--fit` if there is one.
    """
    for flag, target in (("--html", args.html), ("--save", args.save)):
        for read in (source, args.baseline):
            if target and isinstance(read, Path) and _is_within(target, read):
                raise TpumemError(
                    f"{flag} {target}: this would change {read}; choose another place"
                )
    baseline = load(args.baseline) if args.baseline else None
    profile, fitted = make()
    if args.html:
        write_page(profile, args.html)
    if args.save:
        save(profile, args.save)
    is_limited = args.budget is not None or baseline is not None
    checked = gate(profile, args.budget, baseline, args.tolerance) if is_limited else None
    if args.json:
        data = report.report_data(profile, checked, args.budget)
        print(json.dumps(data | ({"fit": fitted} if fitted else {})))
    else:
        print(report.report(profile, args.budget))
        if fitted:
            print("\nWith tpumem.fit", *fitted["sentences"], sep="\n  ")
    if checked is None:
        return 0
    print(f"\n{checked}", file=sys.stderr if args.json else sys.stdout)
    return 0 if checked.passed else 1


def _is_within(path: Path, other: Path) -> bool:
    return path.expanduser().resolve().is_relative_to(other.expanduser().resolve())
