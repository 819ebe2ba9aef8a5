"""Rasterising polygons, and measuring them in boxes."""

import numpy as np
import shapely
from reference.polygons import find_inside_pixels

from daskgraphtex.images.chunk_grid import ChunkGrid, PixelBox
from daskgraphtex.images.polygons import Polygons
from daskgraphtex.images.polygons.drawing import Shape

SHAPE = (600, 700)


def make_ring(rng, min_radius, max_radius):
    angles, radii = np.linspace(0, 2 * np.pi, 15, endpoint=False), rng.uniform(min_radius, max_radius, 15)
    return np.column_stack([400 + radii * np.cos(angles), 400 + radii * np.sin(angles)])


def rasterize(polygons):
    return polygons.rasterize(PixelBox.from_shape(polygons.shape))


def test_pixels_equal_the_reference_in_any_chunks_and_at_any_scale():
    rng = np.random.default_rng(0)
    rings = [make_ring(rng, 250, 380), make_ring(rng, 80, 150)]
    polygons = Polygons([Shape(shapely.Polygon(rings[0], rings[1:]), "a")], SHAPE)
    expected = find_inside_pixels(rings, SHAPE)
    for chunk_size in (97, 1000):
        for box, _ in ChunkGrid(chunk_size).split_image(SHAPE):
            assert (polygons.rasterize(box) == expected[box.to_slices()]).all()
    expected = find_inside_pixels([ring * (0.1, 0.25) for ring in rings], (150, 70))
    assert (rasterize(polygons.resize((150, 70))) == expected).all()


def test_region_inside_another_wins_in_either_order():
    shapes = [Shape(shapely.box(10, 10, 20, 20), "inner"), Shape(shapely.box(0, 0, 40, 40), "outer")]
    for ordered_shapes in (shapes, shapes[::-1]):
        assert np.bincount(rasterize(Polygons(ordered_shapes, (50, 50))).ravel()).tolist() == [900, 100, 1500]


def test_both_loops_of_a_self_intersecting_ring_are_filled():
    ring = [(0.2, 0), (40.2, 40), (40.2, 0), (0.2, 40)]
    polygons = Polygons([Shape(shapely.Polygon(ring), "a")], (40, 50))
    assert (rasterize(polygons) == find_inside_pixels([ring], (40, 50))).all()
    assert polygons.compute_coverage([[0, 0, 40, 50]]).tolist() == [[0.4]]


def test_lines_and_points_are_five_pixels_wide_at_any_scale():
    shapes = [Shape(shapely.LineString([(0, 42), (400, 42)]), "line"), Shape(shapely.Point(202, 202), "point")]
    classes = rasterize(Polygons(shapes, (400, 400)).resize((100, 100)))
    assert np.flatnonzero(classes[:, 50] == 1).tolist() == [8, 9, 10, 11, 12]
    assert np.flatnonzero(classes[:, 50] == 2).tolist() == [48, 49, 50, 51, 52]


def test_coverage_equals_the_rasterised_fractions():
    rng = np.random.default_rng(1)
    corners = rng.integers(0, 500, (40, 2))
    boxes = np.hstack([corners, corners + rng.integers(5, 250, (40, 2))])
    polygons = Polygons([Shape(shapely.box(*box), "abc"[index % 3]) for index, box in enumerate(boxes)], SHAPE)
    tiles = [box for box, _ in ChunkGrid(128).split_image(SHAPE)]
    expected = [np.bincount(polygons.rasterize(box).ravel(), minlength=4)[1:] / box.pixel_count for box in tiles]
    coverage = polygons.compute_coverage([(y.start, x.start, y.stop, x.stop) for y, x in tiles])
    np.testing.assert_allclose(coverage, expected, atol=1e-6)


def test_lines_and_points_cover_what_polygons_leave_of_their_boxes():
    shapes = [
        Shape(shapely.box(0, 0, 15, 10), "area"),
        Shape(shapely.LineString([(22, 5), (35, 5)]), "line"),
        Shape(shapely.MultiPoint([(18, 5), (50, 0)]), "point"),
    ]
    coverage = Polygons(shapes, (10, 60)).compute_coverage([(0, x, 10, x + 10) for x in range(0, 60, 10)])
    assert coverage.tolist() == [[1, 0, 0], [0.5, 0, 0.5], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]]
