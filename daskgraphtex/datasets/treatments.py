"""Each image's treatment and specimen, for a comparison by `--by`: from a table's columns, or from its directories."""

import re
from typing import NamedTuple

import pandas as pd

from ..config.options import DiscoveryOptions
from ..config.settings import describe_unknown_name
from ..errors import Refused
from ..formatting import format_count, format_list
from .collection import COLLECTION_COLUMNS, GEOREFERENCE_COLUMNS, find_column_name, find_common_prefix, sort_naturally
from .layouts import GENERIC_WORDS, IMAGE_WORDS, apply_pattern

MAX_TREATMENT_COUNT = 100  # every pair is tested
BUILT_IN_COLUMNS = {*COLLECTION_COLUMNS, *GEOREFERENCE_COLUMNS, "_stamp"} - {"label", "group"}
SPECIMEN_COLUMN = re.compile(r"group|(specimen|sample|patient|subject|animal|coupon)(_?(id|no|number|name))?")
GENERIC_DIRECTORIES = GENERIC_WORDS | IMAGE_WORDS
DIRECTORY_NAMES = ("directory", "folder")  # of `--by`, for the subdirectories of images that a table lists


class TreatmentDesign(NamedTuple):
    """The `treatment` and `specimen` of each image that has a treatment, in a `table` by image id."""

    by: str
    table: pd.DataFrame  # in the natural order of the treatments
    notes: list[str]


def assign_treatments(rows: pd.DataFrame, by: str, options: DiscoveryOptions) -> TreatmentDesign:
    """Return the design that the column `by` gives a collection's `rows`.

    If no table gives them any columns, the subdirectories are the treatments, whatever `by` calls them. A specimen is
    a group; or a value of a column that is named like one; or a directory within a treatment's; or else an image.
    """
    files, notes = rows.drop_duplicates("parent").set_index("parent", drop=False), list[str]()
    columns = [name for name in files if name not in BUILT_IN_COLUMNS and (files[name] != "").any()]
    column = find_column_name(columns, by)
    specimen_columns = [name for name in columns if name != column and SPECIMEN_COLUMN.fullmatch(name)]
    specimens = files[specimen_columns[0]] if specimen_columns else pd.Series("", files.index)
    if options.group_pattern:
        specimens = pd.Series(apply_pattern(files.index.tolist(), options.group_pattern, "group", notes), files.index)
    if column:
        treatments = files[column]
    elif columns and by not in DIRECTORY_NAMES:
        raise Refused(f"--by: {describe_unknown_name('column', by, columns)}.")
    else:
        treatments, inner_directories = split_directories(files.index, by)
        specimens = specimens.where(specimens != "", inner_directories)
    if (count := treatments[treatments != ""].nunique()) > MAX_TREATMENT_COUNT:
        raise Refused(f"--by {by} has {count} values, and at most {MAX_TREATMENT_COUNT} treatments can be compared.")
    if len(omitted_ids := files.index[treatments == ""]):
        subject = format_count(len(omitted_ids), "image has", "images have")
        notes.append(f"{subject} no {by}, and no part in the comparison: {format_list(omitted_ids)}.")
    if (specimens[treatments != ""] == "").all():
        notes.append(
            "Each image counts as a specimen. If several show the same one, give it a subdirectory, or name it with "
            "--group-pattern or --group-column; otherwise equal treatments may be called different."
        )
    table = pd.DataFrame({"treatment": treatments, "specimen": specimens.where(specimens != "", files["parent"])})
    ranks = {name: rank for rank, name in enumerate(sort_naturally(treatments.unique()))}
    table = table[treatments != ""].sort_values("treatment", key=lambda names: names.map(ranks), kind="stable")
    return TreatmentDesign(by, table, notes)


def split_directories(ids: pd.Index, by: str) -> tuple[pd.Series, pd.Series]:
    """Return each id's directory at the first level that varies, and its path to the next level, if there is one."""
    paths = [image_id.split("/")[:-1] for image_id in ids]
    depth = len(find_common_prefix(paths))
    treatments = pd.Series(["".join(path[depth : depth + 1]) for path in paths], ids)
    if (treatments == "").all():
        raise Refused(f"--by {by} needs a subdirectory for each {by}, or a table of the images with that column.")
    inner_names = ([name for name in path[depth + 1 :] if name.lower() not in GENERIC_DIRECTORIES] for path in paths)
    pairs = zip(treatments, inner_names, strict=True)
    return treatments, pd.Series([f"{treatment}/{names[0]}" if names else "" for treatment, names in pairs], ids)
