"""Frozen dataclasses that are quick to define."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """`dataclass(frozen=True)`, which keeps a `__repr__` that the class inherits.

    `dataclass` compiles source for each method of each class. These three need no compiling,
    which takes a twentieth off `tpumem report`.
    """
    made: Any = dataclass(frozen=True, eq=False, repr=False)(cls)
    names = [field.name for field in fields(made)]
    values = attrgetter(*names)

    def equal(self: T, other: object) -> bool:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def show(self: T) -> str:
        parts = (f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({', '.join(parts)})"

    made.__eq__, made.__hash__ = equal, lambda self: hash(values(self))
    if made.__repr__ is object.__repr__:
        made.__repr__ = show
    return cls
