"""A saved model's answers for specimens: the rows that share a value of the `by` column."""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from ..errors import Refused
from ..evaluation.answers import Answers
from ..evaluation.calibration import Bounds, clip_to_bounds, discount_by_novelty
from ..evaluation.pooling import Pooling, SpecimenScores, build_specimen_columns
from ..evaluation.rules import ClassRule, NumberRule, limit_scores
from ..evaluation.sample import format_by_advice
from ..features.targets import find_missing_values
from ..formatting import format_count
from ..progress import log_info
from .prediction import ColumnPredictions

SCORE_COLUMN = "_score_{}"  # of the rows' table, by class index


class PoolingModel(Protocol):
    """The part of `Model` that pooling uses."""

    classes: list[str]
    bounds: Bounds
    interval: tuple[float, float]
    row_rule: ClassRule | None
    specimen_class_rule: ClassRule | None
    specimen_number_rule: NumberRule | None

    @property
    def positive_index(self) -> int | None: ...

    def build_class_columns(
        self, predicted: np.ndarray, posteriors: np.ndarray, novelty: np.ndarray, probabilities: bool
    ) -> dict[str, np.ndarray]: ...


class SpecimenAnswers(NamedTuple):
    """`answers`, and each specimen's median `novelty`."""

    answers: Answers
    novelty: np.ndarray


def pool_predictions(model: PoolingModel, table: pd.DataFrame, specimens: np.ndarray) -> SpecimenAnswers:
    """Pool the rows of `table`, which has the model's scores and probabilities, by the indices `specimens`.

    A model that was trained without groups has no rule for specimens, and averages its rows' predictions.
    """
    novelty = table["novelty"].groupby(specimens).median().to_numpy()
    if not model.classes:
        number_rule = model.specimen_number_rule or NumberRule()
        scores, pooling = SpecimenScores(table[["value"]].to_numpy(float), specimens), number_rule.pooling
        answers = Answers(clip_to_bounds(number_rule.predict(scores.pool(pooling)), model.bounds))
    elif rule := model.specimen_class_rule:
        columns = [SCORE_COLUMN.format(index) for index in range(len(model.classes))]
        scores, pooling = SpecimenScores(limit_scores(table[columns].to_numpy(float)), specimens), rule.pooling
        probabilities = rule.predict(scores.pool(pooling))
        predicted = rule.decide(probabilities, model.positive_index)
        answers = Answers(
            predicted, discount_by_novelty(probabilities, novelty) if rule.threshold is None else probabilities
        )
    else:
        columns = [f"probability_{label}" for label in model.classes]
        scores, pooling = SpecimenScores(table[columns].to_numpy(float), specimens), Pooling()
        probabilities, rule = scores.pool(pooling), model.row_rule
        predicted = rule.decide(probabilities, model.positive_index) if rule else probabilities.argmax(axis=1)
        answers = Answers(predicted, probabilities)
    answers.row_counts, answers.deciding_rows = scores.row_counts, scores.find_deciding_rows(pooling, answers.predicted)
    answers.poolings[pooling] = len(novelty)
    return SpecimenAnswers(answers, novelty)


def build_specimen_table(model: PoolingModel, predictions: ColumnPredictions, probabilities: bool) -> pd.DataFrame:
    """Return one row for each value of the column `predictions.by`, in order of first appearance."""
    table, by, by_values = predictions.table, predictions.by, predictions.rows.read_column(predictions.by)
    if (is_missing := find_missing_values(by_values)).all():
        raise Refused(f"--by {by}: no row has a {by}. {format_by_advice(by)}")
    if is_missing.any():
        log_info(f"{format_count(int(is_missing.sum()), 'row has', 'rows have')} no {by}, and so no answer.")
    specimens, names = pd.factorize(by_values[~is_missing])
    table = table[~is_missing]
    is_failed = (table["error"] != "").to_numpy()
    if is_failed.all():
        raise Refused(f"Every image failed. {table['image'].iloc[0]}: {table['error'].iloc[0]}.")
    indices, answered = pd.factorize(specimens[~is_failed])
    answers, novelty = pool_predictions(model, table[~is_failed], indices)

    if answers.probabilities is None:
        offsets = model.specimen_number_rule.interval if model.specimen_number_rule else model.interval
        low, high = (clip_to_bounds(answers.predicted + offset, model.bounds) for offset in offsets)
        columns = {"value": answers.predicted, "low": low, "high": high, "unfamiliar": novelty > 1, "novelty": novelty}
    else:
        columns = model.build_class_columns(answers.predicted, answers.probabilities, novelty, probabilities)
    columns |= build_specimen_columns(answers.row_counts, answers.deciding_rows, table["image"].to_numpy()[~is_failed])
    result = pd.DataFrame(columns, answered).reindex(range(len(names))).reset_index(drop=True)
    result["unfamiliar"], result["rows"] = result["unfamiliar"].eq(True), result["rows"].fillna(0).astype(int)
    first_errors = table["error"].groupby(specimens).first().to_numpy()
    result.insert(list(result).index("unfamiliar") + 1, "error", np.where(result["rows"] == 0, first_errors, ""))
    result.insert(list(result).index("rows") + 1, "failed_rows", np.bincount(specimens, is_failed).astype(int))
    result.insert(0, by, names)
    return result
