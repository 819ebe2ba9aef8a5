"""File metadata that predicts the target sets the baseline to beat."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_collection, make_texture, run_cli, save_image, write_manifest
from PIL import ImageCms

import daskgraphtex as dgt

IMAGE_COUNT = 40
MISLABELLED = [0, 1]


def write_collection(directory, confounder):
    """Write images of one texture, of which the odd ones differ in `confounder`. Return the manifest.

    `label` and `mass` follow that parity, except in the images `MISLABELLED`.
    """
    paths = []
    for index in range(IMAGE_COUNT):
        difference = confounder if index % 2 else None
        pixels = make_texture(
            index, shape=(33 if difference == "image size" else 32, 32), colour="colour" in confounder
        )
        pixels = pixels.astype(np.uint16) * 257 if difference == "bit depth" else pixels
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        options = {"icc_profile": profile} if difference == "colour profile" else {}
        paths.append(
            save_image(directory / f"{index}.{'bmp' if difference == 'file format' else 'png'}", pixels, **options)
        )
    parity = np.arange(IMAGE_COUNT) % 2
    parity[MISLABELLED] ^= 1
    return write_manifest(directory / "list.csv", path=paths, label=np.array(["a", "b"])[parity], mass=parity + 0.5)


@pytest.mark.parametrize("confounder", ["file format", "image size", "bit depth", "colour profile"])
@pytest.mark.slow
def test_confounder_sets_baseline_of_classes_and_numbers(confounder, tmp_path):
    store = tmp_path / "store.zarr"
    dgt.extract(write_collection(tmp_path, confounder), store, SMALL_SPEC)
    (classification,), (regression,) = (dgt.evaluate(store, target=target) for target in (None, "mass"))
    assert (classification.confounder, classification.baseline, classification.chance) == (confounder, 0.95, 0.5)
    assert (regression.confounder, regression.chance_rmse) == (confounder, 0.5)
    assert 0.75 < regression.baseline < 0.81  # 0.81 is the R² of the two means on the rows that they were fitted to
    assert f"{confounder.capitalize()} alone predicts mass" in " ".join(regression.notes)


@pytest.mark.slow
def test_commands_and_report_compare_with_confounder(tmp_path):
    (tmp_path / "job.toml").write_text(f'descriptors = "{SMALL_SPEC}"\nmodel = "m.npz"\ncollection.images = "list.csv"')
    write_collection(tmp_path, "file format")
    outcome = dgt.run(tmp_path / "job.toml")
    sentence = "The baseline to beat is 95.0%, from file format alone."
    assert f"{sentence} The model does not clearly beat it." in outcome.lines()[0]
    assert "<dt>By file format alone</dt><dd>95.0%" in outcome.report.read_text()
    assert f"{sentence} No method clearly beats it." in outcome.report.read_text()
    model = dgt.load_model(outcome.model_file)
    assert (model.baseline, model.confounder, model.chance) == (0.95, "file format", 0.5)
    for arguments in (["evaluate", outcome.store], ["train", outcome.store, outcome.model_file, "--no-augment"]):
        assert sentence in run_cli(*arguments).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("confounder", "class_count"), [("File format", 2), ("Image size", 6), ("Bit depth", 3)])
def test_note_names_the_metadata_that_identifies_one_class(confounder, class_count, tmp_path):
    images = make_collection(tmp_path / "images", "abcdef"[: class_count - 1])
    for seed in range(8):
        pixels = make_texture(seed + 50, shape=(41 if confounder == "Image size" else 40, 48))
        pixels = pixels.astype(np.uint16) * 250 if confounder == "Bit depth" else pixels
        save_image(images / f"z/{seed}.{'jpg' if confounder == 'File format' else 'png'}", pixels)
    dgt.extract(images, tmp_path / "s", SMALL_SPEC)
    assert [note.partition(" alone")[0] for note in dgt.evaluate(tmp_path / "s")[0].notes[1:]] == [confounder]


@pytest.fixture(scope="module")
def varied_sizes(tmp_path_factory):
    """A Dataset of 120 images with different sizes."""
    directory, random = tmp_path_factory.mktemp("varied_sizes"), np.random.default_rng(0)
    for index, shape in enumerate(random.integers(24, 64, (120, 2))):
        save_image(directory / f"images/{index}.png", make_texture(index, shape=shape))
    dgt.extract(directory / "images", directory / "store.zarr", SMALL_SPEC)
    return dgt.open_store(directory / "store.zarr").compute(scheduler="sync")


@pytest.mark.slow
def test_sizes_that_never_repeat_are_a_confounder(varied_sizes):
    area = varied_sizes.width.values.astype(float) * varied_sizes.height.values
    dataset = varied_sizes.assign_coords(label=("image", np.where(area > np.median(area), "large", "small")))
    for target in (None, "mass"):
        (evaluation,) = dgt.evaluate(dataset.assign_coords(mass=("image", area)), target=target)
        assert (evaluation.confounder, evaluation.baseline > 0.95) == ("image size", True)


@pytest.mark.slow
def test_random_targets_have_no_confounder(varied_sizes):
    """Targets are constant for each width, so a baseline that was fitted to the tested rows would predict them."""
    random, groups = np.random.default_rng(0), pd.factorize(varied_sizes.width.values)[0]
    for _ in range(5):
        mass = random.normal(size=groups.max() + 1)[groups]
        coordinates = {"mass": mass, "label": np.where(mass > 0, "a", "b"), "group": groups}
        dataset = varied_sizes.assign_coords({name: ("image", values) for name, values in coordinates.items()})
        (classification,), (regression,) = (dgt.evaluate(dataset, target=target) for target in (None, "mass"))
        assert (classification.confounder, classification.baseline) == (None, classification.chance)
        assert (regression.confounder, regression.baseline) == (None, 0)
