"""Markdown tables of the dictionaries that `score`, `evaluate` and `confusion` return."""

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from deeppose.data.leakage import describe_leakage
from deeppose.evaluation.scores import ScoreDict
from deeppose.reports.table_rendering import Table

# The keys of "pckh" in the order of MPII's usual table, and their column names there.
PCKH_COLUMNS = {"head_top": "Head"} | {
    key: key.title()
    for key in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle", "mean", "mean@0.1")
}


def format_score_tables(scores_by_row: Mapping[str, ScoreDict]) -> str:
    """Return a heading that states the protocol, then tables by limb, by joint and of means."""
    first_scores = next(iter(scores_by_row.values()))
    is_pckh_estimate = first_scores.get("pckh_estimated", False)
    selectors = {
        "OKS": lambda scores: scores.get("oks"),
        "share of images": lambda scores: scores.get("detection"),
        "strict PCP": lambda scores: omit_duplicate_mean(scores["pcp"]),
        "PDJ@0.2": lambda scores: scores["pdj"]["0.2"],
        "means": _select_means,
    }
    tables = _format_pckh_tables(scores_by_row, is_pckh_estimate) + [
        _format_table(title, {name: select(scores) for name, scores in scores_by_row.items()})
        for title, select in selectors.items()
        if select(first_scores)
    ]
    heading = "{dataset}, {protocol} protocol: {people} test poses, {joints} joints"
    joint_names = first_scores["joint_names"]
    lines = [
        heading.format_map(first_scores),
        len(joint_names) < first_scores["labelled_joints"]
        and f"These are the joints that both have: {', '.join(joint_names)}.",
        first_scores.get("images", 0) < first_scores.get("total_images", 0)
        and "Only the first {images} of {total_images} test images are scored.".format_map(
            first_scores
        ),
        first_scores.get("box", "").lower().endswith(".json")
        and f"Every box of {first_scores['box']} is used, with rescoring and OKS-NMS.",
        first_scores.get("sides_converted") and "The model's sides are converted to the viewer's.",
        "seen" in first_scores
        and f"The model {describe_leakage(first_scores['seen'], first_scores['images'])}.",
        *list_caveats(
            is_pckh_estimate,
            len(first_scores.get("unreadable", ())),
            first_scores.get("boxes_from_labels", False),
        ),
    ]
    return "\n\n".join(
        ["\n".join(line for line in lines if line), *tables, *_format_pixel_tables(scores_by_row)]
    )


def format_confusion_table(counts: Mapping[str, Mapping[str, int]]) -> str:
    return _format_table("true \\ found", counts, decimal_places=0)


def list_caveats(
    is_pckh_estimate: bool | None, unreadable_count: int, boxes_from_labels: bool = False
) -> list[str]:
    """Return a sentence for each reason why scores are not comparable with published ones."""
    caveats = {
        "PCKh is an estimate; add mpii_gt_val.mat beside the labels.": is_pckh_estimate,
        "The boxes are computed from the labels, so scores are optimistic.": boxes_from_labels,
        f"{unreadable_count} unreadable test image(s) are scored as misses.": unreadable_count,
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def format_pckh_title(is_estimate: bool | None) -> str:
    return "PCKh@0.5 (estimate)" if is_estimate else "PCKh@0.5"


def select_pckh_columns(pckh: Mapping[str, float], scale: float = 1) -> dict[str, float]:
    """Return the columns of MPII's usual table that `pckh` has, multiplied by `scale`."""
    return {column: scale * pckh[key] for key, column in PCKH_COLUMNS.items() if key in pckh}


def omit_duplicate_mean(pcp: Mapping[str, Any]) -> dict[str, Any]:
    """Return `pcp` without "mean" if it has "mean10", which is then the same value."""
    return {name: value for name, value in pcp.items() if name != "mean" or "mean10" not in pcp}


def _format_pckh_tables(scores_by_row: Mapping[str, ScoreDict], is_estimate: bool) -> list[str]:
    """Return MPII's usual table, in percent, and a note on its mean. Empty for other data."""
    if not (rows := {name: row["pckh"] for name, row in scores_by_row.items() if row.get("pckh")}):
        return []
    columns = {name: select_pckh_columns(pckh, scale=100) for name, pckh in rows.items()}
    means = ", ".join(f"{100 * pckh['mean_of_joints']:.2f}" for pckh in rows.values())
    return [
        _format_table(f"{format_pckh_title(is_estimate)}, %", columns, decimal_places=2),
        f"Mean pools the joints, as in MMPose. Averaged by joint, as in pytorch-pose: {means}.",
    ]


def _format_pixel_tables(scores_by_row: Mapping[str, ScoreDict]) -> list[str]:
    """Tabulate each row's pixel error, then the last row's by joint and, if present, by image."""
    overall_errors = {
        name: {key: scores["pixels"][key] for key in ("mean", "median", "rmse")}
        if "mean" in scores["pixels"]
        else {}
        for name, scores in scores_by_row.items()
    }
    *_, (last_name, last_scores) = scores_by_row.items()
    tables = [
        _format_table("pixels", overall_errors, decimal_places=2),
        _format_table(f"pixels, {last_name}", last_scores["pixels"]["joints"], decimal_places=2),
    ]
    if count := last_scores["pixels"]["unpredicted"]:
        tables.append(f"These leave out {count} labelled joint(s) that were not predicted.")
    if "by_image" in last_scores:
        tables.append(tabulate(last_scores["by_image"], "keys", "github", floatfmt=".2f"))
    return tables


def _format_table(
    title: str, rows: Mapping[str, Mapping[str, float]], decimal_places: int = 3
) -> str:
    """Return `rows` as unescaped Markdown with aligned numbers, for display in a terminal."""
    columns = Table(title, rows).columns
    cells = [[name, *map(row.get, columns)] for name, row in rows.items()]
    headers = [title, *(column.replace("_", " ") for column in columns)]
    return tabulate(cells, headers, "github", floatfmt=f".{decimal_places}f")


def _select_means(scores: ScoreDict) -> dict[str, float]:
    pcp_key = "mean4" if "mean4" in scores["pcp"] else "mean"
    means = {
        "strict PCP": scores["pcp"].get(pcp_key),
        "loose PCP": scores["pcp_loose"].get(pcp_key),
        **{f"PDJ@{threshold}": pdj.get("mean") for threshold, pdj in scores["pdj"].items()},
        "AUC": scores["auc"].get("mean"),
        "mean OKS": scores.get("mean_oks", {}).get("mean"),
        "confidence AUROC": scores.get("confidence", {}).get("auroc"),
    }
    return {name: value for name, value in means.items() if value is not None}
