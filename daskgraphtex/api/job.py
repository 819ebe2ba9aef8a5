"""A job: extract one collection, evaluate it, optionally train a model, and write the report."""

import inspect
import posixpath
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BeforeValidator

from ..config.options import EACH_BAND, DiscoveryOptions, ReadOptions, UpdateOptions, parse_arguments
from ..config.settings import Settings
from ..datasets.collection import resolve_path
from ..datasets.defect_truth import discover_inspected_images, find_truths
from ..datasets.discovery import discover_collection
from ..descriptors.base import Descriptor
from ..descriptors.record import parse_read_options
from ..errors import DamagedStore, Refused
from ..estimators.registry import list_default_selections, resolve_estimator_and_target
from ..evaluation.audit import AuditFindings
from ..evaluation.metrics import Evaluation
from ..evaluation.rules import OperatingPoint
from ..evaluation.sample import Sample, find_class
from ..evaluation.source import FeatureSource
from ..evaluation.splitters import SplitPlan
from ..evaluation.stored import compute_input_digest, save_evaluation
from ..execution.session import ClusterSession, DaskClient
from ..features.selection import Selection
from ..features.table import FILE_PROPERTY_COLUMNS
from ..features.targets import LABEL, Target, list_target_columns, resolve_by_column
from ..images.tiling import Tiling
from ..io.storage import is_url, open_filesystem
from ..models.detector import Detector
from ..models.file import prepare_model_output
from ..models.training import TrainingRequest
from ..progress import log_info
from ..report.audit import LABELLING_MANIFEST_NAME, write_labelling_manifest
from ..report.page import DetectionSection, create_report_output, get_discovery_options, render_report
from ..store.extraction.execute import Extraction
from ..store.extraction.options import format_band_name
from ..store.reader import Store, is_store
from .audit import Audit
from .detect import Inspection
from .evaluate import evaluate
from .extract import run_extraction
from .outcome import Outcome
from .train_detector import train_detector

DETECTIONS_DIRECTORY_NAME = "detections"  # beside the model
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str | Mapping) else value)


class EvaluationStep(Settings):
    """One [[evaluations]] table. Its keys are arguments of `evaluate`, and the rates are those of `train`."""

    kind = "evaluations"

    features: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    classifier: Any = None
    protocol: Any = None
    target: str | None = None
    where: str | None = None
    alter: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()
    by: str | None = None
    positive: str | int | None = None
    sensitivity: float | None = None
    specificity: float | None = None

    @property
    def operating_point(self) -> OperatingPoint | None:
        return OperatingPoint.from_arguments(self.sensitivity, self.specificity, self.positive)

    @property
    def has_decision_keys(self) -> bool:
        return bool(self.by) or self.positive is not None


