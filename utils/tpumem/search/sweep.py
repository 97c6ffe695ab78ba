"""`tpumem.sweep`: compile many versions of a program, and set memory against time."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

from tpumem.compiler import backends
from tpumem.compiler.processes import usable_cpus
from tpumem.compiler.profiling import profile_job
from tpumem.cost.estimate import Cost, cost
from tpumem.model import Displayable, Profile, TpumemError, duration, find_device, printable, size
from tpumem.model.display import Output, output
from tpumem.model.formatting import an
from tpumem.views.progress import QUIET_SECONDS, Progress
from tpumem.views.table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEASURES = {"peak_bytes": "peak", "temp_bytes": "temporaries", "needed_bytes": "memory needed"}


@dataclass(frozen=True, repr=False)
class Row:
    """One variant's outcome. A variant that failed has an `error`, and no profile or cost."""

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)  # its point of the grid
    profile: Profile | None = None
    cost: Cost | None = None
    error: str | None = None
    is_reference: bool = False
    equal: bool | None = None  # to the reference's results; None if they were not compared
    remark: str = ""  # how they differ, or why they could not be compared
    off_by: float = 0  # the largest difference, as a share of that result's largest value

    @property
    def seconds(self) -> float | None:
        return self.cost.seconds if self.cost else None

    def record(self) -> dict[str, Any]:
        """Plain values, with `None` for the unknown."""
        memory = ("peak_bytes", "temp_bytes", "needed_bytes", "fits")
        time = ("cycles", "flops", "hbm_bytes", "collective_bytes", "messages", "seconds", "limit")
        return {
            **self.parameters,
            "name": self.name,
            **{key: getattr(self.profile, key, None) for key in memory},
            **{key: getattr(self.cost, key, None) for key in time},
            "equal": self.equal,
            "error": self.error,
        }

    def __repr__(self) -> str:
        return f"<Row {self.name}: {self.error or self.profile}>"


