"""`Maps`: the area fractions of a run's maps, with their intervals and what the user should know about them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..datasets.treatments import TreatmentDesign
from ..evaluation.treatments import TreatmentComparison, compare_treatments
from ..formatting import format_count, format_list
from ..images.resampling import is_same_size
from ..io.storage import open_filesystem, translate_storage_errors
from ..io.tables import to_records
from . import intervals
from .annotations import Legend, format_labels
from .intervals import Estimate, Estimates, normalize_counts
from .measurement import MIN_LABELLED_FRACTION, MapRecord, MapScores, RasterRecord, score_pair_counts
from .volume_profile import build_profile

FRACTION_COLUMNS = ["image", "class", "value", "pixels", "fraction"]  # the first ones, which every release writes
OBJECTS_FILE_NAME = "objects.csv"
MAX_ORDINARY_UNKNOWN_FRACTION = 0.2
MAX_SPACING_RATIO = 1.5
MEASURING_REMEDY = "To measure it, label a sample with --points 200, or give --truth for some images."
VOLUME_MEASURING_REMEDY = "To measure it, give --truth for some volumes."


@dataclass
class Maps:
    """The result of `map_images`.

    Attributes
    ----------
    folder : the directory of the maps, `fractions.csv` and `report.html`.
    fractions : a row for each image and class: `image`, `class`, its `value` in the map, `pixels`, their `fraction` of
        the classified pixels, a 95% interval from `low` to `high`, their `area` in `unit`, and the image's
        `unknown_fraction`. A truth adds `corrected_fraction`, and unless it is a table of points, `iou` and
        `true_fraction`. Stacks add `page`. The `area` of a volume is its `volume`.
    profile : for volumes, the `pixels` and `fraction` of each class in each slice `z`, which lies at `position`.
    scores : the agreement with the truth over all images, or None without one.
    computed, kept : how many images this run mapped, and how many were up to date.
    failures : the reason for each image that was not mapped.
    notes : warnings about the images, the truth and the masks.
    unknown_fraction : the fraction of all unmasked pixels that are out of distribution, and count in no class.
    unscored_fraction : the fraction of the truth's pixels that are not annotated or are masked, or None without one.
    interval_basis : sentences that say what the intervals cover.
    comparison : with `by`, each class's mean fraction over the specimens of each treatment, and their differences.
    """

    folder: str
    fractions: pd.DataFrame
    profile: pd.DataFrame = field(repr=False)
    scores: MapScores | None
    computed: int
    kept: int
    failures: dict[str, str]
    notes: list[str]
    unknown_fraction: float
    unscored_fraction: float | None
    interval_basis: str
    _totals: pd.DataFrame = field(repr=False)
    comparison: TreatmentComparison | None = None

    def read_objects(self) -> pd.DataFrame:
        """Return `objects.csv`, which `map_images` writes with `objects=True`."""
        filesystem, path = open_filesystem(location := f"{self.folder}/{OBJECTS_FILE_NAME}")
        with translate_storage_errors(location), filesystem.open(path, "rb") as file:
            return pd.read_csv(file, converters={"image": str, "class": str})

    def totals(self) -> pd.DataFrame:
        """Return a row for each class, over all images. Its interval also covers the variation between the images."""
        return self._totals.copy()

    def summary(self) -> dict[str, Any]:
        """Return what `map --json` prints."""
        keys = "folder", "computed", "kept", "failures", "notes", "unknown_fraction", "unscored_fraction"
        attributes = {key: getattr(self, key) for key in (*keys, "interval_basis")}
        tables = {"classes": to_records(self._totals), "fractions": to_records(self.fractions)}
        attributes |= {"comparison": self.comparison.summary()} if self.comparison else {}
        return attributes | (asdict(self.scores) if self.scores else {}) | tables


def compare_fractions(design: TreatmentDesign, fractions: pd.DataFrame) -> TreatmentComparison:
    """Compare the treatments of `design` by `Maps.fractions`. A specimen's images count by their classified pixels."""
    fields = [name for name in ("image", "page") if name in fractions]
    weights = fractions.groupby(fields, dropna=False)["pixels"].transform("sum")
    columns = {"image": fractions["image"], "quantity": fractions["class"], "value": fractions["fraction"]}
    return compare_treatments(design, pd.DataFrame(columns).assign(weight=weights), is_composition=True)


