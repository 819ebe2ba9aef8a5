"""Kernels that compare images, by fingerprint or by landmarks, under the eight rotations and reflections of a square.

Orientations are encoded as in `fingerprint`. An outline holds the signs of 256 DCT coefficients in four 64-bit words,
one for each combination of even or odd vertical and horizontal order, followed by the four words of the transposed
image. A flip negates the coefficients of odd order, which inverts entire words.
"""

import numpy as np

from .fingerprint import MAX_REPEAT_BITS, PATCH_SIDE, RADIUS
from .jit import count_bits, inner_kernel, kernel

# (orientation, y, x): a position p in the second image is `ROTATIONS[orientation] @ p + (y, x)` in the first.
type Alignment = tuple[int, int, int]

DETAIL_SIDE = 31  # in cells
CELLS_PER_BLOCK, BLOCKS_PER_SIDE = 5, 6  # of the square blocks in which agreements of detail are counted
ORIENTATION_TOLERANCE_BITS = 12  # a symmetric outline matches in several orientations, and only the detail can decide
MIN_CELL_COUNT = 32  # with detail in both images, for their agreement to be significant

MAX_CANDIDATE_BITS = 12  # two hashes that differ in no more bits propose an alignment of their images
# Under that alignment, two landmarks at one position match if their hashes differ in fewer than `MISMATCH_BITS`, and
# each bit fewer is one point of evidence.
MISMATCH_BITS, MIN_EVIDENCE = 16, 24
PERIODIC_REPEAT_COUNT = 4  # an image with this many repeated landmarks is periodic, and its matches must be closer
MIN_MATCH_COUNT, MIN_MATCH_SHARE = 3, 0.2
SALIENT_STRENGTH = 16  # weaker landmarks can be noise, so that their lack of a match says nothing
MIN_REGION_PROBABILITY = 1e-3
NEIGHBOUR_COUNT = 8  # of each landmark in a sorted order

# The matrix that each orientation applies to (y, x), and the orientation of `ROTATIONS[a].T @ ROTATIONS[b]`.
ROTATIONS = np.array(
    [np.diag([y, x]) @ axes for axes in ([[1, 0], [0, 1]], [[0, 1], [1, 0]]) for y in (1, -1) for x in (1, -1)]
)
RELATIVE_ORIENTATIONS = np.array([[ROTATIONS.tolist().index((a.T @ b).tolist()) for b in ROTATIONS] for a in ROTATIONS])


@kernel
def _count_differing_bits(first: np.ndarray, second: np.ndarray, orientation: int) -> int:
    """Return the Hamming distance between the outline `first` and the outline `second` in this `orientation`."""
    offset, flips_x, flips_y = orientation & 4, orientation & 1, orientation >> 1 & 1
    odd_x, odd_y = count_bits(first[1] ^ second[offset + 1]), count_bits(first[2] ^ second[offset + 2])
    odd_xy = count_bits(first[3] ^ second[offset + 3])
    return (
        count_bits(first[0] ^ second[offset])
        + (64 - odd_x if flips_x else odd_x)
        + (64 - odd_y if flips_y else odd_y)
        + (64 - odd_xy if flips_x != flips_y else odd_xy)
    )


@kernel
def compute_outline_distance(first: np.ndarray, second: np.ndarray) -> int:
    """Return the minimum Hamming distance between two outlines over all orientations."""
    distance = 256
    for orientation in range(8):
        distance = min(distance, _count_differing_bits(first, second, orientation))
    return distance


@kernel
def fill_outline_keys(outlines: np.ndarray, bit_indices: np.ndarray, keys: np.ndarray) -> None:
    """Fill `keys` with 32 `bit_indices` of each outline, in the orientation that minimizes them, then its row index."""
    flip_x_mask = flip_y_mask = 0
    for bit in bit_indices:
        flip_x_mask, flip_y_mask = 2 * flip_x_mask + (bit >> 6 & 1), 2 * flip_y_mask + (bit >> 7)
    for row in range(len(outlines)):
        min_key = 2**32
        for offset in (0, 4):
            key = 0
            for bit in bit_indices:
                key = 2 * key + (np.int64(outlines[row, offset + (bit >> 6)]) >> (bit & 63) & 1)
            min_key = min(min_key, key, key ^ flip_x_mask, key ^ flip_y_mask, key ^ flip_x_mask ^ flip_y_mask)
        keys[row] = min_key << 31 | row


