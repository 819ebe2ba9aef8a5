"""Features of single pixels, from which a perceptron locates boundaries and lines that are finer than a cell."""

import numpy as np

from ..kernels.grids import blur_grid, compute_derivatives, interpolate_cells
from .features import CELL_SIZE, compute_cell_means, smooth_planes

MAX_AMBIGUOUS_CONFIDENCE = 85  # percent; a more confident pixel keeps the class that the cells gave it
DERIVATIVE_STEPS = (1, 2, 4)  # pixels


class PixelFeatures:
    """Compares pixels with their neighbours, and with the intensity that each class has around them."""

    def __init__(self, probabilities: np.ndarray, planes: np.ndarray) -> None:
        """Take the (class, row, column) `probabilities` of the cells of scaled `planes`."""
        cell_means = compute_cell_means(planes)
        mask = ~np.isnan(cell_means[:1])
        cell_means, weights = np.nan_to_num(cell_means), probabilities * mask
        self.planes, self.lightness = planes, smooth_planes(planes[:1], 1)[0]
        self.probabilities, self.smoothed_probabilities = probabilities, blur_grid(weights)
        class_areas = blur_grid(self.smoothed_probabilities) + np.float32(1e-4)
        self.class_means = [blur_grid(blur_grid(weights * means)) / class_areas for means in cell_means]

    def sample(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return (feature, pixel) for the unmasked pixels at `rows` and `columns`."""

        def interpolate(grid: np.ndarray) -> np.ndarray:
            return interpolate_cells(grid, CELL_SIZE, rows, columns)

        probabilities, intensities = interpolate(self.probabilities), self.planes[:, rows, columns]
        lightness = self.lightness[rows, columns]
        deviations = [
            intensity - interpolate(means)
            for intensity, means in zip([lightness, *intensities[1:]], self.class_means, strict=True)
        ]
        return np.vstack(
            [
                probabilities,
                np.sqrt(np.sqrt(np.abs(probabilities))),  # resolves small values, and is correctly rounded
                probabilities - interpolate(self.smoothed_probabilities),
                sum(map(np.abs, deviations)),
                sum(probabilities * deviations[0]),
                intensities[0] - lightness,
                *(compute_derivatives(self.lightness, step, rows, columns) for step in DERIVATIVE_STEPS),
            ]
        )


def count_pixel_features(class_count: int) -> int:
    """Return the number of features that `PixelFeatures.sample` gives."""
    return 4 * class_count + 2 + 3 * len(DERIVATIVE_STEPS)


def find_ambiguous_pixels(layers: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels of CLASS_LAYERS `layers` whose class is worth a decision of their own."""
    return (layers["confidence"] <= MAX_AMBIGUOUS_CONFIDENCE) & (layers["classes"] > 0)
