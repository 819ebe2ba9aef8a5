"""Generated volumes, and writers for every format. Arrays are (z, y, x), and spacings (z, y, x) too."""

from pathlib import Path

import numpy as np
import PIL.Image
import tifffile
import zarr
from scipy import ndimage
lazy import imageio.v2 as imageio
lazy import nibabel
lazy import pydicom

CT_IMAGE_STORAGE = "1.2.840.10008.5.1.4.1.1.2"


def to_levels(values):
    return np.clip(128 + 35 * values / values.std(), 0, 255).round().astype(np.uint8)


def make_phase(shape, z_sigma, seed=0):
    """Return noise whose xy slices have the same distribution for every `z_sigma`."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return to_levels(ndimage.gaussian_filter(noise, (z_sigma, 1, 1), mode="wrap"))


def make_fibres(shape, direction, seed=0):
    """Return noise that is elongated along the (z, y, x) `direction`."""
    frequencies = np.stack(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=-1)
    axial = frequencies @ (np.array(direction) / np.linalg.norm(direction))
    gain = np.exp(-2 * np.pi**2 * ((frequencies**2).sum(axis=-1) + 24 * axial**2))
    return to_levels(np.fft.ifftn(np.fft.fftn(np.random.default_rng(seed).normal(size=shape)) * gain).real)


def _prepare(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def save_imagej(path, voxels, microns=(1, 1, 1), axes="ZYX", **options):
    metadata = {"axes": axes, "spacing": microns[0], "unit": "um"}
    resolution = 1 / microns[2], 1 / microns[1]
    tifffile.imwrite(_prepare(path), voxels, imagej=True, resolution=resolution, metadata=metadata, **options)
    return str(path)


def save_ome_tiff(path, voxels, microns=(1, 1, 1), axes="ZYX", **options):
    metadata = {"axes": axes} | {f"PhysicalSize{axis}": side for axis, side in zip("ZYX", microns, strict=True)}
    tifffile.imwrite(_prepare(path), voxels, ome=True, photometric="minisblack", metadata=metadata, **options)
    return str(path)


def save_pages(path, voxels, **options):
    """Write a multi-page TIFF with no metadata."""
    with tifffile.TiffWriter(_prepare(path)) as writer:
        for pixels in voxels:
            writer.write(pixels, metadata=None, **options)
    return str(path)


def save_ome_zarr(path, voxels, microns=(1, 1, 1), chunks=(16, 16, 16)):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": list(microns)}]}
    group = zarr.open_group(_prepare(path), mode="w")
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [dataset]}]}
    group.create_array("0", data=voxels, chunks=chunks, dimension_names=list("zyx"))
    return str(path)


def save_slices(directory, voxels, pattern="slice_{}.png"):
    for index, pixels in enumerate(voxels):
        PIL.Image.fromarray(pixels).save(_prepare(Path(directory, pattern.format(index))))
    return str(directory)


def save_video(path, voxels):
    """Write grey `voxels` without loss."""
    options = {"codec": "ffv1", "pixelformat": "gray", "macro_block_size": 1}
    imageio.mimwrite(_prepare(path), list(voxels), format="FFMPEG", fps=10, **options)
    return str(path)


def save_nifti(path, voxels, millimetres=(1, 1, 1), axis_codes="RAS", scaling=None):
    """Write the scan that `save_dicom` writes for the same `voxels`, stored with the axes `axis_codes`."""
    image = nibabel.Nifti1Image(voxels.T, np.diag([-millimetres[2], -millimetres[1], millimetres[0], 1]))
    start, end = (nibabel.orientations.axcodes2ornt(codes) for codes in ("LPS", axis_codes))
    image = image.as_reoriented(nibabel.orientations.ornt_transform(start, end))
    image.header.set_xyzt_units("mm")
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(_prepare(path))
    return str(path)


def create_dicom_dataset(pixels, millimetres, series, scaling):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SeriesInstanceUID, dataset.Modality = CT_IMAGE_STORAGE, series, "CT"
    dataset.ImageOrientationPatient, dataset.PixelSpacing = [1, 0, 0, 0, 1, 0], list(millimetres[1:])
    dataset.SliceThickness = millimetres[0]
    dataset.RescaleSlope, dataset.RescaleIntercept = scaling
    dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize)
    return dataset


def save_dicom(directory, voxels, millimetres=(1, 1, 1), scaling=(1, 0), pattern="{}.dcm", series="1.2.3"):
    """Write an axial series. Neither the files' names nor their instance numbers are in the order of position."""
    for index, number in enumerate(np.random.default_rng(0).permutation(len(voxels)).tolist()):
        dataset = create_dicom_dataset(voxels[index], millimetres, series, scaling)
        dataset.InstanceNumber, dataset.ImagePositionPatient = number, [0, 0, round(index * millimetres[0], 6)]
        dataset.save_as(_prepare(Path(directory, pattern.format(number))), enforce_file_format=True)
    return str(directory)


def save_multiframe_dicom(path, voxels, millimetres=(1, 1, 1), scaling=(1, 0)):
    """Write one enhanced file, whose frames run from the last slice to the first."""
    dataset = create_dicom_dataset(voxels[::-1], millimetres, "1.2.4", scaling)
    dataset.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in voxels]
    for index, group in enumerate(reversed(dataset.PerFrameFunctionalGroupsSequence)):
        group.PlanePositionSequence = [pydicom.Dataset()]
        group.PlanePositionSequence[0].ImagePositionPatient = [0, 0, round(index * millimetres[0], 6)]
    dataset.save_as(_prepare(path), enforce_file_format=True)
    return str(path)
