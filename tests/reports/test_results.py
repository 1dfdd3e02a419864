import json

import pytest

from experiments.docs import load_results
from experiments.report_parsing import parse_report


@pytest.mark.parametrize("name", ["lsp", "sigma_flic", "sigma_lsp", "partial_bodies"])
def test_stored_results_are_unchanged_by_json_round_trip(name):
    stored = load_results(name)
    actual = json.loads(parse_report(stored).to_json())
    assert {key: actual[key] for key in stored} == stored
