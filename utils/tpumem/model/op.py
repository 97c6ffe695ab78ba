"""One instruction of a compiled program, and the Python that it came from."""

import re

from tpumem.model.record import record
from tpumem.model.shape import Shape

_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|ipython-input|^<cell")
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]|tpumem[/\\](fixes|compiler)[/\\]")


@record
class Source:
    """A line of Python. `text` is the line itself, where it was at hand when compiling."""

    file: str
    line: int
    function: str = ""
    text: str = ""

    @property
    def is_library(self) -> bool:
        """Whether the line is in an installed package, and so not the reader's to change."""
        return bool(_INSTALLED.search(self.file)) and "teaching" not in self.file

    @property
    def brief(self) -> str:
        """`gpt.py:71`, or `notebook cell, line 3`."""
        if _NOTEBOOK_CELL.search(self.file):
            return f"notebook cell, line {self.line}"
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.line}"

    def __str__(self) -> str:
        return self.brief if _NOTEBOOK_CELL.search(self.file) else f"{self.file}:{self.line}"


@record
class Op:
    """An HLO instruction.

    In program order a loop's condition and body come first and the `while` op follows them,
    so a loop covers the positions from `first` to `position`. The same goes for a conditional.
    """

    name: str
    opcode: str = ""
    shape: Shape | None = None
    position: int | None = None
    operands: tuple[str, ...] = ()
    scope: str = ""  # JAX's name stack; for an argument, its name in the function
    stack: tuple[Source, ...] = ()  # innermost call first
    computation: str = ""
    inside: tuple[str, ...] = ()  # enclosing loops, conditionals and calls, outermost first
    first: int | None = None
    trips: int | None = None  # of a loop, where the program fixes them
    collective: str | None = None  # "all-reduce" and so on, also when fused or asynchronous
    replica_groups: tuple[tuple[int, ...], ...] | None = None
    cycles: int | None = None  # the compiler's estimate for one execution

    @property
    def source(self) -> Source | None:
        """The innermost line of the user's own code, or else the innermost line."""
        own = (frame for frame in self.stack if not frame.is_library)
        return next(own, self.stack[0] if self.stack else None)
