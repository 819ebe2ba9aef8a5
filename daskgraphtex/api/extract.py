"""`extract`: compute the features of a collection of images into a store."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from ..config.options import (
    EACH_BAND,
    Channel,
    ClusterOptions,
    Crop,
    DecimalMark,
    Device,
    DiscoveryOptions,
    Globs,
    Range,
    ReadOptions,
    SlurmOptions,
    UpdateOptions,
    parse_arguments,
)
from ..config.settings import Spec
from ..datasets.discovery import Images
from ..datasets.intensity import check_brightness, infer_volume_range
from ..descriptors.base import Descriptor, resolve_descriptors
from ..descriptors.gpu import Workload
from ..execution.session import ClusterSession, DaskClient, open_session
from ..features.partitions import estimate_pixel_counts, map_files
from ..formatting import format_count
from ..io.storage import PathLike, resolve_location
from ..progress import log_info
from ..store.extraction import options as stored_options
from ..store.extraction.execute import Extraction, execute_plan, finalize_extraction
from ..store.extraction.plan import plan_extraction
from ..store.reader import Store, read_header
from ..store.recovery import open_writer, repair_stale_writes


def extract(
    images: Images,
    store: PathLike,
    descriptors: Iterable[Spec | Descriptor] | Mapping[str, Descriptor] | str | Descriptor = ("micrograph",),
    *,
    root: PathLike | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    label_column: str | None = None,
    annotations: PathLike | None = None,
    group_column: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    no_groups: bool = False,
    tiles: str | tuple[int, int] | None = None,
    tile_size: int | None = None,
    masks: PathLike | None = None,
    regions: bool = False,
    problem: str | None = None,
    decimal: DecimalMark | None = None,
    range: Range | None = None,
    page: int | None = None,
    channel: Channel | None = None,
    crop: Crop | None = None,
    mask_value: int | str | None = None,
    float_white: float | None = None,
    pixel_size: str | None = None,
    resolution: str | None = None,
    volumes: bool | None = None,
    retry_failed: bool = False,
    replace: bool = False,
    drop_missing: bool = False,
    forget_reading: bool = False,
    timeout: float = 120.0,
    dry_run: bool = False,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> Extraction:
    """Compute the features of a collection of images into a store, skipping those that it already holds.

    Parameters
    ----------
    images : a directory, a zip, a manifest or a URL; a list of paths; or a DataFrame with a manifest's columns.
    store : a store, or a new or empty directory.
    descriptors : SPECs such as "micrograph:neurons=19+69" or descriptors; in a dict, by the names to store them under.
    root : the directory that a manifest's paths are relative to.
    include, exclude : use only, or skip, the images that match one of these globs.
    label_column, group_column : the manifest's columns that hold the labels and the groups.
    label_pattern, group_pattern : regular expressions that extract each label or group from the image's id.
    annotations : polygons that label the tiles, as a file or a directory of files named like the images.
    no_groups : ignore groups from subdirectories, a manifest or an earlier run.
    tiles, tile_size : make one row for each tile of a grid such as "4x4", or for each square of this side in pixels.
        Slides are cut into squares of 256 by default, and their tiles of bare glass are left out.
    masks : a directory of masks named like the images, or one mask for all.
    regions, mask_value : make one row for each value in an image's mask, or use only the pixels with this value.
    problem : the problem of an Outex test suite.
    decimal : "point" or "comma", the manifest's decimal mark. It decides whether 1.250 is 1.25 or 1250.
    range, float_white : the sample values of black and white, and the white level of floating-point images.
    page : the page of a stack to read, counting from 0.
    channel : one band to read as grey, three to read as red, green and blue, or "each" to describe bands separately.
    pixel_size : the pixel size of files that state none, such as "0.25um", or a voxel's as "4x4x50nm".
    resolution : the pixel size to resample each image to, such as "0.5um". By default, the coarsest in the collection.
    volumes : read each stack of pages, or directory of slices, as a volume. Files that declare a z axis need none.
    crop : the left, top, right and bottom of the box to read.
    retry_failed : retry every failed row.
    replace : recompute a descriptor that is stored with different settings.
    drop_missing : delete the features of files that are no longer in the collection.
    forget_reading : ignore the read options of earlier runs.
    timeout : the seconds after which an image fails. It is extended for large images.
    dry_run : log a summary of the collection, and stop.
    client : a Dask client. By default the current one; without one, this process or, for a large job, a local cluster.
    workers, scheduler, slurm : start this many local workers, join a scheduler, or start workers as Slurm jobs.
    wait : the seconds to wait for a worker.
    device : "cpu", "cuda", or by default "auto", which uses a GPU if that saves more than its start-up time.

    Returns
    -------
    The numbers of rows that were kept, computed and failed, and the reason for each failure.
    """
    discovery_options, read_options, update_options, cluster_options = parse_arguments(
        locals(), DiscoveryOptions, ReadOptions, UpdateOptions, ClusterOptions
    )
    resolved = resolve_descriptors(descriptors)
    with open_session(cluster_options, client) as session:
        return run_extraction(images, store, resolved, discovery_options, read_options, update_options, session)


def run_extraction(
    images: Images,
    store: PathLike,
    descriptors: dict[str, Descriptor],
    discovery_options: DiscoveryOptions,
    read_overrides: ReadOptions,
    options: UpdateOptions,
    session: ClusterSession,
) -> Extraction:
    """Run `extract` with validated options: discover, plan, execute and finalize."""
    start_time, location = time.monotonic(), resolve_location(store)
    existing = Store(location, header) if (header := read_header(location)) else None
    stored_names, file_mapper = header.descriptors if header else [], partial(map_files, session)
    options_by_name = stored_options.restore_read_options(existing, descriptors, read_overrides, options.forget_reading)
    read_options = next(iter(options_by_name.values()))
    if read_options.channel == EACH_BAND:  # the first band stands for all in discovery and in fingerprints
        read_options = replace(read_options, channel=0)
    if existing and not options.replace:
        descriptors = stored_options.restore_precision(existing, descriptors)
    session.descriptors = list(descriptors.values())
    session.gpus.warm_up([])  # refuses a missing GPU before any file is listed

    infer_resolution = stored_options.should_infer_resolution(existing, options)
    collection = stored_options.rediscover_collection(
        images, discovery_options, read_options, existing, file_mapper, infer_resolution
    )
    is_size_assumed = stored_options.is_pixel_size_assumed(existing, read_options, collection)
    read_options = replace(read_options, **collection.inferred_scale)
    options_by_name = {name: replace(item, **collection.inferred_scale) for name, item in options_by_name.items()}
    for descriptor in descriptors.values() if read_options.volumes else ():
        descriptor.check_volume_form()
    log_info(*collection.format_summary())
    if options.dry_run:
        return Extraction(len(collection.rows))
    added = [descriptor for name, descriptor in descriptors.items() if name not in stored_names]
    if gpu_candidates := [
        descriptor for descriptor in added if descriptor.gpu_modules and not read_options.volumes
    ]:  # else open no image yet
        pixel_counts = estimate_pixel_counts(collection, read_options)
        session.gpus.warm_up([Workload(descriptor, pixel_counts) for descriptor in gpu_candidates])
    is_first_range = read_options.volumes and not stored_names and not read_options.range
    needs_volume_range = is_first_range and any(descriptor.needs_brightness for descriptor in added)
    if needs_volume_range and (volume_range := infer_volume_range(collection, read_options)):
        log_info("  Volumes are read from {:g} to {:g}; --range changes that.".format(*volume_range))
        read_options = replace(read_options, range=volume_range)
        options_by_name = {name: replace(item, range=volume_range) for name, item in options_by_name.items()}
    recorded = stored_options.record_descriptors(descriptors, options_by_name, collection, is_size_assumed)
    needs_brightness = any(recorded[name].descriptor.needs_brightness for name in recorded.keys() - stored_names)
    if needs_brightness and read_options.range is None:
        check_brightness(collection, read_options)

    with open_writer(location) as writer:
        if row_count := repair_stale_writes(writer):
            log_info(f"  Recomputing {format_count(row_count, 'row')} with stale or damaged data.")
        plan = plan_extraction(writer, collection, recorded, read_options, options, file_mapper)
        log_info(*(f"  {note}" for note in plan.notes))
        totals = execute_plan(plan, writer, session, options.timeout)
        extraction = finalize_extraction(plan, writer, totals, time.monotonic() - start_time)
        notes = [] if read_options.resolution else stored_options.describe_mixed_pixel_sizes(writer)
    log_info(*extraction.lines(), *notes)
    return extraction
