import io

import numpy as np
import pillow_heif
import pytest
from helpers import make_texture
from image_files import decode_picture
from PIL import Image

from daskgraphtex import BadImage
from daskgraphtex.images.readers import heif

PIXELS = make_texture(0, 8, (64, 64), colour=True)


@pytest.fixture(scope="module")
def heic_data():
    pillow_heif.from_pillow(Image.fromarray(PIXELS)).save(file := io.BytesIO(), quality=95)
    return file.getvalue()


def test_heic_approximates_saved_pixels(heic_data):
    assert np.abs(decode_picture(heic_data).whole().pixels.astype(int) - PIXELS).mean() < 5


def test_heic_without_its_extra_names_the_extra(heic_data, monkeypatch):
    monkeypatch.setattr(heif, "describe_missing_extra", lambda extra: f'the "{extra}" extra')
    with pytest.raises(BadImage, match='HEIC needs the "heic" extra'):
        decode_picture(heic_data)
