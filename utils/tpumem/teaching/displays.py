"""Text for a terminal, with richer forms for a notebook."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shown:
    text: str
    rich: dict[str, str]

    def __repr__(self) -> str:
        return self.text

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": self.text, **self.rich}
