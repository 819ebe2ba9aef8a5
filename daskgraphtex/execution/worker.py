"""Configure a worker process: thread limits, the allocator, the garbage collector and the decoders' logs."""

import atexit
import ctypes
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController, threadpool_info

MALLOPT_CODES, GLIBC_DEFAULT_BYTES = {"TRIM_THRESHOLD": -1, "TOP_PAD": -2, "MMAP_THRESHOLD": -3}, 2**17
# Dask makes glibc return freed memory at once, so that every large array incurs its page faults again.
ALLOCATOR_BYTES = {"TRIM_THRESHOLD": 2**27, "TOP_PAD": 2**26, "MMAP_THRESHOLD": 2**25}
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_process_lifetime = ExitStack()


@contextmanager
def set_environment(**variables: str) -> Iterator[None]:
    """Set `variables` for child processes. Afterwards, restore them and the thread limits."""
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in SINGLE_THREAD_ENVIRONMENT | variables:
            os.environ.pop(name, None)
        os.environ.update(previous_environment)


@contextmanager
def configure_process() -> Iterator[None]:
    """Limit this process's libraries to one thread and make its allocator keep freed memory, until the block ends."""
    # Dask already runs a task per core. The environment variables reach the libraries that load later.
    default_count = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or os.cpu_count() or 1)
    previous_counts = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    torch_count = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else default_count
    try:
        with set_environment(**SINGLE_THREAD_ENVIRONMENT), silence_decoder_logs():
            _set_thread_counts({}, 1, 1)
            _configure_allocator(ALLOCATOR_BYTES)
            yield
    finally:
        _set_thread_counts(previous_counts, default_count, torch_count)
        _configure_allocator({key: int(os.getenv(f"MALLOC_{key}_") or GLIBC_DEFAULT_BYTES) for key in MALLOPT_CODES})


def _set_thread_counts(counts_by_path: dict[str, int], default_count: int, torch_count: int) -> None:
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(counts_by_path.get(library.filepath, default_count))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(torch_count)


def _configure_allocator(sizes: dict[str, int]) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for key, size in sizes.items():
            mallopt(MALLOPT_CODES[key], size)


@contextmanager
def silence_decoder_logs() -> Iterator[None]:
    """Silence the decoders' loggers. A failed row records its error, and their other messages are noise."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("imagecodecs", "tifffile")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def reduce_garbage_collection() -> None:
    """Run the garbage collector less often. At its default threshold, it takes a fifth of the import time."""
    gc.set_threshold(100_000)


def dask_setup(worker: Any) -> None:
    """Configure a worker of the local cluster. Dask calls this function of a preloaded module."""
    # Ctrl-C reaches the whole process group. The client handles it, and then closes the workers in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reduce_garbage_collection()
    _process_lifetime.enter_context(configure_process())
    atexit.register(os._exit, 0)  # finalizing the modules takes half a second
