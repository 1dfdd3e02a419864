"""Claim: each effort's thresholds cost little AP, and save time and false positives.

    python -m experiments.photo_pipeline --data DATA [--effort E] [--localiser FILE] [--model FILE]

The networks run once, with low thresholds, on COCO-256's `val` photos that have a labelled pose and
on some without people. Their outputs are saved in RUNS, by weights. Each effort's preset
(deeppose/prediction/presets.py) is then replayed on them, with one threshold varied at a time:

    missed      the fraction of photos with a labelled pose that get none
    invented    the fraction of photos without people that get a pose
    CPU s       process seconds in the detector and the stages, for each photo with a labelled pose

At `balanced`, the early exit's threshold is also varied on LSP's validation images.
Cost: about six minutes on two cores, and ten more with `--effort full`.
"""

import argparse
import contextlib
import io
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tabulate import tabulate

import deeppose
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.pyramids import read_window
from deeppose.data.splits import split_datasets
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.evaluation.scores import score_poses
from deeppose.models.model import Effort, Model
from deeppose.prediction.box_providers import (
    Detection,
    MultiInstanceBoxProvider,
    estimate_first_stage,
    select_instances,
)
from deeppose.prediction.estimator import convert_skeleton, get_estimator
from deeppose.prediction.pipeline import InstancePrediction, Pipeline
from deeppose.prediction.presets import MIN_SUBMISSION_BOX_SCORE
from deeppose.runtime.batching import MAX_UNBATCHED_CPU_COUNT
from deeppose.runtime.devices import tune_process
from deeppose.skeleton import LSP
from deeppose.utils.hashing import make_cache_key
from experiments.common import make_parser, save_results

NEGATIVE_FRACTION = 1  # photos without people, for each photo with a labelled pose
MAX_LSP_IMAGES = 300  # at least the tenth of its training images that the bundled models hold out
THRESHOLDS = {
    "min_box_score": (0.15, 0.2, 0.25, 0.3, 0.35),
    "min_instance_score": (0, 0.05, 0.08, 0.12, 0.16),
    "min_top_score": (0, 0.15, 0.2, 0.25, 0.3, 0.35),
    "min_refinement_score": (0.1, 0.15, 0.2, 0.25, 0.3, 0.4),
}
EXIT_CONFIDENCES = 0.8, 0.85, 0.9, 0.95, 1

CocoResults = list[dict[str, Any]]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Candidate:
    """A detector's box, with its record after stage 1 and after the last stage."""

    detection: Detection  # with `first_stage`, and without its image
    first_record: dict[str, Any]
    last_record: dict[str, Any]


@dataclass(frozen=True)
class Recording:
    """The candidates of each photo, and the CPU seconds of each network for one input."""

    candidates: dict[int, list[Candidate]]  # by image id
    detector_seconds: float
    first_stage_seconds: float
    refinement_seconds: float


def list_posed_images(labels: COCO, image_ids: Iterable[int]) -> list[int]:
    """Return those of `image_ids` that have a labelled pose."""
    return [
        key for key in image_ids if any(a["num_keypoints"] for a in labels.imgToAnns.get(key, ()))
    ]


def score_results(labels: COCO, results: CocoResults, image_ids: list[int]) -> Metrics:
    """Return AP and AR, and the fraction of the photos with a labelled pose that get none."""
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = COCOeval(labels, labels.loadRes(results), "keypoints")
        evaluator.params.imgIds = image_ids
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    posed_ids = set(list_posed_images(labels, image_ids))
    missed = len(posed_ids - {result["image_id"] for result in results}) / len(posed_ids)
    ap, ap50, ar = evaluator.stats[[0, 1, 5]].tolist()
    return {"AP": ap, "AP50": ap50, "AR": ar, "missed": missed}


def measure_cpu_seconds(function: Callable[[Any], Any], items: Sequence[Any]) -> tuple[Any, float]:
    """Return `function(items)` and its CPU seconds for each item, after a call that compiles it."""
    function(items[: MAX_UNBATCHED_CPU_COUNT + 1])
    start_time = time.process_time()
    return function(items), (time.process_time() - start_time) / max(len(items), 1)


