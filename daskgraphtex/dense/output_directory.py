"""Bringing the output directory of `map` or `detect` up to date: planning a run, and writing its results."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any, NamedTuple, Self

from .. import __version__
from ..datasets import listing
from ..datasets.collection import Collection, iter_sources, sample_indices
from ..errors import BadImage, Refused
from ..execution.session import ClusterSession
from ..formatting import format_count, format_list
from ..images.image import SIGNATURE_BYTES
from ..images.source import attach_sidecars, is_map_header
from ..io.outputs import Output, OutputConflictError
from ..io.storage import is_url, open_atomic, translate_storage_errors
from ..progress import log_info, track_progress
from ..store.storage import LeaseToken, acquire_lease
from .annotations import AnnotationSource
from .chunk_store import ChunkStore, remove_directory
from .file_inference import ChunkTask, MapInput, MapResults, RasterSaver, map_files
from .measurement import RasterRecord
from .ome_zarr_output import ZARR_EXTENSION, ZarrOutput
from .output_layout import RASTER_EXTENSIONS
from .output_records import PENDING_HASH, RECORD_DIRECTORY, RecordedFiles
from .volume_output import select_volume_extension
lazy from ..images.readers.georaster import encode_png_sidecars

log = logging.getLogger("daskgraphtex")
MAX_PREVIEWS, MAX_LOGGED_FAILURES, IO_THREAD_COUNT = 40, 20, 8
MIN_PYRAMID_SIDE = 4096  # in the pixels of the image's file
CHUNKS_EXTENSION = ".chunks"


class AllImagesFailedError(Refused):
    """No image of a run has a result."""


class PlannedMap[Record](NamedTuple):
    """What a run does for one image."""

    inputs: list[MapInput]  # one for each slice of a stack, and otherwise one; none if the map is up to date
    file_names: tuple[str, ...]  # of the first layer, and perhaps of the others
    old_companion_names: list[str]  # the world files, polygons and such that an earlier run wrote for those
    outputs: list[Output | ZarrOutput]  # for those names; empty if the map is up to date
    input_hash: str
    current_record: Record | None  # if the map is up to date
    replaces_other_model: bool  # whether an existing map of this name may be another model's
    has_same_inputs: bool  # whether an existing record was made from this model and these inputs


class RunResult[Record](NamedTuple):
    """The state of an output directory after a run. The dictionaries are by image id."""

    records: dict[str, Record]  # of the images that succeeded, in the collection's order
    raster_paths: dict[str, str]  # of their first layers
    failures: dict[str, str]
    computed_count: int
    kept_count: int
    old_companion_names: set[str]  # as in `PlannedMap`. Those of a map that was computed again are deleted


@dataclass(frozen=True)
class OutputDirectory[Record: RasterRecord](RecordedFiles[Record]):
    """A directory of the maps or heat maps of one model."""

    model_hashes: list[str]  # any of these identifies this run's model; new records get the first

    def __post_init__(self) -> None:
        if os.path.isfile(self.location):
            raise Refused(f"{self.location} is a file. Name a directory for the maps.")

    def add_volumes(self, collection: Collection) -> Self:
        """Return this directory with a layout that names the rasters of `collection`, if that has volumes."""
        if not collection.has_volumes:
            return self
        sources = (source for source, _ in iter_sources(collection.root, collection.rows))
        pairs = zip(collection.rows["image"], sources, strict=True)
        extensions = {image: select_volume_extension(source.file) for image, source in pairs}
        return replace(self, layout=replace(self.layout, volume_extensions=extensions))

    @contextmanager
    def update_rasters(
        self,
        task: ChunkTask[Any, Record],
        collection: Collection,
        summaries: list[Output],
        open_session: Callable[[], AbstractContextManager[ClusterSession]],
        timeout: float,
        truths: list[AnnotationSource | None] | None = None,
        with_all_layers: bool = False,
    ) -> Iterator[RunResult[Record]]:
        """Run `task` on the images whose rasters are out of date, and yield the results of all of `collection`.

        The directory's lease is held until the block ends, so that the caller can write the files in `summaries`.
        """
        truths = truths or [None] * len(collection.rows)
        self._check_outputs(collection, truths, with_all_layers)
        with acquire_lease(self.get_path(RECORD_DIRECTORY)) as lease:
            plan = self._plan_maps(collection, truths, task, with_all_layers, lease)
            pending = {image: planned for image, planned in plan.items() if not planned.current_record}
            heading = f"Found {format_count(len(plan), 'image')} in {collection.root}; {len(pending)} to map."
            log_info(heading, *(f"  {note}" for note in collection.notes))
            inputs = {image: planned.inputs for image, planned in pending.items()}
            with open_session() as session, closing(map_files(task, inputs, session, collection, timeout)) as results:
                new_records, failures = self._write_maps(pending, results, lease, summaries)

            for image, reason in islice(failures.items(), MAX_LOGGED_FAILURES):
                if len(failures) == len(plan):
                    cause = "No image could be mapped, so no earlier map was replaced"
                    raise AllImagesFailedError(f"{cause}. {image}: {reason}.")
                log.warning("Failed: %s: %s", image, reason)
            lease.check_valid()
            self._remove_maps(pending[image] for image in failures)
            image_ids = [image for image in plan if image not in failures]
            records = {image: plan[image].current_record or new_records[image] for image in image_ids}
            paths = {image: self.get_path(plan[image].file_names[0]) for image in image_ids}
            old_names = {name for planned in plan.values() for name in planned.old_companion_names}
            yield RunResult(records, paths, failures, len(new_records), len(plan) - len(pending), old_names)

    def _check_outputs(
        self, collection: Collection, truths: list[AnnotationSource | None], with_all_layers: bool
    ) -> None:
        """Refuse if a map would replace an input, or any other file that is not a map. Nothing is written."""
        image_ids, sources = collection.rows["image"].tolist(), iter_sources(collection.root, collection.rows)
        truth_paths = (path for truth in truths if truth for path in truth.files)
        input_paths = _resolve_links(
            [*truth_paths, *(path for source, _ in sources for path in (source.file, source.mask))]
        )

        def check_image(image_id: str, names: tuple[str, ...]) -> None:
            if _resolve_links(map(self.get_path, names)) & input_paths:
                raise Refused(f"The map of {image_id} would overwrite an input. Name another directory.")
            self._prepare_outputs(names if with_all_layers else names[:1])

        with ThreadPoolExecutor(IO_THREAD_COUNT) as threads:
            list(threads.map(check_image, image_ids, self.layout.build_file_names(image_ids)))

    def _plan_maps(
        self,
        collection: Collection,
        truths: list[AnnotationSource | None],
        task: ChunkTask[Any, Record],
        with_all_layers: bool,
        lease: LeaseToken,
    ) -> dict[str, PlannedMap[Record]]:
        """Plan each image, by id, without changing anything. Refuse if maps of several models would result."""
        image_ids = collection.rows["image"].tolist()
        with translate_storage_errors(collection.root):
            sources = attach_sidecars([source for source, _ in iter_sources(collection.root, collection.rows)])
        file_names = self.layout.build_file_names(image_ids)
        preview_indices = {*sample_indices(len(image_ids), MAX_PREVIEWS)}
        versions = collection.rows[["bytes", "modified", "_stamp"]].to_numpy().tolist()

        def plan_map(index: int) -> PlannedMap[Record]:
            (map_name, *optional_names), source, truth = file_names[index], sources[index], truths[index]
            if record := self.read_verified_record(map_name):
                has_all_layers = any(name in record.file_hashes for name in optional_names)
                is_other_model = record.model_hash not in self.model_hashes
            else:
                has_all_layers = any(listing.is_map_file(self.get_path(name)) for name in optional_names)
                is_other_model = self.has_file(map_name)
            # An existing optional layer is rewritten with its map, or it could be another model's.
            names = file_names[index] if with_all_layers or has_all_layers else (map_name,)
            truth_version = (truth, [*map(listing.stat_file, truth.files)]) if truth else ""
            # Records hold the hash of this text, so any change to it makes all existing maps out of date.
            inputs = task.read_options.spec(), (source.file, source.mask), versions[index], truth_version
            sidecar_versions = [(path, listing.stat_file(path)) for _, path in source.sidecars or ()]
            texts = (ascii((model, *inputs, *sidecar_versions)) for model in self.model_hashes)
            hashes = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
            old_names = [
                name for name in (record.file_hashes if record else ()) if not name.endswith(RASTER_EXTENSIONS)
            ]
            has_same_inputs = record is not None and record.input_hash in hashes
            slices, outputs = [], []
            if not (record and has_same_inputs and record.is_complete and {*names} <= record.file_hashes.keys()):
                record, outputs, with_preview = None, self._prepare_outputs(names), index in preview_indices
                map_input = MapInput(image_ids[index], source, truth, len(names) > 1, with_preview)
                slices = self._attach_chunk_store(task.list_slices(map_input), map_name, hashes[0], lease)
            return PlannedMap(slices, names, old_names, outputs, hashes[0], record, is_other_model, has_same_inputs)

        with ThreadPoolExecutor(IO_THREAD_COUNT) as threads:
            plan = list(threads.map(plan_map, range(len(image_ids))))
        if foreign_names := self._find_maps_of_other_models(plan):
            raise Refused(
                f"{self.location} holds {format_count(len(foreign_names), 'file')} that this run would not replace, "
                f"and that another model may have written: {format_list(foreign_names)}. Map their images too, move "
                "them away, or name another directory."
            )
        return dict(zip(image_ids, plan, strict=True))

    def _attach_chunk_store(
        self, slices: list[MapInput], map_name: str, input_hash: str, lease: LeaseToken
    ) -> list[MapInput]:
        """Return the `slices` of an image with a store for their chunks, if its map is to be a pyramid."""
        map_input, geometry = slices[0], slices[0].geometry
        file_side = max(side * scale for side, scale in zip(geometry.shape, geometry.file_scale, strict=True))
        is_large_tiff = map_name.endswith(".tif") and file_side >= MIN_PYRAMID_SIDE
        if map_input.volume or not (map_name.endswith(ZARR_EXTENSION) or is_large_tiff):
            return slices
        inputs = ascii((__version__, input_hash, map_input.with_all_layers, any(item.with_preview for item in slices)))
        directory = self.get_path(self.get_private_name(map_name, CHUNKS_EXTENSION))
        store = ChunkStore(f"{directory}/{hashlib.sha256(inputs.encode()).hexdigest()[:32]}", lease)
        return [item._replace(chunk_store=store) for item in slices]

    def _write_maps(
        self,
        plan: Mapping[str, PlannedMap[Record]],
        results: MapResults[Record],
        lease: LeaseToken,
        summaries: list[Output],
    ) -> tuple[dict[str, Record], dict[str, str]]:
        """Write `results` as they arrive, while `lease` is valid. Return the records and the failures, by image.

        Another model's maps, and with them the files in `summaries`, are deleted once the first new map is written. So
        an interrupted run mixes no models, and a model that maps nothing deletes nothing.
        """
        records, failures = dict[str, Record](), dict[str, str]()
        outdated_ids = [image_id for image_id, planned in plan.items() if planned.replaces_other_model]
        with track_progress(len(plan)) as advance:
            for image_id, result in results:
                if isinstance(result, BadImage):
                    failures[image_id] = str(result)
                else:
                    lease.check_valid()
                    try:
                        records[image_id] = self._write_map(plan[image_id], *result)
                    except OutputConflictError as error:
                        failures[image_id] = str(error)
                if records and outdated_ids:
                    for summary in summaries:
                        summary.remove()
                    self._remove_maps(plan[other_id] for other_id in outdated_ids if other_id != image_id)
                    outdated_ids.clear()
                advance(1)
        return records, failures

    def _remove_maps(self, plan: Iterable[PlannedMap[Record]]) -> None:
        """Delete the existing files and record of each image in `plan`. A locked file stays, with its record."""
        for planned in plan:
            if all([output.remove() for output in planned.outputs]):  # noqa: C419 - a list, so that every one is tried
                for name in planned.old_companion_names:
                    self.remove_file(name)
                self.remove_file(self.get_private_name(planned.file_names[0]))

    def _write_map(self, planned: PlannedMap[Record], savers: list[RasterSaver], record: Record) -> Record:
        # After an interruption, this record still lists the files, and says that their model is unknown.
        sidecars, header = _build_sidecars(planned), planned.inputs[0].header
        pending_hashes = dict.fromkeys([*planned.file_names, *planned.old_companion_names, *sidecars], PENDING_HASH)
        self.write_record(self.layout.record_class(file_hashes=pending_hashes, model_hash=PENDING_HASH))
        for save_raster, output in zip(savers, planned.outputs, strict=False):
            save_raster(output, header)
        for name in {*planned.old_companion_names} - sidecars.keys():
            self.remove_file(name)
        for name, content in sidecars.items():
            with open_atomic(self.get_path(name)) as file:
                file.write(content)
        record.input_hash, record.model_hash = planned.input_hash, self.model_hashes[0]
        record.file_hashes = {name: self.hash_file(name) for name in (*planned.file_names, *sidecars)}
        record.pages = [map_input.pages[0] for map_input in planned.inputs if map_input.pages]
        record.geometry = planned.inputs[0].geometry
        self.write_record(record)
        if planned.inputs[0].chunk_store:
            remove_directory(self.get_path(self.get_private_name(planned.file_names[0], CHUNKS_EXTENSION)))
        return record

    def _find_maps_of_other_models(self, plan: list[PlannedMap[Record]]) -> list[str]:
        """Return the files that are outside `plan`, and are not known to come from this run's model.

        A record of version 0.2.0 names no model. It counts as this model's if one in `plan` has the same inputs.
        """
        record_names = self.list_record_names()
        if not record_names and self.has_file(self.layout.table_name):  # copied without its hidden files
            planned_names = {name for planned in plan for name in planned.file_names}
            return sorted({*listing.list_files(self.location).maps} - planned_names)
        accepted_hashes = [*self.model_hashes, ""] if any(item.has_same_inputs for item in plan) else self.model_hashes

        def list_foreign_files(record_name: str) -> list[str]:
            record = self.read_record(record_name)
            return list(record.file_hashes) if record and record.model_hash not in accepted_hashes else []

        other_names = list(record_names - {self.get_private_name(planned.file_names[0]) for planned in plan})
        name_lists = listing.apply_to_paths(self.location, list_foreign_files, other_names)
        return sorted(
            name
            for names in name_lists
            for name in names
            if not name.startswith(RECORD_DIRECTORY) and self.has_file(name)
        )

    def _prepare_outputs(self, names: Iterable[str]) -> list[Output | ZarrOutput]:
        return [
            ZarrOutput.from_path(path)
            if path.endswith(ZARR_EXTENSION)
            else Output.from_path(path, "a map", None, _is_map)
            for path in map(self.get_path, names)
        ]


def _build_sidecars(planned: PlannedMap[Any]) -> dict[str, bytes]:
    """Return the files that georeference the PNGs of `planned`, by name. A TIFF needs none."""
    stems = [name.removesuffix(".png") for name in planned.file_names if name.endswith(".png")]
    geocoding = planned.inputs[0].header.geocoding
    contents = encode_png_sidecars(geocoding) if stems and geocoding else {}
    return {stem + suffix: content for stem in stems for suffix, content in contents.items()}


def _is_map(file: IO[bytes], extension: str) -> bool:
    return is_map_header(file.read(SIGNATURE_BYTES))


def _resolve_links(locations: Iterable[str]) -> set[str]:
    return {location if is_url(location) else os.path.realpath(location) for location in set(locations) if location}
