"""From a row's file to its picture: opening and hashing it, and the registry of readers."""

import hashlib
import io
import json
import math
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import IO, NamedTuple, Protocol, cast

from ..config.options import ReadOptions
from ..errors import BadImage, StackError, TransientReadError
from ..io import limits
from ..io.archives import MAX_IN_MEMORY_BYTES, Archive, find_archive
from ..io.files import RemoteFile, get_location, set_location
from ..io.storage import call_with_retry, is_http, is_url, open_filesystem
from . import formats, versions, volume_formats
from .image import SIGNATURE_BYTES, Image, ImageHeader, Picture, select_page
from .masks import Mask
from .polygons.files import compute_drawing_hash, is_polygon_file
from .readers import bitmap, heif, ome_zarr, slide, tiff, volumes
from .readers.tiff_pyramids import TIFF_SIGNATURES, is_pyramid_file
from .resampling import apply_scale, apply_scale_to_header, resample_labels
from .sidecars import SidecarLocations, Sidecars, find_all_sidecars, find_sidecars, read_sidecars
from .volume import MEDICAL_FORMATS, Volume
from .volume_picture import VolumePicture, decide_levels, get_volume_mask
from .volume_resampling import align_labels, apply_volume_scale
from .volume_samples import SliceRows
lazy from .polygons.mask import PolygonMask
lazy from .readers.georaster import apply_metadata

MAX_HEADER_BYTES = 2**20  # enough to hold an image's dimensions
MAX_UNCHECKED_BYTES = 2**17  # a smaller TIFF is fetched and hashed whole, even if it is a pyramid
GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
MISSING_MASK = "?"  # replaces the path of a mask that was requested and not found
MAP_SOFTWARE = "daskgraphtex map"  # the Software tag of every map, confidence image and heat map
MAP_REASON = "it is an output of daskgraphtex map or detect, which can only be an annotation, a truth or a mask"


class Reader(NamedTuple):
    """The decoder of a family of formats.

    Attributes
    ----------
    signature : a regular expression for the start of a file. Only `formats.needs_openslide` overrides it.
    read_image : takes the file, the page and `raw`, as this module's `read_image` does.
    read_header : takes the file and the page. It is needed only if it is faster than `read_image`.
    """

    signature: bytes
    read_image: Callable[[IO[bytes], int | None, bool], Image]
    read_header: Callable[[IO[bytes], int | None], ImageHeader] | None = None


SLIDE_READER = Reader(slide.SIGNATURE, slide.read_slide)
READERS = (  # the first match is used
    SLIDE_READER,
    Reader(ome_zarr.SIGNATURE, ome_zarr.read_ome_zarr),
    Reader(tiff.SIGNATURE, tiff.read_tiff),
    Reader(heif.SIGNATURE, heif.read_heif),
    Reader(bitmap.SIGNATURE, bitmap.read_bitmap, bitmap.read_bitmap_header),
)


def _read_checked_signature(file: IO[bytes], allow_map: bool) -> bytes:
    """Return the first `SIGNATURE_BYTES` of `file`, and rewind it."""
    file.seek(0)
    if not (signature := file.read(SIGNATURE_BYTES)):
        raise BadImage("empty file")
    if not allow_map and is_map_header(signature):
        raise BadImage(MAP_REASON)
    file.seek(0)
    return signature


def read_volume(file: IO[bytes], raw: bool = False) -> Volume:
    """Return the volume in `file`, which must stay open while the volume is read. `raw` is as for `read_image`."""
    return volumes.read_volume(file, _read_checked_signature(file, raw), raw, open_file, read_image)


def _read_volume_slice(file: IO[bytes], page: int | None, raw: bool) -> Image:
    volume = read_volume(file, raw)
    return volume.get_slice(select_page(volume.shape[0], page, range(volume.shape[0])))


def _select_reader(file: IO[bytes], allow_map: bool) -> Reader:
    """Return the reader for the content of `file`, and rewind it."""
    if volumes.has_volume_format(file, signature := _read_checked_signature(file, allow_map)):
        return Reader(b"", _read_volume_slice)
    if formats.needs_openslide(get_location(file)):
        return SLIDE_READER
    return next(reader for reader in READERS if re.match(reader.signature, signature, re.DOTALL))


def read_image(file: IO[bytes], page: int | None = None, raw: bool = False, sidecars: Sidecars = frozendict()) -> Image:
    """Return the image in `file`, which must stay open while the image is read.

    With `raw`, as for a mask, palettes and white-is-zero are not applied, and an output of `map` is accepted.
    """
    return _apply_external_metadata(_select_reader(file, allow_map=raw).read_image(file, page, raw), file, sidecars)


