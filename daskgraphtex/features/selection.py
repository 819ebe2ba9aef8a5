"""Selections of features: whole descriptors, their named blocks, or several descriptors concatenated."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..config.settings import describe_unknown_name
from ..descriptors.record import is_pretrained
from ..errors import Refused
from .origins import FeatureOrigins


class FeatureCatalog(Protocol):
    """The part of `FeatureTable` that a selection is resolved against."""

    name: str
    descriptors: list[str]

    def read_feature_labels(self, descriptor: str) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray]: ...

    def require_descriptors(self) -> list[str]: ...


class SelectedFeatures(NamedTuple):
    """The selected features of one descriptor. Each array has one entry per feature."""

    name: str
    record: dict[str, Any]
    columns: np.ndarray  # indices in the table that they were selected from
    names: np.ndarray = np.empty(0, object)  # a model of format 1 has none, and its columns are the descriptor's
    is_summary: np.ndarray = np.empty(0, bool)
    blocks: np.ndarray = np.empty(0, object)

    def reindex(self, feature_names: Iterable[str]) -> SelectedFeatures:
        """Return the same features, with `columns` as indices into `feature_names`."""
        if not len(self.names):
            if (last_column := self.columns.max()) >= (feature_count := len(list(feature_names))):
                raise Refused(f'The model needs column {last_column} of "{self.name}", which has {feature_count}.')
            return self
        columns = {name: column for column, name in enumerate(feature_names)}
        if missing_names := [name for name in self.names if name not in columns]:
            raise Refused(f'The model needs the feature "{missing_names[0]}" of "{self.name}", which is not there.')
        return self._replace(columns=np.array([columns[name] for name in self.names]))


def split_selection(text: str) -> dict[str, list[str] | None]:
    """Parse `name`, `name/block+block` or several joined by commas into `{name: blocks}`. None means all blocks."""
    selected: dict[str, list[str] | None] = {}
    for item in text.split(","):
        name, _, blocks = map(str.strip, item.partition("/"))
        previous = selected.get(name, [])
        selected[name] = [*previous, *map(str.strip, blocks.split("+"))] if blocks and previous is not None else None
    return selected


def check_block_names(requested: list[str] | None, feature_blocks: Iterable[str], context: str) -> None:
    """Refuse a `requested` block that is not among `feature_blocks`, with a message that starts with `context`."""
    known = list(dict.fromkeys(feature_blocks))
    if unknown := [block for block in requested or () if block not in known]:
        raise Refused(f"{context}: {describe_unknown_name('block', unknown[0], known)}.")


@dataclass
class Selection:
    """Features of one or more descriptors, concatenated in the order of `parts`."""

    text: str
    parts: list[SelectedFeatures]

    @classmethod
    def parse(cls, table: FeatureCatalog, text: str) -> Selection:
        """Resolve `text`, in the syntax of `split_selection`, against the descriptors of `table`."""
        parts = []
        for name, requested in split_selection(text).items():
            if name not in table.descriptors:
                raise Refused(f"{table.name}: {describe_unknown_name('descriptor', name, table.descriptors)}.")
            record, names, blocks, is_summary = table.read_feature_labels(name)
            check_block_names(requested, blocks, name)
            columns = np.flatnonzero(np.isin(blocks, requested)) if requested else np.arange(len(blocks))
            parts.append(SelectedFeatures(name, record, columns, names[columns], is_summary[columns], blocks[columns]))
        return cls(text.replace(" ", ""), parts)

    @classmethod
    def parse_or_all(cls, table: FeatureCatalog, text: str | None) -> Selection:
        """Resolve `text`, or select every descriptor of `table` if there is none."""
        return cls.parse(table, text or ",".join(table.require_descriptors()))

    @property
    def descriptor_names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def feature_count(self) -> int:
        return sum(len(part.columns) for part in self.parts)

    def get_origins(self) -> FeatureOrigins:
        """Return the descriptor, family and block of each column. The first pretrained descriptor is the primary."""
        descriptors = np.repeat(np.arange(len(self.parts)), [len(part.columns) for part in self.parts])
        families = 2 * descriptors + np.concatenate([part.is_summary for part in self.parts])
        primary = int(np.argmax([is_pretrained(part.record) for part in self.parts]))
        blocks = np.concatenate([part.blocks for part in self.parts])
        return FeatureOrigins(descriptors, np.unique(families, return_inverse=True)[1], primary, blocks)

    def select_columns(self, table: FeatureCatalog, column_mask: np.ndarray) -> Selection:
        """Return the selection of the columns in `column_mask`, which must cover whole blocks."""
        texts, parts = [], []
        boundaries = np.cumsum([len(part.columns) for part in self.parts])[:-1]
        for part, mask in zip(self.parts, np.split(column_mask, boundaries), strict=True):
            if mask.any():
                parts.append(SelectedFeatures(part.name, part.record, *(array[mask] for array in part[2:])))
                is_complete = mask.sum() == len(table.read_feature_labels(part.name)[1])
                texts.append(part.name if is_complete else f"{part.name}/{'+'.join(dict.fromkeys(part.blocks[mask]))}")
        return Selection(",".join(texts), parts)
