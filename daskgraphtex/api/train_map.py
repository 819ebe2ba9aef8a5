"""`train-map`: a model that classifies pixels, from images and their annotations."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from threadpoolctl import threadpool_limits

from ..config.options import Channel, Crop, Device, DiscoveryOptions, Globs, Range, ReadOptions, parse_arguments
from ..datasets.collection import iter_sources
from ..datasets.discovery import discover_collection
from ..datasets.intensity import enable_band_scaling
from ..dense.annotations import check_orientation, is_single_file, locate_annotation, match_annotations, parse_label
from ..dense.annotations.matching import can_annotate_several
from ..dense.label_survey import TrainingExample
from ..dense.measurement import MapScores
from ..dense.training import ANY_CLASS_GAP, SAME_CLASS_GAP, compute_slice_gap, train_segmenter
from ..dense.training_set import TrainingSet
from ..dense.volume_examples import release_volumes
from ..dense.volume_reader import infer_volumes, list_inputs
from ..descriptors.backbone import Backbone
from ..descriptors.base import ImageLike
from ..descriptors.gpu import Workload, parse_device, select_local_gpu
from ..descriptors.networks.model import resolve_weights_path
from ..descriptors.networks.patches import WINDOW_STRIDE, PatchFeatures
from ..errors import Refused
from ..formatting import format_count, format_list
from ..images.polygons.files import is_polygon_file
from ..images.source import ImageSource
from ..io.storage import PathLike, resolve_location
from ..models.file import prepare_model_output
from ..models.pixel_model import MapModel

log = logging.getLogger("daskgraphtex")


def train_map(
    images: ImageLike | Sequence[ImageLike],
    paintings: ImageLike | Sequence[ImageLike],
    model: PathLike | None = None,
    *,
    unpainted: int | str | None = "auto",
    exif_orientation: str | None = None,
    names: Mapping[Any, str] | None = None,
    backbone: str | None = None,
    weights: PathLike | None = None,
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
    device: Device = "auto",
) -> MapModel:
    """Train a pixel classifier on annotated images, and save it if `model` is given.

    Parameters
    ----------
    images : a file, a directory or a manifest; an array or a Pillow image; or a list of those and of files.
    paintings : an annotation for each image, with strokes or full labels; or a directory or zip archive of them, as
        an annotation tool exports it. It is a label image, or a file of polygons: GeoJSON, LabelMe, COCO or ImageJ's.
    model : the file to save it to.
    unpainted : the value, or a colour such as "#ffffff", of pixels that are not annotated; None if all are.
        With "auto", the annotations and their images decide.
    exif_orientation : "displayed" or "stored": whether the annotation tool applied the images' EXIF orientation.
        It is needed only if both fit.
    names : the names of the classes by value or colour, such as {1: "ferrite", 2: "pearlite"}.
    backbone, weights : a timm model whose patch features to add, and a local file of its weights.
    root, include, exclude, group_column, group_pattern, masks : as for `extract`. Groups are held out whole.
    range, page, channel, crop, mask_value, float_white : as for `extract`. The model applies them to new images too.
    pixel_size, resolution : as for `extract`. The model stores them. Annotations are in the files' own pixels.
    volumes : as for `extract`. It also makes an array of (z, y, x) one volume, and no stack of images.
    device : where a backbone runs, as for `extract`.

    Returns
    -------
    The model, with its accuracy and IoU on held-out images, volumes or distant slices, or else on held-out strokes.

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(128, [[10] * 64 + [30] * 64], (64, 128)).astype(np.uint8)
    >>> annotation = np.zeros_like(image)
    >>> annotation[8:56, 16:32], annotation[8:56, 96:112] = 1, 2
    >>> train_map(image, annotation).map(image).values[0, [0, -1]].tolist()
    [1, 2]
    """
    discovery_options, read_options = parse_arguments(locals(), DiscoveryOptions, ReadOptions)
    requested_device = parse_device(device)
    check_orientation(exif_orientation)
    ignore_label = _parse_unpainted(unpainted)
    names_by_label = {parse_label(label, "--name"): str(name) for label, name in (names or {}).items()}
    if model:
        prepare_model_output(model)
    weights = resolve_location(weights) if weights else None
    if backbone:
        resolve_weights_path(backbone, weights)
    elif weights:
        raise Refused("--weights needs a backbone. Name it with --backbone.")

    notes, patch_features = list[str](), None
    examples, skipped_ids, read_options = _list_examples(
        images, paintings, discovery_options, read_options, exif_orientation
    )
    if skipped_ids:
        count = format_count(len(skipped_ids), "image")
        _add_notes(notes, [f"Skipped {count} with no annotation: {format_list(skipped_ids)}."])
    sources = [example.image for example in examples if isinstance(example.image, ImageSource)]
    read_options = enable_band_scaling(sources, read_options)
    with release_volumes():
        data = TrainingSet.from_examples(examples, read_options, ignore_label, names_by_label)
    _add_notes(notes, data.notes)
    if backbone:
        window_count = sum(patch.classes.size for patch in data.patches) / WINDOW_STRIDE**2
        gpu_client = select_local_gpu(Workload(Backbone(backbone), 0, window_count), requested_device)
        patch_features = PatchFeatures.fit(backbone, weights, [patch.planes for patch in data.patches], gpu_client)
    with threadpool_limits(1, "blas"):  # these products are small, and threads would change their last bits
        segmenter, held_out, scores, fraction_errors = train_segmenter(data, patch_features)
    _add_notes(notes, _check_scores(scores, data.canvas_warning, data.slice_spacing))
    if patch_features:
        segmenter = replace(segmenter, backbone=replace(patch_features, feature_cache=None, gpu_client=None))
    map_model = MapModel(
        scores,
        held_out,
        notes,
        data.legend,
        segmenter,
        read_options,
        data.pixel_size,
        fraction_errors,
        data.slice_spacing,
    )
    if model:
        map_model.save(model)
    return map_model


def _parse_unpainted(unpainted: int | str | None) -> int | Literal["auto"] | None:
    if (text := str(unpainted).lower()) == "auto":
        return "auto"
    return None if text == "none" else parse_label(unpainted, "--unpainted")


def _add_notes(notes: list[str], warnings: Iterable[str]) -> None:
    """Log each of `warnings` that is not yet in `notes`, and append it."""
    for warning in warnings:
        if warning not in notes:
            log.warning("%s", warning)
            notes.append(warning)


def _check_scores(scores: MapScores | None, canvas_warning: str, slice_spacing: float | None) -> Iterator[str]:
    """Yield warnings about poor or missing `scores`. Refuse a model that a blank canvas has ruined as a class.

    A class's frequency alone cannot show that, since a true background around cracks is as common as a canvas.
    """
    if scores and canvas_warning and scores.accuracy < scores.chance / 2:
        raise Refused(f"The model is far worse than the majority baseline, with {scores}. {canvas_warning}")
    if canvas_warning and (not scores or scores.accuracy <= scores.chance or scores.mean_iou < 0.5):
        yield canvas_warning
    elif scores and scores.accuracy <= scores.chance:
        yield "The model is no better than the majority baseline. Annotate more, with one texture for each value."
    remedy = f"Add another stroke of each, at least {SAME_CLASS_GAP + ANY_CLASS_GAP} pixels away, or another image."
    if slice_spacing:
        remedy = f"Annotate each on another slice, at least {compute_slice_gap(slice_spacing)} slices away."
    if not scores:
        yield f"Held-out accuracy and IoU were not measured, as each class's strokes are too close together. {remedy}"
    elif untested_names := [name for name, iou in scores.iou.items() if iou is None]:
        yield f"Not tested, as too little is annotated to hold any out: {format_list(untested_names, 20)}. {remedy}"


def _list_examples(
    images: Any, annotations: Any, options: DiscoveryOptions, read_options: ReadOptions, orientation: str | None
) -> tuple[list[TrainingExample], list[str], ReadOptions]:
    """Pair images with annotations, by name in a collection and otherwise by position.

    Also return those with none, and `read_options` with `volumes` if the images declare a z axis.
    """
    is_collection = isinstance(images, str | os.PathLike) or hasattr(images, "columns")
    is_path = isinstance(annotations, str | os.PathLike)
    if is_path and isinstance(images, list | tuple) and is_polygon_file(resolve_location(annotations)):
        is_collection = all(isinstance(image, str | os.PathLike) for image in images)  # as for one COCO file
    if not is_path or (not is_collection and is_single_file(annotations)):
        read_options = infer_volumes(images := list_inputs(images, read_options), read_options)
        annotations = list_inputs(annotations, read_options)
        if len(images) != len(annotations) or not images:
            raise Refused(f"Give an annotation for each image, not {len(annotations)} for {len(images)}.")
        if options.spec() != DiscoveryOptions().spec():
            raise Refused("Options for a collection's files do not apply here. For a mask, pass a NumPy masked array.")
        pairs = enumerate(zip(images, annotations, strict=True))
        return [_build_example(index, *pair, orientation) for index, pair in pairs], [], read_options
    collection = discover_collection(
        images, options, read_options, infer_labels=bool(options.group_pattern), infer_volumes=True
    )
    read_options = replace(read_options, volumes=collection.has_volumes or None)
    collection, files = match_annotations(collection, annotations, "annotation", orientation)
    matched_files = [file for file in files if file]
    is_single = all(file.rasters == (resolve_location(annotations),) for file in matched_files)
    if len(matched_files) > 1 and is_single and not can_annotate_several(matched_files[0]):
        raise Refused(f"{annotations} is one annotation, and there are {len(files)} images. Give a directory of them.")
    rows, sources = collection.rows, (source for source, _ in iter_sources(collection.root, collection.rows))
    examples = list(map(TrainingExample, rows["image"], sources, files, rows["group"], strict=True))
    skipped_ids = [example.name for example in examples if not example.annotation]
    return [example for example in examples if example.annotation], skipped_ids, read_options


def _build_example(index: int, image: Any, annotation: Any, orientation: str | None) -> TrainingExample:
    """Return the example at `index` of two lists, whose items may be paths."""
    location = resolve_location(image) if isinstance(image, str | os.PathLike) else ""
    if isinstance(annotation, str | os.PathLike):
        annotation = locate_annotation(annotation, orientation, location)
    if location:
        return TrainingExample(os.fspath(image), ImageSource(location), annotation)
    return TrainingExample(f"image {index}", image, annotation)
