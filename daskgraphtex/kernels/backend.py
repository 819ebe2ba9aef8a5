"""The device operations that the micro-graph descriptors need.

The module `cpu` implements `Backend` with Numba, and the module `gpu.backend` with Triton.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

lazy from .gpu import backend as gpu_backend

DeviceArray = Any  # a NumPy array on the CPU, or a torch tensor on a GPU


class Backend(Protocol):
    """Operations on pixels that stay on the device. Each `add_` method accumulates into its last argument.

    Sums and weights are NumPy arrays on the host. `padded` is a band of shape (planes, height + 2, width + 2), with a
    border of one pixel. `valid` is the (height, width) mask of the 3×3 windows to include, or is empty to include all.
    """

    def to_device(self, array: np.ndarray) -> DeviceArray:
        """Return `array` in the device's memory."""

    def stack_centred_planes(self, planes: list[np.ndarray], offsets: np.ndarray) -> DeviceArray:
        """Stack `planes` of one shape, and subtract from each its entry of `offsets`."""

    def compute_colour_planes(self, pixels: np.ndarray, offsets: np.ndarray) -> DeviceArray:
        """Return a grey image's plane, or the lightness, red − green and yellow − blue planes, minus `offsets`."""

    def downsample(self, planes: DeviceArray) -> DeviceArray:
        """Return the mean of each 2×2 cell, or for a 2-D mask its conjunction. Repeat an odd last row or column."""

    def pad_edges(self, values: DeviceArray, dtype: type) -> DeviceArray:
        """Return `values` as `dtype`, with the first and last row and column repeated once."""

    def add_moments(self, padded: DeviceArray, valid: DeviceArray, moments: np.ndarray) -> None:
        """Add the count, sum and sum of squares of each window position to `moments`, of shape (planes, 3, 9).

        Both arrays may omit the axis of planes.
        """

    def add_products(
        self,
        padded: DeviceArray,
        valid: DeviceArray,
        moments: np.ndarray,
        hidden_weights: np.ndarray,
        neuron_counts: np.ndarray,
        products: np.ndarray,
    ) -> None:
        """Add each network's S·[Y; S]ᵀ, where S = [1; sigmoid − ½], to the lower triangle of its `products`.

        `moments` are those of the entire image. `hidden_weights` stacks the networks' weights, and `neuron_counts`
        gives each network's number of rows. `padded`, `moments` and `products` may omit the axis of planes.
        Centring the sigmoid preserves precision that the ill-conditioned solve would otherwise lose.
        """

    def add_differences(self, padded: DeviceArray, valid: DeviceArray, sums: np.ndarray) -> None:
        """Add each plane's count, x, x² and x³, then |d| and d² of five differences, then the last one's d·|d|.

        The differences d are to the right, downwards, along both diagonals, and the Laplacian.
        """

    def add_cell_products(self, padded: DeviceArray, valid: DeviceArray, products: np.ndarray) -> None:
        """Add the outer product of [1; v], where v holds each window's lower right 2×2 cell in all planes."""

    def add_colour_waves(
        self, padded: DeviceArray, valid: DeviceArray, to_rgb: np.ndarray, waves: np.ndarray, sums: np.ndarray
    ) -> None:
        """Add each wave's value at the logarithm of each window's centre colour.

        `to_rgb` has a row for each of red, green and blue: the three planes' weights, an offset, and a value to
        subtract from the logarithm. Each row of `waves` holds three frequencies and a phase, in cycles. The waveform
        is 2·(1 − 4u²)² − 1, where u is the distance to the nearest integer cycle: a cheap approximation of a cosine.
        """


def call_with_gpu_backend[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments, gpu_backend)`. This imports Triton, so call it only through `Gpu.call`."""
    return function(*arguments, gpu_backend)
