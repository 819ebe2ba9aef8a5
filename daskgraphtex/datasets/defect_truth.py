"""The truth that a collection holds for testing a detector: each image's label, kind of defect, mask and split."""

import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ..config.options import DiscoveryOptions, ReadOptions
from ..errors import Refused
from ..images.source import MISSING_MASK
from .collection import Collection, iter_sources
from .defects import DEFECT_WORDS, classify_labels, classify_rows, find_defect_masks
from .discovery import Images, discover_collection
from .layouts import IMAGE_WORDS, SPLIT_ALIASES, infer_columns, split_words
from .listing import list_files
from .pairing import pair_masks

TRUTH_DIRECTORY_NAME = "ground_truth"  # beside the splits, in MVTec's layout
MAX_SPLIT_DEPTH = 3  # as in test/defect/cut
UNNAMED_KIND = "defect"


class ImageTruth(NamedTuple):
    """What a collection says about one image."""

    is_defective: bool | None  # by its label, if that says
    kind: str  # of its defect, if it has one
    masks: tuple[str, ...]  # the locations of the files that mark its defects
    is_in_training_split: bool


def discover_inspected_images(images: Images, options: DiscoveryOptions, read_options: ReadOptions) -> Collection:
    """Return the collection of `images`. An image needs no label to be inspected, so no layout is refused as ambiguous.

    If the labels cannot be inferred, they are the names of the images' own directories.
    """
    try:
        return discover_collection(images, options, read_options)
    except Refused:
        if options.label_column or options.label_pattern:
            raise
    collection = discover_collection(images, options, read_options, infer_labels=False)
    image_ids = collection.rows["image"].tolist()
    labels = [posixpath.basename(posixpath.dirname(image_id)).casefold() for image_id in image_ids]
    columns = infer_columns(image_ids, {"label": labels}, replace(options, no_groups=True), True, [])
    return replace(collection, rows=collection.rows.assign(**columns))


def find_truths(collection: Collection, images: Images) -> tuple[Collection, list[ImageTruth]]:
    """Return `collection` without its defect masks, and the truth of each row. `images` is what was listed."""
    is_directory = isinstance(images, str | os.PathLike) and not collection.manifest and len(collection.rows) > 1
    collection, masks = find_defect_masks(collection, is_directory)
    rows = collection.rows
    is_training = rows["split"] == "train" if "split" in rows else pd.Series(False, rows.index)
    verdicts, training_labels = classify_rows(rows), {*rows["label"][is_training]} - {""}
    if {*verdicts} == {None} and len(training_labels) == 1:  # the only training class is the good one, by any name
        verdicts = [label not in training_labels if label else None for label in rows["label"]]
    sources = [source for source, _ in iter_sources(collection.root, rows)]
    # A manifest's masks say what to inspect, unless only defective images have one.
    listed_masks = ["" if source.mask == MISSING_MASK else source.mask for source in sources]
    masked_verdicts = {verdict for verdict, mask in zip(verdicts, listed_masks, strict=True) if mask}
    if False in verdicts and masked_verdicts == {True} and not collection.options.masks:
        collection, masks = replace(collection, rows=rows.assign(mask="")), listed_masks
    if not any(masks):
        masks = _find_masks_beside_split(collection.root, [source.file for source in sources])
    if example := next(filter(None, masks), ""):
        note = f"The masks such as {posixpath.basename(example)} mark the true defects, unless --truth names others."
        collection = replace(collection, notes=[*collection.notes, note])
    columns = (
        verdicts,
        _list_kinds(rows),
        [(mask,) if mask else () for mask in masks],
        is_training & (not is_training.all()),
    )
    return collection, list(map(ImageTruth, *columns, strict=True))


def _list_kinds(rows: pd.DataFrame) -> list[str]:
    """Return the label that `classify_rows` used; or below a directory that only says "defect", the next directory."""
    columns = (name for name in ("label", "group") if {*classify_labels(rows[name].tolist())} != {None})
    labels = rows[next(columns, "label")]

    def get_kind(image_id: str, label: str) -> str:
        directories = [name for name in image_id.split("/")[:-1] if not {*split_words(name)} <= IMAGE_WORDS]
        if {*split_words(label)} <= DEFECT_WORDS and label in directories[:-1]:
            return directories[directories.index(label) + 1]
        return label if any(map(str.isalpha, label)) else UNNAMED_KIND

    return list(map(get_kind, rows["image"], labels, strict=True))


def _find_masks_beside_split(root: str, locations: list[str]) -> list[str]:
    """Return the mask of each of the images at `locations`, or "", if `root` is in a split beside a truth directory."""
    parent, names = root, list[str]()
    while len(names) < MAX_SPLIT_DEPTH and not (names and names[-1].lower() in SPLIT_ALIASES):
        parent, name = posixpath.split(parent)
        names.append(name)
    paths, directory = list[str](), f"{parent}/{TRUTH_DIRECTORY_NAME}"
    if SPLIT_ALIASES.get(names[-1].lower()) in ("test", "validation"):
        with suppress(Refused):  # there is no such directory
            paths = [file.path for file in list_files(directory).images]
    image_paths = [location.removeprefix(f"{parent}/") for location in locations]
    image_directories = {name for path in image_paths for name in path.split("/")[:-1]}
    paths = [path for path in paths if "/" not in path or path.split("/")[-2] in image_directories]
    return [f"{directory}/{path}" if path else "" for path in pair_masks(image_paths, paths)]
