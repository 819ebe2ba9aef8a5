"""The base class of the descriptors that run a pretrained network."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...gpu.protocol import Gpu
from ...images.image import Picture
from ..base import Descriptor
from ..gpu import BatchFunction
from .gpu_model import GPU_BATCH_SIZE, forward_on_gpu, preload_gpu_model, verify_outputs
from .model import BATCH_SIZE, Network, get_default_size


class PretrainedDescriptor(Descriptor):
    """A descriptor whose features are computed from a network's outputs."""

    extra = "cnn"
    needs_brightness = True
    batch = BATCH_SIZE
    memory = 2 * 2**30
    gpu_batch_size = GPU_BATCH_SIZE
    gpu_modules = ("torch",)
    gpu_startup_seconds = 2.0  # lower than the default, since the CPU path imports torch too

    def get_network(self, get_size: Callable[[str], int] = get_default_size) -> Network:
        """Return the network to run. `get_size` imports timm, so a worker that feeds a GPU runs it in the server."""
        raise NotImplementedError

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the features for each row of the network's `outputs`."""
        return outputs

    def describe(self, picture: Picture) -> np.ndarray:
        return self.describe_batch([picture])[0]

    def describe_batch(self, pictures: Sequence[Picture]) -> np.ndarray:
        return self.convert_outputs(self.get_network().compute_outputs(pictures))

    def prepare_gpu(self, gpu: Gpu) -> BatchFunction:
        network = self.get_network(partial(gpu.call_setup, get_default_size))
        gpu.call_setup(preload_gpu_model, network)
        return lambda pictures: self.convert_outputs(
            network.compute_outputs(pictures, partial(forward_on_gpu, gpu, network))
        )

    def verify_gpu_row(self, gpu: Gpu, picture: Picture, features: np.ndarray) -> None:
        """Compare the network's outputs and not the `features`, since visibility degrees jump at ties."""
        verify_outputs(gpu, self.get_network(partial(gpu.call_on_cpu, get_default_size)), picture)

    def estimate_seconds(self, pixel_count: Any) -> Any:
        return 0.15 + 2e-8 * pixel_count

    def estimate_gpu_seconds(self, pixel_count: Any) -> Any:
        return 2e-4 + 1e-10 * pixel_count

    def provenance(self) -> dict[str, str]:
        return self.get_network().get_provenance()

    def get_gpu_provenance(self, gpu: Gpu) -> dict[str, str]:
        return gpu.call_setup(self.get_network(partial(gpu.call_setup, get_default_size)).get_provenance)

    def load(self) -> None:
        self.get_network().load_cpu_model()
