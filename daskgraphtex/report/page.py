"""The report of a store: its collection, thumbnails and commands, with the sections on evaluations and the audit."""

import os
import shlex
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from .. import __version__
from ..config.options import format_flags
from ..config.settings import join_spec
from ..datasets.collection import sort_naturally
from ..descriptors.record import ASSUMED_SIZE_KEY, READ_OPTION_PREFIX, WEIGHTS_HASH_KEY, parse_read_options
from ..errors import DamagedStore, Refused
from ..evaluation import stored
from ..evaluation.audit import AuditFindings
from ..evaluation.metrics import Evaluation
from ..evaluation.results import read_failures, summarize_store
from ..execution.executor import Executor, open_in_process_executor
from ..features.selection import Selection
from ..features.targets import Target
from ..images.tiling import Tiling
from ..io.outputs import Output
from ..io.storage import PathLike, is_url
from ..store.reader import Store
from ..store.row_images import RowImages
from ..store.schema import PIXEL_SIZE
from ..store.table import StoreTable
from .audit import build_audit_section
from .charts import FigureSet
from .evaluations import EvaluationSections
from .overview import describe_detector, describe_unevaluated, get_row_noun
from .rendering import MAX_LISTED, load_template, prepare_report_output
from .slides import build_slide_section
from .thumbnails import render_with_thumbnails
lazy from ..dense.detection.results import Detections
lazy from ..models.detector import Detector

TITLE = "texture report"
PROVENANCE_KEYS = ("version", WEIGHTS_HASH_KEY, ASSUMED_SIZE_KEY)  # of a descriptor's record; they are not settings


class DetectionSection(NamedTuple):
    """What the report of `run` says about its detector. `link` leads to the report of its `detections`, if any."""

    image_count: int
    detections: Detections | None
    link: str

    @classmethod
    def from_results(cls, detector: Detector, detections: Detections | None, report_location: str) -> Self:
        link = ""
        if detections and not is_url(report_location) and not is_url(detections.output_directory):
            path = os.path.relpath(detections.output_directory, os.path.dirname(report_location))
            link = f"{quote(os.fsencode(PurePath(path).as_posix()))}/report.html"
        return cls(detector.image_count, detections, link)


def write_report(
    store: PathLike,
    output: PathLike = "report.html",
    *,
    thumbnails: bool = True,
    figures: PathLike | None = None,
    figure_format: str = "svg",
) -> Path | str:
    """Write the report of `store` as one HTML file that needs no network, and return its path or URL.

    Parameters
    ----------
    thumbnails : show the images themselves.
    figures, figure_format : a directory in which to save each chart too, as "svg" or "pdf".
    """
    return render_report(store, output, thumbnails, figures=FigureSet(figures, figure_format))


def render_report(
    location: PathLike,
    output: PathLike,
    thumbnails: bool,
    findings: AuditFindings | None = None,
    figures: FigureSet | None = None,
    headline: Evaluation | None = None,
    detection: DetectionSection | None = None,
) -> Path | str:
    """Do `write_report` for a caller that has the audit's `findings`, or a model's `headline` or `detection`."""
    store, report, figures = Store.open(location), create_report_output(output), figures or FigureSet()
    (summaries, outdated), table = stored.read_current_evaluations(store), StoreTable(store)
    info = summarize_store(store, summaries, outdated)
    done_counts = {name: status["done"] for name, status in info["descriptors"].items() if status["done"]}
    evaluations = [stored.StoredEvaluation(table, key, summary) for key, summary in summaries.items()]
    descriptor = next(iter(done_counts), None)
    with open_in_process_executor() as executor:
        headline_key = stored.compute_evaluation_key(headline.summary()) if headline else None
        sections = EvaluationSections(table, figures, executor).build(evaluations, headline_key, descriptor)
        if descriptor and not findings:
            findings = _run_audit(table, done_counts, evaluations[-1].target if evaluations else Target(), executor)
    path, row_noun = PurePath(store.location), get_row_noun(Tiling.from_options(store.header))
    sentences = None
    if detection:
        sentences = describe_detector(detection.image_count, detection.detections)
    elif not evaluations:
        sentences = describe_unevaluated(info["classes"], info["rows"] - info["gone"], row_noun)
    render = partial(
        load_template("page.html").render,
        sections,
        name=path.parent.name if path.name == "features.zarr" else path.name.removesuffix(".zarr"),
        title=TITLE,
        version=__version__,
        sentences=sentences,
        row_noun=row_noun,
        info=info,
        detection=detection,
        ids=store.read_column("image"),
        collection=_summarize_collection(store),
        slides=descriptor and build_slide_section(store, parse_read_options(store.read_record(descriptor)), thumbnails),
        audit=findings and build_audit_section(store, findings, thumbnails),
        failures=dict(item for name in info["descriptors"] for item in read_failures(store, name).items()),
        records={name: store.read_record(name) for name in store.header.descriptors},
        commands=format_commands(store, summaries),
    )
    images = RowImages.from_store(store, descriptor) if thumbnails and descriptor else None
    page = render_with_thumbnails(render, images)
    figures.save()
    with report.open() as file:
        file.write(page.encode())
    return report.location if is_url(report.location) else Path(report.location)


