"""`Detections`: each image's verdict and defect regions, and the detector's scores against any truth."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from ...datasets.defect_truth import ImageTruth
from ...formatting import format_count, format_list
from ...io.tables import to_records
from ..anomaly.metrics import ScoreHistograms, compute_image_auroc
from .heat_maps import Measurement, Region
from .measurement import InspectedImage

DETECTION_COLUMNS = ["image", "score", "is_anomalous", "region_count", "error"]
REGION_COLUMNS = ["image", "region", "score", "top", "left", "height", "width", "pixels", "area", "unit"]
SIZE_COLUMNS = ["equivalent_diameter", "axis_major_length", "axis_minor_length"]
METRIC_NAMES = ("image_auroc", "pixel_auroc", "aupro", "sensitivity", "false_alarm_rate")


@dataclass(frozen=True)
class DetectionScores:
    """A detector's scores on the test images. One that lacks the images or masks that it needs is NaN.

    Attributes
    ----------
    image_auroc, pixel_auroc : the probability that a defective image, or pixel, scores above a good one.
    aupro : the mean detected fraction of a defect's area, averaged over pixel false-positive rates of 0 to 0.3.
    sensitivity, false_alarm_rate : the anomalous fraction of the defective images, and of the good ones.
    defective_count, detected_count, good_count, false_alarm_count : the images behind those fractions.
    kinds : a row for each `kind` of defect, with its `image_count`, `detected_count` and `detection_rate`.
    """

    image_auroc: float
    pixel_auroc: float
    aupro: float
    sensitivity: float
    false_alarm_rate: float
    defective_count: int
    detected_count: int
    good_count: int
    false_alarm_count: int
    kinds: pd.DataFrame = field(repr=False, compare=False)

    @classmethod
    def from_test_images(cls, table: pd.DataFrame, histograms: ScoreHistograms) -> Self:
        """Score the rows of `Detections.test_images`, and their pixels' `histograms`."""
        is_defective, is_anomalous = (table[name].astype(bool) for name in ("is_defective", "is_anomalous"))
        detections, alarms = is_anomalous[is_defective], is_anomalous[~is_defective]
        aggregations = {"image_count": "size", "detected_count": "sum", "detection_rate": "mean"}
        return cls(
            image_auroc=compute_image_auroc(table["score"], is_defective),
            pixel_auroc=histograms.pixel_auroc,
            aupro=histograms.aupro,
            sensitivity=float(detections.mean()),
            false_alarm_rate=float(alarms.mean()),
            defective_count=len(detections),
            detected_count=int(detections.sum()),
            good_count=len(alarms),
            false_alarm_count=int(alarms.sum()),
            kinds=detections.groupby(table["kind"][is_defective]).agg(**aggregations).reset_index(),
        )

    def summary(self) -> dict[str, Any]:
        """Return the scores for JSON, with None for NaN."""
        values: dict[str, Any] = vars(self) | {"kinds": to_records(self.kinds)}
        return values | {name: None for name in METRIC_NAMES if math.isnan(values[name])}

    def __str__(self) -> str:
        parts = []
        if self.defective_count:
            count = format_count(self.defective_count, "defective image")
            parts.append(f"{self.detected_count} of {count} detected ({self.sensitivity:.1%})")
        if self.good_count:
            alarms, count = (
                format_count(self.false_alarm_count, "false alarm"),
                format_count(self.good_count, "good image"),
            )
            parts.append(f"{alarms} in {count} ({self.false_alarm_rate:.1%})")
        return ", and ".join(parts)

    def format_rankings(self) -> str:
        """Return the scores that do not depend on the threshold, or "" if there are none."""
        values = {"Image AUROC": self.image_auroc, "Pixel AUROC": self.pixel_auroc, "AUPRO": self.aupro}
        return " ".join(f"{name}: {value:.1%}." for name, value in values.items() if not math.isnan(value))


