"""The handler of each subcommand, which calls the public API and prints its result.

Slow imports are inside the handlers, so that a command loads only what it uses.
"""

import itertools
import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import deeppose
from deeppose.errors import ArgumentError

logger = logging.getLogger(__name__)


def run_train(args: Namespace) -> None:
    recipe = deeppose.load_recipe(args.recipe, _parse_overrides(args))
    if args.coordinator:
        deeppose.join(args.coordinator, args.processes, args.process)
    elif args.processes is not None or args.process is not None:
        raise ArgumentError("--processes and --process need --coordinator HOST:PORT; add it")
    if recipe.predicts_boxes:
        deeppose.train_localiser(recipe, _load_datasets(args), args.out, resume=args.resume)
        logger.info("next: deeppose predict IMAGE --localiser %s", args.out)
    else:
        deeppose.train(recipe, _load_datasets(args), args.out, resume=args.resume)
        logger.info("next: deeppose evaluate %s --data %s", args.out, args.data[0])


def run_evaluate(args: Namespace) -> None:
    _tune_process()
    stages = deeppose.evaluate(
        args.model,
        _load_dataset(args),
        effort=args.effort or "full",
        box=args.box,
        joints=args.joints,
        localiser=args.localiser,
        by_image=args.by_image,
        limit=args.limit,
    )
    print(json.dumps({"stages": stages}) if args.json else _format_stage_scores(stages))


def run_score(args: Namespace) -> None:
    scores = deeppose.score(args.predictions, _load_dataset(args))
    print(json.dumps(scores) if args.json else _format_scores({args.predictions.name: scores}))


def run_predict(args: Namespace) -> None:
    from deeppose.data.images.files import IMAGE_SUFFIXES, validate_images

    path = Path(args.images[0])
    if len(args.images) == 1 and path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        validate_images([path])  # report a damaged image without waiting for JAX to load
    _tune_process()
    record_counter = itertools.count()
    deeppose.predict(
        args.images,
        args.model,
        args.box,
        people=args.people,
        joints=args.joints,
        effort=args.effort,
        localiser=args.localiser,
        min_confidence=args.min_confidence,
        stages=args.stages,
        fps=args.fps,
        start=args.start,
        end=args.end,
        stride=args.stride,
        smooth=args.smooth,
        out=args.out,
        format=args.format,
        image_info=args.image_info,
        draw=args.draw,
        draw_boxes=args.draw_boxes,
        draw_scores=args.draw_scores,
        force=args.force,
        each=lambda _: next(record_counter),
    )
    logger.info("wrote %d pose(s) to %s", next(record_counter), args.out)


def run_suggest(args: Namespace) -> None:
    from tabulate import tabulate

    _tune_process()
    frames = deeppose.suggest_frames(
        args.images,
        args.model,
        args.box,
        count=args.count,
        localiser=args.localiser,
        out=args.out,
        force=args.force,
    )
    print(json.dumps(frames) if args.json else tabulate(frames, "keys", "github"))
    logger.info("saved %d frame(s) to label in %s", len(frames), args.out)


def run_sweep(args: Namespace) -> None:
    from deeppose.config import parse_grid

    deeppose.sweep(
        args.recipe,
        grid=parse_grid(args.grid),
        overrides=_parse_overrides(args),
        data=_load_datasets(args),
        out=args.out,
        store=args.store,
        dry_run=args.dry_run,
    )
    if not args.dry_run:
        logger.info(
            f"next: deeppose report {args.out} --data {args.data[0]} --out {args.out}/report"
        )


def run_report(args: Namespace) -> None:
    _tune_process()
    deeppose.report(
        args.sources,
        _load_dataset(args),
        args.out,
        args.baseline,
        force=args.force,
        pivot=args.pivot,
    )
    print((args.out / "tables.md").read_text(encoding="utf-8"), end="")
    logger.info("open %s", args.out / "index.html")


