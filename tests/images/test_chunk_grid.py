"""The overlapping chunk grid."""

import numpy as np
import pytest

from daskgraphtex.images.chunk_grid import ChunkGrid, PixelBox


@pytest.mark.parametrize("grid", [ChunkGrid(7), ChunkGrid(10, 4, 4), ChunkGrid(8, 3, 8), ChunkGrid(99, 5)], ids=str)
def test_cores_partition_the_image_and_padded_boxes_hold_their_halos(grid):
    image, visit_counts = np.arange(29 * 40).reshape(29, 40), np.zeros((29, 40), int)
    for chunk in grid.split_image(image.shape):
        visit_counts[chunk.core.to_slices()] += 1
        np.testing.assert_array_equal(chunk.trim_halo(image[chunk.padded.to_slices()]), image[chunk.core.to_slices()])
        for core, padded, length in zip(*chunk, image.shape, strict=True):
            assert core.start % grid.alignment == padded.start % grid.alignment == 0
            assert 0 <= max(core.start - grid.halo, 0) - padded.start < grid.alignment
            assert padded.stop == min(core.stop + grid.halo, length)
    assert (visit_counts == 1).all()


def test_halo_is_aligned_relative_to_the_extent():
    assert ChunkGrid(8, halo=2, alignment=4).add_halo(range(12, 14), range(5, 15)) == range(9, 15)


@pytest.mark.parametrize(("length", "expected"), [(3, (3,)), (12, (12,)), (27, (12, 15)), (28, (12, 12, 4))])
def test_no_dask_chunk_is_shorter_than_the_halo_unless_it_is_the_only_one(length, expected):
    assert ChunkGrid(10, halo=4, alignment=4).compute_dask_chunks(length) == expected


def test_intersection_of_disjoint_boxes_is_empty():
    box = PixelBox(range(2, 6), range(3, 9))
    assert box.intersect(PixelBox.from_shape((4, 20))) == PixelBox(range(2, 4), range(3, 9))
    assert box.intersect(PixelBox.from_shape((1, 20))).pixel_count == 0
