"""Which GPUs this process can see. The driver is queried directly, since importing torch takes seconds."""

import ctypes
import os
import sys
from functools import cache

CAN_SHARE_GPU = sys.platform == "linux"  # a GPU server needs abstract sockets and memfd


def is_simulated() -> bool:
    """Return whether Triton's interpreter is enabled. The CPU then simulates each GPU in CUDA_VISIBLE_DEVICES."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def list_visible_gpus() -> tuple[str, ...]:
    """Return the ids of the visible GPUs, in torch's order. Unlike its index, a GPU's id is equal in all processes."""
    if is_simulated():
        return tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return _query_driver()


@cache
def _query_driver() -> tuple[str, ...]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    gpu_ids = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(uuid, device)
        gpu_ids.append(uuid.raw.hex())
    return tuple(gpu_ids)