@dataclass
class Detections:
    """The result of `detect`.

    Attributes
    ----------
    output_directory : that of the heat maps, `detections.csv`, `regions.csv` and `report.html`.
    images : a row for each image: `image`, `score`, `is_anomalous`, `region_count` and `error`. One that failed has
        only its error. A truth adds `is_defective` and `kind`, which are missing for all but the test images.
    regions : a row for each region above the threshold, with its highest `score`, its box, `area` and lengths.
    scores : the agreement with the truth, or None without one.
    computed, kept : how many heat maps this run computed, and how many were up to date.
    failures : the reason for each image that has no verdict.
    notes : remarks on the truth and on resampling.
    """

    output_directory: str
    threshold: float
    images: pd.DataFrame = field(repr=False)
    regions: pd.DataFrame = field(repr=False)
    scores: DetectionScores | None
    computed: int
    kept: int
    failures: dict[str, str]
    notes: list[str]

    @property
    def anomalous_count(self) -> int:
        return int(self.images["is_anomalous"].sum())

    @property
    def test_images(self) -> pd.DataFrame:
        """The rows of `images` that `scores` are measured on."""
        return self.images[self.images["is_defective"].notna()] if self.scores else self.images[:0]

    def format_verdict(self) -> str:
        """Return how many images are anomalous, and how many failed."""
        count, failure_count = self.anomalous_count, len(self.failures)
        images = format_count(len(self.images) - failure_count, "image")
        verdict = (
            f"{count} of {images} {'is' if count == 1 else 'are'} anomalous." if count else f"No anomaly in {images}."
        )
        if failure_count:
            verdict += f" {format_count(failure_count, 'other has', 'others have')} failed, with no verdict."
        return verdict

    def summary(self) -> dict[str, Any]:
        """Return what `detect --json` prints."""
        values = {"output_directory": self.output_directory, "threshold": self.threshold}
        values |= self.scores.summary() if self.scores else {}
        counts = {"computed": self.computed, "kept": self.kept, "failures": self.failures, "notes": self.notes}
        return values | counts | {"images": to_records(self.images)}


