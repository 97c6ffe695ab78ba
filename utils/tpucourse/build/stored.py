"""Files that outlive a command: written whole or not at all, and with a format version."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from tpumem.formats.files import atomic_write
from tpumem.model import TpumemError

FORMAT = 1


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_name(text: str) -> str:
    """A name that is safe on any file system, and different for different texts."""
    safe = re.sub(r"[^\w.@-]+", "_", text).strip(".-")[:50]
    return safe if safe == text else f"{safe}-{fingerprint(text)[:8]}"


def write_text(path: Path, text: str, private: bool = False) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")
        if private:
            draft.chmod(0o600)


def dumps(kind: str, content: dict[str, Any]) -> str:
    return json.dumps({"tpumem": kind, "format": FORMAT, **content}, indent=1) + "\n"


def write(path: Path, kind: str, content: dict[str, Any], private: bool = False) -> None:
    write_text(path, dumps(kind, content), private)


def read(path: Path, kind: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.pop("tpumem", None) != kind:
        raise TpumemError(f"{path}: not a {kind} file that tpumem wrote")
    if (found := content.pop("format", None)) != FORMAT:
        raise TpumemError(f"{path}: is in format {found}, and this tpumem reads {FORMAT}")
    return content
