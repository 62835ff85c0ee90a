"""Tables for terminals and notebooks. Every cell is plain text, never markup."""

import html
import io
import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text


def printable(name: str) -> str:
    """Escapes control characters: a module's name must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


class Table:
    """Prints the same way through `print`, rich, the prompt and a notebook."""

    def __init__(
        self, headers: Sequence[str], rows: Iterable[Sequence[str]], legend: str = ""
    ) -> None:
        self._headers, self._rows, self._legend = headers, list(rows), legend

    def __rich__(self) -> RenderableType:
        is_tall = any("\n" in cell for row in self._rows for cell in row)
        table = RichTable(box=box.ROUNDED, show_lines=is_tall)
        for header in self._headers:
            table.add_column(header, overflow="fold")
        for row in self._rows:
            table.add_row(*map(Text, row))
        return Group(table, Text(self._legend)) if self._legend else table

    def __repr__(self) -> str:
        file, width = io.StringIO(), max(shutil.get_terminal_size((120, 24)).columns, 80)
        Console(file=file, width=width, color_system=None, force_jupyter=False).print(self)
        return file.getvalue().rstrip()

    def _repr_html_(self) -> str:
        rows = [_html_row("th", self._headers), *(_html_row("td", row) for row in self._rows)]
        return f"<table>{''.join(rows)}</table><p>{html.escape(self._legend)}</p>"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    # Notebooks would typeset what lies between dollar signs, except in code.
    opening = f'<{tag} style="text-align: left; vertical-align: top"><code>'
    texts = (html.escape(cell).replace("\n", "<br>") for cell in cells)
    return f"<tr>{''.join(f'{opening}{text}</code></{tag}>' for text in texts)}</tr>"
