"""Classifying images, such as yoga poses, by stage 1's features and the predicted keypoints."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Float, Int
from pydantic import Field

from deeppose.cascade import extract_frozen_features
from deeppose.data.dataset import MODEL_LABELLED
from deeppose.data.images.files import find_images, map_catching_errors, read_image_size
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.data.images.video import is_video_file
from deeppose.errors import DataError, DeepPoseError, ModelError
from deeppose.geometry import compute_initial_crop, make_crop_transform
from deeppose.models.loading import DETECTOR, get_versioned_name, list_versions, resolve_model
from deeppose.models.migrations.model_files import FORMAT_VERSION
from deeppose.models.model import Model, ModelSnapshot
from deeppose.models.serialisation import (
    Metadata,
    StoredModule,
    compute_weights_digest,
    serialise_module,
)
from deeppose.networks.network import Network
from deeppose.prediction.box_providers import (
    BoxOption,
    FallbackBoxProvider,
    is_auto_box,
    is_person_model,
)
from deeppose.prediction.images import predict_files
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.skipped import report_empty_images, report_skipped
from deeppose.runtime.batching import run_batched
from deeppose.runtime.compilation import CompiledModule
from deeppose.utils.directories import is_hidden, walk_files
from deeppose.utils.files import check_suffix
from deeppose.utils.outputs import reserve_output

COMMAND = "classify"  # in output manifests
FOLD_COUNT, WEIGHT_DECAY = 5, 0.001
NO_DETECTION_LABEL = "(nobody)"  # in a confusion matrix, for an image with no pose

ImagePaths = str | Path | Iterable[str | Path]
ConfusionMatrix = dict[str, dict[str, int]]  # counts by true class, then by predicted class


class ClassPrediction(TypedDict):
    """The predicted class of one instance."""

    file_name: str
    label: str
    chances: dict[str, float]  # probability by class name
    source: str  # always "model-labelled"


class ClassifierMetadata(Metadata, frozen=True):
    """The metadata in a classifier's file."""

    kind = "classifier"
    min_format = FORMAT_VERSION

    classes: list[str]
    features: int  # the length of a feature vector
    model: str  # the digest of the pose model's weights
    model_names: tuple[str, ...]  # the versioned `shipped:` names that may have that digest
    localiser: str  # the versioned `shipped:` name that `box="auto"` means for a model of people
    accuracy: dict[str, float]  # cross-validated, from "image" features, "keypoints" and "both"
    confusion: ConfusionMatrix = Field(default_factory=dict)  # cross-validated

    def build_module(self, dtype: DTypeLike) -> "SoftmaxRegression":
        return SoftmaxRegression(jnp.zeros((self.features + 1, len(self.classes))))


class SoftmaxRegression(nnx.Module):
    """Maps feature vectors to class probabilities."""

    def __init__(self, weights: Float[jax.Array, "features+1 classes"]) -> None:
        self.weights = nnx.Param(weights)  # the last row is the bias

    def __call__(
        self, features: Float[np.ndarray, "instances features"]
    ) -> Float[np.ndarray, "instances classes"]:
        return np.asarray(jax.nn.softmax(features @ self.weights[:-1] + self.weights[-1]))


class Classifier(StoredModule[ClassifierMetadata, SoftmaxRegression]):
    """Logistic regression on the features of one pose model, as `train_classifier` returns it.

    Attributes:
        about: The metadata: `classes`, the cross-validated `confusion` matrix, and the
            cross-validated `accuracy` from "image" features, "keypoints" and "both".

    Example:
        ```python
        classifier = deeppose.train_classifier("yoga")
        print(classifier.about.accuracy["both"])
        classifier.save("yoga.safetensors")
        ```
    """

    metadata_type = ClassifierMetadata


class _Features(NamedTuple):
    files: list[Path]  # one for each instance
    image: Float[np.ndarray, "instances width"]  # stage 1's mean token
    keypoints: Float[np.ndarray, "instances joints*3"]  # normalised for position and scale


