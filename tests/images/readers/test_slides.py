"""Slides and pyramids: their pixels, their entries in a listing, their version tokens, and the bytes fetched."""

import hashlib
import os
import shutil

import numpy as np
import openslide
import pytest
import rasterio
import s3fs
import tifffile
import zarr
from slides import FINE, GeneratedSlide, create_ome_group, write_dicom_slide, write_ndpi
lazy from moto.server import ThreadedMotoServer

from daskgraphtex import errors
from daskgraphtex.api.open_image import open_image
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.datasets.listing import list_files, stat_file
from daskgraphtex.errors import Refused
from daskgraphtex.images import source
from daskgraphtex.images.fingerprint import compute_landmarks, compute_sketch
from daskgraphtex.images.source import ImageSource, compute_content_hash, read_source_header
from daskgraphtex.images.tissue import read_tissue_mask

NOISE = np.random.default_rng(0).integers(0, 256, (1024, 1536, 3), np.uint8)
SPACE_AXES = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]


def read_with_openslide(path, downsampling=1):
    with openslide.OpenSlide(path) as slide:
        level = slide.level_downsamples.index(downsampling)
        return np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))


def write_cog(path, pixels, compression):
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000), "count": 3}
    profile |= {"height": pixels.shape[0], "width": pixels.shape[1], "blocksize": 256, "compress": compression}
    with rasterio.open(path, "w", driver="COG", dtype="uint8", **profile) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("format", ["svs", "ndpi", "dicom"])
def test_slide_has_openslides_pixels_at_each_level(format, slide, slide_paths, tmp_path):
    levels = [slide.render(), slide.render(4)]
    if format == "svs":
        path = slide_paths["svs"]
    else:
        path = write_ndpi(tmp_path / "a.ndpi", levels) if format == "ndpi" else write_dicom_slide(tmp_path, levels)
    image, expected = open_image(path), read_with_openslide(path)
    np.testing.assert_array_equal(image[100:901, 250:1300], expected[100:901, 250:1300, :3])
    np.testing.assert_array_equal(image.is_valid, expected[..., 3] > 0)
    assert image.attrs["pixel_size"] == pytest.approx((0.5e-6, 0.5e-6))
    overview = open_image(path, resolution="2um")[:, 256:]  # OpenSlide recomputes a tile that is partly unscanned
    np.testing.assert_array_equal(overview, read_with_openslide(path, 4)[:, 256:, :3])
    assert read_source_header(ImageSource(str(path))).is_slide


@pytest.mark.parametrize("format", ["ome-tiff", "ome-zarr-0.4", "ome-zarr-0.5"])
def test_ome_pyramid_is_a_slide_with_its_levels(format, slide, slide_paths):
    np.testing.assert_array_equal(open_image(slide_paths[format])[200:700, 301:999], slide.render()[200:700, 301:999])
    np.testing.assert_array_equal(open_image(slide_paths[format], resolution="2um"), slide.render(4))
    header = read_source_header(ImageSource(str(slide_paths[format])), options=ReadOptions(resolution="1um"))
    assert (header.is_slide, header.is_pyramid, header.tile_shape) == (True, True, (256, 256))
    assert (header[:2], header.native_shape, header.native_pixel_size.x) == ((512, 768), (1024, 1536), 0.5e-6)


