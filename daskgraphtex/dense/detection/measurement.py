"""Measuring a saved heat map against a threshold and a truth, so that changing either needs no features."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ...config.options import ReadOptions
from ...datasets.defect_truth import ImageTruth
from ...datasets.listing import stat_file
from ...features.partitions import format_failure_reason
from ...images.chunk_grid import PixelBox
from ...images.source import ImageSource, compute_content_hash, open_picture, read_source_header
from ...images.volume import Volume
from ...images.volume_geometry import VoxelBox
from ...images.volume_picture import read_label_box
from ...images.volume_source import open_volume
from ..alignment import align_to_header
from ..annotations import Annotation, AnnotationSource, open_binary_annotation, pair_slices
from ..anomaly.metrics import ScoreHistograms
from ..map_geometry import MapGeometry, VolumeGeometry
from ..raster_output import open_saved_raster
from ..regions import BlockIndex, compute_shapes, iter_regions, label_parts, split_blocks
from ..volume_reader import VolumeReader
from .heat_maps import HeatMapRecord, Measurement, Region

type BlockReader = Callable[[BlockIndex], np.ndarray]


class InspectedImage(NamedTuple):
    """An image that has a heat map."""

    source: ImageSource
    truth: ImageTruth
    heat_map_path: str
    record: HeatMapRecord

    @property
    def slice_count(self) -> int:
        return len(self.record.pages) or 1

    @property
    def grid(self) -> MapGeometry | VolumeGeometry:
        """The geometry of what `open_heat_map` reads."""
        return self.record.geometry.volume or self.record.geometry

    @contextmanager
    def open_heat_map(self, slice_index: int) -> Iterator[BlockReader]:
        """Yield a reader of the scores of an image or a slice of a stack, or those of a volume as they are stored."""
        if self.record.geometry.volume:
            with open_volume(self.heat_map_path, raw=True) as volume:
                yield lambda index: volume.stored[index][..., 0]
        else:
            with open_saved_raster(self.heat_map_path, slice_index) as heat_map:
                yield lambda index: heat_map.read_region(index[0], index[1])[..., 0]


@dataclass(frozen=True)
class HeatMapMeasurer:
    """Measures the heat maps of one run.

    Attributes
    ----------
    orientation : the value of --exif-orientation, for the masks.
    has_masks : whether any image of the run has a defect mask. Otherwise no pixels are scored.
    training_hashes : the content hashes of the files that the detector was trained on.
    """

    threshold: float
    read_options: ReadOptions
    orientation: str | None
    has_masks: bool
    training_hashes: frozenset[str]

    def measure(self, image: InspectedImage) -> Measurement:
        """Return the measurement of `image`, which is the one in its record if that is up to date."""
        truth = image.truth
        inputs = self.threshold, self.orientation, self.has_masks, truth, [*map(stat_file, truth.masks)]
        input_hash = hashlib.sha256(ascii(inputs).encode()).hexdigest()
        if (previous := image.record.measurement) and previous.input_hash == input_hash and not previous.mask_error:
            return previous
        measurement = Measurement(input_hash, self._find_regions(image), [], None, "", False)
        if truth.is_in_training_split or (truth.is_defective is None and not self.has_masks):
            return measurement
        if compute_content_hash(image.source._replace(mask="")) in self.training_hashes:
            return replace(measurement, is_training_image=True)
        if not self.has_masks:
            return measurement
        try:
            histograms, has_marked_defect = self._compare_with_mask(image)
        except Exception as error:  # each decoder has its own errors
            return replace(measurement, mask_error=format_failure_reason(error))
        measurement = replace(measurement, histograms=histograms.to_json())
        return replace(measurement, has_marked_defect=has_marked_defect) if truth.masks else measurement

    def get_slice_options(self, image: InspectedImage, slice_index: int) -> ReadOptions:
        """Return the options that read one slice of `image` in the pixels of its heat map."""
        page = image.record.pages[slice_index] if image.record.pages else self.read_options.page
        return replace(self.read_options, page=page, resolution=image.record.geometry.resolution)

    @contextmanager
    def open_defect_mask(self, image: InspectedImage, slice_index: int) -> Iterator[BlockReader]:
        """Yield a function that returns which pixels of a block of `open_heat_map` any of the truth's masks marks."""
        if image.record.geometry.volume:
            reader = VolumeReader(image.source, self.read_options)
            yield partial(_read_volume_union, reader, [reader.open_labels(path, "truth") for path in image.truth.masks])
            return
        options = self.get_slice_options(image, slice_index)
        with ExitStack() as files:
            masks = [self._open_aligned_mask(image, path, options, files) for path in image.truth.masks]
            yield partial(_read_union, masks)

    def _open_aligned_mask(
        self, image: InspectedImage, path: str, options: ReadOptions, files: ExitStack
    ) -> Annotation:
        source, page = AnnotationSource((path,), orientation=self.orientation, image=image.source.file), options.page
        if image.record.pages:
            page = pair_slices(image.source, source, "truth")[page or 0]
        annotation = files.enter_context(open_binary_annotation(source, page, "truth"))
        header = read_source_header(image.source, options.page, options)
        row_count = header.height - header.data_bar_height
        return align_to_header(annotation, header, row_count, partial(open_picture, image.source, options))

    def _find_regions(self, image: InspectedImage) -> list[Region]:
        regions = list[Region]()
        for slice_index in range(image.slice_count if image.record.score > self.threshold else 0):
            with image.open_heat_map(slice_index) as read_scores:
                regions += self._iter_slice_regions(read_scores, slice_index, image.grid)
        return sorted(regions, key=lambda region: -region.score)

    def _iter_slice_regions(
        self, read_scores: BlockReader, slice_index: int, grid: MapGeometry | VolumeGeometry
    ) -> Iterator[Region]:
        for batch in iter_regions(read_scores, grid.shape, lambda scores: scores > np.float64(self.threshold)):
            shapes = compute_shapes(batch.regions, grid.spacing)
            columns = [batch.regions[name] for name in ("start", "stop", "pixel_count", "maximum")]
            rows = zip(
                *map(np.ndarray.tolist, [*columns, shapes.equivalent_diameters, shapes.axis_lengths]), strict=True
            )
            for start, stop, pixel_count, score, diameter, (major, *_, minor) in rows:
                yield Region(slice_index, tuple(start), tuple(stop), pixel_count, score, diameter, (major, minor))

    def _compare_with_mask(self, image: InspectedImage) -> tuple[ScoreHistograms, bool]:
        """Return the histograms of `image`, and whether its mask marks a defect. Without one, all pixels are good."""
        histograms, has_marked_defect = ScoreHistograms(), False
        for slice_index in range(image.slice_count):
            with (
                image.open_heat_map(slice_index) as read_scores,
                self.open_defect_mask(image, slice_index) as read_mask,
            ):
                for index, weights in _iter_region_weights(read_mask, image.grid.shape):
                    histograms += ScoreHistograms.from_heat_map(read_scores(index), weights)
                    has_marked_defect |= weights is not None
        return histograms, has_marked_defect


