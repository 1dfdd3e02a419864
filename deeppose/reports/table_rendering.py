"""A table of metrics, rendered as Markdown, HTML or CSV with its names escaped for each format."""

import csv
import html
import io
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from deeppose.evaluation.bootstrap import Interval
from deeppose.utils.text import format_csv_cell, replace_unprintable


class FormattedNumber(NamedTuple):
    """The text of a numeric cell. A field that the cell lacks is empty."""

    mean: str
    interval: str = ""
    seed_std: str = ""
    is_best: bool = False


class SeedMean(NamedTuple):
    """A mean over seeds, without a bootstrap interval."""

    mean: float
    seed_std: float | None  # None for a single seed


Cell = float | Interval | SeedMean | str | None
FormattedCell = str | FormattedNumber


@dataclass(frozen=True)
class Table:
    """Named rows of cells. A row that is empty or None is not rendered."""

    title: str
    rows: Mapping[str, Mapping[str, Cell] | None]  # by row name, then by column name
    show_sign: bool = False
    select_best: Callable[[Iterable[float]], float] | None = None  # `max` or `min`, of each column
    decimal_places: int = 3
    has_one_metric: bool = False  # if so, the best is that of the whole table

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row or ()))

    @property
    def has_intervals(self) -> bool:
        cells = (cell for row in self.rows.values() for cell in (row or {}).values())
        return any(isinstance(cell, Interval) for cell in cells)

    def format_cells(self) -> list[Sequence[FormattedCell]]:
        """Return the header row and the body rows, each starting with its name, all unescaped."""
        rows = {name: row for name, row in self.rows.items() if row}
        columns = [self._format_column(column, rows.values()) for column in self.columns]
        return list(zip(["", *map(replace_unprintable, rows)], *columns, strict=True))

    def render_markdown(self) -> str:
        header, *body = self._render_cells(escape_markdown, _render_markdown_number)
        return tabulate(body, header, "github", disable_numparse=True)

    def render_html(self) -> str:
        header, *body = self._render_cells(html.escape, _render_html_number)
        return tabulate(body, header, "unsafehtml", disable_numparse=True, stralign=None)

    def render_csv(self) -> str:
        """Return the table in long format, with one line for each cell."""
        content = io.StringIO()
        writer = csv.writer(content)
        writer.writerow(["row", "column", "mean", "low", "high", "seed_sd"])
        for name, row in self.rows.items():
            for column, cell in (row or {}).items():
                mean, seed_std = cell if isinstance(cell, SeedMean) else (cell, None)
                values = cell if isinstance(cell, Interval) else (mean, None, None, seed_std)
                writer.writerow(map(format_csv_cell, (name, column, *values)))
        return content.getvalue()

    def _format_column(
        self, column: str, rows: Collection[Mapping[str, Cell]]
    ) -> list[FormattedCell]:
        """Return the header of `column`, then its cell in each of `rows`."""
        sign = "+z" if self.show_sign or column.startswith("Δ") else ""
        format_number = f"{{:{sign}.{self.decimal_places}f}}".format
        cells = [row.get(column) for row in rows]
        all_cells = [cell for row in rows for cell in row.values()]
        means = [
            cell.mean if isinstance(cell, Interval | SeedMean) else cell
            for cell in (all_cells if self.has_one_metric else cells)
            if not isinstance(cell, str | None)
        ]
        # Values are compared after rounding. If all are equal, none is marked as the best.
        best_text = (
            format_number(self.select_best(means))
            if self.select_best and len(set(map(format_number, means))) > 1
            else None
        )

        def format_cell(cell: Cell) -> FormattedCell:
            if isinstance(cell, str | None):
                return replace_unprintable(cell or "")
            if isinstance(cell, Interval | SeedMean):
                return FormattedNumber(
                    mean=format_number(cell.mean),
                    interval=f"({format_number(cell.low)}, {format_number(cell.high)})"
                    if isinstance(cell, Interval)
                    else "",
                    seed_std=""
                    if cell.seed_std is None
                    else f"{cell.seed_std:.{self.decimal_places}f}",
                    is_best=format_number(cell.mean) == best_text,
                )
            return FormattedNumber(format_number(cell), is_best=format_number(cell) == best_text)

        return [replace_unprintable(column).replace("_", " "), *map(format_cell, cells)]

    def _render_cells(
        self, escape_text: Callable[[str], str], render_number: Callable[[FormattedNumber], str]
    ) -> list[list[str]]:
        return [
            [escape_text(cell) if isinstance(cell, str) else render_number(cell) for cell in row]
            for row in self.format_cells()
        ]


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", replace_unprintable(text))


def _render_markdown_number(number: FormattedNumber) -> str:
    if number.seed_std and not number.interval:
        return f"{number.mean} ± {number.seed_std}"
    return f"{number.mean} {number.interval} {number.seed_std and 'sd'} {number.seed_std}".strip()


def _render_html_number(number: FormattedNumber) -> str:
    mean = f"<strong>{number.mean}</strong>" if number.is_best else number.mean
    notes = filter(None, (number.interval, number.seed_std and f"sd {number.seed_std}"))
    return mean + "".join(f"<small>{note}</small>" for note in notes)
