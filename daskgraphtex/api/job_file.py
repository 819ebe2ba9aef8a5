"""Job files: collections, descriptors, evaluations, outputs and a cluster, in TOML."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import tomli_w

from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, UpdateOptions, parse_options
from ..config.settings import Settings, describe_unknown_name
from ..descriptors.base import Descriptor, resolve_descriptors
from ..errors import Refused
from ..estimators.registry import resolve_estimator
from ..evaluation.splitters import resolve_protocol
from ..execution.session import is_scheduler_address
from ..features.selection import check_block_names, split_selection
from ..images.transforms import resolve_perturbations
from ..io.outputs import STANDARD_OUTPUT
from ..io.storage import PathLike, is_url, resolve_location
from .job import ONE_OR_MORE, EvaluationStep, PipelineJob

TomlTable = dict[str, Any]
PATH_KEYS = ("masks", "root", "annotations")  # in [collection], besides "images"
COLLECTION_OPTIONS = (DiscoveryOptions, ReadOptions, UpdateOptions)
JOB_OPTIONS = (*COLLECTION_OPTIONS, ClusterOptions)


class JobDocument(Settings):
    """The top-level keys of a job file."""

    kind = "top level"

    collection: TomlTable | None = None
    collections: Annotated[tuple[TomlTable, ...], ONE_OR_MORE] = ()
    store: str | None = None
    report: str | None = None
    model: str | None = None
    thumbnails: bool = True
    descriptors: Annotated[tuple[Any, ...], ONE_OR_MORE] = ("micrograph",)
    evaluations: Annotated[tuple[TomlTable, ...], ONE_OR_MORE] | None = None
    cluster: TomlTable | None = None


class JobFile:
    """The `content` of the job file at `path`, and the caller's options, which override it."""

    def __init__(self, content: TomlTable, path: Path, overrides: TomlTable) -> None:
        self.document, self.path, self.overrides = JobDocument.parse(content), path, overrides

    def build_cluster_options(self) -> ClusterOptions:
        table = dict(self.document.cluster or {})
        if "scheduler" in table and not is_scheduler_address(str(table["scheduler"])):
            table["scheduler"] = self.resolve_path("scheduler", table["scheduler"])
        if self.overrides.keys() & {"workers", "scheduler", "slurm"}:
            table = {key: value for key, value in table.items() if key in ("wait", "device")}
        parse_options(table, ClusterOptions, category="key in [cluster]:")
        return parse_options(table | self.overrides, *JOB_OPTIONS)[-1]

    def build_single_job(self, images: PathLike | None = None, store: PathLike | None = None) -> PipelineJob:
        """Return the job of a file with one [collection]. `images` and `store` override the file's."""
        report, model, default_store = self.document.report, self.document.model, f"{self.path.stem}.zarr"
        store = resolve_location(store) if store else self.resolve_path("store", self.document.store or default_store)
        job = self._build_job(dict(self.document.collection or {}), images, store)
        if report:
            job.report = report if report == STANDARD_OUTPUT else self.resolve_path("report", report)
        if model:
            job.model, job.steps = self.resolve_path("model", model), job.steps or [EvaluationStep(classifier="auto")]
            if job.steps[0].classifier:
                resolve_estimator(job.steps[0].classifier).check_savable()
        return job

    def build_jobs(self, images: PathLike | None, store: PathLike | None) -> dict[str, PipelineJob]:
        """Return the job of each of [[collections]] by name, or else the single job under the name "".

        Several collections share the keys of [collection], and the directory that `store` names.
        """
        document, jobs = self.document, dict[str, PipelineJob]()
        if not document.collections:
            return {"": self.build_single_job(images, store)}
        if images:
            raise Refused("--images is for a job with one collection. Edit its [[collections]].")
        if document.report or document.model:
            raise Refused('With [[collections]], leave out "report" and "model". Each report goes beside its store.')
        directory = resolve_location(store) if store else self.resolve_path("store", document.store or self.path.stem)
        for collection in document.collections:
            table = (document.collection or {}) | collection
            name, protocol = table.pop("name", None), resolve_protocol(table.pop("protocol", None))
            name = str(name or PurePosixPath(self.resolve_path("images", table.get("images"))).stem)
            if not re.fullmatch(r"\w[\w .+-]*", name) or name.lower() in map(str.lower, jobs):
                raise Refused(f'"{name}" cannot name this collection. Give each its own plain name = "...".')
            jobs[name] = job = self._build_job(table, None, f"{directory}/{name}.zarr")
            if protocol:
                job.steps = [replace(step, protocol=protocol) for step in job.steps or [EvaluationStep()]]
        return jobs

    def _build_job(self, collection: TomlTable, images: PathLike | None, store: str) -> PipelineJob:
        declared_images, document = collection.pop("images", None), self.document
        collection |= {key: self.resolve_path(key, collection[key]) for key in PATH_KEYS if key in collection}
        parse_options(collection, *COLLECTION_OPTIONS, category="key in [collection]:")
        discovery, read, update, _ = parse_options(collection | self.overrides, *JOB_OPTIONS)
        if not images and declared_images is None:
            raise Refused('"images" is missing. Put images = "PATH" under [collection], or pass --images.')
        descriptors, tables = resolve_descriptors(document.descriptors, self.path.parent), document.evaluations
        steps = None if tables is None else [_parse_step(table, descriptors) for table in tables]
        for index, step in enumerate(steps or ()):
            if (point := step.operating_point) and (index or not document.model):
                raise Refused(
                    f'"{point.name}" sets the threshold of the saved model. '
                    'Put it in the first of [[evaluations]], and name a file with model = "FILE".'
                )
        images = resolve_location(images) if images else self.resolve_path("images", declared_images)
        local_store = str(self.path.parent / store.rpartition("/")[2]) if is_url(store) else store
        report = f"{local_store.removesuffix('.zarr')}.html"
        return PipelineJob(images, store, report, descriptors, steps, discovery, read, update, document.thumbnails)

    def resolve_path(self, key: str, value: Any) -> str:
        """Return the absolute location of the `value` of `key`, which may be relative to the job file."""
        if isinstance(value, str) and (location := _find_literal_path(value, self.path.parent)):
            return location
        if not isinstance(value, str) or re.search(r"[\x00-\x1f]", value):
            raise Refused(f"\"{key}\" should be a path, not {value!r}. Write backslashes as /, or use 'single quotes'.")
        return resolve_location(value.replace("\\", "/"), self.path.parent)


