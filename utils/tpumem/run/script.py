"""`tpumem run`: run a training script on CPU devices, as far as its first step, and profile that.

The script runs in a process of its own, `python -m tpumem.run.script JOB PARENT_PID`, which ends
from inside the call of the step. So the script cannot catch that, and none of its clean-up runs: a
`finally` block might save an untrained model over a checkpoint.
"""

import importlib.util
import json
import math
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from tpumem.compiler import backends, jax_internals, processes
from tpumem.compiler.jax_internals import JitCall
from tpumem.compiler.profiling import profile_job
from tpumem.formats.loading import load
from tpumem.formats.saved import save
from tpumem.model import MiB, Profile, TpumemError, an, find_device, listing, size

_ONLY_TRACING = {"eval_shape", "jit_eval_shape", "make_jaxpr_f"}  # JAX's functions that run nothing
_KILLED = -9  # the status after a SIGKILL
_EAGER_GRADIENT = (
    "The script takes a gradient outside jax.jit, which makes no one program to profile. "
    "If that is its training step, wrap the step in jax.jit."
)


@dataclass(frozen=True)
class Script:
    """`target` is a file, or the name of a module if `is_module`."""

    target: str
    args: Sequence[str] = ()
    is_module: bool = False
    device: str = "v5e-1"
    function: str | None = None  # by default, the first program that takes a gradient


def profile_script(script: Script, then: Callable[..., Any] | None = None) -> tuple[Profile, Any]:
    """The step's profile, and what `then` returns. What the script prints goes to standard error.

    `then(step, *args, **kwargs)` is called in the script's process, and returns data for JSON.
    """
    machine = find_device(script.device)
    if not script.is_module and not Path(script.target).exists():
        raise TpumemError(f"{script.target}: no such file")
    backends.backend_of(machine)
    environment = {"KERAS_BACKEND": "jax", **os.environ}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(machine.count)}
    with tempfile.TemporaryDirectory(prefix="tpumem-") as name:
        folder = Path(name)
        (folder / "script.json").write_text(json.dumps(asdict(script)))
        (folder / "then.pickle").write_bytes(pickle.dumps(then))
        command = [sys.executable, "-P", "-m", __name__, name, str(os.getpid())]
        process = subprocess.Popen(command, stdout=2, env=environment, start_new_session=True)
        status = processes.wait_and_end(process)
        if (folder / "step.tpumem").exists():
            return load(folder / "step.tpumem"), json.loads((folder / "then.json").read_text())
        if (folder / "error").exists():
            raise TpumemError((folder / "error").read_text(encoding="utf-8"))
    killed = ". It may have run out of this machine's memory" if status == _KILLED else ""
    raise TpumemError(f"{script.target} ended with status {status} before any step{killed}")


