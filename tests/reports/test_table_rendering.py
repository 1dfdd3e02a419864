import csv
import io
import re

from deeppose.evaluation.bootstrap import Interval
from deeppose.reports.table_rendering import Table

NAMES = ["=1+1", "[a]_b & 50% \\input{x}", "<script>a|b</script>\n*é*"]
ROW = {"upper_arm": Interval(0.5, 0.4, 0.6, 0.01), "n": 0.25}
TABLE = Table("$x_1$", dict.fromkeys(NAMES, ROW))


def find_bold_cells(table):
    return re.findall("<strong>(.*?)<", table.render_html())


def test_csv_escapes_spreadsheet_formulas():
    rows = list(csv.reader(io.StringIO(TABLE.render_csv())))
    assert rows[1] == ["'=1+1", "upper_arm", "0.5", "0.4", "0.6", "0.01"]
    assert rows[4] == [NAMES[1], "n", "0.25", "", "", ""]


def test_values_that_round_to_the_best_of_a_column_are_bold():
    rows = {"a": {"x": 0.7001, "y": 1}, "b": {"x": 0.7002, "y": 1}, "c": {"x": 0.1, "y": 1}}
    assert find_bold_cells(Table("", rows, select_best=max)) == ["0.700", "0.700"]
    assert find_bold_cells(Table("", rows, select_best=min)) == ["0.100"]


def test_html_and_markdown_escape_row_names():
    assert "<script>" not in TABLE.render_html()
    assert "&lt;script&gt;" in TABLE.render_html()
    last_line = TABLE.render_markdown().splitlines()[-1]
    assert last_line.startswith(r"| \<script\>a\|b\</script\> \*é\*")
    assert "0.500 (0.400, 0.600) sd 0.010" in last_line