def read_image_header(
    file: IO[bytes], page: int | None = None, sidecars: Sidecars = frozendict(), options: ReadOptions | None = None
) -> ImageHeader:
    """Return the size and geometry of the image in `file`, decoding as little as its format allows.

    It has the `pixel_size` and `resolution` of `options`, as a picture that is read with them has.
    """
    reader, options = _select_reader(file, allow_map=True), options or ReadOptions()
    if reader.read_header:
        return apply_scale_to_header(_apply_external_metadata(reader.read_header(file, page), file, sidecars), options)
    return apply_scale(_apply_external_metadata(reader.read_image(file, page, False), file, sidecars), options).header


def _apply_external_metadata[T: (Image, ImageHeader)](image: T, file: IO[bytes], sidecars: Sidecars) -> T:
    """Return `image` with the georeference that its reader does not see: in `sidecars`, or in a JP2's boxes."""
    if _has_georeference_box(file):
        return apply_metadata(image, file, "JP2OpenJPEG", sidecars)
    if not sidecars:
        return image
    file.seek(0)
    return apply_metadata(image, file, "GTiff" if file.read(4) in TIFF_SIGNATURES else None, sidecars)


def _has_georeference_box(file: IO[bytes]) -> bool:
    """Return whether `file` is a JP2 with a GeoJP2 box, or with the association box that holds GMLJP2."""
    offset = file.seek(0)
    while len(box := file.read(24)) == 24 and (offset or box.startswith(bitmap.JP2_SIGNATURE)):
        if box[4:] == b"uuid" + GEOJP2_UUID or box[4:8] == b"asoc":
            return True
        size = int.from_bytes(box[8:16] if int.from_bytes(box[:4]) == 1 else box[:4])
        if not 8 <= size < 2**48:  # 0 marks the last box
            break
        offset = file.seek(offset + size)
    return False


def is_map_header(header: bytes) -> bool:
    """Return whether `header`, the first `SIGNATURE_BYTES` of a file, is that of an image that `map` wrote."""
    if re.match(ome_zarr.SIGNATURE, header):
        return MAP_SOFTWARE.encode() in header
    with suppress(zlib.error):  # a NIfTI may be gzipped
        header = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(header, SIGNATURE_BYTES)
    is_tiff_or_nifti = header.startswith((b"II", b"MM")) or header[344:347] == b"n+1" or header[4:7] == b"n+2"
    return (f"{MAP_SOFTWARE}\0" if is_tiff_or_nifti else f"tEXtSoftware\0{MAP_SOFTWARE}").encode() in header


class ImageSource(NamedTuple):
    """One file of a collection."""

    file: str  # an absolute path or a URL
    mask: str = ""
    size: int = 0  # in bytes, or 0 if unknown
    hash: str = ""  # the stored content hash, if any
    sidecars: SidecarLocations | None = None  # None until its directory is listed

    def read_sidecars(self) -> Sidecars:
        return read_sidecars(find_sidecars(self.file) if self.sidecars is None else self.sidecars)


def attach_sidecars(sources: Sequence[ImageSource]) -> list[ImageSource]:
    """Return `sources` with the sidecars that they have now."""
    all_sidecars = find_all_sidecars([source.file for source in sources])
    return [source._replace(sidecars=sidecars) for source, sidecars in zip(sources, all_sidecars, strict=True)]


class FileMapper(Protocol):
    """Calls `function` on each of `files`. A file that is listed repeatedly, as for its tiles, is read once."""

    def __call__[T](self, function: Callable[[ImageSource], T], files: Sequence[ImageSource], /) -> list[T]: ...


def map_in_threads[T](function: Callable[[ImageSource], T], files: Sequence[ImageSource]) -> list[T]:
    """Apply `function` as a `FileMapper` does, in threads of this process."""
    distinct_files = list(dict.fromkeys(files))
    with ThreadPoolExecutor(8) as executor:
        results = dict(zip(distinct_files, executor.map(function, distinct_files, buffersize=4096), strict=True))
    return [results[source] for source in files]


