"""Infer each row's label, group and split from the user's patterns, or else from directory and file names."""

import posixpath
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ..config.options import DiscoveryOptions
from ..errors import Refused
from ..formatting import format_count, format_list
from .collection import sample_indices, sort_naturally

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trn", "trainval", "entrainement", "entrenamiento", "treino"), "train"),
    **dict.fromkeys(("treinamento", "apprentissage"), "train"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "prueba", "teste"), "test"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("validacao", "validacion"), "validation"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
# A directory with such a name and no siblings carries no information.
GENERIC_WORDS = {"data", "dataset", "files", "photos", "pictures", "pics", "raw", "rgb", "jpg", "jpeg", "png", "tif"}
TRUTH_WORDS = {"annotation", "annotations", "annotated", "groundtruth", "truth", "gt", "gts", "overlay", "overlays"}
MASK_WORDS = {"mask", "masks", "msk", "label", "labels", "labelmap", "lbl", "ann", "anno", "annot", "roi"}
MASK_WORDS |= {"seg", "segmentation", "segmentations", "segmented", "trimap", "trimaps", *TRUTH_WORDS}
# The kinds of numbered directories. Folds are never classes, nor are sources that contain named directories.
FOLD_WORDS = {"fold", "folds", "kfold", "split", "cv", "partition", "shard"}
SOURCE_WORDS = {"set", "subset", "part", "half", "batch", "chunk", "group", "run", "round", "rep", "trial", "session"}
SOURCE_WORDS |= {"day", "year", "site", "lab", "camera", "scanner"}
SOURCE_WORDS |= {"patient", "subject", "case", "slide", "plate", "plot"}
UNIT_WORDS = {"sample", "specimen", "tile", "patch", "crop", "slice", "cell", "well", "field", "view"}
UNIT_WORDS |= SOURCE_WORDS | FOLD_WORDS
CLASS_WORDS = {"class", "classe", "clase", "cls", "c", "label", "category"}
CLASS_WORDS |= {"grade", "type", "level", "stage", "species"}
NUMBER_WORDS = {"one", "two", "three", "four", "five", "first", "second", "third", "fourth", "fifth", "ii", "iii", "iv"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_ACCENT = re.compile("[\u0300-\u036f]")
_JOINED_SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:idation)?)(set|data|images)")
_PREFIX_BEFORE_NUMBER, _FIRST_WORD = re.compile(r"(.+?)[-_ .(]+[A-Za-z]{0,3}\d"), re.compile(r"([^_]+)_")
_CLASS_CODE = re.compile(r"[-_ ]+[A-Za-z]{0,3}(\d+)[A-Za-z]{0,2}(?=[-_ (]+\d+\)?$)")  # followed by a last number
_CAMERA_OR_DATE = re.compile(
    r"(?i)_?(img|image|mg|dsc[a-z]?|dscim|dcim|dji|pxl|mvimg|imgp|imag|cimg|gopr|pano|pict?|picture|photo|foto|scan|"
    r"scanned|screenshot|screen shot|capture|snap|frame|untitled|wp|win|sam|whatsapp image|signal)"
    r"(?:[-_ ]?e?\d.*)?$|p\d{7}|(19|20)\d\d([-_.]?[01]\d[-_.]?[0-3]\d|$)|\d\d[01]\d[0-3]\d$|\d{8,}"
)
_DATE = re.compile(r"\d\d[-_.]\d\d[-_.](19|20)\d\d")
_WELL = r"[A-P](?:0?[1-9]|1\d|2[0-4])"
_PLATE_POSITION = re.compile(  # as plate imagers write it: A01_s1, B - 02(fld 1), WellA01 or r02c03f01
    rf"(?<![A-Za-z\d])(?:(?i:plate)[-_ ]?[A-Za-z\d]+[-_ ])?"
    rf"(?:{_WELL}[-_ ]*(?i:s|site|f|fld|field|w|ch|t)[-_ ]?\d|[A-P][-_ ]+\d\d?[-_ (]+(?i:fld|field|wv)"
    rf"|(?i:well)[-_ ]?{_WELL}|r\d\dc\d\d)"
)
_BARE_WELL = re.compile(rf"{_WELL}(?=[-_ ])")
_INVISIBLE_CHARACTER = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_TRAILING_CHARACTERS = ". \uf028\uf029"  # Windows drops the first two from a name, and SMB maps them to the others
_AUGMENTATION_SUFFIX = re.compile(  # of Roboflow's exports, and of common scripts
    r"(?i)(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+$"
    r"|([-_ ]+(aug(mented)?[-_]?\d*|[hv]?flip(ped)?(_?[hv]|_?lr|_?ud)?|mirror(ed)?|rot(ated?_?)?\d{2,3}|copy))+$"
)
_SLIDE_NAME = re.compile(r"([^\W\d_]{3,}(?:[-_ ][^\W\d_]{3,})*)[-_ ]?\d+(?:\.ome)?")
_SPECIMEN_CODE = re.compile(r"\d{3}|^[Pp]\d+$|^TCGA-")  # an accession number, a barcode or a UUID
MAX_CODES_PER_PREFIX, MAX_AUGMENTED_COPIES = 8, 64
MIN_PLATE_SHARE = 0.8  # of the file names, as a plate's directory also has overviews
MIN_WELL_COUNT = 12