def _find_literal_path(value: str, base: Path) -> str | None:
    """Return `value` made absolute, if its backslashes and control characters belong to names that exist under `base`.

    Otherwise they are Windows separators or accidental TOML escapes. `format_toml` writes a non-UTF-8 byte as `\\xNN`.
    """
    if not (match := re.match(r"(?s).*[\\\x00-\x1f][^/]*", value)):
        return None
    unescaped = re.sub(r"\\x([89a-f][0-9a-f])", lambda escape: chr(0xDC00 + int(escape[1], 16)), match[0])
    prefixes = (prefix for prefix in (match[0], unescaped) if os.path.lexists(resolve_location(prefix, base)))
    return next((resolve_location(prefix + value[match.end() :], base) for prefix in prefixes), None)


def parse_toml(data: bytes) -> TomlTable:
    """Parse the content of a job file, which may start with a byte order mark."""
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Refused("this is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Write backslashes as /, or put the value in 'single quotes'." if b"\\" in data else ""
        raise Refused(f"this is not valid TOML: {error}.{hint}") from None


def format_toml(content: TomlTable) -> str:
    """Return the text of a job file. The evaluations are [[evaluations]] tables, so that a user can append more."""
    text = tomli_w.dumps({key: value for key, value in content.items() if key != "evaluations"})
    text += "".join(f"\n[[evaluations]]\n{tomli_w.dumps(table)}" for table in content["evaluations"])
    # TOML cannot hold the surrogates that stand for the non-UTF-8 bytes of a file name.
    return re.sub("[\udc80-\udcff]", lambda match: rf"\\x{ord(match[0]) - 0xDC00:x}", text)


def _parse_step(table: TomlTable, descriptors: Mapping[str, Descriptor]) -> EvaluationStep:
    """Validate an [[evaluations]] `table` fully, so that an error is reported before a long extraction."""
    step = EvaluationStep.parse(table)
    step.classifier = step.classifier and resolve_estimator(step.classifier)
    step.protocol, step.alter = resolve_protocol(step.protocol), tuple(resolve_perturbations(step.alter))
    for name, blocks in (item for text in step.features for item in split_selection(text).items()):
        if name not in descriptors:
            raise Refused(f'"features": {describe_unknown_name("descriptor", name, list(descriptors))}.')
        check_block_names(blocks, descriptors[name].feature_blocks(), '"features"')
    return step
