from deeppose.reports.rows import make_stage_rows
from deeppose.reports.tables import make_report_tables
from experiments.docs import load_report


def test_stored_sweep_has_one_row_for_shared_first_stage():
    tables = make_report_tables(load_report("sigma_flic"))
    second_stage_rows = [f"sigma={sigma}, stage 2" for sigma in (0.8, 1.0, 1.2)]
    assert list(tables["means"].rows) == ["all, stage 1", *second_stage_rows]
    assert list(tables["gains"].rows) == second_stage_rows


def test_shared_stage_is_named_by_its_common_settings(make_sweep_entries):
    grid = {"size": [[84, 112], [98, 140]], "stage2.options.width": [5, 10]}
    entries = make_sweep_entries(grid, lambda size, width: [size[0] / 100, width / 20])
    assert list(make_stage_rows(entries))[2:5] == [
        "size=[84, 112] stage2.options.width=10, stage 2",
        "size=[98, 140], stage 1",
        "size=[98, 140] stage2.options.width=5, stage 2",
    ]


def test_shared_stage_without_common_settings_is_named_by_its_entries(make_sweep_entries):
    entries = make_sweep_entries({"x": [1, 2, 3, 4, 5]}, lambda x: [0.1 if x < 3 else 0.2, x / 10])
    names = [name for name in make_stage_rows(entries) if name.endswith("stage 1")]
    assert names == ["x=1 and x=2, stage 1", "x=3 and 2 more, stage 1"]


def test_each_entry_has_row_for_its_last_stage(make_sweep_entries):
    entries = make_sweep_entries({"stages": [3, 1, 2]}, lambda count: [0.1, 0.2, 0.3][:count])
    assert list(make_stage_rows(entries)) == ["stages=3, stage 3", "stages=1", "stages=2, stage 2"]
