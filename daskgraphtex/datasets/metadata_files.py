"""Read the labels that a data set is published with: tables beside its images, or the lists of an Outex suite."""

import posixpath
from collections import defaultdict

from ..config.options import DiscoveryOptions
from ..config.settings import describe_unknown_name
from ..errors import Refused
from ..formatting import format_count, format_list
from ..io.archives import read_bytes
from ..io.storage import quote_path
from .layouts import Columns, get_stem
from .listing import FileEntry
from .manifest import Manifest, NoPathColumnError, PathResolver, read_manifest

METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv", "labels.csv")


def read_metadata_files(
    root: str, files: list[FileEntry], other_paths: list[str], options: DiscoveryOptions, notes: list[str]
) -> tuple[Columns, list[Manifest]]:
    """Return the columns that the metadata among `other_paths` gives `files`, and the tables that were used.

    An image that no table lists has empty cells. Mask columns are ignored.
    """
    if problems := _find_outex_problems(files, other_paths):
        if options.problem and options.problem not in problems:
            raise Refused(f"--problem: {describe_unknown_name('problem', options.problem, problems)}.")
        return _read_outex_problem(root, options.problem or problems[0], files, notes), []
    paths = [path for path in other_paths if posixpath.basename(path).lower() in METADATA_FILE_NAMES]
    rows_by_directory = _index_rows_by_directory(files, {posixpath.dirname(path) for path in paths})
    columns: Columns = defaultdict(lambda: [""] * len(files))
    tables, unmatched_count = {}, 0
    for path in paths:
        rows = rows_by_directory[directory := posixpath.dirname(path)]
        entries = [files[row]._replace(path=relative_path) for relative_path, row in rows.items()]
        resolver = PathResolver(f"{root}/{directory}".rstrip("/"), entries)
        if not rows or not (table := _read_table(root, path, resolver)):
            continue
        results = enumerate(map(resolver.find_files, table.columns["path"]))
        rows_by_line = {line: rows[matches[0].path] for line, matches in results if len(matches) == 1}
        unmatched_count += len(table.line_numbers) - len(rows_by_line)
        if not rows_by_line:
            continue
        tables[path] = table
        notes += [*table.notes, *resolver.describe_padded_ids()]
        for name, cells in table.assign_labels(options, notes).items():
            for line, row in rows_by_line.items() if name not in ("path", "mask") else ():
                if name in ("label", "group", "split") and cells[line] and columns[name][row] not in ("", cells[line]):
                    raise Refused(
                        f'{format_list(tables)}: {files[row].path} has the {name} "{columns[name][row]}" and also '
                        f'"{cells[line]}". Correct that, or pass --exclude {quote_path(path)}.'
                    )
                columns[name][row] = cells[line] or columns[name][row]
    notes += [f"Read {format_list(columns, 8)} from {format_list(tables, 3)}."] if columns else []
    if unmatched_count:
        lines = format_count(unmatched_count, "line")
        notes.append(f"{lines} of {format_list(paths, 3)} matched none of these images.")
    return dict(columns), list(tables.values())


def _read_table(root: str, path: str, resolver: PathResolver) -> Manifest | None:
    """Return the table at `path`, unless it lists no images or holds the predicted labels that `predict` writes."""
    try:
        table = read_manifest(f"{root}/{path}", resolver)
    except NoPathColumnError:
        return None
    except Refused as error:
        raise Refused(f"{error} To do without it, pass --exclude {quote_path(path)}.") from None
    return None if "unfamiliar" in table.columns else table


def _index_rows_by_directory(files: list[FileEntry], directories: set[str]) -> dict[str, dict[str, int]]:
    """Return for each of `directories` the indices of the `files` under it, by their paths relative to it."""
    rows: dict[str, dict[str, int]] = {directory: {} for directory in directories}
    for row, file in enumerate(files if directories else ()):
        directory = file.path
        while directory:
            if (directory := directory.rpartition("/")[0]) in rows:
                rows[directory][file.path[len(directory) :].lstrip("/")] = row
    return rows


def _find_outex_problems(files: list[FileEntry], other_paths: list[str]) -> list[str]:
    """Return the top-level directories with a train.txt and a classes.txt, if the images are all in images/."""
    pairs = {path.partition("/")[::2] for path in other_paths}
    problems = sorted(problem for problem, name in pairs if name == "train.txt" and (problem, "classes.txt") in pairs)
    is_suite = problems and {file.path.partition("/")[0] for file in files if "/" in file.path} == {"images"}
    return problems if is_suite else []


def _read_outex_problem(root: str, problem: str, files: list[FileEntry], notes: list[str]) -> Columns:
    def read_pairs(name: str) -> list[list[str]]:
        try:
            lines = read_bytes(f"{root}/{problem}/{name}.txt").decode("utf-8-sig").splitlines()
        except Refused, UnicodeError:
            raise Refused(f"The Outex suite has no readable {problem}/{name}.txt. Unpack it again.") from None
        return [words[:2] for words in map(str.split, lines) if len(words) > 1]  # the first line has only a count

    classes = {number: name for name, number in read_pairs("classes")}
    entries = {
        get_stem(path): (classes.get(number, number), split)
        for split in ("train", "test")
        for path, number in read_pairs(split)
    }
    labels, splits = zip(*(entries.pop(get_stem(file.path), ("", "")) for file in files), strict=True)
    notes.append(f"Read labels and the split from problem {problem} of an Outex test suite.")
    if entries:
        notes.append(f"{format_count(len(entries), 'image that it lists is', 'images that it lists are')} not there.")
    return {"label": list(labels), "split": list(splits)}
