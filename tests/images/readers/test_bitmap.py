"""Every format that is decoded whole gives the pixels that were saved, at their full depth."""

import gzip
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from helpers import make_texture
from image_files import (
    BANDS,
    BINARY,
    GREY,
    PALETTE_IMAGE,
    RGB,
    RGB12,
    RGB16,
    RGBN,
    assert_decodes_to,
    decode_picture,
    encode_with_pillow,
    make_exif,
)
from PIL import Image, PngImagePlugin

from daskgraphtex import BadImage
from daskgraphtex.images.readers import bitmap
from daskgraphtex.images.source import read_image_header


def build_png(width, height, colour_type, scanlines, interlace=0):
    def build_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, interlace)
    chunks = build_chunk(b"IHDR", header), build_chunk(b"IDAT", zlib.compress(scanlines)), build_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_png_with_text(key, value, zip=False):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if key.startswith("XML") else info.add_text)(key, value, zip=zip)
    return encode_with_pillow(RGB, pnginfo=info)


ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
INTERLACED_SCANLINES = b"".join(b"\0" + row.tobytes() for y, x, dy, dx in ADAM7 for row in RGB[y::dy, x::dx])
JPEG12 = imagecodecs.jpeg8_encode(RGB12, lossless=True, bitspersample=12)
LEVELS12, PALETTE_RGB, EXIF = RGB12 / 4095 * 255, PALETTE_IMAGE.convert("RGB"), make_exif(6).tobytes()
FILES = {
    **{f"RGB {f}": (encode_with_pillow(RGB, f), RGB) for f in ("PNG", "BMP", "PPM", "JPEG2000", "TGA", "DIB")},
    **{f"grey {f}": (encode_with_pillow(GREY, f), GREY) for f in ("PNG", "BMP", "PPM", "JPEG2000")},
    **{f"palette {f}": (encode_with_pillow(PALETTE_IMAGE, f), PALETTE_RGB) for f in ("PNG", "BMP", "GIF")},
    **{f"1-bit {f}": (encode_with_pillow(BINARY, f), 255 * BINARY) for f in ("PNG", "PPM", "BMP")},
    "grey GIF": (encode_with_pillow(GREY, "GIF"), np.dstack([GREY] * 3)),
    "lossless WebP": (encode_with_pillow(RGB, "WEBP", lossless=True), RGB),
    "interlaced PNG": (build_png(48, 40, 2, INTERLACED_SCANLINES, interlace=1), RGB),
    "Sun raster": (struct.pack(">8I", 0x59A66A95, 48, 40, 8, GREY.size, 1, 0, 0) + GREY.tobytes(), GREY),
    "opaque PNG": (encode_with_pillow(Image.fromarray(RGB).convert("RGBA")), RGB),
    "PNG with large text": (encode_png_with_text("Comment", "x" * 2**21, zip=True), RGB),
    "PNG with large profile": (encode_with_pillow(RGB, icc_profile=bytes(2**21)), RGB),
    "48-bit PNG": (imagecodecs.png_encode(RGB16), RGB16 / 257),
    "48-bit JPEG 2000": (imagecodecs.jpeg2k_encode(RGB16, level=0), RGB16 / 257),
    "48-bit PPM": (b"P6 48 40 65535\n" + RGB16.astype(">u2").tobytes(), RGB16 / 257),
    "16-bit PGM": (encode_with_pillow(RGB16[..., 0], "PPM"), RGB16[..., 0] / 257),
    "12-bit ASCII PPM": (f"P3 48 40 4095\n{' '.join(map(str, RGB12.ravel()))}".encode(), LEVELS12),
    "12-bit JPEG": (JPEG12, LEVELS12),
    "12-bit AVIF": (imagecodecs.avif_encode(RGB12, level=100, bitspersample=12, speed=10), LEVELS12),
    "10-bit AVIF": (
        imagecodecs.avif_encode(RGB12 // 4, level=100, bitspersample=10, speed=10),
        RGB12 // 4 / 1023 * 255,
    ),
    "grey PFM": (encode_with_pillow(GREY / np.float32(255), "PPM"), GREY),
    "colour PFM": (b"PF\n48 40\n1.0\n" + (RGB[::-1] / 255).astype(">f4").tobytes(), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_lossless_file_gives_saved_pixels(name):
    assert_decodes_to(*FILES[name])


def test_band_or_frame_can_be_selected():
    assert_decodes_to(imagecodecs.jpeg2k_encode(RGBN, level=0), BANDS[3], channel=3)
    assert_decodes_to(imagecodecs.jpeg2k_encode(BANDS, level=0, planar=True), BANDS[5], channel=5)
    assert_decodes_to(imagecodecs.apng_encode(np.stack([RGB12, RGB12 * 16])), RGB12 * 16 / 257, page=1)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_approximates_saved_pixels(mode):
    pixels = make_texture(0, 8, (64, 64), colour=True)
    data = encode_with_pillow(Image.fromarray(pixels).convert(mode), "JPEG", quality=95)
    assert np.abs(decode_picture(data).whole().pixels.astype(int) - pixels).mean() < 5


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"keep_rgb": True}, {"progressive": True}], ids=str)
def test_damaged_jpeg_matches_pillow_in_pixels_or_failure(options):
    intact, random = encode_with_pillow(RGB[:37, :45], "JPEG", **options), np.random.default_rng(0)
    offsets = random.integers(intact.index(b"\xff\xda"), len(intact), 100)
    corrupted = [intact[:i] + random.choice([b"\xff", random.bytes(1)]) + intact[i + 1 :] for i in offsets]
    for data in (intact, intact + b"trailer", intact[:-2] + bytes(99), intact[:-99], *corrupted):
        try:
            expected = np.asarray(Image.open(io.BytesIO(data)))
        except OSError:
            with pytest.raises(BadImage):
                decode_picture(data).whole()
        else:
            np.testing.assert_array_equal(decode_picture(data).whole().pixels, expected)


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True, "subsampling": 0}), ("BMP", {}), ("GIF", {}), ("WEBP", {})],
)
def test_low_memory_decoder_gives_same_pixels(format, options, monkeypatch):
    data = encode_with_pillow(RGB, format, **options)
    expected = decode_picture(data).whole().pixels[3:33, 5:45]
    monkeypatch.setattr(bitmap, "LARGE_PIXELS", 0)
    np.testing.assert_array_equal(decode_picture(data).crop(3, 5, 30, 40).whole().pixels, expected)
    with pytest.raises(BadImage, match="truncated"):
        decode_picture(data[:-200]).whole()