def open_file(location: str, size_bytes: int, page: int | None = None) -> IO[bytes]:
    """Open a file, an object, an archive's member, an OME-Zarr's attributes or a volume's `DirectoryListing`.

    `size_bytes` is 0 if unknown. A small one is read into memory, unless only one `page` is needed: a stack is opened
    once for each slice. A slide or a pyramid is read by byte ranges.
    """
    max_buffered_bytes = MAX_IN_MEMORY_BYTES if page is None else MAX_HEADER_BYTES
    if formats.is_ome_zarr(location):
        file = _open_zarr_attributes(location)
    elif listing := volume_formats.list_volume_directory(location):
        file = listing
    elif member := find_archive(location):
        _check_member_size(*member)
        file = member[0].open(member[1])
    elif is_url(location):
        file = _open_object(location, size_bytes, max_buffered_bytes)
    else:
        file = _open_local_file(location, max_buffered_bytes)
    return set_location(file, location)


def _open_zarr_attributes(location: str) -> IO[bytes]:
    """Return the attributes of an OME-Zarr as a file, whose signature shows whether any of them is `MAP_SOFTWARE`."""
    attributes = formats.read_zarr_attributes(location)
    software = MAP_SOFTWARE if json.dumps(MAP_SOFTWARE) in json.dumps(attributes) else ""
    return io.BytesIO(json.dumps({"ome_zarr": software, "attributes": attributes}).encode())


def _open_object(location: str, size_bytes: int, max_buffered_bytes: int) -> IO[bytes]:
    is_small = 0 < size_bytes <= MAX_UNCHECKED_BYTES or is_http(location)  # a server may lack range requests
    if not is_small and location.lower().endswith(formats.TILED_EXTENSIONS):
        file = cast("IO[bytes]", RemoteFile(location))
        if _is_read_by_region(file):
            return file
    filesystem, path = open_filesystem(location)
    is_buffered = 0 < size_bytes <= max_buffered_bytes or is_http(location)
    return io.BytesIO(filesystem.cat_file(path)) if is_buffered else filesystem.open(path, "rb")


def _open_local_file(location: str, max_buffered_bytes: int) -> IO[bytes]:
    status = os.stat(location)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would block forever
        raise BadImage("not a regular file")
    with ExitStack() as stack:
        file = set_location(stack.enter_context(open(location, "rb")), location)
        if status.st_size <= max_buffered_bytes and not _is_read_by_region(file):
            return io.BytesIO(file.read())
        stack.pop_all()
    return file


def _is_read_by_region(file: IO[bytes]) -> bool:
    """Return whether `file` is a slide or a pyramid, which is never fetched or hashed whole. It is rewound."""
    name = get_location(file).lower()
    if name.endswith(formats.OPENSLIDE_EXTENSIONS):
        return True
    if name.endswith(formats.DICOM_EXTENSIONS):
        file.seek(0)
        signature = file.read(SIGNATURE_BYTES)
        file.seek(0)
        return formats.is_dicom_slide(signature)
    if not name.endswith(formats.TIFF_EXTENSIONS):
        return False
    size_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size_bytes > MAX_UNCHECKED_BYTES and is_pyramid_file(file)


def _check_member_size(archive: Archive, name: str) -> None:
    """Raise `BadImage` if the member `name` expands far beyond its compressed size and its header's pixel count.

    The ratio alone does not identify a decompression bomb: an uncompressed mask deflates a thousandfold.
    """
    info = archive.get_member(name)
    try:
        limits.check_expansion(info.file_size, info.compress_size, limits.MAX_IMAGE_COMPRESSION_RATIO)
    except limits.LimitExceededError as error:
        with archive.open_stream(name) as stream:
            header = stream.read(MAX_HEADER_BYTES)
        if info.file_size > _estimate_max_file_size(header):
            raise BadImage(f"{error}; if it is an image, unpack the archive first") from None


def _estimate_max_file_size(header: bytes) -> int:
    """Return the largest plausible size in bytes of an image file that starts with `header`, or 0 if it is no image."""
    if header.startswith(TIFF_SIGNATURES):  # its dimensions may be at the end, and it is never held in memory
        return limits.MAX_TIFF_MEMBER_BYTES
    with suppress(Exception):  # each decoder has its own error types
        return limits.MAX_BYTES_PER_PIXEL * math.prod(read_image_header(io.BytesIO(header))[:2])
    return 0


