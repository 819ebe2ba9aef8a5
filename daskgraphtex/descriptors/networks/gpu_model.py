"""Networks on a GPU. Workers send entire 8-bit images, and the GPU server resizes them and runs the model."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
lazy import torch
lazy from torch.nn.functional import interpolate

from ...gpu.cuda import get_current_device, stack_on_device, to_device, to_host, wait_for_stream
from ...gpu.protocol import MAX_CALL_BYTES, Gpu, GpuError, GpuMismatchError
from ...images.image import Picture
from ...images.transforms import resize_array, resize_picture
from ..gpu import check_row, make_test_image, measure_relative_error
from .model import Network, load_model, run_model, use_channels_last

GPU_BATCH_SIZE = 64
MAX_BATCH_PIXELS = GPU_BATCH_SIZE * 224**2
MAX_SENT_PIXELS, MAX_DOWNSCALE_FACTOR = 2**21, 24  # a worker resizes larger images itself
MAX_TEST_IMAGE_ERROR = 0.02  # relative to the CPU's outputs; networks that tolerate float16 differ by a tenth of that
MAX_ROW_ERRORS = {"float32": 0.01, "auto": 0.05, "bfloat16": 0.3}  # by precision; unrelated images differ by over 0.5
MAX_RESIZE_ERROR = 2  # grey levels from Pillow's; each of the two passes can round a tie the other way
_load_lock, _tf32_lock = threading.Lock(), threading.Lock()


def forward_on_gpu(gpu: Gpu, network: Network, pictures: Sequence[Picture]) -> np.ndarray:
    """Return a row of the network's outputs for each picture, sending at most `MAX_CALL_BYTES` in each call."""
    outputs, batch = [], list[np.ndarray]()
    for pixels in (_prepare_pixels(picture, network.size) for picture in pictures):
        if sum(image.nbytes for image in (*batch, pixels)) > MAX_CALL_BYTES:
            outputs.append(gpu.call(_compute_outputs, network, batch))
            batch = []
        batch.append(pixels)
    return np.concatenate([*outputs, gpu.call(_compute_outputs, network, batch)])


def verify_outputs(gpu: Gpu, network: Network, picture: Picture) -> None:
    """Raise `GpuMismatchError` if the GPU's outputs in the cache of `picture` differ from the CPU's in float32.

    Resizing and the network are verified separately, since a network can amplify the ties of a fine pattern.
    """
    actual = network.compute_outputs([picture], partial(forward_on_gpu, gpu, network))
    resized = gpu.call(_resize_image, _prepare_pixels(picture, network.size), network.size)
    if not np.abs(resized - resize_picture(picture, network.size, network.size)).max() <= MAX_RESIZE_ERROR:
        raise GpuMismatchError("a resized image differs from the CPU's")
    expected = gpu.call_on_cpu(replace(network, precision="float32").forward_resized, [resized])
    check_row(actual, expected, MAX_ROW_ERRORS[network.precision])


def _resize_image(image: np.ndarray, size: int) -> np.ndarray:
    return to_host(resize_on_device([image], size, 1)[0].permute(1, 2, 0))


def _prepare_pixels(picture: Picture, size: int) -> np.ndarray:
    if picture.size <= MAX_SENT_PIXELS and max(picture.height, picture.width) <= MAX_DOWNSCALE_FACTOR * size:
        pixels, mask = picture.whole()
        if mask is None and pixels.dtype == np.uint8:
            return pixels
    return resize_picture(picture, size, size)


def _compute_outputs(network: Network, images: list[np.ndarray]) -> np.ndarray:
    return get_gpu_model(network).compute_outputs(images)


def preload_gpu_model(network: Network) -> None:
    """Load `network` on the current GPU. Unlike `get_gpu_model`, this has no result to send back to a worker."""
    get_gpu_model(network)


def get_gpu_model(network: Network) -> GpuModel:
    """Return `network` on the current GPU, loading it on first use."""
    with _load_lock:
        return _load_gpu_model(network, *network.get_weights_version())


@lru_cache(maxsize=4)
def _load_gpu_model(network: Network, weights_path: str, modified_ns: int) -> GpuModel:
    return GpuModel(network, load_model(network, weights_path).float())


