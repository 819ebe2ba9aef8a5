"""Manifests: find a table's header and the roles of its columns, and resolve its paths to files."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cache, cached_property, partial
from itertools import compress, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..config.options import DECIMAL_MARKS, DiscoveryOptions
from ..errors import Refused
from ..formatting import format_count, format_list
from ..images import volume_formats
from ..io.archives import find_archive
from ..io.limits import MAX_TABLE_CELLS, TABLE_LIMIT_REMEDY
from ..io.storage import is_http, is_url, quote_path, resolve_location
from .cleaning import clear_missing_markers, find_non_data_rows, format_lines, resolve_ambiguous_numbers
from .collection import resolve_path, to_image_id
from .layouts import SPLIT_ALIASES, Columns, get_stem
from .listing import FileEntry, apply_to_paths, has_image_extension, list_files, stat_file
from .masks import detect_masks
from .spreadsheets import FORMULA_REMEDY, UNCOMPUTED_FORMULA, Line, Sheet, convert_frame, read_sheets

HEADER_ALIASES = {  # in order of preference
    "path": ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image"),
    "label": ("label", "class"),
    "mask": ("mask", "mask_path", "mask_file", "mask_filename"),
}
LABEL_FALLBACKS = ("labels", "label_name", "class_name", "classname", "category", "target")  # copied, not renamed
NON_LABEL_COLUMNS = ("path", "mask", "group", "split")


class NoPathColumnError(Refused):
    """A table has no column that lists images."""


class Manifest:
    """The cells of a table as text, by column. `name` identifies the table in messages.

    `headers` are as written, and `names` are the column names. A column with an empty name is dropped. `separator` is
    that of delimited text. `notes` tell the user what was ignored or reinterpreted.
    """

    def __init__(self, name: str, headers: list[str], names: list[str], lines: list[Line], separator: str = "") -> None:
        self.name, self.separator, self.line_numbers = name, separator, [number for number, _ in lines]
        self.notes = list[str]()
        self.headers = dict(zip(names, headers, strict=False))
        indices = {column: index for index, column in enumerate(names) if column}
        self.columns = {key: [cells[i] if i < len(cells) else "" for _, cells in lines] for key, i in indices.items()}
        for column in self.columns.keys() & {"path", "mask"}:
            self.columns[column] = [value.replace("\\", "/") for value in self.columns[column]]

    def remove_non_data_rows(self, is_file: Callable[[str], bool]) -> None:
        """Remove the rows of units, totals and remarks. `is_file` tests whether a path names an image."""
        if not (rows := find_non_data_rows(self.columns, is_file)):
            return
        lines = format_lines([self.line_numbers[row] for row in rows])
        self.notes.append(f"Ignored {lines} of {self.name}: units, totals or remarks, with no image.")
        is_kept = np.isin(np.arange(len(self.line_numbers)), rows, invert=True).tolist()
        self.line_numbers = list(compress(self.line_numbers, is_kept))
        self.columns = {name: list(compress(cells, is_kept)) for name, cells in self.columns.items()}

    def check_formulas(self, *headers: str) -> None:
        """Refuse uncomputed formulas in the columns that `headers` denote, where those exist."""
        for name in filter(None, map(self.find_column, headers)):
            if UNCOMPUTED_FORMULA in (cells := self.columns.get(name, [])):
                line = self.line_numbers[cells.index(UNCOMPUTED_FORMULA)]
                cause = f'the column "{self.headers[name]}" has formulas with no computed values'
                raise Refused(f"{self.name}, line {line}: {cause}. {FORMULA_REMEDY}")

    def find_column(self, header: str) -> str | None:
        """Return the column that `header` denotes: a name, a header as written, or a 1-based position."""
        names = {str(position): name for position, name in enumerate(self.headers, 1)}
        names |= {_normalize_header(text): name for name, text in self.headers.items()}
        return (names | {name: name for name in self.columns}).get(_normalize_header(header)) or None

    def assign_labels(self, options: DiscoveryOptions, notes: list[str], needs_targets: bool = True) -> Columns:
        """Return the columns, with `label` and `group` from those that `options` name or that clearly hold them.

        Without `needs_targets`, as for a prediction, unusable labels and ambiguous numbers are not refused.
        """
        cleaned_columns = self._clean_columns(options, notes, needs_targets)
        columns = dict(cleaned_columns)
        for role, header in (("label", options.label_column), ("group", options.group_column)):
            if header and (name := self.find_column(header)) and name != role:
                columns |= {f"manifest_{role}": columns[role]} if role in columns else {}
                columns[role] = cleaned_columns[name]
        if "label" in columns or options.label_pattern:
            return columns
        is_roboflow = self.name.lower().endswith("_classes.csv")
        if fallback := next((name for name in LABEL_FALLBACKS if name in columns), None):
            columns["label"] = columns[fallback]
        elif indicators := self._find_indicator_columns(allow_multilabel=is_roboflow):
            classes = np.array([self.headers[name] for name in indicators], object)
            is_member = np.char.startswith([columns[name] for name in indicators], "1").T & (classes != "Unlabeled")
            columns = {name: cells for name, cells in columns.items() if not (is_roboflow and name in indicators)}
            columns["label"] = ["+".join(classes[row]) for row in is_member]
        elif not options.annotations and (candidates := [name for name in columns if name not in NON_LABEL_COLUMNS]):
            notes.append(f"No column is called label; --label-column takes the labels from {format_list(candidates)}.")
        return columns

    def _clean_columns(self, options: DiscoveryOptions, notes: list[str], needs_targets: bool) -> Columns:
        """Return the columns with no missing-value markers or ambiguous numbers, and the splits' standard names."""
        if needs_targets and not options.label_pattern:
            default_label = next((name for name in ("label", *LABEL_FALLBACKS) if name in self.columns), "label")
            self.check_formulas(options.label_column or default_label)
        if not options.group_pattern and not options.no_groups:
            self.check_formulas(options.group_column or "group")
        if names := [name for name, cells in self.columns.items() if UNCOMPUTED_FORMULA in cells]:
            notes.append(f"Cannot use the formulas with no computed values in {format_list(names)}. {FORMULA_REMEDY}")
        columns = clear_missing_markers(self.columns, self.line_numbers, notes)
        if "split" in columns:
            columns["split"] = [SPLIT_ALIASES.get(value.lower(), value.lower()) for value in columns["split"]]
        if not needs_targets:
            return columns
        return resolve_ambiguous_numbers(columns, self.separator, DECIMAL_MARKS.get(options.decimal or ""), notes)

    def _find_indicator_columns(self, allow_multilabel: bool) -> list[str]:
        """Return the columns of 0 and 1 that encode the classes. Unless `allow_multilabel`, they must be one-hot."""
        candidates = [name for name in self.columns if name not in NON_LABEL_COLUMNS]
        names = [name for name in candidates if {*self.columns[name]} <= {"0", "1", "0.0", "1.0"}]
        if allow_multilabel or len(names) < 2 or names != candidates:
            return names if allow_multilabel else []
        return names if (np.char.startswith([self.columns[name] for name in names], "1").sum(axis=0) == 1).all() else []


