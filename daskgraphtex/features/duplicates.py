"""Find the images that are not independent: duplicates and lookalikes by fingerprint, and overlaps by landmarks.

For duplicates, similar outlines select candidate pairs, and the fingerprints' details then decide.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..images.fingerprint import LANDMARK_COUNT, DuplicateSets, Scenes, transpose_outlines
from ..kernels import matching
from ..kernels.matching import ROTATIONS, fill_sort_keys, link_images, update_nearest_neighbours

OUTLINE_BITS = 75  # candidates differ in fewer of their outlines' 256 bits
CANDIDATE_COUNT = 16  # for each image
SORT_WINDOW = 16  # the neighbours that an outline is compared with in each sorted order
# Agreements of the detail, which are near 0 for unrelated images and 1 for identical ones.
MIN_AGREEMENT, MIN_AMBIGUOUS_AGREEMENT = 0.15, 0.35
MIN_DUPLICATE_AGREEMENT, HIGH_AGREEMENT, CERTAIN_AGREEMENT = 0.55, 0.8, 0.9
IDENTICAL_AGREEMENT = 0.98
AGREEMENT_PER_BIT = 0.04
NEAR_BITS = 45  # a pair is ambiguous if its outlines differ in more bits
MIN_CROWD_SIZE = 8  # or if an image has this many candidates
CROWD_MARGIN = 0.3
MIN_ROOT_DISTANCE_GAP = 3  # the square root of a Poisson count has a standard deviation of 0.5
UNRELATED_DISTANCE_PER_CELL = 0.6
MIN_CONCLUSIVE_CELLS = 200
MAX_LOSSLESS_DISTANCE, MAX_EDITED_COPIES = 16, 2
REGION_CELL_COUNT = (2 * matching.CELLS_PER_BLOCK) ** 2
MIN_LOCAL_SHARE, MIN_LOCAL_CELLS = 0.35, 3  # of the opposed cells, in one region
MAX_COPY_SHARE = 0.25  # of the cells that other specimens oppose
MIN_BACKDROP_CELLS = 0.9 * matching.DETAIL_SIDE**2  # with detail, so that a region has about `REGION_CELL_COUNT`
MAX_LOOKALIKE_FRACTION = 0.01
MAX_CHAIN_SIZE = 32
TINY_SIDE = 16  # smaller images have so few pixels that they often look alike by chance
OVERLAP_ROUND_COUNT = 8
REJECTED_CACHE_SIZE = 32  # rejected alignments that are cached for each image


class CandidatePairs(NamedTuple):
    """Each image's candidates and how they compare with it. Every array has the shape (images, `CANDIDATE_COUNT`)."""

    candidates: np.ndarray  # indices, nearest first, padded with −1
    outline_distance: np.ndarray  # in bits
    quiet_agreement: np.ndarray
    worst_agreement: np.ndarray
    opposed_count: np.ndarray
    cell_count: np.ndarray  # the cells that have detail in both images

    @property
    def agreement(self) -> np.ndarray:
        """The agreement over all cells with detail."""
        return 1 - 2 * self.opposed_count / np.maximum(self.cell_count, 1)

    @property
    def distance(self) -> np.ndarray:
        """The Hamming distance of outline and detail together."""
        return self.outline_distance + self.opposed_count

    @property
    def shares_background(self) -> np.ndarray:
        """Whether the images differ, although their quiet cells or all cells outside one region are identical."""
        is_identical = self.quiet_agreement >= np.maximum(self.agreement, IDENTICAL_AGREEMENT)
        return (is_identical & (self.distance > MAX_LOSSLESS_DISTANCE)) | self.differs_locally

    @property
    def differs_locally(self) -> np.ndarray:
        """Whether most opposed cells lie in the worst region, whereas a lossy copy has them all over the image."""
        region_opposed_count = (1 - self.worst_agreement) / 2 * REGION_CELL_COUNT
        is_concentrated = region_opposed_count >= np.maximum(MIN_LOCAL_SHARE * self.opposed_count, MIN_LOCAL_CELLS)
        is_local = is_concentrated & (self.cell_count >= MIN_BACKDROP_CELLS)
        # Noise in a copy can also be confined to a faint specimen, but opposes far fewer cells than another specimen.
        mean_count = (self.opposed_count * is_local).sum(axis=1) / np.maximum(is_local.sum(axis=1), 1)
        return is_local & (self.opposed_count >= MAX_COPY_SHARE * mean_count[:, None])

    def get_pair_maximum(self, values: np.ndarray) -> np.ndarray:
        """Return the greater of each pair's two entries in `values`, which has one entry for each image."""
        return np.maximum(values[:, None], values[self.candidates])

    def label_components(self, is_linked: np.ndarray) -> np.ndarray:
        """Return each image's connected component in the graph of the pairs in the mask `is_linked`."""
        edges = np.nonzero(is_linked)[0], self.candidates[is_linked]
        graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(self.candidates),) * 2)
        return connected_components(graph, directed=False)[1]


