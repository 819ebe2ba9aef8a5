"""The descriptors that run a pretrained network. The slow tests download real weights on first use."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from helpers import make_texture, run_cli_process, save_image
from PIL import Image
lazy import timm
lazy import torch
lazy from safetensors.torch import save_file
lazy from ts2vg import HorizontalVG, NaturalVG

import daskgraphtex as dgt
from daskgraphtex.descriptors.networks import model as network_model
from daskgraphtex.images import source
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.transforms import resize_picture

RESNET, VGG, TINY_RESNET = "resnet18.a1_in1k", "vgg16.tv_in1k", "test_resnet"
IMAGES = [make_texture(0, 4, (90, 130), colour=True), make_texture(1, 8, (300, 200))]


def create_timm_model(name, **options):
    return timm.create_model(name, num_classes=0, **options).eval().requires_grad_(False)


def preprocess_with_pillow(images, model, side):
    resized = [Image.fromarray(image).convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for image in images]
    x = (np.float32(resized) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    return torch.from_numpy(x).float().permute(0, 3, 1, 2)


def save_weights(model, path):
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, path)
    return path


@pytest.fixture
def weights_path(tmp_path):
    return save_weights(create_timm_model(TINY_RESNET), tmp_path / "weights.safetensors")


@pytest.fixture
def no_random_init(monkeypatch):
    """Skip the random initialization of large models, which takes seconds and is overwritten by their weights."""
    for method in ("uniform_", "normal_", "erfinv_"):
        monkeypatch.setattr(torch.Tensor, method, lambda tensor, *arguments, **options: tensor)


@pytest.mark.slow
def test_visgraphnet_matches_ts2vg_on_timms_fc7(no_random_init):
    model, picture = create_timm_model(VGG, pretrained=True), to_picture(IMAGES[0])  # the picture caches fc7
    (fc7,) = dgt.Backbone(VGG).transform([picture])
    np.testing.assert_allclose(fc7, model(preprocess_with_pillow(IMAGES[:1], model, 224))[0], atol=2e-4)
    blocks = dgt.VisGraphNet(("H1", "DS", "N1", "W1", "H2")).transform([picture]).reshape(5, 4096)
    horizontal, natural = (
        HorizontalVG().build(fc7.astype(float)),
        NaturalVG(weighted="abs_angle").build(fc7.astype(float)),
    )
    np.testing.assert_array_equal(blocks[:3], [horizontal.degrees, np.sort(horizontal.degrees), natural.degrees])
    np.testing.assert_allclose(blocks[3], natural.adjacency_matrix(use_weights=True, no_weight_value=0).sum(1), 1e-5)
    np.testing.assert_array_equal(blocks[4], horizontal.adjacency_matrix() @ horizontal.degrees)


@pytest.mark.slow
def test_the_default_backbone_pools_timms_layers(no_random_init):
    model = create_timm_model(dgt.Backbone().model, pretrained=True, img_size=154)
    tokens, stages = model.forward_intermediates(preprocess_with_pillow(IMAGES, model, 154), indices=[8, 11], norm=True)
    moments = [moment for stage in stages for moment in (stage.mean((2, 3)), stage.std((2, 3), correction=0))]
    expected = torch.cat([model.forward_head(tokens), *moments], 1)
    np.testing.assert_allclose(dgt.Backbone().transform(IMAGES), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("descriptor", [dgt.Backbone(), dgt.VisGraphNet()], ids=repr)
def test_the_constants_of_the_default_networks_match_timm(descriptor):
    network = descriptor.get_network()
    assert (network.model, network.size, network.depths) in network_model.DEFAULT_OUTPUT_WIDTHS
    assert network.get_output_widths() == network_model.query_output_widths(network)
    assert network_model._get_repository(network.model) == timm.get_pretrained_cfg(network.model).hf_hub_id


@pytest.mark.slow
def test_features_do_not_depend_on_the_batch():
    backbone, images = dgt.Backbone(RESNET), [make_texture(seed) for seed in range(19)]
    np.testing.assert_array_equal(backbone.transform(images)[17:18], backbone.transform(images[17:18]))


@pytest.mark.slow
def test_bfloat16_is_close_to_float32_but_not_equal():
    expected, actual = (
        dgt.Backbone(RESNET, size=96, precision=precision).transform(IMAGES[:1])
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.1


def test_resizing_in_strips_matches_pillow_up_to_rounding(monkeypatch):
    monkeypatch.setattr("daskgraphtex.images.transforms.MAX_BUFFERED_PIXELS", 0)
    image = make_texture(0, 4, (900, 700), colour=True)
    expected = Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(resize_picture(to_picture(image), 224, 224).astype(int), expected, atol=1)


def test_a_masked_image_is_cropped_and_filled_with_its_mean():
    image, mask = make_texture(0), np.zeros((40, 48), bool)
    mask[5:30, 8:20] = mask[25:30, 8:44] = True
    expected = np.where(mask, image, np.rint(image[mask].mean()))[5:30, 8:44]
    np.testing.assert_array_equal(
        resize_picture(to_picture(np.ma.masked_array(image, ~mask)), 25, 36)[..., 0], expected
    )


@pytest.mark.slow
def test_descriptors_share_one_decode_and_one_forward_pass(tmp_path, weights_path):
    save_image(tmp_path / "plates/a.png", make_texture(0, shape=(64, 64)))
    network = f"model={TINY_RESNET},weights={weights_path}"
    specs = [f"backbone:{network},size=224", f"visgraphnet:{network}", "micrograph"]
    with (
        mock.patch.object(source, "read_image", wraps=source.read_image) as read_image,
        mock.patch.object(network_model, "run_model", wraps=network_model.run_model) as run_model,
    ):
        assert dgt.extract(tmp_path / "plates", tmp_path / "store", specs, tiles="2x2", range="0:255").computed == 4
    assert (read_image.call_count, run_model.call_count) == (1, 1)


@pytest.mark.slow
def test_local_weights_are_identified_by_their_hash(images, weights_path, tmp_path):
    store, spec = tmp_path / "store", f"backbone:model={TINY_RESNET},size=32,weights="
    dgt.extract(images / "oak", store, f"{spec}{weights_path}")
    assert len(dgt.open_store(store).backbone.attrs["weights_sha256"]) == 64
    moved_path = weights_path.rename(tmp_path / "moved.safetensors")
    assert dgt.extract(images / "oak", store, f"{spec}{moved_path}").kept == 8
    save_weights(create_timm_model(TINY_RESNET), weights_path)  # other random weights
    with pytest.raises(dgt.Refused, match="weights_sha256"):
        dgt.extract(images / "oak", store, f"{spec}{weights_path}")


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["prefixed keys", "missing keys"])
def test_a_checkpoint_with_other_keys_is_refused(defect, images, tmp_path, client):
    tensors, path = timm.create_model(TINY_RESNET).state_dict(), tmp_path / "weights.ckpt"
    if defect == "prefixed keys":  # as Lightning saves them
        torch.save({"state_dict": {f"model.{key}": tensor for key, tensor in tensors.items()}}, path)
    else:
        torch.save({key: tensor for key, tensor in tensors.items() if "layer4" not in key}, path)
    with pytest.raises(dgt.Refused, match=r"lacks \d+ of the network's tensors"):
        dgt.extract(images, tmp_path / "store", f"backbone:model={TINY_RESNET},weights={path}", client=client)
    assert not dgt.info(tmp_path / "store")["descriptors"]["backbone"]["done"]


@pytest.mark.slow
def test_missing_weights_are_refused_before_any_work(images, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_cli_process("extract", images, tmp_path / "store", "-d", "visgraphnet", exit_code=2, **offline)
    assert "weights=PATH" in result.stderr
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_a_dark_16_bit_image_needs_a_range_if_brightness_matters(tmp_path):
    save_image(tmp_path / "images/a.png", make_texture(0).astype(np.uint16) * 16)
    with pytest.raises(dgt.Refused, match="--range 0:4095"):
        dgt.extract(tmp_path / "images", tmp_path / "store", "glcm")
    assert dgt.extract(tmp_path / "images", tmp_path / "store", "glcm", range="0:4095").computed == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coat_tiny", "crossvit_tiny_240", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_models_with_several_trunks_or_a_custom_loader_match_timm(name, tmp_path):
    model = create_timm_model(name)
    backbone = dgt.Backbone(name, weights=str(save_weights(model, tmp_path / "weights.safetensors")))
    expected = model(preprocess_with_pillow(IMAGES[:1], model, backbone.get_network().size))
    np.testing.assert_allclose(backbone.transform(IMAGES[:1]), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hiera_tiny_224", {"embed_dim": 8, "stages": (1, 1, 1, 1)}),
        ("sam2_hiera_tiny", {"embed_dim": 8, "stages": (1, 1, 1, 1), "global_att_blocks": ()}),
        ("samvit_base_patch16", {"embed_dim": 24, "depth": 4}),
    ],
)
def test_depths_work_where_a_model_lacks_a_norm_or_changes_the_width_in_it(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **options))
    model = create_timm_model(name, **({"img_size": 224} if "samvit" in name else {}))
    backbone = dgt.Backbone(name, str(save_weights(model, tmp_path / "weights.safetensors")), 224, depths=(0.5,))
    (features,), (pooled,) = backbone.transform(IMAGES[:1]), model(preprocess_with_pillow(IMAGES[:1], model, 224))
    assert len(features) == len(backbone.feature_names()) > len(pooled)
    np.testing.assert_allclose(features[: len(pooled)], pooled, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "advice"), [("coatnet_0_224", "no pretrained weights"), ("gcvit_tiny.in1k", "https:")]
)
def test_a_model_that_is_not_on_the_hub_is_refused_with_advice(name, advice):
    with pytest.raises(dgt.Refused, match=f"{advice}.*weights=PATH"):
        dgt.Backbone(name).provenance()
