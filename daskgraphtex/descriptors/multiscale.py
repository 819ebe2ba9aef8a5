"""Micro-graphs over opponent colour planes and scales, with the statistics that standardised windows discard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..gpu.protocol import Gpu, ReplayableStream
from ..images.arrays import to_picture
from ..images.image import Picture, Strip, clip_levels
from ..images.volume_geometry import VolumeOrientation
from ..kernels import cpu
from ..kernels.backend import Backend, call_with_gpu_backend
from . import sections
from .base import Descriptor
from .gpu import BatchFunction, check_kernels, join_strips_for_gpu
from .micrograph import RIDGE_PENALTY, RIDGE_REFERENCE_PIXELS, WEIGHT_STATISTICS
from .planes import PlanewiseDescriptor, Pyramid
from .sections import WHOLE_IMAGE, PaddedStrip, Section, SectionContext

PLANES = ("light", "redgreen", "yellowblue")
TO_RGB = np.array([[1, 5 / 8, 1 / 4], [1, -3 / 8, 1 / 4], [1, 1 / 8, -3 / 4]], np.float32)
FROM_RGB = np.array([[1 / 4, 1 / 2, 1 / 4], [1, -1, 0], [1 / 2, 1 / 2, -1]], np.float32)
SCALE_COUNT, GRAPH_SCALE_COUNT, FOURIER_FEATURE_COUNT = 4, 2, 96
CONTRAST_UNIT, LEVEL_UNIT = 8, 64  # in grey levels, for the absolute graphs
DIFFERENCES = [f"{n}_{d}" for n in ("abs", "rms") for d in ("right", "down", "falling", "rising", "laplacian")]
CONTRAST_MEASURES = ("std", *DIFFERENCES, "skewness", "laplacian_sign")
CONTRASTS = [(scale, plane) for scale in range(SCALE_COUNT) for plane in range(3) if scale < 3 or not plane]
COVARIANCE_INDICES = np.tril_indices(12)
# Between them, these show every plane of a volume in all eight of its orientations.
VOLUME_VIEWS = [
    VolumeOrientation(axes, flips) for axes in ((0, 1, 2), (2, 1, 0)) for flips in ((), (0, 1), (0, 2), (1, 2))
]

type PassSums = tuple[FirstPassSums, SecondPassSums]


class GraphSpec(NamedTuple):
    """One micro-graph. Those of lightness keep all of M, and those of colour the five statistics of each column."""

    block: str
    scale: int
    plane: int
    neurons: int
    is_absolute: bool  # its neurons see absolute levels, and not levels relative to the picture's contrast


GRAPHS = (
    GraphSpec("fine", 0, 0, 19, is_absolute=False),
    GraphSpec("coarse", 1, 0, 19, is_absolute=False),
    GraphSpec("fine_absolute", 0, 0, 19, is_absolute=True),
    GraphSpec("coarse_absolute", 1, 0, 19, is_absolute=True),
    GraphSpec("redgreen", 0, 1, 9, is_absolute=False),
    GraphSpec("yellowblue", 0, 2, 9, is_absolute=False),
)
# Graphs of one scale and plane share its windows.
GRAPHS_BY_INPUT = {(a.scale, a.plane): [b for b in GRAPHS if (b.scale, b.plane) == (a.scale, a.plane)] for a in GRAPHS}


class Multiscale(PlanewiseDescriptor, Descriptor):
    """Micro-graphs of lightness at two scales and of two opponent colours, with colour and contrast statistics.

    It needs no pretrained weights. Every feature is an average over windows, so image size is not a feature, and
    a grey image equals its RGB copy.

    Parameters
    ----------
    invariant : average over the eight rotations by 90° and reflections, at eight times the cost.

    >>> image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    >>> original, rotated = Multiscale(invariant=True).transform([image, np.rot90(image)])
    >>> bool(np.allclose(original, rotated, atol=1e-5))
    True
    """

    kind = "multiscale"
    needs_brightness = True
    summary_blocks = ("contrast", "covariance", "colour")
    scale_counts = SCALE_COUNT, GRAPH_SCALE_COUNT
    gpu_modules = ("torch", "triton")
    min_gpu_pixels = sections.MIN_FLOAT32_PIXELS

    invariant: bool = False

    def feature_names(self) -> list[str]:
        names = [f"contrast.{PLANES[plane]}.{scale}.{name}" for scale, plane in CONTRASTS for name in CONTRAST_MEASURES]
        names += [f"covariance.{i}.{j}" for i, j in zip(*COVARIANCE_INDICES, strict=True)]
        names += [f"colour.mean.{plane}" for plane in (*PLANES, "log_red", "log_green", "log_blue")]
        names += [f"colour.wave.{i}" for i in range(FOURIER_FEATURE_COUNT)]
        for graph in GRAPHS:
            parts = [f"node{node}" for node in range(9)] if graph.plane == 0 else WEIGHT_STATISTICS
            names += [f"{graph.block}.{part}.{i}" for part in parts for i in range(graph.neurons + 1)]
        return names

    def estimate_seconds(self, pixel_count: Any) -> Any:
        return (7e-4 + 8e-8 * pixel_count) * (8 if self.invariant else 1)

    def estimate_gpu_seconds(self, pixel_count: Any) -> Any:
        return (3e-3 + 8e-10 * pixel_count) * (8 if self.invariant else 1)

    def compile(self) -> None:
        self.compute_features(*_sum_picture(None, to_picture(np.zeros((32, 32, 3), np.uint8))))

    def describe(self, picture: Picture) -> np.ndarray:
        if sections.has_sections(picture):
            return sections.describe_in_sections(self, picture)
        return self._describe_views(None, [picture])[0]

    def get_views(self, picture: Picture) -> list[Picture]:
        return list(map(picture.oriented, range(1, 9))) if self.invariant else [picture]

    def prepare_strip(self, strip: Strip) -> Strip:
        return clip_levels(strip)

    def compute_first_pass(self, section: Section) -> FirstPassSums:
        return _run_first_pass(build_pyramid(section.strips, SCALE_COUNT, cpu, section.context), cpu)

    def compute_second_pass(self, section: Section, first_sums: FirstPassSums) -> SecondPassSums:
        return _run_second_pass(build_pyramid(section.strips, GRAPH_SCALE_COUNT, cpu, section.context), first_sums, cpu)

    def get_volume_views(self) -> Sequence[VolumeOrientation]:
        return VOLUME_VIEWS if self.invariant else VOLUME_VIEWS[:1]

    def centre_planes(self, pixels: np.ndarray, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offset = _estimate_mean_colour(sample)
        return cpu.compute_colour_planes(pixels, offset), offset

    def sum_first_pass(self, pyramid: Pyramid) -> FirstPassSums:
        return _run_first_pass(pyramid, cpu)

    def sum_second_pass(self, pyramid: Pyramid, first_sums: FirstPassSums) -> SecondPassSums:
        return _run_second_pass(pyramid, first_sums, cpu)

    def compute_features(self, first_sums: FirstPassSums, second_sums: SecondPassSums) -> np.ndarray:
        cell_means, window_counts = first_sums.cells / first_sums.cells[0, 0], np.maximum(first_sums.window_counts, 1)
        covariance = cell_means[1:, 1:] - np.outer(cell_means[0, 1:], cell_means[0, 1:])
        features = [_compute_contrasts(first_sums.mean_differences), compute_matrix_log(covariance)[COVARIANCE_INDICES]]
        features += [first_sums.mean, first_sums.log_mean, second_sums.fourier_features / window_counts[1]]
        for graph in GRAPHS:
            penalty = RIDGE_PENALTY * window_counts[graph.scale] / RIDGE_REFERENCE_PIXELS
            weights = cpu.solve_output_weights(second_sums.products[graph], graph.neurons, penalty)
            features.append((weights.T if graph.plane == 0 else cpu.summarize_weights(weights)).ravel())
        return np.concatenate(features)

    def prepare_gpu(self, gpu: Gpu) -> BatchFunction:
        single_view = Multiscale()
        check_kernels(gpu, partial(single_view._describe_views, gpu.call_setup), single_view.describe_batch)
        return partial(self._describe_views, gpu.call)

    def _describe_views(self, gpu_call: Callable[..., PassSums] | None, pictures: Sequence[Picture]) -> np.ndarray:
        """Return each picture's mean features over its views, with the sums from `gpu_call` or else from the CPU."""
        sums = (map(partial(_sum_picture, gpu_call), self.get_views(picture)) for picture in pictures)
        return np.array([sections.compute_mean_features(self, view_sums) for view_sums in sums])


