"""The modules in a set of files, run by run, each with its peak and a way to read it."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tpumem.formats import dumps, limits
from tpumem.formats.files import File, Search
from tpumem.formats.kinds import Kind
from tpumem.formats.peaks import Programs, name_and_peak
from tpumem.formats.xplane import read_trace
from tpumem.model import FormatError, Profile
from tpumem.model.record import record

_PROFILES = (Kind.XPLANE, Kind.HLO_PROTO, Kind.ASSIGNMENT, Kind.VIEWER_JSON, Kind.SAVED)
_STAMP = re.compile(r"(\d{4})[-_](\d\d)[-_](\d\d)[-_ T](\d\d)[-_:](\d\d)[-_:](\d\d)")
_NO_PROGRAM = (
    "the trace has no compiled program in it, so it says nothing about buffers. Capture one with "
    "a recent JAX, running a jitted function inside `with jax.profiler.trace(folder):`, or use "
    "tpumem.profile, which needs no device"
)
_UNASSIGNED = (
    "the program has no buffer assignment; in an XLA dump only *after_optimizations.hlo.pb and "
    "*buffer-assignment.txt have one"
)


@record
class Module:
    """One compiled program in a source. Pass its `name` or its `label` to `tpumem.load`."""

    name: str
    peak_bytes: int | None
    label: str  # tells two compiles of one function apart: `jit_step(12)`
    run: str  # the folder that it is in
    host: str
    file: str


class Entry(NamedTuple):
    module: Module
    kind: Kind
    read: Callable[[], Profile]


def _age(files: list[File]) -> tuple[float, str]:
    """Copying resets a file's date, so the time in a run's name counts for more."""
    if stamps := _STAMP.findall(files[0].folder):
        return time.mktime((*map(int, stamps[-1]), 0, 0, -1)), files[0].folder  # type: ignore[arg-type]
    return max(file.modified for file in files), files[0].folder


def _read_whole(file: File, dump: dumps.Dump) -> Profile | None:
    """Each reader is imported when it is needed, which keeps start-up quick."""
    if file.kind is Kind.ASSIGNMENT:
        return dump.read_text()
    if file.kind is Kind.SAVED:
        from tpumem.formats.archives import read_saved_file

        return read_saved_file(file)
    if file.kind is Kind.VIEWER_JSON:
        from tpumem.formats.viewer_json import read_viewer_json

        return read_viewer_json(file.text())
    from tpumem.formats.oom import read_message

    return read_message(file.text(limits.MESSAGE_BYTES))


class Catalog:
    """`beside` are files that may explain those of the search, and are not listed themselves."""

    def __init__(self, search: Search, beside: Mapping[str, File]) -> None:
        self._search = search
        self._folders: dict[str, dict[str, File]] = defaultdict(lambda: dict(beside))
        for file in search.files:
            self._folders[file.folder][file.basename] = file
        self._programs = Programs()
        self.unassigned: list[File] = []

    def _grouped(self, *kinds: Kind) -> list[list[File]]:
        runs = defaultdict(list)
        for file in self._search.files:
            if file.kind in kinds:
                runs[file.folder].append(file)
        return sorted(runs.values(), key=_age, reverse=True)

    def count_runs(self) -> int:
        return len(self._grouped(*_PROFILES))

    def runs(self) -> Iterator[list[Entry]]:
        """Newest first, each read only when it is reached. Logs count where there is no profile."""
        for kinds in (_PROFILES, (Kind.TEXT,)):
            found = False
            for files in self._grouped(*kinds):
                if entries := self._run(files):
                    found = True
                    yield sorted(entries, key=lambda entry: -(entry.module.peak_bytes or 0))
            if found:
                return

    def _run(self, files: list[File]) -> list[Entry]:
        entries: list[Entry] = []
        listed: set[str] = set()
        for file in sorted(
            files, key=lambda f: _PROFILES.index(f.kind) if f.kind in _PROFILES else 0
        ):
            # XProf copies a trace's programs out beside it, and a dump may be in both forms.
            label = dumps.stem(file) or file.basename.removesuffix(".hlo_proto.pb")
            if label not in listed:
                with self._search.trying(file.name):
                    added = (
                        self._traced(file)
                        if file.kind is Kind.XPLANE
                        else self._single(file, label)
                    )
                    entries += added
                    listed.update(entry.module.label for entry in added)
        return entries

    def _traced(self, file: File) -> list[Entry]:
        with file.open() as stream:
            trace = read_trace(stream)
        host, entries = trace.host or file.basename.removesuffix(".xplane.pb"), []
        for label, program in trace.programs.items():
            name, peak, data = self._programs.measure(program)
            if peak is not None:
                module = Module(name, peak, label, file.folder, host, file.name)
                read = partial(self._programs.read, data, **trace.known)
                entries.append(Entry(module, file.kind, read))
        if not entries:
            raise FormatError(_NO_PROGRAM)
        return entries

    def _single(self, file: File, label: str) -> list[Entry]:
        dump = dumps.Dump(file, self._folders[file.folder])
        if file.kind is Kind.HLO_PROTO:
            name, peak = name_and_peak(file.read(limits.PROGRAM_BYTES))
            if peak is None:
                self.unassigned.append(file)
                return []
            return [
                Entry(
                    Module(name, peak, label, file.folder, "", file.name),
                    file.kind,
                    dump.read_proto,
                )
            ]
        if (whole := _read_whole(file, dump)) is None:
            return []
        module = Module(whole.module, whole.peak_bytes, label, file.folder, "", file.name)
        return [Entry(module, file.kind, lambda: whole)]

    def why_empty(self) -> FormatError:
        search = self._search
        if search.problems:
            return search.problems[0]
        if self.unassigned:
            return FormatError(f"{self.unassigned[0].name}: {_UNASSIGNED}")
        alone = len(search.files) == 1 and search.files[0].name == search.name
        for file in search.files:
            if file.kind is Kind.TEXT and alone:
                return FormatError(f"{file.name}: is text with no out-of-memory message in it")
            if alone or file.kind in (Kind.MODULE, Kind.TIMELINE):
                return FormatError(f"{file.name}: is {file.kind.value}")
        count = len(search.files)
        return FormatError(
            f"{search.name}: holds no profile ({count} file{'s' * (count != 1)} read). Expected an "
            "*.xplane.pb, an HloProto, an XLA dump, memory viewer JSON, a saved profile or a log "
            "with an out-of-memory message"
        )
