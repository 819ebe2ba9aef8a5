"""The names of options are flags, job keys and stored keys at once, so none may change."""

import pytest

from daskgraphtex.config.options import ClusterOptions, DiscoveryOptions, ReadOptions, UpdateOptions, format_flags

RELEASED_KEYS = {
    DiscoveryOptions: "root include exclude label_column group_column label_pattern group_pattern no_groups tiles "
    "tile_size masks regions problem",
    ReadOptions: "range page channel crop mask_value float_white",
    UpdateOptions: "retry_failed replace drop_missing forget_reading timeout dry_run",
    ClusterOptions: "workers scheduler slurm wait device",
}


@pytest.mark.parametrize(("group", "keys"), RELEASED_KEYS.items())
def test_released_keys_are_kept(group, keys):
    assert group().to_dict().keys() >= set(keys.split())


def test_descriptor_record_has_required_keys_and_those_that_are_set():
    options = ReadOptions.parse({"crop": "0,0,0,-60", "float_white": 2})
    assert options.to_descriptor_record() == {"range": None, "page": None, "channel": None, "crop": (0, 0, 0, -60)}


def test_flags_have_command_line_syntax():
    flags = format_flags({"tiles": (2, 3), "include": ("a*", "b*"), "no_groups": True, "range": (0.0, 4095.0)})
    assert flags == ["--tiles=2x3", "--include=a*", "--include=b*", "--no-groups", "--range=0:4095"]
