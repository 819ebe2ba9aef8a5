"""Defect detection: accuracy, false alarms and CPU time, beside anomalib's PatchCore and PaDiM"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import daskgraphtex as dgt
from daskgraphtex.dense.anomaly.metrics import ScoreHistograms, compute_image_auroc, compute_region_weights

from .detection_sets import DetectionSet, load_carpet, load_kolektor, load_magnetic_tile
from .tools import find_dataset

type Predict = Callable[[np.ndarray], tuple[float, np.ndarray]]  # from pixels to a score and a heat map

# The training and test images of magnetic tile for each peer. PatchCore needs minutes for a few dozen on one core.
PEER_SUBSETS = {"PaDiM": (100, 240), "PatchCore": (16, 60)}
PEER_CORESET_RATIO = 0.03
HEADER = """\
| Set | Method | Good | Test | Image AUROC | Pixel AUROC | AUPRO | False alarms | Detected | Training | Scoring |
| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"""


def print_scores(
    data: DetectionSet, method: str, predict: Predict, training_seconds: float, has_threshold: bool
) -> None:
    """Print a row of HEADER. The time of scoring is the median for a decoded image."""
    scores, seconds, histograms = [], [], ScoreHistograms()
    for example in data.examples:
        pixels, truth, started = example.read_pixels(), example.read_truth(), time.process_time()
        score, heat_map = predict(pixels)
        seconds.append(time.process_time() - started)
        scores.append(score)
        histograms += ScoreHistograms.from_heat_map(heat_map, None if truth is None else compute_region_weights(truth))
    is_defective, is_flagged = np.array([bool(example.mask) for example in data.examples]), np.array(scores) > 1
    metrics = compute_image_auroc(scores, is_defective), histograms.pixel_auroc, histograms.aupro
    rates = [f"{is_flagged[rows].sum()} of {rows.sum()}" * has_threshold for rows in (~is_defective, is_defective)]
    counts = len(data.training_paths), len(data.examples)
    times = f"{training_seconds:.0f} s", f"{1e3 * np.median(seconds):.0f} ms"
    cells = data.name, method, *counts, *(f"{100 * metric:.1f}" for metric in metrics), *rates, *times
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure_detector(data: DetectionSet, **options: Any) -> dgt.Detector:
    started = time.process_time()
    detector = dgt.train_detector(data.training_paths, **options)
    training_seconds = time.process_time() - started

    def predict(pixels: np.ndarray) -> tuple[float, np.ndarray]:
        heat_map = detector.heat_map(pixels).values
        return heat_map.max(), heat_map

    print_scores(data, "ours, DINOv2-S" if options.get("backbone") else "ours", predict, training_seconds, True)
    return detector


def compare_with_peers(tile: DetectionSet, carpet: DetectionSet) -> None:
    """Print each peer's row beside ours on its subset of `tile`, and PatchCore's default times for `carpet`."""
    from .detection_peers import Peer

    for name, counts in PEER_SUBSETS.items():
        measure_detector(data := tile.select(*counts))
        peer = Peer(name, data.training_paths, PEER_CORESET_RATIO)
        print_scores(data, name, peer.predict, peer.training_seconds, False)
    seconds = peer.estimate_default_seconds(len(carpet.training_paths), carpet.examples[0].read_pixels())
    print("\nPatchCore by default on all of carpet: {:.0f} s to train, and {:.2f} s to score.".format(*seconds))


def measure_outex_false_alarms() -> None:
    """Train on 14 of the 20 images of a texture, and count the others that are flagged."""
    paths = sorted(find_dataset("outex13").glob("*.png"))
    textures = np.random.default_rng(0).permuted(np.array(paths).reshape(-1, 20), axis=1)
    for title, sets in (("every eighth texture alone", textures[::8, None]), ("all at once", textures[None])):
        scores = []
        for images in sets:
            detector = dgt.train_detector(list(images[:, :14].ravel()))
            scores += map(detector.score, images[:, 14:].ravel())
        print(f"Outex, {title}: {np.sum(np.array(scores) > 1)} of {len(scores)} good images are flagged.", flush=True)


def run_benchmark(directory: Path) -> None:
    carpet, kolektor, tile = load_carpet(), load_kolektor(), load_magnetic_tile()
    print(HEADER)
    with threadpool_limits(1):
        for data in (carpet, carpet.select(4, seed=1), kolektor, tile):
            measure_detector(data)
        for data in (carpet.select(40), kolektor.select(120)):
            measure_detector(data, backbone=True)
        compare_with_peers(tile, carpet)
        measure_outex_false_alarms()