class TrainingErrors(NamedTuple):
    """What training measured on held-out annotations, as in `MapModel`."""

    fraction_errors: Sequence[Sequence[float]] = ()
    scores: MapScores | None = None


class _Basis(NamedTuple):
    """The `estimates` from one source of evidence on the classifier's error, and a `description` of that source."""

    estimates: Estimates
    description: str
    is_correction: bool = False


class FractionSummary:
    """The `records` of a run, by image, as arrays with a row for each field: an image, or a slice of a stack."""

    def __init__(self, records: Mapping[str, MapRecord], legend: Legend) -> None:
        self.records, self.legend = records, legend
        self.fields: list[tuple[str, int | None]] = []  # the image, and the page of a slice
        for image, record in records.items():
            self.fields += [(image, page) for page in record.pages] or [(image, None)]
        self.stratum_sizes = np.array([counts for record in records.values() for counts in record.pixel_counts])
        self.pixel_counts = self.stratum_sizes[:, :-1]
        self.error_counts = np.array([counts for record in records.values() for counts in record.error_counts])
        image_sizes = [np.sum(record.pixel_counts, axis=0) for record in records.values()]
        self.image_stratum_sizes = np.array(image_sizes)
        self.pair_counts: list[list[list[int]] | None] = []
        for record in records.values():
            self.pair_counts += record.pair_counts or [None] * len(record.pixel_counts)

        # For a field with a full truth: the pixels of each true class and of any other, and of each mapped class.
        self.true_counts = np.zeros_like(self.stratum_sizes)
        self.scored_counts = np.zeros_like(self.pixel_counts)
        self.full_pair_counts = list[list[list[int]]]()
        for index, pairs in enumerate(self.pair_counts):
            if pairs and _is_fully_labelled(counts := np.array(pairs)):
                self.true_counts[index], self.scored_counts[index] = counts[1:, 1:].sum(1), counts[1:, 1:-1].sum(0)
                self.full_pair_counts.append(pairs)
        self.true_fractions = normalize_counts(self.true_counts)[:, :-1]

    def build_maps(
        self, training: TrainingErrors, points: np.ndarray | None, has_truth: bool, **attributes: Any
    ) -> Maps:
        """Return `Maps` with `attributes`. `points` are as for `intervals.estimate_from_points`."""
        names, basis = self.legend.names, self._select_basis(training, points)
        scores = score_pair_counts(all_pairs := list(filter(None, self.pair_counts)), names)
        fractions = normalize_counts(self.pixel_counts)
        images, pages = zip(*self.fields, strict=True)
        table = self._build_table(self.pixel_counts, basis.estimates.fields.include(fractions), basis.is_correction)
        table.insert(0, "image", np.repeat(images, len(names)))
        geometries = [self.records[image].geometry for image in images]
        areas = self.pixel_counts * np.array([geometry.pixel_area for geometry in geometries])[:, None]
        table["area"] = areas.ravel()
        table["unit"] = np.repeat([geometry.area_unit for geometry in geometries], len(names))
        if any(are_volumes := [geometry.volume is not None for geometry in geometries]):
            table["volume"] = table["area"].where(np.repeat(are_volumes, len(names)))
        table["unknown_fraction"] = normalize_counts(self.stratum_sizes)[:, -1].repeat(len(names))
        if any(page is not None for page in pages):
            table["page"] = pd.Series(pages, dtype="Int64").repeat(len(names)).array

        total_counts, total = self.pixel_counts.sum(axis=0), basis.estimates.total
        total = intervals.add_image_variation(total, self.image_stratum_sizes[:, :-1])
        # A correction that is estimated may exclude the mapped fraction. One that is exact spans it, as in a field.
        is_estimated = basis.is_correction and len(self.full_pair_counts) < len(self.fields)
        total = total.include(total.value if is_estimated else normalize_counts(total_counts))
        totals = self._build_table(total_counts, total, basis.is_correction)
        if table["unit"].nunique() == 1:
            totals = totals.assign(area=areas.sum(axis=0), unit=geometries[0].area_unit)
        if has_truth:
            field_scores = [score_pair_counts([pairs] if pairs else [], names) for pairs in self.pair_counts]
            table.insert(len(FRACTION_COLUMNS), "iou", _list_ious(field_scores, names))
            table["true_fraction"] = self.true_fractions.ravel()
            totals["true_fraction"] = normalize_counts(self.true_counts.sum(axis=0))[:-1]
            totals["iou"] = _list_ious([scores], names)

        pair_counts = np.sum(all_pairs, axis=0)
        attributes["notes"] = [*attributes["notes"], *self._iter_notes(has_truth)]
        return Maps(
            fractions=table,
            profile=build_profile(self.records, self.legend),
            scores=scores,
            unknown_fraction=float(self.stratum_sizes[:, -1].sum() / max(self.stratum_sizes.sum(), 1)),
            unscored_fraction=float(1 - pair_counts[1:, 1:].sum() / pair_counts.sum()) if all_pairs else None,
            interval_basis=self._describe_intervals(basis),
            _totals=totals,
            **attributes,
        )

    def _build_table(self, pixel_counts: np.ndarray, estimate: Estimate, is_correction: bool) -> pd.DataFrame:
        """Return a row for each item of `pixel_counts`, whose last axis is the class."""
        field_count = pixel_counts.size // len(self.legend.names)
        columns = {"pixels": pixel_counts, "fraction": normalize_counts(pixel_counts)}
        columns |= {"corrected_fraction": estimate.value} if is_correction else {}
        columns |= {"low": estimate.low, "high": estimate.high}
        table = pd.DataFrame({"class": self.legend.names * field_count, "value": self.legend.values * field_count})
        return table.assign(**{name: values.ravel() for name, values in columns.items()})

    def _select_basis(self, training: TrainingErrors, points: np.ndarray | None) -> _Basis:
        """Return the estimates from the best evidence that there is."""
        if points is not None:
            estimates = intervals.estimate_from_points(self.stratum_sizes, points)
            return _Basis(estimates, f"Its error was measured at {format_count(len(points), 'point')}.", True)
        errors = self.true_fractions - normalize_counts(self.scored_counts)
        errors = errors[~np.isnan(errors[:, 0])]
        if len(errors) and (scores := score_pair_counts(self.full_pair_counts, self.legend.names)):
            estimates = intervals.estimate_from_errors(
                self.pixel_counts, self.true_fractions, errors, 1 - scores.accuracy
            )
            fields = format_count(len(errors), "slice" if len(self.fields) > len(self.records) else "image")
            return _Basis(estimates, f"Its error was measured on the truth of {fields}.", True)
        if training.fraction_errors and training.scores:
            errors, no_truth = np.array(training.fraction_errors), np.full(self.pixel_counts.shape, np.nan)
            estimates = intervals.estimate_from_errors(
                self.pixel_counts, no_truth, errors, 1 - training.scores.accuracy
            )
            return _Basis(estimates, f"Its error was measured in training, on {len(errors)} held-out images.")
        has_volumes = any(record.geometry.volume for record in self.records.values())
        remedy = VOLUME_MEASURING_REMEDY if has_volumes else MEASURING_REMEDY
        return _Basis(
            intervals.estimate_from_confidence(self.pixel_counts, self.error_counts),
            "Its error cannot be known from strokes or image labels alone. The intervals include only the errors that "
            f"its confidence predicts, so the true fractions may lie outside them. {remedy}",
        )

    def _describe_intervals(self, basis: _Basis) -> str:
        image_count = np.count_nonzero(self.image_stratum_sizes[:, :-1].any(axis=1))
        if image_count > 1:
            scope = f"cover the variation between the {image_count} images, and the classifier's error"
        else:
            scope = "cover the classifier's error in this one image, and not the variation between images"
        return f"The 95% intervals {scope}. {basis.description}"

    def _iter_notes(self, has_truth: bool) -> Iterator[str]:
        records, sizes = self.records, dict(zip(self.records, self.image_stratum_sizes, strict=True))
        if has_truth and (images := [image for image, record in records.items() if not record.pair_counts]):
            yield f"No truth for {format_count(len(images), 'image')}: {format_list(images)}."
        if labels := sorted({label for record in records.values() for label in record.missing_labels}):
            missing, known = format_labels(labels), format_labels(self.legend.labels)
            yield f"The truth has values of no class, which count as wrong: {missing}. The classes are {known}."
        if has_truth and any(self.pair_counts) and not self.full_pair_counts:
            yield (
                f"No truth gives the model's classes to {MIN_LABELLED_FRACTION:.0%} of an image, so the true fractions "
                "are unknown. Its scores may be too high, as partial annotations tend to avoid the difficult pixels."
            )
        if images := [image for image in records if not sizes[image].any()]:
            yield f"Every pixel is masked out, transparent or nodata in {format_list(images)}."
        shares = {image: counts[-1] / counts.sum() for image, counts in sizes.items() if counts.any()}
        if images := [image for image, share in shares.items() if share > MAX_ORDINARY_UNKNOWN_FRACTION]:
            images.sort(key=shares.__getitem__, reverse=True)
            items = format_list(f"{shares[image]:.0%} of {image}" for image in images)
            yield f"Unknown, as unlike the training images: {items}. The fractions describe only the rest."


