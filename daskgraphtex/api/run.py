"""`run`: execute a job file, or the default job for some images, which leaves a job.toml that repeats it."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path, PurePosixPath

from ..config.options import Channel, Crop, DecimalMark, Device, Globs, Range, SlurmOptions, select_options
from ..config.settings import Spec, join_spec, split_spec
from ..descriptors.base import NoVolumeFormError, resolve_descriptors
from ..errors import Refused
from ..execution.session import DaskClient, open_session
from ..io.storage import PathLike, is_url, resolve_location, translate_storage_errors
from ..progress import log_info
from ..report.audit import LABELLING_MANIFEST_NAME
from ..store.reader import Store, is_store
from . import results_directory as results
from .job import PipelineJob
from .job_file import JOB_OPTIONS, PATH_KEYS, JobFile, TomlTable, format_toml, parse_toml
from .outcome import Outcome

DEFAULT_DESCRIPTORS = ("structure", "multiscale")
VOLUME_DESCRIPTORS = ("multiscale",)


def run(
    job: PathLike,
    images: PathLike | None = None,
    store: PathLike | None = None,
    *,
    output: PathLike | None = None,
    descriptors: Sequence[str] | str = (),
    target: str | None = None,
    by: str | None = None,
    positive: str | int | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    root: PathLike | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    label_column: str | None = None,
    annotations: PathLike | None = None,
    group_column: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    no_groups: bool | None = None,
    tiles: str | tuple[int, int] | None = None,
    tile_size: int | None = None,
    masks: PathLike | None = None,
    regions: bool | None = None,
    problem: str | None = None,
    decimal: DecimalMark | None = None,
    range: Range | None = None,
    page: int | None = None,
    channel: Channel | None = None,
    crop: Crop | None = None,
    mask_value: int | str | None = None,
    float_white: float | None = None,
    pixel_size: str | None = None,
    resolution: str | None = None,
    volumes: bool | None = None,
    retry_failed: bool | None = None,
    replace: bool | None = None,
    drop_missing: bool | None = None,
    forget_reading: bool | None = None,
    timeout: float | None = None,
    dry_run: bool | None = None,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> Outcome:
    """Extract, audit, evaluate, train the best model and write the report; or execute a job file.

    Parameters
    ----------
    job : a directory of images, a manifest or a URL; or a job file.
    images, store : in place of a job file's own.
    output : for images, the directory for features.zarr, report.html, model.npz and job.toml. By default it is
        named after them, as in "leaves-results".
    descriptors : for images, SPECs to extract beside "structure" and "multiscale", such as "backbone".
        Volumes get only "multiscale".
    target : for images, the column to predict in place of `label`.
    by, positive, sensitivity, specificity : for images, as for `train`.

    Every other argument is `extract`'s, and overrides a job file where it is given.
    """
    options = select_options(locals(), *JOB_OPTIONS)
    step = {"target": target, "by": by, "positive": positive, "sensitivity": sensitivity, "specificity": specificity}
    step = {key: value for key, value in step.items() if value not in (None, "")}
    if not _is_job_file(location := resolve_location(job)):
        if images or store:
            raise Refused(f"--images and --store are for a job file, and {job} is not one. Name a directory with -o.")
        extra_specs = [descriptors] if isinstance(descriptors, str) else descriptors
        return _run_default_job(location, output, extra_specs, step, options, client)
    if output or descriptors or step:
        flags = "-o, -d and --target are for images, as are --by, --positive and a rate"
        raise Refused(f"{flags}. Set these in {job} itself.")

    data, path = _read_bytes(location), Path(location)
    try:
        job_file = JobFile(parse_toml(data), path, options)
        cluster_options, jobs = job_file.build_cluster_options(), job_file.build_jobs(images, store)
    except Refused as error:
        raise Refused(f"{location}: {error}") from None
    for collection_job in jobs.values():
        collection_job.check_outputs()
    outcomes: dict[str, Outcome] = {}
    tracking = results.track_outputs(path.parent) if results.is_generated_job(path) and not dry_run else nullcontext()
    with tracking, open_session(cluster_options, client) as session:
        for name, collection_job in jobs.items():
            if name:
                log_info(f"Collection {name}:")
            outcomes[name] = collection_job.run(session, is_last=len(outcomes) + 1 == len(jobs))
    return outcomes.get("") or Outcome.from_collections(outcomes)


def _is_job_file(location: str) -> bool:
    """Return whether `location` has the extension .toml, or is a small local file of valid TOML."""
    if location.lower().endswith(".toml"):
        return not os.path.isdir(location)
    if not is_url(location) and os.path.isfile(location) and os.path.getsize(location) <= 2**20:
        data = _read_bytes(location)
        with suppress(Refused):
            return bool(parse_toml(data))
    return False


def _read_bytes(location: str) -> bytes:
    with translate_storage_errors(location):
        return Path(location).read_bytes()


def _run_default_job(
    images: str,
    output: PathLike | None,
    extra_specs: Sequence[str],
    step: TomlTable,
    options: TomlTable,
    client: DaskClient | None,
) -> Outcome:
    """Write a store, a model, a report and a job file for `images` into the directory `output`."""
    parent, _, name = images.rpartition("/")
    parent_store = f"{parent}/{results.STORE_NAME}"
    if name == LABELLING_MANIFEST_NAME and not is_url(images) and is_store(parent_store):
        output = output or parent  # an earlier run left this manifest there to be filled in
        if not options.get("root"):  # with that run's root, the images keep their ids
            options = options | {"root": Store.open(parent_store).header.source}
    specs = [_resolve_weights_path(spec) for spec in extra_specs]
    overridden = resolve_descriptors(specs) if specs else {}  # a SPEC can give a default descriptor other settings
    directory = _choose_results_directory(images, output)
    content: TomlTable = {
        "store": results.STORE_NAME,
        "report": results.REPORT_NAME,
        "model": results.MODEL_NAME,
        "descriptors": [*(kind for kind in DEFAULT_DESCRIPTORS if kind not in overridden), *specs],
        "evaluations": [{"classifier": "auto"} | step],
    }
    job_file = JobFile(content, directory / results.JOB_NAME, options)
    job = job_file.build_single_job(images)
    with open_session(job_file.build_cluster_options(), client) as session:
        try:
            extraction = job.extract(session)
        except NoVolumeFormError:  # discovery has found volumes, and nothing is written yet
            content["descriptors"] = [*(kind for kind in VOLUME_DESCRIPTORS if kind not in overridden), *specs]
            job = JobFile(content, directory / results.JOB_NAME, options).build_single_job(images)
            extraction = job.extract(session)
        if job.update_options.dry_run:
            return job.process_store(extraction, session)
        job_text = format_toml(content | {"collection": _export_collection(job, directory)})
        with results.track_outputs(directory, job_text):
            return job.process_store(extraction, session)


def _choose_results_directory(images: str, output: PathLike | None) -> Path:
    """Return `output`, or a directory named after `images`. The latter must not hold the results of other images."""
    location = resolve_location(output or f"{PurePosixPath(images).stem or 'images'}-results")
    if is_url(location) or os.path.isfile(location):
        raise Refused(f"{location} should be a local directory. For a store elsewhere, write a job file.")
    results.check_provenance(directory := Path(location))
    if not output and (job_path := directory / results.JOB_NAME).is_file() and (data := job_path.read_bytes()):
        job_file = JobFile(parse_toml(data), job_path, {})
        previous_images = job_file.resolve_path("images", (job_file.document.collection or {}).get("images"))
        if previous_images != images:
            raise Refused(f"{directory} holds the results of {previous_images}. Name a directory with -o.")
    return directory


def _resolve_weights_path(spec: str) -> Spec:
    """Return `spec` with an absolute `weights` path, as the job file would resolve a relative one against itself."""
    kind, values = split_spec(spec)
    if not values.get("weights"):
        return spec
    values["weights"] = resolve_location(values["weights"])
    return {"kind": kind, **values} if "," in values["weights"] else join_spec(kind, values)


def _export_collection(job: PipelineJob, directory: Path) -> TomlTable:
    """Return a [collection] table with the options of this run and of earlier ones, so it can rebuild the store."""
    table = {"images": job.images} | job.read_collection_options()
    return table | {key: _make_relative(table[key], directory) for key in ("images", *PATH_KEYS) if key in table}


def _make_relative(location: str, directory: Path) -> str:
    """Return `location` relative to `directory` if they share a top-level directory, so that both can move together."""
    is_near = not is_url(location) and Path(location).parts[:2] == directory.parts[:2]
    path = Path(os.path.relpath(location, directory)).as_posix() if is_near else location
    return f"./{path}" if path.startswith("~") else path
