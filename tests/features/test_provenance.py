"""A model accepts images only if it was trained on unmodified features."""

import dask
import numpy as np
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_texture

import daskgraphtex as dgt


@pytest.fixture(scope="module")
def images():
    pixels = np.array([make_texture(seed, 4 * (seed % 2)) for seed in range(24)])
    return xr.DataArray(pixels, {"label": ("image", [*"ab"] * 12)}, ("image", "y", "x"))


def scale_in_place(features):
    features = features.compute().copy()
    features.values[:, 25:] *= 2
    return features


RESCALINGS = {
    "standardised": lambda features: (features - features.mean("image")) / features.std("image"),
    "logarithm": lambda features: np.log1p(abs(features)),
    "one block in place": scale_in_place,
    "other rows' values": lambda features: features.copy(data=features.data[::-1]),
    "half of the rows": lambda features: xr.concat([features[:12], 2 * features[12:]], "image"),
}
SELECTIONS = {
    "unchanged": lambda features: features,
    "one block": lambda features: features.sel(feature=features.block == "Q9"),
    "reordered": lambda features: xr.concat([features[12:], features[:12]], "image").T.astype(float),
    "filtered": lambda features: features.where(xr.DataArray(np.arange(24) > 3, dims="image")),
}


@pytest.mark.parametrize("is_lazy", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RESCALINGS)
def test_model_of_rescaled_features_refuses_images(name, is_lazy, images):
    original = dgt.describe(images.chunk(image=10) if is_lazy else images, SMALL_SPEC)
    features = RESCALINGS[name](original).assign_attrs(original.attrs).rename("micrograph")
    model = dgt.train(features)
    assert len(model.predict(features)) == 24
    with pytest.raises(dgt.Refused, match="features"):
        model.predict(make_texture(50, 4))


@pytest.mark.parametrize("name", SELECTIONS)
def test_model_of_selected_features_labels_images(name, images):
    model = dgt.train(SELECTIONS[name](dgt.describe(images, SMALL_SPEC)))
    assert model.predict([make_texture(50, 0), make_texture(50, 4)]).label.tolist() == ["a", "b"]


@pytest.mark.slow
def test_saved_features_still_train_a_model_of_images(images, tmp_path):
    dgt.describe(images.chunk(image=10), SMALL_SPEC).to_zarr(tmp_path / "features.zarr", consolidated=False)
    model = dgt.train(xr.open_zarr(tmp_path / "features.zarr", consolidated=False))
    assert model.predict(make_texture(50, 4)).label.tolist() == ["b"]


@pytest.mark.slow
def test_descriptors_share_a_dataset_without_being_computed(images):
    lazy_images = images.chunk(image=10)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        arrays = {name: dgt.describe(lazy_images, name) for name in ("lbp", "glcm")}
        dataset = xr.Dataset(
            {name: array.rename(feature=f"{name}_feature", block=f"{name}_block") for name, array in arrays.items()}
        )
    assert dgt.train(dataset).predict(make_texture(50, 4)).label.tolist() == ["b"]
