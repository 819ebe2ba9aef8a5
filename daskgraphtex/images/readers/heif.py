"""The reader of HEIC, which needs the `heic` extra."""

from dataclasses import replace
from typing import IO

import numpy as np
lazy import pillow_heif

from ...errors import TransientReadError, describe_missing_extra
from ..image import Image, check_memory, check_pixel_count, select_page, wrap_array

SIGNATURE = rb"(?!.{0,28}avif).{4}ftyp(heic|heix|heim|heis|hevc|hevx|mif1|msf1)"  # AVIF shares the generic brands
DECODER_BYTES_PER_PIXEL = 9


def read_heif(file: IO[bytes], page: int | None, raw: bool) -> Image:
    """Decode `page` of `file`. The decoder applies the orientation, and returns deep samples as 16 bits."""
    if remedy := describe_missing_extra("heic"):
        raise TransientReadError(f"HEIC needs {remedy}")
    frames = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    frame = frames[select_page(len(frames), page)]
    check_pixel_count(*frame.size[::-1])
    check_memory(frame.size[0] * frame.size[1] * DECODER_BYTES_PER_PIXEL)
    return replace(wrap_array(np.array(frame), "HEIC"), colour_profile=frame.info.get("icc_profile") or b"")
