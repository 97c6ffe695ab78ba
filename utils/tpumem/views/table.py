"""A table, as text for a terminal or as HTML for a notebook. Its cells stay text in both."""

import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from tpumem.model import printable


@dataclass(frozen=True)
class Table:
    """Each row maps columns to its cells. A column that no row fills is left out."""

    rows: Sequence[Mapping[str, str]]
    right: Collection[str] = ()  # the columns that align right
    blank: str = ""  # what an empty cell shows

    def text(self, indent: str = "", header: bool = True) -> str:
        # As a row, the header gets no extra padding.
        return textwrap.indent(self._tabulate("plain", start=0 if header else 1), indent)

    def html(self) -> str:
        table = self._tabulate("html", headers="firstrow")
        return re.sub(r"<(t[hd])>", r'<\1 style="text-align: left;">', table)  # Jupyter's is right

    def _tabulate(self, form: str, start: int = 0, **options: Any) -> str:
        if not self.rows:
            return ""
        named = dict.fromkeys(column for row in self.rows for column in row)
        columns = [column for column in named if any(row.get(column) for row in self.rows)]
        lines = [columns, *([row.get(name) or self.blank for name in columns] for row in self.rows)]
        cells = [list(map(printable, line)) for line in lines[start:]]
        sides = ["right" if column in self.right else "left" for column in columns]
        options |= {"disable_numparse": True, "preserve_whitespace": True}
        return str(tabulate(cells, tablefmt=form, colalign=sides, **options))
