"""`train_detector` and `Detector`: what they find, what they leave alone, and the model file."""

import dask.array as da
import numpy as np
import pytest
import tifffile
from helpers import make_texture, save_image
from scipy.ndimage import gaussian_filter

import daskgraphtex as dgt
from daskgraphtex.dense.anomaly import training_set

SHAPE = 64, 128
HOLE_CENTRES = (18, 20), (44, 60), (20, 104)


@pytest.fixture(scope="module", autouse=True)
def few_synthetic_defects():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_set, "MAX_SYNTHETIC_RATIO", 2)
        yield


def make_surface(seed, kind=0, shape=SHAPE, colour=False):
    return make_texture(seed, kind, shape, colour) // 2 + 64


def add_scratch(image, top=30, left=30):
    scratched = image.copy()
    scratched[top : top + 3, left : left + 60] = 20
    return scratched


def make_part(seed, hole_centres=HOLE_CENTRES):
    """Return a plate with holes, which is shifted by up to a pixel."""
    image, (y, x) = make_surface(seed), np.indices(SHAPE) + np.random.default_rng(seed).integers(-1, 2, (2, 1, 1))
    for row, column in hole_centres:
        image[np.hypot(y - row, x - column) < 8] //= 4
    return image


@pytest.fixture(scope="module")
def detector():
    return dgt.train_detector([make_surface(seed, colour=True) for seed in range(12)])


def test_good_images_pass_and_a_scratch_of_3_pixels_is_located(detector):
    assert max(detector.score(make_surface(seed, colour=True)) for seed in range(100, 120)) < 1
    image = add_scratch(make_surface(100, shape=(192, 192), colour=True), top=90)
    heat_map = detector.heat_map(image).values
    assert detector.score(image) == heat_map.max() > 1
    assert heat_map[91, 35:85].min() > 1 > max(heat_map[:63].max(), heat_map[120:].max())


@pytest.mark.parametrize(
    "add_fault",
    [lambda image: gaussian_filter(image, (1, 1, 0)), lambda image: image + np.uint8([25, 0, 0])],
    ids=["blur", "tint"],
)
def test_a_fault_over_the_whole_image_is_found(detector, add_fault):
    assert detector.heat_map(add_fault(make_surface(100, colour=True))).median() > 1


def test_masked_pixels_and_small_images_raise_no_alarm(detector):
    image, mask = add_scratch(make_surface(100, colour=True)), np.ones(SHAPE, bool)
    mask[28:35, 25:95] = False
    heat_map = detector.heat_map(image, masks=mask).values
    assert ((heat_map > 0) == mask).all()
    assert heat_map.max() < 1
    assert max(detector.score(image[:21, :19]), detector.score(make_surface(101, shape=(57, 121), colour=True))) < 1
    distances = np.hypot(*np.ogrid[-32:32, -64:64])
    assert max(detector.score(make_surface(100, colour=True), masks=m) for m in (distances < 29, distances > 15)) < 1


def test_a_large_image_passes_and_its_heat_map_is_the_same_for_any_chunks(detector):
    image = make_surface(100, shape=(90, 1501), colour=True)
    assert detector.score(image) < 1
    image = add_scratch(image, left=610)
    heat_map = detector.heat_map(da.from_array(image, (50, 300, 1)))
    assert heat_map.chunks[1][0] == 640
    np.testing.assert_array_equal(heat_map.compute(scheduler="sync"), detector.heat_map(image))


def test_notes_give_the_rate_that_the_images_support(detector):
    assert detector.supported_rate == 1 / 13
    assert "12 independent good examples can confirm a false-alarm rate of 7.7%" in detector.notes[0]