def _normalize_header(header: str) -> str:
    return re.sub(r"\W+", "_", header.lower()).strip("_")


def _convert_headers(headers: list[str]) -> list[str]:
    """Return the column name for each of `headers`."""
    names = list(map(_normalize_header, headers))
    for column, aliases in HEADER_ALIASES.items():
        if alias := next((alias for alias in aliases if alias in names), None):
            names[names.index(alias)] = column
    return names


def build_manifest(images: pd.DataFrame | Iterable[Any], root: str = ".") -> Manifest:
    """Return the manifest of a DataFrame or a list of paths. Relative paths start at `root`."""
    frame = images if isinstance(images, pd.DataFrame) else pd.DataFrame({"path": np.fromiter(images, object)})
    if not all(isinstance(path, str | os.PathLike) or pd.api.types.is_scalar(path) for path in get_path_column(frame)):
        raise Refused("Here images are files, given by their paths. For arrays, use describe.")
    (_, headers), *lines = convert_frame(frame).parse_lines(0)
    manifest = Manifest("The list of images", headers, _get_column_names(frame), lines)
    for name in manifest.columns.keys() & {"path", "mask"}:
        manifest.columns[name] = [path and resolve_location(path, root) for path in manifest.columns[name]]
    return manifest


def get_path_column(frame: pd.DataFrame) -> list[Any]:
    """Return the cells of the path column of `frame`. A single column is the path column, whatever its name."""
    return frame.iloc[:, _get_column_names(frame).index("path")].tolist()


