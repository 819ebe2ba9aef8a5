"""Fingerprints and landmarks against their reference implementations, and the searches that use them."""

import numpy as np
import pytest
from helpers import make_texture
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import fingerprint as reference
from reference import landmarks as reference_landmarks
from scipy.sparse.csgraph import connected_components

from daskgraphtex.features.duplicates import CANDIDATE_COUNT, find_nearest_outlines, find_poses, find_scenes
from daskgraphtex.images import image as image_module
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.fingerprint import (
    Sketch,
    compute_fingerprints,
    compute_landmarks,
    compute_sketch,
    transpose_outlines,
)
from daskgraphtex.kernels import matching

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_sketch_holds_cell_means(seed, height, width, is_colour, is_deep):
    pixels = make_texture(seed, shape=(height, width), colour=is_colour)
    pixels = pixels + 10.5 if is_deep else pixels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_module, "STRIP_PIXELS", 1)
        sketch = compute_sketch(to_picture(pixels))
    expected = reference.compute_cell_means(pixels) @ ([0.299, 0.587, 0.114] if is_colour else [1])
    np.testing.assert_allclose(sketch.cells, expected, atol=1e-9)
    assert sketch.has_colour == np.ptp(np.atleast_3d(pixels), axis=2).any()
    assert sketch.mean_level == pytest.approx(expected.mean())


@given(seeds, st.integers(0, 7), st.floats(0.05, 0.6))
def test_fingerprint_comparison_equals_reference(seed, orientation, noise_level):
    original, noise = np.random.default_rng(seed).normal(size=(2, 32, 32))
    noisy = original + noise_level * noise
    oriented = reference.list_orientations(noisy)[orientation]
    fingerprints = compute_fingerprints([Sketch(cells, 32, False, False, 0) for cells in (original, oriented)])
    outlines = np.hstack([fingerprints["outline"], transpose_outlines(fingerprints["outline"])])
    (nearest, distances), scores = find_nearest_outlines(outlines), np.zeros((2, CANDIDATE_COUNT, 4), np.float32)
    matching.compare_details(outlines, fingerprints["detail"].copy(), nearest, scores)
    assert nearest[:, 0].tolist() == [1, 0]
    assert distances[0, 0] == reference.compute_outline_distance(original, oriented)
    np.testing.assert_allclose(scores[:, 0, :2], [reference.compute_detail_agreement(original, noisy)] * 2, atol=0.01)
    products = np.prod([np.diff(np.diff(cells, axis=0), axis=1) for cells in (original, noisy)], axis=0)
    assert scores[:, 0, 2:].tolist() == [[(products < 0).sum(), products.size]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("bit_count", "min_recall"), [(20, 0.999), (50, 0.93)])
def test_sorted_search_finds_close_outlines(bit_count, min_recall):
    random = np.random.default_rng(0)
    outlines = random.integers(0, 2**64, (20_000, 4), dtype=np.uint64)
    flips = np.packbits(random.permuted(np.tile(np.arange(256) < bit_count, (2000, 1)), axis=1), axis=1).view(np.uint64)
    outlines[:2000] = transpose_outlines(outlines[2000:4000] ^ flips) ^ np.uint64([0, 2**64 - 1, 0, 2**64 - 1])
    nearest, _ = find_nearest_outlines(np.hstack([outlines, transpose_outlines(outlines)]))
    assert (nearest[:2000, 0] == np.arange(2000, 4000)).mean() > min_recall
    assert (nearest[4000:] == -1).all()


def stack_landmarks(images):
    return np.concatenate([compute_landmarks(to_picture(np.ascontiguousarray(image))) for image in images])


@settings(max_examples=12)
@given(seeds, st.integers(17, 90), st.integers(17, 90))
def test_landmarks_equal_reference(seed, height, width):
    image = make_texture(seed, seed % 9, (height, width))
    (record,) = stack_landmarks([image])
    expected_positions = reference_landmarks.select_positions(image)
    assert list(map(tuple, record["positions"][: len(expected_positions)])) == expected_positions
    assert not record["hashes"][len(expected_positions) :].any()
    expected_hashes = [reference_landmarks.hash_patch(image, *position) for position in expected_positions]
    for index, expected_hash in enumerate(expected_hashes):
        distances = sorted((expected_hash ^ other).bit_count() for other in expected_hashes)[1:]
        expected_hash *= min(distances, default=64) > 10
        assert (int(record["hashes"][index]) ^ expected_hash).bit_count() <= 1  # float32 can round a sign


def test_strips_have_no_effect_on_landmarks(monkeypatch):
    image = make_texture(0, 4, (150, 70))
    expected = stack_landmarks([image])
    assert expected["hashes"].any()
    monkeypatch.setattr(image_module, "STRIP_PIXELS", 1)
    assert len(list(to_picture(image).strips())) == 10
    assert stack_landmarks([image]).tobytes() == expected.tobytes()


@pytest.mark.slow
@settings(max_examples=10)
@given(seeds)
def test_scenes_include_large_overlaps_and_only_true_overlaps(seed):
    random, scene, side = np.random.default_rng(seed), make_texture(seed, seed % 5, (400, 400)), 96
    corners = random.integers(0, 400 - side, (14, 2))
    crops = [np.rot90(scene[y : y + side, x : x + side][:: (-1) ** y], x) for y, x in corners]
    landmarks, overlaps = stack_landmarks(crops), reference_landmarks.compute_overlap_shares(corners, side)
    scene_ids, poses = find_poses(landmarks)
    is_linked, true_ids = np.equal.outer(scene_ids, scene_ids), connected_components(overlaps > 0)[1]
    assert is_linked[overlaps >= 1 / 3].all()
    assert not is_linked[np.not_equal.outer(true_ids, true_ids)].any()
    centres, boxes = poses[:, :2] @ ((side - 1) / 2, (side - 1) / 2, 1), find_scenes(landmarks).boxes
    linked_pairs = np.argwhere(is_linked & ~np.eye(len(crops), dtype=bool))
    assert len(linked_pairs)
    for first, second in linked_pairs:
        distance = np.linalg.norm(corners[first] - corners[second])
        assert np.linalg.norm(centres[first] - centres[second]) == pytest.approx(distance, abs=2)
        np.testing.assert_array_equal((boxes[first, :2] + boxes[first, 2:] - 1) / 2, centres[first])


def draw_with_ruler(seed, random):
    image, (y, x) = np.full((160, 140), 230, np.uint8), random.integers(0, 12, 2)
    image[8:88, 30:110] = make_texture(seed, 4, (80, 80))
    image[100 + y : 140 + y, x : x + 120] = make_texture(99, 4, (40, 120))
    return image


def draw_with_caption(seed, random):
    image = make_texture(seed, 4, tuple(random.integers(90, 120, 2)))
    image[-30:, :80] = make_texture(99, 4, (30, 80))
    return image


def draw_plaid(seed, random):
    y, x = np.indices((96, 96)) + random.integers(0, 99, (2, 1, 1))
    return (128 + 40 * np.sin(x / 2) + 40 * np.sin(y / 3) + random.normal(0, 3, x.shape)).astype(np.uint8)


def draw_constant(seed, random):
    return np.full((40, 40), seed)


@pytest.mark.parametrize("draw_image", [draw_with_ruler, draw_with_caption, draw_plaid, draw_constant])
def test_shared_rulers_captions_and_patterns_are_not_overlaps(draw_image):
    random = np.random.default_rng(0)
    assert not find_scenes(stack_landmarks([draw_image(seed, random) for seed in range(30)])).is_overlapping.any()
