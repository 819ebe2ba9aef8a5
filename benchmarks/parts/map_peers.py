"""The usual way to classify pixels: a bank of filters, and a random forest."""

import numpy as np
from scipy.ndimage import gaussian_filter
from skimage.feature import multiscale_basic_features, structure_tensor, structure_tensor_eigenvalues
from sklearn.ensemble import RandomForestClassifier

PEERS = {"filter bank and forest": False, "with structure tensors": True}
SIGMAS, MAX_TRAINING_PIXELS = (1, 2, 4, 8, 16), 60_000


class FilterForest:
    """The forest has the size of scikit-image's example of trainable segmentation. `tensors` needs grey images."""

    def __init__(self, tensors: bool, images: list[np.ndarray], annotations: list[np.ndarray]) -> None:
        self.tensors, random, x, y = tensors, np.random.default_rng(0), [], []
        for image, annotation in zip(images, annotations, strict=True):
            indices = random.permutation(np.flatnonzero(annotation))[: MAX_TRAINING_PIXELS // len(images)]
            x.append(self.compute_features(image)[indices])
            y.append(annotation.ravel()[indices])
        self.forest = RandomForestClassifier(50, max_depth=10, random_state=0).fit(np.concatenate(x), np.concatenate(y))

    def compute_features(self, image: np.ndarray) -> np.ndarray:
        options = {"sigma_min": SIGMAS[0], "sigma_max": SIGMAS[-1], "channel_axis": 2 if image.ndim == 3 else None}
        parts = [multiscale_basic_features(image, workers=1, **options)]
        for sigma in SIGMAS if self.tensors else ():
            smooth = gaussian_filter(image.astype(np.float32), sigma / 2)
            parts.append(np.dstack(structure_tensor_eigenvalues(structure_tensor(smooth, sigma, "reflect"))))
        return np.dstack(parts).reshape(image.shape[0] * image.shape[1], -1)

    def predict_maps(self, image: np.ndarray, smoothings: tuple[float, ...] = (0,)) -> list[np.ndarray]:
        """Return a map for each sigma in `smoothings`, by which the probabilities are smoothed."""
        probabilities = self.forest.predict_proba(self.compute_features(image)).reshape(*image.shape[:2], -1)
        return [
            self.forest.classes_[gaussian_filter(probabilities, (sigma, sigma, 0)).argmax(axis=2)]
            for sigma in smoothings
        ]
