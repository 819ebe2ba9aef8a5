"""The options of a run. Command-line flags, job-file keys and Python keywords all derive from these classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ..errors import Refused
from .lengths import format_length, format_sides, parse_length, parse_sides
from .settings import NonNegativeInt, PositiveInt, Settings, describe_unknown_name, format_spec_value

EACH_BAND = "each"
DECIMAL_MARKS = {"point": ".", "comma": ","}
FLAG_SEPARATORS = {"tiles": "x", "range": ":", "crop": ",", "channel": "+"}


def _create_splitter(separator_pattern: str, example: str) -> BeforeValidator:
    """Return a validator that splits a string into as many parts as `example` has."""

    def split_value(value: Any) -> Any:
        parts = re.split(separator_pattern, value.strip()) if isinstance(value, str) else value
        part_count = len(re.split(separator_pattern, example))
        if value is not None and (not isinstance(parts, list | tuple) or len(parts) != part_count):
            raise ValueError(f"should look like {example}")
        return parts

    return BeforeValidator(split_value)


def _parse_channel(value: Any) -> Any:
    if value is None or str(value).lower() == EACH_BAND:
        return value and EACH_BAND
    parts = re.split(r"[+,]", value) if isinstance(value, str) else value
    parts = [*parts] if isinstance(parts, list | tuple) else [parts]
    if len(parts) not in (1, 3) or not all(str(part).strip().isdecimal() for part in parts):
        raise ValueError(f"should be one band such as 3, three such as 3+2+1, or {EACH_BAND}")
    return int(parts[0]) if len(parts) == 1 else parts


def _check_crop(value: tuple[int, int, int, int] | None) -> tuple[int, int, int, int] | None:
    left, top, right, bottom = value or (0, 0, 0, 0)
    if min(left, top) < 0 or 0 < right <= left or 0 < bottom <= top or min(right, bottom) == 0 < max(right, bottom):
        raise ValueError(
            "should be the edges of the box to keep, such as 0,0,1024,700. Both RIGHT and BOTTOM can count back from "
            "the far edge instead: 0,0,0,-60 leaves out the lowest 60 rows"
        )
    return value


def _parse_colour(value: Any) -> Any:
    return int(value[1:], 16) if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value) else value


def _parse_globs(value: Any) -> Any:
    values = [value] if isinstance(value, str) else value
    return tuple(filter(None, values)) if isinstance(values, list | tuple) else value


def _check_range(value: tuple[float, float] | None) -> tuple[float, float] | None:
    if value and value[0] >= value[1]:
        raise ValueError("should have LOW below HIGH")
    return value


def _check_regex(value: str | None) -> str | None:
    try:
        re.compile(value or "")
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return value


def _normalise_length(value: Any) -> str | None:
    return None if value is None else format_length(parse_length(str(value)))


def _normalise_sides(value: Any) -> str | None:
    return None if value is None else format_sides(parse_sides(str(value)))


def _define_flag(help_text: str, metavar: str | None = None) -> Any:
    return Field(description=help_text, title=metavar)


# The types of the Python functions' keywords.
Range = str | tuple[float, float]
Channel = int | str | tuple[int, int, int]
Crop = str | tuple[int, int, int, int]
Globs = str | Sequence[str]
DecimalMark = Literal["point", "comma"]
Device = Literal["auto", "cpu", "cuda"]
SlurmOptions = str | Mapping[str, object]

Patterns = Annotated[tuple[str, ...] | None, BeforeValidator(_parse_globs)]
Regex = Annotated[str | None, AfterValidator(_check_regex)]
Text = Annotated[str | None, BeforeValidator(lambda value: value and str(value))]
Length = Annotated[str | None, BeforeValidator(_normalise_length)]  # canonical text, such as 0.25um
PositiveFloat = Annotated[float, Field(gt=0)]


class DiscoveryOptions(Settings):
    """Which rows a collection has, and their labels and groups."""

    kind = "collection"
    label_keys: ClassVar = (
        "annotations",
        "label_column",
        "group_column",
        "label_pattern",
        "group_pattern",
        "no_groups",
        "problem",
        "decimal",
    )

    root: Annotated[Text, _define_flag("The directory that a manifest's paths start from.", "PATH")] = None
    include: Annotated[Patterns, _define_flag("Use only the images that match. Repeatable.", "GLOB")] = None
    exclude: Annotated[Patterns, _define_flag("Exclude the images that match. Repeatable.", "GLOB")] = None
    label_column: Annotated[Text, _define_flag("Take each label from this column of the manifest.", "NAME")] = None
    annotations: Annotated[
        Text, _define_flag("Label tiles by polygons: a file, or a directory of files named like the images.", "PATH")
    ] = None
    group_column: Annotated[Text, _define_flag("Take each group from this column of the manifest.", "NAME")] = None
    label_pattern: Annotated[Regex, _define_flag("Take each label from the image's id.", "REGEX")] = None
    group_pattern: Annotated[Regex, _define_flag("Take each group from the image's id.", "REGEX")] = None
    no_groups: Annotated[bool, _define_flag("Use no groups, whether listed, stored or inferred.")] = False
    tiles: Annotated[
        tuple[PositiveInt, PositiveInt] | None,
        _create_splitter("[xX×]", "4x4"),
        _define_flag("Cut each image into this many rows and columns of tiles.", "4x4"),
    ] = None
    tile_size: Annotated[PositiveInt | None, _define_flag("Cut each image into squares of this side.", "PIXELS")] = None
    masks: Annotated[Text, _define_flag("A directory of masks named like the images, or one for all.", "PATH")] = None
    regions: Annotated[bool, _define_flag("Make a row of each value in an image's mask.")] = False
    problem: Annotated[str | None, _define_flag("The Outex test suite's problem (default: the first).", "000")] = None
    decimal: Annotated[
        DecimalMark | None, _define_flag("The manifest's decimal mark, for numbers such as 1.250.", "point|comma")
    ] = None


class ReadOptions(Settings):
    """How a file is decoded to pixels. These options change the features, so they are stored with them."""

    kind = "collection"
    # The keys of a descriptor's stored record. The others are stored only if they are set.
    required_record_keys: ClassVar = ("range", "page", "channel")
    descriptor_keys: ClassVar = (*required_record_keys, "crop", "mask_value", "pixel_size", "resolution", "volumes")

    range: Annotated[
        tuple[float, float] | None,
        _create_splitter(":", "0:4095"),
        AfterValidator(_check_range),
        _define_flag("The stored values that mean black and white.", "LOW:HIGH"),
    ] = None
    page: Annotated[NonNegativeInt | None, _define_flag("The page to read from a stack, counting from 0.", "N")] = None
    channel: Annotated[
        NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | Literal["each"] | None,
        BeforeValidator(_parse_channel),
        _define_flag("Read one band as grey, or three as RGB, counting from 0; or each separately.", "3+2+1"),
    ] = None
    crop: Annotated[
        tuple[int, int, int, int] | None,
        _create_splitter(",", "0,0,1024,700"),
        AfterValidator(_check_crop),
        _define_flag("Read only this box; 0,0,0,-60 excludes the lowest 60 rows.", "LEFT,TOP,RIGHT,BOTTOM"),
    ] = None
    mask_value: Annotated[
        NonNegativeInt | None,
        BeforeValidator(_parse_colour),
        _define_flag("The value, or the colour such as '#ff0000', that is inside a mask (default: all above 0).", "N"),
    ] = None
    float_white: Annotated[
        PositiveFloat | None, _define_flag("The value of white in float images (default: 1 or 255, inferred).", "VALUE")
    ] = None
    pixel_size: Annotated[
        str | None,
        BeforeValidator(_normalise_sides),
        _define_flag("The pixel size of files that state none; a voxel's as XxYxZ, such as 4x4x50nm.", "0.25um"),
    ] = None
    resolution: Annotated[Length, _define_flag("Resample each image to this pixel size.", "0.5um")] = None
    volumes: Annotated[
        bool | None,
        AfterValidator(lambda value: value or None),  # like the other options, it is None unless it is set
        _define_flag("Read each stack of pages, or directory of slices, as one 3-D volume."),
    ] = None

    @property
    def pixel_size_metres(self) -> float | None:
        return parse_sides(self.pixel_size)[0] if self.pixel_size else None

    @property
    def voxel_size_metres(self) -> tuple[float, float, float] | None:
        """`pixel_size` along z, y and x."""
        if not self.pixel_size:
            return None
        x, y, z = (parse_sides(self.pixel_size) * 3)[:3]
        return z, y, x

    @property
    def resolution_metres(self) -> float | None:
        return parse_length(self.resolution) if self.resolution else None

    def to_descriptor_record(self) -> dict[str, Any]:
        """Return the options that are stored with each descriptor. `float_white` is stored once for the whole store."""
        values = {key: getattr(self, key) for key in self.descriptor_keys}
        return {key: value for key, value in values.items() if value is not None or key in self.required_record_keys}

    def get_bands(self) -> tuple[int, ...]:
        """Return the indices of the bands that `channel` selects, if any. Refuse "each"."""
        if isinstance(self.channel, str):
            raise Refused(f"Only a store can hold {EACH_BAND} band by itself. Pick one band or three.")
        return (self.channel,) if isinstance(self.channel, int) else self.channel or ()


class UpdateOptions(Settings):
    """What a run may do to the rows that a store already holds."""

    kind = "extract"

    retry_failed: Annotated[bool, _define_flag("Retry every failed row.")] = False
    replace: Annotated[bool, _define_flag("Recompute a descriptor that is stored with other settings.")] = False
    drop_missing: Annotated[bool, _define_flag("Drop the features of files that no longer exist.")] = False
    forget_reading: Annotated[bool, _define_flag("Ignore the read options of earlier runs.")] = False
    timeout: Annotated[
        PositiveFloat, _define_flag("Fail an image that takes longer; large ones get more.", "SECONDS")
    ] = 120.0
    dry_run: Annotated[bool, _define_flag("Report what was found, and stop.")] = False


class ClusterOptions(Settings):
    """Where the tasks run."""

    kind = "cluster"

    workers: Annotated[
        Annotated[int, Field(ge=1, le=4096)] | None,
        _define_flag("Worker processes to start (default: one per usable CPU, or none for a small job).", "N"),
    ] = None
    scheduler: Annotated[Text, _define_flag("Join a running Dask scheduler.", "ADDRESS_OR_FILE")] = None
    slurm: Annotated[
        str | dict[str, Any] | None,
        _define_flag("Start workers as Slurm jobs, such as jobs=8,cores=16,memory=32GB.", "KEY=VALUE,..."),
    ] = None
    wait: Annotated[
        PositiveFloat | None, _define_flag("How long to wait for a worker (default: 30, or 3600 on Slurm).", "SECONDS")
    ] = None
    device: Annotated[
        Device | None,
        BeforeValidator(lambda value: value and str(value).lower()),
        _define_flag("Where to compute features (default: a GPU if there is one and it is faster).", "auto|cpu|cuda"),
    ] = None


def format_flags(options: Mapping[str, Any]) -> list[str]:
    """Return `options` as command-line flags."""
    flags = []
    for key, value in options.items():
        values = value if isinstance(value, list | tuple) else [value]
        values = [FLAG_SEPARATORS[key].join(map(format_spec_value, values))] if key in FLAG_SEPARATORS else values
        flags += [f"--{key.replace('_', '-')}" + f"={format_spec_value(item)}" * (item is not True) for item in values]
    return flags


def parse_arguments(arguments: Mapping[str, Any], *groups: type[Settings]) -> list[Any]:
    """Return a validated instance of each of `groups`, from a function's `arguments`. None means not given."""
    return parse_options(select_options(arguments, *groups), *groups)


def select_options(arguments: Mapping[str, Any], *groups: type[Settings]) -> dict[str, Any]:
    """Return the `arguments` that are settings of `groups` and are not None."""
    return {key: arguments[key] for group in groups for key in group.get_fields() if arguments.get(key) is not None}


def parse_options(options: Mapping[str, Any], *groups: type[Settings], category: str = "option") -> list[Any]:
    """Return a validated instance of each of `groups`. Refuse any of `options` that none of them declares."""
    known_keys = [key for group in groups for key in group.get_fields()]
    for key in (key for key in options if key not in known_keys):
        raise Refused(f"{describe_unknown_name(category, key, known_keys)}.")
    return [group.parse({key: options[key] for key in group.get_fields() if key in options}) for group in groups]
