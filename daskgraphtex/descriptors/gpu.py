"""Choosing a device for a descriptor, running it there, and checking that the GPU's features match the CPU's."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ..config.options import ClusterOptions, Device
from ..errors import Refused, require_extra
from ..gpu.client import GpuClient
from ..gpu.cuda import get_compute_capability
from ..gpu.protocol import MAX_CALL_BYTES, Gpu, GpuError, GpuMismatchError, GpuOutOfMemoryError, ReplayableStream
from ..gpu.selection import list_visible_gpus
from ..images.arrays import to_picture
from ..images.image import Picture, Strip, concatenate_strips

BatchFunction = Callable[[Sequence[Picture]], np.ndarray]
NO_GPU_MESSAGE = "The device cuda needs an NVIDIA GPU, and none is visible {}. Check nvidia-smi, or omit the device."
MIN_COMPUTE_CAPABILITY = 8, 0  # below it, the Triton kernels need more shared memory than the GPU has
MAX_TEST_IMAGE_ERROR, MAX_ROW_ERROR = 1e-4, 1e-3  # of the kernels, relative to the norm of the CPU's features
MAX_GROUP_PICTURES, MAX_GROUP_PIXELS = 1024, 2**27  # pictures in memory that wait for one verification


class GpuDescriptor(Protocol):
    """The part of `Descriptor` that device selection uses."""

    kind: ClassVar[str]
    gpu_startup_seconds: ClassVar[float]
    min_gpu_pixels: ClassVar[int]

    @property
    def gpu_modules(self) -> tuple[str, ...]: ...
    def spec(self) -> str: ...
    def estimate_seconds(self, pixel_counts: Any, /) -> Any: ...
    def estimate_gpu_seconds(self, pixel_counts: Any, /) -> Any: ...
    def prepare_gpu(self, gpu: Gpu, /) -> BatchFunction: ...
    def verify_gpu_row(self, gpu: Gpu, picture: Picture, features: np.ndarray, /) -> None: ...
    def describe_batch(self, pictures: Sequence[Picture], /) -> np.ndarray: ...


class Workload(NamedTuple):
    """The images that a job gives to one descriptor."""

    descriptor: GpuDescriptor
    pixel_counts: Any  # an array with one entry for each image, or a scalar for one image
    repeat_count: float = 1  # how many times each of those images is described

    def estimate_saved_seconds(self, core_count: int) -> float:
        """Return the time on `core_count` CPU cores minus the time on one GPU, excluding its start-up."""
        cpu_seconds = self.descriptor.estimate_seconds(self.pixel_counts) / core_count
        return self.repeat_count * np.sum(cpu_seconds - self.descriptor.estimate_gpu_seconds(self.pixel_counts))


def parse_device(device: str) -> Device | None:
    """Validate a caller's `device` argument."""
    return ClusterOptions.parse({"device": device}).device


def select_gpu_descriptors(workloads: list[Workload], device: Device | None, core_count: int) -> list[GpuDescriptor]:
    """Return the descriptors that should run on a GPU, if there is one, and not on `core_count` CPU cores."""
    candidates = [workload for workload in workloads if device != "cpu" and _can_use_gpu(workload)]
    if device == "cuda":
        require_extra("gpu", "The device cuda")
    else:
        candidates = [workload for workload in candidates if workload.estimate_saved_seconds(core_count) > 0]
        startup_seconds = min((workload.descriptor.gpu_startup_seconds for workload in candidates), default=0)
        if sum(workload.estimate_saved_seconds(core_count) for workload in candidates) <= startup_seconds:
            return []
    return [descriptor for descriptor, *_ in candidates if all(map(find_spec, descriptor.gpu_modules))]


def _can_use_gpu(workload: Workload) -> bool:
    """Exclude a user's subclass, which may compute something other than its parent's GPU code."""
    is_built_in = type(workload.descriptor).__module__.startswith(f"{__package__}.")
    return bool(is_built_in and workload.descriptor.gpu_modules and np.size(workload.pixel_counts))


def check_local_gpu(device: Device | None) -> None:
    """Refuse the device "cuda" if this process sees no GPU."""
    if device == "cuda" and not list_visible_gpus():
        raise Refused(NO_GPU_MESSAGE.format("on this machine"))


def select_local_gpu(workload: Workload, device: Device | None) -> GpuClient | None:
    """Return a client for this process's first GPU if `workload` should run on it, and None for the CPU."""
    check_local_gpu(device)
    return GpuClient() if select_gpu_descriptors([workload], device, core_count=1) and list_visible_gpus() else None


