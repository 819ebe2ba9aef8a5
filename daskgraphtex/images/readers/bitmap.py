"""The reader of formats that are decoded whole: PNG, JPEG, JPEG 2000, AVIF, WebP, BMP, GIF, PNM, Sun raster and TGA.

Pillow parses the header. The pixels are decoded directly where Pillow would truncate them to 8 bits, or would need
more time or memory, and by Pillow otherwise.
"""

import io
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ExifTags

from ...errors import BadImage
from ..geometry import Window
from ..image import (
    BLOCK_PIXELS,
    SIGNATURE_BYTES,
    Image,
    ImageHeader,
    check_memory,
    check_pixel_count,
    select_page,
    translate_decoder_errors,
    wrap_array,
)
from ..samples import OrientedSamples, is_opacity
from .tiff_samples import JPEG2000_CODESTREAM, JPEG_END
from .unsupported import find_unsupported_by_signature

SIGNATURE = b""  # matches every file, since TGA and DIB have no signature
# An explicit list keeps Pillow from running an external program, as it does for PostScript.
PILLOW_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "SUN", "TGA", "AVIF", "DIB"]
DIRECT_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "I;16B", "I;16L", "F")  # they need no conversion
DECODER_BYTES_PER_PIXEL = {"JPEG2000": 16, "WEBP": 12, "AVIF": 8}
LARGE_PIXELS = 2**25  # above this, copies of the whole image are avoided
JPEG_SIGNATURE, JP2_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\0\0\0\x0cjP  ", b"\x89PNG\r\n\x1a\n"
JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
PNG_BIT_DEPTH_OFFSET, MAX_PNG_TEXT_BYTES = 24, 2**24
PNG_XMP_KEYWORD, PNG_EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"
WEBP_HEADER_BYTES = 12
_pixel_limit_lock = threading.Lock()


class _ParsedFile(NamedTuple):
    """A file's `data`, and the `pillow_image` that has parsed its header."""

    pillow_image: Any
    data: bytes
    orientation: int
    colour_profile: bytes


def read_bitmap(file: IO[bytes], page: int | None, raw: bool) -> Image:
    """Decode frame `page` of `file`. With `raw`, palette indices are kept."""
    if isinstance(parsed := _parse_file(file), Image):
        return parsed
    pillow_image, data, orientation, colour_profile = parsed
    format = _get_format(pillow_image)
    frame = select_page(1 if format == "JPEG" else getattr(pillow_image, "n_frames", 1), page)
    check_memory(_estimate_decoder_bytes(pillow_image, data))
    with translate_decoder_errors(format):
        image = _decode_directly(pillow_image, data, frame) or _decode_with_pillow(pillow_image, format, frame, raw)
    if format == "WEBP":
        image = replace(image, is_lossless=_is_lossless_webp(data))
    return _apply_orientation(replace(image, colour_profile=colour_profile) if colour_profile else image, orientation)


def read_bitmap_header(file: IO[bytes], page: int | None) -> ImageHeader:
    """Return the header of `file`. All frames have one size, so `page` is ignored."""
    if isinstance(parsed := _parse_file(file), Image):
        return parsed.header
    pillow_image = parsed.pillow_image
    height, width = pillow_image.size if parsed.orientation > 4 else pillow_image.size[::-1]
    may_be_masked = pillow_image.has_transparency_data or pillow_image.mode == "F"
    return ImageHeader(height, width, may_be_masked, orientation=parsed.orientation, format=_get_format(pillow_image))


def _get_format(pillow_image: Any) -> str:
    return "JPEG" if pillow_image.format == "MPO" else pillow_image.format  # an MPO's other frames are previews


def _parse_file(file: IO[bytes]) -> _ParsedFile | Image:
    """Parse the header of `file`, or decode it whole if Pillow cannot open it."""
    check_memory(2 * file.seek(0, io.SEEK_END))
    file.seek(0)
    data, png_metadata = file.read(), None
    if data.startswith(PNG_SIGNATURE):
        data, png_metadata = split_png_metadata(data)
    try:
        with _disable_pillow_pixel_limit():
            pillow_image = PIL.Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    except OSError:
        with translate_decoder_errors("image"):
            return _decode_without_pillow(data)
    check_pixel_count(pillow_image.height, pillow_image.width)
    if png_metadata is None:
        orientation = pillow_image.getexif().get(ExifTags.Base.Orientation)
    else:
        orientation = png_metadata and parse_png_orientation(png_metadata)
    colour_profile = png_metadata.get(b"iCCP") if png_metadata else pillow_image.info.get("icc_profile")
    return _ParsedFile(pillow_image, data, _validate_orientation(orientation), colour_profile or b"")


@contextmanager
def _disable_pillow_pixel_limit() -> Iterator[None]:
    """Suspend Pillow's limit, which rejects a 200-megapixel photograph. `check_pixel_count` replaces it."""
    with _pixel_limit_lock:
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def _is_lossless_webp(data: bytes) -> bool:
    """Return whether the WebP `data` has a lossless bitstream, which is a chunk of type VP8L."""
    offset = WEBP_HEADER_BYTES
    while offset + 8 <= len(data):
        chunk_type, length = struct.unpack_from("<4sI", data, offset)
        if chunk_type == b"VP8L":
            return True
        offset += 8 + length + length % 2
    return False


