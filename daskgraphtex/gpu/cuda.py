"""A GPU that this process drives with torch, and copies between it and the host."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
lazy import torch

from ..errors import BadImage, Refused
from .protocol import GpuError, GpuOutOfMemoryError, ReplayableStream
from .selection import is_simulated

STREAM_COUNT = 3  # one call copies while one computes and one is launched; more would only take memory
_interpreter_lock = threading.Lock()  # Triton's interpreter is not thread-safe


def get_current_device() -> torch.device:
    """Return the torch device of the enclosing `Gpu.call`."""
    return torch.device("cpu") if is_simulated() else torch.device("cuda", torch.cuda.current_device())


def get_compute_capability() -> tuple[int, int]:
    """Return the major and minor compute capability of the GPU of the enclosing `Gpu.call`."""
    return (9, 0) if is_simulated() else torch.cuda.get_device_capability()


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    array = np.ascontiguousarray(array)
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)  # from_numpy would warn


def to_device(array: np.ndarray) -> torch.Tensor:
    """Copy `array` to the GPU asynchronously."""
    return _to_tensor(array).to(get_current_device(), non_blocking=True, copy=True)


def stack_on_device(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    """Copy `arrays` of one shape and dtype into one GPU tensor asynchronously."""
    tensors = list(map(_to_tensor, arrays))
    stack = tensors[0].new_empty((len(tensors), *tensors[0].shape), device=get_current_device())
    for target, source in zip(stack, tensors, strict=True):
        target.copy_(source, non_blocking=True)
    return stack


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """Wait until `tensor` is computed, and return its values."""
    copy = tensor.to("cpu", non_blocking=True)
    wait_for_stream()
    return copy.numpy()


def wait_for_stream() -> None:
    """Sleep until the current CUDA stream is idle. torch's default wait spins, on a core that could be decoding."""
    if not is_simulated():
        event = torch.cuda.Event(blocking=True)
        event.record()
        event.synchronize()


def pin_memory(memory: np.ndarray) -> Callable[[], object]:
    """Page-lock `memory` for direct transfers, if the system allows it. Return a function that unpins it."""
    if not is_simulated():
        if not int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)):
            return lambda: torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
        with suppress(RuntimeError):  # clear the error, which CUDA reports on the next launch
            torch.ones(1, device=get_current_device())
    return lambda: None


class LocalGpu:
    """The `Gpu` with this torch device `index`. It is thread-safe.

    Calls run in a fixed pool of threads, each with a CUDA stream, since torch keeps plans and workspaces per thread.
    """

    def __init__(self, index: int) -> None:
        try:
            is_available = torch.cuda.is_available()
        except (ImportError, OSError) as error:
            raise GpuError(f"torch cannot be imported: {error}") from None
        if not is_available and not is_simulated():
            raise GpuError(f"torch {torch.__version__} cannot use CUDA; install a build for this driver")
        self.index, self.prepared, self._setup_lock = index, dict[str, Any](), threading.Lock()
        self._executor, self._thread_state = ThreadPoolExecutor(STREAM_COUNT), threading.local()
        self._disabled_reason = ""

    def call[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        if any(isinstance(argument, ReplayableStream) for argument in arguments):
            return self._run(function, arguments)  # it blocks on its items, and must not occupy a thread of the pool
        return self._executor.submit(self._run, function, arguments).result()

    def call_setup[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        with self._setup_lock:  # only the first caller compiles
            return self.call(function, *arguments)

    def call_on_cpu[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        with self._translate_errors():
            return function(*arguments)

    def disable(self, reason: str, /) -> None:
        self._disabled_reason = self._disabled_reason or reason

    def _run[T](self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self._disabled_reason:
            raise GpuError(self._disabled_reason)
        with self._translate_errors(), _interpreter_lock if is_simulated() else self._use_thread_stream():
            try:
                return function(*arguments)
            finally:
                wait_for_stream()  # so that no copy is still reading the caller's arrays

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except BadImage, Refused, GpuError:
            raise
        except torch.OutOfMemoryError:
            raise GpuOutOfMemoryError("out of memory") from None
        except Exception as error:
            raise GpuError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from None

    @contextmanager
    def _use_thread_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.index):
            if not hasattr(self._thread_state, "stream"):
                self._thread_state.stream = torch.cuda.Stream()
            with torch.cuda.stream(self._thread_state.stream):
                yield


get_local_gpu = cache(LocalGpu)  # one for each index