class GpuModel:
    """A network on the GPU, in float32 and, if that is requested or accurate on a test image, in 16 bits too."""

    def __init__(self, network: Network, cpu_model: torch.nn.Module) -> None:
        self.network = network
        self.batch_size = int(np.clip(MAX_BATCH_PIXELS // network.size**2, 1, GPU_BATCH_SIZE))
        test_image = make_test_image()
        resized = torch.from_numpy(resize_array(test_image, network.size, network.size).astype(np.float32))
        expected = run_model(network, cpu_model, resized.permute(2, 0, 1)[None], 1).numpy()

        def is_accurate(model: torch.nn.Module) -> bool:
            return measure_relative_error(self._run_batch(model, [test_image], 1), expected) <= MAX_TEST_IMAGE_ERROR

        self.float32_model = self.model = cpu_model.to(get_current_device())
        if network.precision != "float32":
            self.model = deepcopy(self.model).to(torch.float16 if network.precision == "auto" else torch.bfloat16)
            use_channels_last(self.model)
        if network.precision != "auto" or not is_accurate(self.model):
            if not is_accurate(self.float32_model):
                raise GpuError("its features of a test image differ from the CPU's")
            self.model = self.float32_model if network.precision == "auto" else self.model
        if self.model is self.float32_model:
            self.batch_size = -(-self.batch_size // 4)  # without TF32, cuDNN takes gigabytes of workspace
        wait_for_stream()

    def compute_outputs(self, images: list[np.ndarray]) -> np.ndarray:
        """Return a row for each image. Rerun in float32 any that overflows, and halve the batch if memory runs out."""
        outputs = list[np.ndarray]()
        while batch := images[len(outputs) :][: (batch_size := self.batch_size)]:
            try:
                rows = self._run_batch(self.model, batch, batch_size)
                for index in np.flatnonzero(~np.isfinite(rows).all(axis=1)):
                    rows[index] = self._run_batch(self.float32_model, [batch[index]], 1)[0]
                outputs.extend(rows)
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
                self.batch_size = min(self.batch_size, batch_size // 2)  # another thread may have reduced it too
        return np.array(outputs)

    def _run_batch(self, model: torch.nn.Module, images: list[np.ndarray], batch_size: int) -> np.ndarray:
        """Pad `images` to `batch_size`, by which cuDNN and cuBLAS choose their kernels and therefore their rounding."""
        batch = resize_on_device(images, self.network.size, batch_size)
        with disable_tf32() if model is self.float32_model else nullcontext():
            outputs = run_model(self.network, model, batch, batch_size)
        return to_host(outputs[: len(images)])


def resize_on_device(images: list[np.ndarray], size: int, batch_size: int) -> torch.Tensor:
    """Return `images` as a zero-padded tensor of shape (batch_size, 3, size, size).

    Like Pillow's bicubic filter, resize 8-bit images along one axis at a time, and round after each pass.
    """
    batch = torch.zeros((batch_size, size, size, 3), device=get_current_device()).permute(0, 3, 1, 2)
    indices_by_layout = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_layout[image.shape, image.dtype].append(index)
    for ((height, width, _), dtype), indices in indices_by_layout.items():
        x = stack_on_device([images[index] for index in indices]).permute(0, 3, 1, 2)
        x = x.to(torch.float32, memory_format=torch.contiguous_format)
        is_vertical_first = height - size > max(2 * (width - size), 0)  # Pillow's rule
        pass_shapes = (size, width) if is_vertical_first else (height, size), (size, size)
        for shape in pass_shapes if dtype == np.uint8 and (height, width) != (size, size) else ():
            x = interpolate(x, shape, mode="bicubic", antialias=True).add_(0.5).floor_().clamp_(0, 255)
        batch[to_device(np.array(indices))] = x
    return batch


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, which changes visibility degrees near ties. Restore torch's process-wide flags afterwards."""
    convolution, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    with _tf32_lock:
        previous = convolution.fp32_precision, matmul.fp32_precision
        try:
            convolution.fp32_precision = matmul.fp32_precision = "ieee"
            yield
        finally:
            convolution.fp32_precision, matmul.fp32_precision = previous
