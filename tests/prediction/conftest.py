import numpy as np
import pytest
from PIL import Image

import deeppose


@pytest.fixture(scope="session")
def model(run_directory):
    return deeppose.load_model(run_directory)


@pytest.fixture(scope="session")
def frames(synthetic_directory):
    """Twelve different RGB arrays of 96x64 pixels."""
    files = sorted(synthetic_directory.glob("images/*.jpg"))[:12]
    return [np.asarray(Image.open(file).resize((64, 96))) for file in files]
