"""Check the scheduler and the workers before they get tasks. Dask only warns of a mismatch, or does not notice it."""

import socket
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol
from uuid import uuid4

from .. import __version__
from ..errors import Refused, describe_missing_extra
from ..io.storage import get_required_extra, translate_storage_errors
from .snapshot import WorkerSnapshot
lazy from ..datasets.collection import Collection, iter_sources, sample_indices  # fitting needs no decoders
lazy from ..datasets.listing import stat_file
lazy from ..descriptors.base import RecordedDescriptor

_verified_keys: set[str] = set()  # of the requirements that this process has met


def check_scheduler(client: Any) -> None:
    """Refuse a scheduler whose versions differ from the client's, since it could not unpickle the tasks."""
    _check_python_versions({"The scheduler": client.get_versions()["scheduler"]})
    _check_package_versions({"The scheduler": client.run_on_scheduler(_create_version_reporter())})


def check_workers(client: Any, workers: list[WorkerSnapshot], min_memory_bytes: int, is_first_check: bool) -> None:
    """Refuse `workers` that have other versions, or a memory limit below `min_memory_bytes`."""
    for worker in workers:
        if 0 < worker.memory_limit < min_memory_bytes:
            raise Refused(
                f"The worker {worker.address} may use {worker.memory_limit / 2**20:.0f} MiB, and needs "
                f"{min_memory_bytes / 2**20:.0f}. Start workers with --memory-limit 1GB, or 2.5GB for a network; by "
                "default Dask divides by all the node's cores."
            )
    if is_first_check:  # `get_versions` contacts every worker, so it is not repeated for those that join later
        _check_python_versions(client.get_versions()["workers"])
    addresses = [worker.address for worker in workers]
    _check_package_versions(client.run(_create_version_reporter(), workers=addresses, on_error="ignore"))


def _check_python_versions(reports: dict[str, Any]) -> None:
    """Compare Dask's own reports first, since another Python cannot run a function that is pickled by value."""
    for process_name, report in reports.items():
        if (version := ".".join(report["host"]["python"].split(".")[:2])) != "{}.{}".format(*sys.version_info):
            _check_package_versions({process_name: f"Python {version}"})


def _check_package_versions(reports: dict[str, str]) -> None:
    expected = _create_version_reporter()()
    for process_name, versions in reports.items():
        if versions != expected:
            raise Refused(
                f"{process_name} has {versions}, and this client has {expected}. Install the same versions everywhere."
            )


def _create_version_reporter() -> Callable[[], str]:
    def report_versions() -> str:  # local, so that it is pickled by value and runs where this package is missing
        import importlib
        import sys

        versions = [f"Python {sys.version_info.major}.{sys.version_info.minor}"]
        for name in ("daskgraphtex", "distributed"):
            try:
                versions.append(f"{name} {importlib.import_module(name).__version__}")
            except ImportError:
                versions.append(f"no {name}")
        return ", ".join(versions)

    return report_versions


class SharedStore(Protocol):
    """A store that workers must see. `store.probe.StoreProbe` implements it."""

    @property
    def location(self) -> str: ...

    def is_visible(self) -> bool: ...


@dataclass(frozen=True)
class WorkerRequirements:
    """What one command needs of every worker. Each task checks them, which covers the workers that join later."""

    store: SharedStore | None = None
    files: tuple[tuple[str, int], ...] = ()  # a sample of the images, with their sizes in bytes
    extras: tuple[str, ...] = ()
    version: str = __version__
    key: str = field(default_factory=lambda: uuid4().hex)

    def check_worker(self) -> None:
        """Raise `Refused` if this process does not meet the requirements. A success is cached."""
        if self.key not in _verified_keys and (problem := self._find_problem()):
            raise Refused(f"A worker on {socket.gethostname()} {problem}.")
        _verified_keys.add(self.key)

    def _find_problem(self) -> str | None:
        if self.version != __version__:
            return f"has daskgraphtex {__version__}, not {self.version}. Install the same version everywhere"
        if missing_extra := next(filter(None, map(describe_missing_extra, self.extras)), None):
            return f"lacks {missing_extra}"
        remedy = "Put it on storage that every worker has at the same path, or on S3"
        if self.store and not self.store.is_visible():
            return f"does not see this run's store at {self.store.location}. {remedy}"
        for location, size in self.files:
            with translate_storage_errors(location):
                if (stat_file(location) or (None,))[0] != size:
                    return f"does not see the same images: {location} is missing or differs there. {remedy}"
        return None


def build_requirements(
    collection: Collection, descriptors: Iterable[RecordedDescriptor], store: SharedStore | None = None
) -> WorkerRequirements:
    """Return what a worker needs to compute `descriptors` on `collection`, and to write to `store`."""
    sample = collection.rows.iloc[sample_indices(len(collection.rows), 3)]
    stats = {source.file: stat_file(source.file) for source, _ in iter_sources(collection.root, sample) if source.size}
    extras = {recorded.descriptor.extra for recorded in descriptors}
    extras |= {get_required_extra(collection.root), get_required_extra(store.location) if store else None}
    files = tuple((location, stat[0]) for location, stat in stats.items() if stat)
    return WorkerRequirements(store, files, tuple(filter(None, extras)))