def create_report_output(path: PathLike, store_name: str | None = None) -> Output:
    """Return the output at `path`, which may replace only a previous report: one of `store_name`, if that is given."""
    return prepare_report_output(path, TITLE, f"a report of {store_name}" if store_name else "a report", store_name)


def _run_audit(table: StoreTable, counts: dict[str, int], target: Target, executor: Executor) -> AuditFindings | None:
    """Audit `table` by the descriptors with the highest `counts` of done rows; None if no row has them all."""
    features = ",".join(name for name, count in counts.items() if count == max(counts.values()))
    try:
        return AuditFindings.from_table(table, Selection.parse(table, features), None, executor, target)
    except DamagedStore:
        raise
    except Refused:
        return None


def _summarize_collection(store: Store) -> dict[str, Any]:
    """Count the decoded images by size and by format, and give (label, count, first row) for each class."""
    table = store.read_columns(["label", "width", "height", "format", "bits", "present", PIXEL_SIZE])
    decoded = table[table["present"].astype(bool) & (table["width"] > 0)]
    names = store.header.descriptors
    classes = decoded.reset_index().groupby("label")["index"].agg(["size", "first"])
    return {
        "sizes": Counter(decoded.value_counts(["width", "height"]).to_dict()),
        "formats": Counter(decoded.value_counts(["format", "bits"]).to_dict()),
        "pixel_sizes": Counter(decoded[decoded[PIXEL_SIZE] > 0].value_counts([PIXEL_SIZE]).to_dict()),
        "resolutions": sorted({*filter(None, (store.read_record(name).get("reading_resolution") for name in names))}),
        "classes": list(classes.loc[sort_naturally(classes.index)].head(MAX_LISTED).itertuples()),
    }


def get_discovery_options(store: Store) -> dict[str, Any]:
    """Return the options that `store` keeps for all its descriptors, where they are set."""
    options = {key: getattr(store.header, key) for key in ("tiles", "tile_size", "regions", "float_white")}
    return {key: value for key, value in (store.header.discovery_options | options).items() if value}


def format_commands(store: Store, summaries: dict[str, dict[str, Any]]) -> list[str]:
    """Return the commands that reproduce `store` and the evaluations with these `summaries`, without local paths."""
    descriptors = [_format_descriptor_arguments(name, store.read_record(name)) for name in store.header.descriptors]
    shared_options = get_discovery_options(store)
    shared_flags = format_flags(shared_options | {key: key.upper() for key in shared_options.keys() & {"annotations"}})
    shared_flags += ["--root=ROOT"] if store.header.manifest_root else []
    shared_flags += ["--masks=MASKS"] if store.header.has_masks else []
    shared_flags += ["--forget-reading"] if len({tuple(flags) for _, *flags in descriptors}) > 1 else []
    commands = [("extract", "IMAGES", "STORE", "-d", *arguments, *shared_flags) for arguments in descriptors]
    features_by_options, train_commands = defaultdict[tuple[str, ...], list[str]](list), []
    for summary in summaries.values():
        has_target = summary["target"] != "label" or stored.is_regression_summary(summary)
        options = ["--target", summary["target"]] if has_target else []
        for key in filter(summary.get, ("where", "by", "positive")):
            options += [f"--{key}", summary[key]]
        if "augmentations" in summary:
            method = "--features", summary["features"], "--classifier", summary["classifier"]
            options += [f"--{name}={rate}" for name, rate in summary.get("operating_point", {}).items()]
            train_commands.append(("train", "STORE", "MODEL", *method, *options))
        elif classifier := summary["repeat_with"]:  # an estimator object has no SPEC
            options += ["--alter", summary["alter"]] if "alter" in summary else []
            flags = "--classifier", classifier, "--protocol", summary["protocol"], *options
            features_by_options[flags] += ["--features", summary["features"]]
    commands += [("evaluate", "STORE", *features, *options) for options, features in features_by_options.items()]
    return [shlex.join(["daskgraphtex", *words]) for words in (*commands, *dict.fromkeys(train_commands))]


def _format_descriptor_arguments(name: str, record: dict[str, Any]) -> list[str]:
    """Return the SPEC of the descriptor `name`, followed by the flags of its read options."""
    values = {key: value for key, value in record.items() if value is not None and key not in PROVENANCE_KEYS}
    values |= {key: PurePath(value).name for key, value in values.items() if isinstance(value, str) and "/" in value}
    kind, option_keys = values.pop("descriptor"), [key for key in values if key.startswith(READ_OPTION_PREFIX)]
    flags = format_flags({key.removeprefix(READ_OPTION_PREFIX): values.pop(key) for key in option_keys})
    return [join_spec(kind, values | ({} if name == kind else {"name": name})), *flags]
