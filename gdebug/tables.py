"""The text, notebook and plain-data forms that every result has."""

import io
import math
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

from gdebug.errors import UsageError, printable, suggestion

_SHOWN_ROWS = 40


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def format_flops(count: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(count) < 1000 or prefix == "T":
            break
        count /= 1000
    return f"{count:,.{1 if prefix else 0}f} {prefix}FLOP"


def quoted_few(names: Sequence[str]) -> str:
    """`"a", "b", "c" and 2 more`"""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f'"{name}"' for name in names[:3]) + more


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def plain(data: Any) -> Any:
    """`data` as strict JSON holds it: lists for tuples, and NaN and Inf as text."""
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    if isinstance(data, Mapping):
        return {key: plain(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [plain(item) for item in data]
    return data


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Importing rich draws from the user's generator."""
    state = None if "rich.style" in sys.modules else random.getstate()
    yield
    if state:
        random.setstate(state)


@dataclass(frozen=True)
class Row:
    cells: Sequence[Any]
    details: Sequence["Row"] = ()


@dataclass(frozen=True, repr=False)
class Table:
    """Rows, each with optional detail rows. `str(table)` has them all; `repr` the first 40."""

    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Row] = ()
    formats: Mapping[str, Callable[[Any], str]] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def sort(self, column: str, descending: bool = False) -> "Table":
        """The table sorted by a column. Detail rows stay under their row; blanks go last."""
        if column not in self.columns:
            raise UsageError(
                f'There is no column "{column}"; the columns are {", ".join(self.columns)}.'
                + suggestion(column, self.columns)
            )
        at = self.columns.index(column)

        def ordered(rows: Sequence[Row]) -> list[Row]:
            rows = [Row(row.cells, ordered(row.details)) for row in rows]
            filled = [row for row in rows if row.cells[at] is not None]
            filled.sort(key=lambda row: row.cells[at], reverse=descending)
            return filled + [row for row in rows if row.cells[at] is None]

        return replace(self, rows=ordered(self.rows))

    def head(self, count: int = _SHOWN_ROWS) -> "Table":
        """The first rows, with a note that says how many were left out."""
        if len(self.rows) <= count:
            return self
        more = f"… {len(self.rows) - count:,} more rows: print(….table()) shows them all."
        return replace(self, rows=self.rows[:count], notes=(more, *self.notes))

    def _lines(self, rows: Sequence[Row], depth: int = 0) -> list[list[str]]:
        lines = []
        for row in rows:
            cells = [self._text(*pair) for pair in zip(self.columns, row.cells, strict=True)]
            if depth:
                cells[0] = "  " * (depth - 1) + "└ " + cells[0]
            lines += [cells, *self._lines(row.details, depth + 1)]
        return lines

    def _text(self, column: str, cell: Any) -> str:
        if cell is None:
            return ""
        if column in self.formats:
            return self.formats[column](cell)
        if isinstance(cell, bool):
            return "yes" if cell else "no"
        if isinstance(cell, float):
            return f"{cell:.4g}"
        return f"{cell:,}" if isinstance(cell, int) else str(cell)

    def _is_numeric(self, at: int) -> bool:
        return any(type(row.cells[at]) in (int, float) for row in self.rows)

    def __str__(self) -> str:
        with keeping_random_state():
            from rich import box, console, table, text

        body = []
        if self.rows:
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for at, column in enumerate(self.columns):
                grid.add_column(column, justify="right" if self._is_numeric(at) else "left")
            for line in self._lines(self.rows):
                grid.add_row(*(text.Text(printable(cell)) for cell in line))  # never read as markup
            out = io.StringIO()
            console.Console(file=out, width=400, force_jupyter=False, color_system=None).print(grid)
            body = [line.rstrip() for line in out.getvalue().splitlines()]
        return printable("\n".join([self.title, *body, *self.notes]))

    def __repr__(self) -> str:
        return str(self.head())

    def _repr_html_(self) -> str:
        shown = self.head()
        sides = ["right" if self._is_numeric(at) else "left" for at in range(len(self.columns))]

        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="text-align:{side};white-space:pre-wrap">{escape(cell)}</{tag}>'
                    for side, cell in zip(sides, cells, strict=True)
                )
            )

        body = "".join(row("td", line) for line in shown._lines(shown.rows))
        grid = f"<table><thead>{row('th', self.columns)}</thead><tbody>{body}</tbody></table>"
        notes = "".join(f"<pre>{escape(note)}</pre>" for note in shown.notes)
        return f"<div><strong>{escape(self.title)}</strong>{grid if body else ''}{notes}</div>"


class Result(ABC):
    """Something with a text form, a notebook form and `to_dict()`."""

    __slots__ = ()

    @abstractmethod
    def table(self) -> Table:
        """The result as a table that can be sorted and printed."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, fit for `json.dumps`."""

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