ROTATED_FILES = {
    "XMP attribute": encode_png_with_text("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6"/>'),
    "XMP element": encode_png_with_text(
        "XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>" + " " * 2**21, True
    ),
    "ImageMagick": encode_png_with_text("Raw profile type exif", f"\nexif\n  {len(EXIF)}\n{EXIF.hex()}\n", zip=True),
    "12-bit JPEG": JPEG12[:2] + b"\xff\xe1" + struct.pack(">H", len(EXIF) + 2) + EXIF + JPEG12[2:],
}


@pytest.mark.parametrize("name", ROTATED_FILES)
def test_orientation_that_pillow_misses_applies_to_header_and_pixels(name):
    np.testing.assert_allclose(decode_picture(ROTATED_FILES[name]).whole().pixels, np.rot90(RGB, -1), atol=1)
    assert read_image_header(io.BytesIO(ROTATED_FILES[name]))[:2] == (48, 40)


BAD_FILES = {
    "empty": (b"", "empty file"),
    "HTML": (b"<html>Not found</html>", "not an image"),
    "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    **{
        f"truncated {f}": (encode_with_pillow(RGB, f)[:700], "truncated") for f in ("PNG", "JPEG", "BMP", "GIF", "WEBP")
    },
    "truncated 12-bit JPEG": (imagecodecs.jpeg8_encode(RGB12, bitspersample=12)[:-500], "truncated"),
    "oversized": (build_png(100_000, 100_000, 0, bytes(99)), "too large"),
    "animated": (
        encode_with_pillow(GREY, "GIF", save_all=True, append_images=[Image.fromarray(~GREY)]),
        "several pages",
    ),
    "transparent": (encode_with_pillow(np.zeros((9, 9, 4), np.uint8)), "empty mask"),
    "CR2": (b"II*\0\x10\0\0\0CR\x02\0" + bytes(99), "camera RAW"),
    "CR3": (b"\0\0\0\x18ftypcrx " + bytes(99), "camera RAW"),
    "DICOM": (bytes(128) + b"DICM" + bytes(99), "DICOM"),
    "NIfTI": (gzip.compress(bytes(344) + b"n+1\0"), "NIfTI"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_fails_with_its_cause(name):
    data, cause = BAD_FILES[name]
    with pytest.raises(BadImage, match=cause):
        decode_picture(data).whole()