@kernel
def update_nearest_neighbours(
    outlines: np.ndarray, order: np.ndarray, window: int, limits: np.ndarray, nearest: np.ndarray, distances: np.ndarray
) -> None:
    """Compare each outline with the next `window` ones, and update the images' lists of nearest neighbours.

    `outlines[i]` and `limits[i]` belong to image `order[i]`. `nearest` and `distances` have one sorted row for each
    image. A neighbour is inserted if its distance is below the image's limit.
    """
    for i in range(len(order)):
        for j in range(i + 1, min(i + 1 + window, len(order))):
            distance = compute_outline_distance(outlines[i], outlines[j])
            if distance < limits[i]:
                limits[i] = _insert_neighbour(nearest[order[i]], distances[order[i]], order[j], distance)
            if distance < limits[j]:
                limits[j] = _insert_neighbour(nearest[order[j]], distances[order[j]], order[i], distance)


@kernel
def _insert_neighbour(nearest: np.ndarray, distances: np.ndarray, image: int, distance: int) -> int:
    """Insert `image` into the sorted list `nearest` unless it is present. Return the distance of the last entry."""
    for neighbour in nearest:
        if neighbour == image:
            return distances[-1]
    index = len(nearest) - 1
    while index and distances[index - 1] > distance:
        nearest[index], distances[index] = nearest[index - 1], distances[index - 1]
        index -= 1
    nearest[index], distances[index] = image, distance
    return distances[-1]


@kernel
def compare_details(outlines: np.ndarray, details: np.ndarray, nearest: np.ndarray, statistics: np.ndarray) -> None:
    """Compare each image's detail with that of its `nearest` candidates, in the orientation that agrees best.

    `details` holds three bit planes for each image: positive, negative and low-contrast cells. `statistics[row, rank]`
    receives the agreement of the signs, from −1 to 1, in the cells that have low contrast in both images and in the
    worst region; then the number of cells with opposed signs, and the number with a sign in both images.
    """
    oriented, sums = np.empty((3, DETAIL_SIDE), np.uint32), np.empty((2, BLOCKS_PER_SIDE, BLOCKS_PER_SIDE), np.int64)
    for row in range(len(nearest)):
        for rank in range(nearest.shape[1]):
            candidate = nearest[row, rank]
            if candidate < 0:
                break
            limit = compute_outline_distance(outlines[row], outlines[candidate]) + ORIENTATION_TOLERANCE_BITS
            best_balance = -np.inf
            for orientation in range(8):
                if _count_differing_bits(outlines[row], outlines[candidate], orientation) <= limit:
                    _transform_detail(details[candidate], orientation, oriented)
                    low_contrast, worst, opposed_count, cell_count = _compare_signs(details[row], oriented, sums)
                    if cell_count - 2 * opposed_count > best_balance:
                        best_balance = cell_count - 2 * opposed_count
                        statistics[row, rank, 0], statistics[row, rank, 1] = low_contrast, worst
                        statistics[row, rank, 2], statistics[row, rank, 3] = opposed_count, cell_count


@kernel
def _transform_detail(planes: np.ndarray, orientation: int, out: np.ndarray) -> None:
    """Write an image's bit `planes` in this `orientation` to `out`. A single flip swaps positive and negative cells."""
    is_negated = (orientation ^ orientation >> 1) & 1
    for plane in range(3):
        source = planes[plane ^ is_negated if plane < 2 else plane]
        for row in range(DETAIL_SIDE):
            i, line = DETAIL_SIDE - 1 - row if orientation & 2 else row, 0
            if not orientation & 5:
                line = source[i]
            for column in range(DETAIL_SIDE if orientation & 5 else 0):
                j = DETAIL_SIDE - 1 - column if orientation & 1 else column
                line |= (source[j] >> i & 1 if orientation & 4 else source[i] >> j & 1) << column
            out[plane, row] = line


