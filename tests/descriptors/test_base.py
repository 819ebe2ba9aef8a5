"""The contract that every descriptor keeps, and the registry."""

import doctest
import pickle
from importlib import import_module

import numpy as np
import pytest
from helpers import make_texture, save_image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import daskgraphtex as dgt
from daskgraphtex.descriptors.base import BUILT_IN_DESCRIPTORS, resolve_descriptors

NETWORK = "resnet18.a1_in1k"
DESCRIPTORS = [dgt.Micrograph(), dgt.Multiscale(), dgt.Structure(), dgt.LBP(), dgt.GLCM()]
DESCRIPTORS += [dgt.Backbone(NETWORK), dgt.VisGraphNet(model=NETWORK)]
CASES = [pytest.param(d, id=d.kind, marks=[pytest.mark.slow] if d.extra else []) for d in DESCRIPTORS]
for_all_descriptors = pytest.mark.parametrize("descriptor", CASES)


def test_cases_cover_the_registry():
    assert {descriptor.kind: type(descriptor).__name__ for descriptor in DESCRIPTORS} == BUILT_IN_DESCRIPTORS


@for_all_descriptors
def test_descriptor_is_a_scikit_learn_transformer(descriptor):
    images, labels = [make_texture(i, i % 2 * 4) for i in range(14)], ["fine", "coarse"] * 7
    pipeline = make_pipeline(pickle.loads(pickle.dumps(clone(descriptor))), dgt.LDA()).fit(images[:10], labels[:10])
    assert pipeline.predict(images[10:]).tolist() == labels[10:]
    assert descriptor.transform(images[:1]).shape == (1, len(descriptor.get_feature_names_out()))


@for_all_descriptors
def test_masked_out_pixels_have_no_effect(descriptor):
    mask = np.pad(make_texture(5, 8, shape=(50, 60)) > 70, ((9, 5), (4, 0)))[..., None]
    foreground, *backgrounds = (make_texture(seed, int(seed == 0), (64, 64), colour=True) for seed in range(3))
    images = [np.dstack([np.where(mask, foreground, pixels), 255 * mask.astype(np.uint8)]) for pixels in backgrounds]
    first, second, unmasked = descriptor.transform([*images, images[0][..., :3]])
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, unmasked)


@for_all_descriptors
def test_bit_depth_and_channel_count_have_no_effect(descriptor, tmp_path):
    grey = make_texture(0, 4)
    encodings = [np.dstack([grey] * 3), grey.astype(np.uint16) * 257, grey / 255, grey.astype(int)]
    expected, *rows = descriptor.transform([grey, *encodings, save_image(tmp_path / "a.png", grey)])
    np.testing.assert_allclose(rows, [expected] * 5, atol=1e-5)


@for_all_descriptors
def test_constant_and_tiny_images_have_finite_features(descriptor):
    assert np.isfinite(descriptor.transform([np.full((30, 30), 7, np.uint8), np.ones((1, 1, 3), np.uint8)])).all()


@pytest.mark.parametrize("descriptor", [case for case in CASES if case.values[0].needs_brightness])
def test_values_above_255_require_a_range(descriptor):
    with pytest.raises(dgt.BadImage, match="--range"):
        descriptor.transform([make_texture(0).astype(np.int32) * 16])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("micrograf", 'did you mean "micrograph"'),
        ("micrograph:neuron=9", 'did you mean "neurons"'),
        ("micrograph:neurons=9+9", "each once"),
        ("micrograph:neurons=19,69", r"with \+ inside a list"),
        ("micrograph:neurons=0", '"neurons" should be greater'),
        ("micrograph:name=../x", "cannot name"),
        ("visgraphnet:blocks=H4", '"blocks" should be'),
        ("json.JSONDecoder", "subclass"),
    ],
)
def test_invalid_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(dgt.Refused, match=message):
        resolve_descriptors([spec])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BUILT_IN_DESCRIPTORS.values(), "LDA", "SVM", "visibility_degrees", "describe"])
def test_docstring_examples_run(name):
    results = doctest.testmod(import_module(getattr(dgt, name).__module__))
    assert results.attempted
    assert not results.failed
