"""Protocols, which split rows for training and testing, and the choice of a default that does not leak."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any, Literal, Protocol

import numpy as np
import pandas as pd
from pydantic import Field

from ..config.settings import NonNegativeInt, PositiveInt, Settings, Spec, is_spec, parse_spec
from ..datasets.collection import sort_naturally
from ..errors import Refused
from ..estimators.base import Estimator, Split
from ..formatting import format_count, format_list
from .sample import Sample
from .units import count_units_per_class, find_leaking_rows
lazy from ..estimators.scikit import format_scikit_object  # it loads scikit-learn

MAX_SPLITS, MAX_SPLIT_ROWS = 5_000, 200_000_000
# A costly estimator gets five folds past the first of these, and a single split past both the others.
FEWER_FOLDS_ROW_COUNT, SINGLE_SPLIT_ROW_COUNT, SINGLE_SPLIT_UNIT_COUNT = 3000, 10_000, 2000


class Splitter(Protocol):
    """Any object with scikit-learn's `split`."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[Any, Any]]: ...


class SplitProtocol(Settings):
    """A way to split rows for training and testing. A subclass implements `iter_splits`."""

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        raise NotImplementedError

    def list_valid_splits(self, sample: Sample) -> list[Split]:
        """Return the splits of `sample`. Refuse too many, or ones that cannot train or test a model."""
        splits: list[Split] = []
        for split in self.iter_splits(sample):
            if len(splits) >= min(MAX_SPLITS, MAX_SPLIT_ROWS // len(sample.y)):
                raise Refused(
                    f"{self.kind} needs more fits than the limit for these rows, {len(splits):,}. "
                    "Ask for fewer splits, as with --protocol kfold:folds=5."
                )
            # In leave-one-out, the only row of one of two classes is simply counted as wrong.
            if not _can_train(sample, split) and not isinstance(self, LeaveOneOutProtocol):
                classes = sample.classes[sample.y[split.train]]
                remainder = f'only the class "{classes[0]}"' if len(classes) else "no rows"
                raise self._build_error(sample, f"{remainder} to train on")
            splits.append(split)
        if not any(np.isin(sample.y[test], sample.y[train]).any() for train, test in splits):
            raise self._build_error(sample, "no class on both sides of a split")
        return splits

    def _build_error(self, sample: Sample, remainder: str) -> Refused:
        """Return the error that this protocol leaves `remainder`, naming the classes that have a single unit."""
        if not (classes := sort_naturally(sample.classes[count_units_per_class(sample.units, sample.y) < 2])):
            return Refused(f"{self.kind} leaves {remainder}. Choose another protocol, or add images.")
        subject = f"The rows of {'each of ' * (len(classes) > 1)}{format_list(classes)}"
        return Refused(
            f"{self.kind} leaves {remainder}. {subject if len(sample.classes) > 1 else 'All rows'} come from one image "
            f"or one group, so they cannot be both trained on and tested. {sample.format_specimen_advice()}"
        )


class LeaveOneOutProtocol(SplitProtocol):
    """Each row is tested against all others, regardless of its unit."""

    kind = "loo"

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        return _iter_folds(np.arange(len(sample.y)))


class UnitProtocol(SplitProtocol):
    """Random splits of whole units. A subclass has the setting `apart`, and implements `split_units`.

    With `apart="groups"`, groups and duplicates stay on one side. With "all", so do overlapping images and inferred
    specimens, and the rows in the gap of a scene that is cut into cells are on neither side.
    """

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        if self.to_dict()["apart"] == "groups":
            yield from self.split_units(replace(sample, units=sample.explicit_units))
            return
        for split in self.split_units(sample.select_rows(~sample.is_gap)):
            masks = np.zeros((2, len(sample.y)), bool)
            masks[:, ~sample.is_gap] = split
            yield Split(*masks)

    def split_units(self, sample: Sample) -> Iterator[Split]:
        raise NotImplementedError


class KFold(UnitProtocol):
    """Stratified folds. There are never more folds than units."""

    kind = "kfold"

    folds: Annotated[int, Field(ge=2, lt=2**31)] = 10
    repeats: PositiveInt = 1
    seed: NonNegativeInt = 0
    apart: Literal["groups", "all"] = "groups"

    def split_units(self, sample: Sample) -> Iterator[Split]:
        for ranks in _iter_shuffled_ranks(sample.compute_strata(), self.repeats, self.seed):
            yield from _iter_folds((ranks % self.folds)[sample.units])


class Holdout(UnitProtocol):
    """Stratified random splits, with the fraction `train` of the units for training."""

    kind = "holdout"

    train: Annotated[float, Field(gt=0, lt=1)] = 0.5
    repeats: PositiveInt = 10
    seed: NonNegativeInt = 0
    apart: Literal["groups", "all"] = "groups"

    def split_units(self, sample: Sample) -> Iterator[Split]:
        sizes = np.bincount(strata := sample.compute_strata())
        training_sizes = np.clip(np.floor(self.train * sizes + 0.5), 1, np.maximum(sizes - 1, 1))
        first_test_ranks = (np.cumsum(sizes) - sizes + training_sizes)[strata]
        for ranks in _iter_shuffled_ranks(strata, self.repeats, self.seed):
            train = (ranks < first_test_ranks)[sample.units]
            yield Split(train, ~train)


class LeaveGroupOut(SplitProtocol):
    """Each group is tested against all other rows."""

    kind = "leave-group-out"

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        group_indices, names = pd.factorize(sample.groups, sort=True)
        if (ungrouped_count := int((sample.groups == "").sum())) or len(names) < 2:
            ungrouped = f"{format_count(ungrouped_count, 'row has', 'rows have')} none"
            cause = ungrouped if ungrouped_count else f'all are in "{names[0]}"'
            raise Refused(
                f"{self.kind} needs every row in one of two or more groups, and {cause}. "
                "Give groups by subdirectories, a manifest or --group-pattern."
            )
        return _iter_folds(group_indices)


class TrainOnGroup(LeaveGroupOut):
    """Each group is trained on, and all other rows are tested, as for KTH-TIPS2-b."""

    kind = "train-on-group"

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        return (Split(train=group, test=other_rows) for other_rows, group in super().iter_splits(sample))


class FixedSplit(SplitProtocol):
    """The collection's split column. Without rows marked "test", those marked "validation" are tested.

    `apart` excludes the training rows that are linked to a tested one: with "duplicates" by a duplicate or a scene,
    with "groups" also by a group, and with "all" also by an inferred specimen.
    """

    kind = "fixed"

    test: str | None = None
    apart: Literal["none", "duplicates", "groups", "all"] = "none"

    @classmethod
    def from_sample(cls, sample: Sample) -> FixedSplit | None:
        """Return the collection's own split with the strictest feasible `apart`, or None if there is no usable one.

        A split that trains on a single class, as in anomaly detection, cannot test a classifier.
        Groups that span the split stay in it if a class would otherwise lose all its training rows.
        """
        protocol, split = cls(), cls()._build_split(sample)
        if not split.test.any() or not _can_train(sample, split):
            return None
        for stricter in (cls(apart="duplicates"), cls(apart="groups"), cls(apart="all")):
            stricter_split = stricter._build_split(sample)
            keeps_classes = np.isin(sample.y[split.train], sample.y[stricter_split.train]).all()
            if not np.array_equal(stricter_split, split) and (keeps_classes or stricter.apart == "duplicates"):
                protocol, split = stricter, stricter_split
        return protocol

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        split, declared = self._build_split(sample), FixedSplit(self.test)._build_split(sample)
        if not declared.train.any() or not declared.test.any():
            values = format_list(filter(None, pd.unique(sample.split))) or "no split"
            raise Refused(
                f'fixed needs labelled rows marked "train" and "{self.test or "test"}", by a manifest\'s split '
                f"column or by directories. These have {values}."
            )
        if _can_train(sample, declared) and not _can_train(sample, split):
            raise Refused(
                f"The tested images repeat or overlap {self.count_linked_rows(sample)} of the {declared.train.sum()} "
                "for training, which leaves too few to train on. Make a new split, or ignore this one: "
                "evaluate takes --protocol kfold:apart=all, and train takes --ignore-split."
            )
        yield split

    def count_linked_rows(self, sample: Sample) -> int:
        """Return the number of training rows that `apart` excludes."""
        return int(FixedSplit(self.test)._build_split(sample).train.sum() - self._build_split(sample).train.sum())

    def _build_split(self, sample: Sample) -> Split:
        """Return the split, unchecked. If no row is marked "train", the unmarked rows are for training."""
        values = set(pd.unique(sample.split))
        other_values = values - {"", "train"} if "train" in values else set()
        test_names = ("test", "validation", *(other_values if len(other_values) == 1 else ()))
        test = sample.split == (self.test or next((name for name in test_names if name in values), "test"))
        train = (sample.split == ("train" if "train" in values else "")) & ~test
        if self.apart == "none":
            return Split(train, test)
        train, test = train & ~sample.is_gap, test & ~sample.is_gap
        units = {"duplicates": sample.scenes, "groups": sample.explicit_units, "all": sample.units}[self.apart]
        return Split(train & ~np.isin(units, units[test]) & ~np.isin(sample.scenes, sample.scenes[test]), test)


class ScikitSplits(SplitProtocol):
    """An adapter for a scikit-learn splitter. The `groups` that it is passed also hold duplicates together."""

    kind = "the splitter"
    has_spec = False

    splitter: Any

    def spec(self) -> str:
        return format_scikit_object(self.splitter)

    def iter_splits(self, sample: Sample) -> Iterator[Split]:
        # Units are numbered in the order of the groups' names, so that the splits equal those by the names.
        units, has_group, rows = sample.explicit_units, sample.groups != "", np.arange(len(sample.y))
        ranks = len(rows) + np.arange(units.max() + 1)
        np.minimum.at(ranks, units[has_group], pd.factorize(sample.groups[has_group], sort=True)[0])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The groups parameter is ignored")  # the notes report any leak
                splits = list(islice(self.splitter.split(rows[:, None], sample.truth, ranks[units]), MAX_SPLITS + 1))
        except ValueError as error:
            raise Refused(f"{self.spec()} cannot split these rows: {error}") from None
        return (Split(np.isin(rows, train), np.isin(rows, test)) for train, test in splits)


PROTOCOLS: dict[str, type[SplitProtocol]] = {
    cls.kind: cls for cls in (LeaveOneOutProtocol, KFold, Holdout, LeaveGroupOut, TrainOnGroup, FixedSplit)
}


def resolve_protocol(protocol: Spec | SplitProtocol | Splitter | None) -> SplitProtocol | None:
    """Return the validated protocol for a SPEC or for any object with `split`."""
    if protocol is None or isinstance(protocol, SplitProtocol):
        return protocol
    if is_spec(protocol):
        return parse_spec(protocol, PROTOCOLS, "protocol")
    if isinstance(protocol, type) or not hasattr(protocol, "split"):
        raise Refused(f"{protocol!r} should be a SPEC, or an object with split, such as GroupKFold(5).")
    return ScikitSplits(protocol)


def choose_default_protocol(sample: Sample, estimator: Estimator, fold_count: int) -> SplitProtocol:
    """Return `fold_count` folds of whole units, or fewer splits if each fit is costly and tests enough rows."""
    apart: Literal["groups", "all"] = "all" if sample.has_inferred_links else "groups"
    if not estimator.is_costly or len(sample.y) <= FEWER_FOLDS_ROW_COUNT:
        return KFold(folds=fold_count, apart=apart)
    unit_count = len(np.unique(sample.units[~sample.is_gap]))
    if len(sample.y) > SINGLE_SPLIT_ROW_COUNT and unit_count > SINGLE_SPLIT_UNIT_COUNT:
        return Holdout(train=0.8, repeats=1, apart=apart)
    return KFold(folds=5, apart=apart)


@dataclass
class SplitPlan:
    """A protocol applied to a sample: its splits, and the rows that they test."""

    protocol: SplitProtocol
    splits: list[Split] | None  # None for leave-one-out in closed form
    test_indices: np.ndarray  # into the sample, once for each split that tests the row
    split_indices: np.ndarray  # for each of `test_indices`; leave-one-out counts as one split
    exclusion_counts: dict[str, int]  # of the rows that are in no split, by reason

    @classmethod
    def from_protocol(
        cls,
        sample: Sample,
        estimator: Estimator,
        protocol: SplitProtocol | None,
        feature_count: int,
        requires_refit: bool = False,
    ) -> SplitPlan:
        """Apply `protocol` to `sample`. If it is None, choose one that keeps every unit on one side.

        `feature_count` is that of the widest selection. `requires_refit` rules out leave-one-out in closed form.
        """
        row_count = len(sample.y)
        size = row_count, feature_count, len(sample.classes)
        is_independent = sample.units.max() + 1 == row_count and not sample.has_inferred_links
        prefers_loo = is_independent and not requires_refit and estimator.is_loo_fast(*size)
        default = LeaveOneOutProtocol() if prefers_loo else choose_default_protocol(sample, estimator, 10)
        protocol = protocol or FixedSplit.from_sample(sample) or default
        if isinstance(protocol, LeaveOneOutProtocol) and sample.by and not is_independent:
            protocol = KFold(folds=max(int(sample.explicit_units.max()) + 1, 2))  # leave one specimen out
        if isinstance(protocol, LeaveOneOutProtocol):
            if np.bincount(sample.y).max() < 2:
                advice = "Add images, or extract into a new store with --tiles 4x4."
                raise Refused(f'Every class, such as "{sample.classes[0]}", has one image. {advice}')
            has_closed_form = not requires_refit and estimator.has_closed_form_loo(*size)
            loo_splits = None if has_closed_form else protocol.list_valid_splits(sample)
            return cls(protocol, loo_splits, np.arange(row_count), np.zeros(row_count, int), {})
        splits = protocol.list_valid_splits(sample)
        _check_specimens_are_whole(sample, protocol, splits)
        split_indices, test_indices = np.nonzero([split.test for split in splits])
        unused_count = int((~np.any([train | test for train, test in splits], axis=0)).sum())
        linked_count = protocol.count_linked_rows(sample) if isinstance(protocol, FixedSplit) else 0
        counts = {"in no split": unused_count - linked_count, "too like a tested row to train on": linked_count}
        counts = {reason: count for reason, count in counts.items() if count}
        return cls(protocol, splits, test_indices, split_indices, counts)

    def group_by_specimen(self, sample: Sample) -> tuple[np.ndarray, SplitPlan]:
        """Return the answer that each of `test_indices` counts towards, and the plan that tests each one's first row.

        A specimen gets an answer in each split that tests it. Without `sample.by`, each row is a specimen.
        """
        if sample.by_values is None:
            return np.arange(len(self.test_indices)), self
        specimens = pd.factorize(sample.by_values)[0][self.test_indices]
        answers = pd.factorize(self.split_indices.astype(np.int64) * len(sample.y) + specimens)[0]
        first_entries = np.unique(answers, return_index=True)[1]
        rows, split_indices = self.test_indices[first_entries], self.split_indices[first_entries]
        splits = [Split(train, np.zeros_like(test)) for train, test in self.splits or ()]
        for index, split in enumerate(splits):
            split.test[rows[split_indices == index]] = True
        return answers, replace(self, splits=splits or None, test_indices=rows, split_indices=split_indices)


def _check_specimens_are_whole(sample: Sample, protocol: SplitProtocol, splits: list[Split]) -> None:
    """Refuse `splits` that train on some rows of a value of `sample.by`, and test others."""
    if sample.by_values is None:
        return
    if len(names := pd.unique(sample.by_values[find_leaking_rows(pd.factorize(sample.by_values)[0], splits)])):
        raise Refused(
            f"--by {sample.by}: {protocol.kind} would both train on and test rows of {format_list(names)}. "
            "To keep each on one side, evaluate takes --protocol kfold, and train takes --ignore-split."
        )


def _can_train(sample: Sample, split: Split) -> bool:
    """Return whether the training rows of `split` hold two classes, or the only class of `sample`."""
    return len(np.unique(sample.y[split.train])) >= min(2, len(sample.classes))


def _iter_folds(folds: np.ndarray) -> Iterator[Split]:
    """Yield a split that tests each fold. `folds` holds each row's fold index."""
    return (Split(folds != fold, folds == fold) for fold in range(folds.max() + 1))


def _iter_shuffled_ranks(strata: np.ndarray, repeat_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield each unit's rank in `repeat_count` orders that are sorted by stratum, and random within one."""
    random = np.random.RandomState(seed)  # NumPy keeps this stream the same in every release, and so the splits
    return (np.argsort(np.lexsort((random.permutation(len(strata)), strata))) for _ in range(repeat_count))
