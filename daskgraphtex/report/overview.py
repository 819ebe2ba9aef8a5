"""The three sentences that open a report: how good the model is, against which baseline, and what to beware of."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..evaluation.display_names import describe_spec, describe_specimen
from ..evaluation.metrics import find_rare_classes
from ..evaluation.stored import Summary, is_regression_summary
from ..formatting import format_count, format_list
from ..images.tiling import Tiling
lazy from ..dense.detection.results import Detections

MAX_CAVEATS = 2
MIN_UNIT_COUNT = 30  # fewer independent specimens are a caveat
MIN_RECALL_GAP = 0.15  # below the accuracy, for a class to be a caveat
CONFOUNDER_CAVEAT = "the score may measure how the files were saved rather than their texture"


class EvaluationContext(NamedTuple):
    """What qualifies an evaluation's score, beyond its summary."""

    row_noun: str  # "image", "tile" or "region"
    tested_count: int  # of distinct rows, or with `by` of specimens
    unit_count: int  # of independent sets among them
    is_leaky: bool = False
    is_verified: bool = True  # whether training images would have been recognised among the tested ones
    unknown_classes: Sequence[str] = ()  # which the model lacks
    caveats: Sequence[str] = ()  # clauses that follow "Beware that", most serious first
    minor_caveats: Sequence[str] = ()  # likewise, after those that follow from the summary
    general_caveat: str = (
        "all images come from one collection, so the score can be lower with another site, camera or preparation"
    )


def get_row_noun(tiling: Tiling) -> str:
    """Return what one row is."""
    return "region" if tiling.regions else "tile" if tiling.has_tiles else "image"


def describe_evaluation(summary: Summary, context: EvaluationContext) -> list[str]:
    """Return the three sentences on the evaluation with this `summary`."""
    caveats = ", and that ".join(islice(_iter_caveats(summary, context), MAX_CAVEATS))
    return [_describe_score(summary, context), _describe_baseline(summary), f"Beware that {caveats}."]


def _describe_score(summary: Summary, context: EvaluationContext) -> str:
    noun = "specimen" if "by" in summary else context.row_noun
    subject = f"On {format_count(context.tested_count, noun)}"
    subject += " that it was not trained on" if context.is_verified and not context.is_leaky else ""
    subject += f", with one answer for each {describe_specimen(summary['by'])}" if "by" in summary else ""
    subject += f", altered by {describe_spec(summary['alter'])}" if "alter" in summary else ""
    low, high = summary["interval"]
    if is_regression_summary(summary):
        return (
            f"{subject}, the model predicts {summary['target']} with an average error of {summary['mae']:.3g} and an "
            f"R² of {summary['r2']:.2f} (95% interval: {low:.2f} to {high:.2f}), where 1 is perfect."
        )
    accuracy = f"is right {summary['accuracy']:.1%} of the time (95% interval: {low:.1%} to {high:.1%})"
    rates = []
    if "sensitivity" in summary:
        rates.append(f"finds {summary['sensitivity']:.1%} of those that are “{summary['positive']}”")
    if "specificity" in summary:
        rates.append(f"mistakes {1 - summary['specificity']:.1%} of the others for “{summary['positive']}”")
    return f"{subject}, the model {accuracy}" + (f"; it {' and '.join(rates)}." if rates else ".")


def _get_baseline(summary: Summary) -> float:
    return summary["baseline"] if "baseline" in summary else summary.get("chance", 0.0)


def _is_ranking_informative(summary: Summary) -> bool:
    """Return whether the AUC is clearly above chance, which for a rare class it can be at a low accuracy."""
    return "confounder" not in summary and summary.get("auc_interval", (0, 1))[0] > 0.5


def _describe_baseline(summary: Summary) -> str:
    baseline, is_number = _get_baseline(summary), is_regression_summary(summary)
    if "confounder" in summary:
        score = f"gives an R² of {baseline:.2f}" if is_number else f"is right {baseline:.1%} of the time"
        subject = f"Guessing from the {summary['confounder']} alone {score}"
    elif is_number:
        subject = f"Always predicting the average {summary['target']} gives an R² of 0"
    else:
        majority = max(summary["per_class"], key=lambda name: summary["per_class"][name]["tested"])
        subject = f"Always answering “{majority}” is right {baseline:.1%} of the time"
    if summary["interval"][0] > baseline:
        return f"{subject}, and the model clearly beats that baseline."
    is_ahead = summary["r2" if is_number else "accuracy"] > baseline
    verdict = "does not clearly beat that baseline" if is_ahead else "does no better than that baseline"
    if _is_ranking_informative(summary):
        verdict += f", although its AUC of {summary['auc']:.2f} is clearly above the 0.5 of guessing"
    return f"{subject}, and the model {verdict}."


