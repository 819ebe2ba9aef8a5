"""Slow reference implementations of the descriptors, in float64, written from their definitions."""

from fractions import Fraction

import numpy as np
from PIL import Image

from daskgraphtex.descriptors import multiscale


def generate_hidden_weights(neuron_count):
    length = 10 * neuron_count
    values = np.empty(length, np.float32)
    values[0] = length + 1
    for n in range(1, length):
        product = np.float32(length + 2) * values[n - 1]
        values[n] = np.float32(product + np.float32(length + 3)) % np.float32(length**2)
    values = values.astype(float)
    return ((values - values.mean()) / values.std(ddof=1)).reshape(neuron_count, 10)


def extract_windows(image):
    """Return the edge-padded 3×3 window of each pixel, with shape (9, pixels)."""
    height, width = image.shape
    padded = np.pad(image, 1, mode="edge")
    return np.array([padded[i : i + height, j : j + width].ravel() for i in range(3) for j in range(3)])


def extract_valid_windows(grey, mask):
    x = extract_windows(grey.astype(float))
    return x if mask is None else x[:, extract_windows(mask).all(axis=0)]


def solve_output_weights(grey, networks, ridge=None, mask=None):
    return fit_output_weights(extract_valid_windows(grey, mask), networks, ridge)


def fit_output_weights(x, networks, ridge=None):
    """Yield the output weights M of the windows `x`, for each matrix of hidden weights in `networks`."""
    window_count = x.shape[1]
    y = (x[:, None] > x[None, :]).sum(axis=1).astype(float)
    std = x.std(axis=1, ddof=1, keepdims=True) if window_count > 1 else 0
    x = (x - x.mean(axis=1, keepdims=True)) / (std + 0.001)
    bias = -np.ones((1, window_count))
    for hidden_weights in networks:
        with np.errstate(over="ignore"):
            z = np.vstack([bias, 1 / (1 + np.exp(-hidden_weights @ np.vstack([bias, x])))])
        penalty = 1000 * window_count / 128**2 if ridge is None else ridge
        yield np.linalg.solve(z @ z.T + penalty * np.eye(len(z)), z @ y.T).T


def compute_micrograph(image, neurons=(39, 49), scale_ridge=True, mask=None):
    grey = np.asarray(Image.fromarray(image).convert("L")) if image.ndim == 3 else image
    weights = solve_output_weights(grey, map(generate_hidden_weights, neurons), None if scale_ridge else 1000, mask)
    return np.concatenate([summarize_weights(m) for m in weights])


def summarize_weights(m):
    mean, std = m.mean(axis=0), m.std(axis=0, ddof=1)
    divisor = np.where(std > 1e-12 * abs(mean), std, np.inf)
    skewness, kurtosis = (((m - mean) ** power).mean(axis=0) / divisor**power for power in (3, 4))
    return np.concatenate([mean, std, skewness, kurtosis, (m**2).sum(axis=0)])


def compute_visibility_degrees(series, graph, distance):
    y = [Fraction(float(value)) for value in series]
    adjacency = np.zeros((len(y), len(y)))
    for i in range(len(y)):
        for j in range(i + 1, len(y)):
            slope = (y[j] - y[i]) / (j - i)
            if graph == "horizontal":
                is_visible = all(y[k] < min(y[i], y[j]) for k in range(i + 1, j))
            else:
                is_visible = all(y[k] < y[i] + slope * (k - i) for k in range(i + 1, j))
            if is_visible:
                adjacency[i, j] = adjacency[j, i] = abs(np.arctan(float(slope))) if graph == "weighted" else 1
    return np.linalg.matrix_power(adjacency, distance) @ np.ones(len(y))


def compute_multiscale(image, mask=None):
    """Return the features of `Multiscale()`. Only its constant tables and fixed random draws come from the package."""
    return summarize_pyramid(extract_pyramid_windows(image, mask))


def extract_pyramid_windows(image, mask):
    """Return the valid windows of each scale and opponent colour plane."""
    rgb = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)).astype(float)
    planes = [np.moveaxis(rgb @ multiscale.FROM_RGB.T.astype(float), 2, 0)]
    masks = [np.ones(image.shape[:2], bool) if mask is None else mask]
    for _ in range(3):
        padding = [(0, side % 2) for side in masks[-1].shape]
        padded, mask = np.pad(planes[-1], [(0, 0), *padding], mode="edge"), np.pad(masks[-1], padding, mode="edge")
        planes.append(padded.reshape(3, len(mask) // 2, 2, -1, 2).mean(axis=(2, 4)))
        masks.append(mask.reshape(len(mask) // 2, 2, -1, 2).all(axis=(1, 3)))
    return {
        (scale, plane): extract_valid_windows(planes[scale][plane], masks[scale])
        for scale in range(4)
        for plane in range(3)
    }


def summarize_pyramid(x):
    features = []
    for key in multiscale.CONTRASTS:
        centre = x[key][4]
        differences = [x[key][k] - centre for k in (5, 7, 8, 6)] + [x[key][[1, 3, 5, 7]].sum(axis=0) - 4 * centre]
        magnitudes = [
            centre.std(),
            *(abs(d).mean() for d in differences),
            *(np.sqrt((d**2).mean()) for d in differences),
        ]
        skewness = np.arcsinh(((centre - centre.mean()) ** 3).mean() / (centre.std() + 0.1) ** 3)
        sign = (differences[4] * abs(differences[4])).mean() / ((differences[4] ** 2).mean() + 0.01)
        features += [np.log(np.add(magnitudes, 0.1)), [skewness, sign]]
    cells = np.concatenate([x[0, plane][[4, 5, 7, 8]] for plane in range(3)])
    axes, variances, _ = np.linalg.svd(np.cov(cells, bias=True) + 0.02 * np.eye(12))
    features.append((axes @ np.diag(np.log(variances)) @ axes.T)[np.tril_indices(12)])

    to_rgb = np.linalg.inv(multiscale.FROM_RGB.astype(float))
    mean = np.array([x[0, plane][4].mean() for plane in range(3)])
    log_mean = np.log(to_rgb @ mean + 4)
    points = multiscale.FROM_RGB @ np.log(to_rgb @ [x[1, plane][4] for plane in range(3)] + 4)
    points[0] -= multiscale.FROM_RGB[0] @ log_mean
    cycles = multiscale._draw_fourier_features()[:, :3] @ points + multiscale._draw_fourier_features()[:, 3:]
    features += [mean, log_mean, (2 * (1 - 4 * (cycles - np.rint(cycles)) ** 2) ** 2 - 1).mean(axis=1)]

    for graph in multiscale.GRAPHS:
        windows, (bias, level, contrast) = x[graph.scale, graph.plane], multiscale._draw_neuron_weights(graph)
        std, gradient = windows[4].std() + 0.001, abs(windows[[5, 7]] - windows[4]).mean() + 0.01
        hidden = np.hstack([bias, level + contrast * std / gradient])
        if graph.is_absolute:
            hidden = np.hstack([bias - 9 * level * (mean[0] - 128) / 64, (level / 64 + contrast / 8) * std])
        (m,) = fit_output_weights(windows, [hidden])
        features.append(summarize_weights(m) if graph.plane else m.ravel())
    return np.concatenate(features)