def _get_column_names(frame: pd.DataFrame) -> list[str]:
    names = _convert_headers(list(map(str, frame.columns))) if frame.shape[1] > 1 else ["path"] * frame.shape[1]
    if "path" not in names or len({*names}) < len(names):
        actual_names = format_list(frame.columns, 10)
        raise Refused(f'The DataFrame needs a column "path", and each name once; it has {actual_names}.')
    return names


class _TableLayout(NamedTuple):
    """The number of the first data line of `sheet`, and its columns."""

    sheet: Sheet
    first_line: int
    headers: list[str]
    names: list[str]

    @property
    def first_row(self) -> list[str]:
        return next((cells for number, cells in self.sheet.head if number >= self.first_line and any(cells)), [])


def read_manifest(location: str, resolver: PathResolver) -> Manifest:
    """Read the table at `location`. Its path column is found by its header, or else by holding file names or ids."""

    def rank_layout(layout: _TableLayout) -> tuple[bool, bool, bool, int, int]:
        """Prefer the separator that gives an existing file and the most columns. A space is the last resort."""
        column_count, is_space = sum(map(bool, layout.names)), layout.sheet.separator == " "
        path = "".join(layout.first_row[layout.names.index("path") :][:1]).replace("\\", "/")
        exists, is_split = has_image_extension(path) and bool(resolver.find_files(path)), column_count > 1
        return exists, is_split and not is_space, is_split or not is_space, column_count, len(layout.names)

    sheets = read_sheets(location)
    hidden_names = [sheet.name for sheet in sheets if sheet.is_hidden]
    notes = [f"Ignored hidden sheets in {location}: {format_list(hidden_names)}."] if hidden_names else []
    sheets = [sheet for sheet in sheets if not sheet.is_hidden]
    for is_image in (None, has_image_extension, resolver.is_id):
        candidates = (_detect_by_cells(sheet, is_image) if is_image else _detect_by_header(sheet) for sheet in sheets)
        layouts = list(filter(None, candidates))
        if len(names := [layout.sheet.name for layout in layouts if layout.sheet.name]) > 1:
            raise Refused(f"Several sheets of {location} list images: {format_list(names)}. Keep one, or join them.")
        if layouts:
            manifest = _parse_table(location, *max(layouts, key=rank_layout))
            manifest.notes += notes
            manifest.check_formulas("path", "mask", "split")
            manifest.remove_non_data_rows(lambda path: bool(resolver.find_files(path)))
            return manifest
    remedy = "Add a header row that names the images' column, or say where they are with --root."
    if any(UNCOMPUTED_FORMULA in cells for sheet in sheets for _, cells in sheet.head):
        remedy = f"It has formulas with no computed values. {FORMULA_REMEDY}"
    cause = f'{location} has no column named "path", and none that holds the names of images.'
    raise NoPathColumnError(" ".join([cause, remedy, *notes]))


def _detect_by_header(sheet: Sheet) -> _TableLayout | None:
    """Take as the header the widest of the first lines that names a path column."""
    lines = [(number, cells) for number, cells in sheet.head if not any(map(has_image_extension, cells))]
    layouts = [_TableLayout(sheet, number + 1, cells, _convert_headers(cells)) for number, cells in lines]
    layouts = [layout for layout in layouts if "path" in layout.names]
    if sheet.separator == " ":  # a title has words too
        layouts = [layout for layout in layouts if len(layout.first_row) == len(layout.headers)]
    return max(layouts, key=lambda layout: sum(map(bool, layout.names)), default=None)


