"""The reader of videos, through imageio and FFmpeg. The third axis is time, and has no physical size."""

import os
import shutil
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np
lazy import imageio.v2 as imageio

from ...errors import BadImage
from ...io.files import get_location
from ..volume import Volume, create_template
from ..volume_samples import SliceSpool

FORMAT = "video"
MAX_VIDEO_PIXELS = 2_000_000_000  # in all frames, which are decoded to a temporary file
CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,asf"  # FFmpeg would otherwise follow a playlist to other files


def read_video(file: IO[bytes]) -> Volume:
    """Decode all frames of `file`. A header's frame count is only an estimate, and seeking is not exact."""
    with ExitStack() as stack:
        if not os.path.isfile(path := get_location(file)):
            path = os.path.join(stack.enter_context(TemporaryDirectory()), "video" + os.path.splitext(path)[1])
            file.seek(0)
            with open(path, "wb") as copy:
                shutil.copyfileobj(file, copy)
        try:
            return _decode_frames(path)
        except (OSError, RuntimeError, IndexError, KeyError) as error:
            raise BadImage(f"truncated or corrupt video ({str(error).strip().splitlines()[-1]})") from None


def _decode_frames(path: str) -> Volume:
    options = {"input_params": ["-format_whitelist", CONTAINERS], "output_params": ["-fps_mode", "passthrough"]}
    with imageio.get_reader(path, "FFMPEG", **options) as reader:  # type: ignore[arg-type]
        metadata = reader.get_meta_data()
        width, height = metadata["size"]
        _check_size(round(metadata["duration"] * metadata["fps"]), height, width)
        spool = SliceSpool(reader.get_data, (height, width, 3), np.dtype(np.uint8))
        for index, frame in enumerate(reader.iter_data()):
            _check_size(index + 1, height, width)
            spool.append_slice(index, frame)
    if not spool.offsets:
        raise BadImage("truncated or corrupt video (no frame could be decoded)")
    samples = spool.stack(len(spool.offsets))
    return Volume(samples, create_template(samples, FORMAT, is_rgb=True), frame_rate=metadata["fps"])


def _check_size(frame_count: int, height: int, width: int) -> None:
    if frame_count * height * width > MAX_VIDEO_PIXELS:
        raise BadImage(
            f"too large: {frame_count:,} frames of {width}×{height} pixels. The limit for a video is "
            f"{MAX_VIDEO_PIXELS:,} pixels in all; cut it into clips"
        )
