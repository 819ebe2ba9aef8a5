"""Compilation: the generated instructions, other CPUs, the disk cache, and changes in Numba's private API."""

import platform
import shutil
import subprocess
import sys
import threading

import numba
import numpy as np
import pytest
from helpers import ROOT, compute_relative_error, make_environment, make_texture
from reference.descriptors import compute_micrograph

from daskgraphtex import Micrograph
from daskgraphtex.kernels import cpu, micrograph_tiles, simd
from daskgraphtex.kernels.jit import BLOCK_SIDE, INT16_IS_FASTER


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=make_environment(**variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
@pytest.mark.skipif(not INT16_IS_FASTER, reason="this architecture multiplies floats")
def test_int16_products_compile_to_the_paired_instruction():
    """If LLVM missed the pattern, the features would be correct but take twice as long."""

    @numba.njit("void(int16[:, ::1], intp, float32[:, ::1])")
    def multiply_rows(tile, column_count, sums):
        simd.add_square_products(tile, 0, BLOCK_SIDE, 0, column_count, sums, 0)

    (assembly,) = multiply_rows.inspect_asm().values()
    assert assembly.count("pmaddwd") + assembly.count("vpdpwssd") >= BLOCK_SIDE**2


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several register widths")
def test_128_bit_registers_give_the_same_features():
    code = """
from helpers import compute_relative_error, make_texture
from reference.descriptors import compute_micrograph
from daskgraphtex import Micrograph
from daskgraphtex.kernels import cpu, jit
for image in make_texture(0), make_texture(0, shape=(512, 512)):  # float32 and int16
    assert compute_relative_error(Micrograph(19).transform([image])[0], compute_micrograph(image, [19])) < 1e-5
assert jit.REGISTER_WIDTH == 4 and not cpu._simd_failed.is_set()
"""
    run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


def test_numbas_private_api_has_what_the_kernels_use():
    """The kernels survive the loss of these names, but become slower, so a new Numba must not remove one unnoticed."""
    from numba.core import cgutils, event
    from numba.core.registry import cpu_target

    assert {"get_item_pointer", "alloca_once_value", "for_range_slice", "intp_t", "int32_t"} <= set(dir(cgutils))
    assert {"Listener", "register"} <= set(dir(event))
    assert {"refresh", "make_array", "get_value_type"} <= set(dir(cpu_target.target_context))


def test_numpy_takes_over_with_one_warning_if_the_intrinsics_do_not_compile(monkeypatch, caplog):
    def fail_to_compile(*arguments):
        raise AttributeError("'CPUContext' object has no attribute 'make_array'")

    monkeypatch.setattr(micrograph_tiles, "_add_tiles", fail_to_compile)
    monkeypatch.setattr(cpu, "_simd_failed", threading.Event())
    image, mask = make_texture(0), make_texture(0, 8) > 90
    unmasked, masked = Micrograph().transform([image, np.ma.masked_array(image, ~mask)])
    assert compute_relative_error(unmasked, compute_micrograph(image)) < 1e-6
    assert compute_relative_error(masked, compute_micrograph(image, mask=mask)) < 1e-6
    assert caplog.text.count("Falling back to NumPy") == 1


@pytest.mark.slow
def test_the_default_descriptor_works_without_numbas_private_modules():
    code = """
import builtins

def import_public_only(name, globals=None, locals=None, fromlist=(), level=0, original=builtins.__import__):
    if name.startswith("numba.core") and fromlist and (globals or {}).get("__name__", "").startswith("daskgraphtex"):
        raise ImportError(name)
    return original(name, globals, locals, fromlist, level)

builtins.__import__ = import_public_only
import daskgraphtex.kernels.warm
from helpers import compute_relative_error, make_texture
from reference.descriptors import compute_micrograph
image = make_texture(0)
assert compute_relative_error(daskgraphtex.Micrograph().transform([image])[0], compute_micrograph(image)) < 1e-6
"""
    assert "Falling back to NumPy" in run_python(code).stderr


@pytest.mark.slow
def test_editing_an_intrinsic_invalidates_the_cache_of_its_callers(tmp_path):
    package = tmp_path / "kernels_copy"
    shutil.copytree(ROOT / "daskgraphtex/kernels", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "caller.py").write_text("""
from .jit import kernel
from .simd import load, store

@kernel
def add_to_itself(x):
    store(x, 0, 0, load(x, 0, 0) + load(x, 0, 0))
""")
    code = """
import logging, numpy as np
from kernels_copy.caller import add_to_itself
logging.basicConfig(level="INFO")
add_to_itself(x := np.full((1, 64), 3, np.float32))
print(x[0, 0])
"""

    def run_caller():
        """Return the kernel's result, and whether it was compiled and not loaded from the cache."""
        result = run_python(code, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path / "cache"))
        return float(result.stdout), "Compiling kernels" in result.stderr

    assert [run_caller(), run_caller()] == [(6, True), (6, False)]
    source = (package / "simd.py").read_text()
    (package / "simd.py").write_text(source.replace('operator.add, "fadd"', 'operator.add, "fmul"'))
    assert run_caller() == (9, True)
