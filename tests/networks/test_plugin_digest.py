import inspect

import pytest

from deeppose.networks.backbones import BACKBONES, register_backbone
from deeppose.networks.losses import laplace_loss
from deeppose.networks.plugin_digest import compute_code_digest

PLUGIN_SOURCE = """
import functools
import jax
from flax import nnx

WIDTH = 8

def apply_activation(x):
    return jax.nn.relu(x)

class Net(nnx.Module):
    def __init__(self, rngs, size):
        super().__init__()
        self.conv = nnx.Conv(3, WIDTH, (size, size), rngs=rngs)

    def __call__(self, images, key):
        return apply_activation(self.conv(images))

make = functools.partial(Net, size=3)
"""


def compute_digest(source):
    exec(source, namespace := {"__name__": "plugin"})
    register_backbone("digested", namespace["make"])
    return BACKBONES.compute_digest("digested")


@pytest.mark.parametrize(
    "edit", [("relu", "gelu"), ("= 8", "= 9"), ("size=3", "size=5"), ("(images)", "(-images)")]
)
def test_code_edit_changes_the_digest(edit):
    assert compute_digest(PLUGIN_SOURCE.replace(*edit)) != compute_digest(PLUGIN_SOURCE)


def test_comment_does_not_change_the_digest_and_built_ins_have_none():
    assert compute_digest(f"# a comment\n{PLUGIN_SOURCE}") == compute_digest(PLUGIN_SOURCE)
    assert BACKBONES.compute_digest("resnet18") == ""


def test_digest_does_not_depend_on_the_shape_checking_hook():
    def make_plugin(base_loss):
        return lambda output, targets: 2 * base_loss(output, targets)

    unchecked_loss = inspect.unwrap(laplace_loss)
    assert unchecked_loss is not laplace_loss
    assert compute_code_digest(laplace_loss) == compute_code_digest(unchecked_loss)
    assert compute_code_digest(make_plugin(laplace_loss)) == compute_code_digest(
        make_plugin(unchecked_loss)
    )
