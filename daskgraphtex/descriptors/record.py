"""The record of what determines a descriptor's values, as stores, arrays and models save it.

A record is a flat JSON object. Its keys are `descriptor`, `version`, the descriptor's settings, its provenance such as
`weights_sha256`, and the read options with the prefix `reading_`. This module imports no descriptor.
"""

from typing import Any

from ..config.lengths import parse_length
from ..config.options import ReadOptions
from ..errors import Refused
lazy from ..images.resampling import is_same_size

DescriptorRecord = dict[str, Any]
WEIGHTS_HASH_KEY, READ_OPTION_PREFIX = "weights_sha256", "reading_"
ASSUMED_SIZE_KEY = "pixel_size_assumed"  # true if `reading_pixel_size` only keeps files that state none as they are


def is_record(attributes: DescriptorRecord) -> bool:
    """Return whether an array's `attributes` have all keys that a record requires."""
    read_option_keys = (READ_OPTION_PREFIX + key for key in ReadOptions.required_record_keys)
    return {"descriptor", "version", *read_option_keys} <= attributes.keys()


def is_pretrained(record: DescriptorRecord) -> bool:
    """Return whether the features come from a network's weights."""
    return WEIGHTS_HASH_KEY in record


def find_record_differences(stored: DescriptorRecord, requested: DescriptorRecord) -> list[str]:
    """Return the keys whose values differ. Weights are compared by their hash, and not by their path."""
    if stored["descriptor"] != requested["descriptor"]:
        return ["descriptor"]
    ignored_keys = {ASSUMED_SIZE_KEY, "weights"} if is_pretrained(requested) else {ASSUMED_SIZE_KEY}
    return [key for key in requested | stored if key not in ignored_keys and stored.get(key) != requested.get(key)]


def find_incompatible_keys(first: DescriptorRecord, second: DescriptorRecord) -> list[str]:
    """Return the differences that keep a model of one record from using the other.

    On a CPU, the precision "auto" is float32. Scales conflict only if both records have a resolution.
    """
    ignored_keys = {"reading_pixel_size"}
    if is_pretrained(first) and {first.get("precision"), second.get("precision")} == {"auto", "float32"}:
        ignored_keys.add("precision")
    resolutions = first.get("reading_resolution"), second.get("reading_resolution")
    if not all(resolutions) or is_same_size(*(parse_length(str(text)) for text in resolutions)):
        ignored_keys.add("reading_resolution")
    return [key for key in find_record_differences(first, second) if key not in ignored_keys]


def check_same_dimensions(recorded: ReadOptions, overrides: ReadOptions) -> None:
    """Raise `Refused` if `overrides` would read volumes for features of 2-D images, or slices for those of volumes."""
    if overrides.volumes and not recorded.volumes:
        raise Refused("These features are of 2-D images, not of volumes. Replace --volumes with --page N.")
    if overrides.page is not None and recorded.volumes:
        raise Refused("These features are of volumes, not of slices. Leave out --page.")


def parse_read_options(record: DescriptorRecord) -> ReadOptions:
    """Return the options with which the images of `record` were read."""
    return ReadOptions.parse({key: record.get(READ_OPTION_PREFIX + key) for key in ReadOptions.descriptor_keys})
