import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose.evaluation.metrics import compute_normalised_errors
from deeppose.evaluation.scores import score_confidence, score_poses
from deeppose.models.loading import WEIGHTS_DIRECTORY, resolve_model
from deeppose.prediction.box_providers import FixedBoxProvider
from deeppose.prediction.estimator import get_estimator
from deeppose.prediction.pipeline import Pipeline
from deeppose.skeleton import COCO, LSP


@pytest.fixture(scope="module")
def instances(real_data_directory):
    return deeppose.load_dataset(real_data_directory / "lsp").test.take(np.arange(24))


@pytest.fixture(scope="module")
def everyday_dataset(real_data_directory):
    label_path = next((real_data_directory / "scenes-sample").rglob("*.json"))
    return deeppose.load_dataset(label_path, "test-only")


def estimate_poses(model, instances):
    return get_estimator(model).estimate_poses(instances.files, instances.boxes).estimate


def test_bundled_weights_total_at_most_77_mb():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) <= 77e6


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("lsp", "best"),
        ("everyday@1", "everyday"),
        ("everyday", "everyday-coco"),
        ("fast@1", "distilled"),
        ("fast", "distilled-coco"),
        ("detector", "detector-coco"),
        ("detector-fast", "detector-fast"),
    ],
)
def test_bundled_model_matches_built_in_recipe(name, recipe):
    load = deeppose.load_localiser if "detector" in name else resolve_model
    assert load(f"shipped:{name}").about.recipe == deeppose.load_recipe(recipe)


def test_fast_effort_selects_distilled_model_unless_model_is_given(instances):
    fast_model = resolve_model(None, "fast")
    assert fast_model.is_pruned and not resolve_model("shipped:lsp", "fast").is_pruned
    records = deeppose.predict(instances.files, box="image", effort="fast")
    poses = np.reshape([record["keypoints"] for record in records], (-1, len(LSP), 3))[..., :2]
    assert score_poses(poses, instances, LSP).means["pcp"]["mean4"] > 0.75
    assert fast_model.about.training_images.count_leaked_images(instances.files) == 0


def test_concurrent_chunks_preserve_order_and_report_errors(instances, tmp_path, monkeypatch):
    (corrupt_path := tmp_path / "corrupt.jpg").write_bytes(b"")
    paths = [*instances.files[:4], corrupt_path, *instances.files[4:9]]
    expected, out = deeppose.predict(paths, box="image", effort="fast"), tmp_path / "poses.json"
    monkeypatch.setattr("deeppose.prediction.images.CHUNK_SIZE", 4)
    assert deeppose.predict(paths, box="image", effort="fast", out=out) == expected
    assert [Path(record["file_name"]) for record in expected] == list(instances.files[:9])
    assert "corrupt.jpg" in out.with_suffix(".skipped.txt").read_text()


def test_tokens_are_dropped_only_with_given_boxes():
    with_boxes, with_detector = (
        Pipeline.from_options(None, box, [Path()] * 5, effort="fast") for box in ("image", "auto")
    )
    assert with_boxes.model.networks[0].token_dropping.keep_counts == (46, 40, 34, 30)
    assert with_detector.model.networks[0].token_dropping is None
    assert with_boxes.model.is_pruned and isinstance(with_boxes.box_provider, FixedBoxProvider)
    assert not isinstance(with_detector.box_provider, FixedBoxProvider)


def test_fast_model_exports_to_onnx(tmp_path):
    deeppose.export("shipped:fast", tmp_path / "fast.onnx", side=64)  # it verifies the outputs
    assert (tmp_path / "fast.onnx").stat().st_size > 1e7


@pytest.mark.slow
def test_lsp_model_reaches_published_pcp_and_confidence_ranks_errors(instances):
    estimate = estimate_poses(resolve_model("shipped:lsp"), instances)[:, -1]
    assert score_poses(estimate.pose, instances, LSP).means["pcp"]["mean4"] > 0.85
    errors = compute_normalised_errors(estimate.pose, instances, LSP)
    assert score_confidence(estimate.confidence, errors)["auroc"] > 0.8


@pytest.mark.slow
def test_bfloat16_poses_are_close_to_float32_poses(instances):
    float32_poses, bfloat16_poses = (
        estimate_poses(
            deeppose.load_model(precision=precision).at("fast"), instances.take(range(4))
        ).pose
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.median(np.abs(float32_poses - bfloat16_poses)) < 0.2


def test_pipeline_detects_people_with_few_false_positives(everyday_dataset):
    scores = deeppose.evaluate(None, everyday_dataset, effort="balanced", box="auto", joints="lsp")[
        -1
    ]
    assert (scores["images"], scores["joints"], scores["seen"]) == (24, 12, 0)
    assert scores["oks"]["AP"] > 0.3
    assert scores["detection"]["missed"] <= 2 / 16 and scores["detection"]["invented"] <= 1 / 8


def test_predict_returns_all_instances_with_main_instance_first(run_cli, instances, tmp_path):
    image, offset_by_zoom = Image.new("RGB", (1100, 800), "grey"), {3: (620, 140), 2: (90, 300)}
    with Image.open(instances.files[0]) as person:
        for zoom, offset in offset_by_zoom.items():
            image.paste(person.resize((zoom * person.width, zoom * person.height)), offset)
    image.save(image_path := tmp_path / "image.jpg")
    run_cli("predict", image_path, "--out", tmp_path / "poses.json")
    records = json.loads((tmp_path / "poses.json").read_text())
    for record, (zoom, offset) in zip(records, offset_by_zoom.items(), strict=True):
        pose = (np.reshape(record["keypoints"], (14, 3))[:, :2] - offset) / zoom
        assert np.median(np.linalg.norm(pose - instances.poses[0], axis=1)) < 5
        assert 0.3 < record["score"] <= 1

    (main_record,) = deeppose.predict(image_path, people=1, joints="coco")
    shared_indices = COCO.get_joint_indices(LSP.joints[:12])
    keypoints = np.reshape(main_record["keypoints"], (17, 3))[shared_indices]
    np.testing.assert_allclose(keypoints.ravel(), records[0]["keypoints"][:36], atol=0.05)


def test_legs_outside_image_are_predicted_absent(instances, tmp_path):
    hip_y, leg_indices = instances.poses[0, 2:4, 1].min(), [0, 1, 4, 5]
    with Image.open(instances.files[0]) as person:
        person.crop((0, 0, person.width, hip_y)).save(tmp_path / "half.png")
    (record,) = deeppose.predict(tmp_path / "half.png", box="image")
    assert np.array(record["keypoints"][2::3])[leg_indices].max() < 0.2
    assert np.array(record["present"])[leg_indices].max() < 0.5 < min(record["present"][8:10])


def test_noise_image_gives_no_records(real_data_directory, save_image, rng, caplog):
    image_path = save_image(rng.integers(90, 160, (300, 400, 3)))
    assert deeppose.predict(image_path) == []
    assert image_path.name in caplog.text
