"""Regenerate the tables and plots of the README and the docs from the saved results.

    python -m experiments.docs

The table NAME replaces the text between `<!-- NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from deeppose.evaluation.bootstrap import Interval
from deeppose.evaluation.metrics import PAPER_LIMBS, select_headline_metrics
from deeppose.reports import plots
from deeppose.reports.results import Intervals, ReportEntry, ReportResults
from deeppose.reports.table_rendering import Table
from deeppose.reports.tables import make_report_tables
from experiments.report_parsing import parse_report
from experiments.sigma import EQUAL_CROP_SIZE, EQUAL_DETAIL_SIZES

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *(
        ROOT / f"docs/{stem}.md"
        for stem in ("results", "performance", "labs", "photos", "backbones", "input-pipeline")
    ),
]
PCP_COLUMNS = (*PAPER_LIMBS, "mean4")
PHOTO_EFFORTS = "fast", "balanced"
COCO_HEADLINE_ROWS = (
    "YOLO11n-pose, every detection",
    "YOLO11n-pose, default threshold",
    "predict",
    "predict --effort fast",
)

# Toshev and Szegedy's results for each stage: their Table 1, and PDJ@0.2 read from their curves.
PAPER_LSP_PCP = (
    (0.50, 0.27, 0.74, 0.65, 0.54),
    (0.56, 0.36, 0.78, 0.70, 0.60),
    (0.56, 0.38, 0.77, 0.71, 0.61),
)
PAPER_TRAINING_DAYS, PAPER_WORKER_COUNT = (3, 7, 7), 100
PAPER_LSP_PDJ = {"wrist": 0.374, "elbow": 0.436, "knee": 0.555, "ankle": 0.534}
PAPER_FLIC_PDJ = ((0.838, 0.601), (0.924, 0.775), (0.910, 0.809))  # elbow and wrist

Rows = dict[str, dict[str, Any]]  # by row name, then by column name
SplitName = Literal["validation", "test"]


def load_results(name: str, package: str = "experiments") -> dict[str, Any]:
    """Return the content of `package`/results/`name`.json, without the machine's description."""
    results = json.loads((ROOT / f"{package}/results/{name}.json").read_text())
    return {key: value for key, value in results.items() if key != "machine"}


def load_optional_results(name: str, package: str = "experiments") -> dict[str, Any]:
    """Return `load_results`, or an empty dictionary if the measurement has not been made."""
    return load_results(name, package) if (ROOT / f"{package}/results/{name}.json").exists() else {}


def load_report(name: str) -> ReportResults:
    return parse_report(load_results(name))


def load_report_table(name: str, table_stem: str, *columns: str) -> Rows:
    return select_columns(make_report_tables(load_report(name))[table_stem].rows, *columns)


def load_benchmark_table(name: str, default_places: int, **places: int) -> Rows:
    return format_numbers(load_results(name, "benchmarks"), default_places, **places)


def load_final_metrics(name: str, split: SplitName, *columns: str) -> Rows:
    """Return each entry's headline means after its last stage."""
    entries = load_report(name).entries
    metrics = {row: get_stage_metrics(entry, split, -1) for row, entry in entries.items()}
    return drop_intervals(select_columns(metrics, *columns))


def get_stage_metrics(entry: ReportEntry, split: SplitName, stage_index: int) -> Intervals:
    return select_headline_metrics(getattr(entry, split).stages[stage_index].intervals)


def select_columns(rows: Mapping[str, Mapping[str, Any] | None], *columns: str) -> Rows:
    return {
        name: {column: row[column] for column in columns if column in row}
        for name, row in rows.items()
        if row
    }


def drop_intervals(rows: Rows, except_column: str = "") -> Rows:
    """Replace each interval with its mean, except in `except_column`."""
    return {
        name: {
            column: cell if column == except_column else cell.mean for column, cell in row.items()
        }
        for name, row in rows.items()
    }


