"""Draw the README's picture: the default model's overlays on two photos that are free to publish.

    python -m experiments.readme_figure      # needs scikit-image, which has the photos

`camera` is CC0, by Lav Varshney. `astronaut` is NASA's, in the public domain.
"""

import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import deeppose

FIGURE_PATH = Path(__file__).parents[1] / "docs/figures/overlays.jpg"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        deeppose.predict([skimage.data.camera(), skimage.data.astronaut()], draw=directory)
        paths = sorted(Path(directory).glob("*.*g"))
        overlays = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    Image.fromarray(np.hstack(overlays)).save(FIGURE_PATH, quality=85)
