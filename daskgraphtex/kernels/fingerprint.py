"""Kernels that summarize one image for duplicate and overlap detection: its luma, thumbnail and landmarks.

An orientation is an integer: 4 for a transposition, plus 2 for a subsequent vertical flip, plus 1 for a subsequent
horizontal flip. A landmark's orientation takes its patch to the canonical pose in which it is hashed.
"""

import numpy as np

from .jit import count_bits, fastmath_kernel, inner_kernel, kernel

RADIUS = 8  # of a landmark's patch, in pixels
PATCH_SIDE = 2 * RADIUS + 1
HESSIAN_STEP = 3
MIN_RESPONSE = 2**-20  # rounding noise in flat areas stays below it

ORDER_COUNT = 10
COSINES = np.cos(np.pi / PATCH_SIDE * np.outer(np.arange(ORDER_COUNT), np.arange(PATCH_SIDE) + 0.5)).astype(np.float32)
# The 64 lowest DCT coefficients after the first 6, which fix the pose or follow from the patch being centred on a blob.
HASHED_ORDERS: np.ndarray = np.array(
    sorted(np.ndindex(ORDER_COUNT, ORDER_COUNT), key=lambda order: np.hypot(*order))[6:70]
)

MAX_REPEAT_BITS = 10  # two hashes of one image that differ in no more bits belong to a periodic pattern


