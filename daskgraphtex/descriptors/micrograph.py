"""The micro-graph descriptor of Fares, Guerra and Ribas. Its two passes are written once, against `Backend`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ..config.settings import DistinctValues
from ..gpu.protocol import MAX_CALL_BYTES, Gpu, ReplayableStream
from ..images.arrays import to_picture
from ..images.image import Picture, Strip
from ..kernels import cpu
from ..kernels.backend import Backend, DeviceArray, call_with_gpu_backend
from . import sections
from .base import Descriptor
from .gpu import BatchFunction, check_kernels, join_strips_for_gpu
from .planes import PlanewiseDescriptor, Pyramid
from .sections import WHOLE_IMAGE, PaddedStrip, Section, SectionContext

RIDGE_PENALTY, RIDGE_REFERENCE_PIXELS = 1000.0, 128 * 128
WEIGHT_STATISTICS = ("mean", "std", "skewness", "kurtosis", "energy")


class Micrograph(PlanewiseDescriptor, Descriptor):
    """Statistics of a random network that predicts each 3×3 window's ranks from its grey levels.

    With X the standardised windows and Y how many pixels of its window each pixel exceeds,
    Z = [−1; sigmoid(W·[−1; X])] and M = Y·Zᵀ·(Z·Zᵀ + λI)⁻¹. Each block holds five statistics of each
    column of M. Fares, Guerra and Ribas, VISAPP 2025, doi:10.5220/0013315500003912.

    Parameters
    ----------
    neurons : the sizes Q of the hidden layers; each gives a block of 5(Q + 1) features.
    scale_ridge : λ = 1000·N/128² for N windows, so that image size is not a feature. If false, λ = 1000.

    >>> image = np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint8)
    >>> Micrograph(neurons=(39, 49)).transform([image]).shape
    (1, 450)
    """

    kind = "micrograph"
    sees_colour = False
    gpu_batch_size, gpu_modules = 16, ("torch", "triton")
    min_gpu_pixels = sections.MIN_FLOAT32_PIXELS

    neurons: DistinctValues[Annotated[int, Field(ge=1, le=1000)]] = (39, 49)
    scale_ridge: bool = True

    def feature_names(self) -> list[str]:
        return [f"Q{q}.{name}.{i}" for q in self.neurons for name in WEIGHT_STATISTICS for i in range(q + 1)]

    def estimate_seconds(self, pixel_count: Any) -> Any:
        return 3e-4 + 2e-11 * sum((q + 40) ** 2 / 4 for q in self.neurons) * pixel_count

    def estimate_gpu_seconds(self, pixel_count: Any) -> Any:
        return 3e-4 + 1e-10 * (1 + sum((q // 64 + 1) ** 2 for q in self.neurons)) * pixel_count

    def compile(self) -> None:
        for side in (1, 32):  # float64 and float32
            self.describe(to_picture(np.zeros((side, side, 3), np.uint8)))

    def describe(self, picture: Picture) -> np.ndarray:
        if sections.has_sections(picture):
            return sections.describe_in_sections(self, picture)
        strips = ReplayableStream(partial(self._read_grey_strips, picture))
        return self.compute_features(*_compute_sums(strips, [], picture.size, self.neurons, cpu))

    def prepare_strip(self, strip: Strip) -> Strip:
        return Strip(strip.grey()[..., None], strip.inside)

    def compute_first_pass(self, section: Section) -> np.ndarray:
        return _sum_moments(_pad_centred_strips([section.strips], np.float32, cpu, section.context), 1, cpu)

    def compute_second_pass(self, section: Section, first_sums: np.ndarray) -> np.ndarray:
        strips = _pad_centred_strips([section.strips], np.float32, cpu, section.context)
        return _sum_products(strips, first_sums, self.neurons, cpu)

    def centre_planes(self, pixels: np.ndarray, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        median = _find_medians(sample.T)
        return cpu.stack_centred_planes([pixels[..., 0]], median), median

    def sum_first_pass(self, pyramid: Pyramid) -> np.ndarray:
        return _sum_moments((strip for _, strip, _ in pyramid), 1, cpu)

    def sum_second_pass(self, pyramid: Pyramid, first_sums: np.ndarray) -> np.ndarray:
        return _sum_products((strip for _, strip, _ in pyramid), first_sums, self.neurons, cpu)

    def compute_features(self, first_sums: np.ndarray, second_sums: np.ndarray, index: int = 0) -> np.ndarray:
        """Return the features of picture `index`, from the moments and the products of a batch."""
        window_count, products = first_sums[index, 0, 0], second_sums[index]
        penalty = RIDGE_PENALTY * window_count / RIDGE_REFERENCE_PIXELS if self.scale_ridge else RIDGE_PENALTY
        blocks = (cpu.solve_output_weights(sums, q, penalty) for q, sums in zip(self.neurons, products, strict=True))
        return np.concatenate([cpu.summarize_weights(weights).ravel() for weights in blocks])

    def prepare_gpu(self, gpu: Gpu) -> BatchFunction:
        check_kernels(gpu, partial(self._describe_on_gpu, gpu.call_setup), self.describe_batch)
        return partial(self._describe_on_gpu, gpu.call)

    def _describe_on_gpu(self, call: Callable[..., Any], pictures: Sequence[Picture]) -> np.ndarray:
        """Describe `pictures` through `call`. Unmasked ones of equal shape and dtype share a call, if they fit."""
        features, batches = dict[int, np.ndarray](), defaultdict[object, dict[int, Iterable[Strip]]](dict)
        for index, picture in enumerate(pictures):
            if picture.size < self.min_gpu_pixels:
                features[index] = self.describe(picture)
                continue
            strips = join_strips_for_gpu(partial(self._read_grey_strips, picture), picture.size)
            grey = strips[0].pixels if isinstance(strips, list) and strips[0].inside is None else None
            batch_key = index if grey is None else (grey.shape, grey.dtype, index // (MAX_CALL_BYTES // grey.nbytes))
            batches[batch_key][index] = strips
        for batch in batches.values():
            first, *others = batch.values()
            sums = call(call_with_gpu_backend, _compute_sums, first, others, pictures[min(batch)].size, self.neurons)
            features |= {index: self.compute_features(sums[0], sums[1], i) for i, index in enumerate(batch)}
        return np.array([features[index] for index in range(len(pictures))])

    def _read_grey_strips(self, picture: Picture) -> Iterator[Strip]:
        return map(self.prepare_strip, picture.strips())


def _compute_sums(
    first: Iterable[Strip], others: list[list[Strip]], pixel_count: int, neurons: tuple[int, ...], backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """Return the moments and the products of a batch of pictures, from the grey strips of the `first` and `others`.

    If there are `others`, all pictures have one shape and dtype, and none is masked.
    """
    pictures, dtype = [first, *others], np.float64 if pixel_count < sections.MIN_FLOAT32_PIXELS else np.float32
    strips: Iterable[PaddedStrip] = ReplayableStream(lambda: _pad_centred_strips(pictures, dtype, backend))
    if pixel_count <= sections.MAX_CACHED_PIXELS or isinstance(first, list):
        strips = list(strips)
    moments = _sum_moments(strips, len(pictures), backend)
    return moments, _sum_products(strips, moments, neurons, backend)


def _sum_moments(strips: Iterable[PaddedStrip], picture_count: int, backend: Backend) -> np.ndarray:
    """Run the first pass: return each picture's count, sum and sum of squares at the 9 positions of a window."""
    moments = np.zeros((picture_count, 3, 9))
    for strip in strips:
        backend.add_moments(*strip, moments)
    return moments