type Columns = dict[str, list[str]]
type Level = dict[str, str]  # for each directory that has files, its path component at one depth, if it has one
type Components = dict[str, list[str]]  # for each such directory, the components that have no role yet


@dataclass
class DirectoryRoles:
    """The role of each level of a collection's directories."""

    classes: Level = field(default_factory=dict)
    split: Level = field(default_factory=dict)
    wrapper: Level = field(default_factory=dict)  # the last level that has a single name
    above: list[Level] = field(default_factory=list)  # folds and sources, above the classes
    below: list[Level] = field(default_factory=list)
    ambiguity: str = ""  # why the class level cannot be determined, and the option that resolves it
    hint: str = ""  # a less likely alternative


def infer_columns(
    ids: Sequence[str],
    table_columns: Columns,
    options: DiscoveryOptions,
    use_paths: bool,
    notes: list[str],
    has_slides: bool = False,
) -> Columns:
    """Return `table_columns` with the label, group and split added. `use_paths` lets directory names supply them.

    With `has_slides`, no name that identifies a slide or its patient becomes a class.
    """
    columns = {name: cells for name, cells in table_columns.items() if name != "group" or not options.no_groups}
    for name, pattern in (("label", options.label_pattern), ("group", options.group_pattern)):
        if pattern:
            columns[name] = apply_pattern(ids, pattern, name, notes)
    parents = [sys.intern(image_id.rpartition("/")[0]) for image_id in ids] if use_paths else [""] * len(ids)
    roles, methods, hints = _infer_directory_roles({*parents}), list[str](), list[str]()
    if has_slides and _are_specimen_directories(roles.classes, parents, ids):
        roles.above, roles.classes, roles.ambiguity = [*roles.above, roles.classes], {}, ""

    def expand_level(level: Level) -> list[str]:
        return [level.get(parent, "") for parent in parents]

    if roles.split and "split" not in columns:
        columns["split"] = expand_level(roles.split)
        methods.append("the split from train and test directories")
    if use_paths and "label" not in columns and not options.annotations:
        if roles.ambiguity:
            raise Refused(roles.ambiguity)
        if roles.classes:
            columns["label"], method, hints = expand_level(roles.classes), "labels from directories", [roles.hint]
        elif has_slides:
            columns["label"], method = _infer_labels_from_slide_names(ids)
        else:
            columns["label"], method = _infer_labels_from_file_names(ids, expand_level(roles.wrapper), options)
        methods.append(method)
    labels = columns["label"] = _merge_spellings(columns.get("label") or [""] * len(ids), "labels", notes)
    if "group" in columns:
        columns["group"] = _merge_spellings(columns["group"], "groups", notes)
    elif not options.no_groups:
        if level := _find_group_level(roles, parents, labels):
            columns["group"] = _merge_spellings(expand_level(level), "groups", notes)
            methods.append("groups from parent directories" if level in roles.above else "groups from subdirectories")
        elif originals := _group_augmented_copies(ids, labels):
            columns["group"] = originals
            methods.append("groups from the names of augmented copies")
    notes += [f"Read {'; '.join(methods)}.", *filter(None, hints)] if methods else []
    return columns


def apply_pattern(ids: Sequence[str], pattern: str, column: str, notes: list[str]) -> list[str]:
    """Search each id, and then its file name. Return the group named `column`, else the first group, else the match."""
    regex = re.compile(pattern)
    group = column if column in regex.groupindex else min(regex.groups, 1)
    matches = (regex.search(image_id) or regex.search(posixpath.basename(image_id)) for image_id in ids)
    if not any(values := [(match and match[group]) or "" for match in matches]):
        raise Refused(f"--{column}-pattern {pattern} matches none of the images, such as {format_list(ids[:2])}.")
    coverage = f"misses {format_count(values.count(''), 'image')}" if "" in values else "matches every image"
    notes.append(f"Read {column}s with the pattern {pattern}; it {coverage}.")
    return values


