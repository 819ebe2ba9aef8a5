"""Compile every Triton kernel for Ampere and Hopper, which needs no GPU: python tests/system/compile_for_gpu.py

The tests run the kernels in Triton's interpreter, which accepts code that its compiler rejects.
"""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from daskgraphtex.kernels.cpu import LOG_OFFSET
from daskgraphtex.kernels.gpu import backend, micrograph

INTEGER_TYPES = dict.fromkeys(("valid_size", "height", "width", "plane_count", "count"), "i32")
DEFAULT_TYPES = INTEGER_TYPES | {"valid": "*u8", "pixels": "*u8", "pairs": "*i32"}  # all others are "*fp32"
STEP, SPAN = {"STEP": micrograph.WINDOWS_PER_STEP}, {"SPAN": backend.WINDOWS_PER_PROGRAM}
PRODUCT_CONSTANTS = STEP | {"BLOCK": micrograph.NEURONS_PER_BLOCK, "SPAN": micrograph.WINDOWS_PER_SUM}
WAVE_CONSTANTS = {"OFFSET": LOG_OFFSET, "WAVE_COUNT": 96, "SPAN": backend.WINDOWS_PER_WAVE_PROGRAM}
# Each kernel, the type of its argument `out`, its compile-time constants and its options.
KERNELS = [
    (micrograph._sum_moments, "*fp64", STEP, {}),
    (micrograph._sum_products, "*fp32", PRODUCT_CONSTANTS | {"HAS_OFF_DIAGONAL": False}, micrograph.PRODUCT_OPTIONS),
    (micrograph._sum_products, "*fp32", PRODUCT_CONSTANTS | {"HAS_OFF_DIAGONAL": True}, micrograph.PRODUCT_OPTIONS),
    (backend._compute_opponent_planes, None, SPAN, {}),
    (backend._sum_differences, "*fp32", SPAN, {}),
    (backend._sum_cell_products, "*fp64", SPAN | {"STEP": backend.WINDOWS_PER_STEP}, {}),
    (backend._sum_colour_waves, "*fp32", WAVE_CONSTANTS, {"num_warps": 1}),
]

if __name__ == "__main__":
    for capability in (86, 90):
        for kernel, out_type, constants, options in KERNELS:
            types = DEFAULT_TYPES | {"out": out_type} | dict.fromkeys(constants, "constexpr")
            source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), micrograph.FMA_OPTIONS | options)
            print(f"sm_{capability} {kernel.__name__}: {compiled.metadata.shared} bytes of shared memory")