def record_outputs(pipeline: Pipeline, paths: dict[int, Path]) -> Recording:
    """Run the networks on every instance that a value in THRESHOLDS can select for them."""
    provider, preset = pipeline.box_provider, pipeline.preset.keep_all_instances()
    assert isinstance(provider, MultiInstanceBoxProvider), "--localiser must be a detector"
    images = [read_window(path, WHOLE_IMAGE) for path in paths.values()]
    groups, detector_seconds = measure_cpu_seconds(
        replace(provider, preset=preset).find_candidates, images
    )
    detections = [detection for group in groups for detection in group]
    estimate, first_stage_seconds = measure_cpu_seconds(
        lambda items: estimate_first_stage(pipeline.model, items), detections
    )
    detections = [replace(item, first_stage=estimate[row]) for row, item in enumerate(detections)]
    scores = compute_pose_score(estimate) * [detection.score for detection in detections]
    min_score = (
        min(THRESHOLDS["min_refinement_score"]) if pipeline.preset.min_refinement_score else 0
    )
    selected = []
    for image in images:
        if rows := [row for row, item in enumerate(detections) if item.image is image]:
            indices = select_instances([detections[row] for row in rows], estimate[rows], preset)
            selected += [detections[rows[i]] for i in indices if scores[rows[i]] >= min_score]
    instances, refinement_seconds = measure_cpu_seconds(
        lambda items: pipeline.estimate_instances(items, np.ones(len(items), bool)), selected
    )
    refined = dict(zip(selected, instances, strict=True))
    image_ids = dict(zip(images, paths, strict=True))
    candidates: dict[int, list[Candidate]] = {key: [] for key in paths}
    for row, detection in enumerate(detections):
        first = InstancePrediction(detection, estimate[row][None])
        records = (dict(pipeline.make_record(x)) for x in (first, refined.get(detection, first)))
        without_image = replace(detection, image=None)  # type: ignore[arg-type]
        candidates[image_ids[detection.image]].append(Candidate(without_image, *records))
    return Recording(candidates, detector_seconds, first_stage_seconds, refinement_seconds)


def load_recording(pipeline: Pipeline, paths: dict[int, Path], directory: Path) -> Recording:
    """Return `record_outputs(pipeline, paths)`, which is cached in `directory`."""
    model, detector = pipeline.model, pipeline.box_provider.detector
    assert detector
    digests = model.weights.digest, detector.weights.digest
    key = make_cache_key(digests, model.options, MIN_SUBMISSION_BOX_SCORE, list(paths))
    if not (path := directory / f"{key}.pickle").exists():
        directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(record_outputs(pipeline, paths)))
    return pickle.loads(path.read_bytes())


def replay_pipeline(pipeline: Pipeline, recording: Recording, labels: COCO) -> Metrics:
    """Return the metrics that `pipeline` has with the outputs in `recording`."""
    posed_ids, results, invented_ids = list_posed_images(labels, recording.candidates), [], set()
    preset, box_count, refined_count = pipeline.preset, 0, 0
    for image_id, candidates in recording.candidates.items():
        candidates = [item for item in candidates if item.detection.score >= preset.min_box_score]
        if not (detections := [item.detection for item in candidates]):
            continue
        estimate = Estimate.stack(item.first_stage for item in detections if item.first_stage)
        rows = select_instances(detections, estimate, preset)
        if image_id not in posed_ids:
            invented_ids |= {image_id} if rows else set()
            continue
        refine_mask = pipeline.select_refinements([detections[row] for row in rows])
        box_count += len(candidates)
        for row, is_refined in zip(rows, () if refine_mask is None else refine_mask, strict=True):
            record = candidates[row].last_record if is_refined else candidates[row].first_record
            result = {key: record[key] for key in ("keypoints", "score")}
            results.append(result | {"image_id": image_id, "category_id": 1})
            refined_count += int(is_refined and pipeline.model.stage_count > 1)
    seconds = (
        box_count * recording.first_stage_seconds + refined_count * recording.refinement_seconds
    )
    return score_results(labels, results, posed_ids) | {
        "invented": len(invented_ids) / max(len(recording.candidates) - len(posed_ids), 1),
        "boxes a photo": box_count / len(posed_ids),
        "poses a photo": len(results) / len(posed_ids),
        "refined a photo": refined_count / len(posed_ids),
        "CPU s": recording.detector_seconds + seconds / len(posed_ids),
    }


