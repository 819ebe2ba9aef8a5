"""The labelled rows that an evaluation uses, and which of them belong together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ..config.settings import describe_unknown_name
from ..errors import Refused
from ..features.queries import find_usable_rows
from ..features.table import FeatureTable
from ..features.targets import LABEL, Target, find_missing_values, get_regression_hint, resolve_by_column
from ..formatting import format_count, format_list
from .units import count_units_per_class, cut_scenes, infer_specimens, merge_units

UNITS_PER_STRATUM, MAX_STRATA = 20, 10
OVERLAP_REASON = "overlaps another window"
ID_FIELDS = ("y", "duplicate_ids", "explicit_units", "scenes", "units")  # consecutive integers from 0
# One command builds the same sample several times, and inferring specimens reads features and runs a permutation test.
_SPECIMEN_CACHES = WeakKeyDictionary[FeatureTable, dict[tuple[object, ...], tuple[np.ndarray, str]]]()


@dataclass
class Sample:
    """The rows to train and test on. Each array but `classes` has one entry per row.

    Classes and units are numbered in the order of names and image ids, so that splits ignore the table's order.
    """

    rows: np.ndarray  # ascending indices into the table
    classes: np.ndarray  # for a numeric target, one class holds all rows
    y: np.ndarray  # indices into `classes`
    groups: np.ndarray  # "" for none
    duplicate_ids: np.ndarray  # equal for duplicates
    explicit_units: np.ndarray  # equal for rows that a group, a duplicate or a lookalike links
    scenes: np.ndarray  # equal for rows that a duplicate, a lookalike or an overlap links
    units: np.ndarray  # equal for rows that any of those, or an inferred specimen, links
    is_overlapping: np.ndarray
    is_gap: np.ndarray  # between the cells of a scene that holds a whole class
    specimens: np.ndarray  # inferred; "" for none
    specimen_source: str
    split: np.ndarray
    exclusion_counts: dict[str, int]  # of the table's other rows, by reason
    numeric_targets: np.ndarray | None = None
    by: str | None = None  # the column whose values get one answer each
    by_values: np.ndarray | None = None
    positive: str | None = None  # the class to detect

    @classmethod
    def from_table(
        cls,
        table: FeatureTable,
        descriptors: Sequence[str],
        where: str | None,
        target: Target,
        by: str | None = None,
        positive: object = None,
    ) -> Sample:
        """Select the rows that satisfy `where` and have a `target` value. Refuse a target that cannot be predicted."""
        sample = cls.from_labelled_rows(
            table, descriptors, where, target, by, {OVERLAP_REASON: table.find_overlapping_rows()}
        )
        classes, row_count = sample.classes, len(sample.rows)
        if target.is_number and np.ptp(sample.truth) == 0:
            raise Refused(f'"{target.name}" is {sample.truth[0]:g} in every usable row. Add rows with other values.')
        if not target.is_number and len(classes) < 2:
            raise Refused(
                f'Every usable row is of one class, "{classes[0]}", and an accuracy needs two or more. '
                "Add another class, or run train for a model that measures novelty."
            )
        if 3 * len(classes) > row_count and (hint := get_regression_hint(target.name, classes)):
            raise Refused(f"There are {len(classes)} classes among only {row_count} rows. {hint}")
        return sample.set_positive(positive)

    @classmethod
    def from_labelled_rows(
        cls,
        table: FeatureTable,
        descriptors: Sequence[str],
        where: str | None,
        target: Target,
        by: str | None,
        exclusions: dict[str, np.ndarray],
    ) -> Sample:
        """Select the rows that satisfy `where`, have values of `target` and of `by`, and are in none of `exclusions`.

        Rows with the same value of `by` join one unit. Without groups, "group" stands for the inferred specimens.
        """
        values, is_missing = target.read_values(table)
        exclusions, by_values = {f"no {target.name}": is_missing} | exclusions, None
        if by := by and resolve_by_column(table.columns, by):
            has_no_value = find_missing_values(column := table.read_column(by))
            if not has_no_value.all():
                exclusions, by_values = exclusions | {f"no {by}": has_no_value}, column
        rows, counts = find_usable_rows(table, descriptors, where, exclusions)
        labels = np.full(len(rows), target.name, object) if target.is_number else values[rows].astype(object)
        sample = _build_sample(table, descriptors, target, rows, labels, counts)
        sample = replace(sample, numeric_targets=values[rows] if target.is_number else None)
        if not by:
            return sample
        if by_values is not None:
            return sample.group_by(by, by_values[rows])
        if by == "group" and sample.specimen_source:
            return sample.group_by(
                by, np.where(sample.specimens == "", table.read_column("image")[rows], sample.specimens)
            )
        raise Refused(f"--by {by}: no row has a {by}. {format_by_advice(by)}")

    @classmethod
    def from_single_class(
        cls, table: FeatureTable, descriptors: Sequence[str], where: str | None, target: Target, ignore_split: bool
    ) -> Sample | None:
        """Select the rows of the only class, or all rows if none has a label. Return None for any other target.

        If the collection has a split, only its training rows count: in a defect data set, those are the good parts.
        """
        if target.is_number:
            return None
        values, is_missing = target.read_values(table)
        rows, counts = find_usable_rows(table, descriptors, where, {OVERLAP_REASON: table.find_overlapping_rows()})
        split = table.read_column("split")[rows]
        if not ignore_split and {"train"} < {*pd.unique(split)} - {""}:
            rows = rows[split == "train"]
        labels = values[labelled_rows := rows[~is_missing[rows]]].astype(object)
        if len(pd.unique(labels)) == 1:
            return _build_sample(table, descriptors, target, labelled_rows, labels, counts)
        if len(labels) or target.name != LABEL:
            return None
        return _build_sample(table, descriptors, target, rows, np.full(len(rows), "", object), counts)

    @classmethod
    def from_all_rows(cls, table: FeatureTable, names: Sequence[str], where: str | None, target: Target) -> Sample:
        """Select every row that has the descriptors `names` and satisfies `where`.

        Rows with no value form the class "", and all rows with a number form one class.
        """
        values, is_missing = target.read_values(table)
        rows, counts = find_usable_rows(table, names, where)
        labels = np.where(is_missing, "", np.array(target.name, object) if target.is_number else values.astype(object))
        return _build_sample(table, names, target, rows, labels[rows], counts)

    def group_by(self, by: str, by_values: np.ndarray) -> Sample:
        """Return the sample in which the rows that share one of `by_values` get one answer, and are in one unit."""
        keys = pd.factorize(by_values)[0]
        explicit_units, units = merge_units(self.explicit_units, keys), merge_units(self.units, keys)
        return replace(self, by=by, by_values=by_values, explicit_units=explicit_units, units=units)

    def set_positive(self, positive: object) -> Sample:
        """Return the sample with the class `positive`, if any. Refuse an unknown one, or specimens that need one."""
        if positive is not None and self.numeric_targets is not None:
            raise Refused("--positive names a class, and the target is a number. For classes, add --classifier lda.")
        sample = replace(self, positive=None if positive is None else self.classes[find_class(self.classes, positive)])
        sample.pool_truth()
        return sample

    def pool_truth(self) -> Sample:
        """Return the sample in which each row has the truth of its specimen, if there is a `by`.

        That is the mean of its numbers, or else `positive` if any of its rows is, or else its only class.
        """
        if self.by_values is None:
            return self
        specimens, names = pd.factorize(self.by_values)
        if self.numeric_targets is not None:
            means = np.bincount(specimens, self.numeric_targets) / np.bincount(specimens)
            return replace(self, numeric_targets=means[specimens])
        specimen_y = np.empty(len(names), self.y.dtype)
        specimen_y[specimens] = self.y
        is_positive = np.bincount(specimens, self.y == self.positive_index) > 0
        is_mixed = (np.bincount(specimens, specimen_y[specimens] != self.y) > 0) & ~is_positive
        if is_mixed.any():
            labels = format_list(self.classes[np.unique(self.y[specimens == is_mixed.argmax()])])
            raise Refused(
                f"--by {self.by}: {format_count(int(is_mixed.sum()), 'value has', 'values have')} rows of several "
                f'classes, such as "{names[is_mixed.argmax()]}" ({labels}). Pass --positive LABEL to give that class '
                "to every value with a row of it, or leave such rows out with --where."
            )
        return replace(self, y=np.where(is_positive, self.positive_index or 0, specimen_y)[specimens])

    @property
    def positive_index(self) -> int | None:
        return None if self.positive is None else self.classes.tolist().index(self.positive)

    def select_rows(self, mask: np.ndarray) -> Sample:
        """Return the sample of the rows in `mask`, with its classes and units renumbered."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        columns = {name: array[mask] for name, array in arrays.items() if name != "classes"}
        columns |= {name: np.unique(columns[name], return_inverse=True)[1].astype(np.int32) for name in ID_FIELDS}
        return replace(self, **columns, classes=self.classes[np.unique(self.y[mask])])

    @property
    def truth(self) -> np.ndarray:
        """The values to predict: class indices, or floats."""
        return self.y if self.numeric_targets is None else self.numeric_targets

    @property
    def duplicate_count(self) -> int:
        """The number of rows that repeat another."""
        return len(self.rows) - int(self.duplicate_ids.max()) - 1

    @property
    def has_inferred_links(self) -> bool:
        """Whether overlaps or inferred specimens join rows that groups and duplicates do not."""
        return bool(self.is_gap.any() or self.units.max() < self.explicit_units.max())

    @property
    def has_groups(self) -> bool:
        return bool((self.groups != "").any())

    def format_specimen_advice(self) -> str:
        """Return the remedy for a sample with too few units."""
        advice = "Add images of other specimens."
        if self.has_groups or self.specimen_source:
            advice += " If the groups are not specimens, extract with --no-groups; tiles still stay with their image."
        if self.duplicate_count:
            advice += " Duplicates count as one image; audit lists them."
        if self.is_overlapping.any():
            advice += " Images that overlap count as one, so a class within one small scene has no unbiased score."
        return advice

    def compute_strata(self) -> np.ndarray:
        """Return each unit's stratum: its rarest class, which is the likeliest to be missing from one side.

        For a numeric target, the strata are quantile bins of the units' mean values.
        """
        if self.numeric_targets is not None:
            means = np.bincount(self.units, self.numeric_targets) / np.bincount(self.units)
            return _rank_values(means) * np.clip(len(means) // UNITS_PER_STRATUM, 1, MAX_STRATA) // len(means)
        strata = np.full(self.units.max() + 1, len(self.classes))
        np.minimum.at(strata, self.units, _rank_values(count_units_per_class(self.units, self.y))[self.y])
        return strata


def find_class(classes: Sequence[object] | np.ndarray, label: object) -> int:
    """Return the index of the `--positive` class `label` in `classes`. A number matches its text."""
    for index, name in enumerate(classes):
        if name == label or str(name) == str(label):
            return index
    raise Refused(f"--positive: {describe_unknown_name('class', str(label), list(map(str, classes)))}.")


def format_by_advice(by: str) -> str:
    """Return the remedy for rows that have no value in the column `by`."""
    if by == "group":
        return "Give groups by subdirectories, a manifest or --group-pattern."
    return "Only tiles, regions and windows have one." if by == "parent" else "Fill in that column."


def _build_sample(
    table: FeatureTable,
    descriptors: Sequence[str],
    target: Target,
    rows: np.ndarray,
    labels: np.ndarray,
    exclusion_counts: dict[str, int],
) -> Sample:
    """Link `rows`, which have the classes `labels`, into units."""
    codes, classes = pd.factorize(labels, sort=True)
    y, groups, scenes = codes.astype(np.int32), table.read_column("group")[rows], table.find_scenes().select(rows)
    duplicate_ids = pd.factorize(table.get_duplicate_ids(descriptors)[rows])[0]
    copies = merge_units(_rank_values(table.read_column("image")[rows]), duplicate_ids)
    copies = merge_units(copies, table.get_lookalike_ids()[rows])
    scene_ids, is_gap = cut_scenes(scenes, y)
    explicit_units = merge_units(copies, groups)
    units = merge_units(explicit_units, scene_ids)
    cache, key = _SPECIMEN_CACHES.setdefault(table, {}), (*descriptors, target.name, rows.tobytes(), y.tobytes())
    if key not in cache:
        cache[key] = infer_specimens(table, descriptors, target.name, rows, y, units)
    specimens, specimen_source = cache[key]
    return Sample(
        rows=rows,
        classes=classes,
        y=y,
        groups=groups,
        duplicate_ids=duplicate_ids,
        explicit_units=explicit_units,
        scenes=merge_units(copies, scene_ids),
        units=merge_units(units, specimens) if specimen_source else units,
        is_overlapping=scenes.is_overlapping,
        is_gap=is_gap,
        specimens=specimens,
        specimen_source=specimen_source,
        split=table.read_column("split")[rows],
        exclusion_counts=exclusion_counts,
    )


def _rank_values(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(values, kind="stable"))
