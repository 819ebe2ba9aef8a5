"""Overlapping images: how many are found, in percent, and what the search costs"""

import io
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import daskgraphtex as dgt
from daskgraphtex.features.duplicates import find_links, find_scenes
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.fingerprint import LANDMARKS_DTYPE, compute_landmarks
from daskgraphtex.kernels.matching import ROTATIONS

from .tools import find_dataset, print_header, print_row, time_interleaved

SETS = {"Brodatz": "brodatz", "NEU": "neu", "FMD": "fmd", "Outex": "outex13", "KTH-TIPS2-b": "KTH-TIPS2-b"}
MIN_TRUE_CORRELATION = 0.8


def load_images(name: str) -> list[np.ndarray]:
    paths = sorted(path for path in find_dataset(name).rglob("*") if path.suffix in (".png", ".jpg"))
    return [np.asarray(Image.open(path).convert("L")) for path in paths]


def compress_jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return np.asarray(Image.open(buffer))


def stack_landmarks(images: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([compute_landmarks(to_picture(np.ascontiguousarray(image))) for image in images])


def cut_overlapping_crops(
    image: np.ndarray, share: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two largest crops of `image` that share `share` of their area, shifted in a random direction."""
    shares = share ** np.array([exponent := random.uniform(), 1 - exponent])
    shape = (image.shape / (2 - shares)).astype(int)
    y, x = (shape * (1 - shares)).astype(int)
    return image[: shape[0], : shape[1]], image[y : y + shape[0], x : x + shape[1]]


def compute_link_correlation(images: list[np.ndarray], link: np.ndarray) -> float:
    """Return the correlation of the fine detail in the area that two linked images share."""
    first, second = (images[index].astype(float) for index in link[:2])
    first, second = (ndimage.gaussian_filter(x, 1) - ndimage.gaussian_filter(x, 3) for x in (first, second))
    sources = np.indices(second.shape).reshape(2, -1).T
    targets = sources @ ROTATIONS[link[2]].T + link[3:]
    is_shared = ((targets >= 0) & (targets < first.shape)).all(axis=1)
    return np.corrcoef(first[*targets[is_shared].T], second[*sources[is_shared].T])[0, 1]


def measure_recall(images: list[np.ndarray]) -> dict[str, str]:
    random, cells = np.random.default_rng(2027), {}
    for size, largest_share in (("a third", 1 / 3), ("a third to 90%", 0.9)):
        firsts, seconds = zip(
            *(cut_overlapping_crops(x, random.uniform(1 / 3, largest_share), random) for x in images), strict=True
        )
        first_landmarks = stack_landmarks(firsts)
        for suffix, crops in (("", seconds), (", one as JPEG 85", list(map(compress_jpeg, seconds)))):
            scene_ids = find_scenes(np.concatenate([first_landmarks, stack_landmarks(crops)])).ids.reshape(2, -1)
            cells[f"planted, {size}{suffix}"] = f"{100 * (scene_ids[0] == scene_ids[1]).mean():.1f}"
    links = find_links(stack_landmarks(images))
    cells["the set's own links"] = str(len(links))
    cells[f"those that correlate under {MIN_TRUE_CORRELATION}"] = str(
        sum(compute_link_correlation(images, link) < MIN_TRUE_CORRELATION for link in links)
    )
    return cells


def time_call(function, *arguments) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure_cost(title: str, images: list[np.ndarray]) -> None:
    descriptors = dgt.Structure(), dgt.Multiscale()
    seconds, floor_seconds = time_interleaved(
        lambda: time_call(lambda: find_scenes(stack_landmarks(images))),
        lambda: sum(time_call(descriptor.transform, images) for descriptor in descriptors),
    )
    print_row(f"landmarks and search, {len(images)} of {title}", seconds, "`structure` and `multiscale`", floor_seconds)


def measure_scaling(template: np.ndarray) -> None:
    """Real landmarks with random hashes, of which each tenth record is a shifted copy of its predecessor."""
    for count in (10_000, 100_000, 1_000_000):
        landmarks = np.resize(template, count).astype(LANDMARKS_DTYPE, copy=False)
        landmarks["hashes"] = np.random.default_rng(0).integers(1, 2**64, landmarks["hashes"].shape, np.uint64)
        landmarks[1::10] = landmarks[::10]
        landmarks["positions"][1::10] += 3
        started = time.perf_counter()
        assert find_scenes(landmarks).is_overlapping.sum() == count // 5
        seconds = time.perf_counter() - started
        print_row(
            f"search, {count:,} images",
            seconds,
            "one sort of its hashes",
            time_call(np.sort, landmarks["hashes"], None),
        )


def run_benchmark(directory: Path) -> None:
    images = {title: load_images(name) for title, name in SETS.items()}
    columns = {title: measure_recall(images[title]) for title in SETS}
    print(f"| Overlap | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for row_title in columns["NEU"]:
        print(f"| {row_title} | {' | '.join(column[row_title] for column in columns.values())} |")
    print()
    print_header()
    for title in ("Brodatz", "NEU", "FMD"):
        measure_cost(title, images[title][::12])
    measure_scaling(stack_landmarks(images["Outex"]))
