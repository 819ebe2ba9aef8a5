"""Options persist between runs on a store, and changed files are detected."""

import os
import shutil

import numpy as np
import pytest
import tifffile
from helpers import (
    ROOT,
    SMALL_SPEC,
    make_collection,
    make_texture,
    read_column_by_id,
    read_features_by_id,
    run_cli,
    save_image,
    write_manifest,
)

import daskgraphtex as dgt

pytestmark = pytest.mark.slow


@pytest.fixture
def files(images):
    return sorted(file.relative_to(images).as_posix() for file in images.glob("*/*"))


def test_patterns_apply_to_new_files_until_cleared(store, images):
    dgt.extract(images, store, SMALL_SPEC, group_pattern=r"(\d+)", label_pattern="^.")
    save_image(images / "oak/777.png", make_texture(77))
    dgt.extract(images, store, "lbp")
    assert read_column_by_id(store, "group") == {image: image[4:7] for image in read_column_by_id(store, "group")}
    assert read_column_by_id(store, "label")["oak/777.png"] == "o"
    dgt.extract(images, store, SMALL_SPEC, label_pattern="")
    assert (dgt.info(store)["groups"], read_column_by_id(store, "label")["oak/777.png"]) == (9, "oak")
    for options in (["--no-groups"], []):
        run_cli("extract", images, store, "-d", SMALL_SPEC, *options)
        assert dgt.info(store)["groups"] == 0


@pytest.mark.parametrize("has_same_labels", [True, False])
def test_directory_run_keeps_columns_of_manifest(has_same_labels, files, images, tmp_path):
    labels = [file[:3] if has_same_labels else f"grade{int(file[6]) % 2}" for file in files]
    columns = {"label": labels, "group": [file[6] for file in files], "site": "007", "split": ["train", "test"] * 12}
    store = tmp_path / "s"
    dgt.extract(write_manifest(images / "a.csv", image=files, **columns), store, SMALL_SPEC)
    expected = {name: read_column_by_id(store, name) for name in columns}
    save_image(images / "oak/new.png", make_texture(77))
    for source in (images, images, write_manifest(images / "b.csv", image=[*files, "oak/new.png"])):
        dgt.extract(source, store, SMALL_SPEC)
        new = dict.fromkeys(columns, "") | {"label": "oak" if has_same_labels else ""}
        assert {name: read_column_by_id(store, name) for name in columns} == {
            name: expected[name] | {"oak/new.png": new[name]} for name in columns
        }
    dgt.extract(write_manifest(images / "c.csv", image=files, site="8", group=""), store, SMALL_SPEC)
    assert ({*read_column_by_id(store, "site").values()}, dgt.info(store)["groups"]) == ({"8"}, 0)
    assert read_column_by_id(store, "label") == expected["label"]


def test_later_option_overrides_between_pattern_and_manifest(files, store, images):
    manifest = write_manifest(images / "a.csv", image=files, group=["x", "y"] * 12)
    for source, options, groups in (
        (images, {"group_pattern": r"\d+"}, 8),
        (manifest, {}, 2),
        (manifest, {"group_pattern": "^..."}, 3),
        (manifest, {}, 3),
        (images, {}, 3),
    ):
        dgt.extract(source, store, SMALL_SPEC, **options)
        assert dgt.info(store)["groups"] == groups


def test_tiles_masks_and_read_options_persist_for_another_descriptor(images, tmp_path):
    for file in images.glob("*/*"):
        save_image(images / "outlines" / file.relative_to(images), np.pad(np.ones((32, 40), bool), 4))
    options = {"tiles": "2x2", "masks": images / "outlines", "range": "50:200"}
    dgt.extract(images, tmp_path / "once", [SMALL_SPEC, "glcm"], **options)
    dgt.extract(images, tmp_path / "twice", SMALL_SPEC, **options)
    moved = images.rename(tmp_path / "moved")
    dgt.extract(moved, tmp_path / "twice", "glcm")
    assert read_features_by_id(tmp_path / "twice", "glcm") == read_features_by_id(tmp_path / "once", "glcm")
    dgt.extract(moved, tmp_path / "twice", "lbp", forget_reading=True)
    assert dgt.open_store(tmp_path / "twice").lbp.attrs["reading_range"] is None


@pytest.fixture
def same_size_images(tmp_path):
    """Images of the same size and modification time, and their store."""
    for seed, label in enumerate("aabb"):
        os.utime(save_image(tmp_path / f"images/{label}/{seed % 2}.bmp", make_texture(seed)), (1, 1))
    dgt.extract(tmp_path / "images", tmp_path / "s", SMALL_SPEC)
    return tmp_path / "images", tmp_path / "s"


