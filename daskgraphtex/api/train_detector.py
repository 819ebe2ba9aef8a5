"""`train-detector`: a model that finds defects, from images that have none."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ..config.lengths import format_length
from ..config.options import Channel, Crop, Device, DiscoveryOptions, Globs, Range, ReadOptions, parse_arguments
from ..datasets.collection import iter_sources
from ..datasets.defects import select_good_rows
from ..datasets.discovery import discover_collection
from ..datasets.intensity import enable_band_scaling
from ..dense.anomaly.training import train_scorer
from ..dense.anomaly.training_set import GoodImageSet
from ..dense.label_survey import TrainingExample, build_slice_example, read_example_header
from ..dense.volume_examples import VolumeInput, compute_median_spacing, release_volumes, select_even_slices
from ..dense.volume_reader import infer_volumes, list_inputs
from ..descriptors.backbone import Backbone
from ..descriptors.base import ImageLike
from ..descriptors.gpu import Workload, parse_device, select_local_gpu
from ..descriptors.networks.model import resolve_weights_path
from ..descriptors.networks.patches import WINDOW_STRIDE, PatchFeatures
from ..errors import Refused
from ..features.partitions import format_failure_reason
from ..formatting import escape_control_characters, format_count, format_list
from ..images.resampling import is_same_size
from ..images.source import ImageSource, compute_content_hash, map_in_threads
from ..io.storage import PathLike, resolve_location
from ..models.detector import Detector
from ..models.file import prepare_model_output
from ..progress import log_info

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
MAX_PATCH_FEATURE_COUNT = 192
MAX_SLICE_COUNT, MAX_SLICE_PIXELS = 384, 24 * 2**20  # of all training volumes
log = logging.getLogger("daskgraphtex")


@release_volumes()
def train_detector(
    images: ImageLike | Iterable[ImageLike] | pd.DataFrame,
    model: PathLike | None = None,
    *,
    false_alarm_rate: float = 0.01,
    backbone: bool | str | None = None,
    weights: PathLike | None = None,
    root: PathLike | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    no_groups: bool = False,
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
) -> Detector:
    """Train an anomaly detector on good images, and save it if `model` is given.

    Parameters
    ----------
    images : a directory, a manifest or a list of files; or arrays or Pillow images. Of a collection it takes the
        training split, without the images whose label or mask marks a defect.
    model : the file to save it to.
    false_alarm_rate : the fraction of new good images that may score above 1, up to 0.5.
    backbone, weights : True for DINOv2-S or a timm model, whose patch features to add; and a local file of its weights.
    root, include, exclude, label_column, group_column, label_pattern, group_pattern, no_groups, masks : as for
        `extract`. Groups are held out whole when the threshold is set.
    range, page, channel, crop, mask_value, float_white : as for `extract`. The model applies them to new images too.
    pixel_size, resolution : as for `extract`. Mixed pixel sizes are read at one resolution, which the model stores.
    volumes : as for `extract`. It also makes an array of (z, y, x) one volume, and no stack of images.
    device : where a backbone runs, as for `extract`.

    Returns
    -------
    The detector. Its `outliers` name the images that look defective, which it was not trained on.

    Examples
    --------
    >>> *good_images, image = np.random.default_rng(0).normal(128, 10, (9, 96, 96)).astype(np.uint8)
    >>> detector = train_detector(good_images)
    >>> detector.score(image) > 1
    False
    >>> image[40:43, 20:70] = 200
    >>> detector.score(image) > 1
    True
    """
    discovery_options, read_options = parse_arguments(locals(), DiscoveryOptions, ReadOptions)
    requested_device = parse_device(device)
    if not isinstance(false_alarm_rate, Real) or not 0 < false_alarm_rate <= 0.5:
        raise Refused(f"--false-alarm-rate should be above 0 and at most 0.5, such as 0.01; not {false_alarm_rate!r}.")
    if model:
        prepare_model_output(model)
    weights, create_backbone = resolve_location(weights) if weights else None, None
    if backbone:
        network_name = backbone if isinstance(backbone, str) else DEFAULT_BACKBONE
        resolve_weights_path(network_name, weights)
        create_backbone = partial(_create_backbone, network_name, weights, requested_device)
    elif weights:
        raise Refused("--weights needs a backbone. Name it with --backbone.")

    good_images, notes, read_options = _list_good_images(images, discovery_options, read_options)
    log_info(*notes)
    sources = [good_image.image for good_image in good_images if isinstance(good_image.image, ImageSource)]
    examples, slice_spacing = good_images, None
    if read_options.volumes:
        examples, model_pixel_size = _split_volumes(good_images, read_options, notes)
        slice_spacing = compute_median_spacing([example.image for example in examples], model_pixel_size)
    else:
        read_options, model_pixel_size = _choose_scale(good_images, enable_band_scaling(sources, read_options))
    with threadpool_limits(1, "blas"):  # these products are small, and threads would change their last bits
        data = GoodImageSet.from_images(examples, read_options, create_backbone, model_pixel_size, slice_spacing)
        scorer, scores, outliers, group_count = train_scorer(data, false_alarm_rate)
    image_count = len(data.names) - len(outliers)
    if slice_spacing:
        image_count = len({example.image.volume for example in examples})
    detector = Detector(float(false_alarm_rate), image_count, group_count, outliers, [], scores, scorer, read_options)
    warnings = [*data.notes, *_iter_warnings(detector)]
    for warning in warnings:
        log.warning("%s", escape_control_characters(warning))
    detector = replace(detector, notes=notes + warnings, pixel_size=model_pixel_size, slice_spacing=slice_spacing)
    hashes = map_in_threads(compute_content_hash, [source._replace(mask="") for source in sources])
    detector = replace(detector, training_hashes=sorted({*hashes} - {""}))
    if model:
        detector.save(model)
    return detector


def _iter_warnings(detector: Detector) -> Iterator[str]:
    if outliers := detector.outliers:
        count = format_count(len(outliers), "image looks", "images look")
        yield f"{count} defective, and the detector was trained on the others: {format_list(outliers, 20)}."
    if detector.false_alarm_rate < detector.supported_rate:
        yield (
            f"{format_count(detector.group_count, 'independent good example')} can confirm a false-alarm rate of "
            f"{detector.supported_rate:.1%} at best. The threshold for {100 * detector.false_alarm_rate:g}% is "
            f"extrapolated; confirming it takes {math.ceil(1 / detector.false_alarm_rate) - 1}."
        )


def _split_volumes(
    volumes: Sequence[TrainingExample], options: ReadOptions, notes: list[str]
) -> tuple[list[TrainingExample], float | None]:
    """Return evenly spaced slices of `volumes`, and their pixel size in metres. Add unreadable volumes to `notes`."""
    slices, quotas = list[TrainingExample](), (MAX_SLICE_COUNT // len(volumes), MAX_SLICE_PIXELS // len(volumes))
    for volume in volumes:
        try:
            items = select_even_slices(VolumeInput(volume.image, options), *quotas)
        except Refused:
            raise
        except Exception as error:  # each decoder has its own errors
            notes.append(f"Skipped {volume.name} ({format_failure_reason(error)}).")
            log.warning("%s", escape_control_characters(notes[-1]))
        else:
            slices += [build_slice_example(volume, item) for item in items]
    if not slices:
        raise Refused(f"No volume can be trained on. {notes[-1]}")
    sizes = [example.image.header.slice_header.pixel_size for example in slices]
    if not all(sizes):
        return slices, None
    return slices, options.resolution_metres or float(np.median([size.side for size in sizes]))


def _choose_scale(images: Sequence[TrainingExample], options: ReadOptions) -> tuple[ReadOptions, float | None]:
    """Return options that read `images` at one resolution, and that pixel size in metres if all of them have it.

    Mixed sizes are read at their upper quartile, since an enlarged image lacks the finest texture and looks anomalous.
    """
    if options.resolution:
        return options, options.resolution_metres

    def read_pixel_sides(image: TrainingExample) -> tuple[float, ...]:
        with suppress(Exception):  # training notes each unreadable file
            return read_example_header(image, options).pixel_size or (0, 0)
        return ()

    with ThreadPoolExecutor(8) as executor:
        sides = [side for size in executor.map(read_pixel_sides, images, buffersize=4096) for side in size]
    if not (known_sides := list(filter(None, sides))):
        return options, None
    if is_same_size(min(known_sides), max(known_sides)):
        return options, float(np.median(sides)) if all(sides) else None
    resolution = format_length(float(np.quantile(known_sides, 0.75, method="higher")))
    log_info(f"The images have different pixel sizes, and are read at {resolution}. --resolution sets another.")
    options = replace(options, resolution=resolution, pixel_size=options.pixel_size if all(sides) else resolution)
    return options, options.resolution_metres


def _create_backbone(name: str, weights: str | None, device: Device | None, pixel_count: int) -> PatchFeatures:
    """Return the patch features of the network `name`, on a GPU if `pixel_count` working pixels justify one.

    They are projected at random, since a defect lies mostly outside the principal components of good images.
    """
    gpu_client = select_local_gpu(Workload(Backbone(name), 0, pixel_count / WINDOW_STRIDE**2), device)
    features = PatchFeatures.fit(
        name, weights, [np.zeros((1, 64, 64), np.float32)], gpu_client
    )  # for its hash and width
    channel_count = features.projection.shape[1]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(channel_count, MAX_PATCH_FEATURE_COUNT)))[0]
    return replace(features, projection=np.ascontiguousarray(axes.T, np.float32), feature_cache=None)


def _list_good_images(
    images: Any, options: DiscoveryOptions, read_options: ReadOptions
) -> tuple[list[TrainingExample], list[str], ReadOptions]:
    """Return the good images, notes on those left out, and `read_options` with `volumes` if they declare a z axis."""
    if not isinstance(images, str | os.PathLike | pd.DataFrame):
        if not (images := list_inputs(images, read_options)):
            raise Refused("There are no images to train on. Give some good images.")
        if not all(isinstance(image, str | os.PathLike) for image in images):
            if options.spec() != DiscoveryOptions().spec():
                raise Refused("Options for a collection's files do not apply here. For a mask, pass masked arrays.")
            examples = [
                TrainingExample(os.fspath(image), ImageSource(resolve_location(image)))
                if isinstance(image, str | os.PathLike)
                else TrainingExample(f"image {index}", image)
                for index, image in enumerate(images)
            ]
            return examples, [], infer_volumes(images, read_options)
    collection = discover_collection(images, options, read_options, infer_volumes=True)
    read_options = replace(read_options, volumes=collection.has_volumes or None)
    rows, notes = select_good_rows(collection, images)
    sources = (source for source, _ in iter_sources(collection.root, rows))
    columns = zip(rows["image"], sources, rows["group"], strict=True)
    return [TrainingExample(name, source, group=group) for name, source, group in columns], notes, read_options
