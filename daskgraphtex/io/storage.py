"""Local paths and fsspec URLs: resolve them, retry transient errors, and write files atomically."""

import errno
import os
import re
import shlex
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from uuid import uuid4

lazy import fsspec
lazy import tenacity

from ..errors import Refused, require_extra
from ..formatting import escape_control_characters

PathLike = str | os.PathLike[str]
Rename = Callable[[Path, Path], object]
AZURE_SCHEMES = ("abfs://", "abfss://", "az://", "wasb://", "wasbs://")
RETRY_DELAYS = (0.1, 0.4, 1, 2)  # seconds; the first retry is immediate
MAX_ATTEMPTS, MAX_RETRY_SECONDS = 6, 20  # a request that took longer has been retried by its own client
STORAGE_ERRORS = {"botocore.exceptions": ("BotoCoreError", "ClientError"), "aiohttp": ("ClientError",)}  # by module
PERMANENT_ERRORS = (FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG}


def is_storage_error(error: BaseException | None) -> bool:
    """Return whether `error` comes from storage. Object stores raise many types that are not `OSError`."""
    modules = STORAGE_ERRORS.keys() & sys.modules.keys()
    error_types = (getattr(sys.modules[module], name) for module in modules for name in STORAGE_ERRORS[module])
    is_dask_error = type(error).__module__.startswith("distributed.")  # a lost connection to Dask is an OSError too
    return isinstance(error, (OSError, *error_types)) and not is_dask_error


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether a retry may succeed, as after ESTALE or HTTP 503."""
    if isinstance(error, FileNotFoundError):  # fsspec raises this for every HTTP error status
        return is_storage_error(error.__cause__) and getattr(error.__cause__, "status", 0) >= 429
    is_permanent = isinstance(error, PERMANENT_ERRORS) or getattr(error, "errno", None) in PERMANENT_ERRNOS
    is_rejection = 400 <= getattr(error, "status", 0) < 429 or "Credential" in type(error).__name__
    return is_storage_error(error) and not is_permanent and not is_rejection


def _build_retry_policy(error: Exception, start_time: float) -> dict[str, Any]:
    """Return tenacity's arguments for a request whose first attempt raised `error`, or raise that if it is final."""
    remaining_seconds = start_time + MAX_RETRY_SECONDS - time.monotonic()
    if not is_transient_error(error) or remaining_seconds <= 0:
        raise error
    return {
        "retry": tenacity.retry_if_exception(is_transient_error),
        "wait": tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
        "stop": tenacity.stop_after_attempt(MAX_ATTEMPTS - 1) | tenacity.stop_after_delay(remaining_seconds),
        "reraise": True,
    }


def call_with_retry[T](request: Callable[..., T], *arguments: object, **keywords: object) -> T:
    """Call the idempotent `request`, and retry transient storage errors for at most `MAX_RETRY_SECONDS`.

    The first attempt bypasses tenacity, which imports Tornado and costs more per call than a local `stat`.
    """
    start_time = time.monotonic()
    try:
        return request(*arguments, **keywords)
    except Exception as error:
        policy = _build_retry_policy(error, start_time)
    return tenacity.Retrying(**policy)(request, *arguments, **keywords)