def test_images_that_cannot_be_scored_are_refused(detector):
    image = make_surface(100, colour=True)
    for pixels, reason in [
        (image[..., 0], "it is grey"),
        (image.astype(np.uint16) * 16, "--range"),
        (np.full(image.shape, np.nan), "masked"),
        (np.stack([image, image]), "one image"),
    ]:
        with pytest.raises(dgt.Refused, match=reason):
            detector.score(pixels)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("local.centres", lambda array: array[:, 1:]),
        ("classifier.border_weights", np.transpose),
        ("thresholds", np.negative),
    ],
)
def test_a_damaged_model_file_is_refused(detector, tmp_path, name, change):
    detector.save(path := tmp_path / "model.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {name: change(arrays[name])})
    with pytest.raises(dgt.Refused, match=name):
        dgt.load_model(path)


def test_an_untidy_collection_of_two_surfaces(tmp_path):
    """It has a defective image, a copy, a damaged file, and one grey image among colour ones."""
    for seed in range(14):
        save_image(tmp_path / f"images/{seed:02d}.png", make_surface(seed, 4 * (seed % 2), colour=seed > 0))
    save_image(tmp_path / "images/14.png", make_surface(1, 4, colour=True))
    save_image(tmp_path / "images/15.png", add_scratch(make_surface(15, colour=True)))
    (tmp_path / "images/16.png").write_bytes(b"\x89PNG")
    detector = dgt.train_detector(tmp_path / "images")
    assert (detector.outliers, detector.image_count, detector.group_count) == (["15.png"], 15, 14)
    assert "16.png" in detector.notes[0]
    assert "colour is not used" in detector.notes[1]
    for kind in (0, 4):
        assert detector.score(make_surface(100, kind)) < 1 < detector.score(add_scratch(make_surface(100, kind)))


def test_an_aligned_part_with_a_missing_or_moved_hole_is_found_by_a_saved_model(tmp_path):
    trained = dgt.train_detector([make_part(seed) for seed in range(10)], tmp_path / "model.npz")
    detector = dgt.load_model(tmp_path / "model.npz")
    assert max(detector.score(make_part(seed)) for seed in range(100, 110)) < 1
    heat_map = detector.heat_map(image := make_part(100, [*HOLE_CENTRES[1:], (46, 100)])).values
    assert heat_map[HOLE_CENTRES[0]] > 1
    assert heat_map[46, 100] > 1
    np.testing.assert_array_equal(heat_map, trained.heat_map(image))


def test_one_deep_file_is_enough_and_gives_its_pixel_size(tmp_path):
    pixels = 30_000 + make_surface(0, shape=(128, 256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "plate.tif", pixels, resolution=(20_000, 20_000), resolutionunit="CENTIMETER")
    detector = dgt.train_detector(tmp_path / "plate.tif")
    assert detector.pixel_size == pytest.approx(0.5e-6)
    assert "parts of one image" in detector.notes[0]
    good, scratched = (30_000 + image.astype(np.uint16) for image in (make_surface(1), add_scratch(make_surface(1))))
    assert detector.score(good) < 1 < detector.score(scratched)


def test_only_large_and_oversampled_images_are_reduced():
    noise = np.random.default_rng(0).normal(size=(1, 64, 64)).astype(np.float32)
    smooth = gaussian_filter(noise, 1)
    cases = [((1024, 1024), smooth), ((1024, 1024), noise), ((200, 4000), smooth)]
    assert [training_set.choose_reduction([shape], [planes]) for shape, planes in cases] == [2, 1, 1]


@pytest.mark.parametrize(
    ("images", "options", "reason"),
    [
        ([], {}, "no images"),
        ([np.zeros((4, 4))] * 2, {}, "minimum side"),
        ([make_surface(0)] * 2, {"false_alarm_rate": 1}, "--false-alarm-rate"),
        ([make_surface(0)] * 2, {"weights": "a.safetensors"}, "needs a backbone"),
    ],
)
def test_invalid_requests_are_refused(images, options, reason):
    with pytest.raises(dgt.Refused, match=reason):
        dgt.train_detector(images, **options)


@pytest.mark.slow
def test_a_backbone_is_saved_with_the_model(tmp_path):
    dgt.train_detector([make_surface(seed) for seed in range(3)], tmp_path / "model.npz", backbone="resnet18.a1_in1k")
    detector = dgt.load_model(tmp_path / "model.npz")
    assert detector.scorer.extractor.backbone.model == "resnet18.a1_in1k"
    assert detector.score(make_surface(100)) < 1 < detector.score(add_scratch(make_surface(100)))
