"""The data sets for defect detection, each split into good training images and labelled test images."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .tools import find_dataset

MAX_EXPOSURE_GAP = 200  # between the file numbers of two exposures of one magnetic tile


class Example(NamedTuple):
    image: Path
    mask: Path | None  # None for a good image

    def read_pixels(self) -> np.ndarray:
        return np.asarray(Image.open(self.image))

    def read_truth(self) -> np.ndarray | None:
        return np.asarray(Image.open(self.mask).convert("L")) > 127 if self.mask else None


class DetectionSet(NamedTuple):
    name: str
    training_paths: list[Path]
    examples: list[Example]

    def select(self, training_count: int | None = None, test_count: int | None = None, seed: int = 0) -> DetectionSet:
        """Return a random subset. The test images do not depend on `seed`."""
        training_order = np.random.default_rng(seed).permutation(len(self.training_paths))[:training_count]
        test_order = np.random.default_rng(0).permutation(len(self.examples))[:test_count]
        training_paths = [self.training_paths[index] for index in sorted(training_order)]
        return DetectionSet(self.name, training_paths, [self.examples[index] for index in sorted(test_order)])


def load_carpet() -> DetectionSet:
    root = find_dataset("carpet")
    examples = [
        Example(
            path,
            None if path.parent.name == "good" else root / "ground_truth" / path.parent.name / f"{path.stem}_mask.png",
        )
        for path in sorted(root.glob("test/**/*.png"))
    ]
    return DetectionSet("carpet", sorted(root.glob("train/good/*.png")), examples)


def load_kolektor() -> DetectionSet:
    def list_examples(split: str) -> list[Example]:
        paths = sorted(path for path in find_dataset("ksdd2").glob(f"{split}/*.png") if path.stem.isdecimal())
        examples = [Example(path, path.with_name(f"{path.stem}_GT.png")) for path in paths]
        return [example if example.read_truth().any() else example._replace(mask=None) for example in examples]

    training_paths = [example.image for example in list_examples("train") if not example.mask]
    return DetectionSet("KolektorSDD2", training_paths, list_examples("test"))


def load_magnetic_tile() -> DetectionSet:
    """Chain close file numbers into sets of whole parts. Train on 70% of the sets that have no defective image."""
    paths = sorted(find_dataset("tile").glob("MT_*/Imgs/*.jpg"), key=lambda path: int(path.stem.split("_")[-1]))
    numbers = [int(path.stem.split("_")[-1]) for path in paths]
    chains = np.cumsum(np.diff(numbers, prepend=numbers[0]) > MAX_EXPOSURE_GAP)
    is_good = np.array([path.parent.parent.name == "MT_Free" for path in paths])
    is_training_chain = np.random.default_rng(0).random(chains.max() + 1) < 0.7
    is_training = is_training_chain[chains] & ~np.isin(chains, chains[~is_good])
    examples = [
        Example(path, None if good else path.with_suffix(".png")) for path, good in zip(paths, is_good, strict=True)
    ]
    training_paths = [paths[index] for index in np.flatnonzero(is_training)]
    return DetectionSet("magnetic tile", training_paths, [examples[index] for index in np.flatnonzero(~is_training)])