@dataclass
class SourceFiles(AbstractContextManager["SourceFiles", None]):
    """A source's open `files`, which are its image and any mask, with their content `hash`."""

    files: list[IO[bytes]]
    hash: str
    sidecars: Sidecars = frozendict()
    decoded_pages: dict[int | None, tuple[Image, Mask | None]] = field(default_factory=dict)
    scaled_pages: dict[tuple[object, ...], tuple[Image, Mask | None]] = field(default_factory=dict)
    volumes: list[Volume] = field(default_factory=list)  # of `files`, once they are read as volumes

    def read_picture(self, read_options: ReadOptions, regions: bool = False) -> Picture:
        """Return the image's picture under its mask. With `regions`, the mask needs no background."""
        if read_options.volumes:
            return self._read_volume_picture(read_options, regions)
        if (page := read_options.page) not in self.decoded_pages:
            image = replace(read_image(self.files[0], page, sidecars=self.sidecars), version=self.hash)
            self.decoded_pages[page] = image, self._read_mask(page)
        image, mask = self.decoded_pages[page]
        if image.format in MEDICAL_FORMATS and isinstance(image.samples, SliceRows):  # on the scale of its volume
            read_options = decide_levels(Volume(image.samples.volume, image), read_options)
        scale = page, read_options.pixel_size, read_options.resolution, regions
        if scale not in self.scaled_pages:
            image = apply_scale(image, read_options)
            scaled_mask = Mask(resample_labels(mask.image, image.header)) if mask and image.native else mask
            if location := self._get_polygon_location():
                scaled_mask = PolygonMask.from_file(location, get_location(self.files[0]), image.header, page, regions)
            self.scaled_pages[scale] = image, scaled_mask
        image, mask = self.scaled_pages[scale]
        if mask and not regions:
            mask.check_values(read_options.mask_value)
        if mask:
            mask.check_size(image.shape[0], image.shape[1], image.data_bar_height)
        return Picture.from_image(image, read_options, mask)

    def _read_volume_picture(self, read_options: ReadOptions, regions: bool) -> VolumePicture:
        if not self.volumes:
            volume = replace(read_volume(self.files[0]), version=self.hash)
            with _name_mask_errors():
                self.volumes = [volume, *(read_volume(file, raw=True) for file in self.files[1:])]
        if self.volumes[0].shape[0] == 1:
            raise BadImage("it has only one slice, and is no volume")
        volume = apply_volume_scale(self.volumes[0], read_options)
        labels = align_labels(self.volumes[1], volume) if self.volumes[1:] else None
        if labels and not regions:
            get_volume_mask(labels).check_values(read_options.mask_value)
        return VolumePicture.from_volume(volume, read_options, labels)

    def _get_polygon_location(self) -> str:
        location = get_location(self.files[1]) if len(self.files) > 1 else ""
        return location if is_polygon_file(location) else ""

    def _read_mask(self, page: int | None) -> Mask | None:
        if self._get_polygon_location():  # polygons are rasterised at the scale of each picture
            return None
        with _name_mask_errors():
            return Mask(read_image(self.files[1], page, raw=True)) if len(self.files) > 1 else None

    def __exit__(self, *error: object) -> None:
        for file in self.files:
            file.close()


@contextmanager
def _name_mask_errors() -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise BadImage(f"the mask is unreadable: {error}") from None


def open_unhashed(source: ImageSource, page: int | None = None) -> SourceFiles:
    """Open the file and mask of `source`, without reading a large one to its end."""
    with ExitStack() as stack:
        files = [stack.enter_context(open_file(source.file, source.size, page))]
        if is_polygon_file(source.mask):  # one file may serve every image, so only this image's shapes are hashed
            files.append(set_location(io.BytesIO(compute_drawing_hash(source.mask, source.file)), source.mask))
        elif source.mask:
            files.append(stack.enter_context(open_file(source.mask, source.size, page)))
        stack.pop_all()
    return SourceFiles(files, "")


def open_hashed(source: ImageSource) -> SourceFiles:
    """Open and hash the file and mask of `source`, with retries. Raise `BadImage` if they cannot be read."""
    return _open_with_retry(_open_and_hash, source)


def _open_and_hash(source: ImageSource, is_listed: bool = True) -> SourceFiles:
    """Open `source`, with its content hash, or with a version token if its image is read by region.

    If a store already has a content hash of such an image, that is computed, so that its rows stay valid.
    `is_listed` says that `source.size` comes from this run's listing.
    """
    with ExitStack() as stack:
        files = stack.enter_context(open_unhashed(source)).files
        has_content_hash = source.hash and not source.hash.startswith(versions.TOKEN_PREFIX)
        if _is_zarr_attributes(files[0]) or (not has_content_hash and _is_read_by_region(files[0])):
            parts = (_iter_version_parts(file, source.size if is_listed else 0) for file in files)
            version = versions.format_token(chain.from_iterable(parts))
        else:
            digest = hashlib.sha256()
            for block in chain.from_iterable(map(_iter_content, files)):
                digest.update(block)
            version = digest.hexdigest()[:32]
        for file in files:
            file.seek(0)
        stack.pop_all()
    return SourceFiles(files, version)


