"""Python environments outside the checkout, made quickly with uv."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tpumem.model import TpumemError

ROOT = Path(__file__).resolve().parent.parent
# What would let this checkout, or the machine that tests it, show through in a new environment.
_NOT_INHERITED = (
    *("COLAB_", "JAX_", "JUPYTER_", "KAGGLE_", "MPLBACKEND", "PYTEST_", "PYTHONPATH"),
    *("TPUMEM_", "VIRTUAL_ENV", "XLA_"),
    *("LIBTPU_", "TPU_LIBRARY_PATH"),  # importing jax sets these, for the libtpu beside it
)


def uv(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments]).returncode:
        raise TpumemError(f"uv failed: {' '.join(map(str, arguments))}")


def _candidates(version: str, conda: Path) -> Iterator[str | Path]:
    yield sys.executable
    for folder in os.get_exec_path():
        yield Path(folder, f"python{version}")
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True)
    yield conda / "bin" / "python"


def _is_python(path: str | Path, version: str) -> bool:
    """Asks it, since pyenv puts every version's name on PATH whether or not it will run."""
    if not shutil.which(path):
        return False
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return said.startswith(f"Python {version}.")


def find_python(version: str, home: Path) -> Path:
    """Python `version`, such as "3.13": from PATH or pyenv, or else installed under `home`."""
    conda = home / f"python{version}"
    for path in _candidates(version, conda):
        if _is_python(path, version):
            return Path(path)
    if micromamba := shutil.which("micromamba"):
        create = ["create", "--yes", "--quiet", "--prefix", str(conda), "--override-channels"]
        subprocess.run([micromamba, *create, "--channel", "conda-forge", f"python={version}"])
        if _is_python(conda / "bin" / "python", version):
            return conda / "bin" / "python"
    raise TpumemError(
        f"this needs Python {version}. Put python{version} on PATH, install it with pyenv, "
        "or install micromamba, which will fetch it from conda-forge."
    )


def create(folder: Path, python: str | Path = sys.executable) -> Path:
    """Make a virtual environment, or keep the one that is there. Returns its interpreter."""
    uv("venv", "--allow-existing", "--no-project", "--python", python, folder)
    return folder / "bin" / "python"


def install(python: Path, *arguments: str | Path) -> None:
    # Without bytecode, every import is compiled afresh wherever PYTHONDONTWRITEBYTECODE is set.
    uv("pip", "install", "--compile-bytecode", "--python", python, *arguments)


def activated(python: Path) -> dict[str, str]:
    """The variables of a shell in which that environment is active, on a machine with no TPU."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    return kept | {"PATH": path, "TPU_SKIP_MDS_QUERY": "1"}


def build_wheel(folder: Path, project: Path = ROOT) -> Path:
    uv("build", "--wheel", "--no-create-gitignore", "--out-dir", folder, project)
    return next(folder.glob("tpumem-*.whl"))
