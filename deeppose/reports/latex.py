"""Rendering a `Table` as LaTeX for a two-column paper. The output needs booktabs and graphicx."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from deeppose.reports.table_rendering import FormattedCell, FormattedNumber, Table
from deeppose.utils.text import replace_unprintable

# Estimated widths in points, for a 10-point article. They only select the layout; `\resizebox`
# scales down a table that is still too wide.
COLUMN_WIDTH, PAGE_WIDTH = 265, 510
CHARACTER_WIDTH, SMALL_CHARACTER_WIDTH, COLUMN_PADDING = 4.5, 3.5, 8
# Heights in text lines. PAGE_HEIGHT excludes the caption.
PAGE_HEIGHT, RULES_HEIGHT, ROW_PADDING = 42, 2, 0.2
# Line lengths in characters.
MAX_HEADER_LENGTH, MAX_NAME_LENGTH, MAX_TEXT_LENGTH, MAX_WORD_LENGTH = 9, 36, 60, 16

_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_ESCAPES = {
    _NO_BREAK_SPACE: " ",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Without braces, these would be parsed as an argument of `\\` or would form a ligature.
    **{character: f"{{{character}}}" for character in "[]*`'!?"},
    **{
        letter: f"$\\{name}$"
        for letter, name in zip(
            "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES.split(), strict=True
        )
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",  # the default font has no straight double quote
}
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


class _Cell(NamedTuple):
    lines: list[str]  # LaTeX source
    width: float  # estimated, in points


_Row = Sequence[_Cell]
_Grid = Sequence[_Row]  # the header row, then the body rows


def render_latex(
    table: Table, label: str, include_intervals: bool = False, caption_note: str = ""
) -> str:
    """Return `table` as a `table` float, or as `table*` if it is wider than one column.

    The float is labelled `tab:<label>`, and `caption_note` follows the title in parentheses.
    Columns that exceed the page width continue below; rows that exceed its height continue in
    further floats. Without `include_intervals`, a standard deviation is shown only for a number
    that has no interval.
    """
    header, *body = table.format_cells()
    numbers = [cell for row in body for cell in row if isinstance(cell, FormattedNumber)]
    grid = [[_wrap_text(str(title), MAX_HEADER_LENGTH, break_long_words=False) for title in header]]
    grid += [
        [_wrap_row_name(str(name)), *(_render_cell(cell, include_intervals) for cell in cells)]
        for name, *cells in body
    ]
    widths = [
        COLUMN_PADDING + max(cell.width for cell in column) for column in zip(*grid, strict=True)
    ]
    environment = "table" if sum(widths) <= COLUMN_WIDTH else "table*"
    caption = _render_caption(table.title, caption_note, numbers, include_intervals)
    label = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    pages = _pack_items(list(_split_grid(grid, widths)), _compute_grid_height, PAGE_HEIGHT)
    for page_number, subgrids in enumerate(pages, 1):
        tabulars = (_render_tabular(subgrid, "r" if numbers else "l") for subgrid in subgrids)
        lines += [
            rf"\begin{{{environment}}}[tp]",
            r"\centering",
            rf"\caption{{{caption}{' Continued.' if page_number > 1 else ''}}}",
            rf"\label{{tab:{label}{f'-{page_number}' if page_number > 1 else ''}}}",
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            "\n\\par\\medskip\n".join(tabulars),
            rf"\end{{{environment}}}",
        ]
    return "\n".join(lines) + "\n"


def _escape_text(text: str) -> str:
    escaped = "".join(_ESCAPES.get(character, character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # "--" would be typeset as an en dash


def _normalise_text(text: str) -> str:
    """Return `text` on one line in Unicode NFC, since pdfLaTeX rejects combining accents."""
    return unicodedata.normalize("NFC", replace_unprintable(text))


def _render_caption(
    title: str, note: str, numbers: Sequence[FormattedNumber], include_intervals: bool
) -> str:
    """Return the title, then a sentence for each notation that `numbers` use."""

    def insert_break_points(word: str) -> str:
        return r"\hspace{0pt}".join(map(_escape_text, textwrap.wrap(word, MAX_WORD_LENGTH)))

    words = _normalise_text(f"{title} ({note})." if note else f"{title}.").split()
    notations = {
        "The best is in bold.": any(number.is_best for number in numbers),
        r"In brackets are 95\% bootstrap intervals over the images.": (
            include_intervals and any(number.interval for number in numbers)
        ),
        r"$\pm$ is the standard deviation over seeds.": (
            any(_shows_seed_std(number, include_intervals) for number in numbers)
        ),
    }
    sentences = [sentence for sentence, is_used in notations.items() if is_used]
    return " ".join([*map(insert_break_points, words), *sentences])


def _shows_seed_std(number: FormattedNumber, include_intervals: bool) -> bool:
    return bool(number.seed_std) and (include_intervals or not number.interval)


def _wrap_text(text: str, max_length: int, break_long_words: bool = True) -> _Cell:
    """Wrap `text` to lines of `max_length` characters, keeping a bracketed list on one line."""
    text = re.sub(r" (?=[^\[\]]*\])", _NO_BREAK_SPACE, _normalise_text(text))
    lines = textwrap.wrap(text, max_length, break_long_words=break_long_words)
    return _Cell(list(map(_escape_text, lines)), CHARACTER_WIDTH * max(map(len, lines), default=0))


def _wrap_row_name(name: str) -> _Cell:
    """Wrap `name`, and indent its continuation lines."""
    cell = _wrap_text(name, MAX_NAME_LENGTH)
    return _Cell([*cell.lines[:1], *(rf"\quad {line}" for line in cell.lines[1:])], cell.width)


def _render_cell(cell: FormattedCell, include_intervals: bool) -> _Cell:
    if isinstance(cell, str):
        return _wrap_text(cell, MAX_TEXT_LENGTH)
    lines = [rf"\textbf{{{cell.mean}}}" if cell.is_best else cell.mean]
    width = CHARACTER_WIDTH * len(cell.mean)
    if _shows_seed_std(cell, include_intervals):
        lines[0] += rf"{{\scriptsize$\pm${cell.seed_std}}}"
        width += SMALL_CHARACTER_WIDTH * (len(cell.seed_std) + 2)
    if include_intervals and cell.interval:
        lines.append(rf"{{\scriptsize {cell.interval}}}")
        width = max(width, SMALL_CHARACTER_WIDTH * len(cell.interval))
    return _Cell([re.sub("[-+]", r"$\g<0>$", line) for line in lines], width)


def _split_grid(grid: _Grid, widths: Sequence[float]) -> Iterator[_Grid]:
    """Split `grid` into subgrids that each fit a page and repeat the header and the row names."""
    available_width, total_width = PAGE_WIDTH - widths[0], sum(widths[1:])
    # Balance the widths, so that the last subgrid is not much narrower than the others.
    mean_width = total_width / max(1, math.ceil(total_width / available_width))
    max_width = min(available_width, mean_width + max(widths[1:], default=0))
    for columns in _pack_items(range(1, len(widths)), widths.__getitem__, max_width):
        header, *body = ([row[0], *(row[column] for column in columns)] for row in grid)
        max_height = PAGE_HEIGHT - _compute_grid_height([header])
        yield from ([header, *rows] for rows in _pack_items(body, _compute_row_height, max_height))


def _pack_items(
    items: Sequence[Any], get_size: Callable[[Any], float], capacity: float
) -> list[list[Any]]:
    """Group consecutive `items` up to a total size of `capacity`. A larger item is alone."""
    groups: list[list[Any]] = []
    for item in items:
        if not groups or sum(map(get_size, [*groups[-1], item])) > capacity:
            groups.append([])
        groups[-1].append(item)
    return groups


def _compute_row_height(row: _Row) -> float:
    return ROW_PADDING + max(len(cell.lines) for cell in row)


def _compute_grid_height(grid: _Grid) -> float:
    return RULES_HEIGHT + sum(map(_compute_row_height, grid))


def _render_row(row: _Row) -> str:
    lines = zip_longest(*(cell.lines for cell in row), fillvalue="")
    return "\n".join(" & ".join(line) + r" \\" for line in lines)


def _render_tabular(grid: _Grid, alignment: str) -> str:
    header, *body = grid
    # Pad the header cells at the top, so that they are aligned at the bottom.
    line_count = max(len(cell.lines) for cell in header)
    header = [
        _Cell([""] * (line_count - len(cell.lines)) + cell.lines, cell.width) for cell in header
    ]
    has_multiline_cells = any(len(cell.lines) > 1 for row in body for cell in row)
    lines = [
        _SHRINK_TO_FIT,
        rf"\begin{{tabular}}{{@{{}}l{alignment * (len(header) - 1)}@{{}}}}",
        r"\toprule",
        _render_row(header),
        r"\midrule",
        ("\n\\addlinespace[2pt]\n" if has_multiline_cells else "\n").join(map(_render_row, body)),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines)
