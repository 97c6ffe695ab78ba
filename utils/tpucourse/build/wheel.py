"""A wheel of the code that is running, made with neither a network nor a build tool."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution

from tpucourse import PACKAGES
from tpumem import __version__

_INFO = f"tpumem-{__version__}.dist-info"
_ABOUT = "Wheel-Version: 1.0\nGenerator: tpumem\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _record(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"


def wheel() -> bytes:
    """It holds no notebooks: those in the package have the public sizes."""
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in PACKAGES
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts and path.suffix != ".ipynb"
    }
    installed = distribution("tpumem")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{_INFO}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{_INFO}/WHEEL"] = _ABOUT.encode()
    listed = "".join(_record(name, data) for name, data in files.items())
    files[f"{_INFO}/RECORD"] = f"{listed}{_INFO}/RECORD,,\n".encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()
