"""Small annotated images, and the training set that `train_map` would read from them."""

from functools import cache

import numpy as np
import pytest
from helpers import make_texture, save_image
from PIL import Image

import daskgraphtex as dgt

SHAPE = (96, 128)
ROWS, COLUMNS = np.indices(SHAPE)
PALETTE = np.array([[0, 0, 0], [200, 30, 30], [30, 160, 60], [40, 40, 220]], np.uint8)


@cache
def make_textures(seed):
    return [make_texture(seed, kind, SHAPE) for kind in (0, 2, 6, 8)]


def render_labels(labels, seed=0):
    """Return an image with one of four equally bright textures for each of the `labels` 0 to 3."""
    return np.choose(labels, make_textures(seed))


def make_halves(seed=0):
    """Return the labels 1 and 2, on either side of a slanted border."""
    return np.where(55 + 12 * seed > COLUMNS + ROWS // 4, 1, 2).astype(np.uint8)


def make_discs(radius=17):
    """Return a disc of label 1 and one of label 2, on 0."""
    labels = np.zeros(SHAPE, np.uint8)
    for label, column in ((1, 24), (2, 104)):
        labels[np.hypot(ROWS - 48, COLUMNS - column) < radius] = label
    return labels


def make_palette_image(values, colours):
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def save_halves(directory, image_pattern="images/s{}.png", count=2):
    """Write `count` images of `make_halves`, and return their labels."""
    for seed in range(count):
        save_image(directory / image_pattern.format(seed), render_labels(make_halves(seed), seed))
    return [make_halves(seed) for seed in range(count)]


class TrainingStarted(Exception):
    """Carries the training set out of `train_map`, in place of the costly training."""


def read_training_set(*arguments, **options):
    def stop_training(data, _):
        raise TrainingStarted(data)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("daskgraphtex.api.train_map.train_segmenter", stop_training)
        with pytest.raises(TrainingStarted) as result:
            dgt.train_map(*arguments, **options)
    return result.value.args[0]


def assert_classes_equal(data, expected):
    """Assert that the patches of `data` have the class indices in the list `expected`, apart from their padding."""
    assert len(data.patches) == len(expected)
    for patch, classes in zip(data.patches, expected, strict=True):
        np.testing.assert_array_equal(patch.classes[: classes.shape[0], : classes.shape[1]], classes)