def _merge_spellings(values: list[str], noun: str, notes: list[str]) -> list[str]:
    """Replace `values` that differ only by `_normalize_spelling`, whitespace, case or a trailing ".0" by one spelling.

    That is the most frequent one, among the normalized ones if there are any.
    """
    variants, counts = defaultdict(list), Counter(values)
    spellings = {value: _normalize_spelling(value) for value in counts}
    for value in sorted(counts, key=lambda value: (spellings[value] != value.strip(), -counts[value])):
        variants[re.sub(r"^([+-]?\d+)\.0*$", r"\1", "".join(spellings[value].casefold().split()))].append(value)
    replacements = {value: group[0].strip(" \t\xa0") for group in variants.values() for value in group}
    merged = {key: " and ".join(map('"{}"'.format, group)) for key, group in variants.items() if key and group[1:]}
    for key in merged if noun == "labels" else ():
        # Short labels that differ in case, such as the genotypes "Aa" and "aa", can be different classes.
        if len(key) < 3 and key.isalpha() and len({"".join(spellings[value].split()) for value in variants[key]}) > 1:
            raise Refused(f"The labels {merged[key]} may or may not be one class. Spell them alike, or further apart.")
    if noun == "labels" and "NA" in counts:
        notes.append('Read NA as a class. If it marks missing labels, empty them or pass --where "label != NA".')
    notes += [f"Took these {noun} for one: {format_list(merged.values(), 3)}."] if merged else []
    return values if all(old == new for old, new in replacements.items()) else [replacements[value] for value in values]


def _normalize_spelling(value: str) -> str:
    """Return `value` in Unicode NFKC, without invisible characters and trailing dots, unless it has nothing else."""
    return _INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFKC", value)).rstrip(_TRAILING_CHARACTERS) or value


def get_stem(path: str) -> str:
    """Return the file name of `path` without its extension."""
    return posixpath.splitext(path.rpartition("/")[2].removesuffix(".gz"))[0]


def split_words(name: str) -> list[str]:
    """Return the words and numbers of `name` in lower case and without accents: "TrainSet_2" gives train, set, 2."""
    name = name if name.isascii() else _ACCENT.sub("", unicodedata.normalize("NFD", name))
    return [word.lower() for word in _WORD.findall(_JOINED_SPLIT_NAME.sub(r"\1 \2", name))]


def _parse_split(name: str) -> str:
    """Return the split that a directory's `name` denotes, or ""."""
    splits = {SPLIT_ALIASES[word] for word in split_words(name) if word in SPLIT_ALIASES}
    return "" if not splits or {"train", "test"} <= splits else "train" if "train" in splits else min(splits)


def _find_series_words(names: Collection[str]) -> set[str] | None:
    """Return the shared words of `names` that differ only in a counter, such as sample_a and sample_b; else None."""

    def is_counter(word: str, name: str) -> bool:
        is_last_letter = len(word) == 1 and word.isascii() and name.lower().endswith(word)
        return word.isdecimal() or word in NUMBER_WORDS or is_last_letter

    patterns = {tuple(word for word in split_words(name) if not is_counter(word, name)) for name in names}
    return {*patterns.pop()} if len(patterns) == 1 else None


def _infer_directory_roles(directories: Iterable[str]) -> DirectoryRoles:
    """Assign roles from the top down. The first level that is no wrapper, index, split or fold holds the classes."""
    paths, roles = _split_informative_components(directories), DirectoryRoles()
    while names := {parts[0] for parts in paths.values() if parts}:
        if _is_split_level(names):
            roles.split = _pop_split_level(paths) | roles.split
        elif roles.classes:
            roles.below.append(_pop_level(paths))
        elif len({name.casefold() for name in names}) == 1:
            roles.wrapper = _pop_level(paths)
        elif _is_alphabetical_index(paths):
            _pop_level(paths)
        elif _is_fold_level(names, children := _find_recurring_children(paths)):
            roles.above.append(_pop_level(paths))
        else:
            roles.ambiguity, roles.hint = _describe_ambiguity(names, children)
            roles.classes = _pop_level(paths)
    names = _find_names_in_several_splits(roles.below[0], roles.split) if roles.below else set()
    if names and _find_series_words(names) is None:
        roles.ambiguity = _describe_two_class_levels({*roles.classes.values()}, names)
    return roles