def _iter_caveats(summary: Summary, context: EvaluationContext) -> Iterator[str]:
    """Yield clauses that follow "Beware that", most serious first. There is at least one."""
    if context.is_leaky:
        yield "the score is too high for new specimens, because some were used both to train and to test"
    if not context.is_verified:
        yield "the model's training images could not all be recognised, and any among these would inflate the score"
    if "confounder" in summary:
        yield CONFOUNDER_CAVEAT
    elif summary["interval"][0] <= _get_baseline(summary) and not _is_ranking_informative(summary):
        yield "this test gives no evidence that the model is useful"
    if context.unknown_classes:
        labels = format_list((f"“{label}”" for label in context.unknown_classes), 3)
        yield f"the model has no class for {labels}, and so is always wrong there"
    yield from context.caveats
    yield from _iter_class_caveats(summary, context.unknown_classes)
    if summary["where"]:
        yield f"only the rows where {summary['where']} were used"
    if context.unit_count < MIN_UNIT_COUNT:
        yield f"the test rests on only {format_count(context.unit_count, 'independent specimen')}"
    yield from context.minor_caveats
    yield context.general_caveat


def _iter_class_caveats(summary: Summary, unknown_classes: Sequence[str]) -> Iterator[str]:
    """Yield a clause on the class with the lowest recall if the accuracy hides it, or else on the rare classes."""
    per_class = {name: entry for name, entry in summary.get("per_class", {}).items() if name not in unknown_classes}
    recalls = {name: metrics["recall"] for name, metrics in per_class.items() if metrics["tested"]}
    if not recalls:
        return
    rare_classes, weakest = find_rare_classes(per_class), min(recalls, key=recalls.__getitem__)
    if recalls[weakest] < summary["accuracy"] - MIN_RECALL_GAP:
        kind = "rare class" if weakest in rare_classes else "class"
        outcome = f"recognised only {recalls[weakest]:.0%} of the time" if recalls[weakest] else "never recognised"
        yield f"the {kind} “{weakest}” is {outcome}"
    elif rare_classes:
        listing = format_list((f"“{name}” is recognised {recalls[name]:.0%} of the time" for name in rare_classes), 2)
        yield f"the accuracy says little about rare classes ({listing})"
    if len(recalls) == 1 and not unknown_classes:
        yield f"only the class “{weakest}” was tested"


def describe_detector(image_count: int, detections: Detections | None) -> list[str]:
    """Return the three sentences on a detector of `image_count` training images, and on its `detections`, if any."""
    subject = f"The model is a defect detector, which takes {format_count(image_count, 'training image')} as good"
    caveat = "Beware that it takes any defect in those training images for normal, and may flag any other change."
    if detections and detections.scores:
        baseline = "A detector that guesses flags defective images no more often than good ones, with an AUROC of 0.5."
        return [f"{subject}; on the test images the result is {detections.scores}.", baseline, caveat]
    baseline = "There is no baseline to compare it with until it is tested on known defects."
    return [f"{subject}, and how many defects it finds has not been measured.", baseline, caveat]


def describe_unevaluated(class_sizes: dict[str, int], row_count: int, row_noun: str) -> list[str]:
    """Return the three sentences on a collection of `row_count` rows that has no current evaluation."""
    subject = f"This collection of {format_count(row_count, row_noun)}"
    if not class_sizes:
        return [
            f"{subject} has no labels and no evaluation, so there is no score yet.",
            "A score and its baseline need labelled examples of two or more classes, or a number to predict.",
            "Beware that any clusters below only group similar textures, and need not be the classes that matter.",
        ]
    if len(class_sizes) == 1:
        return [
            f"{subject} has only one class, “{next(iter(class_sizes))}”, so there is no accuracy to measure.",
            "Always answering that class is never wrong here, so a useful baseline needs a second class.",
            "Beware that a model of one class can only say how unusual a new image is, and not what it shows.",
        ]
    majority = max(class_sizes, key=class_sizes.__getitem__)
    fraction = class_sizes[majority] / sum(class_sizes.values())
    return [
        f"{subject} in {len(class_sizes)} classes has no current evaluation, so there is no score yet.",
        f"Always answering “{majority}” is right {fraction:.1%} of the time, which is the baseline to beat.",
        "Beware that nothing below shows how well a model would do on new images.",
    ]