@dataclass
class PipelineJob:
    """The validated settings of a job for one collection."""

    images: str
    store: str
    report: str
    descriptors: dict[str, Descriptor]
    steps: list[EvaluationStep] | None = None  # None evaluates every descriptor with the defaults, if there are labels
    discovery_options: DiscoveryOptions = field(default_factory=DiscoveryOptions)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    update_options: UpdateOptions = field(default_factory=UpdateOptions)
    thumbnails: bool = True
    model: str | None = None  # where to save the model of the first step, which must then exist

    def run(self, session: ClusterSession, is_last: bool = True) -> Outcome:
        return self.process_store(self.extract(session), session, is_last)

    def check_outputs(self) -> None:
        """Refuse a report or a model that could not be written."""
        create_report_output(self.report)
        if self.model:
            prepare_model_output(self.model)

    def extract(self, session: ClusterSession) -> Extraction:
        self.check_outputs()
        self._check_decision_keys()
        options = self.discovery_options, self.read_options, self.update_options
        return run_extraction(self.images, self.store, self.descriptors, *options, session)

    def _check_decision_keys(self) -> None:
        """Refuse an unknown `by` or `positive` before a first extraction, from a listing of the whole images.

        An existing store's remembered options can give other columns, so its steps are checked when they run.
        """
        steps = [step for step in self.steps or () if step.has_decision_keys]
        if not steps or is_store(self.store):
            return
        options = replace(self.discovery_options, annotations=None)
        rows = discover_collection(self.images, options, self.read_options, tiling=Tiling()).rows
        has_final_labels = not self.discovery_options.annotations and rows[LABEL].any()
        for step in steps:
            if step.by:
                resolve_by_column([*rows.columns.drop("_stamp"), *FILE_PROPERTY_COLUMNS], step.by)
            if step.positive is not None and has_final_labels and step.target in (None, LABEL):
                find_class(rows.loc[rows[LABEL] != "", LABEL].unique(), step.positive)

    def process_store(self, extraction: Extraction, session: ClusterSession, is_last: bool = True) -> Outcome:
        """Run every stage after `extraction`. The last job of a `session` releases its nodes before the report."""
        outcome, steps, findings = Outcome(extraction, [], self.store, None), self.steps, None
        if self.update_options.dry_run:
            return outcome
        if steps is None:
            steps = [EvaluationStep()] if any(Store.open(self.store).read_column("label")) else []
        if self.model:
            training = self._build_training_request(model_step := steps[0])
            findings, steps = _audit_training_rows(training, session), steps[1:]
            outcome.audit = Audit.from_findings(findings, training.source.table.read_column("image"))
            self._train_model(training, self.model, model_step, outcome, session)
            if not outcome.evaluations and findings.is_unlabelled and not is_url(self.model):
                outcome.to_label = self._prepare_labelling_manifest(findings, Path(self.model).parent)
        for step in steps:
            outcome.evaluations += self._evaluate_step(step, session)
        if is_last:
            session.release_nodes()
        detection = None
        if isinstance(outcome.model, Detector):
            detection = DetectionSection.from_results(outcome.model, outcome.detections, self.report)
        outcome.report = render_report(
            self.store, self.report, self.thumbnails, findings, headline=outcome.headline, detection=detection
        )
        return outcome

    def list_stored_names(self) -> list[str]:
        """Return the store's names for the job's descriptors. One that is read band by band has a name per band."""
        stored_names, names = Store.open(self.store).header.descriptors, list[str]()
        for name in self.descriptors:
            band_names = [stored for stored in stored_names if stored.startswith(format_band_name(name, ""))]
            names += band_names if self.read_options.channel == EACH_BAND or name not in stored_names else [name]
        return names

    def read_collection_options(self) -> dict[str, Any]:
        """Return the discovery and read options that the store keeps, from this run and from earlier ones."""
        store, name = Store.open(self.store), self.list_stored_names()[0]
        header, read_options = store.header, parse_read_options(store.read_record(name)).to_descriptor_record()
        masks = header.mask_location and resolve_path(header.source, header.mask_location)
        options = get_discovery_options(store) | read_options | {"root": header.manifest_root, "masks": masks}
        options |= {} if name in self.descriptors else {"channel": EACH_BAND}
        return {key: value for key, value in options.items() if value not in (None, "") and value is not False}

    def _prepare_labelling_manifest(self, findings: AuditFindings, directory: Path) -> str:
        """Return the manifest to fill in. It is written to `directory`, unless the job's input already is one."""
        if self.images.endswith(f"/{LABELLING_MANIFEST_NAME}"):
            return self.images
        return write_labelling_manifest(Store.open(self.store), findings.rows_to_label, directory)

    def _build_training_request(self, step: EvaluationStep) -> TrainingRequest:
        source = FeatureSource(self.store)
        estimator, target = resolve_estimator_and_target(step.classifier, source.table, step.target)
        selection = Selection.parse(source.table, self._list_selections(step)[0])
        options: dict[str, Any] = {"where": step.where, "descriptors": self._list_kinds(), "protocol": step.protocol}
        options |= {"by": step.by, "positive": step.positive, "operating_point": step.operating_point}
        return TrainingRequest(source, selection, estimator, target, **options)

    def _train_model(
        self, training: TrainingRequest, path: str, step: EvaluationStep, outcome: Outcome, session: ClusterSession
    ) -> None:
        """Train a model, save it at `path` and record it in `outcome`. If the labels do not suffice, record why."""
        names = training.selection.descriptor_names
        try:
            one_class_sample = training.find_one_class_sample()
            sample = one_class_sample or Sample.from_table(
                training.source.table, names, step.where, training.target, step.by, step.positive
            )
            training.build_plan(sample)
            if not one_class_sample:
                SplitPlan.from_protocol(sample, training.estimator, step.protocol, training.selection.feature_count)
        except DamagedStore:
            raise
        except Refused as error:
            if step.has_decision_keys:
                raise
            filesystem, file = open_filesystem(path)
            outcome.obstacle = f"{error}" + (f" {path} is still an earlier run's." if filesystem.exists(file) else "")
            return
        if (
            one_class_sample
            and self._can_train_detector(training, step)
            and self._train_detector(path, outcome, session)
        ):
            return
        if not one_class_sample and (step.protocol or step.alter or len(self._list_selections(step)) > 1):
            log_info("Evaluating on held-out images.")
            outcome.evaluations += self._evaluate_step(step, session)
        log_info("Training the model.")
        input_digest = compute_input_digest(store := Store.open(self.store), sorted(names))
        model, evaluations = training.train_model(session)
        model.save(path)
        for evaluation in evaluations:
            save_evaluation(store, evaluation, sorted(names), input_digest, is_repeatable=False)
        outcome.evaluations += evaluations
        outcome.model, outcome.model_file, outcome.headline = model, path, next(iter(evaluations), None)

    def _can_train_detector(self, training: TrainingRequest, step: EvaluationStep) -> bool:
        """Return whether `step` leaves the features and rows open, and the store's rows are images or tiles."""
        options = self.read_collection_options()
        is_specific = step.features or step.where or step.has_decision_keys or training.target != Target()
        return not (is_specific or options.get("regions") or options.get("channel") == EACH_BAND)

    def _train_detector(self, path: str, outcome: Outcome, session: ClusterSession) -> bool:
        """Train a detector, save it at `path` and test it. Return False if the images do not suit one."""
        options = self.read_collection_options()
        options = {key: options[key] for key in options.keys() & inspect.signature(train_detector).parameters.keys()}
        log_info("Training a defect detector.")
        try:
            detector = train_detector(self.images, device=session.options.device or "auto", **options)
        except Refused as error:
            log_info(f"No detector: {error}")
            return False
        detector.save(path)
        outcome.model, outcome.model_file = detector, path

        (discovery_options,) = parse_arguments(options, DiscoveryOptions)
        collection = discover_inspected_images(self.images, discovery_options, detector.read_options)
        collection, truths = find_truths(collection, self.images)
        is_tested = [not truth.is_in_training_split for truth in truths]
        if not all(is_tested) or any(truth.masks for truth in truths):
            collection = replace(collection, rows=collection.rows.loc[is_tested], notes=[])
            inspection = Inspection(
                detector, detector.read_options, 1, None, self.thumbnails, self.update_options.timeout
            )
            directory = posixpath.join(posixpath.dirname(path), DETECTIONS_DIRECTORY_NAME)
            test_truths = list(compress(truths, is_tested))
            outcome.detections = inspection.run(collection, test_truths, directory, lambda: nullcontext(session))
        return True

    def _evaluate_step(self, step: EvaluationStep, session: ClusterSession) -> list[Evaluation]:
        arguments: dict[str, Any] = step.to_dict() | {"features": self._list_selections(step)}
        del arguments["sensitivity"], arguments["specificity"]
        return evaluate(self.store, **arguments, descriptors=self._list_kinds(), client=cast(DaskClient, session))

    def _list_selections(self, step: EvaluationStep) -> list[str]:
        return list(step.features) or list_default_selections(step.classifier, self.list_stored_names())

    def _list_kinds(self) -> list[str]:
        """Return the kinds or import paths of the job's descriptors. The user named them, so they are trusted."""
        store = Store.open(self.store)
        return [store.read_record(name)["descriptor"] for name in self.list_stored_names()]


def _audit_training_rows(training: TrainingRequest, session: ClusterSession) -> AuditFindings:
    table, selection = training.source.table, training.selection
    log_info("Auditing the images.")
    with training.source.open_executor([selection], session) as executor:
        findings = AuditFindings.from_table(table, selection, training.where, executor, training.target)
    if findings.is_unlabelled and training.target == Target() and (columns := list_target_columns(table)):
        findings.notes.append(f"To predict a column in place of labels, name it, as with --target {columns[0]}.")
    return findings