class _Watcher:
    """In the script's process: looks at each jitted call, and ends the process at the step."""

    def __init__(self, script: Script, folder: Path) -> None:
        self._script, self._folder = script, folder
        self._seen: dict[str, None] = {}
        self._has_eager_gradient = False
        self._watching = ExitStack()

    def run(self) -> NoReturn:
        script = self._script
        _after_import("jax", self._watch)  # a script may set JAX's variables before it imports it
        sys.argv = [script.target, *script.args]
        sys.path.insert(
            0, str(Path.cwd() if script.is_module else Path(script.target).resolve().parent)
        )
        try:
            if script.is_module:
                runpy.run_module(script.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script.target, run_name="__main__")
        except SystemExit as exit_:
            if exit_.code not in (0, None):
                self._fail(f"exited with {exit_.code!r} before")
        except BaseException as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0][:300]
            cause = f"{first_line}{backends.explain(first_line)}"
            self._fail(f"raised {type(error).__name__} ({cause}) before")
        self._fail("ended without")

    def _watch(self) -> None:
        import jax

        from tpumem.compiler import steps

        if jax.config.values.get("jax_pmap_shmap_merge") is False:  # it would train, and not stop
            jax.pmap = lambda *_, **__: lambda *_, **__: self._exit(steps.OLD_PMAP)
        jax.config.update("jax_platforms", "cpu")
        jax.distributed.initialize = lambda *_, **__: None  # this one process has every device
        self._watching.enter_context(jax_internals.watch_jit_calls(self._look_at))

    def _look_at(self, call: JitCall) -> None:
        from tpumem.compiler import steps

        if not jax_internals.Global.IS_TOP_LEVEL.get()():
            if not self._has_eager_gradient and jax_internals.is_in_eager_gradient():
                self._has_eager_gradient = True
                print(f"tpumem: {_EAGER_GRADIENT}", file=sys.stderr, flush=True)
            return
        if steps.is_builtin(call) and steps.call_name(call) not in ("scan", "while"):
            return
        if any(frame.f_code.co_name in _ONLY_TRACING for frame, _ in traceback.walk_stack(None)):
            return
        name, wanted = steps.call_name(call), self._script.function
        self._seen[name] = None
        if wanted in (name, f"jit_{name}") if wanted else _is_training_step(call.jaxpr):
            self._watching.close()
            self._profile(call, name)

    def _profile(self, call: JitCall, name: str) -> NoReturn:
        from tpumem.compiler.compiling import Job
        from tpumem.compiler.lowering import lower

        try:
            traced = call.jitted().trace(*call.args, **call.kwargs)  # from JAX's cache
            lowered = lower(traced, (), {}, self._script.device)
            profile = profile_job(Job.of(lowered), cycles=False)
            notes = (*profile.notes, *_notes(name, profile, len(lowered.places)))
            then = pickle.loads((self._folder / "then.pickle").read_bytes())
            result = then and then(call.jitted(), *call.args, **call.kwargs)
            (self._folder / "then.json").write_text(json.dumps(result))
            save(replace(profile, notes=notes), self._folder / "step.tpumem")
        except Exception as error:
            self._exit(f"{name} could not be compiled for {an(self._script.device)}: {error}")
        self._exit()

    def _fail(self, how: str) -> NoReturn:
        wanted = self._script.function
        what = f"a call of {wanted}" if wanted else "a jitted training step"
        text = f"{self._script.target} {how} {what}. "
        if self._seen:
            text += f"It compiled {listing(list(self._seen), most=20)}; choose one with --function."
        else:
            text += "It compiled no program of its own."
        self._exit(f"{text} {_EAGER_GRADIENT}" if self._has_eager_gradient else text)

    def _exit(self, error: str | None = None) -> NoReturn:
        if error is not None:
            (self._folder / "error").write_text(error, encoding="utf-8", errors="replace")
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        processes.exit_with_descendants(0)  # such as the workers of its data loader


def _is_training_step(jaxpr: Any) -> bool:
    """It takes a gradient, and is not the `init` of a model that takes one inside itself.

    Such an `init` returns arrays, yet none with the shape of an argument. A step returns its new
    weights or their gradients, or else nothing but numbers.
    """
    from tpumem.compiler import steps

    def shapes(variables: Any) -> set[tuple[int, ...]]:
        found = (getattr(variable.aval, "shape", ()) for variable in variables)
        return {shape for shape in found if math.prod(shape) > 2}  # more than a key

    results = shapes(jaxpr.outvars)
    makes_weights = bool(results) and results.isdisjoint(shapes(jaxpr.invars))
    return not makes_weights and steps.takes_gradient(jaxpr)


def _notes(name: str, profile: Profile, used: int) -> Iterator[str]:
    import jax

    yield (
        f"The script was stopped at its first call of {name}. It saw CPU devices, so any choice "
        "that it makes by platform was the CPU's."
    )
    if profile.device and used < (profile.device.count or 0):
        yield f"The step runs on only {used} of the {profile.device.count} devices."

    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
    on_first = [shard.data for shard in shards if shard.device == jax.devices()[0]]
    held = {data.unsafe_buffer_pointer(): data.nbytes for data in on_first}  # some share a buffer
    passed = (buffer.unpadded_bytes for buffer in profile.buffers if buffer.kind == "argument")
    others = sum(held.values()) - sum(passed)
    if others > max(MiB, (profile.peak_bytes or 0) / 100):
        yield (
            f"The script holds at least {size(others)} more on the first device than the step's "
            "arguments. That comes out of the same memory, and is not in the peak."
        )


def _after_import(name: str, then: Callable[[], None]) -> None:
    """Call `then` as soon as the module has been imported."""

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            if wanted != name or self not in sys.meta_path:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            sys.meta_path.insert(0, self)  # a library may only have asked whether it is installed
            execute = spec.loader.exec_module

            def execute_then(module: Any) -> None:
                execute(module)
                then()

            spec.loader.exec_module = execute_then
            return spec

    sys.meta_path.insert(0, Finder())


if __name__ == "__main__":
    processes.die_with(int(sys.argv[2]))
    job = Path(sys.argv[1])
    _Watcher(Script(**json.loads((job / "script.json").read_text())), job).run()
