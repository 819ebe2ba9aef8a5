"""`map`: a class for every pixel of each image in a collection, and the area fractions."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import options
from ..config.options import Channel, Crop, Device, Globs, Range, ReadOptions, SlurmOptions
from ..datasets.collection import Collection, iter_sources
from ..datasets.discovery import Images, describe_skipped_maps, discover_collection
from ..datasets.listing import FRACTIONS_FILE_NAME, apply_to_paths, find_maps
from ..datasets.treatments import assign_treatments
from ..dense.annotations import Legend, match_annotations
from ..dense.class_maps import ClassMapTask
from ..dense.detection.defect_map import DEFECT_LEGEND, DefectMapper
from ..dense.fractions import (
    FRACTION_COLUMNS,
    OBJECTS_FILE_NAME,
    FractionSummary,
    Maps,
    TrainingErrors,
    compare_fractions,
    iter_pixel_size_notes,
    iter_slice_spacing_notes,
)
from ..dense.measurement import MapRecord
from ..dense.objects import OBJECT_COLUMNS, ObjectMeasurer
from ..dense.output_directory import OutputDirectory, RunResult
from ..dense.output_layout import DirectoryLayout, build_polygon_names
from ..dense.points import draw_points, is_point_table, locate_points, prepare_points_output, read_points
from ..dense.polygon_output import prepare_polygon_output
from ..dense.truth import resolve_truths
from ..dense.volume_profile import PROFILE_COLUMNS, PROFILE_FILE_NAME, update_profile
from ..dense.volume_reader import discover_model_inputs
from ..errors import Refused
from ..execution.session import DaskClient, open_session
from ..io.outputs import Output
from ..io.storage import PathLike, resolve_location
from ..io.tables import prepare_table_output, write_table
from ..models.detector import Detector
from ..models.image_model import Model
from ..models.pixel_model import MapModel
from ..models.registry import load_model
from ..models.sliding_window import SlidingWindow
from ..progress import log_info
from ..report.maps import create_map_report_output, write_map_report
from ..report.points import create_points_page_output, write_points_page

MAP_LAYOUT = DirectoryLayout("map", FRACTIONS_FILE_NAME, MapRecord, ("", ".confidence"))


def map_images(
    model: PathLike | MapModel | Model | Detector,
    images: Images,
    folder: PathLike,
    *,
    by: str | None = None,
    truth: PathLike | None = None,
    points: int | None = None,
    exif_orientation: str | None = None,
    confidence: bool = False,
    objects: bool = False,
    polygons: bool = False,
    resample: bool = True,
    all_pages: bool = False,
    thumbnails: bool = True,
    window: int | None = None,
    descriptors: Sequence[str] = (),
    root: PathLike | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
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
) -> Maps:
    """Write a map of each image to `folder`, with `fractions.csv` and `report.html`. Up-to-date maps are skipped.

    Parameters
    ----------
    model : a model from `train_map`; a model from `train`, whose window then slides over the images; a detector,
        whose classes are "good" and "defect"; or the file of one.
    images : a file, or a collection as `extract` takes it.
    folder : the output directory. It gets `a/b.png` for the image `a/b.jpg`, a tiled `.tif` for a TIFF or a
        slide, and `.ome.zarr` for OME-Zarr. A volume gets a label volume in its format, or NIfTI for DICOM and a TIFF
        stack for slices or a video, and rows in `profile.csv`.
    by : compare the fractions between the values of this column of a manifest, or else between subdirectories.
    truth : what to score the maps against and to correct the fractions by: annotations as `train_map` takes them, for
        some or all images; one annotation for all; or a table of labelled points.
    points : draw this many random pixels to be labelled, and write them to `points.csv` and `points.html`.
    exif_orientation : for the truth, as for `train_map`.
    resample : resample the images that state another pixel size than the model's.
    all_pages : map every slice of a stack, even if the model was trained with `page`.
    confidence : also write `a/b.confidence.png`, with the probability of each pixel's class in percent.
    objects : also write `objects.csv`, with the size, shape and position of each connected region of a class.
    polygons : also write those regions to `a/b.geojson`. Once either exists, later runs keep it up to date.
    thumbnails : show the images in the report.
    window, descriptors : for a model from `train`: the window's side, and custom descriptors as for `predict`.
    root, include, exclude, masks : as for `extract`.
    group_column, group_pattern : with `by`, what gives each image's specimen.
    range, page, channel, crop, mask_value, float_white : as for `extract`. They override the model's own.
    pixel_size, resolution : as for `extract`. Maps are written at `resolution`, and by default in their images' own
        pixels; a pyramid that is finer than the model is mapped at the model's pixel size.
    volumes : as for `extract`, for a 2-D model. A model that was trained on volumes needs none.
    timeout : as for `extract`, for each chunk of an image.
    client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

    Returns
    -------
    The area fractions with their intervals, the scores against any truth, and the images that failed.
    """
    groups = options.DiscoveryOptions, options.ClusterOptions, options.UpdateOptions
    discovery_options, cluster_options, update_options = options.parse_arguments(locals(), *groups)
    overrides = options.select_options(locals(), ReadOptions)
    model = model if isinstance(model, MapModel | Model | Detector) else load_model(model)
    overrides = overrides if resample else {"resolution": None} | overrides
    task, model_hashes, model_notes = _prepare_task(model, window, descriptors, overrides)
    task, notes = _apply_geometry_options(task, resample, all_pages, page)
    model_hashes = model_hashes if resample else [f"{model_hashes[0]} unscaled"]
    directory = OutputDirectory(resolve_location(folder), MAP_LAYOUT, model_hashes)
    discover = partial(discover_collection, images, discovery_options, infer_labels=False, needs_columns=bool(by))
    collection, read_options = discover_model_inputs(discover, task.read_options, task.slice_spacing)
    task = replace(task, read_options=read_options)
    collection = collection if isinstance(images, str | os.PathLike) else _drop_maps(collection)
    labelled_points = read_points(truth, task.legend) if truth and is_point_table(truth) else []
    annotations = None if labelled_points else truth
    collection, truths = match_annotations(collection, annotations, "truth", exif_orientation)
    directory = directory.add_volumes(collection)
    if collection.has_volumes and (polygons or points is not None or labelled_points):
        raise Refused(
            "Polygons and points are for 2-D maps, and these images are volumes. Measure their regions with "
            "--objects, or give a label volume as --truth."
        )
    truths, truth_notes = resolve_truths(collection, truths, task.legend, task.read_options)
    design = assign_treatments(collection.rows, by, discovery_options) if by else None
    table_path = directory.get_path(FRACTIONS_FILE_NAME)
    table = prepare_table_output(table_path, "a table of area fractions", [FRACTION_COLUMNS], [collection.manifest])
    report = create_map_report_output(directory.location)
    objects_table = _prepare_table(directory, collection, OBJECTS_FILE_NAME, "objects", OBJECT_COLUMNS, objects)
    profile_table = _prepare_table(
        directory, collection, PROFILE_FILE_NAME, "slices", PROFILE_COLUMNS, collection.has_volumes
    )
    polygon_names = _prepare_polygon_names(directory, collection, polygons)
    if points is not None:
        points_table = prepare_points_output(directory.location, points)
        points_page = create_points_page_output(directory.location)

    session_factory, timeout = partial(open_session, cluster_options, client), update_options.timeout
    summaries = [output for output in (table, report, objects_table, profile_table) if output]
    with directory.update_rasters(task, collection, summaries, session_factory, timeout, truths, confidence) as result:
        records, map_paths = result.records, result.raster_paths
        for record in records.values():
            update_profile(directory, record, task.legend)
        summary = FractionSummary(records, task.legend)
        notes += [*truth_notes, *iter_pixel_size_notes(records, task.pixel_size)]
        notes += iter_slice_spacing_notes(records, task.pixel_size, task.slice_spacing)
        located_points = None
        if truth and labelled_points:
            located_points, point_notes = locate_points(labelled_points, summary, map_paths, truth)
            notes += point_notes
        maps = summary.build_maps(
            TrainingErrors(model.fraction_errors, model.scores) if isinstance(model, MapModel) else TrainingErrors(),
            located_points,
            bool(annotations),
            folder=directory.location,
            computed=result.computed_count,
            kept=result.kept_count,
            failures=result.failures,
            notes=notes,
        )
        maps.comparison = design and compare_fractions(design, maps.fractions)
        write_table(table, maps.fractions)
        if profile_table:
            write_table(profile_table, maps.profile)
        measurer = ObjectMeasurer(directory, task.legend)
        _update_objects(measurer, result, polygon_names, bool(objects_table), polygons)
        distributions = measurer.write_table(objects_table, records) if objects_table else {}
        write_map_report(report, maps, records, task.legend, model_notes, thumbnails, distributions)
        if points is not None:
            sample = draw_points(summary, map_paths, points)
            write_table(points_table, sample)
            write_points_page(points_page, sample, collection, replace(task.read_options, resolution=None), task.legend)
            log_info(f"Label the points in {points_page.location} or {points_table.location}, for --truth.")
    return maps


def _prepare_table(
    directory: OutputDirectory[MapRecord],
    collection: Collection,
    name: str,
    subject: str,
    columns: list[str],
    is_requested: bool,
) -> Output | None:
    """Return the output for the table `name` if it `is_requested`, or if an earlier run's would be left out of date."""
    if is_requested or directory.has_file(name):
        with suppress(*() if is_requested else (Refused,)):  # a file of the user's stays as it is
            path = directory.get_path(name)
            return prepare_table_output(path, f"a table of {subject}", [columns], [collection.manifest])
    return None


