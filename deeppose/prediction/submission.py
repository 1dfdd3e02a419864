"""The "coco-results" format of `predict`: a results list for pycocotools and COCO's server."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from deeppose.data.readers.detections import Detections
from deeppose.data.readers.image_ids import complete_image_ids
from deeppose.data.record_writers import serialise_coco_results
from deeppose.data.records import Poses
from deeppose.errors import DataError
from deeppose.joint_names import match_joints
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.sources import Sources
from deeppose.prediction.top_down import apply_top_down_protocol
from deeppose.skeleton import COCO, Skeleton

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Submission:
    """The images, joints and categories of a results list."""

    image_ids: Mapping[Path, Any]  # of every image to predict
    skeleton: Skeleton
    detections: Detections | None

    @classmethod
    def from_options(
        cls,
        pipeline: Pipeline,
        sources: Sources,
        listed_ids: Mapping[Path, Any],
        joints: str | None,
    ) -> Self:
        """Select the images and their ids, so that a missing id is reported before prediction.

        `listed_ids` are those of `image_info`, or empty. A model of people writes COCO's 17 joints
        unless `joints` is given.
        """
        detections = pipeline.box_provider.detections
        files = list(listed_ids) or sources.image_files
        if detections and not (files := [file for file in files if file in detections.boxes]):
            raise DataError("`box` has no box in the images of `image_info`; pass matching files")
        known_ids = listed_ids or (detections.image_ids if detections else {})
        image_ids = complete_image_ids(files, known_ids)
        skeleton = COCO if joints is None and pipeline.skeleton.is_human else pipeline.skeleton
        matches = match_joints(skeleton.joints, pipeline.skeleton.joints)
        if missing := [name for index, name in enumerate(skeleton.joints) if index not in matches]:
            logger.warning(
                f"the model has no {', '.join(missing)}, so these are written as 0 and are misses; "
                'for its own joints, add `joints="all"`'
            )
        return cls(image_ids, skeleton, detections)

    def select_poses(self, poses: Poses) -> Poses:
        """Return one image's `poses` after rescoring and OKS-NMS."""
        return poses._replace(records=apply_top_down_protocol(poses.records, self.skeleton))

    def serialise_results(self, results: Iterable[Poses]) -> Iterator[str]:
        records = (record for poses in results for record in poses.records)
        return serialise_coco_results(records, self.skeleton, self.image_ids, self.detections)
