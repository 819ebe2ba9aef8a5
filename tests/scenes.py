"""Images with known regions, and annotations of them."""

import numpy as np
from helpers import make_texture
from scipy import ndimage

TEXTURE_KINDS = (0, 2, 6)


def make_scene(seed=0, shape=(160, 224), colour=False):
    """Return an image of three equally bright textures in wavy bands, and each pixel's class from 1 to 3."""
    y, x = np.indices(shape)
    truth = 1 + ((x + 9 * np.sin(y / 17 + seed)) * 3 // shape[1]).clip(0, 2).astype(np.uint8)
    textures = [make_texture(seed, kind, shape, colour) for kind in TEXTURE_KINDS]
    return np.choose((truth[..., None] if colour else truth) - 1, textures), truth


def make_strokes(truth):
    """Return an annotation with two strokes on each class of `truth`, at the top and at the bottom."""
    is_interior = ndimage.minimum_filter(truth, 31) == ndimage.maximum_filter(truth, 31)
    is_interior[24:-24] = False
    return truth * is_interior
