"""Compilation of kernels with Numba: the decorators, the disk cache, and the target CPU's register sizes."""

import hashlib
import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.extending import intrinsic, register_jitable
lazy from numba.core import event  # private API, so a failed import must not break this module


def _get_cpu_features() -> str:
    """Return the features that Numba targets: the host's, unless NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX is set."""
    try:
        if numba.config.CPU_FEATURES is not None:
            return numba.config.CPU_FEATURES
        return binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""
    except AttributeError, RuntimeError:
        return ""  # a wrong register width only costs speed


_CPU_FEATURES, _ARCHITECTURE = _get_cpu_features(), platform.machine().lower()
REGISTER_WIDTH = 16 if "+avx512f" in _CPU_FEATURES else 8 if "+avx" in _CPU_FEATURES else 4  # in float32 values
# BLOCK_SIDE² accumulators and BLOCK_SIDE + 1 operands must fit in the CPU's 32 or 16 vector registers.
BLOCK_SIDE = 5 if REGISTER_WIDTH == 16 or _ARCHITECTURE in ("arm64", "aarch64") else 3
Y_ROWS = -(-9 // BLOCK_SIDE) * BLOCK_SIDE  # the 9 rows of the micro-graph's matrix Y, padded to full blocks
INT16_IS_FASTER = _ARCHITECTURE in ("x86_64", "amd64")  # Arm's smlal is no wider than its fmla, and is slower

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_SOURCE_PATHS = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCE_PATHS))).hexdigest()[:8]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` for this CPU on first call, without the GIL, and cache the result on disk.

    Numba keys its cache by the CPU and the function's own file, although intrinsics, constants and callees come from
    other files. It names cache files after the function, so that name gets a digest of all files in this directory.
    """
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return numba.njit(function, cache=True, **_OPTIONS, **options)
    except RuntimeError:  # no writable cache directory
        return numba.njit(function, **_OPTIONS, **options)


def fastmath_kernel(function: Callable[..., Any]) -> Any:
    """Compile like `kernel`, but let LLVM reorder sums, so that reductions vectorize."""
    return kernel(function, fastmath={"reassoc", "contract", "nsz"})


def inner_kernel(function: Callable[..., Any]) -> Any:
    """Register a function that only kernels call. It compiles faster, with no Python wrapper and no cache entry."""
    return register_jitable(**_OPTIONS)(function)


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """Return the number of set bits in a 64-bit `word`."""
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


def _register_compilation_listener() -> None:
    """Log a message when this process starts to compile its first kernel."""

    class CompilationListener(event.Listener):
        has_logged = False

        def on_start(self, compile_event: Any) -> None:
            with suppress(AttributeError, KeyError):
                if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith(__package__):
                    self.has_logged = True
                    logging.getLogger("daskgraphtex").info("Compiling kernels for this CPU; this happens once.")

        def on_end(self, compile_event: Any) -> None:
            pass

    event.register("numba:compile", CompilationListener())


with suppress(Exception):  # the message is optional, and it uses Numba's private API
    _register_compilation_listener()
