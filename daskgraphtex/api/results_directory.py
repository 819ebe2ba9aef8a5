"""The provenance of the files in a directory that `run` writes, which its job.toml records in comments."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import Refused
from ..io.outputs import Output
from ..io.storage import translate_storage_errors
from ..models.image_model import Model
from ..models.registry import load_model
from ..store.storage import RecordDirectory

STORE_NAME, MODEL_NAME, REPORT_NAME, JOB_NAME = "features.zarr", "model.npz", "report.html", "job.toml"
SIGNATURE = "# Written by daskgraphtex run, which leaves this file alone once it is edited. Checksum: {}\n"
CHECKSUM_LINE = re.compile(r"^# Checksum of (\S+): (\w+)\n", re.MULTILINE)
ABSENT, UNKNOWN = "absent", "unknown"  # in place of a checksum; a run that was killed leaves UNKNOWN


def is_generated_job(path: Path) -> bool:
    """Return whether `path` is a job.toml that `run` wrote, and that has not been edited since."""
    if path.name != JOB_NAME or not path.is_file():
        return False
    with translate_storage_errors(path.as_posix()), path.open("rb") as file:
        return _has_valid_signature(file)


def check_provenance(directory: Path) -> None:
    """Refuse a `directory` whose job file, model or report was not written there by `run`, or was changed since."""
    job_path = directory / JOB_NAME
    try:
        _get_job_output(directory)
    except Refused as error:
        if not job_path.is_file():
            raise
        cause = str(error).removesuffix(" Name another file.")
        raise Refused(f"{cause} Run that file, or name another directory with -o.") from None
    has_job = is_generated_job(job_path)
    checksums = dict(CHECKSUM_LINE.findall(job_path.read_text("utf-8"))) if has_job else {}
    for name in (MODEL_NAME, REPORT_NAME):
        if (checksum := _compute_checksum(directory / name)) in (ABSENT, UNKNOWN):
            continue
        if name in checksums:
            is_generated = checksums[name] in (checksum, UNKNOWN)
        else:  # version 0.2.0 records no checksums
            is_generated = has_job and (name == REPORT_NAME or _is_model_of_stored_evaluation(directory))
        if not is_generated:
            raise Refused(
                f"{directory / name} was not written by run, or was changed since, so it is left as it is. "
                "Move it away, or name another directory with -o."
            )


@contextmanager
def track_outputs(directory: Path, job_text: str | None = None) -> Iterator[None]:
    """Record the model and the report that the block writes into `directory`, in a job.toml with `job_text`.

    By default `job_text` is that of the existing job.toml.
    """
    check_provenance(directory)
    job_path, names = directory / JOB_NAME, (MODEL_NAME, REPORT_NAME)
    job_text = job_text or CHECKSUM_LINE.sub("", job_path.read_text("utf-8").partition("\n")[2])
    _write_job(directory, job_text, dict.fromkeys(names, UNKNOWN))
    try:
        yield
    finally:
        with suppress(Refused):  # the job file was edited meanwhile, or the block reports the storage error
            _write_job(directory, job_text, {name: _compute_checksum(directory / name) for name in names})


def _write_job(directory: Path, job_text: str, checksums: dict[str, str]) -> None:
    content = ("".join(f"# Checksum of {name}: {value}\n" for name, value in checksums.items()) + job_text).encode()
    with _get_job_output(directory).open() as file:
        file.write(_format_signature(content) + content)


def _get_job_output(directory: Path) -> Output:
    return Output.from_path(directory / JOB_NAME, "a job file that run wrote", None, _has_valid_signature)


def _format_signature(content: bytes) -> bytes:
    return SIGNATURE.format(hashlib.sha256(content).hexdigest()[:8]).encode()


def _has_valid_signature(file: IO[bytes], extension: str = ".toml") -> bool:
    return file.readline(200) == _format_signature(file.read(2**24))


def _compute_checksum(path: Path) -> str:
    if not os.path.isfile(path) or not os.path.getsize(path):
        return ABSENT
    with translate_storage_errors(path.as_posix()), suppress(PermissionError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return UNKNOWN  # `Output.open` does not replace a file that it cannot read


def _is_model_of_stored_evaluation(directory: Path) -> bool:
    """Return whether the model in `directory` agrees with an evaluation of `auto` in the store beside it.

    `run` gives its model the protocol of that evaluation, and either its score or its choice. `train` uses other folds.
    """
    try:
        if not isinstance(model := load_model(directory / MODEL_NAME), Model):
            return False
        records = RecordDirectory((directory / STORE_NAME).as_posix(), "evaluations")
        summaries = list(map(records.read_json, records.list_names()))
    except Refused:
        return False
    summaries = [summary for summary in summaries if summary["classifier"] == "auto"]
    if len(model.classes) == 1:  # `run` does not evaluate a novelty model
        return not summaries
    name = f"{model.classifier} on {model.features}"
    return any(
        model.accuracy == summary.get("accuracy") or model.r2 == summary.get("r2") or name in summary.get("chosen", ())
        for summary in summaries
        if (summary.get("target"), summary["protocol"]) == (model.target, model.protocol)
    )
