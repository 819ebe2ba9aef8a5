"""The `structure` descriptor from its definition, in float64. Directions are complex numbers."""

import numpy as np
from scipy.ndimage import correlate, correlate1d, minimum_filter

from daskgraphtex.descriptors import structure

SCHARR = np.array([[-3, 0, 3], [-10, 0, 10], [-3, 0, 3]]) / 32
LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 12
SADDLES = np.array([[0, -1, 0], [1, 0, 1], [0, -1, 0]]) / 2, np.array([[1, 0, -1], [0, 0, 0], [-1, 0, 1]]) / 4


def downsample(plane):
    for axis in (0, 1):
        taps = [0, 2, 4, 2, 0] if plane.shape[axis] % 2 else [0, 1, 3, 3, 1]
        plane = correlate1d(plane, np.divide(taps, 8), axis, mode="nearest")
        plane = plane.take(range(0, plane.shape[axis], 2), axis)
    return plane


def apply_filter(plane, real, imaginary=0 * SCHARR):
    return correlate(plane, real, mode="nearest") + 1j * correlate(plane, imaginary, mode="nearest")


def compute_responses(light, *colours):
    gradient, spot = apply_filter(light, SCHARR, SCHARR.T), apply_filter(light, LAPLACIAN).real
    edge, saddle = abs(gradient), apply_filter(light, *SADDLES)
    unit, spot_ratio = gradient / (edge + 0.01), spot / (abs(spot) + abs(saddle) + 0.01)
    aligned_saddle = saddle * np.conj(edge * unit**2) / (edge + 0.01)
    maps = {"edge": edge, "axis": edge * unit**2, "cross": edge * unit**4, "spot": abs(spot), "bright": -spot}
    maps |= {"saddle": abs(saddle), "line": spot_ratio * saddle, "ridge": -spot_ratio * abs(saddle)}
    maps |= {"bend": aligned_saddle.real, "twist": abs(aligned_saddle.imag)}
    for i, plane in enumerate(colours):
        colour_gradient, blob = apply_filter(plane, SCHARR, SCHARR.T), apply_filter(plane, LAPLACIAN).real
        maps |= {f"edge{i}": abs(colour_gradient), f"along{i}": (colour_gradient * np.conj(unit)).real}
        maps |= {f"spot{i}": abs(blob), f"sign{i}": blob}
    return maps


def compute_invariants(maps):
    """Return the log contrast, the shape invariants and the colour invariants."""
    total, edge, saddle = maps["edge"] + maps["spot"] + maps["saddle"] + 0.3, maps["edge"] + 0.15, maps["saddle"] + 0.1
    bright = maps["bright"] / total
    shapes = [
        8 * maps["edge"] / total - 3.5,
        4 * abs(maps["axis"]) / edge - 1.8,
        4 * abs(maps["cross"]) / edge - 1.3,
        12 * (maps["spot"] - maps["saddle"]) / total,
        8 * bright,
        7 * abs(maps["line"]) / saddle - 1.5,
        6 * maps["ridge"] / saddle - 12 * bright,
        4 * maps["bend"] / saddle + 6 * bright,
        6 * maps["twist"] / saddle - 2.7,
    ]
    colours = []
    for i in range(2):
        colour_total = maps[f"edge{i}"] + maps[f"spot{i}"] + 0.1
        colours += [6 * colour_total / (colour_total + 0.3 * total) - 2.5, 3 * maps[f"along{i}"] / colour_total]
        colours += [6 * maps[f"spot{i}"] / colour_total - 2.2, 4 * maps[f"sign{i}"] / colour_total]
    return np.log(total), shapes, colours


def compute_agreement(fine, coarse, key):
    return 4 * (fine[key] * np.conj(coarse[key])).real / ((fine["edge"] + 0.15) * (coarse["edge"] + 0.15))


def summarize_measures(measures, block, scale):
    values, vectors = np.linalg.eigh(np.cov(measures, bias=True))
    logarithm = (vectors @ np.diag(np.log(values + 0.02)) @ vectors.T)[np.tril_indices(len(measures))]
    weights, thresholds = structure._draw_neurons(block, scale)
    activations = np.sqrt(np.maximum(weights @ measures - thresholds[:, None], 0).mean(axis=1))
    moments = [*np.mean(measures, axis=1), *np.sqrt(np.var(measures, axis=1) + 0.01)]
    return moments + [*logarithm] * (scale < 2) + [*activations] * (scale < 3)


def compute_structure(image, mask):
    coverage, pyramid, global_means, shape_block, colour_block = mask.astype(float), [], [], [], []
    red, green, blue = np.broadcast_to(np.atleast_3d(image), (*mask.shape, 3)).transpose(2, 0, 1) * coverage
    for scale in range(5):
        valid = minimum_filter(coverage > 0.5, 3, mode="nearest").astype(float)
        responses = compute_responses((red + 2 * green + blue) / 4, red - green, (red + green) / 2 - blue)
        pyramid.append({key: plane * valid for key, plane in responses.items()} | {"weight": valid})
        pyramid = [{key: downsample(plane) for key, plane in maps.items()} for maps in pyramid]
        red, green, blue = (downsample(p * coverage) / downsample(coverage).clip(1e-9) for p in (red, green, blue))
        coverage, weight = downsample(coverage), pyramid[-1]["weight"]
        is_kept = weight > weight.max() / 2
        global_means.append({key: plane.sum() / weight.sum() for key, plane in pyramid[-1].items()})
        *finer_scales, current = (
            {key: plane[is_kept] / maps["weight"][is_kept] for key, plane in maps.items()} for maps in pyramid[-3:]
        )
        r, g, b = (np.log(plane[is_kept] + 4) for plane in (red, green, blue))
        (contrast, shapes, colours), light = compute_invariants(current), (r + 2 * g + b) / 4
        measures = [5 * (light - light.mean()), 2 * (contrast - contrast.mean()), *shapes]
        for finer in finer_scales:
            finer_contrast, finer_shapes, _ = compute_invariants(finer)
            measures += [3 * (finer_contrast - contrast), *(1.3 * finer_shapes[i] for i in (0, 1, 2, 3, 5, 6))]
            measures.append(compute_agreement(finer, current, "axis"))
        shape_block += summarize_measures(measures, "shape", scale)
        levels = [3.5 * (light - 4.5), 10 * (r - g), 10 * ((r + g) / 2 - b), 1.2 * (contrast - 2)]
        colour_block += summarize_measures([*levels, *colours, *shapes[:2]], "colour", scale)
    contrasts, shapes, colours = map(np.array, zip(*map(compute_invariants, global_means), strict=True))
    pairs = [(global_means[i], global_means[j]) for i in range(5) for j in range(i + 1, 5)]
    agreements = [compute_agreement(*pair, key) for key in ("axis", "cross") for pair in pairs]
    return np.concatenate([shape_block, shapes.T.ravel(), agreements, colour_block, contrasts, colours.T.ravel()])