def _sum_products(
    strips: Iterable[PaddedStrip], moments: np.ndarray, neurons: tuple[int, ...], backend: Backend
) -> np.ndarray:
    """Run the second pass: return each picture's Z·Zᵀ and Y·Zᵀ for each hidden layer."""
    sections.require_windows(moments[0, 0, 0])
    layer_sizes, weights = np.array(neurons), np.concatenate([cpu.generate_hidden_weights(q) for q in neurons])
    products = np.repeat(cpu.allocate_products(layer_sizes)[None], len(moments), axis=0)
    for strip in strips:
        backend.add_products(*strip, moments, weights, layer_sizes, products)
    return products


def _find_medians(samples: np.ndarray) -> np.ndarray:
    """Return the upper median of each row of `samples`, in their type."""
    middle = samples.shape[1] // 2
    return np.partition(samples, middle)[:, middle]


def _pad_centred_strips(
    pictures: list[Iterable[Strip]], dtype: type[np.floating], backend: Backend, context: SectionContext = WHOLE_IMAGE
) -> Iterator[PaddedStrip]:
    """Yield the padded strips of a batch, less each picture's median level, so that float32 keeps faint texture.

    The median is that of the sample in `context`, or else of the first strip that is not masked out.
    """

    def subtract_medians() -> Iterator[tuple[DeviceArray, DeviceArray | None]]:
        has_medians = False
        for strips in zip(*pictures, strict=True):
            if not has_medians:
                samples = np.array([(s.sample() if context.sample is None else context.sample)[:, 0] for s in strips])
                has_medians = samples.size > 0
                medians = _find_medians(samples) if has_medians else samples.sum(1, samples.dtype)
            mask = None if strips[0].inside is None else backend.to_device(strips[0].inside)
            yield backend.stack_centred_planes([strip.pixels[..., 0] for strip in strips], medians), mask

    return sections.pad_strips(subtract_medians(), dtype, backend, context)
