"""A missing or corrupt chunk is reported, never used, and recomputed after a repair."""

from pathlib import Path

import pytest
from helpers import SMALL_SPEC, read_features_by_id, run_cli

import daskgraphtex as dgt

CHUNKS = ["micrograph/c.0.0", "micrograph_status/c.0", "label/c.0", "image/c.0", "hash/c.0"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:9])


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", CHUNKS)
def test_damaged_chunk_is_reported_never_used_and_repaired(chunk, copied_store, extracted, threaded_client, tmp_path):
    store, original_bytes = copied_store, (copied_store / chunk).read_bytes()
    # Each kind of damage is detected in each array. The array is then used and repaired with the kind that came last.
    damage_functions = [Path.unlink, truncate_file, flip_bit]
    shift = CHUNKS.index(chunk) % len(damage_functions)
    for damage_file in damage_functions[shift:] + damage_functions[:shift]:
        (store / chunk).write_bytes(original_bytes)
        damage_file(store / chunk)
        assert [(damage.array, damage.rows) for damage in dgt.verify(store)] == [(chunk.partition("/")[0], range(24))]
    with pytest.raises(dgt.DamagedStore):
        dgt.evaluate(store)
    if "hash" not in chunk:
        with pytest.raises(dgt.DamagedStore):
            dgt.export(store, tmp_path / "out.csv")
        assert not list(tmp_path.glob("*out.csv*"))
    dgt.verify(store, repair=True)
    assert not dgt.verify(store)
    assert not read_features_by_id(store)
    dgt.extract(extracted / "images", store, SMALL_SPEC, client=threaded_client)
    assert read_features_by_id(store) == read_features_by_id(extracted / "store.zarr")
    assert dgt.info(store)["classes"] == {"ash": 8, "elm": 8, "oak": 8}


@pytest.mark.slow
def test_damage_gives_exit_code_2(copied_store):
    (copied_store / "micrograph/c.0.0").unlink()
    assert "ash/000.png" in run_cli("verify", copied_store, exit_code=2).stdout
    assert "verify --repair" in run_cli("evaluate", copied_store, exit_code=2).stderr