def _split_informative_components(directories: Iterable[str]) -> Components:
    """Split each directory, and drop a component that has no siblings and is generic or repeats its parent."""
    paths = {directory: directory.split("/") if directory else [] for directory in directories}
    children, generic_words = defaultdict(set), GENERIC_WORDS | IMAGE_WORDS
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children[tuple(parts[:depth])].add(name)

    def is_informative(ancestors: list[str], name: str) -> bool:
        has_siblings = len(children[tuple(ancestors)]) > 1
        return has_siblings or not {*split_words(name)} <= {*generic_words, *split_words("".join(ancestors[-1:]))}

    return {
        directory: [name for depth, name in enumerate(parts) if is_informative(parts[:depth], name)]
        for directory, parts in paths.items()
    }


def _pop_level(paths: Components) -> Level:
    return {directory: parts.pop(0) for directory, parts in paths.items() if parts}


def _is_split_level(names: set[str]) -> bool:
    """Return whether `names` are splits. One class can be "train", and two of many "train_station" and "test_tube"."""
    exact_splits = {SPLIT_ALIASES.get(name.lower()) for name in names} - {None}
    splits = [split for name in names if (split := _parse_split(name))]
    if len({*splits}) < 2:
        return exact_splits == {"train"} and len(names) == len(splits)
    return ("train" in exact_splits and len(exact_splits) > 1) or 2 * len(splits) >= len(names)


def _pop_split_level(paths: Components) -> Level:
    """Pop a level of splits. A sibling of the splits is in none, and remains only if it names a class of theirs."""
    classes = {parts[1] for parts in paths.values() if len(parts) > 1 and _parse_split(parts[0])}
    classes = {name for name in classes if not _parse_split(name)}
    level = _pop_level({directory: parts for directory, parts in paths.items() if parts and parts[0] not in classes})
    return {directory: split for directory, name in level.items() if (split := _parse_split(name))}


def _is_alphabetical_index(paths: Components) -> bool:
    """Return whether each directory is filed under its initial, as in o/oak."""
    pairs = [[name.casefold() for name in parts[:2]] for parts in paths.values() if parts]
    return all(len(pair) == 2 and pair[1][0] == pair[0] and pair[1][:2].isalpha() for pair in pairs)


def _find_recurring_children(paths: Components) -> set[str]:
    """Return the names of the next level, if at least half of them occur under several names of this level."""
    parent_counts = Counter(name for _, name in {tuple(parts[:2]) for parts in paths.values() if len(parts) > 1})
    recurring_count = sum(count > 1 for count in parent_counts.values())
    return {*parent_counts} if 1 < len(parent_counts) <= 2 * recurring_count else set()


def _is_fold_level(names: set[str], children: set[str]) -> bool:
    words, child_words = _find_series_words(names) or set(), _find_series_words(children) or set()
    if words & FOLD_WORDS or all("fold" in split_words(name) for name in names):
        return True
    is_source = words & SOURCE_WORDS or all(re.match(r"(19|20)\d\d\b", name) for name in names)
    has_classes_below = child_words & CLASS_WORDS or (is_source and not child_words & UNIT_WORDS)
    return bool(children and not words & CLASS_WORDS and has_classes_below)


def _describe_ambiguity(names: set[str], children: set[str]) -> tuple[str, str]:
    """Return an error message and a hint on why `names` may not be the classes. At most one is not empty."""
    if name := next((name for name in names if name.lower() in IMAGE_WORDS), None):
        siblings = format_list(sorted(sibling for sibling in names if sibling.lower() not in IMAGE_WORDS), 3)
        return f"{name} is unlikely to be a class, and stands beside {siblings}. Pass --include '{name}'.", ""
    if not children or _find_series_words(children) is not None:
        return "", ""
    if (words := _find_series_words(names)) is not None and not words & CLASS_WORDS:
        return _describe_two_class_levels(names, children), ""
    return "", f"If {format_list(sort_naturally(children), 3)} are the classes, pass --label-pattern '([^/]+)/[^/]+$'."


