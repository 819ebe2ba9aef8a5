"""Slow reference implementations of the dense kernels, written from their definitions in float64."""

import numpy as np
from scipy import ndimage


def iter_windows(plane):
    """Yield y, x and the 3×3 window of each unmasked pixel. A masked neighbour takes the centre's value."""
    padded = np.pad(plane.astype(float), 1, constant_values=np.nan)
    for y, x in np.argwhere(~np.isnan(plane)):
        window = padded[y : y + 3, x : x + 3]
        yield y, x, np.where(np.isnan(window), window[1, 1], window)


def compute_contrast_sums(plane, cell_size):
    """Return the 19 sums of each cell, as (sum, row, column)."""
    sums = np.zeros((19, len(plane) // cell_size, plane.shape[1] // cell_size))
    sobel = np.outer([0.5, 1, 0.5], [-1, 0, 1])
    for y, x, window in iter_windows(plane):
        centre, pairs = window[1, 1], list(zip(window.flat[:4], window.flat[:4:-1], strict=True))  # opposite neighbours
        laplacian, gradient = window.sum() - 9 * centre, complex((sobel * window).sum(), (sobel.T * window).sum())
        curvature = complex(sum(pairs[3]) - sum(pairs[1]), (sum(pairs[0]) - sum(pairs[2])) / 2)
        sums[:, y // cell_size, x // cell_size] += [
            *(1, centre, centre**2),
            *((abs(first - centre) + abs(second - centre)) / 2 for first, second in pairs),
            *(abs(first + second - 2 * centre) for first, second in pairs),
            *(max(-laplacian, 0), max(laplacian, 0)),
            *(part for z in (gradient, curvature) for part in (abs(z) ** 2, (z * z).real, (z * z).imag)),
        ]
    return sums


def compute_contrast_features(sums, is_lightness):
    """Return 18 features of each cell for the lightness plane, and 4 for a colour plane."""
    means = sums / np.maximum(sums[0], 1)
    moments = [means[1], np.log2(np.maximum(means[2] - means[1] ** 2, 0) + 0.25)]
    if not is_lightness:
        return np.array([*moments, np.log2(means[3:7].sum(axis=0) + 1), np.log2(means[7:11].sum(axis=0) + 1)])
    tensor_features = []
    for energy, real, imaginary in (means[16:19], means[13:16]):
        tensor_features += [np.log2(energy + 1), np.hypot(np.hypot(real, imaginary) / (energy + 1), 0.01)]
    return np.array([*moments, *np.log2(means[3:13] + 0.25), *tensor_features, *(means[14:16] / (means[13] + 1))])


def compute_graph_weights(plane, cell_size, encoder, ridge_penalty):
    """Return the weights of a ridge regression of the vertex degrees on the hidden layer, within each cell."""
    weights = np.zeros(((len(encoder) + 1) * 9, len(plane) // cell_size, plane.shape[1] // cell_size))
    windows_by_cell = {}
    for y, x, window in iter_windows(plane):
        windows_by_cell.setdefault((y // cell_size, x // cell_size), []).append(window.ravel())
    for cell, cell_windows in windows_by_cell.items():
        windows = np.array(cell_windows)
        activations = 1 / (1 + 2.0 ** (encoder[:, 0] + windows @ encoder[:, 1:].T)) - 0.5
        hidden = np.column_stack([np.ones(len(windows)), activations])
        degrees = (windows[:, :, None] > windows[:, None, :]).sum(axis=2)
        gram = hidden.T @ hidden + ridge_penalty * len(windows) * np.eye(hidden.shape[1])
        weights[:, *cell] = np.linalg.solve(gram, hidden.T @ degrees).ravel()
    return weights


def blur_grid(grid):
    """Apply the 3×3 binomial filter to each channel, with zeros beyond the edges."""
    return ndimage.correlate(grid.astype(float), np.outer([1, 2, 1], [1, 2, 1])[None] / 16, mode="constant")


def upsample_to_finest_level(grids):
    """Return (feature, cell) for the cells of level 0."""
    upsampled = []
    for level, values in grids:
        for _ in range(level):
            values = ndimage.zoom(values.astype(float), (1, 2, 2), order=1, mode="nearest", grid_mode=True)
        upsampled.append(values.reshape(len(values), -1))
    return np.concatenate(upsampled)


def compute_pixel_probabilities(probabilities, planes, cell_size):
    """Return each pixel's probability of each class that is the top class in one of the 5×5 cells around it."""
    top_classes, result = probabilities.argmax(axis=0), np.zeros((len(probabilities), *planes.shape[1:]))
    blocks = planes.reshape(len(planes), len(top_classes), cell_size, -1, cell_size).astype(float)
    for y, x in np.argwhere(~np.isnan(planes[0])):
        pixel_cell = y // cell_size, x // cell_size
        neighbours = [
            cell for cell in np.ndindex(top_classes.shape) if np.abs(np.subtract(cell, pixel_cell)).max() <= 2
        ]
        candidates, weights = list({top_classes[cell] for cell in neighbours}), np.zeros(top_classes.shape)
        for row, column in neighbours:
            block = blocks[:, row, :, column].reshape(len(planes), -1)
            if (block := block[:, ~np.isnan(block[0])]).size:
                variance = 4 + block.var(axis=1).sum()
                squared_error = ((planes[:, y, x] - block.mean(axis=1)) ** 2).sum()
                distance = np.hypot((y + 0.5) / cell_size - row - 0.5, (x + 0.5) / cell_size - column - 0.5)
                likelihood = 1 / variance**0.5 / (1 + squared_error / variance / 3) ** 2
                weights[row, column] = np.exp(-((distance / 0.8) ** 2) / 2) * likelihood
        votes = (probabilities * weights).sum(axis=(1, 2)) / weights.sum()
        result[candidates, y, x] = (votes if len(candidates) > 1 else probabilities[:, *pixel_cell])[candidates]
    return result


def interpolate_cells(grid, cell_side, rows, columns):
    """Return each channel of `grid` at the pixels, bilinear between the cells' centres and constant beyond them."""
    coordinates = (np.array([rows, columns]) + 0.5) / cell_side - 0.5
    return np.array([ndimage.map_coordinates(cells, coordinates, float, order=1, mode="nearest") for cells in grid])


def compute_derivatives(plane, step, y, x):
    """Return the Laplacian, the gradient's norm and the Hessian's anisotropy of one dilated 3×3 window."""
    padded = np.pad(plane.astype(float), step, constant_values=np.nan)
    window = np.nan_to_num(padded[y::step, x::step][:3, :3] - plane[y, x])
    sobel, second = np.outer([0.5, 1, 0.5], [-1, 0, 1]), np.outer([0, 1, 0], [1, -2, 1])
    filters = np.outer([0.5, 1, 0.5], [1, 2, 1]) * [[1, 1, 1], [1, 0, 1], [1, 1, 1]], sobel, sobel.T, second - second.T
    laplacian, dx, dy, axial = ((window * weights).sum() for weights in filters)
    return laplacian, np.hypot(dx, dy), np.hypot(axial, (window * np.outer([-1, 0, 1], [-0.5, 0, 0.5])).sum())
