import numpy as np
import pytest
from helpers import make_texture, save_image
from scenes import TEXTURE_KINDS, make_scene, make_strokes

import daskgraphtex as dgt


@pytest.fixture(scope="session")
def model():
    image, truth = make_scene()
    return dgt.train_map(image, make_strokes(truth), names={1: "fine", 2: "tall", 3: "wide"})


@pytest.fixture
def no_cross_validation(monkeypatch):
    """Halve the time of `train_map`, for a test that ignores the held-out scores."""
    monkeypatch.setattr("daskgraphtex.dense.training.cross_validate", lambda *_: ("", None))


@pytest.fixture(scope="session")
def patchwork():
    """A 640×1700 image with class boundaries and low confidence everywhere, so that any seam would show."""
    textures = [np.tile(make_texture(5, kind, (160, 170)), (4, 10)) for kind in TEXTURE_KINDS]
    classes = np.random.default_rng(0).integers(3, size=(28, 74)).repeat(23, axis=0).repeat(23, axis=1)
    return np.choose(classes[:640, :1700], textures)


@pytest.fixture
def scenes(tmp_path):
    """A directory of three images of 96×160. Their full labels are beside it, in "truth"."""
    for seed, name in enumerate(["a.png", "b.tif", "c.bmp"]):
        image, truth = make_scene(seed, (96, 160))
        save_image(tmp_path / "scenes" / name, image)
        save_image((tmp_path / "truth" / name).with_suffix(".png"), truth)
    return tmp_path / "scenes"
