"""Pairing images with their masks or annotations by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations, product, takewhile
from posixpath import splitext

from .layouts import IMAGE_WORDS, MASK_WORDS, get_stem, split_words

MAX_DEPTH = 6
ROLE_WORDS = MASK_WORDS | IMAGE_WORDS | {"ground", "jpeg"}  # the names of an image and its mask need not share these

type PairingKey = tuple[tuple[str, ...], str]  # a path's directories and stem, without ROLE_WORDS


def group_masks(images: Sequence[str], masks: Sequence[str]) -> list[list[str]]:
    """Return all the masks of each image, whose paths may have further directories and a prefix or suffix.

    A mask belongs to the longest stem that it starts or ends with. Failing that, its directory's name counts.
    """
    image_keys = _build_pairing_keys(images)
    image_directories = {name for directories, _ in image_keys for name in directories}
    image_stems, groups = {stem for _, stem in image_keys}, defaultdict[PairingKey, list[str]](list)
    for mask, (directories, stem) in zip(masks, _build_pairing_keys(masks), strict=True):
        stems = [part for name in (stem, *directories[-1:]) for part in _list_partial_stems(name)]
        if (image_stem := next((part for part in (*stems, "") if part in image_stems), None)) is not None:
            groups[tuple(name for name in directories if name in image_directories), image_stem].append(mask)
    if any(matches := _match_keys(image_keys, groups)):
        return [group or [] for group in matches]
    return [[mask] if mask else [] for mask in pair_masks(images, masks)]


def _list_partial_stems(stem: str) -> list[str]:
    """Return the leading words of `stem`, longest first, and then what follows each prefix that has no number."""
    words = stem.split()
    prefix_length = len(list(takewhile(str.isalpha, words[:-1])))
    leading_parts = [words[:count] for count in range(len(words), 0, -1)]
    return [" ".join(part) for part in (*leading_parts, *(words[count + 1 :] for count in range(prefix_length)))]


def pair_masks(images: Sequence[str], masks: Sequence[str]) -> list[str | None]:
    """Return each image's mask: it has the image's stem, and its directories are a subsequence of the image's.

    `ROLE_WORDS` are ignored, as is a directory or a last word that all masks share.
    """
    if not masks:
        return [None] * len(images)
    image_keys, mask_keys = _build_pairing_keys(images), _build_pairing_keys(masks)
    wrappers = set.intersection(*({*directories} for directories, _ in mask_keys))
    wrappers -= {name for directories, _ in image_keys for name in directories}
    mask_keys = [(tuple(name for name in names if name not in wrappers), stem) for names, stem in mask_keys]
    for keys, candidates in product(*((keys, _strip_shared_last_word(keys)) for keys in (image_keys, mask_keys))):
        if any(matches := _match_keys(keys, dict(zip(candidates[::-1], masks[::-1], strict=True)))):
            break
    exact_matches = {splitext(mask)[0].lower(): mask for mask in masks}
    return [exact_matches.get(splitext(image)[0].lower(), mask) for image, mask in zip(images, matches, strict=True)]


def _build_pairing_keys(paths: Iterable[str]) -> list[PairingKey]:
    def strip_role_words(name: str) -> str:
        return " ".join(word for word in split_words(name) if word not in ROLE_WORDS)

    split_directory = cache(lambda path: tuple(filter(None, map(strip_role_words, path.split("/"))))[-MAX_DEPTH:])
    return [(split_directory(path.rpartition("/")[0]), strip_role_words(get_stem(path))) for path in paths]


def _strip_shared_last_word(keys: list[PairingKey]) -> list[PairingKey]:
    last_words = {stem.rpartition(" ")[2] for _, stem in keys}
    if len(last_words) > 1 or not last_words.pop().isalpha():
        return keys
    return [(directories, stem.rpartition(" ")[0]) for directories, stem in keys]


def _match_keys[T](image_keys: list[PairingKey], masks: dict[PairingKey, T]) -> list[T | None]:
    """Return the closest mask for each key. A mask that fits several images goes to an exact match, or to none."""
    list_subpaths = cache(lambda names: [part for n in range(len(names), -1, -1) for part in combinations(names, n)])
    closest = {
        (names, stem): next(((part, stem) for part in list_subpaths(names) if (part, stem) in masks), None)
        for names, stem in image_keys
    }
    counts = Counter(closest.values())
    matches = {key: masks[match] for key, match in closest.items() if match and (match == key or counts[match] == 1)}
    return [matches.get(key) for key in image_keys]
