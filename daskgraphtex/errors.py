"""The errors that refuse a request, and those that fail a single row."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

EXTRAS = {
    "cnn": ("torch", "timm"),
    "gpu": ("torch",),
    "s3": ("s3fs",),
    "http": ("aiohttp", "requests"),
    "slurm": ("dask_jobqueue",),
    "parquet": ("pyarrow",),
    "slides": ("openslide", "pydicom"),
    "heic": ("pillow_heif",),
    "volumes": ("nibabel", "pydicom"),
    "video": ("imageio", "imageio_ffmpeg"),
}
TRANSIENT_ERROR_PREFIX = "read error: "  # marks a row's failure reason as transient; part of the store format


class Refused(ValueError):
    """A request that cannot be met. The message names the cause and the remedy."""


class DamagedStore(Refused):
    """Stored data is missing or fails its checksum."""


class BadImage(ValueError):
    """One image cannot be described. Its row fails with this message, and the run continues."""


class TransientReadError(BadImage):
    """An image failed for a reason other than its content, so the next run retries its row."""

    def __str__(self) -> str:
        return TRANSIENT_ERROR_PREFIX + super().__str__()


class EmptyMaskError(BadImage):
    """No pixel of an image is inside its mask."""


class StackError(BadImage):
    """A file has several slices, and no page was selected. The second argument is the page of each slice."""

    def __str__(self) -> str:
        return str(self.args[0])


class IncompatibleImageError(BadImage):
    """A valid image was tiled or read so differently from a model's training images that no prediction is reliable."""


def describe_missing_extra(extra: str) -> str | None:
    """Return the name of `extra` with its installation command, or None if it is installed."""
    if all(find_spec(module) for module in EXTRAS[extra]):
        return None
    return f'the "{extra}" extra. In a clone of daskgraphtex, run: pip install ".[{extra}]"'


def require_extra(extra: str, purpose: str) -> None:
    """Raise `Refused` if `extra` is not installed. `purpose` is the subject of the message."""
    if remedy := describe_missing_extra(extra):
        raise Refused(f"{purpose} needs {remedy}")


@contextmanager
def refuse_bad_image(verb: str, image: object) -> Iterator[None]:
    """Convert a `BadImage` to a `Refused` that names the operation `verb`, and `image` if it is a path."""
    try:
        yield
    except BadImage as error:
        name = image if isinstance(image, str | os.PathLike) else "the image"
        raise Refused(f"Cannot {verb} {name}: {error}.") from None
