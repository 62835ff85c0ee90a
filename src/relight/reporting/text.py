"""Tables for terminals and notebooks. Every cell is plain text, never markup."""

import html
import io
import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def printable(name: str) -> str:
    """A module may be called anything, but must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], lines: bool = False) -> Table:
    made = Table(box=box.ROUNDED, show_lines=lines)
    for header in headers:
        made.add_column(header, overflow="fold")
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def as_text(renderable: RenderableType) -> str:
    file, width = io.StringIO(), max(shutil.get_terminal_size((120, 24)).columns, 80)
    Console(file=file, width=width, color_system=None, force_jupyter=False).print(renderable)
    return file.getvalue().rstrip()


class Printable:
    """Prints the same way through `print`, rich, the prompt and a notebook."""

    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.2; overflow-x: auto">{html.escape(repr(self))}</pre>'
