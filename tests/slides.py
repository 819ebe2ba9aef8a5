"""Generated slides, as SVS, OME-TIFF, OME-Zarr, NDPI and DICOM pyramids.

A slide is a grid of square tiles, each of one kind: glass, or one of two textures of tissue. Each distinct tile is
compressed once, so a slide of 100,000×80,000 pixels takes seconds to write.
"""

import io
import re
import struct
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import tifffile
import zarr
from helpers import write_manifest
from polygon_files import write_qupath
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid
from scipy import ndimage

GLASS, FINE, COARSE, UNSCANNED = range(4)  # the kinds of tile
GLASS_COLOUR, TISSUE_COLOURS = (243, 242, 244), {FINE: (205, 130, 180), COARSE: (170, 110, 185)}


@cache
def make_tile(kind, side):
    if kind in (GLASS, UNSCANNED):
        return np.full((side, side, 3), GLASS_COLOUR if kind == GLASS else 0, np.uint8)
    noise = np.random.default_rng(kind).normal(size=(side, side))
    noise = ndimage.gaussian_filter(noise, 1 if kind == FINE else 3, mode="wrap")
    return np.clip(TISSUE_COLOURS[kind] + 20 * (noise / noise.std())[..., None], 1, 255).astype(np.uint8)


@cache
def reduce_tile(kind, side, factor):
    blocks = make_tile(kind, side).reshape(side // factor, factor, side // factor, factor, 3)
    return np.rint(blocks.mean(axis=(1, 3))).astype(np.uint8)


class GeneratedSlide:
    """A slide of `shape` whose tiles have the `kinds`.

    By default a central rectangle of `tissue_fraction` is tissue: FINE in its left half, and COARSE in its right half.
    """

    def __init__(self, shape=(1024, 1536), tissue_fraction=0.25, tile_side=256, kinds=None, microns=0.5, step=4):
        self.shape, self.tile_side, self.microns = shape, tile_side, microns
        if kinds is None:
            kinds = np.full(-(-np.array(shape) // tile_side), GLASS)
            height, width = np.rint(np.multiply(kinds.shape, tissue_fraction**0.5)).astype(int)
            top, left = (kinds.shape[0] - height) // 2, (kinds.shape[1] - width) // 2
            kinds[top : top + height, left : left + width] = np.where(np.arange(width) < width / 2, FINE, COARSE)
        self.kinds, self.factors = np.asarray(kinds), [1, step]
        while max(shape) > 2048 * self.factors[-1] and self.factors[-1] * step <= tile_side:
            self.factors.append(self.factors[-1] * step)

    @property
    def is_tissue(self):
        return np.isin(self.kinds, (FINE, COARSE))

    def get_level_shape(self, factor):
        return self.shape[0] // factor, self.shape[1] // factor

    def render(self, factor=1):
        """Return all pixels of a level, before any lossy compression."""
        height, width = self.get_level_shape(factor)
        return self._render_kinds(self.kinds, factor)[:height, :width]

    def _render_kinds(self, kinds, factor):
        tiles = np.stack([reduce_tile(kind, self.tile_side, factor) for kind in range(4)])[kinds]
        return tiles.swapaxes(1, 2).reshape(kinds.shape[0] * tiles.shape[2], -1, 3)

    def iter_encoded_tiles(self, factor, encode, omit_unscanned=False):
        """Yield the grid position and the `encode`d pixels of each tile of a level."""
        padded, encoded = np.pad(self.kinds, (0, factor), "edge"), {}
        for row, column in np.ndindex(*-(-np.array(self.get_level_shape(factor)) // self.tile_side)):
            kinds = padded[row * factor : (row + 1) * factor, column * factor : (column + 1) * factor]
            if (key := kinds.tobytes()) not in encoded:
                is_omitted = omit_unscanned and (kinds == UNSCANNED).all()
                encoded[key] = b"" if is_omitted else bytes(encode(self._render_kinds(kinds, factor)))
            yield (row, column), encoded[key]

    def _write_level(self, writer, factor, compression, omit_unscanned=False, **options):
        encode = imagecodecs.zlib_encode
        if compression == "jpeg":
            options["subsampling"] = (2, 2)

            def encode(pixels):
                return imagecodecs.jpeg8_encode(pixels, level=85, subsampling="420")

        tiles = (data for _, data in self.iter_encoded_tiles(factor, encode, omit_unscanned))
        layout = {"shape": (*self.get_level_shape(factor), 3), "dtype": np.uint8, "tile": (self.tile_side,) * 2}
        writer.write(tiles, **layout, compression=compression, photometric="rgb", **options)

    def write_svs(self, path):
        """Write JPEG tiles as Aperio does, with a thumbnail, a label and a macro image. UNSCANNED tiles are omitted."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        library, (height, width) = "Aperio Image Library v12.0.0", self.shape
        description = f"{library}\n{width}x{height} JPEG/RGB Q=85|AppMag = 20|MPP = {self.microns}"
        with tifffile.TiffWriter(path, bigtiff=height * width > 2**32) as writer:
            for factor in self.factors:
                self._write_level(writer, factor, "jpeg", True, description=description, metadata=None)
                if factor == 1:
                    thumbnail = self._render_kinds(self.kinds, self.tile_side)
                    writer.write(thumbnail, photometric="rgb", description=description, metadata=None)
            for name, subfile_type in (("label", 1), ("macro", 9)):
                options = {"description": f"{library}\n{name} 64x48", "subfiletype": subfile_type, "metadata": None}
                writer.write(make_tile(FINE, 64)[:48], **options)
        return path

    def write_ome_tiff(self, path, compression="zlib"):
        """Write the levels as SubIFDs, then a label image. `compression` is "zlib" or "jpeg"."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        metadata = {"axes": "YXS", "PhysicalSizeX": self.microns, "PhysicalSizeY": self.microns}
        with tifffile.TiffWriter(path, bigtiff=True, ome=True) as writer:
            self._write_level(writer, 1, compression, subifds=len(self.factors) - 1, metadata=metadata)
            for factor in self.factors[1:]:
                self._write_level(writer, factor, compression, subfiletype=1)
            writer.write(make_tile(FINE, 64)[:40], metadata={"Name": "label"})
        return path

    def write_ome_zarr(self, path, version="0.5"):
        """Write the axes c, y and x, with one zstd chunk for each tile. `version` is "0.4" or "0.5"."""
        axes = [{"name": "c", "type": "channel"}]
        axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
        scales = [[1, self.microns * factor, self.microns * factor] for factor in self.factors]
        group = create_ome_group(path, version, axes, scales)

        def encode(pixels):
            return imagecodecs.zstd_encode(np.ascontiguousarray(pixels.transpose(2, 0, 1)))

        for index, factor in enumerate(self.factors):
            options = {"dimension_names": list("cyx")} if version == "0.5" else {"compressors": {"id": "zstd"}}
            layout = {"shape": (3, *self.get_level_shape(factor)), "chunks": (3, self.tile_side, self.tile_side)}
            keys = {"name": "default" if version == "0.5" else "v2", "separator": "/"}
            array = group.create_array(str(index), dtype=np.uint8, chunk_key_encoding=keys, **layout, **options)
            for (row, column), data in self.iter_encoded_tiles(factor, encode):
                chunk_path = Path(path, str(index), array.metadata.encode_chunk_key((0, row, column)))
                if not column:
                    chunk_path.parent.mkdir(parents=True, exist_ok=True)
                chunk_path.write_bytes(data)
        return path


def write_patient_slides(directory, name, patients):
    """Write a slide of four tiles of tissue for each of `patients`, its QuPath polygons, and the manifest `name`.csv.

    Two tiles of each odd patient are COARSE and annotated as Tumor. Every tile has its own noise.
    """
    paths = []
    for patient in patients:
        generator, has_tumour = np.random.default_rng(patient), patient % 2
        pixels = np.full((768, 768, 3), GLASS_COLOUR, np.uint8)
        for row, column in np.ndindex(2, 2):
            kind = COARSE if has_tumour and column == 0 else FINE
            noise = ndimage.gaussian_filter(generator.normal(size=(256, 256)), 1 if kind == FINE else 3)
            tile = np.clip(TISSUE_COLOURS[FINE] + 20 * (noise / noise.std())[..., None], 1, 255)
            pixels[256 * row : 256 * (row + 1), 256 * column : 256 * (column + 1)] = tile
        paths.append(f"{name}/{patient}.svs")
        (directory / name).mkdir(parents=True, exist_ok=True)
        description = "Aperio Image Library v12.0.0\n768x768 JPEG/RGB Q=85|AppMag = 20|MPP = 0.5"
        options = {"tile": (256, 256), "compression": "jpeg", "description": description, "metadata": None}
        tifffile.imwrite(directory / paths[-1], pixels, **options)
        boxes = {"Stroma": (256 * has_tumour, 0, 512, 512)} | ({"Tumor": (0, 0, 256, 512)} if has_tumour else {})
        write_qupath(directory / f"polygons/{patient}.geojson", **boxes)
    write_manifest(directory / f"{name}.csv", path=paths, patient=[f"P{patient:02d}" for patient in patients])


def create_ome_group(path, version, axes, scales, translation=None):
    """Create the group of an OME-Zarr whose levels, named 0, 1 and so on, have `scales`."""
    steps = [{"type": "translation", "translation": translation}] if translation else []
    datasets = [
        {"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scale}, *steps]}
        for index, scale in enumerate(scales)
    ]
    multiscale = {"axes": axes, "datasets": datasets}
    if version == "0.4":
        return zarr.create_group(
            str(path), zarr_format=2, attributes={"multiscales": [multiscale | {"version": version}]}
        )
    return zarr.create_group(str(path), attributes={"ome": {"version": version, "multiscales": [multiscale]}})


def write_ndpi(path, levels, microns=0.5):
    """Write each RGB array of `levels` as Hamamatsu does: one JPEG with restart markers, and 64-bit IFD offsets."""
    content, link_offset = bytearray(b"II*\0" + bytes(8)), 4
    for level in levels:
        height, width, _ = level.shape
        PIL.Image.fromarray(level).save(file := io.BytesIO(), "JPEG", subsampling=0, restart_marker_blocks=16)
        jpeg, resolution = file.getvalue(), (round(1e4 / microns * width / levels[0].shape[1]), 1)
        first_start = jpeg.index(b"\xff\xda") + 14
        starts = [first_start, *(match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", jpeg))]
        tags = {256: (4, [width]), 257: (4, [height]), 258: (3, [8] * 3), 259: (3, [7]), 262: (3, [6])}
        tags |= {271: (2, b"Hamamatsu\0"), 273: (4, [len(content)]), 277: (3, [3]), 278: (4, [height])}
        tags |= {279: (4, [len(jpeg)]), 282: (5, resolution), 283: (5, resolution), 296: (3, [3]), 530: (3, [1, 1])}
        tags |= {65420: (4, [1]), 65421: (11, [20 * width / levels[0].shape[1]]), 65424: (9, [0]), 65426: (4, starts)}
        content += jpeg
        entries = b""
        for code, (kind, values) in tags.items():
            data = struct.pack(f"<{len(values)}{ {2: 'B', 3: 'H', 4: 'I', 5: 'I', 9: 'i', 11: 'f'}[kind] }", *values)
            value = data if len(data) <= 4 else struct.pack("<I", len(content))
            content += data
            entries += struct.pack("<HHI4s", code, kind, 1 if kind == 5 else len(values), value)
        struct.pack_into("<Q", content, link_offset, len(content))
        content += struct.pack("<H", len(tags)) + entries
        link_offset = len(content)
        content += bytes(8 + 4 * len(tags))
    Path(path).write_bytes(content)
    return path


def write_dicom_slide(directory, levels, microns=0.5, tile_side=256):
    """Write one file for each RGB array of `levels`, and one for a label. Return the path of the first level."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    series_uid = generate_uid(entropy_srcs=[str(directory)])
    for index, level in enumerate([*levels, make_tile(FINE, tile_side)]):
        dataset, (height, width, _) = Dataset(), level.shape
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.SOPClassUID, dataset.SeriesInstanceUID = VLWholeSlideMicroscopyImageStorage, series_uid
        dataset.SOPInstanceUID = f"{series_uid[:50]}.{index + 1}"
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME" if index < len(levels) else "LABEL", "NONE"]
        dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = height, width
        dataset.TotalPixelMatrixFocalPlanes, dataset.DimensionOrganizationType = 1, "TILED_FULL"
        dataset.Rows = dataset.Columns = tile_side
        dataset.SamplesPerPixel, dataset.PhotometricInterpretation, dataset.PlanarConfiguration = 3, "RGB", 0
        dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 8, 8, 7, 0
        measures, group = Dataset(), Dataset()
        measures.PixelSpacing = [f"{microns / 1000 * levels[0].shape[1] / width:.6g}"] * 2
        group.PixelMeasuresSequence = [measures]
        dataset.SharedFunctionalGroupsSequence = [group]
        padded = np.pad(level, ((0, -height % tile_side), (0, -width % tile_side), (0, 0)))
        frames = padded.reshape(-1, tile_side, padded.shape[1] // tile_side, tile_side, 3).swapaxes(1, 2)
        dataset.NumberOfFrames, dataset.PixelData = frames.shape[0] * frames.shape[1], frames.tobytes()
        dataset.save_as(Path(directory, f"{len(levels) - index}.dcm"), enforce_file_format=True)
    return Path(directory, f"{len(levels)}.dcm")
