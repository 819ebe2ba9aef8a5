"""Aerial maps: accuracy on held-out tiles"""

import logging
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from .maps import Images, format_best_scores, train_filter_forest, train_segmenter
from .tools import find_dataset

CLASS_COLOURS = ("3c1098", "8429f6", "6ec1e4", "fedd3a", "e2a929")  # building, land, road, vegetation and water
TRAINING_TILES, TEST_TILES = (1, 3, 5, 7), (2, 4, 6, 8)
CROP_SIZE = 512


def read_centre(path: Path) -> np.ndarray:
    """Return the central CROP_SIZE pixels of an image, as RGB."""
    pixels = np.array(Image.open(path).convert("RGB"))
    top, left = (max(side - CROP_SIZE, 0) // 2 for side in pixels.shape[:2])
    return pixels[top : top + CROP_SIZE, left : left + CROP_SIZE]


def read_tiles(numbers: tuple[int, ...]) -> tuple[Images, Images]:
    """Return the images of Dubai's tiles `numbers`, and their classes from 1, with 0 for unlabelled pixels."""
    images, truths = [], []
    for number in numbers:
        for path in sorted(find_dataset("dubai").glob(f"**/Tile {number}/images/*.jpg")):
            colours = read_centre(path.parent.parent / "masks" / f"{path.stem}.png")
            truth = np.zeros(colours.shape[:2], np.uint8)
            for value, colour in enumerate(CLASS_COLOURS, 1):
                truth[(colours == list(bytes.fromhex(colour))).all(axis=2)] = value
            images.append(read_centre(path))
            truths.append(truth)
    return images, truths


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    training_images, annotations = read_tiles(TRAINING_TILES)
    annotations = [np.ma.masked_equal(annotation, 0) for annotation in annotations]
    images, truths = read_tiles(TEST_TILES)
    print("| Method | Accuracy, % | Mean IoU | Training, CPU s | Mapping, CPU s |")
    print("| --- |" + " ---: |" * 4)
    methods = {
        "`train-map`": partial(train_segmenter, None),
        "filter bank and forest": partial(train_filter_forest, False),
    }
    for name, train in methods.items():
        start_time = time.process_time()
        predict = train(training_images, annotations)
        training_time = time.process_time()
        maps = list(map(predict, images))
        seconds = f"{training_time - start_time:.0f} | {time.process_time() - training_time:.0f}"
        print(f"| {name} | {format_best_scores(truths, maps)} | {seconds} |", flush=True)
        if len(maps[0]) > 1:
            unsmoothed_scores = format_best_scores(truths, [versions[:1] for versions in maps])
            print(f"| the same, unsmoothed | {unsmoothed_scores} | | |", flush=True)