@kernel
def _compare_signs(first: np.ndarray, second: np.ndarray, sums: np.ndarray) -> tuple[float, float, int, int]:
    """Return the four statistics of `compare_details`. `sums` is scratch space for each block's balance and count."""
    low_contrast_balance = low_contrast_count = opposed_count = cell_count = 0
    sums.fill(0)
    for row in range(DETAIL_SIDE):
        equal = np.uint64((first[0, row] & second[0, row]) | (first[1, row] & second[1, row]))
        opposed = np.uint64((first[0, row] & second[1, row]) | (first[1, row] & second[0, row]))
        low_contrast = np.uint64(first[2, row] & second[2, row])
        low_contrast_balance += count_bits(equal & low_contrast) - count_bits(opposed & low_contrast)
        low_contrast_count += count_bits((equal | opposed) & low_contrast)
        opposed_count += count_bits(opposed)
        cell_count += count_bits(equal | opposed)
        if row == DETAIL_SIDE // 2:  # skipping the middle row and column keeps the blocks symmetric
            continue
        block_y = (row - (row > DETAIL_SIDE // 2)) // CELLS_PER_BLOCK
        for block_x in range(BLOCKS_PER_SIDE):
            mask = np.uint64((2**CELLS_PER_BLOCK - 1) << (block_x * CELLS_PER_BLOCK + (2 * block_x >= BLOCKS_PER_SIDE)))
            sums[0, block_y, block_x] += count_bits(equal & mask) - count_bits(opposed & mask)
            sums[1, block_y, block_x] += count_bits((equal | opposed) & mask)
    worst = 1.0
    for i in range(BLOCKS_PER_SIDE - 1):
        for j in range(BLOCKS_PER_SIDE - 1):  # a region is 2×2 blocks
            balance = sums[0, i, j] + sums[0, i + 1, j] + sums[0, i, j + 1] + sums[0, i + 1, j + 1]
            count = sums[1, i, j] + sums[1, i + 1, j] + sums[1, i, j + 1] + sums[1, i + 1, j + 1]
            if count >= MIN_CELL_COUNT:
                worst = min(worst, balance / count)
    return low_contrast_balance / max(low_contrast_count, MIN_CELL_COUNT), worst, opposed_count, cell_count


@kernel
def fill_sort_keys(hashes: np.ndarray, rotation: int, index_bits: int, keys: np.ndarray) -> None:
    """Fill `keys` with each used hash, rotated left by `rotation` bits, with its flat index in the low `index_bits`."""
    left, right, shift = np.uint64(rotation), np.uint64(-rotation % 64), np.uint64(index_bits)
    count = 0
    for image in range(len(hashes)):
        for i in range(hashes.shape[1]):
            bits = hashes[image, i]
            if bits:
                leading_bits = (bits << left | bits >> right) >> shift
                keys[count] = leading_bits << shift | np.uint64(image * hashes.shape[1] + i)
                count += 1


@inner_kernel
def _find_root(parents: np.ndarray, image: int) -> int:
    while parents[image] != image:
        parents[image] = parents[parents[image]]
        image = parents[image]
    return image


@inner_kernel
def _transform_point(alignment: Alignment, y: int, x: int) -> tuple[int, int]:
    orientation, shift_y, shift_x = alignment
    matrix = ROTATIONS[orientation]
    return matrix[0, 0] * y + matrix[0, 1] * x + shift_y, matrix[1, 0] * y + matrix[1, 1] * x + shift_x


@inner_kernel
def _is_periodic(landmarks: np.void) -> bool:
    repeat_count = 0
    for i in range(len(landmarks["hashes"])):
        repeat_count += landmarks["hashes"][i] == 0 and landmarks["positions"][i, 0] > 0
    return repeat_count >= PERIODIC_REPEAT_COUNT


@inner_kernel
def _match_landmarks(first: np.void, second: np.void, alignment: Alignment, points: np.ndarray) -> None:
    """Fill `points` with the evidence of each landmark of `second`: 0 with no match, and −1 outside `first`."""
    positions = first["positions"]
    mismatch_bits = MAX_REPEAT_BITS if _is_periodic(first) or _is_periodic(second) else MISMATCH_BITS
    for j in range(len(points)):
        y, x = _transform_point(alignment, second["positions"][j, 0], second["positions"][j, 1])
        is_shared = RADIUS <= y < first["shape"][0] - RADIUS and RADIUS <= x < first["shape"][1] - RADIUS
        points[j] = 0 if is_shared and second["hashes"][j] != 0 else -1
        for i in range(len(positions) if points[j] == 0 else 0):
            is_near = (abs(positions[i, 0] - y) <= 1) & (abs(positions[i, 1] - x) <= 1)
            if is_near and RELATIVE_ORIENTATIONS[first["orientations"][i], second["orientations"][j]] == alignment[0]:
                points[j] = max(points[j], mismatch_bits - count_bits(first["hashes"][i] ^ second["hashes"][j]))


@inner_kernel
def _count_matches(points: np.ndarray) -> tuple[int, int, int]:
    """Return the evidence, the number of matches, and the number of landmarks in the shared area."""
    evidence = match_count = shared_count = 0
    for value in points:
        evidence += max(value, 0)
        match_count += value > 0
        shared_count += value >= 0
    return evidence, match_count, shared_count


@inner_kernel
def _has_disjoint_matches(positions: np.ndarray, points: np.ndarray) -> bool:
    """Return whether the patches of some two matches share no pixel. Otherwise one edge can account for all."""
    for axis in range(2):
        low, high = 2**16, 0
        for i in range(len(points)):
            if points[i] > 0:
                low, high = min(low, positions[i, axis]), max(high, positions[i, axis])
        if high - low >= PATCH_SIDE:
            return True
    return False


@inner_kernel
def _has_unmatched_region(landmarks: np.void, points: np.ndarray) -> bool:
    """Return whether some disc holds too many salient landmarks, and no match, for the matches to be spread at random.

    The images then share a ruler, a caption or a frame, and differ elsewhere.
    """
    positions, strengths, distances = landmarks["positions"], landmarks["strengths"], np.empty(len(points), np.int64)
    match_count = unmatched_count = largest_count = 0
    for i in range(len(points)):
        match_count += points[i] > 0
        if points[i] != 0 or strengths[i] < SALIENT_STRENGTH:
            continue
        unmatched_count += 1
        y, x, radius, count = np.int64(positions[i, 0]), np.int64(positions[i, 1]), 2**62, 0
        for j in range(len(points)):
            distances[j] = (positions[j, 0] - y) ** 2 + (positions[j, 1] - x) ** 2
            radius = min(radius, distances[j]) if points[j] > 0 else radius
        for j in range(len(points)):
            count += (points[j] == 0) & (strengths[j] >= SALIENT_STRENGTH) & (distances[j] < radius)
        largest_count = max(largest_count, count)
    probability = 1.0
    for drawn_count in range(largest_count):
        probability *= (unmatched_count - drawn_count) / (unmatched_count + match_count - drawn_count)
    return probability < MIN_REGION_PROBABILITY


@inner_kernel
def _is_overlap(first: np.void, second: np.void, alignment: Alignment, points: np.ndarray) -> bool:
    """Return whether the images agree throughout the area that both cover. `points` is scratch space for each."""
    _match_landmarks(first, second, alignment, points[1])
    evidence, match_count, second_count = _count_matches(points[1])
    if evidence < MIN_EVIDENCE or match_count < MIN_MATCH_COUNT:
        return False
    if evidence < 2 * MIN_EVIDENCE and not _has_disjoint_matches(second["positions"], points[1]):
        return False
    inverse = RELATIVE_ORIENTATIONS[alignment[0], 0]
    shift_y, shift_x = _transform_point((inverse, 0, 0), -alignment[1], -alignment[2])
    _match_landmarks(second, first, (inverse, shift_y, shift_x), points[0])
    if match_count < MIN_MATCH_SHARE * min(_count_matches(points[0])[2], second_count):
        return False
    return not _has_unmatched_region(first, points[0]) and not _has_unmatched_region(second, points[1])


@kernel
def link_images(
    landmarks: np.ndarray, order: np.ndarray, parents: np.ndarray, links: np.ndarray, rejected: np.ndarray
) -> None:
    """Join the scenes of images that overlap, by comparing each landmark with its neighbours in `order`.

    `order` holds flat indices of landmarks. `parents` is a union-find forest of the images. When a root is joined
    to another, its row of `links` gets the two images and their `Alignment`. `rejected` caches, for each image, hashes
    of alignments that failed, since every landmark of a watermark proposes the same ones.
    """
    landmark_count = len(landmarks[0]["hashes"])
    recent_hashes, points = np.zeros(NEIGHBOUR_COUNT, np.uint64), np.empty((2, landmark_count), np.int64)
    for rank in range(len(order)):
        second, j = divmod(order[rank], landmark_count)
        b = landmarks[second]
        for neighbour in range(max(rank - NEIGHBOUR_COUNT, 0), rank):
            if count_bits(b["hashes"][j] ^ recent_hashes[neighbour % NEIGHBOUR_COUNT]) > MAX_CANDIDATE_BITS:
                continue
            first, i = divmod(order[neighbour], landmark_count)
            first_root, second_root, a = _find_root(parents, first), _find_root(parents, second), landmarks[first]
            orientation = RELATIVE_ORIENTATIONS[a["orientations"][i], b["orientations"][j]]
            y, x = _transform_point((orientation, 0, 0), b["positions"][j, 0], b["positions"][j, 1])
            alignment = orientation, a["positions"][i, 0] - y, a["positions"][i, 1] - x
            key, slot = np.int32(hash((first, *alignment))), first % rejected.shape[1]
            if first_root == second_root or rejected[second, slot] == key:
                continue
            # Dust on a sensor matches like this too. Aligned copies are found by their fingerprints.
            is_identity = alignment == (0, 0, 0) and a["shape"][0] == b["shape"][0] and a["shape"][1] == b["shape"][1]
            if is_identity or not _is_overlap(a, b, alignment, points):
                rejected[second, slot] = key
                continue
            parents[second_root] = first_root
            for column, value in enumerate((first, second, *alignment)):
                links[second_root, column] = value
        recent_hashes[rank % NEIGHBOUR_COUNT] = b["hashes"][j]
