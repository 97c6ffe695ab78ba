"""Open the real XProf on a log folder, from a notebook."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from html import escape
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlencode

from tpumem.model import TpumemError
from tpumem.views.notebook import Output

# A folder of its own keeps XProf's protobuf and numpy away from the kernel's.
PACKAGES = "xprof-packages"
INSTALL = f'%pip install --quiet --target {PACKAGES} "xprof>=2.24,<2.25"'
START_SECONDS = 60

_LOOPBACK = "127.0.0.1"
_COLAB_PROXIES = "*.colab.dev,*.colab.googleusercontent.com"


@dataclass(frozen=True)
class _Server:
    process: subprocess.Popen[bytes]
    port: int


_servers: dict[Path, _Server] = {}


def _on_colab() -> bool:
    return "google.colab" in sys.modules


def _is_installed() -> bool:
    return Path(PACKAGES, "xprof").is_dir() or find_spec("xprof") is not None


def _free_ports() -> tuple[int, int]:
    with socket.socket() as first, socket.socket() as second:
        first.bind((_LOOPBACK, 0))
        second.bind((_LOOPBACK, 0))
        return first.getsockname()[1], second.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((_LOOPBACK, port)) == 0


def _environment() -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("XPROF_")}
    if Path(PACKAGES, "xprof").is_dir():
        environment["PYTHONPATH"] = str(Path(PACKAGES).resolve())
    return environment | {"XPROF_WORKER_HOST": _LOOPBACK}


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _start(logdir: Path) -> _Server:
    port, grpc_port = _free_ports()
    command = [sys.executable, "-P", str(Path(__file__).with_name("xprof_server.py"))]
    command += ["--logdir", str(logdir), "--host", _LOOPBACK, "--port", str(port)]
    command += ["--grpc_port", str(grpc_port), "--hide_capture_profile_button"]
    if _on_colab():
        command += ["--allowed_hosts", _COLAB_PROXIES]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=_environment(),
            start_new_session=True,  # interrupting a cell must not stop it
        )
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if _is_listening(port):
                return _Server(process, port)
            time.sleep(0.1)
        timed_out = process.poll() is None
        _stop(process)
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise OSError(f"no answer in {START_SECONDS} s" if timed_out else last_words or "it exited")


def _show(port: int, path: str) -> Output:
    if _on_colab():
        colab = import_module("google.colab.output")
        colab.serve_kernel_port_as_window(port, path=path, anchor_text="Open XProf in a new tab")
        colab.serve_kernel_port_as_iframe(port, path=path, height=800)
        return Output("If the frame above stays empty, use the link above it.")
    # XProf refuses to be framed by a page from another port, such as JupyterLab's.
    address = f"http://{_LOOPBACK}:{port}{path}"
    link = (
        f'<a href="{escape(address)}" target="_blank" rel="noopener">Open XProf in a new tab</a>. '
        "The link works while this kernel runs, in a browser on the same machine."
    )
    return Output(f"XProf is at {address} while this kernel runs.", link)


def open_xprof(logdir: str | os.PathLike[str], run: str | None = None) -> Output:
    """Serve `logdir` to this machine only, and show the way to its memory viewer.

    Where XProf is missing or will not start, this says so and raises nothing.

    Args:
        logdir: a local folder that `tpumem.capture` or `tpumem.export` has written to.
        run: the name of the run to open. By default XProf takes the newest.
    """
    folder = Path(logdir).expanduser().resolve()
    if "://" in str(logdir) or not folder.is_dir():
        raise TpumemError(f"open_xprof: {str(logdir)!r} is not a folder on this machine")
    if os.environ.get("TPUMEM_GRADING"):
        return Output("XProf is not started while a notebook is graded.")
    if not _is_installed():
        return Output(
            "XProf is not installed, and the lesson goes on without it. To see it, run this in a "
            f"new cell, then this cell again:\n    {INSTALL}"
        )
    if folder not in _servers or _servers[folder].process.poll() is not None:
        try:
            _servers[folder] = _start(folder)
        except OSError as error:
            return Output(f"XProf did not start ({error}). The lesson goes on without it.")
    query = {"tool": "memory_viewer"} | ({"run": run} if run else {})
    return _show(_servers[folder].port, f"/?{urlencode(query)}")


@atexit.register
def close_xprof() -> None:
    """Stop every server that `open_xprof` started."""
    while _servers:
        _stop(_servers.popitem()[1].process)
