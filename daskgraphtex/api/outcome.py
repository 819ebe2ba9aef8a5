"""The result of a job, and the summary that `run` prints."""

from dataclasses import dataclass, field
from pathlib import Path

from ..dense.detection.results import Detections
from ..evaluation.display_names import describe_baseline, describe_choice, describe_protocol, describe_specimen
from ..evaluation.metrics import Evaluation, find_rare_classes
from ..formatting import format_count, format_list
from ..io.storage import quote_path
from ..models.detector import Detector
from ..models.image_model import Model
from ..store.extraction.execute import Extraction
from .audit import Audit


@dataclass
class Outcome:
    """The result of `run` or `demo`: the extraction, the evaluations, and the locations of the store and the report.

    Attributes
    ----------
    audit, model, model_file : of a job that trains a model, as `run` of images does.
    headline : the most conservative valid evaluation of that model, whose metrics the model carries.
    detections : if the model is a detector, as for one training class, its results on the test images.
    obstacle : the reason why such a job has no model.
    to_label : a manifest to fill in, with the most useful images first, if there were no labels.
    collections : of a job with several, each one's own outcome by name. The other fields then cover them all.
    """

    extraction: Extraction
    evaluations: list[Evaluation]
    store: str
    report: Path | str | None
    audit: Audit | None = None
    model: Model | Detector | None = None
    model_file: str | None = None
    obstacle: str | None = None
    to_label: str | None = None
    collections: dict[str, Outcome] = field(default_factory=dict)
    headline: Evaluation | None = None
    detections: Detections | None = None

    @classmethod
    def from_collections(cls, collections: dict[str, Outcome]) -> Outcome:
        """Combine the outcomes of several collections, whose stores share one directory."""
        total, evaluations = Extraction(0), list[Evaluation]()
        for name, outcome in collections.items():
            for key, count in vars(outcome.extraction).items():
                if isinstance(count, int):
                    setattr(total, key, getattr(total, key) + count)
            total.failures |= {f"{name}/{image}": reason for image, reason in outcome.extraction.failures.items()}
            evaluations += outcome.evaluations
        return cls(total, evaluations, outcome.store.rpartition("/")[0], None, collections=collections)

    def lines(self) -> list[str]:
        """Return the summary that `run` prints at the end, if it audited the images."""
        if not self.audit:
            return []
        failures = [f"{format_count(self.extraction.failed, 'image')} failed"] if self.extraction.failed else []
        problems = "; ".join([*failures, *self.audit.problems()]) or "nothing wrong was found"
        evaluation = self.headline or next(iter(self.evaluations), None)
        detector_notes = self.model.notes if isinstance(self.model, Detector) else []
        detector_notes = [*detector_notes, *(self.detections.notes if self.detections else ())]
        notes = dict.fromkeys([*(evaluation.notes if evaluation else ()), *detector_notes, *self.audit.notes])
        entries = [*self._describe_model(), ("Data", f"{problems}."), *(("Note", note) for note in notes)]
        reports = [self.report, *([f"{self.detections.output_directory}/report.html"] if self.detections else [])]
        for title, report in zip(("Report", "Defects"), reports, strict=False):
            entries.append((title, str(report).removeprefix(f"{Path.cwd().as_posix()}/")))
        if self.to_label:
            advice = f"fill in a few labels for each class, from the top of {(manifest := quote_path(self.to_label))}"
            entries.append(("To train", f"{advice}, then: daskgraphtex run {manifest}"))
        if self.model_file and isinstance(self.model, Detector):
            entries.append(("New images", f"daskgraphtex detect {quote_path(self.model_file)} NEW_IMAGES DIRECTORY"))
        elif self.model_file:
            predict_command = f"daskgraphtex predict {quote_path(self.model_file)}"
            if evaluation and (count := evaluation.left_out.get(f"no {evaluation.target}")):
                command = f"{predict_command} {quote_path(self.store)} -o predictions.csv"
                entries.append(("The rest", f"for the {count} with no {evaluation.target}: {command}"))
            entries.append(("New images", f"{predict_command} NEW_IMAGES"))
        return [f"{f'{title}:':12}{text}" for title, text in entries]

    def _describe_model(self) -> list[tuple[str, str]]:
        """Return the titles and texts of the summary's first lines."""
        if not self.model:
            return [("No model", str(self.obstacle))]
        if isinstance(self.model, Detector):
            images = format_count(self.model.image_count, "image")
            cause = "there are no labels" if self.to_label else "there is one class to train on"
            entries = [("Model", f"{cause}, so it is a defect detector, which takes {images} as good.")]
            if scores := self.detections and self.detections.scores:
                entries.append(("Test", f"{scores}. {scores.format_rankings()}".rstrip()))
            elif self.detections:
                entries.append(("Test", self.detections.format_verdict()))
            return entries
        if not self.headline:
            cause = "there are no labels" if self.model.classes == [""] else "there is one class to train on"
            return [("Model", f"{cause}, so it only measures the novelty of a new image.")]
        score = ("Accuracy" if self.headline.classes else "Fit", _describe_score(self.headline))
        choice = ("Chosen", describe_choice(self.model.classifier, self.model.features))
        return [score, *_describe_decisions(self.headline), choice]


def _describe_decisions(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return the titles and texts of the lines on AUC, on the positive class, and on rare classes."""
    entries, summary = [], evaluation.summary()
    if evaluation.auc_interval and (len(evaluation.classes) == 2 or evaluation.positive is not None):
        low, high = evaluation.auc_interval
        entries.append(("AUC", f"{evaluation.auc:.3f} (95% interval: {low:.3f}–{high:.3f}). Guessing gives 0.5."))
    rates = []
    for name in filter(summary.__contains__, ("sensitivity", "specificity")):
        low, high = summary[f"{name}_interval"]
        rates.append(f"{name} {summary[name]:.1%} ({100 * low:.1f}–{high:.1%})")
    if rates:
        threshold = "" if evaluation.threshold is None else f", at a threshold of {evaluation.threshold:.3g}"
        entries.append(("Positive", f"for {evaluation.positive}, {' and '.join(rates)}{threshold}."))
    if evaluation.classes and (names := find_rare_classes(per_class := evaluation.per_class)):
        recalls = (f"{per_class[name]['recall']:.0%} for {name} ({per_class[name]['tested']} tested)" for name in names)
        entries.append(("Rare", f"the recall is {format_list(recalls)}."))
    return entries


def _describe_score(evaluation: Evaluation) -> str:
    """Return sentences with the score of `evaluation`, its interval and its baseline."""
    subject = f"for each held-out {describe_specimen(evaluation.by)}" if evaluation.by else "on held-out images"
    (low, high), method = evaluation.interval, f"{subject}, by {describe_protocol(evaluation.protocol)}"
    if evaluation.classes:
        text = (
            f"{evaluation.accuracy:.1%} {method} (95% interval: {100 * low:.1f}–{high:.1%}; balanced: "
            f"{evaluation.balanced_accuracy:.1%}). The majority baseline is {evaluation.chance:.1%}."
        )
    else:
        text = (
            f"R² {evaluation.r2:.3f} for {evaluation.target} {method} (95% interval: {low:.2f} to {high:.2f}). "
            f"The RMSE is {evaluation.rmse:.4g}, and that of predicting the mean is {evaluation.chance_rmse:.4g}."
        )
    if evaluation.confounder:
        text += f" {describe_baseline(evaluation.confounder, evaluation.baseline, not evaluation.classes)}"
    return text + (" The model does not clearly beat it." if low <= evaluation.baseline else "")