def _prepare_polygon_names(
    directory: OutputDirectory[MapRecord], collection: Collection, is_requested: bool
) -> dict[str, str]:
    """Return the name of each image's polygons, by id. If they are requested, refuse to replace any other file."""
    image_ids = collection.rows["image"].tolist()
    names = build_polygon_names([map_name for map_name, *_ in MAP_LAYOUT.build_file_names(image_ids)])
    if is_requested:
        apply_to_paths(directory.location, prepare_polygon_output, list(map(directory.get_path, names)))
    return dict(zip(image_ids, names, strict=True))


def _update_objects(
    measurer: ObjectMeasurer,
    result: RunResult[MapRecord],
    polygon_names: dict[str, str],
    with_table: bool,
    with_polygons: bool,
) -> None:
    """Find the regions of each map that needs them: for the table, or for polygons that it gets now or had before."""
    for image, record in result.records.items():
        has_polygons = with_polygons or polygon_names[image] in result.old_companion_names
        if with_table or has_polygons:
            measurer.update_regions(record, polygon_names[image] if has_polygons else None)


def _prepare_task(
    model: MapModel | Model | Detector, window_size: int | None, trusted_paths: Sequence[str], overrides: dict[str, Any]
) -> tuple[ClassMapTask, list[str], list[str]]:
    """Return the task for any kind of `model`, the hashes that identify it, and sentences for the report."""
    hashes = model.compute_hashes()
    if isinstance(model, Model):
        predictor = SlidingWindow.from_model(model, window_size, trusted_paths)
        if predictor.pipeline.read_options.volumes:
            raise Refused("This model from train classifies whole volumes. To map a volume, use train-map.")
        read_options, legend = predictor.pipeline.read_options, Legend.from_names(model.classes)
        task = ClassMapTask(predictor, read_options, read_options.resolution_metres, legend=legend)
        size, hashes = predictor.window_size, [f"{model_hash} {predictor.window_size}" for model_hash in hashes]
        notes = [f"A window of {size} pixels was classified every {predictor.stride} pixels, by {model.features}."]
    elif window_size is not None:
        raise Refused("--window is for a model from train. One from train-map classifies each pixel.")
    elif isinstance(model, Detector):
        model.scorer.verify_weights()
        task = ClassMapTask(DefectMapper(model.scorer), model.read_options, model.pixel_size, legend=DEFECT_LEGEND)
        notes = ["A defect is where the anomaly score exceeds 1. For verdicts and heat maps, use detect."]
    else:
        model.segmenter.verify_weights()
        task = ClassMapTask(model.segmenter, model.read_options, model.pixel_size, legend=model.legend)
        notes = [f"In training, on held-out {model.held_out}: {model.scores}."] if model.scores else []
    task = task if isinstance(model, Model) else replace(task, slice_spacing=model.slice_spacing)
    read_options = ReadOptions.parse(task.read_options.to_dict() | overrides)
    read_options.get_bands()  # refuses --channel each
    return replace(task, read_options=read_options), hashes, notes


def _apply_geometry_options(
    task: ClassMapTask, resample: bool, all_pages: bool, page: int | None
) -> tuple[ClassMapTask, list[str]]:
    """Return `task` under these options of `map_images`, and a note if it maps one page that the user did not name."""
    task, notes = task if resample else replace(task, pixel_size=None), []
    if all_pages and page is not None:
        raise Refused("--page and --all-pages contradict each other. Pass one of them.")
    if all_pages:
        task = replace(task, read_options=replace(task.read_options, page=None))
    elif page is None and task.read_options.page is not None:
        notes.append(
            f"Only page {task.read_options.page} of a stack is mapped, as the model was trained with --page. "
            "For every slice, pass --all-pages."
        )
    return task, notes


def _drop_maps(collection: Collection) -> Collection:
    """Return `collection` without the maps that `discover_collection` keeps in an unlabelled list of paths."""
    sources = [source for source, _ in iter_sources(collection.root, collection.rows)]
    map_paths = find_maps(collection.root, [source.file for source in sources if source.size])
    rows = collection.rows.loc[[source.file not in map_paths for source in sources]]
    notes = [describe_skipped_maps("The list", map_paths, len(rows))] if map_paths else []
    return replace(collection, rows=rows, notes=collection.notes + notes)