class DetectionSummary:
    """The `inspected` images of a run and their `measurements`, both by image id."""

    def __init__(self, inspected: Mapping[str, InspectedImage], measurements: Mapping[str, Measurement]) -> None:
        self.inspected, self.measurements = inspected, measurements
        verdicts = {image: _get_true_verdict(inspected[image].truth, measurements[image]) for image in inspected}
        self.training_ids = [
            image
            for image in inspected
            if inspected[image].truth.is_in_training_split or measurements[image].is_training_image
        ]
        has_good_images = False in verdicts.values()
        for image in self.training_ids:
            del verdicts[image]
        # Where nothing else marks an image as good, the masks are those of the defective images alone.
        self.assumed_good_ids = []
        if not has_good_images and any(measurements[image].has_marked_defect for image in verdicts):
            unmasked_ids = (image for image in verdicts if not inspected[image].truth.masks)
            self.assumed_good_ids = [image for image in unmasked_ids if verdicts[image] is None]
        verdicts |= dict.fromkeys(self.assumed_good_ids, False)
        self.unlabelled_ids = [image for image, verdict in verdicts.items() if verdict is None]
        self.true_verdicts = {image: verdict for image, verdict in verdicts.items() if verdict is not None}

    def build_detections(
        self, image_ids: Sequence[str], threshold: float, failures: dict[str, str], **attributes: Any
    ) -> Detections:
        """Return `Detections` with `attributes`, and with a row for each of `image_ids`."""
        table, scores = pd.DataFrame({"image": image_ids}), None

        def build_column(values: Mapping[str, object], dtype: str) -> pd.Series:
            return pd.Series(list(map(values.get, image_ids)), dtype=dtype)

        table["score"] = build_column({image: item.record.score for image, item in self.inspected.items()}, "float64")
        table["is_anomalous"] = (table["score"] > threshold).astype("boolean").mask(table["score"].isna())
        region_counts = {image: len(measurement.regions) for image, measurement in self.measurements.items()}
        table["region_count"] = build_column(region_counts, "Int64")
        table["error"] = [failures.get(image, "") for image in image_ids]
        if verdicts := self.true_verdicts:
            table["is_defective"] = build_column(verdicts, "boolean")
            kinds = {image: self.inspected[image].truth.kind for image in verdicts if verdicts[image]}
            table["kind"] = build_column(kinds, "str")
            scores = DetectionScores.from_test_images(table[table["is_defective"].notna()], self._sum_histograms())
        tables = [
            _build_region_table(image, self.inspected[image], item)
            for image, item in self.measurements.items()
            if item.regions
        ]
        regions = (
            pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=REGION_COLUMNS + SIZE_COLUMNS)
        )
        notes = list(self._iter_notes())
        return Detections(
            threshold=threshold,
            images=table,
            regions=regions,
            scores=scores,
            failures=failures,
            notes=notes,
            **attributes,
        )

    def _list_unlocated_defects(self) -> list[str]:
        """Return the defective test images that have no mask, or an empty one. Their pixels have no truth."""
        verdicts = self.true_verdicts
        return [image for image in verdicts if verdicts[image] and not self.measurements[image].has_marked_defect]

    def _sum_histograms(self) -> ScoreHistograms:
        unlocated_ids = set(self._list_unlocated_defects())
        measurements = (self.measurements[image] for image in self.true_verdicts if image not in unlocated_ids)
        return sum((ScoreHistograms.from_json(item.histograms) for item in measurements), ScoreHistograms())

    def _iter_notes(self) -> Iterator[str]:
        def describe(image_ids: list[str]) -> str:
            return f"{format_count(len(image_ids), 'image')}, such as {image_ids[0]}"

        if self.training_ids:
            yield f"Not counted as test images, since they are for training: {describe(self.training_ids)}."
        if self.assumed_good_ids:
            yield f"Taken as good, since they have no defect mask: {describe(self.assumed_good_ids)}."
        if self.unlabelled_ids and self.true_verdicts:
            yield f"Not counted as test images, since they have no label or mask: {describe(self.unlabelled_ids)}."
        if errors := [f"{image} ({item.mask_error})" for image, item in self.measurements.items() if item.mask_error]:
            yield f"Unusable masks: {format_list(errors, 3)}."
        unlocated_ids = self._list_unlocated_defects()
        if unlocated_ids and any(measurement.has_marked_defect for measurement in self.measurements.values()):
            yield f"Not in the pixel scores, since no mask marks their defect: {describe(unlocated_ids)}."


def _get_true_verdict(truth: ImageTruth, measurement: Measurement) -> bool | None:
    """Return whether the label or the mask shows a defect, or None if there is neither."""
    if truth.is_defective is None:
        return measurement.has_marked_defect
    return truth.is_defective or bool(measurement.has_marked_defect)


def _build_region_table(image_id: str, image: InspectedImage, measurement: Measurement) -> pd.DataFrame:
    """Return REGION_COLUMNS and SIZE_COLUMNS, with the `page` of a stack and the position of a georaster's boxes."""
    fields = dict(zip(Region._fields, map(np.array, zip(*measurement.regions, strict=True)), strict=True))
    geometry, pixel_counts, boxes = image.record.geometry, fields["pixel_count"], (fields["start"], fields["stop"])
    table = pd.DataFrame({"image": image_id, "region": np.arange(len(pixel_counts)) + 1, "score": fields["score"]})
    table = table.assign(**geometry.build_box_columns(*boxes), pixels=pixel_counts)
    table = table.assign(area=pixel_counts * geometry.pixel_area, unit=geometry.area_unit)
    table[SIZE_COLUMNS] = np.column_stack([fields["equivalent_diameter"], fields["axis_lengths"]])
    if geometry.volume:
        table["volume"] = table["area"]
    if image.record.pages:
        table["page"] = pd.array(np.take(image.record.pages, fields["slice_index"]), "Int64")
    return table.assign(**geometry.build_ground_columns(*boxes))
