"""Labelled instances together with each stage's predictions for them."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
from jaxtyping import Float

from deeppose.data.dataset import People
from deeppose.errors import DataError
from deeppose.estimate import Estimate
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import Skeleton
from deeppose.utils.files import write_atomically


@dataclass(frozen=True, eq=False)
class StagePredictions:
    """The ground truth `instances`, with their initial boxes in pixels, and the predictions."""

    instances: People
    poses: Float[np.ndarray, "instances stages joints 2"]
    confidence: Float[np.ndarray, "instances stages joints"]
    present: Float[np.ndarray, "instances stages joints"]

    @classmethod
    def from_estimate(cls, instances: People, estimate: Estimate) -> Self:
        """Pair `instances` with an `estimate` whose leading axes are (instances, stages)."""
        return cls(instances, estimate.pose, estimate.confidence, estimate.present)

    def convert_skeleton(self, source: Skeleton, target: Skeleton) -> Self:
        """Reorder the joints from `source` to `target`. Those that `source` lacks are NaN."""
        poses, confidence, present = (
            reorder_joints(values, source.joints, target.joints, axis=2)
            for values in (self.poses, self.confidence, self.present)
        )
        return type(self)(
            self.instances.convert_skeleton(source, target), poses, confidence, present
        )

    def save(self, path: Path) -> None:
        """Write an .npz file atomically."""
        np.savez(
            buffer := io.BytesIO(),
            files=[str(file) for file in self.instances.files],
            boxes=self.instances.boxes,
            truth=self.instances.poses,
            mask=self.instances.mask,
            areas=self.instances.areas,
            poses=self.poses,
            confidence=self.confidence,
            present=self.present,
        )
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read an .npz file. Its "areas" default to NaN, and "confidence" and "present" to 1."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                instances = People(
                    files=arrays["files"],
                    boxes=arrays["boxes"],
                    poses=arrays["truth"],
                    mask=arrays["mask"],
                    areas=arrays.get("areas", np.nan),
                )
                ones = np.ones(arrays["poses"].shape[:3], np.float32)
                return cls(
                    instances,
                    arrays["poses"],
                    arrays.get("confidence", ones),
                    arrays.get("present", ones),
                )
        except (BadZipFile, EOFError, KeyError, ValueError):
            raise DataError(f"{path} is corrupt; delete it and repeat the command") from None
