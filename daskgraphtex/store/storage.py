"""File access inside a store: the Zarr backend, the records beside the arrays, and the writer's lease.

A lease needs only exclusive file creation. Leases are numbered, and the highest number holds the store. A writer
acquires it by creating the next number, which only one of several contenders can do.
"""

import asyncio
import json
import os
import posixpath
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple, cast
from uuid import uuid4

import zarr.abc.store
from zarr.storage import FsspecStore, LocalStore
lazy import psutil

from ..errors import DamagedStore, Refused
from ..io.storage import (
    await_with_retry,
    call_with_retry,
    get_storage_options,
    is_url,
    open_filesystem,
    translate_storage_errors,
    write_durably,
)
from .schema import RECORDS, LeaseRecord

LEASE_SECONDS = 120
DELETE_BATCH_SIZE = 64


def open_zarr_store(location: str, durable: bool = False) -> RetryingStore:
    """Return the Zarr backend of `location`. `durable` syncs local writes; an object store's always are durable."""
    if is_url(location):
        return RetryingStore(_LiteralPathStore.from_url(location, storage_options=get_storage_options(location)))
    return RetryingStore(_SyncedStore(location) if durable else LocalStore(location))


class RetryingStore(zarr.abc.store.Store):
    """A Zarr backend that retries transient errors. Unless `allow_missing_chunks`, a missing chunk is an error.

    It implements only the required methods. Zarr's own stores and `WrapperStore` also have synchronous ones, which
    would bypass the retries and the check.
    """

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, inner: zarr.abc.store.Store, allow_missing_chunks: bool = True) -> None:
        super().__init__()
        self.inner, self.allow_missing_chunks = inner, allow_missing_chunks

    def __eq__(self, other: object) -> bool:
        settings = attrgetter("inner", "allow_missing_chunks")
        return isinstance(other, RetryingStore) and settings(self) == settings(other)

    def __str__(self) -> str:
        return str(self.inner)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await await_with_retry(self.inner.get, key, prototype, byte_range)
        if value is None and not self.allow_missing_chunks:
            raise ValueError(f"{key} is missing")
        return value

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await await_with_retry(self.inner.exists, key)

    async def set(self, key: str, value: Any) -> None:
        await await_with_retry(self.inner.set, key, value)

    async def delete(self, key: str) -> None:
        await await_with_retry(self.inner.delete, key)

    async def delete_dir(self, prefix: str) -> None:
        await await_with_retry(self.inner.delete_dir, prefix)

    def list(self) -> AsyncIterator[str]:
        return _list_with_retry(self.inner.list)

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return _list_with_retry(lambda: self.inner.list_prefix(prefix))

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return _list_with_retry(lambda: self.inner.list_dir(prefix))


async def _list_with_retry(list_keys: Callable[[], AsyncIterator[str]]) -> AsyncIterator[str]:
    async def collect_keys() -> list[str]:
        return [key async for key in list_keys()]

    for key in await await_with_retry(collect_keys):
        yield key


class _SyncedStore(LocalStore):
    """A local backend whose writes survive a power failure, in order.

    Only the client uses it. A worker's lost write fails its checksum or reads as NaN, and is recomputed.
    """

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(write_durably, self.root / key, value.as_buffer_like())


class _LiteralPathStore(FsspecStore):
    """Deletes by exact path. Zarr calls fsspec's `rm`, which expands `[`, `*` and `?`.

    fsspec's coroutines are its methods with a leading underscore.
    """

    async def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            await self.fs._rm_file(f"{self.path}/{key}")

    async def delete_dir(self, prefix: str) -> None:
        directory = f"{self.path}/{prefix.strip('/')}/"
        paths = [path for path in await self.fs._find(directory) if path.startswith(directory)]
        for batch in batched(paths, DELETE_BATCH_SIZE, strict=False):
            await asyncio.gather(*(self.delete(path.removeprefix(f"{self.path}/")) for path in batch))


class RecordDirectory:
    """The directory `records/<name>` of the store at `location`. Each file in it is written atomically and durably."""

    def __init__(self, location: str, name: str = "") -> None:
        self.location, self.key = location, f"{RECORDS}/{name}".rstrip("/")
        self.filesystem, root = open_filesystem(location)
        self.path = f"{root}/{self.key}"

    def list_names(self) -> list[str]:
        """Return the sorted names of the JSON records, without their extension."""
        with translate_storage_errors(self.location), suppress(FileNotFoundError):
            files = map(posixpath.basename, self.filesystem.ls(self.path, detail=False))
            return sorted(file.removesuffix(".json") for file in files if file.endswith(".json") and file[0] != ".")
        return []

    def read_bytes(self, file_name: str) -> bytes:
        return self.filesystem.cat_file(f"{self.path}/{file_name}")

    def write_bytes(self, file_name: str, data: bytes) -> None:
        if is_url(self.location):
            self.filesystem.pipe_file(f"{self.path}/{file_name}", data)
        else:
            with translate_storage_errors(self.location):
                call_with_retry(write_durably, f"{self.location}/{self.key}/{file_name}", data)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self.read_bytes(f"{name}.json"))
        except ValueError:
            raise DamagedStore(f"{self.location}/{self.key}/{name}.json is damaged. Delete that file.") from None

    def write_json(self, name: str, record: Mapping[str, Any]) -> None:
        self.write_bytes(f"{name}.json", json.dumps(record, ensure_ascii=False).encode())