def append_columns(rows: Rows, other_rows: Rows, prefix: str) -> Rows:
    """Left-join `other_rows` to `rows` by row name, adding `prefix` to the new columns' names."""
    return {
        name: row | {prefix + column: cell for column, cell in other_rows.get(name, {}).items()}
        for name, row in rows.items()
    }


def format_numbers(rows: Rows, default_places: int, **places: int) -> Rows:
    """Format each cell with the decimal `places` given for the first word of its column's name."""
    return {
        name: {
            column: f"{value:.{places.get(column.split()[0].strip(','), default_places)}f}"
            for column, value in row.items()
        }
        for name, row in rows.items()
    }


def make_paper_rows(columns: Sequence[str], stages: Sequence[Sequence[float]]) -> Rows:
    return {
        f"the paper's, stage {stage_number}": dict(zip(columns, values, strict=True))
        for stage_number, values in enumerate(stages, 1)
    }


def make_comparison_table(name: str, *columns: str) -> Rows:
    """Return each entry's final test means, and their differences from the baseline's."""
    differences = load_report_table(name, "versus", *columns)
    return append_columns(load_final_metrics(name, "test", *columns), differences, "Δ ")


def make_flic_sigma_table() -> Rows:
    name = "sigma_flic"
    rows: Rows = {row: {} for row in load_report(name).entries}
    for prefix, other_rows in {
        "validation ": load_final_metrics(name, "validation", "PDJ@0.2"),
        "Δ validation ": load_report_table(name, "validation-versus", "PDJ@0.2"),
        "test ": load_final_metrics(name, "test", "PDJ@0.1", "PDJ@0.2"),
    }.items():
        rows = append_columns(rows, other_rows, prefix)
    return rows


def make_lsp_sigma_tables() -> dict[str, Rows]:
    """Return stage 2's PDJ at equal detail and equal crop size, and each stage's test PCP."""
    entries = {
        (entry.settings["sigma"], entry.settings["stage2.size"]): entry
        for entry in load_report("sigma_lsp").entries.values()
        if entry.settings
    }
    splits: tuple[SplitName, ...] = "validation", "test"
    by_crop_size, by_stage = {}, {}
    for sigma, detail_size in EQUAL_DETAIL_SIZES.items():
        sizes = {"equal detail": detail_size, "equal crop": EQUAL_CROP_SIZE}
        by_crop_size[f"sigma={sigma}"] = {"pixels, equal detail": str(detail_size)} | {
            f"{name}, {split}": get_stage_metrics(entries[sigma, size], split, 1)["PDJ@0.2"].mean
            for name, size in sizes.items()
            for split in splits
        }
        by_stage[f"sigma={sigma}"] = {
            f"stage {index + 1}": get_stage_metrics(entries[sigma, detail_size], "test", index)[
                "PCP"
            ]
            for index in range(3)
        }
    return {"sigma-lsp": by_crop_size, "stages-by-sigma": by_stage}


def make_ablation_table() -> Rows:
    """Return each variant's mean scores, and the range over seeds of its gain on the previous."""
    rows: Rows = {}
    metrics, previous_scores = ("PCP", "PDJ@0.2"), None
    for name, seeds in load_results("ablation").items():
        scores = np.array([[seed[metric] for seed in seeds] for metric in metrics])
        rows[name] = dict(zip(metrics, scores.mean(axis=1), strict=True))
        if previous_scores is not None:
            for metric, gains in zip(metrics, scores - previous_scores, strict=True):
                rows[name][f"Δ {metric}"] = f"{gains.min():+.3f} to {gains.max():+.3f}"
        previous_scores = scores
    return rows


