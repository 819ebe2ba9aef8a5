"""Print the results of the commands in `dense_commands`."""

from dataclasses import asdict

lazy import pandas as pd

import daskgraphtex as dgt

from ..formatting import format_count
from .output import MAX_LISTED_ITEMS, format_numbers, print_json, print_lines, print_table, redirect_for_output
from .treatment_output import print_treatments
lazy from ..dense.map_geometry import PIXEL_UNIT


def print_map_model(model: dgt.MapModel, path: str, as_json: bool) -> None:
    """Print the classes and held-out scores of `model`, which was saved to `path`."""
    scores, values = model.scores, model.legend.values
    with redirect_for_output(path):
        if as_json:
            summary = {"model": path, "classes": model.classes, "values": values, "held_out": model.held_out}
            print_json(summary | (asdict(scores) if scores else {}) | {"notes": model.notes})
            return
        print_lines(
            f"{path}: {len(model.classes)} classes." + f" On held-out {model.held_out}: {scores}." * bool(scores)
        )
        table = pd.DataFrame({"class": model.classes, "value": values})
        _print_classes(table.assign(iou=list(scores.iou.values())) if scores else table)


def print_maps(maps: dgt.Maps, as_json: bool) -> None:
    """Print the area fractions of `maps`, and any scores against the truth."""
    if as_json:
        print_json(maps.summary())
        return
    totals = maps.totals()
    if "unit" in totals:
        unit, areas = totals.pop("unit")[0], totals.pop("area")
        if not unit.startswith(PIXEL_UNIT):
            pattern = "{:.0f}" if areas.max() >= 1000 else "{:.4g}"
            totals.insert(list(totals).index("pixels") + 1, unit, format_numbers(areas, pattern))
    _print_classes(totals, "volume %" if len(maps.profile) else "area %")
    if maps.scores:
        print_lines(f"Against the truth: {maps.scores}.")
    if maps.unscored_fraction is not None:
        print_lines(f"Unscored: {maps.unscored_fraction:.1%} of the truth, as not annotated or masked.")
    print_lines(f"Unknown: {maps.unknown_fraction:.1%} of the pixels, which count in no class.", maps.interval_basis)
    print_lines(*(f"Note: {note}" for note in maps.notes))
    if maps.comparison:
        print_treatments(maps.comparison, as_percent=True)


def print_detector(detector: dgt.Detector, path: str, as_json: bool) -> None:
    """Print what `detector`, which was saved to `path`, was trained on."""
    with redirect_for_output(path):
        if as_json:
            names = ("false_alarm_rate", "supported_rate", "image_count", "group_count", "outliers", "notes")
            print_json({"model": path} | {name: getattr(detector, name) for name in names})
            return
        images, percent = format_count(detector.image_count, "good image"), 100 * detector.false_alarm_rate
        print_lines(f"{path}: a detector from {images}, with its threshold set for {percent:g}% of false alarms.")


def print_detections(detections: dgt.Detections, as_json: bool) -> None:
    """Print the verdict with the highest scores, and any scores against the truth; or everything as JSON."""
    if as_json:
        print_json(detections.summary())
        return
    ranked = detections.images.dropna(subset="score").sort_values("score", ascending=False, kind="stable")
    print_table(ranked[["image", "score", "is_anomalous", "region_count"]][:MAX_LISTED_ITEMS])
    if len(ranked) > MAX_LISTED_ITEMS:
        print_lines(f"These are the highest scores; detections.csv has all {len(ranked)}.")
    print_lines("", detections.format_verdict())
    if scores := detections.scores:
        print_lines(*filter(None, [f"Against the truth: {scores}.", scores.format_rankings()]))
        if len(kinds := scores.kinds) > 1:
            print_lines("")
            rates = format_numbers(100 * kinds["detection_rate"], "{:.1f}")
            print_table(kinds.assign(detection_rate=rates).set_axis(["kind", "images", "detected", "rate %"], axis=1))
    print_lines(*(f"Note: {note}" for note in detections.notes))


def _print_classes(table: pd.DataFrame, fraction_title: str = "") -> None:
    titles = {"fraction": fraction_title, "corrected_fraction": "corrected %", "low": "low %", "high": "high %"}
    titles |= {"true_fraction": "true %", "iou": "IoU %"}
    percentages = {name: format_numbers(100 * table[name].astype(float)) for name in titles if name in table}
    print_table(table.assign(**percentages).rename(columns=titles))
