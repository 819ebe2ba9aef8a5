"""The keys that a store saves. A failure here means that the format changed."""

import json
import shutil
from dataclasses import fields

import numpy as np
import pytest
import zarr
from helpers import make_texture, save_image

import daskgraphtex as dgt
from daskgraphtex.evaluation.stored import EVALUATION_KEYS
from daskgraphtex.store import schema
from daskgraphtex.store.reader import Store, StoreHeader, read_header
from daskgraphtex.store.recovery import open_writer
from daskgraphtex.store.storage import acquire_lease
from daskgraphtex.store.table import find_duplicate_rows, find_row_scenes

HEADER_KEYS = """daskgraphtex_format identity rows source tiles tile_size regions cut_with revision masked masks
manifest root naming stated float_white float_white_given columns descriptors creating staged switching
slides keeps_glass"""
ARRAYS = """parent top left pixel_size_um slice_count voxel_size
image label group file mask tile modified bytes present hash format width height bits _stamp _fingerprint
_landmarks _colour_profile _appearance _generation _metadata_checksum _sketch_checksum micrograph micrograph_feature
micrograph_block micrograph_status micrograph_error _generation_micrograph _checksum_micrograph"""
RUN_KEYS = "rows kept computed failed added changed moved gone images_per_second seconds failures trace"
CLASSIFICATION_KEYS = """features classifier protocol where target accuracy balanced_accuracy chance baseline interval
spread rows duplicates left_out notes split_accuracies classes per_class confusion
auc auc_interval average_precision average_precision_interval curves"""
OTHER_EVALUATION_KEYS = """alter augmentations confounder chosen r2 rmse mae chance_rmse by pooling unfamiliar
positive threshold operating_point sensitivity sensitivity_interval specificity specificity_interval"""
PROVENANCE_KEYS = "compared fingerprint repeat_with time"


def read_keys(path):
    return set(json.loads(path.read_text()) if path.suffix == ".json" else np.load(path))


def test_header_and_arrays_have_their_stored_names(copied_store):
    group = zarr.open_group(copied_store, mode="r")
    assert set(group.attrs) == set(HEADER_KEYS.split())
    assert set(group.array_keys()) == set(ARRAYS.split())
    record_keys = "descriptor version neurons scale_ridge reading_range reading_page reading_channel"
    assert set(group["micrograph"].attrs) == set(record_keys.split())
    assert set(group["micrograph_block"].attrs) == {"summary_blocks"}
    assert group["micrograph_status"].attrs == {"flag_values": [0, 1, 2], "flag_meanings": "pending done failed"}


def test_each_header_key_is_read_into_its_field(tmp_path):
    """Each key has its own name as its value, so that swapped keys are detected."""
    attributes = {key: key for key in HEADER_KEYS.split()} | {"daskgraphtex_format": 2}
    zarr.create_group(tmp_path / "store.zarr", attributes=attributes)
    header = read_header(str(tmp_path / "store.zarr"))
    assert header.to_attributes() == attributes
    assert {name: value for name, value in vars(header).items() if name != value} == {
        "format_version": 2,
        "row_count": "rows",
        "has_slides": "slides",
        "tiling_flags": "cut_with",
        "decoder_revision": "revision",
        "has_masks": "masked",
        "mask_location": "masks",
        "manifest_root": "root",
        "discovery_options": "naming",
        "manifest_columns": "stated",
        "is_float_white_explicit": "float_white_given",
        "uncommitted_arrays": "creating",
    }


@pytest.mark.parametrize(
    ("saved_class", "key_table", "unsaved_fields"),
    [
        (StoreHeader, schema.HEADER_KEYS, set()),
        (dgt.Extraction, schema.RUN_KEYS, set()),
        (dgt.Evaluation, EVALUATION_KEYS, {"predictions"}),
    ],
)
def test_key_table_covers_exactly_the_fields_of_its_class(saved_class, key_table, unsaved_fields):
    assert set(key_table) == {field.name for field in fields(saved_class)} - unsaved_fields


@pytest.mark.slow
def test_commit_preserves_unknown_attributes(copied_store):
    zarr.open_group(copied_store, mode="r+").attrs["licence"] = "CC0"
    with open_writer(str(copied_store)) as writer:
        writer.commit()
    assert zarr.open_group(copied_store, mode="r").attrs["licence"] == "CC0"


def test_run_summary_lease_and_stripe_versions_have_their_stored_keys(copied_store):
    (run_path,) = copied_store.glob("records/runs/*.json")
    assert read_keys(run_path) == set(RUN_KEYS.split())
    assert read_keys(copied_store / "records/verified/stripes.json") == {"versions"}
    with acquire_lease(str(copied_store)) as token:
        lease_path = copied_store / f"records/lock/{token.name}.json"
        assert read_keys(lease_path) == {"token", "machine", "pid", "started", "since", "expires"}
    assert read_keys(lease_path) == set()


@pytest.mark.slow
def test_evaluation_has_its_stored_keys(copied_store):
    dgt.evaluate(copied_store)
    (path,) = copied_store.glob("records/evaluations/*.json")
    assert read_keys(path) == {*CLASSIFICATION_KEYS.split(), *PROVENANCE_KEYS.split()}
    assert read_keys(path.with_suffix(".npz")) == {"row", "split", "predicted"}
    assert set(EVALUATION_KEYS.values()) == {*CLASSIFICATION_KEYS.split(), *OTHER_EVALUATION_KEYS.split()}


@pytest.mark.slow
def test_duplicates_and_overlaps_are_cached_under_their_stored_keys(images, store, monkeypatch):
    save_image(images / "oak/flipped.png", make_texture(0, 2)[::-1])
    dgt.extract(images, store, "micrograph:neurons=4+9")
    expected = find_duplicate_rows(Store.open(store)), find_row_scenes(Store.open(store))
    assert len(set(expected[0].duplicates)) == 24
    assert read_keys(store / "records/duplicates/sets.npz") == {"key", "position", "set"}
    assert read_keys(store / "records/duplicates/overlaps.npz") == {"key", "indices", "numbers", "boxes"}

    with monkeypatch.context() as patch:
        patch.setattr(Store, "read_packed_rows", lambda *_: pytest.fail("the cache was not used"))
        np.testing.assert_equal((find_duplicate_rows(Store.open(store)), find_row_scenes(Store.open(store))), expected)
    shutil.copy(store / "zarr.json", store / "records/duplicates/sets.npz")
    np.testing.assert_equal(find_duplicate_rows(Store.open(store)), expected[0])
