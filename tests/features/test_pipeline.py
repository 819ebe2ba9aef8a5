"""The batching and the retry of `FeaturePipeline`, and the sizes of partitions."""

import numpy as np
import pandas as pd
import pytest

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions, ReadOptions
from daskgraphtex.datasets.collection import Collection
from daskgraphtex.descriptors.base import RecordedDescriptor
from daskgraphtex.errors import EmptyMaskError
from daskgraphtex.features.partitions import MAX_PARTITION_SECONDS, split_partitions
from daskgraphtex.features.pipeline import FeaturePipeline
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.tiling import Tiling
from daskgraphtex.store.schema import STRIPE_ROWS


class Width(dgt.Descriptor):
    """Fails for the widths 5 and 6."""

    batch = 3

    def feature_names(self):
        return ["width"]

    def describe(self, picture):
        if picture.width in (5, 6):
            raise EmptyMaskError("empty mask") if picture.width == 5 else ZeroDivisionError
        return [picture.width]


def compute_widths(*widths):
    pipeline = FeaturePipeline({"width": RecordedDescriptor.from_descriptor(Width(), ReadOptions())}, ReadOptions())
    return list(pipeline.iter_features(to_picture(np.zeros((8, width), np.uint8)) for width in widths))


def test_empty_mask_gives_nan_and_spares_the_rest_of_its_batch():
    np.testing.assert_array_equal(compute_widths(9, 5, 8, 10), [[9], [np.nan], [8], [10]])


def test_other_errors_are_raised():
    with pytest.raises(ZeroDivisionError):
        compute_widths(9, 6, 8)


def make_file_collection(row_count):
    rows = pd.DataFrame({"image": map(str, range(row_count)), "file": "", "mask": "", "tile": "", "bytes": 1})
    return Collection("root", rows.assign(parent=rows["image"]), DiscoveryOptions(), Tiling())


@pytest.mark.parametrize(("row_count", "seconds"), [(1000, 0.07), (20_000, 0.002), (10_000, 0.3)])
def test_partitions_are_many_and_short(row_count, seconds):
    pending_masks = {"micrograph": np.ones(row_count, bool)}
    partitions = split_partitions(make_file_collection(row_count), np.full(row_count, seconds), pending_masks)
    sizes = list(map(len, partitions))
    assert sum(sizes) == row_count
    assert len(sizes) >= 2 * 64
    assert max(sizes) * seconds <= MAX_PARTITION_SECONDS + seconds


def test_partitions_hold_only_pending_outputs_and_end_at_stripes():
    pending_masks = {"a": np.arange(6) % 3 > 0, "b": np.arange(6) == 4}
    collection, first_row = make_file_collection(6), STRIPE_ROWS - 4
    collection.rows.index += first_row
    partitions = split_partitions(collection, np.zeros(6), pending_masks)
    actual = [[(row.row_index - first_row, row.outputs) for file in files for row in file.rows] for files in partitions]
    assert actual == [[(1, ("a",)), (2, ("a",))], [(4, ("a", "b")), (5, ("a",))]]


def test_rows_keep_their_own_outputs_among_more_descriptors_than_an_integer_has_bits():
    pending_masks = {f"d{index}": np.arange(70) == index for index in range(70)}
    (files,) = split_partitions(make_file_collection(70), np.zeros(70), pending_masks)
    assert [row.outputs for file in files for row in file.rows] == [(name,) for name in pending_masks]