@dataclass(frozen=True)
class Variant:
    """A program to try. `make` is called late, so that an error in it spoils only this variant."""

    name: str
    make: Callable[[], Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def program(self, shared: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        made = self.make()
        if callable(made):
            return made, shared
        if isinstance(made, tuple | list) and made and callable(made[0]):
            return made[0], tuple(made[1:])
        raise TpumemError(f"a variant is a function or (fn, *args), not a {type(made).__name__}")


def list_variants(given: Any, grid: Mapping[str, Any] | None, reference: Any) -> list[Variant]:
    """The variants in the order given, but for the reference, which comes first."""
    variants = _named_variants(given) if grid is None else _grid_variants(given, grid)
    if not isinstance(reference, str | None):
        variants[:0] = _named_variants({"reference": reference})
    names = [variant.name for variant in variants]
    if isinstance(reference, str):
        if reference not in names:
            raise TpumemError(f"reference={reference!r} is not one of {', '.join(names)}")
        variants.insert(0, variants.pop(names.index(reference)))
    if not variants:
        raise TpumemError("there are no variants to sweep")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise TpumemError(f"two variants are both named {twice!r}")
    return variants


def _named_variants(given: Any) -> list[Variant]:
    if not isinstance(given, Mapping):
        raise TpumemError(
            "sweep takes a dict from names to variants, or a function and grid=, "
            f"not a {type(given).__name__} alone"
        )
    return [Variant(str(name), partial(given.get, name)) for name in given]


def _grid_variants(build: Any, grid: Mapping[str, Any]) -> list[Variant]:
    if not callable(build):
        raise TpumemError("with grid=, the first argument is a function of the grid's parameters")
    if not (isinstance(grid, Mapping) and grid):
        raise TpumemError("grid is a dict from names to values, as in {'chunk': [1, 2, 4]}")
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TpumemError(f"grid[{key!r}] must be a list of values, not {values!r}")
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    return [Variant(_grid_name(point), partial(build, **point), point) for point in points]


def _grid_name(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in point.items())


@dataclass(frozen=True, repr=False)
class Sweep(Displayable):
    """The rows of a sweep, the reference first. `result["name"]` is one of them."""

    rows: tuple[Row, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str | int) -> Row:
        named = {row.name: row for row in self.rows}
        if isinstance(key, str) and key not in named:
            raise KeyError(f"no variant {key!r}; there are {', '.join(map(repr, named))}")
        return named[key] if isinstance(key, str) else self.rows[key]

    def records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each row: for JSON, CSV or `pandas.DataFrame`."""
        return [row.record() for row in self.rows]

    def best(self, budget: float | None = None, measure: str = "peak_bytes") -> Row | None:
        """The fastest variant that fits, is within `budget`, and was not found to differ.

        Where none has a time, it is the one with the least FLOPs, bytes and traffic: see
        `Cost.roofline`.
        """
        measure_name(measure)
        usable = [
            row
            for row in self.rows
            if row.profile and row.profile.fits is not False and row.equal is not False
            if budget is None or getattr(row.profile, measure) <= budget
        ]
        if not _is_timed(usable):
            return min(usable, key=_work, default=None)
        timed = (row for row in usable if row.seconds is not None)
        return min(timed, key=lambda row: row.seconds or 0, default=None)

    def plot(
        self, measure: str = "peak_bytes", budget: float | None = None, ax: Axes | None = None
    ) -> Figure:
        """Memory against estimated time. `measure` may also be "temp_bytes" or "needed_bytes"."""
        from tpumem.search.sweep_plot import plot_sweep

        return plot_sweep(self.rows, measure, budget, ax)

    def __repr__(self) -> str:
        return "\n".join([_table(self.rows).text(), *_notes(self.rows)])


def sweep(
    variants: Mapping[str, Any] | Callable[..., Any],
    /,
    *args: Any,
    grid: Mapping[str, Sequence[Any]] | None = None,
    device: str | None = None,
    grad: int | Sequence[int] | None = None,
    check: Sequence[Any] | None = None,
    reference: Any = None,
    tolerance: float | None = None,
    cycles: bool = True,
    cache: bool = True,
    progress: bool = True,
    timeout: float | None = None,
    workers: int | None = None,
) -> Sweep:
    """Compile each variant, side by side. One that fails is a row with its error.

        >>> x = jax.ShapeDtypeStruct((4096, 4096), "float32")
        >>> variants = {"full": jnp.tanh, "half": lambda x: jnp.tanh(x).astype("bfloat16")}
        >>> result = sweep(variants, x, device="cpu")
        >>> result["half"].profile.peak_bytes < result["full"].profile.peak_bytes
        True

    Args:
        variants: a dict from names to variants; or, with `grid`, a function that takes one
            value of each parameter by keyword and returns a variant. A variant is a function
            of `args`, or `(fn, *its_own_args)`.
        args: as for `tpumem.profile`, and so are `device`, `cycles`, `cache` and `timeout`.
        grid: the values of each parameter. Every combination is tried.
        grad: argument numbers. Each variant is then a loss, taken with its gradient.
        check: small arrays to stand for `args`. Each variant is run on them, on CPU devices
            in a mesh of the same shape, and all its results are held against the reference's.
        reference: the name of a variant, or one more variant. By default, the first.
        tolerance: the error allowed, as a share of the largest value of each result.
            By default 1e-4, or 2e-2 for 16-bit results.
        workers: how many compiles run at once. By default, one for each CPU.
    """
    listed = list_variants(variants, grid, reference)
    if device is not None:
        backends.backend_of(find_device(device))
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise TpumemError(f"workers={workers!r}: it must be a positive whole number")
    backends.prepare()
    import jax

    from tpumem.compiler.compiling import Job
    from tpumem.compiler.lowering import lower
    from tpumem.run.equivalence import Checker

    checker = None if check is None else Checker(check, tolerance)
    stop = threading.Event()
    compile_ = partial(
        profile_job, cycles=cycles, cache=cache, progress=False, timeout=timeout, stop=stop
    )
    pool = ThreadPoolExecutor(workers or usable_cpus())
    rows, compiles, started = list[Row](), dict[str, Future[Profile]](), time.monotonic()

    def report() -> None:
        done = sum(row.error is not None or compiles[row.name].done() for row in rows)
        if (seconds := time.monotonic() - started) > QUIET_SECONDS:
            line.show(f"Compiled {done} of {len(listed)} variants: {seconds:.0f} s")

    def start(variant: Variant) -> Row:
        row = Row(variant.name, variant.parameters, is_reference=variant is listed[0])
        try:  # on this thread, because tracing reads JAX's thread-local settings
            fn, own_args = variant.program(args)
            fn = fn if grad is None else jax.value_and_grad(fn, grad)
            job = Job.of(lower(fn, own_args, {}, device))
        except Exception as error:
            return replace(row, error=_brief(error))
        compiles[row.name] = pool.submit(compile_, job)
        return _checked(row, checker, fn, own_args, job.lowered.mesh) if checker else row

    try:
        with Progress(progress) as line:
            for variant in listed:
                rows.append(start(variant))
                report()
            while wait(compiles.values(), timeout=0.2).not_done:
                report()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    return Sweep(tuple(row if row.error else _finished(row, compiles[row.name]) for row in rows))


def _checked(row: Row, checker: Any, *program: Any) -> Row:
    try:
        difference = checker.difference(*program, is_reference=row.is_reference)
    except Exception as error:
        return replace(row, remark=f"not checked: {_brief(error)}")
    if difference is None:
        return replace(row, equal=True)
    return replace(row, equal=False, remark=difference.text, off_by=difference.share)


def _finished(row: Row, compiling: Future[Profile]) -> Row:
    try:
        profile = compiling.result()
        return replace(row, profile=profile, cost=cost(profile))
    except Exception as error:
        return replace(row, error=_brief(error))


def _brief(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    text = line if isinstance(error, TpumemError) and line else f"{type(error).__name__}: {line}"
    return text if len(text) <= 300 else f"{text[:300]}…"


def measure_name(measure: str) -> str:
    if measure not in _MEASURES:
        raise TpumemError(f"measure={measure!r}: choose from {', '.join(_MEASURES)}")
    return _MEASURES[measure]


def _is_timed(rows: Sequence[Row]) -> bool:
    return any(row.seconds is not None for row in rows)


def _work(row: Row) -> float:
    return row.cost.roofline() if row.cost else 0


def caption(rows: Sequence[Row]) -> str:
    machines = {row.profile.device.name: 1 for row in rows if row.profile and row.profile.device}
    if not machines:
        return "No variant compiled."
    cycles = "cycles and " if any(row.cost and row.cost.cycles is not None for row in rows) else ""
    timed = f"; {cycles}time estimated" if _is_timed(rows) else ""
    return f"One device of {an(' or '.join(machines))}: memory compiled{timed}."


def _cells(row: Row, least_work: float | None) -> dict[str, str]:
    """`least_work` is that of all rows, or `None` where they have times to be ranked by."""
    if row.profile is None or row.cost is None:
        return {"variant": row.name, "peak": "failed"}
    flops, seconds = row.cost.flops, row.seconds
    cycles = None if seconds is None else row.cost.cycles
    results = {True: "reference" if row.is_reference else "equal", False: "DIFFERENT", None: ""}
    is_near = row.equal is False and row.off_by < 0.1
    return {
        "variant": row.name,
        "peak": size(row.profile.peak_bytes or 0),
        "temporaries": size(row.profile.temp_bytes or 0),
        "fits": {True: "yes", False: "no", None: ""}[row.profile.fits],
        "GFLOPs": f"{flops / 1e9:,.{1 if flops >= 1e9 else 3}f}" if least_work else "",
        "moved": size(row.cost.hbm_bytes) if least_work else "",
        "Mcycles": "" if cycles is None else f"{cycles / 1e6:.{1 if cycles >= 1e6 else 3}f}",
        "network": size(row.cost.collective_bytes) if row.cost.collective_bytes else "",
        "work": f"{_work(row) / least_work:.2f}×" if least_work else "",
        "time": "" if seconds is None else duration(seconds),
        "limit": row.cost.limit or "",
        "results": f"off by {100 * row.off_by:.2g}%" if is_near else results[row.equal],
    }


def _table(rows: Sequence[Row]) -> Table:
    numbers = ("peak", "temporaries", "GFLOPs", "moved", "Mcycles", "network", "work", "time")
    least_work = None if _is_timed(rows) else min(filter(None, map(_work, rows)), default=1)
    return Table([_cells(row, least_work) for row in rows], right=numbers, blank="-")


def _notes(rows: Sequence[Row]) -> list[str]:
    notes, profiles = [caption(rows)], [row.profile for row in rows if row.profile]
    if profiles and not _is_timed(rows):
        notes.append(
            "There are no times, so variants are ranked by work: an estimate from their FLOPs, "
            "bytes moved and network traffic, as a multiple of the least."
        )
    common = [n for p in profiles[:1] for n in p.notes if all(n in q.notes for q in profiles)]
    notes += common
    if any(row.equal is not None for row in rows):
        notes.append("Results were compared with the first row's on the CPU, at a small size.")
    for row in rows:
        caveats = (*row.profile.notes, *row.cost.caveats) if row.profile and row.cost else ()
        own = (note for note in (row.error, row.remark, *caveats) if note and note not in common)
        notes += [f"{row.name}: {note}" for note in own]
    return [printable(note) for note in notes]


@output.register
def _sweep_output(result: Sweep) -> Output:
    notes = "<br>".join(map(escape, _notes(result.rows)))
    return Output(repr(result), f"{_table(result.rows).html()}<p>{notes}</p>")
