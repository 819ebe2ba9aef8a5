"""Texture maps: accuracy"""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import confusion_matrix

import daskgraphtex as dgt

from .map_peers import PEERS, FilterForest
from .tools import find_dataset

BACKBONES = os.environ.get("DASKGRAPHTEX_BACKBONES", "resnet18.a1_in1k vit_small_patch14_dinov2.lvd142m").split()
Images = list[np.ndarray]


def read_images(directory: Path, pattern: str = "*") -> Images:
    return [np.array(Image.open(file)) for file in sorted(directory.glob(pattern))]


def train_segmenter(backbone: str | None, images: Images, annotations: Images) -> Callable[[np.ndarray], Images]:
    model = dgt.train_map(images, annotations, backbone=backbone)
    return lambda image: [model.map(image).values]


def train_filter_forest(tensors: bool, images: Images, annotations: Images) -> Callable[[np.ndarray], Images]:
    return partial(FilterForest(tensors, images, annotations).predict_maps, smoothings=(0, 4, 12))


def format_best_scores(truths: Images, maps: list[Images]) -> str:
    """Format the pixel accuracy and mean IoU of the most accurate smoothing. A truth of 0 is ignored."""
    truth, scores = np.concatenate(truths, axis=None), []
    for smoothed_maps in zip(*maps, strict=True):
        counts = confusion_matrix(truth[truth > 0], np.concatenate(smoothed_maps, axis=None)[truth > 0])
        hits, support = np.diag(counts), counts.sum(axis=1)
        ious = hits / (counts.sum(axis=0) + support - hits)
        scores.append((hits.sum() / counts.sum(), ious[support > 0].mean()))  # "unknown" is wrong, and is no class
    return "{:.1f} | {:.1f}".format(*100 * np.array(max(scores)))


def format_stroke_scores(truths: Images, maps: list[Images]) -> str:
    """Format `format_best_scores`, and the largest error of a class's fraction in the most accurate smoothing."""
    truth = np.concatenate(truths, axis=None)
    candidates = (np.concatenate(smoothed_maps, axis=None) for smoothed_maps in zip(*maps, strict=True))
    best_map = max(candidates, key=lambda candidate: np.mean(candidate == truth))
    error = max(abs(np.mean(best_map == value) - np.mean(truth == value)) for value in np.unique(truth))
    return f"{format_best_scores(truths, maps)} | {100 * error:.1f}"


def read_steel(split: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each micrograph of `split` and its classes from 1 to 4, by name."""
    root = find_dataset("uhcs-phases") / split
    names = [file.stem for file in sorted((root / "images").iterdir())]
    truths = [labels // 85 + 1 for labels in read_images(root / "labels")]
    return dict(zip(names, zip(read_images(root / "images"), truths, strict=True), strict=True))


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    mosaics, (discs, truth) = (
        read_images(find_dataset("mosaics") / "images"),
        read_images(find_dataset("mosaics"), "*.png"),
    )
    training_steel, test_steel = read_steel("train"), read_steel("validate")
    stroke_files, unannotated_steel = (
        sorted((find_dataset("uhcs-phases") / "strokes").iterdir()),
        training_steel | test_steel,
    )
    stroke_images = [unannotated_steel.pop(file.stem)[0] for file in stroke_files]
    strokes = read_images(stroke_files[0].parent)
    methods = {"`train-map`": partial(train_segmenter, None)} | {
        f"`--backbone {name}`": partial(train_segmenter, name) for name in BACKBONES
    }
    print(
        "| Method | Mosaics: accuracy, % | mean IoU | Steel, full labels: accuracy | mean IoU "
        "| Steel, strokes: accuracy | mean IoU | worst fraction, points |"
    )
    print("| --- |" + " ---: |" * 7)
    for name, train in (
        methods | {name: partial(train_filter_forest, tensors) for name, tensors in PEERS.items()}
    ).items():
        mosaic_scores = format_best_scores(
            [truth * (discs == 0)] * len(mosaics), [train([image], [discs])(image) for image in mosaics]
        )
        images, truths = map(list, zip(*test_steel.values(), strict=True))
        predict = train(*map(list, zip(*training_steel.values(), strict=True)))
        label_scores = format_best_scores(truths, list(map(predict, images)))
        images, truths = map(list, zip(*unannotated_steel.values(), strict=True))
        stroke_scores = format_stroke_scores(truths, list(map(train(stroke_images, strokes), images)))
        print(f"| {name} | {mosaic_scores} | {label_scores} | {stroke_scores} |", flush=True)
