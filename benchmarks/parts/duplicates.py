"""Duplicates: how many copies are found, in percent"""

import io
from pathlib import Path

import numpy as np
from helpers import save_image
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.store.reader import Store
from daskgraphtex.store.table import find_duplicate_rows

from .tools import find_dataset

SETS = {"Outex": "outex13", "1200Tex": "1200tex", "NEU": "neu", "Brodatz": "brodatz", "FMD": "fmd"}


def compress_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return Image.open(buffer)


COPIES = {
    "saved as JPEG 75": compress_jpeg,
    "halved": lambda image: image.resize((image.width // 2, image.height // 2), Image.Resampling.BILINEAR),
    "enlarged by 1.3": lambda image: image.resize((round(1.3 * image.width), round(1.3 * image.height))),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated, then JPEG 75": lambda image: compress_jpeg(image.transpose(Image.Transpose.ROTATE_90)),
    "half as bright": lambda image: image.point(lambda level: level / 2),
    "1.3 times as bright": lambda image: image.point(lambda level: min(1.3 * level, 255)),
    "gamma 0.6": lambda image: image.point(lambda level: 255 * (level / 255) ** 0.6),
}


def find_duplicate_sets(images: Path, store: Path) -> dict[str, int]:
    dgt.extract(images, store, "glcm")
    reader = Store.open(store)
    return dict(zip(reader.read_column("image"), find_duplicate_rows(reader).duplicates, strict=True))


def run_benchmark(directory: Path) -> None:
    """Give each image of a set one kind of copy, round robin."""
    columns = {}
    for title, name in SETS.items():
        files = sorted(file for file in find_dataset(name).rglob("*") if file.suffix in (".png", ".jpg"))
        kinds = np.arange(len(files)) % len(COPIES)
        for index, (file, kind) in enumerate(zip(files, kinds, strict=True)):
            image = Image.open(file).convert("RGB")
            save_image(directory / name / f"original/{index}.bmp", image)
            save_image(directory / name / f"copy/{index}.bmp", list(COPIES.values())[kind](image))
        sets = find_duplicate_sets(directory / name, directory / f"{name}.zarr")
        original_sets, copy_sets = (
            np.array([sets[f"{side}/{i}.bmp"] for i in range(len(files))]) for side in ("original", "copy")
        )
        recalls = [(original_sets == copy_sets)[kinds == kind].mean() for kind in range(len(COPIES))]
        columns[title] = [*recalls, (np.bincount(original_sets)[original_sets] > 1).mean()]
    print(f"| Copy | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for row_index, title in enumerate([*COPIES, "originals paired with each other"]):
        print(f"| {title} | {' | '.join(f'{100 * column[row_index]:.1f}' for column in columns.values())} |")