@dataclass
class GpuVerifier:
    """Describes the batches of one unit of work, such as a partition, on a GPU, and then verifies that GPU.

    The caller keeps the rows only if `verify` returns True. The row that it recomputes is from the GPU's last batch,
    so every row that is kept precedes a successful verification.
    """

    gpu_client: GpuClient
    descriptor: GpuDescriptor
    sample: tuple[Picture, np.ndarray] | None = None  # its picture must stay readable until `verify`

    def describe_batch(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return a row of features for each picture: from the GPU, or from the CPU if that fails."""
        features = self._run(lambda _, describe: _describe_on_gpu(describe, pictures))
        if features is None:
            return self.descriptor.describe_batch(pictures)
        rows = zip(pictures, features, strict=True)
        if gpu_rows := [(picture, row) for picture, row in rows if picture.size >= self.descriptor.min_gpu_pixels]:
            self.sample = secrets.choice(gpu_rows)  # leaves the caller's random state alone
        return features

    def verify(self) -> bool:
        """Return whether the CPU confirms the `sample`, and no other process has found a mismatch on its GPU."""

        def verify_sample(gpu: Gpu, _: BatchFunction) -> bool:
            if self.sample:
                self.descriptor.verify_gpu_row(gpu, *self.sample)
            return gpu.call(bool, True)  # raises if the GPU is disabled

        return not self.sample or bool(self._run(verify_sample))

    def _run[T](self, compute: Callable[[Gpu, BatchFunction], T]) -> T | None:
        return self.gpu_client.run(self.descriptor.spec(), self.descriptor.prepare_gpu, compute)


def _describe_on_gpu(describe: BatchFunction, pictures: Sequence[Picture]) -> np.ndarray:
    """Return `describe(pictures)`, one picture at a time if memory runs out. Leave non-finite rows to the CPU."""
    try:
        features = describe(pictures)
    except GpuOutOfMemoryError:
        if len(pictures) == 1:
            raise
        features = np.concatenate([describe([picture]) for picture in pictures])
    if not np.isfinite(features).all():
        raise GpuError("its features hold NaN or infinity")
    return features


def take_group(pictures: Iterator[Picture]) -> list[Picture]:
    """Return the next `pictures` that share a verification: up to `MAX_GROUP_PICTURES`, or `MAX_GROUP_PIXELS`."""
    group, pixel_count = [], 0
    for picture in pictures:
        group.append(picture)
        pixel_count += picture.size
        if len(group) == MAX_GROUP_PICTURES or pixel_count >= MAX_GROUP_PIXELS:
            break
    return group


def measure_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the Euclidean norm of the difference, relative to that of `expected`."""
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def check_row(actual: np.ndarray, expected: np.ndarray, max_error: float = MAX_ROW_ERROR) -> None:
    """Raise `GpuMismatchError` if the relative error of the GPU's row `actual` exceeds `max_error`."""
    if not (error := measure_relative_error(actual, expected)) <= max_error:
        raise GpuMismatchError(f"a row differs from the CPU's by {error:.1e}")


def join_strips_for_gpu(
    read_strips: Callable[[], Iterable[Strip]], pixel_count: int
) -> list[Strip] | ReplayableStream[Strip]:
    """Return an image of `pixel_count` pixels as one strip, or as a stream of strips if it exceeds `MAX_CALL_BYTES`."""

    def join_strips() -> Iterator[Strip]:
        batch = list[Strip]()
        for strip in read_strips():
            if batch and sum(part.pixels.nbytes + part.pixels.size for part in (*batch, strip)) > MAX_CALL_BYTES:
                yield concatenate_strips(batch)
                batch = []
            batch.append(strip)
        yield concatenate_strips(batch)

    first_strip = next(join_strips())
    return [first_strip] if first_strip.pixels[..., 0].size == pixel_count else ReplayableStream(join_strips)


def make_test_image() -> np.ndarray:
    """Return the RGB image on which a GPU is compared with the CPU: diagonally correlated noise, with an odd width."""
    noise = np.random.default_rng(0).integers(0, 64, (43, 50, 3))
    return np.sum([noise[i : i + 40, i : i + 47] for i in range(4)], axis=0).astype(np.uint8)


def check_kernels(gpu: Gpu, describe_on_gpu: BatchFunction, describe_on_cpu: BatchFunction) -> None:
    """Raise `GpuError` if `gpu` is too old for the Triton kernels, or if the functions disagree on a masked image."""
    if (capability := gpu.call_setup(get_compute_capability)) < MIN_COMPUTE_CAPABILITY:
        message = "its compute capability is {}.{}, and the kernels need {}.{}"
        raise GpuError(message.format(*capability, *MIN_COMPUTE_CAPABILITY))
    pixels = make_test_image()
    picture = to_picture(pixels, mask=np.indices(pixels.shape[:2]).sum(axis=0) > 8)
    error = measure_relative_error(describe_on_gpu([picture]), describe_on_cpu([picture]))
    if not error <= MAX_TEST_IMAGE_ERROR:
        raise GpuError(f"its features of a test image differ from the CPU's by {error:.1e}")