def make_head_comparison_table(scale: str, metric: str) -> Rows:
    """Return each head's mean and standard deviation over seeds, in percent, and its cost."""
    scores_by_head = defaultdict(list)
    for trial in load_optional_results(f"head_comparison_{scale}").get("trials", []):
        scores_by_head[trial["head"]].append(trial["scores"])
    rows: Rows = {}
    for head, seeds in scores_by_head.items():
        rows[head] = {}
        for column in seeds[0]:
            values = [100 * scores[column][metric] for scores in seeds]
            spread = f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
            rows[head][column] = f"{np.mean(values):.1f}{spread}"
        *_, cascade_cost, single_cost = (x["multiply-adds"] / 1e9 for x in seeds[0].values())
        rows[head]["G multiply-adds"] = f"{cascade_cost:.2f}, {single_cost:.2f}"
        rows[head]["seeds"] = str(len(seeds))
    return rows


def make_reference_backbone_table() -> Rows:
    return {
        row["backbone"]: {
            "reference": row["reference"],
            "weights": row["weights"],
            "float32 (ppm)": f"{row['float32_ppm']:.1f}",
            "bfloat16 (%)": f"{row['bfloat16_percent']:.1f}",
        }
        for row in load_optional_results("reference_backbones", "benchmarks").get("backbones", [])
    }


def make_lsp_speed_table() -> Rows:
    """Return `compare_lsp`'s rows, with each speed also as a multiple of the fastest baseline's."""
    rows = load_results("compare_lsp", "benchmarks")
    fastest = max(row["images/s"] for name, row in rows.items() if not name.startswith("--"))
    rows = {name: row | {"ratio": row["images/s"] / fastest} for name, row in rows.items()}
    return format_numbers(rows, 3, **{"images/s": 0}, ratio=2)


def make_buffy_table() -> Rows:
    results = load_results("across_datasets")
    threshold_index = results["thresholds"].index(0.2)
    return {
        name: {joint: curve[threshold_index] for joint, curve in curves.items()}
        for name, curves in results["buffy"].items()
    }


def make_near_duplicate_table() -> Rows:
    return {
        name: {"images": str(row["images"])}
        | {metric: Interval._make(row[metric]) for metric in ("PCP", "PDJ@0.2")}
        for name, row in load_results("near_copies")["scores"].items()
    }


def make_lsp_tables() -> dict[str, Rows]:
    pcp = load_report_table("lsp", "pcp", *PCP_COLUMNS)
    pdj = drop_intervals(load_report_table("lsp", "pdj", *PAPER_LSP_PDJ, "mean"), "mean")
    # Prediction files have one stage, and their row names have no stage number.
    last_stage_rows = {
        f"{name}, stage {len(entry.test.stages)}": name
        for name, entry in load_report("lsp").entries.items()
    }
    paper_small = select_columns(load_results("from_random_weights"), *PCP_COLUMNS)
    return {
        "headline": {
            "the paper's": dict(zip(PCP_COLUMNS, PAPER_LSP_PCP[-1], strict=True)),
            "paper-small": paper_small["paper-small, stage 3"],
            **{
                last_stage_rows[name]: row
                for name, row in drop_intervals(pcp).items()
                if name in last_stage_rows
            },
        },
        "lsp": make_paper_rows(PCP_COLUMNS, PAPER_LSP_PCP) | drop_intervals(pcp, "mean4"),
        "lsp-pdj": {"the paper's": PAPER_LSP_PDJ}
        | {
            name: row for name, row in pdj.items() if name in last_stage_rows or "stage" not in name
        },
        "lsp-versus": load_report_table("lsp", "versus", "PCP", "PDJ@0.1", "PDJ@0.2"),
        "paper-small": paper_small,
    }


