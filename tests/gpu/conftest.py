from importlib.util import find_spec

import pytest
lazy import timm
lazy from safetensors.torch import save_file

import daskgraphtex as dgt
from daskgraphtex.gpu.selection import list_visible_gpus


@pytest.fixture(scope="module")
def gpu_ids():
    """This machine's GPUs, or else one GPU that Triton's interpreter simulates on the CPU."""
    if not find_spec("triton"):
        pytest.skip("Triton has no build for this platform")
    with pytest.MonkeyPatch.context() as patch:
        if not list_visible_gpus():
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        yield list_visible_gpus()


@pytest.fixture
def backbone(tmp_path):
    """A tiny random network. Each test has its own weights file, so a server loads a separate model for it."""
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    return dgt.Backbone("test_resnet", str(tmp_path / "weights.safetensors"), size=32)