def _validate_orientation(orientation: object) -> int:
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _apply_orientation(image: Image, orientation: int) -> Image:
    if orientation == 1:
        return image
    return replace(image, samples=OrientedSamples(image.samples, orientation), orientation=orientation)


def _estimate_decoder_bytes(image: Any, data: bytes) -> float:
    """Return the peak memory of decoding the Pillow `image`, as measured for each decoder."""
    pixel_count, channel_count = image.width * image.height, len(image.getbands())
    if image.format == "PNG" and image.mode in DIRECT_MODES:
        sample_bytes = 2 if data[PNG_BIT_DEPTH_OFFSET] == 16 else 1
        return pixel_count * (channel_count + ("transparency" in image.info)) * sample_bytes
    if _is_direct_jpeg(image, data):  # a progressive one also holds two bytes for each coefficient
        blocks = [x_factor * y_factor for _, x_factor, y_factor, _ in image.layer]
        return pixel_count * (channel_count + (2 * sum(blocks) / max(blocks) if image.info.get("progressive") else 0))
    return pixel_count * DECODER_BYTES_PER_PIXEL.get(image.format, 4) + 10 * min(pixel_count, BLOCK_PIXELS)


def _is_direct_jpeg(image: Any, data: bytes) -> bool:
    """Return whether to decode the Pillow `image` straight into an array: the same pixels, without two copies.

    Pillow detects damage better in a progressive JPEG or one with trailing bytes, so it keeps those unless large.
    """
    if image.format not in ("JPEG", "MPO") or image.mode not in ("L", "RGB"):
        return False
    return image.width * image.height > LARGE_PIXELS or (data.endswith(JPEG_END) and not image.info.get("progressive"))


def _decode_directly(image: Any, data: bytes, frame: int) -> Image | None:
    """Decode `data` at its full depth, or return None to leave that to the Pillow `image`."""
    if image.mode not in DIRECT_MODES or image.mode == "1":
        return None
    if image.format == "PNG" and image.n_frames == 1:
        return wrap_array(imagecodecs.png_decode(data), "PNG")
    if image.format == "PNG" and data[PNG_BIT_DEPTH_OFFSET] == 16:
        return wrap_array(imagecodecs.apng_decode(data, index=frame), "PNG")
    if _is_direct_jpeg(image, data):
        return _decode_jpeg(data, image.fp.tell())
    if image.format == "JPEG2000":
        return _decode_jpeg2000(data)
    if image.format == "AVIF" and (depth_flags := data[data.index(b"av1C") + 6]) & 0x40:
        return wrap_array(imagecodecs.avif_decode(data, index=frame), "AVIF", 12 if depth_flags & 0x20 else 10)
    if image.format == "PPM" and image.tile[0].codec_name in ("ppm", "ppm_plain") and image.tile[0].args[-1] > 255:
        codec, _, offset, (*_, max_value) = image.tile[0]
        shape = (image.height, image.width, len(image.getbands()))
        if codec == "ppm":
            samples = np.frombuffer(data, ">u2", np.prod(shape), offset)
        else:
            samples = np.loadtxt(io.BytesIO(b" ".join(re.sub(rb"#.*", b"", data[offset:]).split())), np.uint16)
        return wrap_array(samples.reshape(shape).astype(np.uint16), "PPM", max_value.bit_length())
    return None


def _decode_without_pillow(data: bytes) -> Image:
    """Decode a multi-band JPEG 2000, a colour PFM or a deep JPEG. For any other `data`, raise `BadImage`."""
    if data.startswith((JP2_SIGNATURE, JPEG2000_CODESTREAM)):
        return _decode_jpeg2000(data)
    if header := re.match(rb"PF\s+(\d+)\s+(\d+)\s+(\S+)\s", data):
        shape, byte_order = (int(header[2]), int(header[1]), 3), "<" if float(header[3]) < 0 else ">"
        samples = np.frombuffer(data, f"{byte_order}f4", shape[0] * shape[1] * 3, header.end())
        return wrap_array(samples.reshape(shape)[::-1].astype(np.float32), "PPM")
    if data.startswith(JPEG_SIGNATURE) and (image := _decode_deep_jpeg(data)):
        return image
    if unsupported_format := find_unsupported_by_signature(data[:SIGNATURE_BYTES]):
        raise BadImage(unsupported_format.format_reason())
    if data.startswith((PNG_SIGNATURE[:4], JPEG_SIGNATURE, b"GIF8", b"BM")) or data[8:12] in (b"WEBP", b"avif"):
        raise BadImage("truncated or corrupt header")
    raise BadImage("not an image in any supported format")


def _decode_jpeg2000(data: bytes) -> Image:
    start = data.index(JPEG2000_CODESTREAM)
    check_pixel_count(*struct.unpack_from(">2I", data, start + 8)[::-1])
    image = wrap_array(imagecodecs.jpeg2k_decode(data), "JPEG2000", (data[start + 42] & 0x7F) + 1)
    return replace(image, has_alpha=image.has_alpha and is_opacity(image.samples, image.bits))


