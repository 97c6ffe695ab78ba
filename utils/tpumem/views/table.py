"""A table, as text for a terminal or as HTML for a notebook. Its cells stay text in both."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tpumem.model import printable


@dataclass(frozen=True)
class Table:
    """Each row maps every column to its cell. A column that no row fills is left out."""

    rows: Sequence[Mapping[str, str]]
    right: Collection[str] = ()  # the columns that align right
    blank: str = ""  # what an empty cell shows

    def text(self, indent: str = "", header: bool = True) -> str:
        lines = self._lines()[0 if header else 1 :]
        widths = [max(len(cell) for cell, _ in column) for column in zip(*lines, strict=True)]

        def padded(cell: tuple[str, str], width: int) -> str:
            text, side = cell
            return text.rjust(width) if side == "right" else text.ljust(width)

        return "\n".join(indent + "  ".join(map(padded, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def row(tag: str, line: list[tuple[str, str]]) -> str:
            cells = (
                f'<{tag} style="text-align:{side};padding:2px 8px">{escape(text)}</{tag}>'
                for text, side in line
            )
            return f"<tr>{''.join(cells)}</tr>"

        if not self.rows:
            return ""
        header, *lines = self._lines()
        body = "".join(row("td", line) for line in lines)
        return f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"

    def _lines(self) -> list[list[tuple[str, str]]]:
        """The header and then the rows, with each cell as its text and the side that it is on."""
        sides = {
            column: "right" if column in self.right else "left"
            for column in self.rows[0]
            if any(row[column] for row in self.rows)
        }
        return [
            [(printable(row[column] or self.blank), side) for column, side in sides.items()]
            for row in ({column: column for column in sides}, *self.rows)
        ]