def make_experiment_tables() -> dict[str, Rows]:
    gains = load_report_table("stage_count", "gains", "PCP", "PDJ@0.1")
    everyday = format_numbers(load_results("everyday"), 3)
    custom_datasets = load_results("custom_datasets")
    yoga = custom_datasets.pop("yoga")
    return {
        "observer-centric": load_final_metrics(
            "observer_centric", "test", "PCP", "PDJ@0.1", "PDJ@0.2"
        ),
        "flic": make_paper_rows(("elbow", "wrist"), PAPER_FLIC_PDJ)
        | load_report_table("flic", "pdj", "elbow", "wrist"),
        "stage-count": append_columns({name: {} for name in gains}, gains, "Δ "),
        "sigma-flic": make_flic_sigma_table(),
        "ladder": make_ablation_table(),
        "plugins": make_comparison_table("plugins", "PCP", "PDJ@0.1"),
        "heads-pcp": make_head_comparison_table("small", "PCP"),
        "heads-pdj": make_head_comparison_table("small", "PDJ@0.1"),
        "heads-full": make_head_comparison_table("full", "PCP"),
        "confidence": {name: load_results("confidence")[name] for name in ("quick", "best")},
        "parse": drop_intervals(load_report_table("across_parse", "pcp", *PCP_COLUMNS), "mean4")
        | {"the paper's": {"mean4": load_results("across_datasets")["paper_parse_pcp"]}},
        "buffy": make_buffy_table(),
        "near-copies": make_near_duplicate_table(),
        "everyday": {name: row for name, row in everyday.items() if "LSP" not in name},
        "everyday-lsp": {name: row for name, row in everyday.items() if "LSP" in name},
        "partial-bodies": append_columns(
            load_report_table("partial_bodies", "oks", "AP"),
            load_report_table("partial_bodies", "versus", "mean OKS"),
            "Δ ",
        ),
        "photo-pipeline": select_columns(
            {effort: load_results("photo_pipeline")[effort]["preset"] for effort in PHOTO_EFFORTS},
            *("AP", "missed", "invented"),
        ),
        "video": format_numbers(load_results("video"), 1, frames=3),
        "video-sides": format_numbers(load_results("video_sides"), 0),
        "labs": format_numbers(custom_datasets, 1, test=0, unpredicted=0, AP=3),
        "yoga": format_numbers(yoga, 0, accuracy=3),
        "fine-tuning": make_comparison_table("fine_tuning", "PDJ@0.1", "PDJ@0.2"),
    }


def make_input_pipeline_tables() -> dict[str, Rows]:
    current, before = (
        defaultdict(dict, load_optional_results(name, "benchmarks"))
        for name in ("input_pipeline", "input_pipeline_before")
    )
    dispatch_time = load_results("dispatch", "benchmarks")["blocks of 20"]["ms a step"]
    for row in current["host"].values():
        row["ms with the dispatch"] = row["ms a step"] + dispatch_time
    before["streamed"] = select_columns(before["streamed"], "images a CPU second", "MB an example")
    return {
        f"input-{section}": append_columns(
            *(
                format_numbers(results[section], 2, poses=0, images=0, s=0, CPU=0)
                for results in (current, before)
            ),
            "before: ",
        )
        for section in ("resident", "sharded", "streamed", "host", "startup")
    }


def make_benchmark_tables() -> dict[str, Rows]:
    lsp_speed = make_lsp_speed_table()
    coco = load_benchmark_table("compare_coco", 3, ms=0, time=1)
    cost_columns = "command, cold", "command, warm", "call, again", "GB, cold", "GB, warm"
    return {
        "speed": {
            name: row
            for name, row in select_columns(lsp_speed, "images/s", "PCP mean4").items()
            if name.startswith("--") or "processes" in name
        },
        "lsp-race": lsp_speed,
        **make_input_pipeline_tables(),
        "pytorch": load_benchmark_table("compare_pytorch", 1, ratio=2),
        "features": select_columns(load_benchmark_table("command_latency", 2), *cost_columns),
        "scale": load_benchmark_table("scale", 2, seconds=0, ms=1),
        "utilisation": load_benchmark_table("utilisation", 0, share=2),
        "coco": coco,
        "coco-headline": select_columns(
            {name: coco[name] for name in COCO_HEADLINE_ROWS}, "AP", "AR", "time ratio"
        ),
        "video-race": load_benchmark_table("compare_video", 1),
        "long-video": load_benchmark_table("long_video", 2),
        "reference_backbones": make_reference_backbone_table(),
        "dispatch": format_numbers(load_optional_results("dispatch", "benchmarks"), 2),
        "checkpoint-stall": format_numbers(
            load_optional_results("checkpoint_stall", "benchmarks"), 2
        ),
        "start-up": load_benchmark_table("startup_latency", 1),
    }


