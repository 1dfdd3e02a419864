import jax
import numpy as np

from deeppose.geometry import make_crop_transform
from deeppose.training.batch import TrainingBatch
from deeppose.training.detection.targets import ImageBoxes, compute_cell_targets


def test_every_visible_box_is_assigned_a_cell_and_no_other_box_is():
    large, tiny, barely_visible = [10, 10, 90, 90], [61, 61, 65, 65], [98, 0, 198, 50]
    padding = [0, 0, 0, 0]
    corners = np.float32([[large, tiny, barely_visible], [padding] * 3]).reshape(2, 3, 2, 2)
    mirrored = make_crop_transform(np.full((2, 1, 2), 50.0), np.tile([-100.0, 100], (2, 1, 1)))
    boxes, regions = ImageBoxes(corners, np.tile([1, 2, 3], (2, 1))), [[0.0, 0, 100, 100]] * 2
    batch = TrainingBatch(mirrored, np.zeros((2, 4, 3)), boxes, np.array(regions))
    targets = jax.device_get(jax.jit(compute_cell_targets, static_argnums=1)(batch, (8, 8)))

    positive, negative = targets.unstack()
    assert set(positive.class_indices[positive.weights > 0]) == {1, 2}
    for class_index, edges in {1: [-0.4, -0.4, 0.4, 0.4], 2: [-0.15, 0.11, -0.11, 0.15]}.items():
        assigned = positive[positive.class_indices == class_index]
        assert assigned.centreness.max() == 1
        np.testing.assert_allclose(assigned.edges - edges, 0, atol=1e-6)
    assert not (negative.weights.any() or negative.centreness.any() or negative.edges.any())
