"""`Model.predict`: from files, arrays or stored features to one table of predictions."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..config.options import DiscoveryOptions, ReadOptions
from ..datasets.collection import (
    GEOREFERENCE_COLUMNS,
    Collection,
    build_row_ids,
    find_column_name,
    mark_first_rows,
    sample_indices,
)
from ..datasets.discovery import discover_collection
from ..datasets.intensity import sample_float_statistics
from ..datasets.layouts import infer_columns
from ..datasets.manifest import build_manifest, get_path_column
from ..datasets.treatments import BUILT_IN_COLUMNS, DIRECTORY_NAMES, split_directories
from ..descriptors.record import find_incompatible_keys
from ..errors import Refused
from ..estimators.base import locate_chunks
from ..evaluation.source import FeatureSource
from ..execution.executor import submit_shared_value
from ..execution.session import ClusterSession
from ..features.partitions import FINGERPRINT_OUTPUT, map_files
from ..features.pipeline import FeaturePipeline, PartitionResult
from ..features.selection import SelectedFeatures, Selection
from ..features.table import FILE_PROPERTY_COLUMNS, FeatureTable, read_chunk
from ..features.targets import LABEL, find_missing_values, resolve_by_column
from ..images.arrays import split_images
from ..images.fingerprint import APPEARANCE_DTYPE
from ..images.requirements import InputRequirements
from ..images.tiling import Tiling
from ..io.storage import resolve_location
from ..progress import log_info
from ..store.reader import is_store
from ..store.row_images import RowImages
from ..store.schema import PIXEL_SIZE
from .input_requirements import list_mismatch_reasons
from .training_images import SKETCH_DTYPE, RowSketches

# From a feature matrix and its row indices to the prediction columns. It runs on workers.
type RowPredictor = Callable[[np.ndarray, np.ndarray], pd.DataFrame]
SHAPE_COLUMNS = ["height", "width", PIXEL_SIZE]
ROW_COLUMNS = ["image", "tile", "parent", "top", "left"]  # a table of whole images is returned with the first alone
INFERRED_COLUMNS = ("group", "split")  # which only the inference of a layout can fill
MAX_INSPECTED_PATHS = 2000  # for labels


class RowMetadata(NamedTuple):
    """The columns of the predicted rows, and their files. Each is read on demand."""

    column_names: list[str]
    read_column: Callable[[str], np.ndarray]  # it gives "" for an unknown name
    read_sketches: Callable[[], RowSketches]
    store_table: FeatureTable | None = None  # if the input is a store's path
    images: RowImages | None = None  # if the rows are of files

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, read_sketches: Callable[[], RowSketches]) -> RowMetadata:
        def read_column(name: str) -> np.ndarray:
            return frame[name].to_numpy() if name in frame else np.full(len(frame), "")

        return cls([name for name in frame if not name.startswith("_")], read_column, read_sketches)

    def read_columns(self) -> dict[str, np.ndarray]:
        return {name: self.read_column(name) for name in self.column_names}

    def assign_columns(self, columns: dict[str, np.ndarray]) -> RowMetadata:
        """Return the metadata with `columns` added or replaced."""

        def read_column(name: str) -> np.ndarray:
            return columns[name] if name in columns else self.read_column(name)

        return self._replace(column_names=list(dict.fromkeys([*self.column_names, *columns])), read_column=read_column)


class ColumnPredictions(NamedTuple):
    """The `table` of the rows' predictions, and the one of their columns that `by` refers to."""

    table: pd.DataFrame
    by: str
    rows: RowMetadata


class _PartitionPredictions(NamedTuple):
    """The outcome of some rows. All fields are by row index."""

    predictions: pd.DataFrame
    errors: dict[int, str]
    shapes: dict[int, tuple[int, int, float]]  # height, width, and the file's pixel size in µm or 0
    has_mismatch: bool = False  # whether any error is a failure to meet the model's input requirements
    file_metadata: dict[int, dict[str, Any]] | None = None  # only for `score`, as are the sketches
    sketches: dict[int, Any] | None = None


