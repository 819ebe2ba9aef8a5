"""Upgrading the JSON keys of older model files to the current format. No format has renamed an array."""

from typing import Any

from pydantic import StrictBool, StrictStr

from ..errors import Refused
from ..io.stored_fields import StoredFields, require

FORMAT_KEY = "daskgraphtex_model"
FORMAT_VERSION = 3  # raise it, with a migration, whenever a key changes or the same arrays give other predictions
MAP_FORMAT_KEY, MAP_FORMAT_VERSION = "daskgraphtex_map", 1  # pixel models had their own format before format 3
FORMAT_1_AUGMENTATIONS = ("turn90", "turn180", "turn270", "jpeg90", "jpeg75", "size75", "size55", "crop75")


class NewerFormatError(Refused):
    """A model file was written by a later release."""


def get_format(keys: dict[str, Any], path: object) -> tuple[str, int]:
    """Return the format key and version in `keys`, which were read from `path`, if this release can read them."""
    is_map = MAP_FORMAT_KEY in keys
    key, max_version = (MAP_FORMAT_KEY, MAP_FORMAT_VERSION) if is_map else (FORMAT_KEY, FORMAT_VERSION)
    version = keys.get(key)
    require(type(version) is int and version >= 1, f'key "{key}" is {version!r:.60}, not a format version')
    if keys[key] > max_version:
        raise NewerFormatError(
            f"{path} has {'map' if is_map else 'model'} format {version}, newer than this release's {max_version}. "
            "Upgrade daskgraphtex."
        )
    return key, keys[key]


def migrate_fields(stored: StoredFields, path: object) -> None:
    """Upgrade `stored`, which was read from `path`, in place, and remove its format key."""
    key, version = get_format(stored.keys, path)
    del stored.keys[key]
    if (key, version) == (FORMAT_KEY, 1):
        _migrate_format_1(stored)
    if version < 3:
        stored.keys["kind"] = "pixel" if key == MAP_FORMAT_KEY else "image"


def _migrate_format_1(stored: StoredFields) -> None:
    """Add the keys of format 2. Format 1 records no input requirements and no feature names."""
    classifier = stored.pop_key("classifier", StrictStr)
    slope, intercept = stored.pop_key("calibration", tuple[Any, Any])
    stored.keys |= {
        "classifier": classifier,
        "rule": "svm" if classifier.startswith("svm") else "linear",
        "target": "label",
        "parts": [(*part, []) for part in stored.pop_key("parts", list[tuple[Any, Any, Any]])],
        "alterations": list(FORMAT_1_AUGMENTATIONS) if stored.pop_key("augmented", StrictBool) else [],
        "calibration": {"slope": slope, "intercept": intercept},
        "interval": (0, 0),
        "expected": {},
    }