def _describe_two_class_levels(parents: set[str], children: set[str]) -> str:
    upper, lower = (format_list(sorted(names), 3) for names in (parents, children))
    return (
        f"The classes could be {upper}, or their subdirectories {lower}. Choose with --label-pattern: "
        "'([^/]+)/[^/]+$' takes each image's own directory, and '^([^/]+)/' the topmost."
    )


def _find_names_in_several_splits(level: Level, split: Level) -> set[str]:
    pairs = {(name, split[directory]) for directory, name in level.items() if directory in split}
    return {name for name, count in Counter(name for name, _ in pairs).items() if count > 1}


def _find_group_level(roles: DirectoryRoles, parents: list[str], labels: list[str]) -> Level | None:
    """Return the first level that divides a class into more than single images.

    Refuse folds that each have their own split, since one fold's test images are another's training images.
    """
    for level in roles.above:
        if folds := sorted(_find_names_in_several_splits(level, roles.split)):
            remedy = f"Take one with --include '{folds[0]}', or, if they hold different images, all with --no-groups."
            raise Refused(f"{format_list(folds, 3)} each hold a split of their own. {remedy}")
    counts = Counter(zip(parents, labels, strict=True)) if roles.above or roles.below else Counter()

    def is_group_level(level: Level) -> bool:
        pairs = {(level.get(directory), label) for directory, label in counts}
        row_count = sum(count for (directory, _), count in counts.items() if directory in level)
        return len(pairs) > len({label for _, label in pairs}) and len({*level.values()}) < row_count

    def is_label_level(level: Level) -> bool:
        return all(level.get(directory, "").casefold() == label.casefold() for directory, label in counts)

    # If the user's labels lie deeper than the inferred classes, that level may hold the groups.
    class_levels = [roles.classes] if any(map(is_label_level, roles.below)) else []
    return next(filter(is_group_level, [*roles.above, *class_levels, *roles.below]), None)


def _infer_labels_from_file_names(
    ids: Sequence[str], wrapper_names: list[str], options: DiscoveryOptions
) -> tuple[list[str], str]:
    """Return the labels where no directory level holds classes, and a description of their origin."""
    file_stems = [get_stem(image_id) for image_id in ids]
    plate_stems = _remove_plate_positions(file_stems)
    stems = plate_stems or file_stems
    for regex, min_share in ((_PREFIX_BEFORE_NUMBER, 0.5), (_FIRST_WORD, 1.0)):
        prefixes = [match[1] if (match := regex.match(stem)) and not _DATE.match(stem) else "" for stem in stems]
        excluded_prefixes = set(filter(_CAMERA_OR_DATE.match, set(prefixes)))
        prefixes = ["" if prefix in excluded_prefixes else prefix for prefix in prefixes]
        prefixes = _append_class_codes(stems, prefixes) if regex is _PREFIX_BEFORE_NUMBER else prefixes
        counts = Counter(filter(None, prefixes))
        if 1 < len(counts) < counts.total() and counts.total() >= min_share * len(stems):
            return prefixes, "labels from the prefixes of file names"
    if any(wrapper_names):
        return wrapper_names, "the only label from the directory"
    if options.tiles or options.tile_size:
        return file_stems, "each file as one class"
    return wrapper_names, "no labels, as the names give a plate's wells" if plate_stems else "no labels"


def _are_specimen_directories(level: Level, parents: Sequence[str], ids: Sequence[str]) -> bool:
    """Return whether the directories of `level` are named after their slides or patients, and not after classes."""
    pairs = [(level[parent], image_id) for parent, image_id in zip(parents, ids, strict=True) if parent in level]
    names = {name for name, _ in pairs}
    if not names or any(CLASS_WORDS & {*split_words(name)} for name in names if _find_series_words(names)):
        return False
    if (_find_series_words(names) or set()) & UNIT_WORDS or all(map(_SPECIMEN_CODE.search, names)):
        return True
    is_own = (name == get_stem(image_id) or bool(re.search(r"\d", name)) for name, image_id in pairs)
    return len(names) == len(pairs) and all(is_own)


def _infer_labels_from_slide_names(ids: Sequence[str]) -> tuple[list[str], str]:
    """Return the labels of slides that are all named like tumour_001, with several for each word, and their origin."""
    prefixes = [match[1] if (match := _SLIDE_NAME.fullmatch(get_stem(image_id))) else "" for image_id in ids]
    counts = Counter(prefixes)
    is_class = (name and count > 1 and not {*split_words(name)} & UNIT_WORDS for name, count in counts.items())
    if len(counts) > 1 and all(is_class):
        return prefixes, "labels from the prefixes of file names"
    return [""] * len(ids), "no labels, as a slide is not a class"


