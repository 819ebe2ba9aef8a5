"""Dense features from a pretrained network: one vector for each cell of 8×8 pixels.

`planes` are scaled opponent colour planes of shape (planes, height, width), with NaN in masked pixels.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Annotated, Any, Self

import numpy as np
from pydantic import StrictStr
lazy import torch
lazy from torch.nn.functional import interpolate

from ...errors import Refused
from ...gpu.client import GpuClient
from ...gpu.cuda import to_host
from ...gpu.protocol import Gpu
from ...io.stored_fields import Array, Key
from ..gpu import check_row
from ..multiscale import TO_RGB
from ..record import WEIGHTS_HASH_KEY
from .gpu_model import MAX_ROW_ERRORS, disable_tf32, get_gpu_model, preload_gpu_model
from .model import Network, normalize_images

WINDOW_STRIDE, MARGIN = 256, 32  # windows lie on a fixed grid, so the features do not depend on the chunking
WINDOW_SIZE, CELL_SIZE = WINDOW_STRIDE + 2 * MARGIN, 8
COMPONENT_COUNT, MAX_FIT_WINDOWS = 96, 24
PLANE_GAIN = 1.5 / 255  # converts the planes' scale to intensities of 0 to 1
Projection = Annotated[np.ndarray, Array("projection", "f", ("component", "channel"), cast_to=np.float32)]


@dataclass(frozen=True)
class PatchFeatures:
    """The leading principal components of a timm model's intermediate layers."""

    model: Annotated[StrictStr, Key("model")]
    weights: Annotated[StrictStr | None, Key("weights")]
    weights_hash: Annotated[StrictStr, Key("weights_hash")]
    projection: Projection = field(repr=False)
    feature_cache: dict[str, np.ndarray] | None = field(default=None, repr=False)  # by pixel hash, during training
    gpu_client: GpuClient | None = field(default=None, repr=False)

    @classmethod
    def fit(
        cls, model: str, weights: str | None, images: Sequence[np.ndarray], gpu_client: GpuClient | None = None
    ) -> Self:
        """Fit the components to at most `MAX_FIT_WINDOWS` windows of `images`, each of which is an array of planes."""
        unfitted = cls(model, weights, "", np.empty((0, 0)), {}, gpu_client)
        weights_hash, samples = unfitted.network.get_provenance()[WEIGHTS_HASH_KEY], []
        windows = [(planes, *origin) for planes in images for origin in _list_window_origins(planes)]
        for planes, top, left in windows[:: len(windows) // MAX_FIT_WINDOWS + 1]:
            mask = ~np.isnan(planes[0, top : top + WINDOW_STRIDE : CELL_SIZE, left : left + WINDOW_STRIDE : CELL_SIZE])
            samples.append(unfitted._compute_channels(planes, top, left)[:, : len(mask), : mask.shape[1]][:, mask])
        x = np.concatenate(samples, axis=1)
        scale = x.std(axis=1) + 0.1 * x.std(axis=1).mean() + 1e-6
        x = (x - x.mean(axis=1, keepdims=True)) / scale[:, None]
        axes = np.linalg.eigh(x @ x.T)[1][:, ::-1][:, :COMPONENT_COUNT]
        return replace(unfitted, weights_hash=weights_hash, projection=np.ascontiguousarray(axes.T / scale, np.float32))

    @property
    def network(self) -> Network:
        """The network to run. Patches of 14 pixels do not divide a window, so it is downscaled for such a model."""
        size = WINDOW_SIZE * 14 // 16 if "patch14" in self.model else WINDOW_SIZE
        return Network(self.model, self.weights, size, "float32")

    def verify_weights(self) -> None:
        """Refuse weights other than those that the components were fitted with."""
        if self.network.get_provenance()[WEIGHTS_HASH_KEY] != self.weights_hash:
            raise Refused(f"The weights of {self.model} are not those that the model was trained with. Train it again.")

    def transform(self, planes: np.ndarray) -> np.ndarray:
        """Return features of shape (components, rows, columns), for `planes` whose sides are multiples of 8."""
        if self.feature_cache is None:
            self.verify_weights()  # each worker has its own copy of the weights
            return self._compute_components(planes)
        if (key := f"{planes.shape} {hashlib.sha256(planes.tobytes()).hexdigest()}") not in self.feature_cache:
            self.feature_cache[key] = self._compute_components(planes)
        return self.feature_cache[key]

    def _compute_components(self, planes: np.ndarray) -> np.ndarray:
        features = np.zeros((len(self.projection), *(side // CELL_SIZE for side in planes.shape[1:])), np.float32)
        origins, warnings = _list_window_origins(planes), self.gpu_client and self.gpu_client.get_warnings()
        for top, left in origins:
            channels = self._compute_channels(planes, top, left, should_verify=(top, left) == origins[-1])
            if len(channels) != self.projection.shape[1]:  # not checked on loading, which does not load the network
                raise Refused(
                    f"The model's projection takes {self.projection.shape[1]} channels, but {self.model} gives "
                    f"{len(channels)}. Train it again."
                )
            target = features[:, top // CELL_SIZE :, left // CELL_SIZE :][:, : channels.shape[1], : channels.shape[2]]
            target[:] = np.tensordot(self.projection, channels, 1)[:, : target.shape[1], : target.shape[2]]
        if self.gpu_client and self.gpu_client.get_warnings() != warnings:  # discard the unverified windows
            return replace(self, gpu_client=None)._compute_components(planes)
        return features

    def _compute_channels(self, planes: np.ndarray, top: int, left: int, should_verify: bool = False) -> np.ndarray:
        """Return (channels, rows, columns) for the window at (`top`, `left`), reflected at the image's edges."""
        extent = WINDOW_STRIDE + MARGIN
        window = planes[:, max(top - MARGIN, 0) : top + extent, max(left - MARGIN, 0) : left + extent]
        leading_pads = [max(MARGIN - start, 0) for start in (top, left)]
        pads = [(pad, WINDOW_SIZE - pad - size) for pad, size in zip(leading_pads, window.shape[1:], strict=True)]
        window = np.pad(np.nan_to_num(window), [(0, 0), *pads], "symmetric")
        rgb = (255 * (0.5 + PLANE_GAIN * np.tensordot(TO_RGB[:, : len(window)], window, 1))).astype(np.float32)

        def forward_on_gpu(gpu: Gpu, _: None) -> np.ndarray:
            channels = gpu.call(_forward_window_on_gpu, self.network, rgb)
            if should_verify:
                expected = gpu.call_on_cpu(_forward_window_on_cpu, self.network, rgb)
                check_row(channels, expected, MAX_ROW_ERRORS["float32"])
            return channels

        if self.gpu_client:
            channels = self.gpu_client.run(
                f"{self.model}:{self.weights}",
                lambda gpu: gpu.call_setup(preload_gpu_model, self.network),
                forward_on_gpu,
            )
            if channels is not None:
                return channels
        return _forward_window_on_cpu(self.network, rgb)


def _forward_window_on_cpu(network: Network, rgb: np.ndarray) -> np.ndarray:
    return _forward_window(network, network.load_cpu_model(), rgb).numpy()


def _forward_window_on_gpu(network: Network, rgb: np.ndarray) -> np.ndarray:
    model = get_gpu_model(network).float32_model  # loading takes the lock of `disable_tf32`
    with disable_tf32():
        return to_host(_forward_window(network, model, rgb))


def _forward_window(network: Network, model: Any, rgb: np.ndarray) -> torch.Tensor:
    with torch.inference_mode():
        x = normalize_images(network, torch.from_numpy(rgb)[None].to(next(model.parameters()).device))
        x = interpolate(x, network.size, mode="bilinear", antialias=True)
        stages = model.forward_intermediates(x, indices=_select_stages(network.model, model), intermediates_only=True)
        grids = [interpolate(stage, WINDOW_SIZE // CELL_SIZE, mode="bilinear", antialias=True) for stage in stages]
    margin = MARGIN // CELL_SIZE
    return torch.cat(grids, 1)[0, :, margin:-margin, margin:-margin]


def _select_stages(model_name: str, model: object) -> list[int]:
    """Return the indices at one third, two thirds and the end of the stages whose stride is 4 to 16."""
    if not hasattr(model, "forward_intermediates") or not (stages := getattr(model, "feature_info", None)):
        raise Refused(f"timm does not expose the intermediate layers of {model_name}. Try resnet18.a1_in1k.")
    indices = [index for index, stage in enumerate(stages) if 4 <= stage["reduction"] <= 16] or [0]
    return sorted({indices[(third * len(indices) - 1) // 3] for third in (1, 2, 3)})


def _list_window_origins(planes: np.ndarray) -> list[tuple[int, int]]:
    """Return the (top, left) of each window that has an unmasked pixel."""
    origins = product(*(range(0, side, WINDOW_STRIDE) for side in planes.shape[1:]))
    return [(y, x) for y, x in origins if not np.isnan(planes[0, y : y + WINDOW_STRIDE, x : x + WINDOW_STRIDE]).all()]
