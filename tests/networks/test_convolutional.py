import jax
import numpy as np

from deeppose.networks.backbones.convolutional import sample_kernel


def test_kernel_has_the_values_of_he_initialisation():
    key, shape = jax.random.key(0), (3, 3, 4, 5)
    expected = jax.nn.initializers.he_normal()(key, (36, 5))  # a matrix compiles faster
    np.testing.assert_allclose(
        sample_kernel(key, shape, variance_gain=2), expected.reshape(shape), rtol=1e-6
    )