async def await_with_retry[T](request: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Do as `call_with_retry` for the coroutine function `request`."""
    start_time = time.monotonic()
    try:
        return await request(*arguments)
    except Exception as error:
        policy = _build_retry_policy(error, start_time)
    return await tenacity.AsyncRetrying(**policy)(request, *arguments)


def is_url(location: str) -> bool:
    """Return whether `location` is a URL, and not a local path."""
    return "://" in location


def is_s3(location: str) -> bool:
    """Return whether `location` is on S3."""
    return location.startswith(("s3://", "s3a://"))


def is_http(location: str) -> bool:
    """Return whether `location` is on a web server, which may have no directory listings and little metadata."""
    return location.startswith(("http://", "https://"))


def get_required_extra(location: str) -> str | None:
    """Return the extra that is needed to open `location`, if any."""
    return "s3" if is_s3(location) else "http" if is_http(location) else None


def resolve_location(location: PathLike, base: PathLike = ".") -> str:
    """Return `location` in a form that every worker resolves alike: a URL, or an absolute path with forward slashes."""
    text = os.fspath(location).removeprefix("file://")
    if not is_url(text):
        return Path(os.path.abspath(Path(base, os.path.expanduser(text)))).as_posix()
    # Azure's container@account holds no credentials.
    url = re.sub(r"://[a-z0-9$-]+@", "://", text) if text.startswith(AZURE_SCHEMES) else text
    if re.search(r"://[^/]*@|://[^/:]*:[^/]*[^/\d][^@]*@|\?.*=", url):
        raise Refused(
            "A URL with credentials or a query would end up in the store and the logs. "
            "Give them in the environment, such as AWS_ACCESS_KEY_ID, or in fsspec's configuration."
        )
    if extra := get_required_extra(text):
        require_extra(extra, f"Opening {text}")
    return text.rstrip("/")


def quote_path(location: PathLike) -> str:
    """Return `location` as one argument of a printed command, relative to the working directory if it lies within it.

    The result has only printable characters, and cannot be parsed as an option or a home directory.
    """
    text = os.fspath(location).removeprefix(f"{Path.cwd().as_posix()}/")
    text = f"./{text}" if text.startswith(("-", "~")) else text
    if sys.platform == "win32":  # cmd.exe has no single quotes, and a name there has no double quotes
        return text if re.fullmatch(r"[\w./:-]+", text) else f'"{text}"'
    if escape_control_characters(text) == text:
        return shlex.quote(text)
    # $'...' would be shorter, but dash lacks it.
    escaped = (
        character
        if escape_control_characters(character) == character and character not in "'%\\"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
        for character in text
    )
    return f"\"$(printf '{''.join(escaped)}')\""


def get_storage_options(location: str) -> dict[str, Any]:
    """Return fsspec's options for `location`.

    A cached listing would hide what other processes write. With a concurrency above 1, s3fs requests each object's
    size before it reads it, which doubles the requests.
    """
    if not is_url(location):
        return {"auto_mkdir": True}
    return {"use_listings_cache": False} | ({"max_concurrency": 1} if is_s3(location) else {})


class FileSystem:
    """An fsspec file system that retries its requests. Unlike fsspec, it never takes an error for a missing file."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(call_with_retry, getattr(self.inner, method))

    def _get_type(self, path: str) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return str(self.info(path)["type"])
        return None

    def exists(self, path: str) -> bool:
        return self._get_type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._get_type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._get_type(path) == "directory"

    def find(self, path: str) -> dict[str, dict[str, Any]]:
        """Return the metadata of each file under the directory `path`, sorted by path."""
        # By default, fsspec skips a directory that it fails to list. Object stores list by prefix, with no such option.
        is_object_store = self.inner.async_impl and not is_http(path)
        options = {} if is_object_store else {"on_error": "raise"}
        with suppress(FileNotFoundError):
            return dict(call_with_retry(self.inner.find, path, detail=True, **options))
        return {}


def open_filesystem(location: str) -> tuple[FileSystem, str]:
    """Return the file system of `location`, and the path on it."""
    try:
        filesystem, path = fsspec.url_to_fs(location, **get_storage_options(location))
    except (ImportError, ValueError) as error:
        raise Refused(f"Cannot open {location}: {error}") from None
    return FileSystem(filesystem), path.replace("#", "%23").replace("?", "%3F") if is_http(location) else path


@contextmanager
def translate_storage_errors(location: str) -> Iterator[None]:
    """Convert a storage error to `Refused`, with a message that names `location`."""
    try:
        yield
    except Exception as error:
        if not is_storage_error(error):
            raise
        if isinstance(error, FileNotFoundError) and not is_url(location) and not os.path.exists(location):
            raise Refused(f"Cannot use {location}: no such file or directory. Check the path.") from None
        raise Refused(
            f"Cannot use {location}: {error}. Check that it can be reached, its permissions and its free "
            "space, then run the same command again."
        ) from None


@contextmanager
def open_atomic(path: PathLike, durable: bool = False, rename: Rename | None = None) -> Iterator[IO[bytes]]:
    """Write a file or an object atomically. A `durable` local file also survives a power failure.

    `rename(temporary_path, target_path)` publishes a finished local file, in place of `Path.replace`.
    """
    location = resolve_location(path)
    writer = _open_upload(location) if is_url(location) else _open_local_atomic(Path(location), durable, rename)
    with translate_storage_errors(location), writer as file:
        yield file


def write_durably(path: PathLike, data: bytes | memoryview) -> None:
    """Write `data` to a local file atomically, so that it survives a power failure. Errors are not translated."""
    with _open_local_atomic(Path(path), durable=True) as file:
        file.write(data)


@contextmanager
def _open_upload(location: str) -> Iterator[IO[bytes]]:
    filesystem, path = open_filesystem(location)
    with TemporaryDirectory() as directory:
        with open(f"{directory}/upload", "wb") as file:
            yield file
        filesystem.put_file(file.name, path)


@contextmanager
def _open_local_atomic(target_path: Path, durable: bool, rename: Rename | None = None) -> Iterator[IO[bytes]]:
    temporary_path = target_path.with_name(f".{uuid4().hex}.partial")
    target_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            yield file
        if durable:
            sync_to_disk(temporary_path)
        (rename or Path.replace)(temporary_path, target_path)
        if durable:
            sync_to_disk(target_path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_to_disk(path: PathLike) -> None:
    """Flush a file's content or a directory's entries to disk. Windows and some mounts cannot sync a directory."""
    is_directory = os.path.isdir(path)
    with suppress(OSError) if is_directory else nullcontext():
        file_descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(file_descriptor)
        finally:
            os.close(file_descriptor)