@dataclass
class ImagePredictor:
    """One call of `Model.predict`. `trusted_paths` are the custom descriptors that may be imported."""

    predict_rows: RowPredictor
    parts: list[SelectedFeatures]
    requirements: InputRequirements
    discovery_options: DiscoveryOptions
    read_options: ReadOptions
    trusted_paths: Sequence[str]
    session: ClusterSession
    target: str
    classes: list[str]
    has_mismatch: bool = False

    @property
    def tiling(self) -> Tiling:
        """The caller's tiling, or else the model's."""
        tiling = Tiling.from_options(self.discovery_options)
        return tiling if any(tiling) else self.requirements.get_tiling()

    def predict(self, images: Any) -> pd.DataFrame:
        """Return the table of `Model.predict`, and point to `score` if `images` have labels."""
        if _is_stored_features(images):
            table, rows = self._predict_stored_features(images)
        elif isinstance(images, str | os.PathLike):
            table, rows = self._predict_files(images)
        else:
            table, rows = self._predict_list(images), None
        self._check_compatibility(table)
        if (isinstance(images, pd.DataFrame) and self.target in images) or (rows and self._has_truth(rows)):
            self._log_score_hint()
        return table.drop(columns=["tile"] if (table["tile"] != "").any() else ROW_COLUMNS[1:])

    def predict_with_metadata(
        self, images: Any, infer_labels: bool, needs_sketches: bool = False, by: str | None = None
    ) -> tuple[pd.DataFrame, RowMetadata]:
        """Return the predictions for a collection or for stored features, and what else is known of their rows."""
        if _is_stored_features(images):
            table, rows = self._predict_stored_features(images, None if needs_sketches else by)
        else:
            table, rows = self._predict_files(images, infer_labels, needs_sketches, by)
        self._check_compatibility(table)
        return table, rows

    def predict_with_column(self, images: Any, by: str) -> ColumnPredictions:
        """Return the predictions with the column `by`. Where no table has given any columns, subdirectories serve."""
        if not isinstance(images, str | os.PathLike | pd.DataFrame) and not _is_feature_array(images):
            if by == "parent":
                self._check_compatibility(table := self._predict_list(images))
                return ColumnPredictions(table, by, RowMetadata.from_frame(table[[by]], RowSketches.from_nothing))
            images = list(split_images(images))
            if not all(isinstance(item, str | os.PathLike) for item in images):
                raise Refused(f'Images in memory have no column "{by}". They take by="parent".')
        table, rows = self.predict_with_metadata(images, infer_labels=by in INFERRED_COLUMNS, by=by)
        if self._has_truth(rows):
            self._log_score_hint()
        return ColumnPredictions(table, resolve_by_column(rows.column_names, by), rows)

    def _check_compatibility(self, table: pd.DataFrame) -> None:
        if self.has_mismatch and (table["error"] != "").all():
            image, error = table.loc[table["error"] == table["error"].mode()[0], ["image", "error"]].iloc[0]
            raise Refused(f"The model cannot label these images. {image}: {error}.")

    def _has_truth(self, rows: RowMetadata) -> bool:
        """Return whether the target's column has a number or one of the classes, or the rows' paths name a class."""
        values = rows.read_column(self.target)
        values = values[~find_missing_values(values)]
        if not len(values) and self.target == LABEL:
            parents = pd.unique(rows.read_column("parent"))
            paths = [str(path) for path in parents[sample_indices(len(parents), MAX_INSPECTED_PATHS)] if path != ""]
            with suppress(Refused):  # an ambiguous layout
                values = np.array(
                    infer_columns(paths, {}, DiscoveryOptions(), True, []).get(LABEL, ()) if paths else ()
                )
        return bool({*map(str, pd.unique(values))} & {*map(str, self.classes)} if self.classes else len(values))

    def _log_score_hint(self) -> None:
        if len(self.classes) != 1:
            log_info(f'These images have a "{self.target}", which predict ignores. To test the model on it, run score.')

    def _convert_labels_to_groups(self, collection: Collection) -> None:
        """Make the subdirectories the groups, if they were taken for labels and name none of the model's classes."""
        rows = collection.rows
        has_no_groups = ((rows["group"] == "") | (rows["group"] == rows["parent"])).all()
        has_classes = rows["label"].isin(list(map(str, self.classes))).any()
        if collection.manifest_columns is None and has_no_groups and not has_classes and rows["label"].any():
            rows["group"], rows["label"] = rows["label"], ""

    def _derive_directory_columns(self, rows: RowMetadata, by: str, has_table: bool) -> dict[str, np.ndarray]:
        """Return the column `by` from the subdirectories of `rows`, and their groups from the next level.

        Return no columns if `by` is one already, or if a table gave the rows theirs and `by` is not "directory".
        """
        is_column = by in ("group", "parent") or find_column_name(rows.column_names, by)
        if is_column or (has_table and by not in DIRECTORY_NAMES):
            return {}
        codes, parents = pd.factorize(rows.read_column("parent"))
        outer, inner = split_directories(pd.Index(parents), by)
        if outer.isin(list(map(str, self.classes))).all() and (inner != "").all() and by not in DIRECTORY_NAMES:
            outer = inner  # the first level holds the labels
        values, specimens = outer.to_numpy(object)[codes], inner.to_numpy(object)[codes]
        groups = rows.read_column("group")
        has_group = has_table & (groups != "") & (groups != rows.read_column("parent"))
        return {by: values, "group": np.where(has_group | (specimens == ""), groups, specimens)}

    def _build_pipeline(self) -> FeaturePipeline:
        if not all(part.record for part in self.parts):
            raise Refused("This model's features were not a descriptor's own, so it takes features and not images.")
        pipeline = FeaturePipeline.from_selection(self.parts, self.trusted_paths, self.requirements.float_white)
        requirements = self.requirements
        if self.read_options.range:  # it replaces the model's range, so any bit depth is accepted
            requirements = replace(requirements, bits=(), ranged=True)
        return replace(pipeline.override_read_options(self.read_options), input_requirements=requirements)

    def _predict_files(
        self, images: Any, infer_labels: bool = False, needs_sketches: bool = False, by: str | None = None
    ) -> tuple[pd.DataFrame, RowMetadata]:
        pipeline, file_mapper = self._build_pipeline(), partial(map_files, self.session)
        options = pipeline.read_options
        collection = discover_collection(
            images,
            self.discovery_options,
            options,
            tiling=self.tiling,
            file_mapper=file_mapper,
            infer_labels=infer_labels,
            needs_columns=by not in (None, "parent"),
            slide_tile_size=self.requirements.slide_tile_size,
        )
        if by and not needs_sketches:
            names = collection.rows.columns.difference([*BUILT_IN_COLUMNS, "group"])
            has_table = bool(collection.manifest_columns) or bool((collection.rows[names] != "").any(axis=None))
            listed_rows = RowMetadata.from_frame(collection.rows, RowSketches.from_nothing)
            collection.rows = collection.rows.assign(**self._derive_directory_columns(listed_rows, by, has_table))
        rows = collection.rows
        if by and resolve_by_column(list(rows), by) == "group" and not needs_sketches:
            self._convert_labels_to_groups(collection)
        if not options.range and not options.float_white:
            statistics = sample_float_statistics(collection.root, rows, options.page)
            white_level = statistics.infer_white_level(self.requirements.needs_brightness)
            pipeline = replace(pipeline, read_options=replace(options, float_white=white_level))
        postprocess = partial(_predict_partition, self.predict_rows, pipeline, needs_sketches)
        if needs_sketches:
            masks = dict.fromkeys(pipeline.descriptors, np.ones(len(rows), bool))
            with pipeline.open_job(
                collection, self.session, masks | {FINGERPRINT_OUTPUT: mark_first_rows(rows)}
            ) as job:
                partitions = job.map(postprocess)
            rows = rows.assign(**_collect_file_metadata(partitions, len(rows)))
        else:
            partitions = pipeline.map_collection(postprocess, collection, self.session)
        georeference = {name: rows[name] for name in GEOREFERENCE_COLUMNS if name in rows}
        for name in GEOREFERENCE_COLUMNS[:4] if georeference else ():
            georeference[name] = pd.to_numeric(rows[name], errors="coerce")
        metadata = RowMetadata.from_frame(rows, partial(_collect_sketches, rows, partitions))
        files = RowImages(collection.root, rows.iloc.__getitem__, collection.tiling, pipeline.read_options)
        return self._build_table(rows, partitions).assign(**georeference), metadata._replace(images=files)

    def _predict_list(self, images: Any) -> pd.DataFrame:
        """Predict for arrays, paths or a manifest, in order. A path is named as given, and an array by its index."""
        manifest = images if isinstance(images, pd.DataFrame) else None
        items = list(split_images(images)) if manifest is None else get_path_column(manifest)
        if not items:
            raise Refused("There are no images to label.")
        if self.discovery_options.root or self.discovery_options.include or self.discovery_options.exclude:
            raise Refused("A list says which images to label. root, include and exclude need a directory or manifest.")
        paths = {index: os.fspath(item) for index, item in enumerate(items) if isinstance(item, str | os.PathLike)}
        arrays = {index: item for index, item in enumerate(items) if index not in paths}
        tables = [self._predict_paths(paths, manifest)] if paths else []
        tables += [self._predict_arrays(arrays)] if arrays else []
        return pd.concat(tables).sort_values("item", kind="stable", ignore_index=True).drop(columns="item")

    def _predict_paths(self, paths: dict[int, str], manifest: pd.DataFrame | None) -> pd.DataFrame:
        """Predict once for each distinct file and mask. The column `item` holds each row's key in `paths`."""
        locations = {index: resolve_location(path) for index, path in paths.items()}
        masks = None if manifest is None else build_manifest(manifest).columns.get("mask")
        keys = pd.Series({index: (locations[index], None if masks is None else masks[index]) for index in paths})
        distinct = keys.drop_duplicates().index
        table, _ = self._predict_files(
            [locations[i] for i in distinct] if manifest is None else manifest.iloc[distinct]
        )
        table["file"] = pd.factorize(table["parent"])[0]
        table = pd.DataFrame({"item": list(paths), "file": pd.factorize(keys)[0]}).merge(table, on="file")
        table["parent"] = table["item"].map(paths)
        table["image"] = build_row_ids(table)
        return table.drop(columns="file")

    def _predict_arrays(self, arrays: dict[int, Any]) -> pd.DataFrame:
        """Predict for images in memory. The column `item` holds each row's key in `arrays`."""
        if self.discovery_options.masks:
            raise Refused("masks= is for files. For an image in memory, pass a NumPy masked array.")
        pipeline = self._build_pipeline()
        postprocess = partial(_predict_partition, self.predict_rows, pipeline, False)
        rows, partitions = pipeline.map_arrays(postprocess, arrays, self.tiling, self.session)
        rows["parent"] = rows["item"].astype(str)
        return self._build_table(rows.assign(image=build_row_ids(rows)), partitions).assign(item=rows["item"])

    def _predict_stored_features(self, features: Any, by: str | None = None) -> tuple[pd.DataFrame, RowMetadata]:
        has_read_options = any(value is not None for value in self.read_options.to_dict().values())
        if has_read_options or any(self.discovery_options.to_dict().values()):
            raise Refused("These features are computed already, so options for tiling and reading do not apply.")
        source = FeatureSource(features)
        table, origin = source.table, source.origin
        selection = Selection("", [_find_matching_features(part, table) for part in self.parts])
        with source.open_executor([selection], self.session) as executor:
            errors = self._list_stored_errors(source, selection)
            rows = np.flatnonzero(errors == "")
            chunks = locate_chunks(table.get_chunks(selection, rows))
            predict_rows = submit_shared_value(executor, self.predict_rows)
            futures = [executor.submit(_predict_chunk, predict_rows, chunk, rows[span]) for chunk, span in chunks]
            partitions = executor.gather(futures)
        listing, shapes = pd.DataFrame({"image": table.read_column("image"), "tile": ""}), {}
        listing = listing.assign(parent=listing["image"], top=0, left=0)
        if origin:
            store = origin.table.store
            listing = listing.assign(**{name: store.read_column(name)[origin.rows] for name in ROW_COLUMNS[1:]})
            sides = [store.read_column(name)[origin.rows] for name in SHAPE_COLUMNS]
            shapes = {row: shape for row, shape in enumerate(zip(*sides, strict=True)) if shape[0]}
        no_predictions = self.predict_rows(np.empty((0, selection.feature_count), np.float32), rows[:0])
        partitions.append(_PartitionPredictions(no_predictions, {i: e for i, e in enumerate(errors) if e}, shapes))
        read_sketches = partial(RowSketches.from_source, source, np.arange(table.row_count), table.row_count)
        metadata = RowMetadata(table.columns, table.read_column, read_sketches, table if source.store else None)
        if origin:
            store, name = origin.table.store, selection.descriptor_names[0]
            images = RowImages.from_store(store, name, origin.rows) if name in store.header.descriptors else None
            has_table = bool(store.header.manifest or {*store.header.user_columns} - {*INFERRED_COLUMNS})
            metadata = metadata._replace(images=images)
            metadata = metadata.assign_columns(self._derive_directory_columns(metadata, by, has_table) if by else {})
        return self._build_table(listing, partitions), metadata

    def _list_stored_errors(self, source: FeatureSource, selection: Selection) -> np.ndarray:
        """Return why each row of `source` cannot be predicted, or "" where it can."""
        errors = np.full(source.table.row_count, "", object)
        for reason, is_excluded in reversed(source.table.find_excluded_rows(selection.descriptor_names).items()):
            errors[is_excluded] = reason
        for stored_errors in map(source.store.read_errors, selection.descriptor_names) if source.store else ():
            errors = np.where(stored_errors != "", stored_errors, errors)
        if source.origin:
            reasons = list_mismatch_reasons(self.requirements, source.origin.table.store)[source.origin.rows]
            self.has_mismatch = bool(((errors == "") & (reasons != "")).any())
            errors = np.where(errors == "", reasons, errors)
        return errors

    def _build_table(self, rows: pd.DataFrame, partitions: list[_PartitionPredictions]) -> pd.DataFrame:
        """Return the `ROW_COLUMNS` of `rows` with their predictions. A row that failed has its error instead."""
        self.has_mismatch |= any(partition.has_mismatch for partition in partitions)
        frames = [partition.predictions for partition in partitions if len(partition.predictions)]
        table = pd.concat(frames or [partitions[0].predictions]).reindex(range(len(rows))).infer_objects()
        table["unfamiliar"] = table["unfamiliar"].eq(True)
        errors = np.full(len(table), "", object)
        for partition in partitions:
            errors[list(partition.errors)] = list(partition.errors.values())
        table.insert(list(table).index("unfamiliar") + 1, "error", errors)
        table.insert(0, "image", rows["image"].to_numpy())
        table = table.assign(**{name: rows[name].to_numpy() for name in ROW_COLUMNS[1:]})
        by_row = {row: shape for partition in partitions for row, shape in partition.shapes.items()}
        shapes = pd.DataFrame.from_dict(by_row, "index", float, SHAPE_COLUMNS).reindex(table.index)
        if any("," in tile for tile in rows["tile"]):
            table = table.assign(**shapes[["height", "width"]].astype("Int64"))
        if (has_size := shapes[PIXEL_SIZE] > 0).any():
            table[PIXEL_SIZE] = shapes[PIXEL_SIZE].where(has_size)
        return table.reset_index(drop=True)


