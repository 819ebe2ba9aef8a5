"""A model reads new images as it read its training images, and fails those that it cannot."""

import numpy as np
import pytest
import tifffile
from helpers import SMALL_SPEC, make_texture, run_cli, save_image
from PIL import Image

import daskgraphtex as dgt

pytestmark = pytest.mark.slow
TEXTURE_KINDS = {"ash": 0, "elm": 4, "oak": 8}
TRAINING_SEEDS, TEST_SEEDS = range(8), [50]


def write_images(directory, seeds, transform=lambda pixels: pixels, extension="png", **options):
    for label, kind in TEXTURE_KINDS.items():
        (directory / label).mkdir(parents=True)
        for seed in seeds:
            pixels, path = transform(make_texture(seed, kind, **options)), directory / label / f"{seed}.{extension}"
            (tifffile.imwrite if extension == "tif" else save_image)(path, pixels)
    return directory


def train_and_load(images, descriptor="multiscale", **options):
    """Return a model of `images` as it is loaded from the file `model.npz` beside them."""
    store, path = images.parent / "store.zarr", images.parent / "model.npz"
    dgt.extract(images, store, descriptor, **options)
    model = dgt.train(store, path, augment=False)
    loaded_model = dgt.load_model(path)
    assert loaded_model.input_requirements == model.input_requirements
    return loaded_model


def compute_accuracy(table):
    return (table.label == table.image.str.partition("/")[0]).mean()


@pytest.mark.parametrize("tiling", [{"tiles": "2x3"}, {"tile_size": 32}])
def test_new_images_are_tiled_as_the_training_images(tiling, tmp_path):
    images = write_images(tmp_path / "images", range(5), shape=(64, 96))
    model = train_and_load(images, "micrograph:scale_ridge=false", **tiling)
    for shape, tile_count in (((64, 96), 6), ((128, 96), 12), ((32, 32), 1)):
        table = model.predict(write_images(tmp_path / f"new{tile_count}", TEST_SEEDS, shape=shape))
        assert len(table) == 3 * tile_count
        assert compute_accuracy(table) > 0.9
    with pytest.raises(dgt.Refused, match="trained on tiles of 32×32"):
        model.predict(tmp_path / "new12", tile_size=96)


def test_model_trained_with_masks_requires_masks(tmp_path):
    mask = np.pad(np.ones((24, 32), bool), 8)
    for name, seeds in (("images", TRAINING_SEEDS), ("new", TEST_SEEDS)):
        write_images(tmp_path / name, seeds, lambda pixels: np.where(mask, pixels, make_texture(99)))
        write_images(tmp_path / f"{name}-masks", seeds, lambda pixels: mask)
    model = train_and_load(tmp_path / "images", masks=tmp_path / "images-masks")
    assert "--masks" in run_cli("predict", tmp_path / "model.npz", tmp_path / "new", exit_code=2).stderr
    assert compute_accuracy(model.predict(tmp_path / "new", masks=tmp_path / "new-masks")) == 1
    alpha = 255 * mask.astype(np.uint8)
    transparent = write_images(tmp_path / "transparent", TEST_SEEDS, lambda pixels: np.dstack([pixels, alpha]))
    assert compute_accuracy(model.predict(transparent)) == 1


def test_grey_model_converts_colour_images(tmp_path):
    def convert_to_grey(pixels):
        return np.asarray(Image.fromarray(pixels).convert("L"))

    model = train_and_load(write_images(tmp_path / "images", TRAINING_SEEDS, convert_to_grey, colour=True))
    colour = write_images(tmp_path / "colour", TEST_SEEDS, colour=True)
    grey = write_images(tmp_path / "grey", TEST_SEEDS, convert_to_grey, colour=True)
    assert model.predict(colour).equals(model.predict(grey))


@pytest.mark.parametrize(("descriptor", "uses_colour"), [("multiscale", True), (SMALL_SPEC, False)])
def test_grey_image_fails_only_if_the_model_uses_colour(descriptor, uses_colour, tmp_path):
    model = train_and_load(write_images(tmp_path / "images", TRAINING_SEEDS, colour=True), descriptor)
    new_images = write_images(tmp_path / "new", TEST_SEEDS, colour=True)
    save_image(new_images / "stray.png", np.dstack([make_texture(50)] * 3))
    assert ["it is grey" in error for error in model.predict(new_images).error] == [False] * 3 + [uses_colour]


def test_other_bit_depth_is_refused_until_its_range_is_given(tmp_path):
    def write_deep_images(name, seeds, gain):
        return write_images(tmp_path / name, seeds, lambda pixels: pixels.astype(np.uint16) * gain + 1)

    images_8 = write_images(tmp_path / "8", TEST_SEEDS)
    images_12, images_16 = write_deep_images("12", TEST_SEEDS, 16), write_deep_images("16", TEST_SEEDS, 256)
    model_8 = train_and_load(write_images(tmp_path / "a/images", TRAINING_SEEDS))
    model_12 = train_and_load(write_deep_images("b/images", TRAINING_SEEDS, 16), range="0:4095")
    assert compute_accuracy(model_12.predict(images_12)) == compute_accuracy(model_8.predict(images_16)) == 1
    mismatches = (model_12, images_8, "0:255"), (model_12, images_16, "0:65535"), (model_8, images_12, "0:4095")
    for model, images, value_range in mismatches:
        with pytest.raises(dgt.Refused, match="--range"):
            model.predict(images)
        assert compute_accuracy(model.predict(images, range=value_range)) == 1


def test_model_keeps_the_white_level_of_float_images(tmp_path):
    images = write_images(tmp_path / "images", TRAINING_SEEDS, lambda pixels: pixels + np.float32(0.25), "tif")
    unit_range_images = write_images(tmp_path / "new", TEST_SEEDS, lambda pixels: pixels / np.float32(256), "tif")
    model = train_and_load(images)
    with pytest.raises(dgt.Refused, match="comes out black"):
        model.predict(unit_range_images)
    assert compute_accuracy(model.predict(unit_range_images, float_white=1)) == 1