def iterate_variants(pipeline: Pipeline) -> Iterator[tuple[str, Pipeline]]:
    """Yield `pipeline`, and then its variants, each with the name of its row."""
    preset = pipeline.preset
    yield "preset", pipeline
    yield "coco-results thresholds", replace(pipeline, preset=preset.keep_all_instances())
    for name, values in THRESHOLDS.items():
        for value in values if getattr(preset, name) else ():
            changes: dict[str, Any] = {name: value}
            yield f"{name}={value}", replace(pipeline, preset=replace(preset, **changes))


def score_early_exit(model: Model, lsp_directory: Path) -> dict[str, Metrics]:
    """Return the PCP on LSP's validation images for each of EXIT_CONFIDENCES."""
    dataset = deeppose.load_dataset(lsp_directory)
    instances = split_datasets([dataset], MAX_LSP_IMAGES, model.about.recipe.seed).validation
    output = get_estimator(model).estimate_poses(
        instances.files, instances.boxes, refine_mask=np.ones(len(instances), bool)
    )
    poses, rows = convert_skeleton(output.estimate, model.skeleton, LSP).pose, {}
    for confidence in (0, *EXIT_CONFIDENCES):
        refine_mask = compute_pose_score(output.estimate[:, 0]) <= confidence
        scores = score_poses(poses[np.arange(len(poses)), -1 * refine_mask], instances, LSP)
        rows[f"skip_above={confidence}"] = {
            "PCP mean4": scores.means["pcp"]["mean4"],
            "refined": refine_mask.mean(),
        }
    return rows


def select_photos(labels: COCO, args: argparse.Namespace) -> dict[int, Path]:
    """Return the paths of the photos with a labelled pose and of some without people, by id."""
    posed_ids = list_posed_images(labels, sorted(labels.imgs))[:: args.stride]
    negative_ids = [key for key in sorted(labels.imgs) if not labels.imgToAnns.get(key)]
    image_ids = posed_ids + negative_ids[: round(NEGATIVE_FRACTION * len(posed_ids))]
    return {key: args.data / "coco256/val" / labels.imgs[key]["file_name"] for key in image_ids}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--effort", nargs="+", choices=get_args(Effort), default=["fast", "balanced"]
    )
    parser.add_argument("--model", help="in place of the default model")
    parser.add_argument("--localiser", help="in place of each effort's detector")
    parser.add_argument("--stride", type=int, default=1, help="between the photos that are used")
    parser.add_argument("--no-lsp", action="store_true", help="skip LSP's validation images")
    args = parser.parse_args()
    tune_process()  # as the command line does
    labels = COCO(args.data / "coco256/annotations/person_keypoints_val.json")
    paths, tables = select_photos(labels, args), {}

    def add_table(name: str, rows: dict[str, Metrics]) -> None:
        tables[name] = rows
        cells = [{name: row} | metrics for row, metrics in rows.items()]
        print(tabulate(cells, "keys", floatfmt=".3f"), end="\n\n", flush=True)

    for effort in args.effort:
        pipeline = Pipeline.from_options(
            args.model,
            "auto",
            [*paths.values()],
            joints="coco",
            effort=effort,
            localiser=args.localiser,
        )
        recording = load_recording(pipeline, paths, args.runs / "photo_pipeline")
        variants = iterate_variants(pipeline)
        add_table(effort, {name: replay_pipeline(x, recording, labels) for name, x in variants})
        if pipeline.model.early_exit_confidence < 1 and not args.no_lsp:
            model = Pipeline.from_options(args.model, "image", effort=effort).model
            add_table(f"{effort}, LSP", score_early_exit(model, args.data / "lsp"))
    if not (args.model or args.localiser or args.stride > 1):
        save_results(__file__, tables)


if __name__ == "__main__":
    main()