def find_image_sets(
    outlines: np.ndarray, sides: np.ndarray, read_details: Callable[[np.ndarray], np.ndarray]
) -> DuplicateSets:
    """Assign each image the id of its set of duplicates, and of its set of lookalikes.

    `sides` holds each image's shorter side, and `read_details` returns the details at some indices. An image with
    no candidate gets its own index, and the other images get ids from `len(outlines)` up.
    """
    image_count, oriented_outlines = len(outlines), np.hstack([outlines, transpose_outlines(outlines)])
    nearest, outline_distance = find_nearest_outlines(oriented_outlines)
    paired_indices = np.union1d(np.flatnonzero(nearest[:, 0] >= 0), nearest[nearest >= 0])
    sets = DuplicateSets(np.arange(image_count), np.arange(image_count))
    if not len(paired_indices):
        return sets
    candidates = nearest[paired_indices]
    candidates[candidates >= 0] = np.searchsorted(paired_indices, candidates[candidates >= 0])
    statistics = np.zeros((*candidates.shape, 4), np.float32)
    matching.compare_details(oriented_outlines[paired_indices], read_details(paired_indices), candidates, statistics)
    pairs = CandidatePairs(candidates, outline_distance[paired_indices], *np.moveaxis(statistics, 2, 0))

    crowd_size = int(np.clip(image_count // 4, MIN_CROWD_SIZE, CANDIDATE_COUNT))
    is_tiny = sides[paired_indices] < TINY_SIDE
    is_lookalike = _match_surfaces(pairs, is_tiny, crowd_size) & _test_significance(pairs, crowd_size)
    is_duplicate = _select_duplicates(pairs, is_lookalike, image_count)
    # A long chain leads by small steps to an unrelated image, so it keeps only its certain duplicates.
    chains = pairs.label_components(is_lookalike)
    is_short = np.bincount(chains)[chains, None] <= MAX_CHAIN_SIZE
    is_kept = is_short | (is_duplicate & (pairs.agreement >= CERTAIN_AGREEMENT))
    sets.duplicates[paired_indices] = image_count + pairs.label_components(is_duplicate & is_kept)
    sets.near_duplicates[paired_indices] = image_count + pairs.label_components(is_lookalike & is_kept)
    return sets


def find_nearest_outlines(outlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each outline's nearest candidates, padded with −1, and their Hamming distances.

    Up to a few thousand outlines, all pairs are compared. Beyond that, the outlines are repeatedly sorted by random
    bits, and each is compared with its neighbours in that order. There are enough rounds to find 95% of the pairs
    that differ in 50 bits; a digital copy differs in under 20.
    """
    count = len(outlines)
    nearest = np.full((count, CANDIDATE_COUNT), -1, np.int32)
    distances = np.full(nearest.shape, OUTLINE_BITS, np.uint8)
    round_count = int(3 / 0.8 ** (np.log2(max(count / SORT_WINDOW, 1)) + 3))  # the eight orientations cost three bits
    if count <= 8 * round_count * SORT_WINDOW:
        update_nearest_neighbours(outlines, np.arange(count), count, distances[:, -1].copy(), nearest, distances)
        return nearest, distances
    rng, keys = np.random.RandomState(0), np.empty(count, np.int64)
    for _ in range(round_count):
        matching.fill_outline_keys(outlines, rng.permutation(256)[:32], keys)
        keys.sort()
        order = keys & (2**31 - 1)
        sorted_outlines = outlines.take(order, axis=0)
        update_nearest_neighbours(sorted_outlines, order, SORT_WINDOW, distances[order, -1], nearest, distances)
    return nearest, distances


def _match_surfaces(pairs: CandidatePairs, is_tiny: np.ndarray, crowd_size: int) -> np.ndarray:
    """Return a mask of the pairs whose detail agrees between the strong edges, which different parts can share.

    An image with `crowd_size` candidates is one of many aligned photographs. Its pair must then agree better than
    those candidates do, even in the worst region.
    """
    candidate_count = (pairs.candidates >= 0).sum(axis=1)
    min_quiet = np.where(candidate_count >= MIN_CROWD_SIZE, MIN_AMBIGUOUS_AGREEMENT, MIN_AGREEMENT).astype(np.float32)
    min_quiet[is_tiny] = HIGH_AGREEMENT
    min_by_bits = np.interp(range(256), (NEAR_BITS, OUTLINE_BITS), (MIN_AGREEMENT, MIN_AMBIGUOUS_AGREEMENT))
    min_worst = np.minimum(np.median(pairs.worst_agreement[:, :crowd_size], axis=1) + CROWD_MARGIN, HIGH_AGREEMENT)
    min_worst[candidate_count < crowd_size] = -1
    # One or two such candidates can be edited copies. More are different specimens in front of one backdrop.
    has_backdrop = pairs.shares_background.sum(axis=1) > MAX_EDITED_COPIES
    return (
        (pairs.candidates >= 0)
        & (pairs.quiet_agreement >= pairs.get_pair_maximum(min_quiet))
        & (pairs.quiet_agreement >= min_by_bits.astype(np.float32)[pairs.outline_distance])
        & (pairs.worst_agreement >= pairs.get_pair_maximum(min_worst))
        & ~(pairs.shares_background & pairs.get_pair_maximum(has_backdrop))
    )


def _test_significance(pairs: CandidatePairs, crowd_size: int) -> np.ndarray:
    """Return a mask of the pairs that are significantly nearer than the crowd, and than unrelated images.

    A specimen on a plain background has detail in few cells, most of them on its contour, so a high agreement
    occurs by chance. The crowd can also consist of copies, so conclusive and exact matches need not be nearer than it.
    """
    distance, is_crowded = pairs.distance, pairs.candidates[:, crowd_size - 1] >= 0
    crowd_distance = np.where(is_crowded, np.median(distance[:, :crowd_size], axis=1), np.inf)
    expected = np.minimum(-pairs.get_pair_maximum(-crowd_distance), UNRELATED_DISTANCE_PER_CELL * pairs.cell_count)
    is_conclusive = (pairs.cell_count >= MIN_CONCLUSIVE_CELLS) & (pairs.worst_agreement >= HIGH_AGREEMENT)
    return (
        (np.sqrt(expected) - np.sqrt(distance) >= MIN_ROOT_DISTANCE_GAP)
        | (is_conclusive & (pairs.agreement >= pairs.quiet_agreement))  # in a copy, noise flips the quiet cells first
        | ((distance == 0) & (pairs.cell_count >= matching.MIN_CELL_COUNT))
    )


def _select_duplicates(pairs: CandidatePairs, is_lookalike: np.ndarray, image_count: int) -> np.ndarray:
    """Return a mask of the pairs in `is_lookalike` that show the same image.

    Repeated shots of a part, or slices of one block, can agree as well as a lossy copy does. Where the collection
    has such lookalikes, the threshold rises with the outline distance, which compression hardly changes.
    """
    agreement, threshold = pairs.agreement, np.full(256, MIN_DUPLICATE_AGREEMENT, np.float32)
    is_near = (pairs.outline_distance < NEAR_BITS) & (pairs.cell_count > matching.DETAIL_SIDE**2 / 2)
    is_similar = (is_lookalike | is_near) & (pairs.quiet_agreement >= MIN_AGREEMENT)
    if (is_similar & (agreement < MIN_DUPLICATE_AGREEMENT)).any(axis=1).sum() > MAX_LOOKALIKE_FRACTION * image_count:
        threshold = np.minimum(threshold + AGREEMENT_PER_BIT * np.arange(256, dtype=np.float32), CERTAIN_AGREEMENT)
    is_edited = pairs.shares_background & (pairs.worst_agreement < MIN_DUPLICATE_AGREEMENT)
    return is_lookalike & (agreement >= threshold[pairs.outline_distance]) & ~is_edited


def find_scenes(landmarks: np.ndarray) -> Scenes:
    """Chain the images that overlap into scenes. `landmarks` has a record of `LANDMARKS_DTYPE` for each image."""
    scene_ids, poses = find_poses(landmarks)
    first_corners = poses[:, :2, 2]
    last_corners = np.einsum("nij,nj->ni", poses[:, :2, :2], landmarks["shape"].astype(int) - 1) + first_corners
    boxes = np.hstack([np.minimum(first_corners, last_corners), np.maximum(first_corners, last_corners) + 1])
    return Scenes(scene_ids, boxes * (np.bincount(scene_ids)[scene_ids, None] > 1))


def find_poses(landmarks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's scene id, and the 3×3 matrix that takes its (y, x, 1) to the scene's."""
    scene_ids, poses = np.arange(len(landmarks)), np.tile(np.eye(3, dtype=int), (len(landmarks), 1, 1))
    links = find_links(landmarks)
    steps = poses[: len(links)].copy()
    steps[:, :2, :2], steps[:, :2, 2] = ROTATIONS[links[:, 2]], links[:, 3:]
    inverse_steps = np.rint(np.linalg.inv(steps)).astype(int)
    neighbours: dict[int, list[tuple[int, np.ndarray]]] = {}
    for (first, second), step, inverse_step in zip(links[:, :2].tolist(), steps, inverse_steps, strict=True):
        neighbours.setdefault(first, []).append((second, step))
        neighbours.setdefault(second, []).append((first, inverse_step))
    for root in sorted(neighbours):
        stack = [root]
        while stack:
            for neighbour, step in neighbours.pop(image := stack.pop(), ()):
                if neighbour in neighbours:
                    scene_ids[neighbour], poses[neighbour] = root, poses[image] @ step
                    stack.append(neighbour)
    return scene_ids, poses


def find_links(landmarks: np.ndarray) -> np.ndarray:
    """Return a spanning forest of the overlapping images. Each row holds two images and their `Alignment`.

    Each of `OVERLAP_ROUND_COUNT` rounds sorts all hashes by other leading bits, so the time grows as n log n.
    """
    parents, links = np.arange(len(landmarks)), np.full((len(landmarks), 5), -1)
    rejected = np.zeros((len(landmarks), REJECTED_CACHE_SIZE), np.int32)
    keys = np.empty(np.count_nonzero(landmarks["hashes"]), np.uint64)
    index_bits = (len(landmarks) * LANDMARK_COUNT).bit_length()
    for rotation in range(0, 64, 64 // OVERLAP_ROUND_COUNT) if len(keys) else ():
        fill_sort_keys(landmarks["hashes"], rotation, index_bits, keys)
        keys.sort()
        keys &= np.uint64(2**index_bits - 1)
        link_images(landmarks, keys.view(np.int64), parents, links, rejected)
    return links[links[:, 0] >= 0]
