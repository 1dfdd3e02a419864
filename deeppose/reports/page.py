"""Rendering a report's files: its tables, its figures, and an HTML page that embeds them all."""

import base64
from collections.abc import Iterator, Mapping
from html import escape
from typing import NamedTuple

from matplotlib.figure import Figure

from deeppose.evaluation.bootstrap import RESAMPLE_COUNT
from deeppose.reports.latex import render_latex
from deeppose.reports.plots import encode_figure
from deeppose.reports.results import ReportResults
from deeppose.reports.score_tables import list_caveats
from deeppose.reports.table_rendering import escape_markdown
from deeppose.reports.tables import make_report_tables
from deeppose.utils.text import replace_unprintable

INTERVAL_NOTE = (
    f"In brackets are 95% intervals from {RESAMPLE_COUNT} bootstrap resamples of the images, "
    "paired for differences. With several seeds a value is their mean, and sd or ± is their "
    "standard deviation."
)
STYLESHEET = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1e; background: white;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, h2, td:first-child { overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; }
p, small { color: #5b5b62; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .5rem; text-align: right; border-bottom: 1px solid #e2e2e6; }
td:first-child { text-align: left; min-width: 10.5rem; padding-left: 0; }
small { display: block; font-size: .72rem; white-space: nowrap; }
img { max-width: 100%; }
"""


class ReportFigure(NamedTuple):
    title: str
    caption: str
    figure: Figure


def render_report_files(
    results: ReportResults, figures: Mapping[str, ReportFigure]
) -> Iterator[tuple[str, bytes]]:
    """Yield each file's path relative to the report directory, and its content."""
    benchmark = f"{results.dataset_name}, {results.protocol} protocol"
    heading = f"{benchmark}: {results.instance_count} test poses"
    caveats = list_caveats(results.is_pckh_estimate, len(results.image_errors))
    notes = " ".join([*caveats, INTERVAL_NOTE])
    markdown = [f"# {escape_markdown(heading)}", notes]
    html = [
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_escape_html(heading)}</title><style>{STYLESHEET}</style>",
        f"<h1>{_escape_html(heading)}</h1><p>{notes}</p>",
    ]
    for stem, table in make_report_tables(results).items():
        markdown += [f"## {escape_markdown(table.title)}", table.render_markdown()]
        html.append(f"<h2>{_escape_html(table.title)}</h2><div>{table.render_html()}</div>")
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        yield f"tables/{stem}.csv", table.render_csv().encode("utf-8-sig")
        for suffix in ("", "-intervals") if table.has_intervals else ("",):
            label = f"{results.dataset_name}-{stem}{suffix}"
            latex = render_latex(table, label, bool(suffix), caption_note=benchmark)
            yield f"tables/{stem}{suffix}.tex", latex.encode()
    for stem, item in figures.items():
        png, width = encode_figure(item.figure, "png"), round(100 * item.figure.get_figwidth())
        item.figure.set_layout_engine("none")  # layout is slow, so the PDF reuses that of the PNG
        data_url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        html += [
            f"<h2>{_escape_html(item.title)}</h2><p>{_escape_html(item.caption)}</p>",
            f'<img alt="{_escape_html(item.title)}" width="{width}" src="{data_url}">',
        ]
        yield f"figures/{stem}.png", png
        yield f"figures/{stem}.pdf", encode_figure(item.figure, "pdf")
    yield "tables.md", ("\n\n".join(markdown) + "\n").encode()
    yield "index.html", "\n".join([*html, "</html>\n"]).encode()


def _escape_html(text: str) -> str:
    return escape(replace_unprintable(text))
