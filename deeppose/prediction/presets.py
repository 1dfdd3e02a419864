"""What each effort selects for `box="auto"`. experiments/photo_pipeline.py tunes the thresholds."""

from dataclasses import dataclass, replace
from typing import Self

from deeppose.models.loading import DETECTOR, FAST_DETECTOR
from deeppose.models.model import Effort

MIN_SUBMISSION_BOX_SCORE = 0.15  # boxes below this add time and no AP


@dataclass(frozen=True)
class Preset:
    """A detector and thresholds. An instance's score is its box's times its stage-1 pose's."""

    detector: str = DETECTOR  # unless `localiser` is given
    min_box_score: float = 0.2  # of a box that stage 1 is applied to
    min_instance_score: float = 0.08  # of an instance that is kept
    min_top_score: float = 0.2  # if no instance in an image reaches this, none is kept
    min_refinement_score: float = 0  # of an instance that the later stages are applied to

    def keep_all_instances(self) -> Self:
        """Return the preset for COCO's protocol, in which a low-ranked instance costs no AP."""
        return replace(
            self, min_box_score=MIN_SUBMISSION_BOX_SCORE, min_instance_score=0, min_top_score=0
        )


PRESETS: dict[Effort, Preset] = {
    "fast": Preset(FAST_DETECTOR, min_box_score=0.3),
    "balanced": Preset(DETECTOR, min_box_score=0.3, min_refinement_score=0.2),
    "full": Preset(DETECTOR),
}
