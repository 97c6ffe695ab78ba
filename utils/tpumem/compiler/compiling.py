"""Run the TPU compiler on a lowered program, collect what it dumps, and keep that on disk."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpumem.compiler import jax_internals, runtime
from tpumem.compiler.lowering import Lowered
from tpumem.compiler.meshes import topology_options
from tpumem.formats.files import atomic_write
from tpumem.hlo.program import read_cycles
from tpumem.hlo.proto import parse_hlo_proto
from tpumem.model import CompilerError, FormatError, MiB, TpumemError

HBM_IS_FULL = re.compile(r"memory (in memory space|on) hbm|would exceed memory.*space=hbm", re.I)

_CACHE_FORMAT = 2
_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_LIBRARY_PATH")


@dataclass(frozen=True)
class Compiled:
    hlo_proto: bytes
    cycles: dict[str, int] | None  # None where code generation was skipped
    out_of_memory: bool


@dataclass(frozen=True)
class Job:
    """All that a compile depends on. It is made on the caller's thread, under its JAX settings."""

    lowered: Lowered
    module: Any  # in MLIR
    options: bytes

    @classmethod
    def of(cls, lowered: Lowered) -> "Job":
        dump = {"xla_dump_to": "dump", "xla_dump_hlo_as_proto": True}  # in the worker's folder
        return cls(lowered, *jax_internals.compile_request(lowered.program, dump))

    def write(self, folder: Path) -> None:
        facts = {
            "libtpu": str(Path(jax_internals.Global.LIBTPU_PATH.get()()).absolute()),
            "topology": topology_options(self.lowered.device),
            "places": self.lowered.places,
        }
        bytecode = jax_internals.Global.TO_BYTECODE.get()(self.module)
        (folder / "job.json").write_text(json.dumps(facts))
        (folder / "module").write_bytes(bytecode)
        (folder / "options").write_bytes(self.options)


def _dumped(folder: Path, stage: str) -> Path | None:
    return next(folder.glob(f"dump/*.{stage}.hlo.pb"), None)


def _run_worker(
    folder: Path, cycles: bool, timeout: float | None, tick: Callable[[float], None]
) -> None:
    # -P keeps the working folder off the worker's import path.
    command = [sys.executable, "-P", "-m", "tpumem.compiler.worker"]
    environment = runtime.COMPILE_ONLY | os.environ | {"JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path if p)
    started = time.monotonic()
    with (folder / "log").open("wb") as log:
        worker = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=environment
        )
    try:
        while worker.poll() is None:
            # Buffers are assigned in the first tenth or so of a compile; the rest makes code.
            if not cycles and _dumped(folder, "after_optimizations_after_buffer_assignment"):
                return
            elapsed = time.monotonic() - started
            if timeout is not None and elapsed > timeout:
                raise CompilerError(f"the compile was stopped after {timeout:g} s")
            tick(elapsed)
            time.sleep(0.02)
    finally:
        worker.kill()
        worker.wait()
    if worker.returncode:
        lines = (folder / "log").read_text(errors="replace").splitlines() or ["no message"]
        cause = next((line for line in lines if re.match(r"F\d{4} ", line)), lines[-1])
        raise CompilerError(f"the TPU compiler crashed (status {worker.returncode}): {cause}")


def compile_for_tpu(
    job: Job, cycles: bool, timeout: float | None, tick: Callable[[float], None]
) -> Compiled:
    """Compile, calling `tick` with the seconds so far. Running out of HBM is not an error."""
    with tempfile.TemporaryDirectory(prefix="tpumem-") as name:
        folder = Path(name)
        try:
            job.write(folder)
            _run_worker(folder, cycles, timeout, tick)
            return _read_dump(folder, cycles)
        except (OSError, TpumemError) as error:
            # XLA goes on when it cannot write its dump, so a full disk can look like anything.
            if isinstance(error, FormatError) or shutil.disk_usage(folder).free < MiB:
                raise CompilerError(
                    f"the compiler could not write its output, most likely because the disk that "
                    f"holds {folder.parent} is full. Free some space there, or set TMPDIR"
                ) from error
            used, machine = len(job.lowered.places), job.lowered.device
            if "RET_CHECK" in str(error) and 1 < used < (machine.count or 0):
                raise CompilerError(
                    f"the compiler refused a program on {used} of the {machine.count} devices of a "
                    f"{machine.name}. Use a mesh over all of them, or name a smaller TPU"
                ) from error
            raise


def _read_dump(folder: Path, cycles: bool) -> Compiled:
    error = (folder / "error").read_text() if (folder / "error").exists() else ""
    assigned = _dumped(folder, "after_optimizations")
    if assigned is None or (error and not HBM_IS_FULL.search(error)):
        raise CompilerError(f"the TPU compiler rejected the program: {error or 'no output'}")
    hlo_proto = assigned.read_bytes()
    if not parse_hlo_proto(hlo_proto).assignment.allocations:
        raise FormatError("the dump is cut short")
    estimates: dict[str, int] | None = {} if cycles or error else None
    if cycles and (generated := _dumped(folder, "after_codegen")):
        estimates = read_cycles(parse_hlo_proto(generated.read_bytes()).module)
    return Compiled(hlo_proto, estimates, bool(error))


def cache_path(job: Job) -> Path:
    """Where the compile of this program, for this device, by this compiler, belongs."""
    parts = [
        _CACHE_FORMAT,
        job.lowered.fingerprint(),
        job.lowered.device.name,
        job.options,
        [runtime.installed(package) for package in ("jax", "jaxlib", "libtpu")],
        [os.environ.get(name) for name in _FLAGS],
    ]
    return runtime.cache_folder() / f"{hashlib.sha256(repr(parts).encode()).hexdigest()}.zip"


def read_cache(path: Path) -> Compiled | None:
    try:
        with zipfile.ZipFile(path) as archive:  # its checksums catch damage
            return Compiled(archive.read("hlo.pb"), **json.loads(archive.read("facts.json")))
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def write_cache(path: Path, compiled: Compiled) -> None:
    """An entry that cannot be written, or read later, is simply compiled again."""
    # A program this large is mostly constants, which are slow to pack and hardly shrink.
    method = zipfile.ZIP_STORED if len(compiled.hlo_proto) > 32 * MiB else zipfile.ZIP_DEFLATED
    facts = {"cycles": compiled.cycles, "out_of_memory": compiled.out_of_memory}
    with (
        suppress(OSError),
        atomic_write(path) as draft,
        zipfile.ZipFile(draft, "w", method) as archive,
    ):
        archive.writestr("hlo.pb", compiled.hlo_proto)
        archive.writestr("facts.json", json.dumps(facts))
