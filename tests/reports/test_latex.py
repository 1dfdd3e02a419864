import re
import shutil
import subprocess

import pytest

from deeppose.evaluation.bootstrap import Interval
from deeppose.reports.latex import render_latex
from deeppose.reports.table_rendering import Table
from deeppose.reports.tables import make_report_tables
from experiments.docs import load_report

SPECIAL_NAMES = [
    "[a]_b & 50% \\input{x}",
    '*λ="2" Δ <é|e\u0301> ~^#$\n--',
    "/long/path" * 9,
    "W" * 36,
]
SPECIAL_TABLE = Table(
    f"$x_1$ {SPECIAL_NAMES[2]}",
    {
        name: {"upper_arm": Interval(index / 8, -0.4, 0.6, 0.01), name: 0.25}
        for index, name in enumerate(SPECIAL_NAMES)
    },
    select_best=max,
)


def make_table(row_count, column_count):
    row = {f"joint_{index}": Interval(0.5, 0.4, 0.6, 0.01) for index in range(column_count)}
    return Table("Filled", {f"row {index}": row for index in range(row_count)})


def test_special_characters_are_escaped():
    text = render_latex(SPECIAL_TABLE, "My data_{1}")
    assert r"{[}a{]}\_b \& 50\% \textbackslash{}input\{x\} & 0.000" in text
    assert r"\caption{\$x\_1\$ " in text
    assert r"\label{tab:my-data-1}" in text


def test_long_row_name_wraps_between_settings():
    table = Table("Sizes", {"stage2.options.width=5 size=[84, 112], stage 2": {"x": 0.5}})
    assert r"\quad size={[}84, 112{]}, stage 2" in render_latex(table, "sizes")


def test_best_value_is_bold_and_intervals_are_optional():
    means_only = render_latex(SPECIAL_TABLE, "special")
    with_intervals = render_latex(SPECIAL_TABLE, "special", include_intervals=True)
    assert re.findall(r"\\textbf{(.*?)}", means_only) == ["0.375"]
    assert "0.600" not in means_only and "0.010" not in means_only
    assert "($-$0.400, 0.600)" in with_intervals and r"$\pm$0.010" in with_intervals


def test_large_table_is_widened_and_split_without_losing_cells():
    assert r"\begin{table}" in render_latex(make_table(3, 4), "narrow")
    assert r"\begin{table*}" in render_latex(make_table(3, 12), "wide")
    text = render_latex(make_table(50, 30), "large", include_intervals=True)
    assert text.count("0.500") == 50 * 30
    assert r"\label{tab:large}" in text and r"\label{tab:large-2}" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_tables_compile_in_two_column_article_without_overflow(tmp_path):
    text_table = Table("Words", {"a": {"b": "long text " * 40}})
    tables = [SPECIAL_TABLE, make_table(50, 12), make_table(2, 70), text_table]
    for name in ("lsp", "sigma_lsp", "partial_bodies"):
        tables += make_report_tables(load_report(name)).values()
    lines = [r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"]
    for index, table in enumerate(tables):
        lines += [
            render_latex(table, f"{index}a"),
            render_latex(table, f"{index}b", include_intervals=True),
            r"\clearpage",
        ]
    (tmp_path / "paper.tex").write_text("\n".join([*lines, r"\end{document}"]), "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert process.returncode == 0, log[-2000:]
    assert not re.findall("(?:Overfull|Float too large|Missing character).*", log)
    assert r"\newlabel{tab:0a}{{1}" in (tmp_path / "paper.aux").read_text(errors="replace")
