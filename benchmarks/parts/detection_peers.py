"""anomalib's PatchCore and PaDiM, with its default networks and its default input of 256×256, on one core."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from anomalib.models.components.sampling import KCenterGreedy
from anomalib.models.image.padim.torch_model import PadimModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import normalize

SIZE, PATCHES_PER_IMAGE, DEFAULT_CORESET_RATIO = 256, 1024, 0.1


class Peer:
    """A trained "PatchCore" or "PaDiM". PatchCore keeps `coreset_ratio` of its patches."""

    def __init__(self, name: str, paths: Sequence[Path], coreset_ratio: float = DEFAULT_CORESET_RATIO) -> None:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        self.model = PatchcoreModel(["layer2", "layer3"]) if name == "PatchCore" else PadimModel()
        self.model.train().feature_extractor.eval()
        started = time.process_time()
        with torch.no_grad():
            for path in paths:
                self.model(prepare_input(np.asarray(Image.open(path))))
            self.embedding_seconds = (time.process_time() - started) / len(paths)
            self.model.subsample_embedding(coreset_ratio) if name == "PatchCore" else self.model.fit()
        self.training_seconds = time.process_time() - started
        self.model.eval()

    def predict(self, pixels: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the score and the heat map of an image."""
        with torch.no_grad():
            prediction = self.model(prepare_input(pixels))
            heat_map = interpolate(prediction.anomaly_map, pixels.shape[:2], mode="bilinear")
        return float(prediction.pred_score), heat_map[0, 0].numpy()

    def estimate_default_seconds(self, image_count: int, pixels: np.ndarray) -> tuple[float, float]:
        """Return PatchCore's CPU seconds to train on `image_count` images, and then to score `pixels`, by default.

        Neither depends on the patches' values. All steps of the coreset's selection cost the same; 20 are timed.
        """
        patch_count, trained_bank = image_count * PATCHES_PER_IMAGE, self.model.memory_bank
        coreset_size, sampler = int(DEFAULT_CORESET_RATIO * patch_count), KCenterGreedy(trained_bank, 1)
        sampler.features = torch.rand(patch_count, sampler.model._johnson_lindenstrauss_min_dim(patch_count, 0.9))
        started = time.process_time()
        for index in range(20):
            sampler.update_distances(index)
        training_seconds = image_count * self.embedding_seconds + coreset_size * (time.process_time() - started) / 20

        self.model.memory_bank = trained_bank[torch.arange(coreset_size) % len(trained_bank)]
        started = time.process_time()
        for _ in range(4):
            self.predict(pixels)
        self.model.memory_bank = trained_bank
        return training_seconds, (time.process_time() - started) / 4


def prepare_input(pixels: np.ndarray) -> torch.Tensor:
    image = torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1)[None]
    resized = interpolate(image, SIZE, mode="bilinear", antialias=True).expand(1, 3, SIZE, SIZE) / 255
    return normalize(resized, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
