"""`demo`: a small collection cut from the public-domain images that scikit-image ships."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from ..config.options import ClusterOptions, Device, SlurmOptions, parse_arguments
from ..config.settings import Spec
from ..dense.annotations import OKABE_ITO_COLOURS
from ..descriptors.base import Descriptor, resolve_descriptors
from ..errors import Refused
from ..execution.session import DaskClient, open_session
from ..io.storage import PathLike, open_atomic, resolve_location
from ..progress import log_info
from ..report.page import create_report_output
from .detect import detect
from .job import PipelineJob
from .maps import map_images
from .outcome import Outcome
from .train_detector import train_detector
from .train_map import train_map

TILE_SIZE, TILES_PER_SIDE = 32, 7
# Each class's image in `skimage.data`, and the top and left of its square of tiles.
CLASSES = {
    "brick": ("brick", 140, 140),
    "cat": ("chelsea", 40, 200),
    "coffee": ("coffee", 170, 370),
    "coins": ("coins", 70, 80),
    "galaxies": ("hubble_deep_field", 320, 390),
    "grass": ("grass", 140, 140),
    "gravel": ("gravel", 140, 140),
    "moon": ("moon", 140, 140),
    "retina": ("retina", 590, 590),
    "spacesuit": ("astronaut", 250, 40),
    "tissue": ("immunohistochemistry", 140, 140),
    "tripod": ("camera", 285, 285),
}
# The texture of each region of the mosaic, and the y and x of its centre.
REGIONS = {"brick": (100, 130), "grass": (120, 400), "gravel": (390, 110), "moon": (400, 390)}
PART_TEXTURE, PART_SIZE, GOOD_TEST_PART_COUNT = "gravel", 128, 2
DEMO_FALSE_ALARM_RATE = 0.1  # the lowest round one that the few good parts can confirm


def demo(
    folder: PathLike = "daskgraphtex-demo",
    descriptors: Iterable[Spec | Descriptor] = ("micrograph",),
    *,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> Outcome:
    """Write the built-in textures into the directory `folder`, then extract, evaluate and report there.

    Its subdirectory `map` gets a mosaic of some of them, an annotation of a few strokes, and the map that is trained
    on those. `defects` gets good and damaged parts, a detector and its results. The keywords say where to run, as
    for `extract`.
    """
    (cluster_options,) = parse_arguments(locals(), ClusterOptions)
    root, named_descriptors = resolve_location(folder), resolve_descriptors(descriptors)
    images, tiles = Path(root, "images"), dict(_iter_tiles())
    create_report_output(report := f"{root}/report.html", store_name="demo")
    for path in images.rglob("*"):
        name = path.relative_to(images).as_posix()
        if path.is_file() and not path.name.startswith(".") and name not in tiles:
            raise Refused(f"{images} holds files that are not the demo's, such as {name}. Name another directory.")
    _save_missing_images(images, tiles)
    with open_session(cluster_options, client) as session:
        outcome = PipelineJob(str(images), f"{root}/demo.zarr", report, named_descriptors).run(session)
    _run_map_demo(Path(root, "map"))
    _run_defect_demo(Path(root, "defects"))
    return outcome


def _iter_tiles() -> Iterator[tuple[str, Image.Image]]:
    """Yield the relative path and the pixels of each image of the collection."""
    for label, (_, top, left) in CLASSES.items():
        image = _load_class_image(label)
        for row, column in np.ndindex(TILES_PER_SIDE, TILES_PER_SIDE):
            x, y = left + column * TILE_SIZE, top + row * TILE_SIZE
            yield f"{label}/{row}{column}.png", image.crop((x, y, x + TILE_SIZE, y + TILE_SIZE))


def _run_map_demo(directory: Path) -> None:
    _save_missing_images(directory, _make_mosaic())
    mosaic, names = directory / "mosaic.png", dict(enumerate(REGIONS, 1))
    model = train_map(mosaic, directory / "painting.png", directory / "mosaic.model", names=names)
    maps = map_images(model, mosaic, directory / "maps", truth=directory / "truth.png")
    log_info(f"A map from {2 * len(REGIONS)} strokes: {maps.scores}.", f"Map:    {maps.folder}/report.html")


def _make_mosaic() -> dict[str, Image.Image]:
    """Return, by file name, textures of one brightness in wavy regions, their ground truth, and two strokes in each."""
    y, x = np.indices((512, 512))
    warped_y, warped_x, centres = y + 22 * np.sin(x / 37), x + 22 * np.sin(y / 45), REGIONS.values()
    regions = np.argmin([np.hypot(warped_y - row, warped_x - column) for row, column in centres], axis=0)
    textures = [np.asarray(_load_class_image(label).convert("L"), float) for label in REGIONS]
    mosaic = np.choose(regions, [texture - texture.mean() + 128 for texture in textures]).clip(0, 255)
    strokes = [(abs(abs(warped_y - row) - 55) < 5) & (abs(x - column) < 45) for row, column in centres]
    arrays = {"mosaic.png": mosaic, "truth.png": regions + 1, "painting.png": (regions + 1) * np.any(strokes, axis=0)}
    images = {name: Image.fromarray(array.astype(np.uint8)) for name, array in arrays.items()}
    for name in ("truth.png", "painting.png"):
        images[name].putpalette(bytes.fromhex("".join(["000000", *OKABE_ITO_COLOURS])))
    return images


def _run_defect_demo(directory: Path) -> None:
    _save_missing_images(parts := directory / "parts", _make_parts())
    detector = train_detector(parts / "train", directory / "parts.model", false_alarm_rate=DEMO_FALSE_ALARM_RATE)
    detections = detect(detector, parts / "test", directory / "results")
    summary = f"A detector from {detector.image_count} good parts: {detections.scores}."
    log_info(summary, f"Defects: {detections.output_directory}/report.html")


def _make_parts() -> dict[str, Image.Image]:
    """Return, by path in MVTec's layout, squares of one texture. Some have a defect, and a mask of it."""
    texture, grass = (np.asarray(_load_class_image(label).convert("L")) for label in (PART_TEXTURE, "grass"))
    starts = range(0, len(texture), PART_SIZE)
    parts = [texture[top : top + PART_SIZE, left : left + PART_SIZE] for top in starts for left in starts]
    y, x = np.indices((PART_SIZE, PART_SIZE))
    defects: dict[str, tuple[np.ndarray, np.ndarray | int]] = {  # by kind: the defective pixels, and their levels
        "scratch": ((abs(y - 0.6 * x - 25 - 3 * np.sin(x / 12)) < 2) & (abs(x - 64) < 40), 245),
        "stain": (np.hypot(y - 78, 0.8 * (x - 50)) < 13 + 2 * np.sin(x / 4), 40),
        "grass": (np.hypot(y - 52, x - 74) < 24, grass[:PART_SIZE, :PART_SIZE]),
    }
    arrays = {}
    for kind, (mask, levels) in defects.items():
        arrays[f"test/{kind}/0.png"] = np.where(mask, levels, parts.pop(5))
        arrays[f"ground_truth/{kind}/0_mask.png"] = 255 * mask
    arrays |= {f"test/good/{index}.png": parts.pop(5) for index in range(GOOD_TEST_PART_COUNT)}
    arrays |= {f"train/good/{index}.png": part for index, part in enumerate(parts)}
    return {path: Image.fromarray(array.astype(np.uint8)) for path, array in arrays.items()}


def _load_class_image(label: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, CLASSES[label][0])()).convert("RGB")


def _save_missing_images(directory: Path, images: Mapping[str, Image.Image]) -> None:
    for name, image in images.items():
        if not os.path.lexists(directory / name):
            with open_atomic(directory / name) as file:
                image.save(file, "PNG")