class LeaseToken(NamedTuple):
    """Identifies the lease of one run, so that its workers can check that it is still held."""

    location: str
    name: str
    secret: str

    def is_valid(self) -> bool:
        leases = RecordDirectory(self.location, "lock")
        with translate_storage_errors(self.location), suppress(FileNotFoundError):
            return leases.list_names()[-1:] == [self.name] and leases.read_json(self.name).get("token") == self.secret
        return False

    def check_valid(self) -> None:
        if not self.is_valid():
            raise Refused(f"Another run has taken over {self.location}, so this one stops. Nothing done is lost.")


@contextmanager
def acquire_lease(location: str) -> Iterator[LeaseToken]:
    """Acquire the lease of the directory at `location`, renew it until the block ends, and then release it."""
    leases, stop_event = RecordDirectory(location, "lock"), threading.Event()
    started, since = psutil.Process().create_time(), time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    holder = LeaseRecord(token=uuid4().hex, machine=_identify_machine(), pid=os.getpid(), started=started, since=since)
    with translate_storage_errors(location):
        token = _create_next_lease(leases, holder)

    def write_lease(lease: LeaseRecord) -> None:
        with suppress(Exception):  # the run's own writes report an unreachable store
            if token.is_valid():
                leases.write_json(token.name, lease)

    def renew_lease() -> None:
        while not stop_event.wait(LEASE_SECONDS / 6):
            write_lease(holder | {"expires": time.time() + LEASE_SECONDS})

    (renewal_thread := threading.Thread(target=renew_lease, daemon=True)).start()
    try:
        yield token
    finally:
        stop_event.set()
        renewal_thread.join()
        write_lease({})


def _create_next_lease(leases: RecordDirectory, holder: LeaseRecord) -> LeaseToken:
    def create_exclusively(name: str) -> None:
        if not is_url(leases.location):
            os.makedirs(leases.path, exist_ok=True)
        with leases.filesystem.open(f"{leases.path}/{name}.json", "xb") as file:
            file.write(json.dumps(holder | {"expires": time.time() + LEASE_SECONDS}).encode())

    while True:
        previous_names = leases.list_names()
        if previous_names and _is_held(lease := _read_lease(leases, previous_names[-1])):
            expiry = f"within {max(lease['expires'] - time.time(), 0):.0f} s"
            raise Refused(
                f"{leases.location} is being written by process {lease['pid']} on {lease['machine'][0]}, since "
                f"{lease['since']}. Wait for it or stop it; if it dies, it is free "
                f"{'at once' if lease['machine'] == _identify_machine() else expiry}."
            )
        number = int(previous_names[-1]) + 1 if previous_names else 1
        token = LeaseToken(leases.location, f"{number:010d}", holder["token"])
        with suppress(FileExistsError):
            call_with_retry(create_exclusively, token.name)
        with suppress(DamagedStore):  # a contender's lease that is still empty
            if token.is_valid():
                for name in previous_names:
                    with suppress(FileNotFoundError):
                        leases.filesystem.rm_file(f"{leases.path}/{name}.json")
                return token


def _read_lease(leases: RecordDirectory, name: str) -> LeaseRecord:
    """Read a lease, and wait up to 1 s for its content. It stays empty if its creator died before writing it."""
    for _ in range(10):
        with suppress(DamagedStore, FileNotFoundError):
            return cast(LeaseRecord, leases.read_json(name))
        time.sleep(0.1)
    return {}


def _is_held(lease: LeaseRecord) -> bool:
    """Return whether the holder of `lease` is alive or, if it is on another machine, has renewed it in time."""
    if "token" not in lease:
        return False
    if lease["machine"] != _identify_machine():
        return time.time() < lease["expires"]
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(lease["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - lease["started"]) < 5
    return False


def _identify_machine() -> list[Any]:
    """Return the host name and the PID namespace, since containers with one host name need not share their PIDs."""
    namespace = "/proc/self/ns/pid"
    return [socket.gethostname(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0]
