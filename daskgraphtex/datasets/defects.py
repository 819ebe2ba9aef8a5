"""What a collection says about defects: which labels mean good or defective, and which masks mark the defects."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from ..errors import BadImage, Refused
from ..formatting import format_count, format_list
from ..images.image import BLOCK_PIXELS, split_rows
from ..images.source import ImageSource, map_in_threads, open_image
from .collection import Collection, decode_path, iter_sources, resolve_path
from .layouts import split_words
from .listing import list_files
from .masks import detect_masks
from .pairing import pair_masks

GOOD_WORDS = {"good", "ok", "okay", "normal", "nominal", "free", "pass", "passed", "accepted", "intact", "flawless"}
GOOD_WORDS |= {"healthy", "negative", "nondefective", "nodefect", "defectfree", "undamaged"}
DEFECT_WORDS = {"defect", "defects", "defective", "def", "bad", "ng", "nok", "anomaly", "anomalies", "anomalous"}
DEFECT_WORDS |= {"abnormal", "fail", "failed", "reject", "rejected", "fault", "faulty", "damaged", "broken", "positive"}
NEGATIONS = {"no", "non", "not", "without"}
FLAG_VALUES = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


def classify_labels(labels: Sequence[str]) -> list[bool | None]:
    """Return whether each of `labels` means defective, or None where it does not say.

    Beside a label that means good, every other label is a kind of defect, as in MVTec AD. Labels of 0 and 1 are flags.
    """
    names = {*labels} - {""}
    if len(names) == 2 and {FLAG_VALUES.get(name.lower()) for name in names} == {False, True}:
        return [FLAG_VALUES.get(label.lower()) for label in labels]
    verdicts = {name: _parse_label(name) for name in names}
    if False in verdicts.values():
        verdicts = {name: verdict is not False for name, verdict in verdicts.items()}
    return [verdicts.get(label) for label in labels]


def _parse_label(label: str) -> bool | None:
    words = {*split_words(label)}
    if not words & (GOOD_WORDS | DEFECT_WORDS):
        return None
    is_defective = "free" not in words and bool(words & DEFECT_WORDS)
    return is_defective != bool(words & NEGATIONS)


def classify_rows(rows: pd.DataFrame) -> list[bool | None]:
    """Return `classify_labels` of the labels, or of the groups where only they say, as in wood/good/ and wood/hole/."""
    verdicts = classify_labels(rows["label"].tolist())
    return classify_labels(rows["group"].tolist()) if {*verdicts} <= {None} else verdicts


def find_defect_masks(collection: Collection, is_directory: bool) -> tuple[Collection, list[str]]:
    """Return `collection` without masks among its rows, and the location of each image's defect mask, or "".

    These are the masks that lie among the images, such as x_GT.png beside x.png, and that `--masks` does not name.
    With `is_directory`, the whole root is searched for them, and otherwise only the rows.
    """
    root, rows = collection.root, collection.rows
    row_paths = [decode_path(file) or image for image, file in zip(rows["image"], rows["file"], strict=True)]
    paths = [file.path for file in list_files(root).images] if is_directory else row_paths
    masks = detect_masks(root, sorted(set(paths)))
    masks -= {*row_paths} if is_directory else set()  # discovery has decided that these are images
    is_image = [path not in masks for path in row_paths]
    masks -= {source.mask.removeprefix(f"{root}/") for source, _ in iter_sources(root, rows)}
    matches = pair_masks([path for path, keep in zip(row_paths, is_image, strict=True) if keep], sorted(masks))
    return replace(collection, rows=rows.loc[is_image]), [resolve_path(root, path) if path else "" for path in matches]


def has_defect(mask: ImageSource) -> bool:
    """Return whether `mask` has a visible pixel that is not 0. An unreadable one does not show that there is none."""
    with suppress(BadImage, OSError), open_image(mask, None, raw=True) as image:
        height, width, _ = image.shape
        for rows in split_rows(range(height), width, BLOCK_PIXELS):
            samples = image.read_region(rows, slice(0, width))
            values = samples[..., :-1][samples[..., -1] > 0] if image.has_alpha else samples
            if (values > 0).any():
                return True
        return False
    return True


def select_good_rows(collection: Collection, images: object) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows of `collection` to train a detector on, and notes on the others. `images` is what was listed.

    They are the rows of the training split, if there is one, that have neither a defect's label nor a defect mask.
    """
    is_directory = isinstance(images, str | os.PathLike) and not collection.manifest and len(collection.rows) > 1
    collection, masks = find_defect_masks(collection, is_directory)
    rows = collection.rows.assign(_defect_mask=masks, _is_defective=list(map(bool, classify_rows(collection.rows))))
    notes = []
    if "split" in rows and (is_training := rows["split"] == "train").any() and not is_training.all():
        rows = rows[is_training]
        notes.append(f"Left out {format_count((~is_training).sum(), 'image')} outside the training split.")
    if (is_defective := rows["_is_defective"]).any():
        example, rows = rows["image"][is_defective].iloc[0], rows[~is_defective]
        notes.append(f"Left out {format_count(is_defective.sum(), 'image')} with a defect's label, such as {example}.")
    sources = [ImageSource(path) for path in rows["_defect_mask"]]
    is_marked = np.array(map_in_threads(lambda mask: bool(mask.file) and has_defect(mask), sources), bool)
    if is_marked.any():
        examples, rows = format_list(rows["image"][is_marked], 2), rows[~is_marked]
        notes.append(f"Left out {format_count(is_marked.sum(), 'image')} whose mask marks a defect: {examples}.")
    if rows.empty:
        remedy = "If the masks mark what to inspect, name them with --masks." if is_marked.any() else "Add good images."
        raise Refused(f"{collection.root} has no good image to train on. {' '.join(notes)} {remedy}")
    return rows, notes
