import hashlib

import numpy as np
from image_files import DISC, GREY, RGB, assert_decodes_to, encode_tiff, encode_with_pillow

from daskgraphtex.config.options import ReadOptions
from daskgraphtex.images import source
from daskgraphtex.images.image import wrap_array
from daskgraphtex.images.source import ImageSource, open_hashed, open_picture, read_shape


def test_content_and_not_extension_selects_the_reader(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encode_tiff(RGB))
    with open_picture(ImageSource(str(path)), ReadOptions()) as picture:
        assert picture.format == "TIFF"
        np.testing.assert_array_equal(picture.whole().pixels, RGB)
    assert read_shape(ImageSource(str(path))) == (40, 48)
    assert read_shape(ImageSource(str(tmp_path / "missing.png"))) == (0, 0)


def test_one_registry_entry_adds_a_format(tmp_path, monkeypatch):
    reader = source.Reader(rb"\x93NUMPY", lambda file, page, raw: wrap_array(np.load(file), "NPY"))
    monkeypatch.setattr(source, "READERS", (reader, *source.READERS))
    np.save(path := tmp_path / "a.npy", RGB)
    assert_decodes_to(path.read_bytes(), RGB)
    assert read_shape(ImageSource(str(path))) == (40, 48)


def test_version_is_the_stored_hash_of_the_file_and_its_mask(tmp_path):
    (image_path := tmp_path / "a.png").write_bytes(encode_with_pillow(GREY))
    (mask_path := tmp_path / "mask.png").write_bytes(encode_with_pillow(DISC))
    expected = hashlib.sha256(image_path.read_bytes() + mask_path.read_bytes()).hexdigest()[:32]
    with open_hashed(ImageSource(str(image_path), str(mask_path))) as files:
        files.read_picture(ReadOptions())
        image, _ = files.decoded_pages[None]
        assert image.version == files.hash == expected
