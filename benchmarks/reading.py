"""How long `tpumem report` takes, beside XProf's converter, as whole processes.

Run as `python -m benchmarks.reading`. It needs 1.2 GB of scratch disk.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

import tpumem
from tpucourse import recorded
from tpumem.formats.xplane import write_trace
from tpumem.hlo.schema import messages

REPEATS = 11
CONVERT = """
import sys
from xprof.convert import raw_to_tool_data as convert
convert.xspace_to_tool_names(sys.argv[1:2])  # copies the programs out of the trace
options = {"module_name": sys.argv[2], "memory_space": "0"}
assert "peakHeapMib" in str(convert.xspace_to_tool_data(sys.argv[1:2], "memory_viewer", options)[0])
"""
# A process starts with its parent's peak of memory, so a small one starts it.
MEASURE = """
import os, sys, time
started = time.perf_counter()
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(bool(status))
"""
EVENTS = messages(
    "events",
    {
        "Space": "planes=1:*Plane",
        "Plane": "name=2:string lines=3:*Line",
        "Line": "name=2:string events=4:*Event",
        "Event": "metadata_id=1:int64 offset_ps=2:int64 duration_ps=3:int64",
    },
)


@dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.wall * 1e3:5.0f} ms wall {self.cpu * 1e3:5.0f} ms CPU {self.megabytes:5.0f} MB"
        )


def write_large_trace(profile: tpumem.Profile, folder: Path, n_bytes: int) -> Path:
    """A real program after `n_bytes` of filler events, in planes of 17 MB."""
    line = EVENTS["Line"](name="XLA Ops")
    for n in range(10_000):
        line.events.add(metadata_id=n % 100, offset_ps=10**12 + n * 10**6, duration_ps=10**6)
    space = EVENTS["Space"](planes=[{"name": "/device:TPU:0", "lines": [line] * 120}])
    plane, path = space.SerializeToString(), folder / "host.xplane.pb"
    with path.open("wb") as file:
        while file.tell() < n_bytes:
            file.write(plane)
        file.write(write_trace(profile, "host"))
    return path


def run(*arguments: str | Path) -> Usage:
    command = [sys.executable, "-S", "-c", MEASURE, *map(str, arguments)]
    measured = subprocess.run(command, capture_output=True, text=True, check=True)
    return Usage(*map(float, measured.stdout.splitlines()[-1].split()))


def median(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*map(astuple, usages), strict=True)))


def ours(trace: Path) -> Usage:
    return run("-m", "tpumem", "report", trace)


def theirs(trace: Path, module: str) -> Usage:
    with tempfile.TemporaryDirectory() as scratch:  # it writes beside what it reads
        return run("-c", CONVERT, shutil.copy(trace, scratch), f"{module}(1)")


def side_by_side(title: str, profile: tpumem.Profile, folder: Path, filler: int = 0) -> None:
    """The two take turns, so that a busy moment falls on both."""
    trace = write_large_trace(profile, folder, filler) if filler else _exported(profile, folder)
    pairs = [(ours(trace), theirs(trace, profile.module)) for _ in range(3 if filler else REPEATS)]
    our, their = map(median, zip(*pairs, strict=True))
    print(f"{title}: {len(profile.buffers):,} buffers, {trace.stat().st_size / 1e6:.1f} MB")
    print(f"  tpumem {our}\n  XProf  {their}", flush=True)


def _exported(profile: tpumem.Profile, folder: Path) -> Path:
    return next(tpumem.export(profile, folder).iterdir())


def chain(length: int) -> tpumem.Profile:
    """The gradient of `length` steps that cannot be fused, each of which saves an array."""
    import jax

    def steps(x: jax.Array) -> jax.Array:
        for _ in range(length):
            x = jax.lax.optimization_barrier(jax.numpy.sin(x))
        return x.sum()

    x = jax.ShapeDtypeStruct((256, 256), "float32")
    return tpumem.profile(jax.grad(steps), x, device="v3-8", cycles=False, progress=False)


def in_process(profile: tpumem.Profile) -> float:
    """CPU seconds to read and explain, without Python's start-up, which would flatter."""
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        str(tpumem.diagnose(tpumem.load(profile.hlo_proto)))
        seconds.append(time.process_time() - started)
    return min(seconds)


def main() -> None:
    gpt = recorded("gpt")
    few, many = chain(150), chain(1500)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # both get bytecode, as after pip install
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        side_by_side("GPT step", gpt, folder)
        side_by_side("GPT step after 100 MB of events", gpt, folder, 10**8)
        trace = write_large_trace(gpt, folder, 10**9)
        large = median(ours(trace) for _ in range(3))
        print(f"GPT step after 1 GB of events\n  tpumem {large}")
        trace.unlink()  # or the disk is still writing it during the next runs
        side_by_side("Short chain", few, folder)
        side_by_side("Long chain", many, folder)
    growth = len(many.buffers) / len(few.buffers)
    cost = in_process(many) / in_process(few)
    print(f"{growth:.1f} times the buffers take {cost:.1f} times the CPU, start-up excluded")


if __name__ == "__main__":
    main()
