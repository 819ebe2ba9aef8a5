"""Import this module to initialize Numba's compiler context, which otherwise delays the first kernel call."""

from contextlib import suppress

with suppress(Exception):  # only an optimization, and it uses Numba's private API
    from numba.core.registry import cpu_target

    from . import micrograph_tiles  # noqa: F401

    cpu_target.target_context.refresh()
