"""Pretrained timm models: finding their weights, loading them once per process, and running them in batches."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import MethodType
from typing import Any, Literal

import numpy as np
lazy import timm
lazy import torch
lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache
lazy from torch.backends import mkldnn
lazy from torch.nn.functional import linear
lazy from torch.nn.modules.module import register_module_module_registration_hook

from ...errors import Refused, require_extra
from ...formatting import format_count
from ...images.image import Picture
from ...images.transforms import resize_picture
from ..record import WEIGHTS_HASH_KEY

BATCH_SIZE = 16
MAX_CPU_BATCH_PIXELS = 120_000  # with more, the activations no longer fit in the CPU's cache
# By model, size and depths. With these, a client that plans a default network need not spend seconds importing timm.
DEFAULT_OUTPUT_WIDTHS: dict[tuple[str, int, tuple[float, ...]], list[int]] = {
    ("vit_base_patch14_dinov2.lvd142m", 154, (0.75, 1.0)): [768] * 5,
    ("vgg16.tv_in1k", 224, ()): [4096],
}
Precision = Literal["auto", "float32", "bfloat16"]
_load_lock = threading.Lock()


@dataclass(frozen=True)
class Network:
    """A timm model with the settings that determine its outputs. Equal networks share one forward pass per picture."""

    model: str
    weights: str | None  # a local path, or None to download them
    size: int  # the side of the square input, in pixels
    precision: Precision
    depths: tuple[float, ...] = ()

    def get_output_widths(self) -> list[int]:
        """Return the lengths of the pooled features, then of the means and standard deviations at each depth."""
        return DEFAULT_OUTPUT_WIDTHS.get((self.model, self.size, self.depths)) or query_output_widths(self)

    def get_provenance(self) -> dict[str, str]:
        return {WEIGHTS_HASH_KEY: _hash_file(*self.get_weights_version())}

    def get_weights_version(self) -> tuple[str, int]:
        """Return the path of the weights and its modification time, which together are the key of cached results."""
        path = resolve_weights_path(self.model, self.weights)
        return path, os.stat(path).st_mtime_ns

    def load_cpu_model(self) -> torch.nn.Module:
        with _load_lock:
            return _load_cpu_model(self, *self.get_weights_version())

    def compute_outputs(
        self, pictures: Sequence[Picture], forward: Callable[[list[Picture]], np.ndarray] | None = None
    ) -> np.ndarray:
        """Return a row for each picture. `forward` computes the rows that are not cached, by default on the CPU."""
        key = self, "gpu" if forward else "cpu"  # the CPU never reuses a GPU's row, which may have been discarded
        if uncached := [picture for picture in pictures if key not in picture.cache]:
            for picture, row in zip(uncached, (forward or self._forward_on_cpu)(uncached), strict=True):
                picture.cache[key] = row
        return np.stack([picture.cache[key] for picture in pictures])

    def _forward_on_cpu(self, pictures: Sequence[Picture]) -> np.ndarray:
        return self.forward_resized([resize_picture(picture, self.size, self.size) for picture in pictures])

    def forward_resized(self, images: list[np.ndarray]) -> np.ndarray:
        """Return the CPU's outputs for `images` of shape (size, size, 3)."""
        batch = np.stack(images, dtype=np.float32)
        chunk_size = MAX_CPU_BATCH_PIXELS // self.size**2 or 1
        return run_model(self, self.load_cpu_model(), torch.from_numpy(batch).permute(0, 3, 1, 2), chunk_size).numpy()


@cache
def _get_timm_config(model_name: str) -> Any:
    require_extra("cnn", "A pretrained network")
    with suppress(RuntimeError):  # the architecture is known, but the tag is not
        if timm.is_model(model_name) and (config := timm.get_pretrained_cfg(model_name)):
            return config
    raise Refused(f'timm has no model "{model_name}". timm.list_models(pretrained=True) lists the names.')


def get_default_size(model_name: str) -> int:
    """Return the input side that the model was trained with, or 224 if that exceeds 384."""
    size = _get_timm_config(model_name).input_size[-1]
    return size if size <= 384 else 224


def resolve_weights_path(model_name: str, weights: str | None) -> str:
    """Return the local path `weights` if it is set, and otherwise that of the model's downloaded weights."""
    if weights and not os.path.isfile(weights):
        raise Refused(f"There is no weights file at {weights}. Check weights=.")
    return weights or _download_weights(model_name)