def _iter_content(file: IO[bytes]) -> Iterator[bytes]:
    """Yield all of `file`, or of each slice if it is a volume's directory."""
    if not isinstance(file, volume_formats.DirectoryListing):
        yield from versions.iter_blocks(file)
        return
    for name in volumes.list_slice_files(file, open_file):
        with open_file(f"{file.directory}/{name}", file.sizes[name], 0) as member:
            yield from versions.iter_blocks(member)


def _is_zarr_attributes(file: IO[bytes]) -> bool:
    file.seek(0)
    return bool(re.match(ome_zarr.SIGNATURE, file.read(32)))


def _iter_version_parts(file: IO[bytes], size_bytes: int) -> Iterator[bytes]:
    location = get_location(file)
    if _is_zarr_attributes(file) or location.lower().endswith(formats.MRXS_EXTENSION):
        yield versions.compute_directory_digest(location, size_bytes)
    yield from versions.iter_file_parts(file) if _is_read_by_region(file) else _iter_content(file)


def _open_with_retry(open_files: Callable[[ImageSource], SourceFiles], source: ImageSource) -> SourceFiles:
    if source.mask == MISSING_MASK:
        raise BadImage("no mask of this name in the masks directory")
    try:
        return call_with_retry(open_files, source)
    except BadImage:
        raise
    except Exception as error:  # object stores raise many types that are not OSError
        raise TransientReadError(getattr(error, "strerror", None) or type(error).__name__) from None


@contextmanager
def open_picture(source: ImageSource, read_options: ReadOptions, regions: bool = False) -> Iterator[Picture]:
    """Yield the picture of `source`, while its files are open. Only attached sidecars are read."""
    with _open_with_retry(partial(open_unhashed, page=read_options.page), source) as files:
        files.sidecars = read_sidecars(source.sidecars)
        yield files.read_picture(read_options, regions)


@contextmanager
def open_image(
    source: ImageSource, page: int | None, raw: bool = False, options: ReadOptions | None = None
) -> Iterator[Image]:
    """Yield the image of `source`, unhashed and without its mask file. A TIFF is decoded only as it is read.

    It has the `pixel_size` and `resolution` of `options`. With `raw`, resampling does not interpolate.
    """
    with call_with_retry(open_file, source.file, source.size, page) as file:
        yield apply_scale(read_image(file, page, raw, source.read_sidecars()), options or ReadOptions(), is_label=raw)


def read_source_header(source: ImageSource, page: int | None = None, options: ReadOptions | None = None) -> ImageHeader:
    """Return the size and geometry of `source`, with the `pixel_size` and `resolution` of `options`."""
    with call_with_retry(open_file, source.file, source.size, page) as file:
        return read_image_header(file, page, source.read_sidecars(), options)


def list_slice_pages(source: ImageSource) -> list[int]:
    """Return the page of each slice of the TIFF stack `source`, or [] if it is no stack or is unreadable."""
    with suppress(Exception):  # reading its pixels fails with the reason
        try:
            read_source_header(source._replace(sidecars=()))
        except StackError as error:
            return list(error.args[1])
    return []


def read_shape(source: ImageSource, page: int | None = None, options: ReadOptions | None = None) -> tuple[int, int]:
    """Return the height and width of `source`, or zeros if it is unreadable; a worker then records the reason."""
    with suppress(Exception):
        needs_sidecars = options and options.resolution  # they can hold the pixel size
        return read_source_header(source if needs_sidecars else source._replace(sidecars=()), page, options)[:2]
    return 0, 0


def read_signature(source: ImageSource) -> bytes:
    """Return the first `SIGNATURE_BYTES` of `source`, or b"" if it is unreadable."""
    with suppress(Exception), open_file(source.file, source.size) as file:
        return file.read(SIGNATURE_BYTES)
    return b""


def compute_content_hash(source: ImageSource) -> str:
    """Return the hash of the file and mask of `source`, or "" if they are unreadable."""
    with suppress(BadImage), _open_with_retry(partial(_open_and_hash, is_listed=False), source) as files:
        return files.hash
    return ""
