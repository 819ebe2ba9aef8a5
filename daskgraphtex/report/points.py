"""The page on which a user labels the points that `map --points` drew. It shows no map, which would sway the labels."""

import base64
import hashlib
import io
from dataclasses import replace
from typing import IO

import numpy as np
import pandas as pd
import PIL.Image

from ..config.options import ReadOptions
from ..datasets.collection import Collection, iter_sources
from ..dense.annotations import Legend
from ..dense.points import NO_CLASS_NAMES, POINTS_FILE_NAME
from ..dense.predictor import read_box
from ..dense.raster_output import stretch_levels
from ..images.chunk_grid import PixelBox
from ..images.image import Picture, get_full_mask
from ..images.source import open_picture
from ..io.outputs import Output
from ..io.tables import format_csv_line
from .rendering import load_template

CROP_RADIUS = 64  # pixels
TITLE = "Points to label"


def create_points_page_output(output_directory: str) -> Output:
    """Return the page's output in `output_directory`, which may replace only a previous one."""

    def is_points_page(file: IO[bytes], extension: str) -> bool:
        return f"<title>{TITLE}</title>".encode() in file.read(4096)

    return Output.from_path(f"{output_directory}/points.html", "a page of points", None, is_points_page)


def write_points_page(
    output: Output, points: pd.DataFrame, collection: Collection, options: ReadOptions, legend: Legend
) -> None:
    """Write a page with a crop around each of `points`, from which a browser saves the table with its classes."""
    sources = dict(zip(collection.rows["image"], iter_sources(collection.root, collection.rows), strict=True))
    crops: dict[object, str] = {}
    pages = points["page"] if "page" in points else pd.Series(pd.NA, points.index)
    for (image, page), rows in points.groupby(["image", pages], dropna=False):
        page_options = options if pd.isna(page) else replace(options, page=int(page))
        source, _ = sources[image]
        with open_picture(source, page_options) as picture:
            crops |= {index: _render_crop(picture, y, x) for index, y, x in rows[["y", "x"]].itertuples()}
    lines = map(format_csv_line, points.astype(object).fillna("").itertuples(index=False))
    script = load_template("points.js").render()
    html = load_template("points.html").render(
        title=TITLE,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        file_name=POINTS_FILE_NAME,
        header=format_csv_line(points.columns),
        points=list(zip(map(crops.__getitem__, points.index), lines, strict=True)),
        classes=[(name, format_csv_line([name])) for name in (*legend.names, NO_CLASS_NAMES[0])],
    )
    with output.open() as file:
        file.write(html.encode())


def _render_crop(picture: Picture, y: int, x: int) -> str:
    """Return the square of `picture` that is centred on the pixel (`y`, `x`), as base64 PNG."""
    strip = read_box(picture, PixelBox(*(range(centre - CROP_RADIUS, centre + CROP_RADIUS + 1) for centre in (y, x))))
    pixels = strip.pixels if strip.pixels.dtype == np.uint8 else stretch_levels(strip.pixels, get_full_mask(strip))
    PIL.Image.fromarray(pixels.astype(np.uint8).squeeze()).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
