"""Different specimens in front of one background are no duplicates, and a copy of one of them is."""

import numpy as np
import pytest
from helpers import make_texture, save_image

import daskgraphtex as dgt

SHAPE = (96, 96)
Y, X = np.indices(SHAPE)
SCENES = {
    "centred on white": (np.maximum(abs(Y - 47.5), abs(X - 47.5)) < 12, 255),
    "round and off centre on a textured backdrop": (np.hypot(Y - 30, X - 30) < 11, make_texture(99, 8, SHAPE)),
}


@pytest.mark.parametrize("scene", SCENES)
def test_small_specimens_are_not_duplicates_but_a_copy_is(scene, tmp_path):
    is_specimen, background = SCENES[scene]
    images = [np.where(is_specimen, make_texture(seed, 4, SHAPE) // 2 + 40, background) for seed in range(12)]
    for name, pixels in [*enumerate(images), ("copy", images[0][::-1])]:
        save_image(tmp_path / f"images/{name}.png", pixels)
    dgt.extract(tmp_path / "images", tmp_path / "store.zarr", "glcm")
    assert list(map(sorted, dgt.audit(tmp_path / "store.zarr").duplicates)) == [["0.png", "copy.png"]]