def iter_pixel_size_notes(records: Mapping[str, RasterRecord], model_size: float | None) -> Iterator[str]:
    """Yield a note on the images that were resampled to `model_size` metres, or that needed it if that is None."""
    sizes = {image: size for image, record in records.items() if (size := record.geometry.file_pixel_size)}
    if model_size and (images := [image for image in sizes if not is_same_size(sizes[image], model_size)]):
        yield f"Resampled to the model's pixel size of {model_size:.3g} m: {format_list(images)}."
    map_sizes = filter(None, (record.geometry.pixel_size for record in records.values()))
    sides = [math.sqrt(y * x) for y, x in map_sizes]
    if not model_size and sides and not is_same_size(low := min(sides), high := max(sides)):
        yield (
            f"The pixel sizes range from {low:.3g} to {high:.3g} m, and the images were not resampled, so their "
            "fractions may not be comparable. The model has no pixel size; give that of its images with --resolution."
        )


def iter_slice_spacing_notes(
    records: Mapping[str, RasterRecord], model_size: float | None, slice_spacing: float | None
) -> Iterator[str]:
    """Yield a note on the volumes that have no slices as near as those that a model with `slice_spacing` compares."""
    if not model_size or not slice_spacing:
        return
    max_distance = MAX_SPACING_RATIO * max(slice_spacing, 1) * model_size
    if images := [image for image, record in records.items() if record.geometry.slice_distance > max_distance]:
        yield (
            f"The slices are farther apart than the {slice_spacing * model_size:.3g} m of training, so the results "
            f"may be wrong: {format_list(images)}. Train on volumes with such slices."
        )


def _is_fully_labelled(pair_counts: np.ndarray) -> bool:
    """Return whether nearly all unmasked pixels have a true class of the model, by `count_class_pairs`."""
    return bool(pair_counts[1:-1, 1:].sum() >= max(MIN_LABELLED_FRACTION * pair_counts[:, 1:].sum(), 1))


def _list_ious(all_scores: Sequence[MapScores | None], names: Sequence[str]) -> list[float]:
    """Return the IoU of each of `names` in each of `all_scores`, with NaN where there is none."""
    ious = (scores.iou[name] if scores else None for scores in all_scores for name in names)
    return [math.nan if iou is None else iou for iou in ious]