@dataclass(frozen=True)
class FirstPassSums:
    """The sums of the first pass. The colour planes of a grey picture have zeros, as constant planes would."""

    differences: np.ndarray  # scales × planes × the sums of `add_differences`
    cells: np.ndarray  # the sums of `add_cell_products`
    moments: np.ndarray  # scales × planes × the sums of `add_moments`
    offset: np.ndarray  # the colour that was subtracted before summing

    def __add__(self, other: FirstPassSums) -> FirstPassSums:
        sums = self.differences + other.differences, self.cells + other.cells, self.moments + other.moments
        return FirstPassSums(*sums, self.offset)

    def __mul__(self, weight: float) -> FirstPassSums:
        return FirstPassSums(weight * self.differences, weight * self.cells, weight * self.moments, self.offset)

    @property
    def window_counts(self) -> np.ndarray:
        """The number of windows at each scale."""
        return self.differences[:, 0, 0]

    @cached_property
    def mean_differences(self) -> np.ndarray:
        return self.differences / np.maximum(self.window_counts, 1)[:, None, None]

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean of each plane."""
        return self.offset + self.mean_differences[0, :, 1]

    @cached_property
    def log_mean(self) -> np.ndarray:
        """The logarithms of the mean red, green and blue."""
        return np.log(np.maximum(TO_RGB @ self.mean, 0) + cpu.LOG_OFFSET)


@dataclass(frozen=True)
class SecondPassSums:
    """The sums of the second pass."""

    products: dict[GraphSpec, np.ndarray]
    fourier_features: np.ndarray

    def __add__(self, other: SecondPassSums) -> SecondPassSums:
        products = {graph: self.products[graph] + other.products[graph] for graph in GRAPHS}
        return SecondPassSums(products, self.fourier_features + other.fourier_features)

    def __mul__(self, weight: float) -> SecondPassSums:
        products = {graph: weight * self.products[graph] for graph in GRAPHS}
        return SecondPassSums(products, weight * self.fourier_features)


def build_pyramid(
    strips: Iterable[Strip], scale_count: int, backend: Backend = cpu, context: SectionContext = WHOLE_IMAGE
) -> Iterator[tuple[int, PaddedStrip, np.ndarray]]:
    """Yield (scale, padded strip, offset) for the opponent colour planes of `strips`. Each scale halves the previous.

    The offset, an approximate mean colour, is subtracted so that float32 sums keep their precision. A grey picture has
    one plane, and a colour picture three.
    """
    padders, has_offset = [sections.StripPadder(np.float32, backend, context) for _ in range(scale_count)], False
    for strip in strips:
        if not has_offset:
            sample = strip.sample() if context.sample is None else context.sample
            offset, has_offset = _estimate_mean_colour(sample), len(sample) > 0
        planes = backend.compute_colour_planes(strip.pixels, offset)
        mask = None if strip.inside is None else backend.to_device(strip.inside)
        for scale, padder in enumerate(padders):
            if scale:
                planes, mask = backend.downsample(planes), None if mask is None else backend.downsample(mask)
            if padded := padder.push(planes, mask):
                yield scale, padded, offset
    yield from ((scale, last, offset) for scale, padder in enumerate(padders) if (last := padder.flush()))


def _estimate_mean_colour(sample: np.ndarray) -> np.ndarray:
    """Return the rounded mean of each opponent colour plane in `sample`, of shape (count, channels)."""
    mean = sample.sum(axis=0, dtype=np.float64) / max(len(sample), 1)
    return np.rint(FROM_RGB @ mean if len(mean) == 3 else mean, dtype=np.float32)


def _sum_picture(gpu_call: Callable[..., PassSums] | None, picture: Picture) -> PassSums:
    """Return the sums of both passes over `picture`: through `gpu_call`, unless it is None or the picture is tiny."""

    def read_strips() -> Iterator[Strip]:
        return map(clip_levels, picture.strips())

    if gpu_call is None or picture.size < Multiscale.min_gpu_pixels:
        return _run_passes(ReplayableStream(read_strips), picture.size, cpu)
    return gpu_call(call_with_gpu_backend, _run_passes, join_strips_for_gpu(read_strips, picture.size), picture.size)


def _run_passes(strips: Iterable[Strip], pixel_count: int, backend: Backend) -> PassSums:
    """Sum the means and variances of a picture, and then the responses that are normalised by them."""
    is_cached = pixel_count <= sections.MAX_CACHED_PIXELS or isinstance(strips, list)
    cached = list(build_pyramid(strips, SCALE_COUNT, backend)) if is_cached else None
    sums = _run_first_pass(cached or build_pyramid(strips, SCALE_COUNT, backend), backend)
    return sums, _run_second_pass(cached or build_pyramid(strips, GRAPH_SCALE_COUNT, backend), sums, backend)


def _run_first_pass(pyramid: Pyramid, backend: Backend) -> FirstPassSums:
    differences, moments = np.zeros((SCALE_COUNT, 3, cpu.DIFFERENCE_SUM_COUNT)), np.zeros((SCALE_COUNT, 3, 3, 9))
    sums = FirstPassSums(differences, np.zeros((13, 13)), moments, np.zeros(3, np.float32))
    for scale, (planes, valid), offset in pyramid:
        sums.offset[: len(offset)] = offset
        backend.add_differences(planes, valid, differences[scale])
        if graph_plane_count := sum((scale, plane) in GRAPHS_BY_INPUT for plane in range(len(planes))):
            backend.add_moments(planes[:graph_plane_count], valid, moments[scale, :graph_plane_count])
        if scale == 0:
            backend.add_cell_products(planes, valid, sums.cells)
    return sums


def _run_second_pass(pyramid: Pyramid, totals: FirstPassSums, backend: Backend) -> SecondPassSums:
    """Return the sums of the second pass over `pyramid`, given the `totals` of the whole picture's first."""
    sections.require_windows(totals.window_counts[0])
    arguments, sums = {}, SecondPassSums({}, np.zeros(FOURIER_FEATURE_COUNT))
    for key, graphs in GRAPHS_BY_INPUT.items():
        weights = np.concatenate([_scale_hidden_weights(graph, totals) for graph in graphs])
        products = cpu.allocate_products(layer_sizes := np.array([graph.neurons for graph in graphs]))
        arguments[key] = totals.moments[key], weights, layer_sizes, products
        sums.products.update(zip(graphs, products, strict=True))
    to_rgb = np.column_stack([TO_RGB, TO_RGB @ totals.offset, totals.log_mean]).astype(np.float32)
    for scale, (planes, valid), _ in pyramid:
        for plane in range(len(planes)):
            if (scale, plane) in arguments and totals.window_counts[scale]:
                backend.add_products(planes[plane], valid, *arguments[scale, plane])
        if scale == 1:
            backend.add_colour_waves(planes, valid, to_rgb, _shift_fourier_features(totals), sums.fourier_features)
    return sums