def _predict_partition(
    predict_rows: RowPredictor, pipeline: FeaturePipeline, needs_sketches: bool, result: PartitionResult
) -> _PartitionPredictions:
    rows, x, errors = pipeline.build_matrix(result)
    shapes = {row: itemgetter(*SHAPE_COLUMNS)(item) for row, item in result.image_metadata.items() if "width" in item}
    partition = _PartitionPredictions(predict_rows(x, rows), errors, shapes, bool(result.incompatible_rows))
    return (
        partition._replace(file_metadata=result.image_metadata, sketches=result.sketches)
        if needs_sketches
        else partition
    )


def _collect_file_metadata(partitions: list[_PartitionPredictions], row_count: int) -> dict[str, np.ndarray]:
    """Return the columns `hash` and `FILE_PROPERTY_COLUMNS`. Those of a row that failed are "" or 0."""
    by_row = {row: item for partition in partitions for row, item in (partition.file_metadata or {}).items()}
    fill_values = dict.fromkeys(FILE_PROPERTY_COLUMNS, 0) | {"hash": "", "format": ""}
    return {
        name: np.array([by_row.get(row, {}).get(name, fill_value) for row in range(row_count)])
        for name, fill_value in fill_values.items()
    }


def _collect_sketches(rows: pd.DataFrame, partitions: list[_PartitionPredictions]) -> RowSketches:
    by_row = {row: item for partition in partitions for row, item in (partition.sketches or {}).items()}
    sketches = np.zeros(len(by_row), SKETCH_DTYPE)
    for index, (fingerprint, appearance, landmarks, _) in enumerate(by_row.values()):
        sketches["fingerprint"][index] = fingerprint.view(SKETCH_DTYPE["fingerprint"])[0]
        sketches["landmarks"][index] = landmarks.view(SKETCH_DTYPE["landmarks"])[0]
        sketches["side"][index] = appearance.view(APPEARANCE_DTYPE)["side"][0]
    return RowSketches.from_files(rows["hash"].to_numpy(object), np.array(list(by_row), int), sketches)