def run_inspect(args: Namespace) -> None:
    from deeppose.data.images.files import encode_image
    from deeppose.reports.inspection import list_input_paths
    from deeppose.utils.files import check_suffix
    from deeppose.utils.outputs import OutputManifest, reserve_output

    check_suffix(args.out, ".png")
    # Check once before the slow load of the data set, and again once its files are known.
    OutputManifest("inspect", args.out.parent, args.force).check_outputs([args.out])
    dataset = _load_dataset(args)
    inputs = [args.skeleton, args.recipe, *list_input_paths(dataset)]
    with reserve_output(args.out, "inspect", args.force, inputs) as manifest:
        inspection = deeppose.inspect(dataset, args.recipe, _parse_overrides(args))
        content = {"summary": inspection.summary, "faults": inspection.faults}
        print(json.dumps(content) if args.json else inspection)
        if manifest and inspection.sheet:
            manifest.write_output(args.out, encode_image(inspection.sheet, "PNG"))
            logger.info("the labels and their augmented crops are drawn in %s", args.out)


def run_classify(args: Namespace) -> None:
    from deeppose.reports.score_tables import format_confusion_table

    _tune_process()
    if args.classifier:
        predictions = deeppose.classify(
            args.images, args.classifier, args.model, args.box, out=args.out, force=args.force
        )
        logger.info("wrote %d label(s) to %s", len(predictions), args.out)
        if counts := deeppose.confusion(args.images, predictions):
            correct_count = sum(row[name] for name, row in counts.items())
            total = sum(sum(row.values()) for row in counts.values())
            accuracy = f"accuracy: {correct_count / total:.3f} ({correct_count} of {total})"
            print(f"{accuracy}\n\n{format_confusion_table(counts)}")
    elif len(args.images) == 1 and args.out.suffix == ".safetensors":
        metadata = deeppose.train_classifier(
            args.images[0], args.model, args.box, out=args.out, force=args.force
        ).about
        for feature_type, held_out_accuracy in metadata.accuracy.items():
            print(f"held-out accuracy from {feature_type}: {held_out_accuracy:.3f}")
        print(f"\n{format_confusion_table(metadata.confusion)}")
    else:
        raise ArgumentError(
            "to train, give one directory of classes and an --out that ends in .safetensors; "
            "to apply, give --classifier"
        )


def run_prepare(args: Namespace) -> None:
    directory = deeppose.prepare(args.name, args.source, args.protocol).data_dir
    logger.info("%s is in %s; use it as --data tfds:%s", args.name, directory, args.name)


def run_export(args: Namespace) -> None:
    _tune_process()
    deeppose.export(args.model, args.out, side=args.side, force=args.force, joints=args.joints)
    logger.info("wrote %s", args.out)


def run_demo(args: Namespace) -> None:
    print(_format_stage_scores(deeppose.demo(args.out, _parse_overrides(args), force=args.force)))


def _tune_process() -> None:
    """Configure the allocator and JAX's cache for speed, which a library call may not do."""
    from deeppose.runtime.devices import tune_process

    tune_process()


def _load_dataset(args: Namespace) -> "deeppose.Dataset":
    return deeppose.load_dataset(args.data, args.protocol, args.skeleton)


def _load_datasets(args: Namespace) -> "list[deeppose.Dataset]":
    from deeppose.data import broadcast_option

    protocols = broadcast_option(args.protocol, len(args.data), "protocol")
    skeletons = broadcast_option(args.skeleton, len(args.data), "skeleton")
    return list(map(deeppose.load_dataset, args.data, protocols, skeletons))


def _parse_overrides(args: Namespace) -> dict[str, Any]:
    from deeppose.config import parse_overrides

    return parse_overrides(args.set)


def _format_scores(scores_by_row: dict[str, Any]) -> str:
    from deeppose.reports.score_tables import format_score_tables

    return format_score_tables(scores_by_row)


def _format_stage_scores(stages: list[Any]) -> str:
    return _format_scores({f"stage {index + 1}": scores for index, scores in enumerate(stages)})