@pytest.mark.parametrize("names", [("a/0.bmp", "b/0.bmp"), ("a", "b")])
def test_files_that_swap_names_swap_features(names, same_size_images):
    (images, store), (first_name, second_name) = same_size_images, names
    expected = read_features_by_id(store)
    for old, new in ((first_name, "temporary"), (second_name, first_name), ("temporary", second_name)):
        (images / old).rename(images / new)
    assert "b/0.bmp" in run_cli("verify", store, "--hashes", exit_code=2).stdout
    assert not dgt.verify(store)
    dgt.extract(images, store, SMALL_SPEC)
    assert read_features_by_id(store)["a/0.bmp"] == expected["b/0.bmp"]
    assert not dgt.verify(store, hashes=True)


def test_repairing_by_hashes_leaves_changed_files_for_next_run(same_size_images):
    images, store = same_size_images
    save_image(images / "a/1.bmp", make_texture(9))
    (damage,) = dgt.verify(store, repair=True, hashes=True)
    assert (damage.array, damage.images) == ("hash", ["a/1.bmp"])
    assert sorted(read_features_by_id(store)) == ["a/0.bmp", "b/0.bmp", "b/1.bmp"]


def save_float_images(directory, *arrays):
    directory.mkdir(exist_ok=True)
    for number, pixels in enumerate(arrays):
        tifffile.imwrite(directory / f"{number}.tif", np.float32(pixels))
    return directory


def test_one_bright_pixel_does_not_change_scale_of_save_float_images(tmp_path):
    plain = make_texture(0) / 255
    plain[0, 0], bright = 1, plain.copy()
    bright[0, 0] = 1.001
    dgt.extract(save_float_images(tmp_path / "images", plain, bright), tmp_path / "s", "glcm")
    dataset = dgt.open_store(tmp_path / "s")
    assert dataset.attrs["float_white"] == 1
    np.testing.assert_array_equal(dataset.glcm, dgt.GLCM().transform([bright, plain]))
    assert dataset.glcm[1, 0] > 10


def test_dark_frame_is_read_on_its_collections_scale(tmp_path):
    arrays, store = [make_texture(seed) + 0.25 for seed in range(5)], tmp_path / "s"
    dgt.extract(save_float_images(tmp_path / "images", *arrays), store, "glcm")
    dgt.extract(save_float_images(tmp_path / "images", *arrays, *[make_texture(9) / 600] * 6), store, "glcm")
    assert not dgt.open_store(store).glcm.sel(image="5.tif")[0]
    with pytest.raises(dgt.Refused, match="--float-white 255"):
        dgt.extract(tmp_path / "images", tmp_path / "mixed", "glcm")
    assert dgt.extract(tmp_path / "images", tmp_path / "mixed", "glcm", float_white=255).computed == 11
    assert dgt.extract(tmp_path / "images", tmp_path / "mixed", "multiscale").computed == 11
    assert dgt.extract(tmp_path / "images", store, "glcm", float_white=510).computed == 11


def test_first_run_on_slow_images_does_not_leave_tiny_chunks(tmp_path):
    images = make_collection(tmp_path / "images", images_per_class=1, shape=(1500, 1500))
    dgt.extract(images, tmp_path / "s", SMALL_SPEC)
    make_collection(images / "more", images_per_class=100, shape=(8, 8))
    dgt.extract(images, tmp_path / "s", SMALL_SPEC)
    assert len(list(tmp_path.glob("s/micrograph/c*"))) == 1


def test_next_extract_migrates_store_of_format_1(tmp_path):
    """The store was made from a manifest of these images, in chunks of one row."""
    store = shutil.copytree(ROOT / "tests/store/format-1-pilot.zarr", tmp_path / "old.zarr")
    images = shutil.copytree(ROOT / "tests/store/format-1-pilot-images", tmp_path / "images")
    expected = (
        read_features_by_id(store),
        read_column_by_id(store, "label"),
        read_column_by_id(store, "group"),
        dgt.info(store)["evaluations"],
    )
    assert "Run extract" in dgt.evaluate(shutil.copytree(store, tmp_path / "copy"))[0].notes[-1]
    assert [summary["classifier"] for summary in expected[3]] == ["svm"]
    assert "svm:scale=false" in dgt.write_report(store, tmp_path / "r.html").read_text()

    extraction = dgt.extract(images, store, SMALL_SPEC)
    assert (extraction.kept, extraction.computed, dgt.info(store)["format"], dgt.verify(store)) == (19, 0, 3, [])
    assert expected == (
        read_features_by_id(store),
        *(read_column_by_id(store, name) for name in ("label", "group")),
        dgt.info(store)["evaluations"],
    )
    assert dgt.evaluate(store)[0].duplicates == 1
    assert len(list(store.glob("micrograph/c*"))) == 1


@pytest.mark.parametrize("array", ["_fingerprint/c.0.0", "_appearance/c.0.0", "_stamp/c.0"])
def test_lost_fingerprints_do_not_recompute_features(array, store, images):
    save_image(images / "oak/copy.png", make_texture(0, 2)[::-1])
    dgt.extract(images, store, SMALL_SPEC)
    (store / array).unlink()
    assert [damage.array for damage in dgt.verify(store, repair=True)] == [array.partition("/")[0]]
    assert dgt.extract(images, store, SMALL_SPEC).kept == 25
    assert dgt.evaluate(store)[0].duplicates == 1