def _decode_deep_jpeg(data: bytes) -> Image | None:
    """Decode a JPEG and apply its orientation, or return None if it has 8 bits or no frame header."""
    exif, offset = PIL.Image.Exif(), 2
    while offset + 9 <= len(data) and data[offset + 1] not in JPEG_FRAME_MARKERS:
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if data.startswith(b"Exif\0\0", offset + 4):
            exif.load(data[offset + 4 : end])
        offset = end
    if offset + 9 > len(data) or data[offset + 4] == 8:
        return None
    bits, height, width = struct.unpack_from(">B2H", data, offset + 4)
    check_pixel_count(height, width)
    orientation = _validate_orientation(exif.get(ExifTags.Base.Orientation))
    return _apply_orientation(_decode_jpeg(data, offset, bits), orientation)


def _decode_jpeg(data: bytes, frame_offset: int, bits: int | None = None) -> Image:
    """Decode a JPEG whose end marker must follow `frame_offset`; earlier ones belong to embedded thumbnails."""
    if data.rfind(JPEG_END, frame_offset) < 0:  # the decoder would fill in the missing rows
        raise ValueError("no end-of-image marker")
    return wrap_array(np.asarray(imagecodecs.jpeg8_decode(data)), "JPEG", bits)


def _decode_with_pillow(image: Any, format: str, frame: int, raw: bool) -> Image:
    mode = "RGBA" if image.has_transparency_data else None if image.mode in DIRECT_MODES else "RGB"
    image.seek(frame)
    palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3) if raw and image.mode == "P" else None

    def convert(crop: Any) -> Image:
        samples = np.asarray(crop.convert(mode) if mode and mode != crop.mode and palette is None else crop)
        return replace(wrap_array(samples.astype(np.uint16) if crop.mode == "I" else samples, format), palette=palette)

    if image.width * image.height <= LARGE_PIXELS:
        return convert(image)
    return replace(convert(image.crop((0, 0, 1, 1))), samples=_PillowSamples(image, convert))


class _PillowSamples:
    """The samples of a large Pillow `image`, converted window by window. One array would take two more copies."""

    def __init__(self, image: Any, convert: Callable[[Any], Image]) -> None:
        self.image, self.convert = image, convert
        first_pixel = self[0:1, 0:1]
        self.shape, self.dtype = (image.height, image.width, first_pixel.shape[2]), first_pixel.dtype

    def __getitem__(self, window: Window) -> np.ndarray:
        rows, columns = window
        with _disable_pillow_pixel_limit():
            crop = self.image.crop((columns.start, rows.start, columns.stop, rows.stop))
        return self.convert(crop).samples[:, :]


def split_png_metadata(data: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Return the PNG `data` without its text, ICC and EXIF chunks, and the profile and orientation metadata by name.

    Pillow rejects a file whose text or profile is large, and decodes all pixels to look for an orientation.
    """
    kept_parts, metadata, start, offset = [], {}, 0, len(PNG_SIGNATURE)
    while offset + 12 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = offset + length + 12
        if chunk_type in (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf"):
            kept_parts.append(data[start:offset])
            start, (keyword, _, payload) = end, data[offset + 8 : end - 4].partition(b"\0")
            if chunk_type == b"eXIf":
                metadata[chunk_type] = data[offset + 8 : end - 4]
            elif chunk_type == b"iCCP" or keyword in (PNG_XMP_KEYWORD, PNG_EXIF_KEYWORD):
                with suppress(zlib.error):
                    metadata[chunk_type if chunk_type == b"iCCP" else keyword] = _decode_png_text(chunk_type, payload)
        offset = len(data) if chunk_type == b"IEND" else end
    return b"".join([*kept_parts, data[start:]]), metadata


def _decode_png_text(chunk_type: bytes, payload: bytes) -> bytes:
    is_compressed = chunk_type in (b"zTXt", b"iCCP") or (chunk_type == b"iTXt" and payload[:1] != b"\0")
    text = payload[2:].split(b"\0", 2)[-1] if chunk_type == b"iTXt" else payload[is_compressed:]
    return zlib.decompressobj().decompress(text, MAX_PNG_TEXT_BYTES) if is_compressed else text


def parse_png_orientation(metadata: dict[bytes, bytes]) -> object:
    """Return the unvalidated orientation from the EXIF chunk, else from ImageMagick's EXIF text, else from XMP."""
    exif, hex_exif = PIL.Image.Exif(), metadata.get(PNG_EXIF_KEYWORD, b"").split(b"\n", 3)[-1]
    with suppress(ValueError, SyntaxError, struct.error):
        exif.load(metadata.get(b"eXIf") or bytes.fromhex(hex_exif))
    xmp_match = re.search(rb"tiff:Orientation(?:=[\"']|>)(\d)", metadata.get(PNG_XMP_KEYWORD, b""))
    return exif.get(ExifTags.Base.Orientation, xmp_match and int(xmp_match[1]))
