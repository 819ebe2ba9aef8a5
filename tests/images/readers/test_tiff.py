"""The TIFFs of satellites, microscopes and scanners give the measured pixels, and keep their geometry."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import make_disc_mask, make_texture
from hypothesis import given
from hypothesis import strategies as st
from image_files import (
    BANDS,
    BINARY,
    DISC,
    GREY,
    GREY_PALETTE,
    PALETTE_IMAGE,
    RGB,
    RGB12,
    RGB16,
    RGBN,
    assert_decodes_to,
    decode_picture,
    encode_tiff,
    encode_tiff_pages,
    encode_with_pillow,
    make_text_tag,
)
from PIL import Image

from daskgraphtex import BadImage
from daskgraphtex.images.readers import tiff, tiff_samples
from daskgraphtex.images.source import read_image

GREY16, PALETTE_RGB = RGB16[..., 0], PALETTE_IMAGE.convert("RGB")
COLOUR_MAP = np.pad(np.reshape(PALETTE_IMAGE.getpalette(), (-1, 3)), ((0, 216), (0, 0))).T.astype(np.uint16)
IMAGEJ, REDUCED = {"description": "ImageJ=1.54f\n", "metadata": None}, {"subfiletype": 1}
FEI_METADATA = "[Image]\r\nResolutionX={}\r\nResolutionY=33\r\n"
OME_CHANNELS = encode_tiff(BANDS, ome=True, photometric="minisblack", metadata={"axes": "CYX"})
HYPERSTACK = encode_tiff(BANDS.reshape(2, 3, 40, 48), imagej=True, metadata={"axes": "ZCYX"})
RGB_WITH_INFRARED = encode_tiff(RGBN, photometric="rgb", extrasamples=[0])
FILES = {
    "RGB": (encode_with_pillow(RGB, "TIFF"), RGB),
    "grey": (encode_with_pillow(GREY, "TIFF"), GREY),
    "palette": (encode_with_pillow(PALETTE_IMAGE, "TIFF"), PALETTE_RGB),
    "scaled palette": (encode_tiff(np.asarray(PALETTE_IMAGE), colormap=COLOUR_MAP * 257), PALETTE_RGB),
    "1-bit": (encode_with_pillow(BINARY, "TIFF"), 255 * BINARY),
    "fax": (encode_with_pillow(BINARY, "TIFF", compression="group4"), 255 * BINARY),
    "CMYK": (encode_with_pillow(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
    "big-endian": (encode_tiff(RGB16, byteorder=">"), RGB16 / 257),
    "8 bits in 16": (encode_tiff(RGB.astype(np.uint16) * 257, compression="lzw"), RGB),
    "12-bit": (encode_tiff(GREY16 >> 4, bitspersample=12), (GREY16 >> 4) / 4095 * 255),
    "signed": (encode_tiff((GREY16.astype(int) - 32768).astype(np.int16)), GREY16 / 257),
    "32-bit": (encode_tiff(GREY.astype(np.int32) * 1000), GREY * 1000.0),
    "unit float": (encode_tiff(RGB / np.float32(255), photometric="rgb"), RGB),
    "planar": (encode_tiff(BANDS[:3], photometric="rgb", planarconfig="separate"), RGB),
    "tiled": (encode_tiff(RGB, tile=(16, 32), compression="zstd", predictor=True), RGB),
    "white is zero": (encode_tiff(255 - GREY, photometric="miniswhite"), GREY),
    "padding channel": (encode_tiff(np.dstack([RGB, 0 * GREY]), photometric="rgb", extrasamples=[0]), RGB),
    "thumbnail first": (encode_tiff_pages((GREY[::4, ::4], REDUCED), (GREY, {})), GREY),
    "untagged thumbnail first": (encode_tiff_pages((GREY[::2, ::2], {}), (GREY, {})), GREY),
    "untagged pyramid": (encode_tiff_pages((RGB, {}), (RGB[::2, ::2], {})), RGB),
    "ImageJ lookup table": (encode_tiff(GREY, colormap=GREY_PALETTE * np.uint16([[0], [0], [1]]), **IMAGEJ), GREY),
    "ImageJ inverting table": (encode_tiff(GREY, photometric="miniswhite", **IMAGEJ), GREY),
    "FEI data bar": (encode_tiff(GREY, **make_text_tag(34682, FEI_METADATA.format(48))), GREY[:33]),
    "FEI, resized": (encode_tiff(GREY, **make_text_tag(34682, FEI_METADATA.format(96))), GREY),
    "Phenom data bar": (encode_tiff(GREY, **make_text_tag(34683, "<databarHeight>6</databarHeight>")), GREY[:34]),
    "Tescan data bar": (encode_tiff(GREY, extratags=[(50431, "B", 0, b"\xff\0ImageStripSize=5\r\n")]), GREY[:35]),
}


@pytest.mark.parametrize("name", FILES)
def test_file_gives_measured_pixels(name):
    assert_decodes_to(*FILES[name])


SELECTIONS = {
    "infrared": (RGB_WITH_INFRARED, {"channel": 3}, BANDS[3]),
    "infrared as alpha": (encode_tiff(RGBN), {"channel": 3}, BANDS[3]),
    "false colour": (encode_tiff(RGBN), {"channel": "3+0+1"}, RGBN[..., [3, 0, 1]]),
    "planes": (
        encode_tiff(BANDS, photometric="minisblack", planarconfig="separate"),
        {"channel": "2+1+0"},
        RGB[..., ::-1],
    ),
    "OME channel": (OME_CHANNELS, {"channel": 4}, BANDS[4]),
    "OME colour": (OME_CHANNELS, {"channel": "0+1+2"}, RGB),
    "OME page": (OME_CHANNELS, {"page": 2}, BANDS[2]),
    "hyperstack": (HYPERSTACK, {"page": 3, "channel": 2}, BANDS[5]),
    "channels before slices": (
        encode_tiff(BANDS.reshape(2, 3, 40, 48), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}),
        {"page": 1, "channel": 1},
        BANDS[4],
    ),
    "after a thumbnail": (encode_tiff_pages((GREY[::4, ::4], REDUCED), (GREY, {}), (BANDS[1], {})), {"page": 1}, GREY),
    "small page": (encode_tiff_pages((GREY[:20, :24], {}), (BANDS[1], {})), {"page": 0}, GREY[:20, :24]),
    "range": (
        encode_tiff_pages((RGB, {}), (RGB12, {})),
        {"page": 1, "channel": 2, "range": "0:4095"},
        RGB12[..., 2] / 4095 * 255,
    ),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_page_and_channel_select_pixels(name):
    data, read_options, expected = SELECTIONS[name]
    assert_decodes_to(data, expected, **read_options)


def test_ycbcr_jpeg_approximates_saved_pixels():
    pixels = make_texture(0, 8, (64, 64), colour=True)
    decoded = decode_picture(encode_tiff(pixels, compression="jpeg", tile=(32, 32))).whole().pixels
    assert np.abs(decoded.astype(int) - pixels).mean() < 5


@pytest.mark.parametrize("has_transform", [False, True])
def test_aperio_ycbcr_is_converted_once(has_transform):
    stored = RGB if has_transform else np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    tile = imagecodecs.jpeg2k_encode(np.pad(stored, ((0, 8), (0, 0), (0, 0))), 0, codecformat="j2k", mct=has_transform)
    data = encode_tiff(
        iter([tile]), shape=RGB.shape, dtype="uint8", tile=(48, 48), photometric="rgb", compression=33003
    )
    assert np.abs(decode_picture(data).whole().pixels.astype(int) - RGB).max() <= 3


def encode_with_nodata(pixels, nodata, tag_text=None, **options):
    filled = np.where(DISC if pixels.ndim == 2 else DISC[..., None], pixels, np.array(nodata, pixels.dtype))
    return encode_tiff(filled, **make_text_tag(42113, tag_text or str(nodata)), **options)


ALPHA = np.where(DISC, 51 * (1 + 4 * make_disc_mask(3)), 0).astype(np.uint8)
NO_GREEN, ONE_BAND_GAP = RGB * np.uint8([1, 0, 1]), np.dstack([GREY, GREY, np.where(DISC, GREY, -9999.0)])
MASKED_FILES = {
    "zero": (encode_with_nodata(GREY, 0), GREY),
    "zero in one band is a colour": (encode_with_nodata(NO_GREEN, 0), NO_GREEN),
    "white": (encode_with_nodata(GREY.astype(np.uint16) * 257, 65535), GREY),
    "signed": (encode_with_nodata((GREY * np.int32(257) - 32768).astype(np.int16), -32768), GREY),
    "float": (encode_with_nodata(GREY / np.float32(255), -9999, "-9999,0"), GREY),
    "lowest float": (encode_with_nodata(GREY.astype(np.float32), np.finfo(np.float32).min, "-3.40282e+38"), GREY),
    "one float band": (encode_tiff(ONE_BAND_GAP, photometric="rgb", **make_text_tag(42113, "-9999")), GREY.repeat(3)),
    "palette": (encode_with_nodata(GREY, 255, colormap=GREY_PALETTE), GREY.repeat(3)),
    "white is zero": (encode_with_nodata(255 - GREY, 0, photometric="miniswhite"), GREY),
    "mask page": (encode_tiff_pages((RGB, {}), (DISC, {"photometric": "mask", "subfiletype": 4})), RGB),
    "soft alpha": (encode_tiff(np.dstack([RGB, ALPHA])), RGB),
    "premultiplied": (
        encode_tiff(np.dstack([RGB // 5 * (ALPHA // 51)[..., None], ALPHA]), extrasamples=[1]),
        RGB // 5 * 5,
    ),
}


@pytest.mark.parametrize("name", MASKED_FILES)
def test_unmeasured_pixels_are_masked_out(name):
    data, expected = MASKED_FILES[name]
    pixels, mask = decode_picture(data).whole()
    np.testing.assert_array_equal(mask, DISC)
    np.testing.assert_array_equal(pixels[DISC], expected.reshape(40, 48, -1)[DISC])


def replace_tags(data, **values):
    with tifffile.TiffFile(file := io.BytesIO(data)) as parsed:
        for name, value in values.items():
            tag = parsed.pages[0].tags[name]
            tag.overwrite(value(tag.value) if callable(value) else value)
    return file.getvalue()


def truncate_last_segment(fraction, **options):
    """Encode `RGB`, and declare only `fraction` of the bytes of its last strip or tile."""
    name = "TileByteCounts" if "tile" in options else "StripByteCounts"
    return replace_tags(encode_tiff(RGB, **options), **{name: lambda sizes: [*sizes[:-1], int(sizes[-1] * fraction)]})


BAD_FILES = {
    "infrared as alpha": (encode_tiff(RGBN), {}, r"several channels \(4\).*--channel"),
    "infrared": (RGB_WITH_INFRARED, {}, r"several channels \(4\)"),
    "five bands": (
        encode_tiff(np.dstack([GREY] * 5), photometric="minisblack", planarconfig="contig"),
        {},
        "--channel",
    ),
    "OME channels": (OME_CHANNELS, {}, r"several channels \(6\)"),
    "channel out of range": (OME_CHANNELS, {"channel": 6}, "from 0 to 5"),
    "hyperstack": (HYPERSTACK, {"channel": 1}, "several pages"),
    "stack": (encode_tiff_pages((GREY, {}), (GREY, {})), {}, "several pages.*--page"),
    "unrelated small page first": (encode_tiff_pages((GREY[:20, :24], {}), (BANDS[1], {})), {}, "several pages"),
    "unrelated small page last": (encode_tiff_pages((BANDS[1], {}), (GREY[:20, :24], {})), {}, "several pages"),
    "truncated file": (encode_with_pillow(RGB, "TIFF")[:700], {}, "truncated"),
    "oversized": (
        replace_tags(encode_tiff(GREY, compression="zlib"), ImageWidth=10**5, ImageLength=10**5),
        {},
        "too large",
    ),
    "missing strip": (truncate_last_segment(0, compression="zlib", rowsperstrip=8), {}, "never written"),
    "missing tile": (truncate_last_segment(0, tile=(16, 16)), {}, "never written"),
    "short strip": (truncate_last_segment(0.5, rowsperstrip=8), {}, "truncated"),
    "short LZW strip": (truncate_last_segment(0.5, compression="lzw", predictor=True, rowsperstrip=8), {}, "truncated"),
    "short PackBits tile": (truncate_last_segment(0.3, compression="packbits", tile=(16, 16)), {}, "truncated"),
    "short JPEG tile": (truncate_last_segment(0.97, compression="jpeg", tile=(32, 32)), {}, "is incomplete"),
    "camera RAW": (
        encode_tiff_pages((RGB[::4, ::4], REDUCED | {"subifds": 1}), (RGB12[..., 0], {"photometric": "cfa"})),
        {},
        "camera RAW",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_fails_with_its_cause(name):
    data, read_options, cause = BAD_FILES[name]
    with pytest.raises(BadImage, match=cause):
        decode_picture(data, **read_options).whole()


LAYOUTS = [{}, {"tile": (16, 32)}, {"rowsperstrip": 7, "compression": "zlib"}]


@given(st.sampled_from(LAYOUTS), st.integers(1, 8), st.data())
def test_streamed_window_equals_slice_of_whole_page(layout, orientation, draws):
    data = encode_tiff(RGB16, extratags=[(274, "H", 1, orientation)], **layout)
    expected = decode_picture(data).whole().pixels
    top, left = (draws.draw(st.integers(0, side - 1)) for side in expected.shape[:2])
    height, width = draws.draw(st.tuples(st.integers(1, 48), st.integers(1, 48)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiff_samples, "MAX_CACHED_PAGE_BYTES", 0)
        window = decode_picture(data).crop(top, left, height, width).whole().pixels
    np.testing.assert_array_equal(window, expected[top : top + height, left : left + width])


def test_tifffile_pads_a_short_strip_with_its_private_fillvalue():
    data = truncate_last_segment(0.5, compression="lzw", rowsperstrip=8)
    assert tifffile.imread(io.BytesIO(data)).shape == RGB.shape  # the public reader hides the damage
    with pytest.raises(BadImage, match=tiff_samples.TRUNCATED_SEGMENT_REASON):
        decode_picture(data).whole()


def test_tifffile_private_multifile_keeps_companion_files_closed(tmp_path, monkeypatch):
    plane = '<TiffData FirstC="{0}" IFD="{0}" PlaneCount="1"><UUID FileName="{1}">urn:uuid:{1}</UUID></TiffData>'
    xml = (
        '<?xml version="1.0"?><OME UUID="urn:uuid:a.tif"><Image ID="Image:0"><Pixels DimensionOrder="XYCZT" '
        'Type="uint8" SizeX="48" SizeY="40" SizeC="2" SizeZ="1" SizeT="1">'
        f"{plane.format(0, 'a.tif')}{plane.format(1, 'companion.tif')}</Pixels></Image></OME>"
    )
    (path := tmp_path / "a.tif").write_bytes(encode_tiff_pages((GREY, {"description": xml}), (BANDS[1], {})))
    (tmp_path / "companion.tif").write_bytes(encode_tiff_pages((BANDS[2], {}), (BANDS[3], {})))
    np.testing.assert_array_equal(tifffile.imread(path)[1], BANDS[3])  # the default reads the companion
    monkeypatch.chdir(tmp_path)
    with open(path, "rb") as file:
        assert read_image(file, page=0).shape == (40, 48, 1)


HALF, QUARTER, TILED = RGB[::2, ::2], RGB[::4, ::4], {"tile": (16, 16)}
PYRAMIDS = {
    "reduced pages": [(RGB, {}), (QUARTER, REDUCED), (HALF, REDUCED)],
    "SubIFDs": [(RGB, {"subifds": 2}), (HALF, REDUCED), (QUARTER, REDUCED)],
    "with mask pages": [
        (RGB, {}),
        (HALF, REDUCED),
        (DISC[::2, ::2], {"subfiletype": 5, "photometric": "mask"}),
        (QUARTER, REDUCED),
    ],
    "slide with a thumbnail and a label": [
        (RGB, TILED | {"description": "Aperio Image Library v1"}),
        (RGB[::8, ::8], {}),
        (HALF, TILED),
        (QUARTER, TILED),
        (RGB[:9, :20], REDUCED),
    ],
}


@pytest.mark.parametrize("name", PYRAMIDS)
def test_pyramid_levels_are_readable_from_largest_to_smallest(name):
    image = read_image(io.BytesIO(encode_tiff_pages(*PYRAMIDS[name])))
    assert (image.axes, image.shape) == (("y", "x", "channel"), RGB.shape)
    assert [level.shape for level in image.levels] == [RGB.shape, HALF.shape, QUARTER.shape]
    for level, expected in enumerate((RGB, HALF, QUARTER)):
        np.testing.assert_array_equal(image.read_region(slice(2, 9), slice(1, 7), level), expected[2:9, 1:7])


def test_channel_pages_form_one_pyramid():
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        writer.write(BANDS, subifds=1, photometric="minisblack", metadata={"axes": "CYX"})
        writer.write(BANDS[:, ::2, ::2], photometric="minisblack", **REDUCED)
    region = read_image(file).read_region(slice(0, 20), slice(0, 24), level=1)
    np.testing.assert_array_equal(region, BANDS[:, ::2, ::2].transpose(1, 2, 0))


def test_other_pages_of_a_stack_are_not_levels():
    assert len(read_image(io.BytesIO(encode_tiff_pages((GREY, {}), (BANDS[1, ::2, ::2], {}))), page=0).levels) == 1


@pytest.mark.parametrize("max_cached_bytes", [0, 2**20])
def test_unscanned_tiles_of_a_slide_are_masked_out(max_cached_bytes, monkeypatch):
    monkeypatch.setattr(tiff_samples, "MAX_CACHED_PAGE_BYTES", max_cached_bytes)
    data = truncate_last_segment(0, tile=(16, 16), compression="zlib", description="Aperio v1", metadata=None)
    pixels, mask = decode_picture(data).crop(3, 5, 40, 48).whole()
    expected_mask = np.ones(GREY.shape, bool)
    expected_mask[32:, 32:] = False
    np.testing.assert_array_equal(mask, expected_mask[3:, 5:])
    np.testing.assert_array_equal(pixels[mask], RGB[3:, 5:][mask])
    assert tiff.is_decoding_revised(io.BytesIO(data))
