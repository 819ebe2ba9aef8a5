"""The kinds of model, and loading one from its file."""

from ..io.storage import PathLike
from .file import read_model
from .image_model import Model
lazy from .detector import Detector
lazy from .pixel_model import MapModel  # it imports Numba, which some image models do not need

# By the `kind` in the file. The functions defer the lazy imports.
MODEL_CLASSES = {"image": lambda: Model, "pixel": lambda: MapModel, "detector": lambda: Detector}


def load_model(path: PathLike) -> Model | MapModel | Detector:
    """Load a model of `train`, `train_map` or `train_detector`. The file holds no pickle, and runs no code."""
    return read_model(path, MODEL_CLASSES)
