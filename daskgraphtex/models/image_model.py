"""The model that `train` makes: it predicts a class, a number or novelty for each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import nan
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, StrictBool, StrictFloat, StrictStr
lazy import xarray as xr

from ..config import options
from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, parse_arguments
from ..descriptors.base import BUILT_IN_DESCRIPTORS, ImageLike, find_descriptor_class
from ..descriptors.record import is_pretrained, is_record, parse_read_options
from ..errors import Refused
from ..estimators.base import FittedModel, list_batches
from ..estimators.novelty import MahalanobisModel
from ..estimators.registry import CLASSIFIER_MODELS, REGRESSOR_MODELS
from ..estimators.scikit import ScikitModel
from ..evaluation.calibration import Calibration, clip_to_bounds, discount_by_novelty
from ..evaluation.rules import ClassRule, NumberRule
from ..execution.session import ClusterSession, DaskClient, open_session
from ..features.selection import SelectedFeatures
from ..images.requirements import DETECTOR_REMEDY, InputRequirements
from ..images.volume_arrays import name_volume_dims
from ..io.storage import PathLike
from ..io.stored_fields import UNIQUE, Finite, Fraction, Index, Int64, Key, StoredFields, require
from .file import StoredModel
from .prediction import ImagePredictor
from .specimen_answers import SCORE_COLUMN, build_specimen_table
from .training_images import TrainingImages, hash_features

MAX_BATCH_SCORES = 2**22  # rows × classes
FEATURE_HASH_COLUMN = "_feature_hash"
ONE_CLASS_SIZE_TOLERANCE = 1.25

type PredictInput = ImageLike | Sequence[ImageLike] | pd.DataFrame | xr.DataArray | xr.Dataset
Label = StrictStr | StrictBool | Int64 | Finite
Labels = Annotated[list[Label], UNIQUE]
# A descriptor's name, its record, the indices of the selected features, and their names.
StoredPart = tuple[StrictStr, dict[str, Any], Annotated[list[Index], Field(min_length=1)], list[StrictStr]]


@dataclass(eq=False, kw_only=True)
class Model(StoredModel):
    """A model that labels new images. `train` returns one, and `load_model` reads one.

    Attributes
    ----------
    features, classifier, target : the feature selection, the estimator's SPEC and the predicted column.
    classes : the labels that it can predict; empty for regression. With one class, it only measures novelty.
    protocol : how its scores were measured.
    accuracy, balanced_accuracy, chance, r2, rmse, mae, baseline, confounder : as in an `Evaluation`, on held-out
        images without augmentation.
    by, positive, auc, average_precision, sensitivity, specificity : as in that `Evaluation`.
    threshold, specimen_threshold : the probability from which a row, and a specimen, is labelled `positive`, or None.
    alterations : the augmentations that it was trained with.
    """

    kind = "image"

    features: Annotated[StrictStr, Key("features")]
    classifier: Annotated[StrictStr, Key("classifier")]
    target: Annotated[StrictStr, Key("target")]
    classes: Annotated[list[str], Key("classes", Labels)]
    protocol: Annotated[StrictStr, Key("protocol")]
    accuracy: Annotated[Fraction, Key("accuracy")] = nan
    balanced_accuracy: Annotated[Fraction, Key("balanced_accuracy")] = nan
    chance: Annotated[Fraction, Key("chance")] = nan
    by: Annotated[StrictStr | None, Key("by")] = None
    positive: Annotated[str | None, Key("positive", Label | None)] = None
    auc: Annotated[Fraction, Key("auc")] = nan
    average_precision: Annotated[Fraction, Key("average_precision")] = nan
    sensitivity: Annotated[Fraction, Key("sensitivity")] = nan
    specificity: Annotated[Fraction, Key("specificity")] = nan
    r2: Annotated[StrictFloat, Key("r2")] = nan
    rmse: Annotated[Finite, Key("rmse")] = nan
    mae: Annotated[Finite, Key("mae")] = nan
    baseline: Annotated[Finite, Key("baseline")] = nan
    confounder: Annotated[StrictStr | None, Key("confounder")] = None
    alterations: Annotated[list[StrictStr], Key("alterations")]
    calibration: Annotated[Calibration, Key("calibration")] = field(repr=False)
    # A model with a threshold has `row_rule` in place of `calibration`. One of grouped rows has a rule for specimens.
    row_rule: Annotated[ClassRule | None, Key("row_rule")] = field(default=None, repr=False)
    specimen_class_rule: Annotated[ClassRule | None, Key("specimen_class_rule")] = field(default=None, repr=False)
    specimen_number_rule: Annotated[NumberRule | None, Key("specimen_number_rule")] = field(default=None, repr=False)
    # What is added to a predicted number for the ends of its interval, and the limits of the target's scale.
    interval: Annotated[tuple[Finite, Finite], Key("interval")] = field(repr=False)
    bounds: Annotated[tuple[Finite | None, Finite | None], Key("bounds")] = field(default=(None, None), repr=False)
    novelty_threshold: Annotated[Finite, Key("familiar_within")] = field(repr=False)  # a squared distance
    input_requirements: Annotated[InputRequirements, Key("expected")] = field(repr=False)
    parts: list[SelectedFeatures] = field(repr=False)  # the key "parts"
    fitted_model: FittedModel = field(repr=False)  # the key "rule", and the arrays "rule.*"
    novelty_model: MahalanobisModel = field(repr=False)  # the arrays "distances.*"
    training_images: TrainingImages | None = field(default=None, repr=False)  # the arrays "training.*"

    @property
    def threshold(self) -> float | None:
        return self.row_rule.threshold if self.row_rule else None

    @property
    def specimen_threshold(self) -> float | None:
        return self.specimen_class_rule.threshold if self.specimen_class_rule else self.threshold

    @property
    def positive_index(self) -> int | None:
        return None if self.positive is None else self.classes.index(self.positive)

    def predict(
        self,
        images: PredictInput,
        *,
        probabilities: bool = False,
        by: str | None = None,
        descriptors: Sequence[str] = (),
        root: PathLike | None = None,
        include: options.Globs | None = None,
        exclude: options.Globs | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        tiles: str | tuple[int, int] | None = None,
        tile_size: int | None = None,
        masks: PathLike | None = None,
        regions: bool = False,
        range: options.Range | None = None,
        page: int | None = None,
        channel: options.Channel | None = None,
        crop: options.Crop | None = None,
        mask_value: int | str | None = None,
        float_white: float | None = None,
        pixel_size: str | None = None,
        resolution: str | None = None,
        volumes: bool | None = None,
        client: DaskClient | None = None,
        workers: int | None = None,
        scheduler: PathLike | None = None,
        slurm: options.SlurmOptions | None = None,
        wait: float | None = None,
        device: options.Device | None = None,
    ) -> pd.DataFrame:
        """Predict for images, or for stored features. A large collection runs on a cluster.

        Images are tiled and read as the training images were. An incompatible one, such as a grey image for a model
        of colour, fails. If all fail, the request is refused.

        Parameters
        ----------
        images : a file, a directory, a manifest or a DataFrame of paths; an array, a Pillow image, or a list of those
            and of paths; or features, as a store's path, a Dataset or a DataArray.
        probabilities : add a column `probability_<class>` for every class.
        by : give one answer for each value of this column, such as "group", "parent" or "patient". If no table gives
            the images any columns, their subdirectories serve.
        descriptors : the import path of each custom descriptor that a loaded model needs.
        root, include, exclude, masks, group_column, group_pattern : as for `extract`.
        tiles, tile_size, regions, range, page, channel, crop, mask_value, float_white : override the model's values.
        pixel_size, resolution, volumes : as for `extract`.
        client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

        Returns
        -------
        One row for each image or tile: `image`, `label`, `probability` (that the label is correct), `unfamiliar` (it
        is out of distribution), `error` (empty unless it failed), `novelty` (its distance from the nearest class,
        which is over 1 if it is unfamiliar), `runner_up` and `runner_up_probability`. In regression, `value` and its
        90% interval `low` to `high` replace the labels and probabilities. A one-class model gives no probability or
        runner-up, and no label to an unfamiliar image. Tiles also have `parent`, `top`, `left`, `height` and `width`.
        With `by`, that column replaces `image`, and `rows`, `failed_rows` and `deciding_image_1` to 3 are added.
        """
        discovery, reading, cluster = parse_arguments(locals(), DiscoveryOptions, ReadOptions, ClusterOptions)
        images = name_volume_dims(images) if self.parts[0].record.get("reading_volumes") else images
        if by and len(self.classes) == 1:
            raise Refused("--by pools labels or numbers, and this model only measures novelty. Leave it out.")
        requirements = self.input_requirements
        is_one_class_tiling = len(self.classes) == 1 and bool(discovery.tiles or discovery.tile_size)
        if is_one_class_tiling:  # the features of another size vary more or less, which moves every novelty
            sides = requirements.sides or requirements.image_sides
            requirements = replace(requirements, sides=sides, size_tolerance=ONE_CLASS_SIZE_TOLERANCE)
        with open_session(cluster, client) as session:
            predictor = self.create_predictor(discovery, reading, descriptors, session, probabilities, bool(by))
            if by:
                return build_specimen_table(self, predictor.predict_with_column(images, by), probabilities)
            table = replace(predictor, requirements=requirements).predict(images)
        if is_one_class_tiling and not requirements.sides and table["unfamiliar"].mean() > 0.5:
            raise Refused(
                "This one-class model was trained on whole images, whose size it does not record. Most of these tiles "
                f"are unfamiliar to it, as tiles of another size are. Predict whole images, or {DETECTOR_REMEDY}."
            )
        return table

    def create_predictor(
        self,
        discovery: DiscoveryOptions,
        reading: ReadOptions,
        descriptors: Sequence[str],
        session: ClusterSession,
        probabilities: bool = False,
        has_scores: bool = False,
    ) -> ImagePredictor:
        """Return the predictor of one call. `has_scores` adds what pooling and `score` need to its table."""
        predict_rows = partial(
            replace(self, training_images=None)._predict_rows, probabilities or has_scores, has_scores
        )
        arguments = self.parts, self.input_requirements, discovery, reading, descriptors, session
        return ImagePredictor(predict_rows, *arguments, self.target, self.classes)

    def _predict_rows(self, probabilities: bool, has_scores: bool, x: np.ndarray, indices: np.ndarray) -> pd.DataFrame:
        frames = []
        for rows in list_batches(len(x), MAX_BATCH_SCORES // (len(self.classes) + 1)):
            columns: dict[str, Any] = self.predict_features(x[rows], probabilities, has_scores)
            if has_scores:
                columns[FEATURE_HASH_COLUMN] = pd.array(hash_features(x[rows]), "UInt64")
            frames.append(pd.DataFrame(columns, indices[rows]))
        return pd.concat(frames)

    def predict_features(self, x: np.ndarray, probabilities: bool, has_scores: bool = False) -> dict[str, np.ndarray]:
        """Return the prediction columns of `predict` for `x`, which is rows × this model's features."""
        distance, labels = self.novelty_model.predict(x)[1], np.array(self.classes, object)
        novelty = np.sqrt(distance.clip(0) / max(self.novelty_threshold, 1e-12))
        novelty_columns = {"unfamiliar": novelty > 1, "novelty": novelty}
        if len(labels) == 1:
            return {"label": np.where(novelty > 1, "", labels), "probability": np.full(len(x), nan), **novelty_columns}
        predicted, margin = self.fitted_model.predict(x)
        if not self.classes:
            value = clip_to_bounds(predicted, self.bounds)
            low, high = (clip_to_bounds(value + offset, self.bounds) for offset in self.interval)
            return {"value": value, "low": low, "high": high, **novelty_columns}
        scores = self.fitted_model.compute_scores(x)
        if self.row_rule:  # a discount by novelty would move rows across the threshold
            posteriors = self.row_rule.predict(scores)
            predicted = self.row_rule.decide(posteriors, self.positive_index)
        else:
            posteriors = discount_by_novelty(self.calibration.predict_probabilities(scores, margin, distance), novelty)
            predicted = scores.argmax(axis=1)
        columns = self.build_class_columns(
            predicted, posteriors, novelty, probabilities, None if self.row_rule else scores
        )
        return columns | {SCORE_COLUMN.format(index): column for index, column in enumerate(scores.T) if has_scores}

    def build_class_columns(
        self,
        predicted: np.ndarray,
        posteriors: np.ndarray,
        novelty: np.ndarray,
        probabilities: bool,
        scores: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the columns for the class indices `predicted`. `scores`, or else `posteriors`, give the runner-up."""
        labels, rows = np.array(self.classes, object), np.arange(len(predicted))
        ranking = (posteriors if scores is None else scores).copy()
        ranking[rows, predicted] = -np.inf
        runner_up = ranking.argmax(axis=1)
        return {
            "label": labels[predicted],
            "probability": posteriors[rows, predicted],
            "unfamiliar": novelty > 1,
            "novelty": novelty,
            "runner_up": labels[runner_up],
            "runner_up_probability": posteriors[rows, runner_up],
            **{f"probability_{label}": posteriors[:, index] for index, label in enumerate(labels) if probabilities},
        }

    def to_stored(self) -> StoredFields:
        model = self.fitted_model.to_savable() if isinstance(self.fitted_model, ScikitModel) else self.fitted_model
        model_names = {cls: name for name, cls in (CLASSIFIER_MODELS | REGRESSOR_MODELS).items()}
        stored = super().to_stored()
        stored.keys["parts"] = [(part.name, part.record, part.columns, part.names) for part in self.parts]
        stored.keys["rule"] = model_names[type(model)]
        stored.add(model, "rule.")
        stored.add(self.novelty_model, "distances.")
        if self.training_images:
            self.training_images.add_to(stored)
        return stored

    @classmethod
    def from_stored(cls, stored: StoredFields) -> Self:
        fields, model_name = stored.pop(cls), stored.pop_key("rule", StrictStr)
        class_count, requirements = len(fields["classes"]), fields["input_requirements"]
        model_class = (CLASSIFIER_MODELS if class_count else REGRESSOR_MODELS).get(model_name)
        if model_class is None:
            raise ValueError(f'key "rule" is {model_name!r:.60}, which cannot predict {class_count} classes')
        needs_sides = requirements.sides or requirements.tiles
        require(not needs_sides or len(requirements.sides) == 2, 'key "expected.sides" should have 2 items')
        require(len(requirements.image_sides) != 1, 'key "expected.image_sides" should have 2 items')
        parts = [_load_part(*part) for part in stored.pop_key("parts", list[StoredPart])]
        require(len({part.name for part in parts}) == len(parts) > 0, 'key "parts" is empty, or has duplicate names')
        sizes = {"feature": sum(len(part.columns) for part in parts), "class": class_count, "output": class_count or 1}
        fitted_model = model_class(**stored.pop(model_class, "rule.", sizes))
        fitted_model.validate(class_count)
        novelty_model = MahalanobisModel(**stored.pop(MahalanobisModel, "distances.", sizes))
        positive = fields.get("positive")
        require(positive is None or positive in fields["classes"], 'key "positive" is not one of the classes')
        for rule in filter(None, (fields.get("row_rule"), fields.get("specimen_class_rule"))):
            rule.validate(class_count)
            require(rule.threshold is None or positive is not None, 'a threshold needs the key "positive"')
        fields["training_images"] = TrainingImages.pop_from(stored)
        return cls(**fields, parts=parts, fitted_model=fitted_model, novelty_model=novelty_model)


def _load_part(name: str, record: dict[str, Any], columns: list[int], feature_names: list[str]) -> SelectedFeatures:
    """Validate one descriptor's selected features. A custom descriptor is not imported, so nor is it validated."""
    subject, name_count = f"part {name!r:.60}", len(feature_names)
    require(name_count in (0, len(columns)), f"{subject} has {name_count} names for {len(columns)} columns")
    if record:
        require(is_record(record) and isinstance(record["descriptor"], str), f"{subject} has an incomplete record")
        parse_read_options(record)
    if record.get("descriptor") in BUILT_IN_DESCRIPTORS:
        cls = find_descriptor_class(record["descriptor"])
        descriptor = cls.parse({key: record[key] for key in cls.get_fields() if key in record})
        if not feature_names and not is_pretrained(record):
            feature_count = len(descriptor.feature_names())
            require(max(columns) < feature_count, f"{subject} selects column {max(columns)} of {feature_count}")
    return SelectedFeatures(name, record, np.array(columns), np.array(feature_names, object))