def _read_volume_union(reader: VolumeReader, masks: Sequence[Volume], index: BlockIndex) -> np.ndarray:
    orientation = reader.header.orientation
    box = orientation.from_stored_box(VoxelBox(*(range(span.start, span.stop) for span in index)), reader.header.shape)
    is_defective = np.zeros(box.shape, bool)
    for mask in masks:
        is_defective |= read_label_box(mask, box) > 0
    return orientation.to_stored(is_defective)


def _read_union(masks: Sequence[Annotation], index: BlockIndex) -> np.ndarray:
    box = PixelBox(*(range(span.start, span.stop) for span in index))
    is_defective = np.zeros(box.shape, bool)
    for mask in masks:
        if (covered_box := box.intersect(PixelBox.from_shape(mask.shape))).pixel_count:  # it may end above a data bar
            is_defective[covered_box.to_slices(box.origin)] |= mask.read_labels(covered_box) > 0
    return is_defective


def _iter_region_weights(
    read_mask: BlockReader, shape: tuple[int, ...]
) -> Iterator[tuple[BlockIndex, np.ndarray | None]]:
    """Yield each block with its window of `compute_region_weights` for the whole mask, or None if it has no defect."""

    def identify_parts(labels: np.ndarray, index: BlockIndex) -> tuple[np.ndarray, np.ndarray]:
        part_labels = np.arange(1, labels.max() + 1)
        return np.fromiter(((index, label) for label in part_labels), object), part_labels

    weights = defaultdict[BlockIndex, dict[int, float]](lambda: {0: 0})  # by block and label
    for batch in iter_regions(read_mask, shape, np.asarray, identify_parts):
        for (index, label), pixel_count in zip(batch.items, batch.regions["pixel_count"][batch.owners], strict=True):
            weights[index][label] = 1 / pixel_count
    for index in product(*split_blocks(shape)):
        lookup = np.array([weight for _, weight in sorted(weights[index].items())], np.float32)
        yield index, lookup[label_parts(read_mask(index))] if len(lookup) > 1 else None
