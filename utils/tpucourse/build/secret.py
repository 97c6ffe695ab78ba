"""The course secret: a random key for each released lesson, from which all that varies follows."""

import hmac
from dataclasses import asdict, dataclass
from pathlib import Path

from tpucourse.build import stored
from tpucourse.build.roster import canonical
from tpucourse.notebook.setup import PUBLIC
from tpumem.model import TpumemError


@dataclass(frozen=True)
class Key:
    """A lesson's key. Each variant and seed is an HMAC of it, and so reveals no other."""

    value: str | None = None  # None stands for the public course
    per_student: bool = False

    def _derive(self, purpose: str) -> str:
        message = purpose.encode(errors="replace")
        return hmac.new((self.value or PUBLIC).encode(), message, "sha256").hexdigest()

    def variant(self, student: str = "") -> str:
        if self.value is None:
            return PUBLIC
        return self._derive(f"variant/{canonical(student) if self.per_student else ''}")[:12]

    def seed(self, occasion: str = "") -> int:
        """For the inputs that programs are judged on."""
        return int(self._derive(f"seed/{occasion}")[:15], 16)


def read_secret(path: Path) -> dict[str, Key]:
    content = stored.read(path, "secret")
    try:
        return {name: Key(k["value"], k["per_student"]) for name, k in content["lessons"].items()}
    except (LookupError, TypeError, AttributeError) as error:
        raise TpumemError(f"{path}: this secret is damaged; restore it from a copy") from error


def write_secret(path: Path, keys: dict[str, Key]) -> None:
    lessons = {name: asdict(key) for name, key in keys.items()}
    stored.write(path, "secret", {"lessons": lessons}, private=True)


def keys_for(lessons: list[str], path: Path | None) -> dict[str, Key]:
    """The keys that these lessons were released with; without a secret, the public ones."""
    if path is None:
        return dict.fromkeys(lessons, Key())
    keys = read_secret(path)
    if absent := [name for name in lessons if name not in keys]:
        raise TpumemError(f"{path}: the lesson {absent[0]} was not released with this secret")
    return {name: keys[name] for name in lessons}
