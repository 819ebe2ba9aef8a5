"""Descriptors and maps of volumes: accuracy and speed"""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import daskgraphtex as dgt

from .tools import find_dataset
from .volume_sets import draw_membrane_strokes, draw_strokes, generate_fibres, generate_phases

SHAPE, SEED = (64, 144, 144), int(os.environ.get("DASKGRAPHTEX_SEED", "7"))
ISBI_SIDE = int(os.environ.get("DASKGRAPHTEX_ISBI_SIDE", "512"))  # a crop, since the peer is slow
ISBI_SLICES, ISBI_MICRONS = (3, 12), (0.05, 0.004, 0.004)
MAX_PEER_SAMPLES = 60_000


def measure_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def map_with_peer(voxels: np.ndarray, strokes: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the map of a 3-D filter bank and the forest of `map_peers`, and the CPU seconds of mapping alone."""
    features, seconds = measure_seconds(lambda: multiscale_basic_features(voxels, sigma_min=1, sigma_max=8, workers=1))
    rows = features.reshape(voxels.size, -1)
    indices = np.random.default_rng(0).permutation(np.flatnonzero(strokes))[:MAX_PEER_SAMPLES]
    forest = RandomForestClassifier(50, max_depth=10, random_state=0).fit(rows[indices], strokes.ravel()[indices])
    classes, forest_seconds = measure_seconds(lambda: forest.predict(rows))
    return classes.reshape(voxels.shape), seconds + forest_seconds


def map_volume(
    voxels: np.ndarray, strokes: np.ndarray, microns: tuple[float, ...], directory: Path
) -> tuple[np.ndarray, float]:
    """Return our map of an ImageJ stack with voxels of `microns`, and the CPU seconds of mapping its file."""
    metadata, path = {"axes": "ZYX", "spacing": microns[0], "unit": "um"}, directory / "volume.tif"
    tifffile.imwrite(path, voxels, imagej=True, resolution=(1 / microns[2], 1 / microns[1]), metadata=metadata)
    model = dgt.train_map(path, strokes)
    model.map(voxels[:2, :32, :32])  # loads the kernels
    return measure_seconds(lambda: model.map(path).values)


def map_slices(voxels: np.ndarray, strokes: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the map of our 2-D model of the annotated slices, and the CPU seconds of mapping."""
    indices = np.flatnonzero(strokes.any(axis=(1, 2)))
    model = dgt.train_map(list(voxels[indices]), list(strokes[indices]))
    return measure_seconds(lambda: model.map(voxels).values)


def read_isbi() -> tuple[np.ndarray, np.ndarray]:
    """Return the 30 slices, and their classes: 1 for a membrane and 2 for the rest."""
    root, box = find_dataset("isbi"), (0, 0, ISBI_SIDE, ISBI_SIDE)
    voxels, labels = (
        np.stack([Image.open(root / name / f"{index}.png").convert("L").crop(box) for index in range(30)])
        for name in ("image", "label")
    )
    return voxels, (labels > 127).astype(np.uint8) + 1


def compute_iou(classes: np.ndarray, truth: np.ndarray, value: int) -> float:
    return np.sum((classes == value) & (truth == value)) / np.sum((classes == value) | (truth == value))


def print_descriptor_times() -> None:
    """Compare the CPU time of each descriptor for a cube with that for a square image of as many pixels."""
    print("| Descriptor | Cube's side | Time over that of an image |\n| --- | ---: | ---: |")
    for root in (6, 8, 12):
        voxels, _ = generate_phases((root**2,) * 3, SEED)
        for name in ("micrograph", "multiscale"):
            describe_volume = partial(dgt.describe, voxels, name, volumes=True)
            describe_image = partial(dgt.describe, voxels.reshape(root**3, -1), name)
            rounds = [[measure_seconds(call)[1] for call in (describe_volume, describe_image)] for _ in range(4)]
            print(f"| `{name}` | {root**2} | {np.divide(*np.min(rounds, axis=0)):.2f} |", flush=True)
    print()


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    print_descriptor_times()
    print("| Volume | Method | Score, % | Mapping, µs per voxel |\n| --- | --- | ---: | ---: |")

    def print_row(name: str, method: str, score: float, seconds_per_voxel: float) -> None:
        print(f"| {name} | {method} | {100 * score:.1f} | {1e6 * seconds_per_voxel:.2f} |", flush=True)

    for name, generate in (("Phases", generate_phases), ("Fibres", generate_fibres)):
        voxels, truth = generate(SHAPE, SEED)
        strokes, crossing_strokes = draw_strokes(truth, [10, 32, 54]), draw_strokes(truth, [24, 72, 120], axis=1)
        for method, annotation, (classes, seconds) in (
            ("3-D", strokes, map_volume(voxels, strokes, (1, 1, 1), directory)),
            ("3-D, strokes on xz", crossing_strokes, map_volume(voxels, crossing_strokes, (1, 1, 1), directory)),
            ("slice by slice", strokes, map_slices(voxels, strokes)),
            ("scikit-image", strokes, map_with_peer(voxels, strokes)),
        ):
            accuracy = np.mean((classes == truth)[annotation == 0])
            print_row(f"{name}, accuracy", method, accuracy, seconds / voxels.size)

    voxels, truth = read_isbi()
    strokes = draw_membrane_strokes(truth, ISBI_SLICES, SEED)
    is_distant = np.abs(np.subtract.outer(range(len(truth)), ISBI_SLICES)).min(axis=1) >= 5
    for method, (classes, seconds) in (
        ("3-D", map_volume(voxels, strokes, ISBI_MICRONS, directory)),
        ("slice by slice", map_slices(voxels, strokes)),
        ("scikit-image", map_with_peer(voxels, strokes)),
    ):
        iou = compute_iou(classes[is_distant], truth[is_distant], 1)
        print_row("ISBI 2012, membrane IoU", method, iou, seconds / voxels.size)