@pytest.mark.parametrize("pixels", [NOISE, NOISE // 8], ids=["noise", "dark"])
def test_pyramid_without_glass_or_stain_is_no_slide(pixels, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(pixels[:512, :512], tile=(128, 128), subifds=1)
        writer.write(pixels[:256, :256], tile=(128, 128), subfiletype=1)
    header = read_source_header(ImageSource(str(path)))
    assert (header.is_pyramid, header.is_slide) == (True, False)


def test_ome_zarr_has_any_axis_order_with_pages_and_a_translation(tmp_path):
    axes = [{"name": "z", "type": "space"}, SPACE_AXES[1], {"name": "stain", "type": "channel"}, SPACE_AXES[0]]
    values = np.random.default_rng(0).integers(0, 2**16, (3, 48, 2, 40), np.uint16)
    group = create_ome_group(path := tmp_path / "a.zarr", "0.5", axes, [[1, 200, 1, 400]], [0, 3000, 0, 7000])
    group.create_array("0", data=values, chunks=(1, 16, 1, 16), shards=(1, 32, 2, 32))
    np.testing.assert_array_equal(open_image(path), values.transpose(0, 3, 1, 2))
    image = open_image(path, page=2)
    np.testing.assert_array_equal(image, values[2].transpose(2, 0, 1))
    assert [*image.y.values[:2], *image.x.values[:2]] == pytest.approx([7, 7.4, 3, 3.2])
    resampled = open_image(path, page=2, resolution="0.8um")
    assert (resampled.shape, resampled.y[0], resampled.x[0]) == ((20, 12, 2), pytest.approx(7.2), pytest.approx(3.3))


def test_bioformats2raw_layout_gives_its_main_series(tmp_path):
    path = tmp_path / "converted"
    zarr.create_group(str(path), zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index in range(2):
        group = create_ome_group(path / str(index), "0.4", SPACE_AXES, [[250, 250]])
        group.create_array("0", data=NOISE[:40, :48, index])
    with pytest.raises(Refused, match="holds 2 images"):
        open_image(path)
    (path / "OME").mkdir()
    (path / "OME/METADATA.ome.xml").write_text('<OME><Image Name="a"/><Image Name="macro image"/></OME>')
    np.testing.assert_array_equal(open_image(path), NOISE[:40, :48, 0])


def test_slide_above_the_pixel_limit_is_read_and_sketched_from_a_small_level(tmp_path):
    huge = GeneratedSlide((65_536, 65_536), tile_side=1024, step=64)
    path = huge.write_svs(tmp_path / "a.svs")
    with source.open_picture(ImageSource(str(path)), ReadOptions()) as picture:
        region = picture.crop(30_000, 32_700, 100, 200).whole().pixels
        cells = compute_sketch(picture).cells
        assert not compute_landmarks(picture)["hashes"].any()
    np.testing.assert_array_equal(
        region, np.asarray(openslide.OpenSlide(path).read_region((32_700, 30_000), 0, (200, 100)))[..., :3]
    )
    np.testing.assert_array_equal(cells < 0.9 * cells[0, 0], huge.is_tissue[::2, ::2])


def test_listing_has_one_entry_for_each_image(slide, slide_paths, tmp_path):
    shutil.copytree(slide_paths["ome-zarr-0.4"], tmp_path / "a/no_extension")
    zarr.create_group(str(tmp_path / "store.zarr"))
    write_dicom_slide(tmp_path / "b", [slide.render(2), slide.render(4)])
    (tmp_path / "c").mkdir()
    for name in ("c.mrxs", "c/Data0000.dat", "c/preview.jpg", "ct.dcm"):
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    listing = list_files(str(tmp_path))
    assert [file.path for file in listing.images] == ["a/no_extension", "b/2.dcm", "c.mrxs"]
    assert listing.other_paths == ["ct.dcm"]
    assert all(stat_file(f"{tmp_path}/{file.path}") == file[1:] for file in listing.images)


def test_missing_extra_is_refused_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(errors.EXTRAS, "slides", ("no_such_module",))
    with pytest.raises(Refused, match=r'pip install "\.\[slides\]"'):
        open_image(tmp_path / "a.ndpi")


@pytest.mark.parametrize("writer", ["write_svs", "write_ome_tiff", "write_ome_zarr"])
def test_token_is_equal_for_a_copy_and_differs_after_an_edit(writer, tmp_path):
    def compute_token(generated, name):
        path = tmp_path / f"{name}{'.zarr' if 'zarr' in writer else '.tif'}"
        return compute_content_hash(ImageSource(str(getattr(generated, writer)(path))))

    edited = GeneratedSlide()
    edited.kinds[0, 0] = FINE
    token = compute_token(GeneratedSlide(), "a")
    assert token.startswith("v")
    assert token != compute_token(edited, "b")
    assert token != compute_token(GeneratedSlide(microns=0.7), "c")
    (path,) = tmp_path.glob("a.*")
    copy = (
        shutil.copytree(path, tmp_path / "d", copy_function=shutil.copy)
        if path.is_dir()
        else shutil.copy(path, tmp_path / "d.tif")
    )
    assert token == compute_content_hash(ImageSource(str(copy)))


def test_edit_of_an_uncompressed_tile_changes_the_token(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(NOISE[:512, :512], tile=(128, 128), subifds=1)
        writer.write(NOISE[:256, :256], tile=(128, 128), subfiletype=1)
    os.utime(path, (0, 0))
    token = compute_content_hash(ImageSource(str(path)))
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(bytes(100))
    assert token != compute_content_hash(ImageSource(str(path)))


def test_stored_content_hash_of_a_slide_stays_valid(slide_paths):
    expected = hashlib.sha256(slide_paths["svs"].read_bytes()).hexdigest()[:32]
    assert compute_content_hash(ImageSource(str(slide_paths["svs"]), hash=expected)) == expected


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        s3fs.S3FileSystem.clear_instance_cache()  # an instance keeps the endpoint that it was created with
        (filesystem := s3fs.S3FileSystem()).mkdir("slides")
        yield filesystem
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def response_sizes(monkeypatch):
    """The size of each object or range that S3 has returned."""
    sizes, call_s3 = [], s3fs.S3FileSystem._call_s3

    async def record_size(self, method, *arguments, **keywords):
        response = await call_s3(self, method, *arguments, **keywords)
        sizes.extend([response["ContentLength"]] if method == "get_object" else [])
        return response

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", record_size)
    return sizes


@pytest.mark.parametrize("compression", ["DEFLATE", "JPEG"])
def test_remote_cog_gives_rasterios_pixels_from_the_needed_tiles(compression, bucket, response_sizes, tmp_path):
    path = write_cog(tmp_path / "a.tif", NOISE, compression)
    bucket.put_file(str(path), url := f"s3://slides/cog/{compression}.tif")
    window = open_image(url)[300:700, 600:1100].values
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(window, dataset.read()[:, 300:700, 600:1100].transpose(1, 2, 0))
        needed_bytes = sum(dataset.block_size(1, row, column) for row in (1, 2) for column in (2, 3, 4))
        overview = dataset.read(out_shape=(3, 512, 768)).transpose(1, 2, 0)
    assert needed_bytes <= sum(response_sizes) <= 1.3 * needed_bytes
    np.testing.assert_array_equal(open_image(path, resolution="20m"), overview)


def test_remote_slide_is_hashed_masked_and_read_from_the_needed_tiles(bucket, response_sizes, tmp_path):
    generated = GeneratedSlide((4096, 4096), tissue_fraction=0.2, step=16)
    path = generated.write_svs(tmp_path / "a.svs")
    bucket.put_file(str(path), url := "s3://slides/svs/a.svs")
    with source.open_hashed(remote := ImageSource(url, size=path.stat().st_size)) as files:
        assert files.hash == compute_content_hash(ImageSource(str(path)))
        read_tissue_mask(remote, ReadOptions())
        region = files.read_picture(ReadOptions()).crop(1024, 1024, 1024, 1792).whole().pixels
    np.testing.assert_array_equal(region, open_image(path)[1024:2048, 1024:2816])
    with tifffile.TiffFile(path) as tiff:
        needed_bytes = np.reshape(tiff.pages.first.databytecounts, (16, 16))[4:8, 4:11].sum()
    assert needed_bytes <= sum(response_sizes) <= 1.3 * needed_bytes


def test_remote_ndpi_and_ome_zarr_equal_local_ones_and_mrxs_is_refused(bucket, tmp_path):
    small = GeneratedSlide((512, 512))
    write_ndpi(tmp_path / "a.ndpi", [NOISE[:512, :512], NOISE[:128, :128]])
    small.write_ome_zarr(tmp_path / "b.zarr")
    (tmp_path / "c.mrxs").write_bytes(b"\xff\xd8")
    bucket.put(f"{tmp_path}/", root := "s3://slides/mixed", recursive=True)
    files = list_files(root).images
    assert [file.path for file in files] == ["a.ndpi", "b.zarr", "c.mrxs"]
    for file in files[:2]:
        url, path = f"{root}/{file.path}", str(tmp_path / file.path)
        remote, local = open_image(url), open_image(path)
        np.testing.assert_array_equal(remote, local)
        assert remote.attrs["pixel_size"] == pytest.approx(local.attrs["pixel_size"])
        assert stat_file(url) == file[1:]
        assert compute_content_hash(ImageSource(url)) == compute_content_hash(ImageSource(path))
    with pytest.raises(Refused, match="only from a file system"):
        open_image(f"{root}/c.mrxs")