def _shift_fourier_features(totals: FirstPassSums) -> np.ndarray:
    """Return frequencies and phases for hue and relative lightness, as functions of log RGB less `totals.log_mean`."""
    frequencies, phases = _draw_fourier_features()[:, :3].astype(np.float64), _draw_fourier_features()[:, 3]
    hue_phases = frequencies[:, 1:] @ FROM_RGB[1:] @ totals.log_mean
    return np.column_stack([frequencies @ FROM_RGB, (phases + hue_phases) % 1]).astype(np.float32)


@cache
def _draw_fourier_features() -> np.ndarray:
    """Return three frequencies and a phase for each feature. `RandomState` has one stream in every NumPy release."""
    uniform = np.random.RandomState(0).uniform(size=(FOURIER_FEATURE_COUNT, 4))
    return np.column_stack([ndtri(uniform[:, :3]) * (4, 10, 10) / (2 * np.pi), uniform[:, 3]]).astype(np.float32)


@cache
def _draw_neuron_weights(graph: GraphSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Gaussian weights in three parts: the bias, that of the window's mean, and a contrast of fixed norm."""
    weights = ndtri(np.random.RandomState(1 + GRAPHS.index(graph)).uniform(size=(graph.neurons, 10)))
    level = weights[:, 1:].mean(axis=1, keepdims=True)
    contrast = weights[:, 1:] - level
    return weights[:, :1], level, 1.5 * contrast / np.linalg.norm(contrast, axis=1, keepdims=True)


def _scale_hidden_weights(graph: GraphSpec, totals: FirstPassSums) -> np.ndarray:
    """Return weights for standardised windows. Contrasts have their own unit, so that smooth textures respond too."""
    bias, level, contrast = _draw_neuron_weights(graph)
    means, mean = totals.mean_differences[graph.scale, graph.plane], totals.mean[graph.plane]
    std, gradient = max(means[2] - means[1] ** 2, 0) ** 0.5 + 0.001, (means[4] + means[5]) / 2 + 0.01
    if graph.is_absolute:
        bias, level, gradient = bias - 9 * level * (mean - 128) / LEVEL_UNIT, level * std / LEVEL_UNIT, CONTRAST_UNIT
    return np.hstack([bias, level + contrast * std / gradient])


def _compute_contrasts(mean_differences: np.ndarray) -> np.ndarray:
    """Return the `CONTRAST_MEASURES` of each of `CONTRASTS`, with the magnitudes as logarithms."""
    means = mean_differences[tuple(zip(*CONTRASTS, strict=True))]
    mean, mean_square, mean_cube = means[:, 1:4].T
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    skewness = np.arcsinh((mean_cube - 3 * mean * mean_square + 2 * mean**3) / (std + 0.1) ** 3)
    magnitudes = np.log(np.column_stack([std, means[:, 4:9], np.sqrt(means[:, 9:14])]) + 0.1)
    return np.column_stack([magnitudes, skewness, means[:, 14] / (means[:, 13] + 0.01)]).ravel()


def compute_matrix_log(covariance: np.ndarray) -> np.ndarray:
    """Return the regularised logarithm of `covariance`, whose entries are close to Gaussian, as LDA assumes."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors * np.log(np.maximum(eigenvalues, 0) + 0.02)) @ eigenvectors.T
