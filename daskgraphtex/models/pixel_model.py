"""`MapModel`, the pixel classifier that `train_map` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, Self

from pydantic import StrictStr
lazy import xarray as xr  # the commands need no xarray

from ..config.options import Channel, Crop, Range, ReadOptions, select_options
from ..dense.annotations import Legend
from ..dense.feature_distribution import count_descriptors
from ..dense.features import count_dense_features
from ..dense.measurement import MapScores
from ..dense.pixel_features import count_pixel_features
from ..dense.predictor import predict_image
from ..dense.resampling import match_image
from ..dense.segmenter import Perceptron, Segmenter, count_context_features
from ..dense.volume_prediction import predict_volume
from ..dense.volume_reader import resolve_model_options
from ..descriptors.base import ImageLike
from ..errors import Refused, refuse_bad_image
from ..io.stored_fields import Finite, Key, PositiveFloat, StoredFields, require
from .file import StoredModel


@dataclass(frozen=True, eq=False)
class MapModel(StoredModel):
    """A model that classifies pixels. `train_map` creates one, and `load_model` reads one.

    Attributes
    ----------
    scores : its scores on held-out annotations, or None if there were too few to hold any out.
    held_out : what was held out: "images", "volumes", "slices" or "strokes".
    notes : warnings about the annotations and the scores.
    pixel_size : that of the training images, in metres, or None if they state none.
    fraction_errors : for each fully labelled held-out image, each class's true fraction minus its mapped fraction.
    slice_spacing : the distance between the slices of the training volumes, in their pixels; None for a 2-D model.
    """

    kind = "pixel"

    scores: Annotated[MapScores | None, Key("scores")]
    held_out: Annotated[StrictStr, Key("held_out")]
    notes: Annotated[list[StrictStr], Key("notes")]
    legend: Annotated[Legend, Key("legend")] = field(repr=False)
    segmenter: Segmenter = field(repr=False)
    read_options: ReadOptions = field(repr=False)
    pixel_size: Annotated[PositiveFloat | None, Key("pixel_size")] = None
    fraction_errors: Annotated[Sequence[Sequence[Finite]], Key("fraction_errors")] = field(default=(), repr=False)
    slice_spacing: Annotated[PositiveFloat | None, Key("slice_spacing")] = None

    @property
    def classes(self) -> list[str]:
        """The names of the classes."""
        return self.legend.names

    @property
    def accuracy(self) -> float:
        """The fraction of held-out pixels that were correct, or NaN."""
        return self.scores.accuracy if self.scores else math.nan

    def map(
        self,
        image: ImageLike | xr.DataArray,
        *,
        confidence: bool = False,
        masks: ImageLike | xr.DataArray | None = None,
        range: Range | None = None,
        page: int | None = None,
        channel: Channel | None = None,
        crop: Crop | None = None,
        float_white: float | None = None,
        pixel_size: str | None = None,
        resolution: str | None = None,
        volumes: bool | None = None,
    ) -> xr.DataArray:
        """Classify every pixel of `image`. The result is lazy if `image` is, and does not depend on its chunks.

        Parameters
        ----------
        image : a file, a Pillow image, or an array of (y, x[, channel]); or several as `describe` takes them. A file
            or a DataArray from `open_image` is resampled to the model's pixel size. The result has the image's own
            pixels, but that of a finer pyramid has the model's. A model of volumes takes one volume, as a file or an
            array of (z, y, x[, channel]).
        confidence : add the coordinate `confidence`: the probability of each pixel's class, in percent.
        masks : which pixels to classify. NaN and masked values never are.
        range, page, channel, crop, float_white : as for `extract`. They override the model's own.
        pixel_size, resolution : as for `extract`. The result is at `resolution` only for a file.
        volumes : as for `extract`, for a 2-D model. A model that was trained on volumes needs none.

        Returns
        -------
        A DataArray of ([z,] y, x) in the annotations' own values. Its attributes `classes` and `values` name them.
        `unclassified` is the value of masked pixels, and `unknown` that of pixels unlike anything in training.
        """
        overrides, legend = select_options(locals(), ReadOptions), self.legend
        self.segmenter.verify_weights()
        read_options = ReadOptions.parse(self.read_options.to_dict() | overrides)
        with refuse_bad_image("map", image):
            if resolve_model_options(read_options, self.slice_spacing, image).volumes:
                layers = predict_volume(self.segmenter, self.pixel_size, self.slice_spacing, image, read_options, masks)
            else:
                predictor, read_options = match_image(self.segmenter, self.pixel_size, image, read_options)
                layers = predict_image(predictor, image, read_options, masks)
        classes = layers["classes"]
        values = xr.apply_ufunc(legend.encode_classes, classes, dask="parallelized", output_dtypes=[legend.dtype])
        values.attrs = classes.attrs | {"classes": legend.names, "values": legend.values}
        values.attrs |= {"unclassified": legend.nodata, "unknown": legend.unknown_value}
        return values.assign_coords({"confidence": layers["confidence"]} if confidence else {}).rename("map")

    def predict(self, *images: object, **options: object) -> NoReturn:
        """Refuse, since this kind of model classifies pixels and not images."""
        raise Refused("This model is from train-map, and labels pixels. Use map, whose fractions.csv sums them up.")

    def to_stored(self) -> StoredFields:
        stored = StoredFields({"reading": self.read_options.to_dict()})
        stored.add(self)
        stored.add(self.segmenter)
        stored.add(self.segmenter.local_stage, "first.")
        stored.add(self.segmenter.context_stage, "second.")
        if self.segmenter.pixel_stage:
            stored.add(self.segmenter.pixel_stage, "third.")
        return stored

    @classmethod
    def from_stored(cls, stored: StoredFields) -> Self:
        """Build the model from `stored`, checking every shape, since the kernels check no bounds."""
        fields, segmenter_fields = stored.pop(cls), stored.pop(Segmenter)
        legend, backbone = fields["legend"], segmenter_fields["backbone"]
        class_count, plane_count = len(legend.names), len(segmenter_fields["scaling"].means)
        for key, items in (("values", legend.values), ("colours", legend.colours), ("paints", legend.labels)):
            require(len(items) == class_count, f'key "legend.{key}" should have {class_count} items')
        require(plane_count in (1, 3), f'key "scaling.centre" has {plane_count} items, not 1 or 3')
        if distribution := segmenter_fields.get("distribution"):
            actual, expected = distribution.means.shape[1], count_descriptors(plane_count)
            require(actual == expected, f'array "mixture_means" has {actual} columns, not {expected}')
        input_count = count_dense_features(plane_count, has_differences=bool(fields.get("slice_spacing")))
        input_count += len(backbone.projection) if backbone else 0
        local_stage = Perceptron(**stored.pop(Perceptron, "first.", {"class": class_count, "input": input_count}))
        unit_count, pools_units = len(local_stage.hidden_bias), segmenter_fields.get("pools_units", False)
        input_count = count_context_features(unit_count, class_count, pools_units)
        context_stage = Perceptron(**stored.pop(Perceptron, "second.", {"class": class_count, "input": input_count}))
        if "third.inner" in stored.arrays:
            sizes = {"class": class_count, "input": count_pixel_features(class_count)}
            segmenter_fields["pixel_stage"] = Perceptron(**stored.pop(Perceptron, "third.", sizes))
        segmenter = Segmenter(**segmenter_fields, local_stage=local_stage, context_stage=context_stage)
        read_options = ReadOptions.parse(stored.pop_key("reading", dict[str, Any]))
        return cls(**fields, segmenter=segmenter, read_options=read_options)