def _predict_chunk(predict_rows: RowPredictor, chunk: Any, rows: np.ndarray) -> _PartitionPredictions:
    return _PartitionPredictions(predict_rows(read_chunk(chunk), rows), {}, {})


def _is_stored_features(images: Any) -> bool:
    """Return whether `images` is a store's path or an array of features."""
    return is_store(resolve_location(images)) if isinstance(images, str | os.PathLike) else _is_feature_array(images)


def _is_feature_array(images: Any) -> bool:
    """Return whether `images` is a Dataset, or a DataArray that does not hold pixels."""
    dims = set(getattr(images, "dims", ()))
    has_feature_dim = any(dim == "feature" or str(dim).endswith("_feature") for dim in dims)
    return bool(dims) and (has_feature_dim or hasattr(images, "data_vars") or (len(dims) == 2 and dims != {"y", "x"}))


def _find_matching_features(part: SelectedFeatures, table: FeatureTable) -> SelectedFeatures:
    """Return the features in `table` that were computed as the model's `part` was, under any descriptor name."""
    reasons = []
    for name in sorted(table.require_descriptors(), key=lambda name: name != part.name):
        labels = table.read_feature_labels(name)
        if part.record and labels.record:
            if keys := find_incompatible_keys(labels.record, part.record):
                reasons.append(f'"{name}" has another {" and ".join(key.removeprefix("reading_") for key in keys)}')
                continue
        elif part.record or (name != part.name and len(table.descriptors) > 1):
            reasons.append(f'"{name}" does not say what computed it')
            continue
        return part.reindex(labels.names)._replace(name=name, record=labels.record)
    raise Refused(f'{table.name} lacks the model\'s "{part.name}": {"; ".join(reasons)}. Predict from the images.')