def _get_repository(model_name: str) -> str:
    if any(model_name == default_name for default_name, *_ in DEFAULT_OUTPUT_WIDTHS):
        return f"timm/{model_name}"
    if (config := _get_timm_config(model_name)).hf_hub_id:
        return config.hf_hub_id
    if config.url:
        raise Refused(f"{model_name} is not on Hugging Face. Download {config.url}, and pass it with weights=PATH.")
    raise Refused(f"timm has no pretrained weights for {model_name}. Choose another model, or pass weights=PATH.")


@cache
def _download_weights(model_name: str) -> str:
    require_extra("cnn", "A pretrained network")
    repository = _get_repository(model_name)
    try:
        cached_path = try_to_load_from_cache(repository, "model.safetensors")
        return cached_path if isinstance(cached_path, str) else str(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:
        raise Refused(
            f"The weights of {model_name} are not cached and could not be downloaded ({type(error).__name__}). "
            f"Connect to the network once, or download {repository} from Hugging Face elsewhere and pass weights=PATH."
        ) from None


@cache
def _hash_file(path: str, modified_ns: int) -> str:
    """Return the SHA-256 of the file at `path`. `modified_ns` only invalidates the cache."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _create_model(network: Network, **options: Any) -> Any:
    if _get_timm_config(network.model).fixed_input_size:
        options["img_size"] = network.size
    return timm.create_model(network.model, num_classes=0, **options).eval()


def _get_stage_indices(network: Network, model: Any) -> list[int]:
    if network.depths and not hasattr(model, "forward_intermediates"):
        raise Refused(f"timm does not expose the intermediate layers of {network.model}. Omit depths=.")
    indices = [max(round(depth * len(model.feature_info)), 1) - 1 for depth in network.depths]
    if len(set(indices)) < len(indices):
        stages = format_count(len(model.feature_info), "stage")
        raise Refused(f"{network.model} has {stages}, so two of the depths {network.depths} select the same stage.")
    return indices


@cache
def query_output_widths(network: Network) -> list[int]:
    """Return `network.get_output_widths()` by building the model."""
    _get_timm_config(network.model)  # refuses a missing extra before torch is imported
    with torch.device("meta"):  # shapes only, without allocating tensors
        model = _create_model(network)
    stages = [model.feature_info[index] for index in _get_stage_indices(network, model)]
    stage_widths = [stage.get("num_chs_norm", stage["num_chs"]) for stage in stages]  # SAM's norm changes the width
    return [model.head_hidden_size, *(width for width in stage_widths for _ in range(2))]


def load_model(network: Network, weights_path: str) -> torch.nn.Module:
    """Return a new model in host memory, with the weights at `weights_path`."""
    # A model's custom loader is for its authors' .npz files, and the hub's files are already converted.
    overlay = {"file": weights_path} | ({} if weights_path.endswith(".npz") else {"custom_load": False})
    try:
        with _assign_weights_strictly():
            model = _create_model(network, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Refused(f"{weights_path} does not load as weights of {network.model}: {reason}") from None
    for layer in filter(_is_dense_convolution, model.modules()):
        layer.forward = MethodType(_forward_convolution_as_linear, layer)
    return model.requires_grad_(False)


@lru_cache(maxsize=4)
def _load_cpu_model(network: Network, weights_path: str, modified_ns: int) -> torch.nn.Module:
    model = load_model(network, weights_path).to(torch.bfloat16 if network.precision == "bfloat16" else torch.float32)
    use_channels_last(model)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and network.precision != "bfloat16" and mkldnn.is_available():
            layer.forward = MethodType(_forward_linear_with_onednn, layer)
    return model


def use_channels_last(model: Any) -> None:
    """Convert the convolutions of `model` to the memory format that both oneDNN and tensor cores prefer."""
    for layer in model.modules():
        if type(layer) is torch.nn.Conv2d and not _is_dense_convolution(layer):
            layer.to(memory_format=torch.channels_last)


def _is_dense_convolution(layer: Any) -> bool:
    return type(layer) is torch.nn.Conv2d and layer.weight.numel() >= 2**24 and layer.groups == 1


@contextmanager
def _assign_weights_strictly() -> Iterator[None]:
    """Make timm assign the checkpoint's memory-mapped tensors without copying, and raise if any is missing.

    A copy would double a worker's peak memory. With `num_classes=0`, timm loads only the keys that match, and leaves
    the rest of the network random.
    """

    def load_state_dict(model: Any, tensors: Mapping[str, Any], strict: bool = True) -> Any:
        result = type(model).load_state_dict(model, tensors, strict=False, assign=True)
        if missing := [key for key in result.missing_keys if not key.endswith("num_batches_tracked")]:
            unexpected = f", and has others, such as {result.unexpected_keys[0]}" if result.unexpected_keys else ""
            raise ValueError(
                f"it lacks {len(missing)} of the network's tensors, such as {missing[0]}{unexpected}. "
                "Save the network's own state_dict, with no prefix on its keys."
            )
        return result

    def patch_module(parent: Any, name: str, child: Any) -> None:
        """Override `load_state_dict`. timm builds and loads in one call, so this hook is the only access in between."""
        if threading.get_ident() == thread_id:
            patched_modules.add(parent)
            parent.load_state_dict = partial(load_state_dict, parent)

    thread_id, patched_modules = threading.get_ident(), set[Any]()
    try:
        with register_module_module_registration_hook(patch_module):
            yield
    finally:
        for module in patched_modules:
            del module.load_state_dict


def _forward_convolution_as_linear(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Avoid oneDNN's copy of 400 MB of weights on every call: timm implements VGG's dense layers as convolutions."""
    if x.shape[2:] != layer.kernel_size or any(layer.padding):
        return type(layer).forward(layer, x)
    return linear(x.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None]


def _forward_linear_with_onednn(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Avoid torch's default, MKL, which is half as fast as oneDNN on AMD CPUs."""
    return linear(x.contiguous().to_mkldnn(), layer.weight, layer.bias).to_dense()


def _concatenate_padded(chunks: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate `chunks` and pad them to a multiple of BATCH_SIZE, since the head's rounding depends on that size."""
    padding = chunks[0].new_zeros((-sum(map(len, chunks)) % BATCH_SIZE, *chunks[0].shape[1:]))
    return torch.cat([*chunks, padding]).contiguous()


def normalize_images(network: Network, images: torch.Tensor) -> torch.Tensor:
    """Convert `images` of shape (images, 3, height, width) from intensities of 0 to 255 to the model's input scale."""
    mean, std = _get_normalization(network.model, images.device)
    return (images / 255 - mean) / std


@cache
def _get_normalization(model_name: str, device: torch.device) -> torch.Tensor:
    """Return the input's mean and standard deviation, with shape (2, 3, 1, 1). Copying them waits for the GPU."""
    config = _get_timm_config(model_name)
    return torch.tensor([config.mean, config.std], dtype=torch.float32, device=device)[..., None, None]


def _forward_stages(model: Any, x: torch.Tensor, indices: list[int]) -> tuple[Any, list[torch.Tensor]]:
    """Return the output of the whole trunk, and the stages at `indices`, normalized if the model can do that."""
    forward = partial(model.forward_intermediates, x, indices=indices, stop_early=False)
    try:
        return forward(norm=True)
    except AssertionError:  # timm has no other way to tell that a model, such as Hiera, lacks this option
        return forward(norm=False)


def run_model(network: Network, model: Any, images: torch.Tensor, chunk_size: int) -> torch.Tensor:
    """Return the outputs for `images` of shape (images, 3, size, size), running the trunk on `chunk_size` at a time."""
    x = normalize_images(network, images).to(next(model.parameters()).dtype)
    indices, trunk_outputs, stage_moments = _get_stage_indices(network, model), [], []
    with torch.inference_mode():
        for chunk in x.split(chunk_size):
            if indices:
                trunk_output, stages = _forward_stages(model, chunk, indices)
            else:
                trunk_output, stages = model.forward_features(chunk), []
            trunk_outputs.append(trunk_output)
            pairs = (torch.std_mean(stage.float(), (2, 3), correction=0) for stage in stages)
            stage_moments.append([moment for std, mean in pairs for moment in (mean, std)])
        if isinstance(trunk_output, torch.Tensor):
            pooled = model.forward_head(_concatenate_padded(trunk_outputs))
        else:  # CoaT and CrossViT pass several tensors to their heads
            pooled = model.forward_head(list(map(_concatenate_padded, zip(*trunk_outputs, strict=True))))
        return torch.cat([pooled[: len(x)].float(), *map(torch.cat, zip(*stage_moments, strict=True))], dim=1)