def train_classifier(
    folder: str | Path,
    model: Model | str | Path | None = None,
    box: BoxOption = "auto",
    *,
    out: str | Path | None = None,
    force: bool = False,
) -> Classifier:
    """Train a [pose classifier](photos.md#pose-classes) on images that are sorted by class.

    Args:
        folder: A directory with a subdirectory of five or more images for each class.
        model: The pose model that provides the features, as in `predict`.
        box: As in `predict`. "auto" uses each image's main instance.
        out: A .safetensors file in which to save the classifier.
        force: Replace `out` even if it is not an unchanged classifier file.

    Returns:
        The classifier, with its cross-validated accuracy in `about.accuracy`.

    Example:
        ```python
        classifier = deeppose.train_classifier("yoga", out="yoga.safetensors")
        ```
    """
    if output_path := Path(out) if out else None:
        check_suffix(output_path, ".safetensors")
    pose_model = resolve_model(model)
    with reserve_output(
        output_path, ClassifierMetadata.kind, force, [model, box, pose_model.weights.path]
    ) as manifest:
        classifier = _fit_classifier(Path(folder), pose_model, box)
        if output_path and manifest:
            manifest.write_output(
                output_path, serialise_module(classifier.module, classifier.about)
            )
    return classifier


def classify(
    images: ImagePaths,
    classifier: Classifier | str | Path,
    model: Model | str | Path | None = None,
    box: BoxOption = "auto",
    *,
    out: str | Path | None = None,
    force: bool = False,
) -> list[ClassPrediction]:
    """Predict the class of each image's main instance, or of each given box.

    Args:
        images: The paths of images or directories.
        classifier: A classifier or its file.
        model: The pose model that `classifier` was trained with. It can be omitted if that was
            a `shipped:` model, whose version the classifier records.
        box: As in `predict`.
        out: A .json file to write the result to.
        force: Replace `out` even if it is not an unchanged output of `classify`.

    Returns:
        A dictionary for each instance, with "file_name", "label", "chances" (the probability of
        each class) and "source". An image in which no pose is found has none.

    Example:
        ```python
        for prediction in deeppose.classify("new", "yoga.safetensors"):
            print(prediction["file_name"], prediction["label"])
        ```
    """
    if output_path := Path(out) if out else None:
        check_suffix(output_path, ".json")
    paths = [images] if isinstance(images, str | Path) else list(images)
    files = find_images(paths)
    with reserve_output(output_path, COMMAND, force, [classifier, model, box, *files]) as manifest:
        _report_videos(paths)
        if not isinstance(classifier, Classifier):
            classifier = Classifier.from_file(classifier)
        predictions = _predict_classes(files, classifier, _find_pose_model(classifier, model), box)
        if output_path and manifest:
            manifest.write_output(output_path, json.dumps(predictions, indent=1).encode())
    return predictions


def confusion(images: ImagePaths, verdicts: Sequence[ClassPrediction]) -> ConfusionMatrix:
    """Compute the confusion matrix of predicted classes, for images that are sorted by class.

    Args:
        images: The paths that were passed to `classify`. An image's true class is the name of the
            nearest directory above it that is named after a class.
        verdicts: The result of `classify`.

    Returns:
        Counts by true class, then by predicted class; "(nobody)" counts the images with no pose.
        It is empty if any image has no true class.

    Example:
        ```python
        predictions = deeppose.classify("test", "yoga.safetensors")
        print(deeppose.confusion("test", predictions)["tree"])
        ```
    """
    class_names = list(verdicts[0]["chances"]) if verdicts else []
    true_labels = {
        file: next((name for name in file.absolute().parts[-2::-1] if name in class_names), "")
        for file in find_images(images)
    }
    predictions = [(Path(verdict["file_name"]), verdict["label"]) for verdict in verdicts]
    return (
        _count_confusions(true_labels, predictions, class_names)
        if all(true_labels.values())
        else {}
    )