def _detect_by_cells(sheet: Sheet, is_image: Callable[[str], bool]) -> _TableLayout | None:
    """Take as the path column the one that names the most images, and as the header an earlier line of equal width."""
    lines = [line for line in sheet.head if any(line[1])]
    columns = list(zip_longest(*(cells for _, cells in lines), fillvalue=""))
    if not any(images := [{cell for cell in column if cell and is_image(cell)} for column in columns]):
        return None
    ranks = [(len(names), bool(cells[0]), not _is_counter(cells)) for names, cells in zip(images, columns, strict=True)]
    path_index = ranks.index(max(ranks))
    row_index = next(index for index, cell in enumerate(columns[path_index]) if cell in images[path_index])
    first_line, first_row = lines[row_index]
    for number, cells in lines[:row_index]:
        if len(cells) == len(first_row) and cells[path_index] and sum(map(bool, cells)) >= min(len(first_row), 2):
            names = _convert_headers(cells)
            return _TableLayout(sheet, number + 1, cells, [*names[:path_index], "path", *names[path_index + 1 :]])
    columns = list(zip_longest(*(cells for _, cells in lines[row_index:]), fillvalue=""))
    headers, roles = [f"column_{index + 1}" for index in range(len(columns))], _infer_column_roles(columns, path_index)
    return _TableLayout(sheet, first_line, headers, [roles.get(index, header) for index, header in enumerate(headers)])


def _is_counter(cells: tuple[str, ...]) -> bool:
    """Return whether `cells` number the rows. Those numbers can match the images' ids by chance."""
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    return len(numbers) > 1 and all(second == first + 1 for first, second in pairwise(numbers))


def _infer_column_roles(columns: list[tuple[str, ...]], path_index: int) -> dict[int, str]:
    """Name columns without headers. A second column of images holds masks, and labels repeat or follow the path."""
    indices = [index for index, column in enumerate(columns) if index != path_index and any(column)]
    masks = [index for index in indices if any(map(has_image_extension, columns[index]))]
    labels = sorted({*indices} - {*masks}, key=lambda i: (i < path_index and len({*columns[i]}) == len(columns[i]), i))
    return {path_index: "path"} | dict.fromkeys(masks[:1], "mask") | dict.fromkeys(labels[:1], "label")


def _parse_table(location: str, sheet: Sheet, first_line: int, headers: list[str], names: list[str]) -> Manifest:
    if repeated_names := [name for name in names if name and names.count(name) > 1]:
        raise Refused(f'{location}, line {first_line - 1}: two columns are named "{repeated_names[0]}". Rename one.')
    lines, unnamed_indices = sheet.read_lines(first_line), [i for i, name in enumerate(names) if i and not name]
    if len(lines) * len(names) > MAX_TABLE_CELLS:  # short lines are padded to the header's width
        raise Refused(f"{location} exceeds the limit of {MAX_TABLE_CELLS:,} cells. {TABLE_LIMIT_REMEDY}")
    for number, cells in lines:
        if sheet.separator == " " and len(cells) != len(lines[0][1]):
            raise Refused(f"{location}, line {number}: spaces give a different number of values. Use commas or tabs.")
        if any(cells[len(names) :]) or (unnamed_indices and any(cells[i] for i in unnamed_indices if i < len(cells))):
            remedy = "Name the column, or put quotation marks around a value that holds the separator."
            raise Refused(f"{location}, line {number}: a value has no column header. {remedy}")
    manifest = Manifest(location, headers, names, lines, sheet.separator)
    if sheet.stray_cells:
        count = format_count(len(sheet.stray_cells), "stray cell")
        manifest.notes.append(f"Ignored {count} far outside the table in {location}: {format_list(sheet.stray_cells)}.")
    return manifest


