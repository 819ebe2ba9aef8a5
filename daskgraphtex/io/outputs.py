"""Write output files atomically, and replace only a previous output of the same kind."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from ..errors import Refused
from ..formatting import escape_control_characters
from .storage import PathLike, is_url, open_atomic, open_filesystem, resolve_location, translate_storage_errors

log = logging.getLogger("daskgraphtex")
STANDARD_OUTPUT = "-"


class EditedOutputError(Refused):
    """A previous output has content that the user added."""


class OutputConflictError(Refused):
    """The existing file is locked by another process, or is no longer a previous output."""


@dataclass(frozen=True)
class Output:
    """A validated destination. Create it with `from_path` before computing its content."""

    location: str
    extension: str
    is_stream: bool  # standard output, a device or a pipe
    is_previous_output: Callable[[IO[bytes], str], bool]

    @classmethod
    def from_path(
        cls,
        path: PathLike,
        description: str,
        extensions: Iterable[str] | None,
        is_previous_output: Callable[[IO[bytes], str], bool],
        inputs: Iterable[PathLike] = (),
    ) -> Output:
        """Return the output at `path`. Refuse a wrong extension, an input, or a file that is no previous output.

        Parameters
        ----------
        description : the kind of output, for messages, such as "a report".
        extensions : the allowed extensions, or None for any. A stream with no extension gets the first.
        is_previous_output : tests an open file and its extension. It may raise `EditedOutputError`.
        inputs : files that this command reads.
        """
        location = STANDARD_OUTPUT if os.fspath(path) == STANDARD_OUTPUT else resolve_location(path)
        with translate_storage_errors(location):
            if location != STANDARD_OUTPUT and (os.path.isdir(location) or os.fspath(path).endswith("/")):
                raise Refused(f"{path} is a directory. Name a file for {description}.")
            is_stream, extension = _is_stream(location), os.path.splitext(location)[1].lower()
            if extensions is not None and extension not in (allowed := list(extensions)):
                if extension or not is_stream:
                    raise Refused(f"Cannot write {description} to {path}. End its name in {' or '.join(allowed)}.")
                extension = allowed[0]
            if any(_is_same_file(location, resolve_location(input_path)) for input_path in inputs if input_path):
                raise Refused(f"{path} is an input, so it is left as it is. Name another file.")
            output = cls(location, extension, is_stream, is_previous_output)
            if not is_stream and not output._is_replaceable(if_locked=True):  # `open` checks a locked file again
                raise Refused(f"{path} exists and is not {description}, so it is left as it is. Name another file.")
            if not is_url(location) and os.path.exists(location) and not os.access(location, os.W_OK):
                raise Refused(f"{path} is read-only, so it is left as it is. Name another file.")
        return output

    @contextmanager
    def open(self, durable: bool = False, *, allow_other_name: bool = True) -> Iterator[IO[bytes]]:
        """Write a file atomically, or a stream at the end of the block.

        A symbolic link leads to the new content, and other hard links keep the old. If the existing file is locked, or
        is no longer a previous output, the content gets a numbered name beside it, with a warning; without
        `allow_other_name`, that raises `OutputConflictError`.
        """
        if not self.is_stream:
            target = self._resolve_links()
            with open_atomic(target, durable, partial(self._rename_to_target, allow_other_name)) as file:
                with suppress(OSError):
                    shutil.copymode(target, file.name)
                yield file
            return
        with translate_storage_errors(self.location), TemporaryFile() as file:
            yield file
            file.seek(0)
            if is_standard_output(self.location):
                _copy_to_standard_output(file)
            else:
                with open(self.location, "wb") as stream:
                    shutil.copyfileobj(file, stream)

    def remove(self) -> bool:
        """Delete the previous output, if any. Return False if a locked or foreign file stays."""
        with translate_storage_errors(self.location), suppress(PermissionError):
            if not self.is_stream and self._is_still_replaceable():
                filesystem, path = open_filesystem(self._resolve_links())
                with suppress(FileNotFoundError):
                    filesystem.rm_file(path)
                return True
        return False

    def _resolve_links(self) -> str:
        return self.location if is_url(self.location) else os.path.realpath(self.location)

    def _rename_to_target(self, allow_other_name: bool, temporary_path: Path, target_path: Path) -> None:
        with suppress(PermissionError):  # Windows does not replace a file that Excel holds open
            if self._is_still_replaceable():
                temporary_path.replace(target_path)
                return
        conflict = (
            f"{self.location} is open in another program, or was changed during this command, so it is left as it is"
        )
        if not allow_other_name:
            raise OutputConflictError(conflict)
        numbered_paths = (target_path.with_stem(f"{target_path.stem}-{number}") for number in count(1))
        other_path = temporary_path.replace(next(path for path in numbered_paths if not os.path.lexists(path)))
        log.warning("%s", escape_control_characters(f"{conflict}. The new version is {other_path}."))

    def _is_still_replaceable(self) -> bool:
        with suppress(EditedOutputError):
            return self._is_replaceable(if_locked=False)
        return False

    def _is_replaceable(self, if_locked: bool) -> bool:
        """Return whether the file is missing, empty or a previous output; or `if_locked`, if it cannot be opened."""
        filesystem, path = open_filesystem(self.location)
        if not filesystem.exists(path):
            return True
        with suppress(PermissionError), filesystem.open(path, "rb") as file:
            if not file.read(1):
                return True
            file.seek(0)
            try:
                return self.is_previous_output(file, self.extension)
            except EditedOutputError:
                raise
            except Exception:  # each format's reader has its own errors
                return False
        return if_locked


def _copy_to_standard_output(file: IO[bytes]) -> None:
    sys.stdout.flush()
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):  # a terminal, or a notebook
        for line in file:
            print(escape_control_characters(line.decode(errors="replace").rstrip("\r\n")))
    else:
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()


def is_standard_output(location: str) -> bool:
    """Return whether `location` is "-" or a device name for standard output, which may lead to a regular file."""
    return location in (STANDARD_OUTPUT, "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def _is_stream(location: str) -> bool:
    return is_standard_output(location) or (os.path.exists(location) and not os.path.isfile(location))


def _is_same_file(left: str, right: str) -> bool:
    return left == right or (os.path.isfile(left) and os.path.isfile(right) and os.path.samefile(left, right))