def fit_regression(
    feature_groups: Sequence[Float[np.ndarray, "instances _"]], labels: Int[np.ndarray, "instances"]
) -> tuple[SoftmaxRegression, Int[np.ndarray, "instances"]]:
    """Return a regression on the concatenated `feature_groups`, and its cross-validated labels."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and only training uses it
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    # Each group gets a total variance of 1, so that hundreds of image features do not dominate.
    scale = np.repeat(
        [np.sqrt(group.var(axis=0).sum()) + 1e-9 for group in feature_groups],
        [group.shape[1] for group in feature_groups],
    )
    features = np.hstack(feature_groups)
    mean = features.mean(axis=0)
    standardised = (features - mean) / scale
    regression = LogisticRegression(C=1 / (WEIGHT_DECAY * len(labels)), max_iter=1000)
    # Unshuffled folds are runs of consecutive file names, so a video's frames mostly share a fold.
    predicted = cross_val_predict(regression, standardised, labels, cv=StratifiedKFold(FOLD_COUNT))
    weights = regression.fit(standardised, labels).coef_.T / scale[:, None]
    weights = np.vstack([weights, regression.intercept_ - mean @ weights])
    if weights.shape[1] == 1:  # for two classes, scikit-learn gives only the second's log-odds
        weights = np.hstack([np.zeros_like(weights), weights])
    return SoftmaxRegression(jnp.asarray(weights, jnp.float32)), predicted


def _fit_classifier(directory: Path, model: Model, box: BoxOption) -> Classifier:
    class_names = [
        path.name
        for path in sorted(directory.glob("*"))
        if path.is_dir() and not is_hidden(path.name)
    ]
    if len(class_names) < 2:
        raise DataError(f"{directory} needs a directory of images for each of two or more classes")
    true_labels = {file: name for name in class_names for file in find_images(directory / name)}
    report_skipped(
        [
            f"{file} is in no class directory; move it into one"
            for file in find_images(directory)
            if file.parent == directory
        ]
    )
    _report_videos([directory])
    model_name, localiser = get_versioned_name(model.weights.path), list_versions(DETECTOR)[-1]
    features = _extract_features(find_images(true_labels), model, box, localiser)
    labels = np.array([class_names.index(true_labels[file]) for file in features.files], int)
    for index, name in enumerate(class_names):
        if (count := np.sum(labels == index)) < FOLD_COUNT:
            raise DataError(
                f"{directory / name} has {count} images with a pose; it needs {FOLD_COUNT} or more"
            )

    _, image_labels = fit_regression([features.image], labels)
    _, keypoint_labels = fit_regression([features.keypoints], labels)
    regression, combined_labels = fit_regression([features.image, features.keypoints], labels)
    metadata = ClassifierMetadata(
        classes=class_names,
        features=features.image.shape[1] + features.keypoints.shape[1],
        model=compute_weights_digest(model.cascade),
        model_names=(model_name,) if model_name else (),
        localiser=localiser,
        accuracy={
            "image": float(np.mean(image_labels == labels)),
            "keypoints": float(np.mean(keypoint_labels == labels)),
            "both": float(np.mean(combined_labels == labels)),
        },
        confusion=_count_confusions(
            true_labels,
            [
                (file, class_names[index])
                for file, index in zip(features.files, combined_labels, strict=True)
            ],
            class_names,
        ),
    )
    return Classifier.from_module(regression, metadata, directory)


def _find_pose_model(classifier: Classifier, source: Model | str | Path | None) -> Model:
    """Return the model that `classifier` was trained with: `source`, or else a bundled one."""
    for model in _iterate_candidate_models(classifier.about.model_names, source):
        if compute_weights_digest(model.cascade) == classifier.about.model:
            return model
    raise ModelError("the classifier was trained with another pose model; give that as `model`")


def _iterate_candidate_models(
    bundled_names: Sequence[str], source: Model | str | Path | None
) -> Iterator[Model]:
    """Yield `source` and those of `bundled_names` that are other versions of it, or all of them."""
    if not source:
        yield from map(resolve_model, bundled_names)
        return
    yield (model := resolve_model(source))
    for name in list_versions(get_versioned_name(model.weights.path).partition("@")[0]):
        if name in bundled_names:
            yield ModelSnapshot(resolve_model(name).weights, model.option_overrides)


def _predict_classes(
    files: Sequence[Path], classifier: Classifier, model: Model, box: BoxOption
) -> list[ClassPrediction]:
    features = _extract_features(files, model, box, classifier.about.localiser)
    if not features.files:
        return []
    class_names = classifier.about.classes
    probabilities = classifier.module(np.hstack([features.image, features.keypoints]))
    return [
        ClassPrediction(
            file_name=file.as_posix(),
            label=class_names[row.argmax()],
            chances=dict(zip(class_names, row.astype(float).round(3).tolist(), strict=True)),
            source=MODEL_LABELLED,
        )
        for file, row in zip(features.files, probabilities, strict=True)
    ]


def _report_videos(paths: Iterable[str | Path]) -> None:
    """Report the videos in the directories among `paths`, since only images are classified."""
    videos = (file for path in paths for file in walk_files(path) if is_video_file(file))
    report_skipped([f"{video} is a video; give its frames as images" for video in videos])


def _count_confusions(
    true_labels: dict[Path, str], predictions: list[tuple[Path, str]], class_names: list[str]
) -> ConfusionMatrix:
    """Count `predictions` (file, label), and the readable files without one, by true label."""
    missed_files = true_labels.keys() - dict(predictions)
    sizes = zip(missed_files, map_catching_errors(read_image_size, missed_files), strict=True)
    misses = [
        (file, NO_DETECTION_LABEL) for file, size in sizes if not isinstance(size, DeepPoseError)
    ]
    counts = Counter((true_labels[file], label) for file, label in predictions + misses)
    columns = [*class_names, NO_DETECTION_LABEL] if misses else class_names
    rows = {name: {column: counts[name, column] for column in columns} for name in class_names}
    return {name: row for name, row in rows.items() if any(row.values())}


class _ImageEncoder(nnx.Module):
    """Averages a network's tokens over the crop of each initial box."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def __call__(
        self, images: ImagePyramids, box: Float[jax.Array, "batch 4"]
    ) -> Float[jax.Array, "batch width"]:
        transforms = make_crop_transform(*compute_initial_crop(box, self.network.config.crop))
        features = extract_frozen_features(self.network, images, transforms)
        return self.network.extract_tokens(features, transforms).mean(axis=1)