class PathResolver:
    """Resolves the paths and ids of a table to the files under `root`, or to `known_files` if those are given.

    On a disk, the whole root is listed only to resolve ids, and for advice if no path is found.
    """

    def __init__(self, root: str, known_files: list[FileEntry] | None = None) -> None:
        self.root, self._known_files, self._list_directory = root, known_files, cache(_list_directory)
        self._padded_ids: dict[str, str] = {}  # the paths of the ids that matched only by their numeric value
        # One listing of an object store or an archive is far faster than a request for each file.
        is_object_store = is_url(root) and not is_http(root)
        self._prefers_listing = known_files is not None or is_object_store or bool(find_archive(root))

    @cached_property
    def _files_by_path(self) -> dict[str, FileEntry]:
        with suppress(Refused) if is_http(self.root) else nullcontext():  # many servers have no index pages
            files = list_files(self.root).images if self._known_files is None else self._known_files
            return {file.path: file for file in files}
        return {}

    @cached_property
    def _files_by_alias(self) -> dict[str, list[FileEntry]]:
        """The files by their lower-case path, and unless they are masks also by that without its extension."""
        files = defaultdict(list)
        masks = detect_masks(self.root, list(self._files_by_path)) if self._known_files is None else ()
        for path, file in self._files_by_path.items():
            files[to_image_id(path).lower()].append(file)
            if path not in masks and has_image_extension(path):
                files[posixpath.splitext(to_image_id(path).removesuffix(".gz"))[0].lower()].append(file)
        return dict(files)

    @cached_property
    def _files_by_number(self) -> dict[str, list[FileEntry]]:
        """The files whose alias ends in a number, by that alias without the number's leading zeros."""
        files = defaultdict[str, list[FileEntry]](list)
        for alias, matches in self._files_by_alias.items():
            if key := _normalize_numeric_id(alias):
                files[key] += matches
        return dict(files)

    @cached_property
    def _paths_by_name(self) -> dict[str, str]:
        names = {name: path for path in self._files_by_path for name in (get_stem(path), posixpath.basename(path))}
        return {key: path for name, path in names.items() if (key := _normalize_numeric_id(name))} | names

    def describe_padded_ids(self) -> list[str]:
        """Return a note if any id has matched a file name with other leading zeros."""
        if not self._padded_ids:
            return []
        image_id, path = next(iter(self._padded_ids.items()))
        return [f"Matched {format_count(len(self._padded_ids), 'id')} by number, such as {image_id} to {path}."]

    def is_id(self, text: str) -> bool:
        """Return whether `text` names an image anywhere under the root, even without its extension."""
        alias = text.replace("\\", "/").lower()
        return (
            text in self._paths_by_name
            or alias in self._files_by_alias
            or _normalize_numeric_id(alias) in self._files_by_number
        )

    def find_files(self, path: str) -> list[FileEntry]:
        """Return the files that a `path` or an id can denote."""
        if not path:
            return []
        if os.path.isabs(path) and not is_url(self.root):
            with suppress(ValueError):  # a path on another Windows drive stays absolute
                path = os.path.relpath(path, resolve_path(self.root, ""))  # a bare "C:" is the working directory
            path = path.replace(os.sep, "/")
        path = path.removeprefix(f"{self.root}/") if is_url(path) else posixpath.normpath(path)
        if self._prefers_listing and path in self._files_by_path:
            return [self._files_by_path[path]]
        if self._prefers_listing and (files := self._find_by_alias(path)):
            return files
        for spelling in dict.fromkeys((path, unicodedata.normalize("NFD", path))) if self._known_files is None else ():
            location = resolve_path(self.root, spelling)
            if (status := stat_file(location)) and (has_image_extension(spelling) or not _is_directory(location)):
                return [FileEntry(spelling, *status)]
        is_on_disk = not self._prefers_listing and not is_url(self.root) and not is_url(path)
        files = (
            self._find_ignoring_case(path) if is_on_disk and has_image_extension(path) else self._find_by_alias(path)
        )
        return files or self._find_slice_directory(path)

    def _find_slice_directory(self, path: str) -> list[FileEntry]:
        """Return `path` as one entry if it is a directory whose files can be the slices of a volume."""
        location = resolve_path(self.root, path)
        listing = volume_formats.list_volume_directory(location) if self._known_files is None else None
        has_slices = listing and any(
            has_image_extension(name) or volume_formats.may_be_dicom(name) for name in listing.sizes
        )
        return [FileEntry(path, *stat_file(location) or ())] if has_slices else []

    def _find_ignoring_case(self, path: str) -> list[FileEntry]:
        """Return the local files that match `path` in any case. Only the directories along it are listed."""
        paths = [""]
        for component in path.lower().split("/"):
            listings = ((parent, self._list_directory(f"{self.root}/{parent}")) for parent in paths)
            paths = [posixpath.join(parent, name) for parent, names in listings for name in names.get(component, ())]
        return [FileEntry(match, *status) for match in paths if (status := stat_file(resolve_path(self.root, match)))]

    def _find_by_alias(self, path: str) -> list[FileEntry]:
        if self.root == "/":  # absolute paths can give this root, which is too large to search
            return []
        if (alias := path.lower()) in self._files_by_alias:
            return self._files_by_alias[alias]
        if files := self._files_by_number.get(_normalize_numeric_id(alias), []):
            self._padded_ids[path] = files[0].path
        return files

    def resolve_rows(self, manifest: Manifest) -> list[FileEntry]:
        """Return the file of each row of `manifest`, or refuse. A file may occur again with another mask."""
        if not (paths := manifest.columns["path"]):
            raise Refused(f"{manifest.name} lists no images.")
        files, first_lines, problems, first_missing_path = [], dict[tuple[str, str], int](), [], ""
        masks = manifest.columns.get("mask") or [""] * len(paths)
        find_all = partial(apply_to_paths, self.root) if is_http(self.root) else map  # a listing needs no threads
        results = find_all(self.find_files, paths)
        for line, path, mask, matches in zip(manifest.line_numbers, paths, masks, results, strict=True):
            if not matches:
                problems.append(f"line {line}: " + (f"{path} is missing" if path else "the path is empty"))
                first_missing_path = first_missing_path or path
            elif len(matches) > 1:
                problems.append(f"line {line}: {path} could be {' or '.join(file.path for file in matches)}")
            elif (first_line := first_lines.setdefault((matches[0].path, mask), line)) != line:
                problems.append(f"line {line}: {path} is a duplicate of line {first_line}")
            else:
                files += matches
        if not problems:
            return files
        remedy = f"Correct or remove {'them' if problems[1:] else 'it'}; relative paths start at {self.root}"
        if first_missing_path and not files and self.root != "/" and first_missing_path in self._paths_by_name:
            path = self._paths_by_name[first_missing_path]
            remedy = f"There is {path}, so pass --root {quote_path(f'{self.root}/{posixpath.dirname(path)}')}"
        raise Refused(f"{manifest.name}, {format_list(problems)}. {remedy}.")


def _normalize_numeric_id(path: str) -> str:
    """Return "a/7" for the `path` "a/007" or "a/7.0", or "" if its last component is no number."""
    match = re.fullmatch(r"(.*/|)0*(\d+)(?:\.0)?", path)
    return match[1] + match[2] if match else ""


def _list_directory(directory: str) -> dict[str, list[str]]:
    """Return the names in a local `directory` by their lower case. A path that is no directory has none."""
    names = defaultdict(list)
    for name in sorted(os.listdir(directory)) if os.path.isdir(directory) else ():
        names[to_image_id(name).lower()].append(name)
    return names


def _is_directory(location: str) -> bool:
    """Return whether `location` is a directory: on disk, or with files of its own in an archive or an object store."""
    return os.path.isdir(location) or bool(volume_formats.list_volume_directory(location))