def fill_tables(page: Path) -> str:
    """Return the text of `page` with each of its marked tables regenerated."""
    tables = (
        make_lsp_tables()
        | make_lsp_sigma_tables()
        | make_experiment_tables()
        | make_benchmark_tables()
    )

    def render_table(match: re.Match[str]) -> str:
        if not tables[name := match[1]]:
            return f"<!-- {name} -->\n\nNot measured yet.\n\n<!-- end -->"
        markdown = Table(name, tables[name], show_sign=name.endswith("versus")).render_markdown()
        return f"<!-- {name} -->\n\n{markdown}\n\n<!-- end -->"

    pattern = r"<!-- (\S+) -->.*?<!-- end -->"
    return re.sub(pattern, render_table, page.read_text("utf-8"), flags=re.DOTALL)


def plot_pcp_against_training_time() -> Figure:
    stages = load_results("from_random_weights").values()
    lines = {
        "paper-small, on one shared H200": (
            [stage["seconds"] / 3600 for stage in stages],
            [stage["mean4"] for stage in stages],
        ),
        "the paper's, on about 100 workers": (
            24 * PAPER_WORKER_COUNT * np.cumsum(PAPER_TRAINING_DAYS),
            [stage[-1] for stage in PAPER_LSP_PCP],
        ),
    }
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (hours, pcp) in lines.items():
        axes.semilogx(hours, pcp, "o-", label=name)
    axes.set(xlabel="machine-hours of training, after each stage", ylabel="PCP mean4, LSP test")
    axes.legend(loc="upper left", frameon=False)
    return figure


def plot_pcp_against_speed() -> Figure:
    lines = defaultdict(list)
    for name, row in make_lsp_speed_table().items():
        effort, _, precision = name.removeprefix("--effort ").partition(", ")
        line_name, note = (f"ours, {precision}", effort) if name.startswith("--") else (name, "")
        lines[line_name].append((float(row["images/s"]), float(row["PCP mean4"]), note))
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        speeds, scores, _ = zip(*points, strict=True)
        axes.plot(speeds, scores, "o-" if len(points) > 1 else "D", label=name)
        for speed, score, note in points:
            axes.annotate(note, (speed, score), (4, 4), textcoords="offset points", fontsize=8)
    axes.margins(0.1)  # keeps the annotations inside the axes
    axes.set(xlabel="images a second", ylabel="PCP mean4, LSP test", xlim=0)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    return figure


def plot_buffy_curves() -> Figure:
    results, figure = load_results("across_datasets"), Figure((6.4, 3), layout="constrained")
    for axes, joint in zip(figure.subplots(1, 2, sharey=True), ("elbow", "wrist"), strict=True):
        for name, curves in results["buffy"].items():
            axes.plot(results["thresholds"], curves[joint], label=name)
        axes.set(title=joint, xlabel="error in diams", xlim=(0, 0.3), ylim=(0, 1))
    figure.axes[0].set_ylabel("PDJ")
    figure.axes[1].legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    for page in PAGES:
        page.write_text(fill_tables(page), "utf-8")
    figures = {
        "lsp-pdj": plots.plot_pdj_curves(load_report("lsp").entries, list(PAPER_LSP_PDJ)),
        "flic-pdj": plots.plot_pdj_curves(
            load_report("flic").entries, ["elbow", "wrist"], all_stages=True
        ),
        "speed": plot_pcp_against_speed(),
        "compute": plot_pcp_against_training_time(),
        "buffy-pdj": plot_buffy_curves(),
        "stage-count": plots.plot_scores_by_stage(load_report("stage_count").entries),
    }
    (ROOT / "docs/figures").mkdir(exist_ok=True)
    for stem, figure in figures.items():
        (ROOT / f"docs/figures/{stem}.png").write_bytes(plots.encode_figure(figure, "png"))


if __name__ == "__main__":
    main()