@kernel
def compute_luma(rgb: np.ndarray) -> np.ndarray:
    """Return the luma of flat, interleaved uint8 `rgb`, with the weights and rounding of Pillow's `convert("L")`."""
    grey = np.empty(len(rgb) // 3, np.uint8)
    for i in range(len(grey)):
        red, green, blue = rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2]
        grey[i] = (19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16
    return grey


@kernel
def add_cell_means(
    strip: np.ndarray, channel_count: int, top: int, height: int, cells: np.ndarray
) -> tuple[bool, float]:
    """Add the contribution of `strip` to the square thumbnail `cells`, weighting each pixel by its area in each cell.

    `strip` has shape (rows, width · channel_count), and starts at row `top` of an image of `height` rows. Return
    whether it has colour, and its contribution to the image's mean.
    """
    side, width, has_colour, total = len(cells), strip.shape[1] // channel_count, False, 0.0
    line, prefix_sums = np.empty(strip.shape[1]), np.empty(width)
    # Coordinates are multiplied by `side`, so that the edges of both pixels and cells are integers.
    edge_columns, edge_fractions = np.empty(side + 1, np.intp), np.empty(side + 1)
    for cell_x in range(side + 1):
        edge_columns[cell_x] = min(cell_x * width // side, width - 1)
        edge_fractions[cell_x] = cell_x * width / side - edge_columns[cell_x]
    for cell_y in range(top * side // height, -(-(top + len(strip)) * side // height)):
        start, stop = cell_y * height, (cell_y + 1) * height
        for i in range(len(line)):
            line[i] = 0
        for row in range(max(start // side, top), min(-(-stop // side), top + len(strip))):
            weight, values = (min(stop, (row + 1) * side) - max(start, row * side)) / height, strip[row - top]
            for i in range(len(line)):
                line[i] += weight * values[i]
        for i in range(width if channel_count == 3 else 0):
            red, green, blue = line[3 * i], line[3 * i + 1], line[3 * i + 2]
            has_colour |= (red != green) | (blue != green)
            line[i] = green + 0.299 * (red - green) + 0.114 * (blue - green)
        line_sum = 0.0
        for i in range(width):
            prefix_sums[i] = line_sum
            line_sum += line[i]
        left_sum, scale = 0.0, side / width
        for cell_x in range(side):
            column = edge_columns[cell_x + 1]
            right_sum = prefix_sums[column] + edge_fractions[cell_x + 1] * line[column]
            cells[cell_y, cell_x] += (right_sum - left_sum) * scale
            left_sum = right_sum
        total += line_sum / (width * side)
    return has_colour, total


@inner_kernel
def _compute_response(grey: np.ndarray) -> np.ndarray:
    """Return the absolute determinant of the Hessian of `grey` after a 5×5 binomial filter, which ignores edges.

    The image is filtered as one flat array, in long loops that vectorize. Entry (y · width + x) belongs to pixel
    (y + RADIUS − 1, x + RADIUS − 1), and means nothing if that is closer than RADIUS − 1 to the border.
    """
    width, two, four, six = grey.shape[1], np.float32(2), np.float32(4), np.float32(6)
    values = grey.ravel()
    for stride in (width, 1):
        a, b, c, d, e = values, values[stride:], values[2 * stride :], values[3 * stride :], values[4 * stride :]
        values = np.empty(len(e), np.float32)
        for i in range(len(values)):
            values[i] = (a[i] + e[i]) + four * (b[i] + d[i]) + six * c[i]
    step = HESSIAN_STEP
    above = values[(RADIUS - 3 - step) * (width + 1) :]
    middle, below = above[step * width :], above[2 * step * width :]
    response = np.empty(grey.size - 2 * (RADIUS - 1) * (width + 1), np.float32)
    for i in range(len(response)):
        xx = (middle[i] + middle[i + 2 * step]) - two * middle[i + step]
        yy = (above[i + step] + below[i + step]) - two * middle[i + step]
        xy = ((above[i] + below[i + 2 * step]) - (above[i + 2 * step] + below[i])) * np.float32(0.25)
        response[i] = abs(xx * yy - xy * xy) * np.float32(2**-16)
    return response


@inner_kernel
def _keep_peaks(response: np.ndarray, width: int) -> np.ndarray:
    """Return the flat `response` without its border, and with 0 wherever one of the 8 neighbours is greater."""
    middle, below = response[width:], response[2 * width :]
    peaks = np.empty(len(below) - 2, np.float32)
    for i in range(len(peaks)):
        value = middle[i + 1]
        is_peak = (value >= middle[i]) & (value >= middle[i + 2])
        for offset in range(3):
            is_peak &= (value >= response[i + offset]) & (value >= below[i + offset])
        peaks[i] = value if is_peak else np.float32(0)
    return peaks


@kernel
def update_candidates(
    grey: np.ndarray, top: int, height: int, responses: np.ndarray, positions: np.ndarray, patches: np.ndarray
) -> None:
    """Keep the strongest local maximum of the response in each cell of a square grid over the image.

    `grey` holds rows from row `top` of an image of `height` rows, with NaN outside its mask. `responses`, `positions`
    and `patches` have one entry for each cell, and are updated in place.
    """
    side, width = len(responses), grey.shape[1]
    inner_height, inner_width, row_count = height - 2 * RADIUS, width - 2 * RADIUS, len(grey) - 2 * RADIUS
    if row_count < 1:
        return
    # Positive floats have the order of their bits, so one integer maximum finds a peak and, in the low bits, its row.
    peaks, best = _keep_peaks(_compute_response(grey), width).view(np.int32), np.zeros(inner_width, np.int64)
    for y in range(row_count):
        line, i = peaks[y * width :], (top + y) * side // inner_height
        for x in range(inner_width):
            best[x] = max(best[x], np.int64(line[x]) << 32 | y)
        if y + 1 < row_count and (top + y + 1) * side // inner_height == i:
            continue
        for j in range(side):
            for x in range(j * inner_width // side, (j + 1) * inner_width // side):
                value = np.int32(best[x] >> 32).view(np.float32)
                if value > responses[i, j]:
                    responses[i, j] = value
                    positions[i, j, 0], positions[i, j, 1] = top + (best[x] & 0xFFFFFFFF) + RADIUS, x + RADIUS
                best[x] = 0
    for i in range(side):
        for j in range(side):
            y, x = positions[i, j, 0] - RADIUS - top, positions[i, j, 1] - RADIUS
            for row in range(PATCH_SIDE if y >= 0 else 0):
                for column in range(PATCH_SIDE):
                    patches[i, j, row, column] = grey[np.uint64(y + row), np.uint64(x) + np.uint64(column)]


@inner_kernel
def _compute_suppression_radii(responses: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return each candidate's squared distance from the nearest stronger one, or −1 for an empty cell."""
    count, infinity = len(responses), np.float32(np.inf)
    radii, ys, xs = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for i in range(count):
        radii[i], ys[i], xs[i] = infinity if responses[i] > MIN_RESPONSE else -1, positions[i, 0], positions[i, 1]
    for other in range(count):
        response, y, x = responses[other], ys[other], xs[other]
        for i in range(count):
            distance = (ys[i] - y) * (ys[i] - y) + (xs[i] - x) * (xs[i] - x)
            radii[i] = min(radii[i], distance + (np.float32(0) if response > responses[i] else infinity))
    return radii


@fastmath_kernel
def _transform_patch(patch: np.ndarray, partial: np.ndarray, coefficients: np.ndarray) -> None:
    """Fill `coefficients` with the two-dimensional DCT of `patch`. `partial` is scratch space for its first pass."""
    for y in range(PATCH_SIDE):
        for v in range(ORDER_COUNT):
            total = np.float32(0)
            for x in range(PATCH_SIDE):
                total += COSINES[v, x] * patch[y, x]
            partial[v, y] = total
    for u in range(ORDER_COUNT):
        for v in range(ORDER_COUNT):
            total = np.float32(0)
            for y in range(PATCH_SIDE):
                total += COSINES[u, y] * partial[v, y]
            coefficients[u, v] = total


@inner_kernel
def _hash_coefficients(coefficients: np.ndarray) -> tuple[np.uint64, int]:
    """Return the signs of a patch's DCT `coefficients` in canonical pose, and its orientation. NaN gives the hash 0.

    In that pose the first vertical coefficient is at least the first horizontal one, and neither is negative.
    """
    is_transposed = abs(coefficients[1, 0]) < abs(coefficients[0, 1])
    matrix = coefficients.T if is_transposed else coefficients
    flips_y, flips_x, bits = matrix[1, 0] < 0, matrix[0, 1] < 0, np.uint64(0)
    for bit in range(64):
        u, v = HASHED_ORDERS[bit, 0], HASHED_ORDERS[bit, 1]
        is_negated = ((u & flips_y) ^ (v & flips_x)) == 1  # a flip negates the coefficients of odd order
        bits |= np.uint64((-matrix[u, v] if is_negated else matrix[u, v]) > 0) << np.uint64(bit)
    return bits, 4 * is_transposed + 2 * flips_y + flips_x


@kernel
def select_landmarks(responses: np.ndarray, positions: np.ndarray, patches: np.ndarray, records: np.ndarray) -> None:
    """Fill the only one of `records` with the candidates that lie farthest from any stronger one.

    That spreads them over the image. A hash is 0 if its patch has masked pixels, or if it resembles another patch.
    """
    record, radii = records[0], _compute_suppression_radii(responses, positions)
    partial = np.empty((ORDER_COUNT, PATCH_SIDE), np.float32)
    coefficients = np.empty((ORDER_COUNT, ORDER_COUNT), np.float32)
    hashes = np.zeros(len(record["hashes"]), np.uint64)
    for i in range(len(hashes)):
        best = 0
        for candidate in range(len(radii)):
            best = candidate if radii[candidate] > radii[best] else best
        if radii[best] < 0:
            break
        radii[best] = -1
        _transform_patch(patches[best], partial, coefficients)
        hashes[i], record["orientations"][i] = _hash_coefficients(coefficients)
        record["hashes"][i], record["strengths"][i] = hashes[i], min(4 * np.log2(1 + responses[best]), 255)
        record["positions"][i, 0], record["positions"][i, 1] = positions[best, 0], positions[best, 1]
        for j in range(i):
            if count_bits(hashes[i] ^ hashes[j]) <= MAX_REPEAT_BITS:
                record["hashes"][i] = record["hashes"][j] = 0