def _extract_features(
    files: Sequence[Path], model: Model, box: BoxOption, localiser: str
) -> _Features:
    pipeline = Pipeline.from_options(
        model,
        box,
        files,
        max_instances=1 if is_auto_box(box) else None,
        joints="all",
        localiser=localiser if is_auto_box(box) and is_person_model(model) else None,
    )
    if is_auto_box(box):  # images that are sorted into classes usually each contain an instance
        pipeline = replace(pipeline, box_provider=FallbackBoxProvider(model, pipeline.box_provider))
    results = predict_files(files, pipeline)
    report_empty_images(results.poses, model.skeleton)
    report_skipped(results.errors, has_results=bool(results.poses))
    if not (records := [record for poses in results.poses for record in poses.records]):
        return _Features([], np.zeros((0, 0)), np.zeros((0, 0)))
    files = [Path(record["file_name"]) for record in records]
    boxes = np.array([record["bbox"] for record in records])
    keypoints = np.array([record["keypoints"] for record in records]).reshape(len(files), -1, 3)
    centred = keypoints[..., :2] - keypoints[..., :2].mean(axis=1, keepdims=True)
    keypoints[..., :2] = centred / np.maximum(centred.std(axis=(1, 2), keepdims=True), 1e-6)
    image_features = run_batched(CompiledModule(_ImageEncoder(model.networks[0])), files, boxes)
    return _Features(files, image_features.outputs, keypoints.reshape(len(files), -1))
