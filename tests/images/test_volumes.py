"""The readers of volumes: their voxels, geometry and refusals."""

import os

import nibabel
import numpy as np
import pytest
import tifffile
import volumes

from daskgraphtex.config.options import ReadOptions
from daskgraphtex.errors import BadImage
from daskgraphtex.images.volume_geometry import VoxelBox
from daskgraphtex.images.volume_picture import VolumePicture, read_label_box
from daskgraphtex.images.volume_source import open_volume

VOXELS = np.random.default_rng(0).integers(0, 256, (12, 18, 20), dtype=np.uint8)
SIDES, BOX = (2.5, 0.5, 0.25), VoxelBox(range(3, 11), range(2, 17), range(5, 9))
WRITERS = {  # by name: the writer, and the unit of SIDES in metres
    "imagej.tif": (lambda path: volumes.save_imagej(path, VOXELS, SIDES), 1e-6),
    "truncated.tif": (lambda path: volumes.save_imagej(path, VOXELS, SIDES, truncate=True), 1e-6),
    "a.ome.tif": (lambda path: volumes.save_ome_tiff(path, VOXELS, SIDES, compression="zlib", rowsperstrip=4), 1e-6),
    "pages.tif": (lambda path: volumes.save_pages(path, VOXELS), None),
    "a.zarr": (lambda path: volumes.save_ome_zarr(path, VOXELS, SIDES, (5, 7, 8)), 1e-6),
    "a.nii": (lambda path: volumes.save_nifti(path, VOXELS, SIDES), 1e-3),
    "a.nii.gz": (lambda path: volumes.save_nifti(path, VOXELS, SIDES, "AIR"), 1e-3),
    "series": (lambda path: volumes.save_dicom(path, VOXELS, SIDES, pattern="IM{}"), 1e-3),
    "frames.dcm": (lambda path: volumes.save_multiframe_dicom(path, VOXELS, SIDES), 1e-3),
    "slices": (lambda path: volumes.save_slices(path, VOXELS), None),
    "a.avi": (lambda path: volumes.save_video(path, VOXELS), None),
}


def read_all(location):
    with open_volume(str(location)) as volume:
        return volume.read_box(VoxelBox.from_shape(volume.shape))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_voxels_and_its_voxel_size(tmp_path, name):
    save, unit_length = WRITERS[name]
    with open_volume(save(tmp_path / name)) as volume:
        assert volume.shape[:3] == VOXELS.shape
        assert np.array_equal(volume.read_box(BOX)[..., 0], VOXELS[BOX.to_slices()])
        assert np.array_equal(volume.get_slice(1).samples[2:9, 3:7][..., 0], VOXELS[1, 2:9, 3:7])
        assert volume.voxel_size == (unit_length and pytest.approx(np.multiply(SIDES, unit_length)))
        assert np.array_equal(read_label_box(volume, BOX), VOXELS[BOX.to_slices()])
        block = VolumePicture.from_volume(volume, ReadOptions()).read_box(BOX)
        assert np.array_equal(block.voxels[..., 0], VOXELS[BOX.to_slices()])


def test_the_orientation_is_invertible_and_the_affine_is_that_of_the_file(tmp_path):
    path = volumes.save_nifti(tmp_path / "a.nii", VOXELS, SIDES, "AIR")
    stored = np.asarray(nibabel.load(path).dataobj).T
    with open_volume(path) as volume:
        stored_box = volume.orientation.to_stored_box(BOX, volume.shape)
        assert np.array_equal(volume.orientation.to_stored(VOXELS[BOX.to_slices()]), stored[stored_box.to_slices()])
        assert volume.orientation.from_stored_box(stored_box, volume.shape) == BOX
        assert np.allclose(volume.affine, nibabel.load(path).affine)


def test_the_channels_of_a_hyperstack_are_not_slices(tmp_path):
    channels = np.stack([VOXELS, 255 - VOXELS])
    imagej = volumes.save_imagej(tmp_path / "a.tif", channels.swapaxes(0, 1), axes="ZCYX")
    for path in (imagej, volumes.save_ome_tiff(tmp_path / "b.tif", channels, axes="CZYX", compression="zlib")):
        assert np.array_equal(read_all(path), np.moveaxis(channels, 0, -1))


def test_each_series_of_a_directory_can_be_opened(tmp_path):
    volumes.save_dicom(tmp_path, VOXELS, series="1.2.3", pattern="a{}.dcm")
    volumes.save_dicom(tmp_path, VOXELS[:5] // 2, series="1.2.4", pattern="b{}.dcm")
    with pytest.raises(BadImage, match=r"2 DICOM series.*1\.2\.4\.dicom-series"):
        read_all(tmp_path)
    assert np.array_equal(read_all(tmp_path / "1.2.4.dicom-series")[..., 0], VOXELS[:5] // 2)


def test_incomplete_volumes_are_refused(tmp_path):
    os.remove(volumes.save_slices(tmp_path / "gap", VOXELS) + "/slice_4.png")
    volumes.save_slices(tmp_path / "sizes", [*VOXELS[:3], VOXELS[3, 1:]])
    os.remove(volumes.save_dicom(tmp_path / "series", VOXELS) + "/4.dcm")
    os.truncate(volumes.save_nifti(tmp_path / "a.nii.gz", VOXELS), 2000)
    volumes.save_imagej(tmp_path / "time.tif", VOXELS.reshape(3, 4, 18, 20), axes="TZYX")
    with tifffile.TiffWriter(tmp_path / "unequal.tif") as writer:
        writer.write(VOXELS[0])
        writer.write(VOXELS[1, 1:])
    (tmp_path / "a.mp4").write_bytes(b"not a video")
    reasons = {
        "gap": "missing between slice_3.png and slice_5.png",
        "sizes": "slice_3.png differ in size",
        "series": "a slice is missing",
        "a.nii.gz": "truncated",
        "time.tif": "axes TZYX",
        "unequal.tif": "differ in size",
        "a.mp4": "corrupt video",
    }
    for name, reason in reasons.items():
        with pytest.raises(BadImage, match=reason):
            read_all(tmp_path / name)
