"""`detect`: a verdict, a heat map and the defect regions of each image in a collection."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

from ..config import options
from ..config.options import Channel, Crop, Device, DiscoveryOptions, Globs, Range, ReadOptions, SlurmOptions
from ..datasets.collection import Collection, iter_sources
from ..datasets.defect_truth import ImageTruth, discover_inspected_images, find_truths
from ..datasets.discovery import Images
from ..datasets.listing import DETECTIONS_FILE_NAME
from ..dense.annotations import match_annotations
from ..dense.detection.heat_maps import HeatMapRecord, HeatMapTask, Measurement
from ..dense.detection.measurement import HeatMapMeasurer, InspectedImage
from ..dense.detection.results import DETECTION_COLUMNS, REGION_COLUMNS, Detections, DetectionSummary
from ..dense.fractions import iter_pixel_size_notes, iter_slice_spacing_notes
from ..dense.output_directory import AllImagesFailedError, OutputDirectory
from ..dense.output_layout import DirectoryLayout
from ..dense.points import is_point_table
from ..dense.volume_reader import discover_model_inputs
from ..errors import Refused
from ..execution.session import ClusterSession, DaskClient, open_session
from ..images.source import attach_sidecars
from ..io.outputs import Output
from ..io.storage import PathLike, resolve_location
from ..io.tables import prepare_table_output, write_table
from ..models.detector import Detector
from ..models.registry import load_model
from ..report.detections import create_detection_report_output, write_detection_report

DETECT_LAYOUT = DirectoryLayout("detect", DETECTIONS_FILE_NAME, HeatMapRecord, (".heatmap",), is_always_tiff=True)
REGIONS_FILE_NAME = "regions.csv"
MEASURING_THREAD_COUNT = 4


def detect(
    model: PathLike | Detector,
    images: Images,
    output_directory: PathLike,
    *,
    truth: PathLike | None = None,
    threshold: float = 1.0,
    exif_orientation: str | None = None,
    resample: bool = True,
    thumbnails: bool = True,
    root: PathLike | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    label_column: str | None = None,
    label_pattern: str | None = None,
    masks: PathLike | None = None,
    range: Range | None = None,
    page: int | None = None,
    channel: Channel | None = None,
    crop: Crop | None = None,
    mask_value: int | str | None = None,
    float_white: float | None = None,
    pixel_size: str | None = None,
    resolution: str | None = None,
    volumes: bool | None = None,
    timeout: float = 120.0,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> Detections:
    """Inspect each image, and write its heat map, `detections.csv`, `regions.csv` and `report.html`.

    Up-to-date heat maps are kept, also under another `threshold` or `truth`.

    Parameters
    ----------
    model : a detector from `train_detector`, or its file.
    images : a file, or a collection as `extract` takes it. Its labels and defect masks, if any, are the truth.
    output_directory : it gets `a/b.heatmap.tif` for the image `a/b.jpg`, and for a volume one in the format of its map.
    truth : the defect masks, if they lie elsewhere. Every pixel that is not 0 is defective.
    threshold : the score above which an image or a pixel is anomalous. At 1, the model's false-alarm rate holds.
    exif_orientation : for the truth, as for `train_map`.
    resample : resample the images that state another pixel size than the model's.
    thumbnails : show images in the report.
    root, include, exclude, label_column, label_pattern, masks : as for `extract`. `masks` say what to inspect.
    range, page, channel, crop, mask_value, float_white : as for `extract`. They override the model's own.
    pixel_size, resolution : as for `map_images`.
    volumes : as for `extract`, for a 2-D model. A model that was trained on volumes needs none.
    timeout : as for `extract`, for each chunk of an image.
    client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

    Returns
    -------
    Each image's score and verdict, the defect regions, the scores against any truth, and the images that failed.
    """
    groups = DiscoveryOptions, options.ClusterOptions, options.UpdateOptions
    discovery_options, cluster_options, update_options = options.parse_arguments(locals(), *groups)
    overrides = options.select_options(locals(), ReadOptions)
    if not isinstance(threshold, Real) or not 0 < threshold < math.inf:
        raise Refused(f"--threshold should be a positive number, where 1 is the model's own; not {threshold!r}.")
    if truth and is_point_table(truth):
        raise Refused(f"--truth takes defect masks. For the labels in {truth}, pass that table in place of IMAGES.")
    detector = load_model(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(detector, Detector):
        raise Refused("detect needs a model from train-detector. Use predict or map for one from train or train-map.")
    detector.scorer.verify_weights()
    if not resample and detector.pixel_size:
        detector = replace(detector, pixel_size=None)
    overrides = overrides if resample else {"resolution": None} | overrides
    read_options = ReadOptions.parse(detector.read_options.to_dict() | overrides)
    read_options.get_bands()  # refuses --channel each

    discover = partial(discover_inspected_images, images, discovery_options)
    collection, read_options = discover_model_inputs(discover, read_options, detector.slice_spacing)
    collection, truths = find_truths(collection, images)
    collection, truths = _replace_masks(collection, truths, truth, exif_orientation)
    inspection = Inspection(
        detector, read_options, float(threshold), exif_orientation, thumbnails, update_options.timeout
    )
    return inspection.run(collection, truths, output_directory, partial(open_session, cluster_options, client))


def _replace_masks(
    collection: Collection, truths: list[ImageTruth], path: PathLike | None, orientation: str | None
) -> tuple[Collection, list[ImageTruth]]:
    """Return `collection` without the files at `path`, if that is given, and `truths` with those as their masks."""
    truths_by_id = dict(zip(collection.rows["image"], truths, strict=True))
    collection, sources = match_annotations(collection, path, "truth", orientation)
    if not path:
        return collection, truths
    pairs = zip(collection.rows["image"], sources, strict=True)
    return collection, [truths_by_id[image]._replace(masks=source.rasters if source else ()) for image, source in pairs]


@dataclass(frozen=True)
class Inspection:
    """The validated settings of `detect`."""

    detector: Detector
    read_options: ReadOptions
    threshold: float
    orientation: str | None
    thumbnails: bool
    timeout: float

    def run(
        self,
        collection: Collection,
        truths: Sequence[ImageTruth],
        output_directory: PathLike,
        session_factory: Callable[[], AbstractContextManager[ClusterSession]],
    ) -> Detections:
        """Bring `output_directory` up to date for `collection`, which has `truths`."""
        directory = OutputDirectory(resolve_location(output_directory), DETECT_LAYOUT, self.detector.compute_hashes())
        table, regions, report = summaries = _prepare_summaries(directory, collection)
        task = HeatMapTask(
            self.detector.scorer, self.read_options, self.detector.pixel_size, self.detector.slice_spacing
        )
        directory = directory.add_volumes(collection)
        image_ids = collection.rows["image"].tolist()
        has_masks, training_hashes = any(truth.masks for truth in truths), frozenset(self.detector.training_hashes)
        measurer = HeatMapMeasurer(self.threshold, self.read_options, self.orientation, has_masks, training_hashes)

        def measure_image(image: InspectedImage) -> Measurement:
            if (measurement := measurer.measure(image)) != image.record.measurement:
                directory.write_record(replace(image.record, measurement=measurement))
            return measurement

        with (
            _remove_if_all_fail(summaries),
            directory.update_rasters(task, collection, summaries, session_factory, self.timeout) as result,
        ):
            sources = attach_sidecars([source for source, _ in iter_sources(collection.root, collection.rows)])
            inspected = {
                image: InspectedImage(source, truth, result.raster_paths[image], result.records[image])
                for image, source, truth in zip(image_ids, sources, truths, strict=True)
                if image in result.records
            }
            with ThreadPoolExecutor(MEASURING_THREAD_COUNT) as threads:
                measurements = threads.map(measure_image, inspected.values(), buffersize=MEASURING_THREAD_COUNT)
                summary = DetectionSummary(inspected, dict(zip(inspected, measurements, strict=True)))
            detections = summary.build_detections(
                image_ids,
                self.threshold,
                result.failures,
                output_directory=directory.location,
                computed=result.computed_count,
                kept=result.kept_count,
            )
            if task.pixel_size:
                detections.notes += iter_pixel_size_notes(result.records, task.pixel_size)
                detections.notes += iter_slice_spacing_notes(result.records, task.pixel_size, task.slice_spacing)
            write_table(table, detections.images)
            write_table(regions, detections.regions)
            write_detection_report(report, detections, self.detector, inspected if self.thumbnails else {}, measurer)
        return detections


def _prepare_summaries(directory: OutputDirectory[HeatMapRecord], collection: Collection) -> list[Output]:
    """Return the outputs for the table of images, the table of regions and the report."""
    table_path, regions_path = map(directory.get_path, (DETECTIONS_FILE_NAME, REGIONS_FILE_NAME))
    return [
        prepare_table_output(table_path, "a table of detections", [DETECTION_COLUMNS], [collection.manifest]),
        prepare_table_output(regions_path, "a table of defect regions", [REGION_COLUMNS], [collection.manifest]),
        create_detection_report_output(directory.location),
    ]


@contextmanager
def _remove_if_all_fail(summaries: list[Output]) -> Iterator[None]:
    """Delete `summaries` if no image has a result, so that an earlier run's verdicts are not taken for this one's."""
    try:
        yield
    except AllImagesFailedError:
        for summary in summaries:
            summary.remove()
        raise
