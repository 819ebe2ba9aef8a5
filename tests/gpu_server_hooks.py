"""Functions that tests call inside a GPU server, to inspect it or to inject a fault."""

import sys
from itertools import count
from unittest import mock

lazy import torch

from daskgraphtex.descriptors.networks.gpu_model import get_gpu_model, resize_on_device
from daskgraphtex.gpu import cuda
from daskgraphtex.gpu.cuda import to_host
lazy from daskgraphtex.kernels.gpu import micrograph


def resize_images(images, size):
    return to_host(resize_on_device(images, size, len(images)).permute(0, 2, 3, 1))


def limit_batch_size(network, max_batch_size):
    """Make `network` run out of memory on a batch larger than `max_batch_size`."""

    def check_batch_size(layer, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    get_gpu_model(network).model.conv1.register_forward_pre_hook(check_batch_size)


def inject_overflow(network):
    """Make the first image of each batch overflow in the float16 model."""

    def set_infinity(layer, inputs, output):
        output[0] = torch.inf

    get_gpu_model(network).model.conv1.register_forward_hook(set_infinity)


def corrupt_batches(network, first_index):
    """Make the GPU's model give wrong but finite outputs, from its batch at `first_index` on."""
    indices = count()
    get_gpu_model(network).model.conv1.register_forward_hook(
        lambda layer, inputs, output: 3 * output if next(indices) >= first_index else output
    )


def inject_fatal_error(message):
    """Make this and every later call fail, as a sticky CUDA error does."""
    cuda.wait_for_stream = mock.Mock(side_effect=RuntimeError(message))


def count_pinned_buffers():
    """Return how many buffers the server has pinned since the first call of this function."""
    server = sys.modules["__main__"]
    if not isinstance(server.pin_memory, mock.Mock):
        server.pin_memory = mock.Mock(wraps=server.pin_memory)
    return server.pin_memory.call_count


def set_saturating_bias(value):
    """Set a constant that the micro-graph kernel's results depend on, and return its previous value."""
    previous, micrograph.SATURATING_BIAS = micrograph.SATURATING_BIAS, value
    return previous
