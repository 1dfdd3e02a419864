import json
from pathlib import Path

import numpy as np
import pytest

from deeppose import Limb, People, Skeleton
from deeppose.evaluation.metrics import compute_pixel_errors
from deeppose.evaluation.scores import (
    rank_images_by_error,
    score_confidence,
    score_pixels,
    score_poses,
)
from deeppose.reports.score_tables import format_score_tables

STICK = Skeleton("stick", ("a", "b"), (Limb.from_joints("ab", "a", "b"),), diam_pair=("a", "b"))


def score_stick(a_error, b_error, length=10.0, mask=(True, True)):
    poses = np.array([[[0, 0], [length, 0]]])
    truth = People((Path("x"),), np.zeros((1, 4)), poses, np.array([mask]))
    return score_poses(
        poses + np.array([[0, a_error], [0, b_error]], float), truth, STICK
    ).to_dict()


@pytest.mark.parametrize(
    ("errors", "strict", "loose"), [((5, 5), 1, 1), ((1, 8), 0, 1), ((3, 8), 0, 0)]
)
def test_strict_pcp_uses_max_error_and_loose_pcp_uses_mean(errors, strict, loose):
    scores = score_stick(*errors)
    assert (scores["pcp"]["ab"], scores["pcp_loose"]["ab"]) == (strict, loose)


def test_zero_length_limb_is_a_miss():
    assert score_stick(0, 0, length=0.0)["pcp"]["ab"] == 0


def test_unlabelled_limb_is_excluded():
    assert score_stick(0, 0, mask=(True, False))["pcp"] == {}


def test_pdj_threshold_is_inclusive_and_auc_is_mean_curve_height():
    scores = score_stick(1, 1.5)
    assert scores["pdj"] == {
        "0.1": {"a": 1, "b": 0, "mean": 0.5},
        "0.2": {"a": 1, "b": 1, "mean": 1},
    }
    assert scores["auc"] == pytest.approx({"a": 0.5, "b": 0.25, "mean": 0.375})
    assert scores["pdj_curve"]["b"][14:16] == [0, 1]


def test_confidence_auroc_counts_ties_as_half():
    errors = np.array([[0.1, 0.1, 0.5, 0.5, np.nan]])
    assert score_confidence(np.array([[0.9, 0.8, 0.2, 0.1, 1]]), errors)["auroc"] == 1
    assert score_confidence(np.array([[0.9, 0.3, 0.4, 0.1, 1]]), errors)["auroc"] == 0.75
    assert score_confidence(np.ones((1, 5)), errors)["auroc"] == 0.5


@pytest.mark.parametrize(
    ("file_stem", "dataset_name", "protocol", "expected"),
    [
        ("pishchulin13_lsp_pc", "lsp", "person-centric", (0.5070, 0.5796, 0.5711, 0.4181)),
        (
            "pishchulin13_lsp_oc",
            "lsp-observer-centric",
            "observer-centric",
            (0.6474, 0.6919, 0.7097, 0.5308),
        ),
        ("cpm16_lsp_pc", "lsp", "person-centric", (0.7790, 0.8141, 0.8432, 0.7116)),
    ],
)
def test_lsp_scores_match_published_values(
    run_cli, real_data_directory, file_stem, dataset_name, protocol, expected
):
    predictions = real_data_directory / "published-predictions" / f"{file_stem}.mat"
    scores = json.loads(
        run_cli("score", predictions, "--data", real_data_directory / dataset_name, "--json")
    )
    pcp, pdj = scores["pcp"], scores["pdj"]
    actual = pcp["mean4"], pcp["mean10"], pdj["0.2"]["mean"], pdj["0.1"]["mean"]
    assert actual == pytest.approx(expected, abs=0.0000501)
    assert scores["protocol"] == protocol


@pytest.mark.parametrize(
    ("options", "protocol", "expected"),
    [
        ((), "modec", (0.9754, 0.9493)),
        (("--protocol", "modec-hips"), "modec-hips", (0.9759, 0.9503)),
        (("--protocol", "raw"), "raw", (0.9291, 0.9060)),
    ],
)
def test_flic_scores_match_published_values(
    run_cli, real_data_directory, options, protocol, expected
):
    predictions = real_data_directory / "published-predictions/cpm16_flic.mat"
    data = real_data_directory / "flic-labels"
    scores = json.loads(run_cli("score", predictions, "--data", data, "--json", *options))
    pdj = scores["pdj"]["0.2"]
    assert (pdj["elbow"], pdj["wrist"]) == pytest.approx(expected, abs=0.0000501)
    assert "eye" not in pdj
    assert f"{protocol} protocol" in format_score_tables({"CPM": scores})


def test_pixel_errors_are_summarised_by_joint_and_by_image():
    skeleton, mask = Skeleton("pair", ("a", "b")), np.array([[1, 1], [1, 0], [1, 1]], bool)
    truth = People(tuple(map(Path, "xyz")), np.ones((3, 4)), np.zeros((3, 2, 2)), mask)
    poses = np.array([[[3, 4], [0, 1]], [[0, 9], [50, 50]], [[0, 1], [np.nan] * 2]])
    pixels = score_pixels(compute_pixel_errors(poses, truth), skeleton).to_dict()
    assert (pixels["mean"], pixels["median"], pixels["unpredicted"]) == (4, 3, 1)
    assert pixels["rmse"] == pytest.approx(27**0.5) and pixels["joints"]["a"]["mean"] == 5
    ranking = rank_images_by_error(poses, truth, skeleton)
    assert [(image.file_name, image.worst_joint) for image in ranking] == [
        ("z", "b"),
        ("y", "a"),
        ("x", "a"),
    ]