def _remove_plate_positions(stems: list[str]) -> list[str] | None:
    """Return `stems` with a number in place of each one's well and what follows it, or None if they name no wells.

    Plates, rows and wells are no classes, but what precedes them can be, as in taxol_B02_s1.
    """
    for find_well in (_PLATE_POSITION.search, _BARE_WELL.match):
        if not any(find_well(stems[index]) for index in sample_indices(len(stems), 5)):
            continue
        matches = list(map(find_well, stems))
        wells = [match for match in matches if match]
        if len(wells) >= MIN_PLATE_SHARE * len(stems) and (wells[0].re is _PLATE_POSITION or _is_plate_grid(wells)):
            return [f"{match.string[: match.start()]}0" if match else "" for match in matches]
    return None


def _is_plate_grid(matches: list[re.Match[str]]) -> bool:
    """Return whether the `matches` of `_BARE_WELL` fill rows and columns. A few that start at A1 can be grades."""
    wells = {(match[0][0], int(match[0][1:])) for match in matches}
    row_count, column_count = (len({*values}) for values in zip(*wells, strict=True))
    is_grid = min(row_count, column_count) > 1 and len(wells) >= MIN_PLATE_SHARE * row_count * column_count
    return is_grid and (len(wells) >= MIN_WELL_COUNT or min(wells)[1] > 1)


def _append_class_codes(stems: Sequence[str], prefixes: list[str]) -> list[str]:
    """Extend `prefixes` by a number that belongs to the class, as in steel_304_001, but not a counter: oak_02_001."""
    examples = {prefix: stem for prefix, stem in zip(prefixes, stems, strict=True) if prefix}
    codes = {
        prefix: set[int]()
        for prefix, stem in examples.items()
        if _CLASS_CODE.match(stem, len(prefix)) and not prefix.isdecimal()
        if (words := split_words(prefix)) and words[-1] not in UNIT_WORDS
    }
    if not codes:
        return prefixes
    pairs = zip(stems, prefixes, strict=True)
    matches = [prefix in codes and _CLASS_CODE.match(stem, len(prefix)) for stem, prefix in pairs]
    for prefix, match in zip(prefixes, matches, strict=True):
        if prefix in codes:
            codes[prefix].add(int(match[1]) if match else -1)
    if any(min(values) < 0 or len(values) > MAX_CODES_PER_PREFIX or max(values) >= 10**5 for values in codes.values()):
        return prefixes
    if len(examples) > 1:
        if any(map(_is_counter_or_year, (set().union(*codes.values()), *codes.values()))):
            return prefixes
        if len(codes) == len(examples) and min(map(len, codes.values())) > 1:
            raise Refused(
                f"The classes could be {format_list(sorted(codes), 3)}, or also include the next number, as in "
                f"{examples[min(codes)]}. Say which with --label-pattern: '^([^\\d/]+)[-_ ]\\d[^/]*$' excludes it, "
                "and '([^/]+)[-_ ]\\d+\\.\\w+$' includes it."
            )
    return [match.string[: match.end()] if match else prefix for prefix, match in zip(prefixes, matches, strict=True)]


def _is_counter_or_year(numbers: set[int]) -> bool:
    is_counter = min(numbers) <= 1 and max(numbers) <= 2 * len(numbers)
    return is_counter or (len(numbers) > 1 and all(1990 <= number <= 2040 for number in numbers))


def _group_augmented_copies(paths: Sequence[str], labels: Sequence[str]) -> list[str] | None:
    """Return for each file the original that it is or was augmented from, or None if no name shows an augmentation."""
    all_names = "\n".join(path.rpartition("/")[2] for path in paths).lower()
    if not any(word in all_names for word in (".rf.", "aug", "flip", "mirror", "rot", "copy")):
        return None
    files = list(zip(map(get_stem, paths), labels, strict=True))
    originals = [f"{label}/{_AUGMENTATION_SUFFIX.sub('', stem)}".lstrip("/") for stem, label in files]
    sizes, class_sizes = Counter(originals), Counter(labels)
    groups = {
        original
        for original, (stem, label) in zip(originals, files, strict=True)
        if 1 < sizes[original] < min(MAX_AUGMENTED_COPIES + 1, class_sizes[label]) and not original.endswith(stem)
    }
    return [original if original in groups else "" for original in originals] if groups else None
