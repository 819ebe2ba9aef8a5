"""The report's sections on a store's evaluations: the headline, the rankings, the errors and the projection."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from sklearn.utils.extmath import randomized_svd

from ..datasets.collection import sample_indices
from ..estimators.base import Split, locate_chunks, submit_masked_rows
from ..evaluation.metrics import run_permutation_test
from ..evaluation.similarity import DistanceMetric, fit_metric, read_row_sample
from ..evaluation.stored import StoredEvaluation
from ..evaluation.units import has_leak
from ..execution.executor import Executor
from ..features.queries import find_usable_rows
from ..features.selection import Selection
from ..features.table import read_chunk
from ..images.tiling import Tiling
from ..store.table import StoreTable
from . import charts, results
from .overview import EvaluationContext, get_row_noun
from .results import MAX_CHART_POINTS, Section

MAX_DETAILED_EVALUATIONS = 3
SINGLE_IMAGE_CAVEAT = "every image counts as a separate specimen, so the score is too high if several show the same one"

type Ranking = list[StoredEvaluation]  # comparable evaluations, best first


def get_score(evaluation: StoredEvaluation) -> float:
    """Return the accuracy, or R² for a numeric target."""
    return evaluation.summary["r2" if evaluation.target.is_number else "accuracy"]


def is_leaky(evaluation: StoredEvaluation) -> bool:
    """Return whether a split has rows of one unit on both sides.

    The units are the current ones, so a link that was found after the evaluation was stored counts too.
    """
    predictions, sample = evaluation.predictions, evaluation.sample
    if len(predictions) == len(sample.rows) and not predictions["split"].any():  # leave-one-out is stored as one split
        return has_leak(sample.units, None)
    splits = (
        Split(evaluation.get_training_masks(tested.head(1))[0], np.isin(sample.rows, tested["row"]))
        for _, tested in predictions.groupby("split")
    )
    return has_leak(sample.units, splits)


def select_headline(evaluations: Sequence[StoredEvaluation]) -> StoredEvaluation:
    """Return the most conservative valid result among `evaluations`, which are in order of time.

    Each protocol is represented by the last model that `run` saved, or else by its best method. The lowest of those
    leads. A result under `alter`, with a leak or under `where` leads only if no more valid one exists. Of
    equally valid ones, answers for specimens come before those for rows, and then those with a positive class.
    """
    by_protocol = _group_by_summary(evaluations, "target", "protocol", "where", "alter", "by", "positive")
    candidates = [_find_last_model(group) or max(group, key=get_score) for group in by_protocol]
    priorities = list(map(_get_priority, candidates))
    candidates = [entry for entry, priority in zip(candidates, priorities, strict=True) if priority == min(priorities)]
    target = (_find_last_model(candidates) or candidates[0]).target  # scores of different targets are not comparable
    return min((entry for entry in candidates if entry.target == target), key=get_score)


def _get_priority(evaluation: StoredEvaluation) -> tuple[bool, ...]:
    """Return a key that is lowest for the evaluations that may lead."""
    summary = evaluation.summary
    defects = "alter" in summary, is_leaky(evaluation), bool(summary["where"])
    return *defects, "by" not in summary, "positive" not in summary


def _group_by_summary(evaluations: Iterable[StoredEvaluation], *keys: str) -> list[list[StoredEvaluation]]:
    """Group `evaluations` by the values of `keys` in their summaries, in order of first appearance."""
    groups: dict[tuple[object, ...], list[StoredEvaluation]] = {}
    for evaluation in evaluations:
        groups.setdefault(tuple(map(evaluation.summary.get, keys)), []).append(evaluation)
    return list(groups.values())


def _find_last_model(evaluations: Sequence[StoredEvaluation]) -> StoredEvaluation | None:
    models = (evaluation for evaluation in evaluations if "augmentations" in evaluation.summary)
    return max(models, key=lambda evaluation: evaluation.summary["time"], default=None)


def _rank_evaluations(evaluations: list[StoredEvaluation], headline: StoredEvaluation) -> list[Ranking]:
    """Rank `evaluations` among those with the same rows, splits and images. The ranking with `headline` is first."""
    ordered = sorted(evaluations, key=lambda evaluation: (evaluation is not headline, "alter" in evaluation.summary))
    groups = _group_by_summary(ordered, "protocol", "where", "target", "rows", "alter", "by", "positive")
    return [sorted(group, key=get_score, reverse=True) for group in groups]


class FeatureSpace(NamedTuple):
    """The metric of `similar` for one selection, with the features and labels of some rows that it was fitted to."""

    selection: Selection
    metric: DistanceMetric
    x: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_table(cls, table: StoreTable, features: str) -> FeatureSpace:
        selection = Selection.parse(table, features)
        rows, x = read_row_sample(table, selection, find_usable_rows(table, selection.descriptor_names)[0])
        labels, shown = table.read_column("label")[rows], sample_indices(len(x), MAX_CHART_POINTS)
        return cls(selection, fit_metric(x, labels, selection.get_origins()), x[shown], labels[shown])


class EvaluationSections:
    """Builds the sections on the evaluations of `table`, and adds their charts to `figures`."""

    def __init__(self, table: StoreTable, figures: charts.FigureSet, executor: Executor) -> None:
        self.table, self.figures, self.executor = table, figures, executor
        self.get_feature_space = cache(partial(FeatureSpace.from_table, table))

    def build(self, evaluations: list[StoredEvaluation], headline_key: str | None, descriptor: str | None) -> Section:
        """Return all sections. The evaluation stored as `headline_key` leads; without any, `descriptor` is plotted."""
        headlines, rankings = [], {False: list[Ranking](), True: list[Ranking]()}
        for is_regression in rankings:
            if candidates := [entry for entry in evaluations if entry.target.is_number == is_regression]:
                requested = [entry for entry in candidates if entry.key == headline_key]
                headlines.append(select_headline(requested or candidates))
                rankings[is_regression] = _rank_evaluations(candidates, headlines[-1])
        headlines.sort(key=lambda headline: headline.key != headline_key)
        ranked = (item for ranking in rankings[False] for item in enumerate(ranking))
        unperturbed = [(rank, evaluation) for rank, evaluation in ranked if "alter" not in evaluation.summary]
        by_rank = sorted(unperturbed, key=lambda item: (item[1] not in headlines, item[0]))
        detailed = [evaluation for _, evaluation in by_rank[:MAX_DETAILED_EVALUATIONS]]
        projected_features = detailed[0].summary["features"] if detailed else descriptor
        return {
            "headlines": [self._build_headline(entry, rankings[entry.target.is_number][0]) for entry in headlines],
            "comparisons": list(map(self._build_comparison, rankings[False])),
            "regressions": list(map(self._build_regression, rankings[True])),
            "error_analyses": list(map(self._build_error_analysis, detailed)),
            "sweep_chart": self._plot_neuron_sweep([evaluation.summary for _, evaluation in unperturbed]),
            "projection": self._build_projection(projected_features) if projected_features else None,
        }

    def _build_headline(self, evaluation: StoredEvaluation, ranking: Ranking) -> Section:
        summary, predictions, sample = evaluation.summary, evaluation.predictions, evaluation.sample
        context = EvaluationContext(
            row_noun=get_row_noun(Tiling.from_options(self.table.store.header)),
            tested_count=predictions["specimen" if "by" in summary else "row"].nunique(),
            unit_count=len(np.unique(evaluation.get_unit_indices())),
            is_leaky=is_leaky(evaluation),
        )
        caveats = []
        if len(ranking) > 1 and "augmentations" not in summary:
            caveats.append(f"this is the best of {len(ranking)} methods on the same images, which flatters it a little")
        if not (sample.has_groups or sample.specimen_source or sample.by):
            caveats.append(SINGLE_IMAGE_CAVEAT)
        return results.build_headline(summary, predictions, context._replace(minor_caveats=caveats), self.figures)

    def _build_comparison(self, ranking: Ranking) -> Section:
        best, summaries = ranking[0], [evaluation.summary for evaluation in ranking]
        if self.figures.output_directory is not None:
            self.figures.add(results.format_title("accuracy", best.summary, "protocol"), charts.plot_ranking(summaries))
        is_paired = len(ranking) > 1 and best.has_same_splits(ranking[1])
        p_value = run_permutation_test(best.get_unit_indices(), best.scores, ranking[1].scores) if is_paired else None
        return results.summarize_ranking(summaries) | {"p_value": p_value}

    def _build_regression(self, ranking: Ranking) -> Section:
        """Return the section on `ranking`, with the chart and the largest errors of the best method."""
        best, section = ranking[0], results.summarize_ranking([evaluation.summary for evaluation in ranking])
        section |= results.build_regression_analysis(best.summary, best.predictions, self.figures)
        return section | {"errors": self._attach_nearest(best, section["errors"])}

    def _build_error_analysis(self, evaluation: StoredEvaluation) -> Section:
        section = results.build_error_analysis(evaluation.summary, evaluation.predictions, self.figures)
        return section | {"errors": self._attach_nearest(evaluation, section["errors"])}

    def _attach_nearest(self, evaluation: StoredEvaluation, errors: pd.DataFrame) -> list[dict[Any, Any]]:
        """Return `errors`, whose rows are distinct, each with the nearest row that its model was trained on.

        Distances are between standardised features, since the discriminant axes were fitted to these rows' labels.
        """
        if errors.empty:
            return []
        selection, metric, *_ = self.get_feature_space(evaluation.summary["features"])
        rows, is_training, executor = evaluation.sample.rows, evaluation.get_training_masks(errors), self.executor
        chunks = locate_chunks(self.table.get_chunks(selection, rows))
        (queries,) = executor.gather([submit_masked_rows(executor, chunks, np.isin(rows, errors["row"]))])
        search = partial(_find_nearest, metric.scale, queries[np.argsort(np.argsort(errors["row"].to_numpy()))])
        matches = executor.gather([executor.submit(search, x, is_training[:, span], span.start) for x, span in chunks])
        indices, distances = map(np.array, zip(*matches, strict=True))
        nearest = rows[indices[distances.argmin(axis=0), np.arange(len(errors))]]
        nearest_truth = evaluation.target.read_values(self.table)[0][nearest]
        return errors.assign(nearest=nearest, nearest_truth=nearest_truth).to_dict("records")

    def _build_projection(self, features: str) -> Section:
        """Plot a sample of rows on two discriminant axes, or else on two principal components."""
        selection, metric, x, labels = self.get_feature_space(features)
        if is_discriminant := metric.axes.shape[1] >= 2:
            points = (x - x.mean(axis=0)) @ metric.axes[:, :2]
        else:
            u, sigma, _ = randomized_svd((x - x.mean(axis=0)) / metric.scale, min(2, *x.shape), random_state=0)
            points = np.pad(u * sigma, ((0, 0), (0, 2 - len(sigma))))
        chart = self.figures.add_inline("map", charts.plot_projection(points, labels))
        return {"features": selection.text, "is_discriminant": is_discriminant, "chart": chart}

    def _plot_neuron_sweep(self, summaries: list[dict[str, Any]]) -> str | None:
        """Return the chart of accuracy against Q, if one method was evaluated with several."""
        curves: dict[str, dict[int, float]] = {}
        for summary in summaries:
            if match := re.fullmatch(r"([^,/]+)/Q(\d+)", summary["features"]):
                name = ", ".join(filter(None, (match[1], summary["classifier"], summary["protocol"], summary["where"])))
                curves.setdefault(name, {})[int(match[2])] = summary["accuracy"]
        curves = {name: curve for name, curve in curves.items() if len(curve) > 1}
        return self.figures.add_inline("sweep", charts.plot_neuron_sweep(curves)) if curves else None


def _find_nearest(
    scale: np.ndarray, queries: np.ndarray, chunk: Any, is_candidate: np.ndarray, offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest candidate in `chunk`: its index plus `offset`, and a distance that ranks chunks."""
    queries, points = ((x - queries.mean(axis=0)) / scale.astype(x.dtype) for x in (queries, read_chunk(chunk)))
    distances = np.where(is_candidate, np.einsum("ij,ij->i", points, points) - 2 * queries @ points.T, np.inf)
    return offset + distances.argmin(axis=1), distances.min(axis=1)
