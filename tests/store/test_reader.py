"""A store opens with `open_store` and with plain xarray, and anything else is refused."""

import warnings

import dask
import numpy as np
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_texture, save_image, snapshot_directory

import daskgraphtex as dgt
from daskgraphtex.images.fingerprint import FINGERPRINT_DTYPE
from daskgraphtex.store import reader


@pytest.mark.slow
def test_plain_xarray_opens_a_store_without_a_warning(store, images):
    save_image(images / "oak" / f"{'long' * 40}.png", make_texture(99))
    dgt.extract(images, store, SMALL_SPEC)
    dgt.evaluate(store)
    with warnings.catch_warnings(action="error"):
        plain = xr.open_zarr(store).compute()
    dataset = dgt.open_store(store).compute()
    assert plain.micrograph.dims == ("image", "micrograph_feature")
    assert plain.image.values[-1] == f"oak/{'long' * 40}.png"
    assert plain.micrograph_block.sel(micrograph_feature="Q9.mean.0") == "Q9"
    assert plain.micrograph.attrs["neurons"] == [4, 9]
    assert {"micrograph", "micrograph_status", "label", "hash"} < set(dataset.variables)
    for name in dataset.variables:
        assert plain[name].values.tolist() == dataset[name].values.tolist()
    expected_features = dgt.Micrograph((4, 9)).transform([make_texture(3, 1)])[0]
    np.testing.assert_array_equal(dataset.micrograph.sel(image="elm/003.png"), expected_features)


@pytest.mark.slow
def test_open_store_computes_nothing(copied_store):
    (copied_store / "micrograph/c.0.0").write_bytes(b"corrupt")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("open_store computed an array")):
        features = dgt.open_store(copied_store).micrograph.sel(image="oak/001.png")
    with pytest.raises(dgt.DamagedStore):
        features.compute()


def test_packed_rows_are_read_in_any_order_across_batches(extracted, monkeypatch):
    monkeypatch.setattr(reader, "PACKED_BATCH_ROWS", 5)
    store, rows = reader.Store.open(extracted / "store.zarr"), np.array([23, 1, 9, 3, 10, 1])
    expected = store.read_column("_fingerprint").view(FINGERPRINT_DTYPE)[rows, 0]
    assert store.read_packed_rows("_fingerprint", FINGERPRINT_DTYPE, rows).tobytes() == expected.tobytes()
    outlines = store.read_packed_rows("_fingerprint", FINGERPRINT_DTYPE, rows, "outline")
    np.testing.assert_array_equal(outlines, expected["outline"])


@pytest.mark.slow
def test_foreign_directory_and_newer_format_are_refused_unchanged(copied_store, images, tmp_path):
    xr.Dataset({"a": ("x", [1])}).to_zarr(tmp_path / "foreign.zarr", consolidated=False)
    document = copied_store / "zarr.json"
    document.write_text(document.read_text().replace('"daskgraphtex_format": 3', '"daskgraphtex_format": 999'))
    snapshot = snapshot_directory(tmp_path)
    for target in (images, tmp_path / "foreign.zarr", images / "oak/000.png", copied_store):
        with pytest.raises(dgt.Refused, match="Upgrade" if target == copied_store else "not a daskgraphtex store"):
            dgt.extract(images, target, SMALL_SPEC)
    assert snapshot_directory(tmp_path) == snapshot
