"""`Detector`, the anomaly detector that `train_detector` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import Field, StrictStr
lazy import xarray as xr  # the commands need no xarray

from ..config import options
from ..config.options import Channel, Crop, Range, ReadOptions, select_options
from ..dense.anomaly.cells import FeatureExtractor
from ..dense.anomaly.scorer import AnomalyScorer, SurfaceModel
from ..dense.predictor import predict_image
from ..dense.resampling import match_image
from ..dense.volume_prediction import predict_volume
from ..dense.volume_reader import resolve_model_options
from ..descriptors.base import ImageLike
from ..errors import EmptyMaskError, Refused, refuse_bad_image
from ..execution.session import DaskClient, open_session
from ..images.tiling import Tiling
from ..io.storage import PathLike
from ..io.stored_fields import Finite, Key, PositiveFloat, Size, StoredFields, require
from .anomaly_prediction import TileScoreTask, predict_anomalies
from .file import StoredModel
from .image_model import PredictInput


@dataclass(frozen=True, eq=False)
class Detector(StoredModel):
    """A model of good surfaces, which scores defects. `train_detector` creates one, and `load_model` reads one.

    Attributes
    ----------
    false_alarm_rate : the fraction of new good images that should score above 1.
    image_count, group_count : the good images that it was trained on, and the independent groups that they form.
    outliers : the training images that were excluded because they look defective, the worst first.
    notes : warnings about the training images and the threshold.
    held_out_scores : the scores of the good images in cross-validation, in ascending order.
    pixel_size : that of the training images, in metres, or None unless they state one and agree on it.
    training_hashes : the content hashes of the training files, which `detect` does not count as test images.
    slice_spacing : the distance between the slices of the training volumes, in their pixels; None for 2-D images.
    """

    kind = "detector"

    false_alarm_rate: Annotated[PositiveFloat, Field(le=0.5), Key("false_alarm_rate")]
    image_count: Annotated[Size, Key("image_count")]
    group_count: Annotated[Size, Key("group_count")]
    outliers: Annotated[list[StrictStr], Key("outliers")]
    notes: Annotated[list[StrictStr], Key("notes")]
    held_out_scores: Annotated[list[Finite], Key("held_out_scores")] = field(repr=False)
    scorer: AnomalyScorer = field(repr=False)
    read_options: ReadOptions = field(repr=False)
    pixel_size: Annotated[PositiveFloat | None, Key("pixel_size")] = None
    training_hashes: Annotated[Sequence[StrictStr], Key("training_hashes")] = field(default=(), repr=False)
    slice_spacing: Annotated[PositiveFloat | None, Key("slice_spacing")] = None

    @property
    def supported_rate(self) -> float:
        """The lowest false-alarm rate that the good images can confirm. A lower one is extrapolated."""
        return 1 / (self.group_count + 1)

    def score(
        self,
        image: ImageLike | xr.DataArray,
        *,
        masks: ImageLike | xr.DataArray | None = None,
        range: Range | None = None,
        page: int | None = None,
        channel: Channel | None = None,
        crop: Crop | None = None,
        float_white: float | None = None,
        pixel_size: str | None = None,
        resolution: str | None = None,
        volumes: bool | None = None,
    ) -> float:
        """Return the anomaly score of one `image`: the maximum of its `heat_map`. Above 1 is anomalous.

        An array in memory is scored in the calling thread. The parameters are those of `heat_map`.
        """
        scores = self._predict(image, masks, overrides := select_options(locals(), ReadOptions))
        is_volume = self._get_read_options(overrides, image).volumes
        if not is_volume and scores.ndim > 2 and scores.size > scores.shape[-2] * scores.shape[-1]:
            raise Refused(f"score takes one image, not {scores.shape}. For several, use heat_map(...).max(['y', 'x']).")
        with refuse_bad_image("score", image):
            if not (score := float(scores.data.max())):
                raise EmptyMaskError("every pixel is masked out, transparent or NaN")
        return score

    def heat_map(
        self,
        image: ImageLike | xr.DataArray,
        *,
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
        """Score every pixel of `image`. The result is lazy if `image` is, and does not depend on its chunks.

        Parameters
        ----------
        image : a file, a Pillow image, or an array of (y, x[, channel]); or several as `describe` takes them. A file
            or a DataArray from `open_image` is resampled to the model's pixel size. The result has the image's own
            pixels, but that of a finer pyramid has the model's. A detector of volumes takes one volume, as a file or an
            array of (z, y, x[, channel]).
        masks : which pixels to score. NaN and masked values never are.
        range, page, channel, crop, float_white : as for `extract`. They override the model's own.
        pixel_size, resolution : as for `extract`. The result is at `resolution` only for a file.
        volumes : as for `extract`, for a 2-D model. A model that was trained on volumes needs none.

        Returns
        -------
        A float32 DataArray of ([z,] y, x). Defects are where it exceeds 1, and masked pixels are 0.
        """
        return self._predict(image, masks, select_options(locals(), ReadOptions)).rename("heat_map")

    def predict(
        self,
        images: PredictInput,
        *,
        probabilities: bool = False,
        descriptors: Sequence[str] = (),
        root: PathLike | None = None,
        include: options.Globs | None = None,
        exclude: options.Globs | None = None,
        tiles: str | tuple[int, int] | None = None,
        tile_size: int | None = None,
        masks: PathLike | None = None,
        regions: bool = False,
        range: Range | None = None,
        page: int | None = None,
        channel: Channel | None = None,
        crop: Crop | None = None,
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
        """Return the table that `Model.predict` gives for one class, with each image's or tile's score as `novelty`.

        The `label` is "good" up to a score of 1. Above that, or if it failed, an image is `unfamiliar`.
        """
        discovery, cluster = options.parse_arguments(locals(), options.DiscoveryOptions, options.ClusterOptions)
        read_options = self._get_read_options(select_options(locals(), ReadOptions))
        self.scorer.verify_weights()
        task = TileScoreTask(
            self.scorer, read_options, self.pixel_size, self.slice_spacing, tiling=Tiling.from_options(discovery)
        )
        with open_session(cluster, client) as session:
            return predict_anomalies(task, images, discovery, session)

    def _get_read_options(self, overrides: dict[str, Any], image: Any = None) -> ReadOptions:
        read_options = ReadOptions.parse(self.read_options.to_dict() | overrides)
        return resolve_model_options(read_options, self.slice_spacing, image)

    def _predict(self, image: Any, masks: Any, overrides: dict[str, Any]) -> xr.DataArray:
        scorer, read_options = self.scorer, self._get_read_options(overrides, image)
        scorer.verify_weights()
        with refuse_bad_image("score", image):
            if read_options.volumes:
                return predict_volume(scorer, self.pixel_size, self.slice_spacing, image, read_options, masks)["score"]
            predictor, read_options = match_image(scorer, self.pixel_size, image, read_options, scorer.bind_shape)
            return predict_image(predictor, image, read_options, masks)["score"]

    def to_stored(self) -> StoredFields:
        stored = StoredFields({"reading": self.read_options.to_dict()})
        for part in (self, self.scorer, self.scorer.extractor):
            stored.add(part)
        self.scorer.model.add_to(stored)
        return stored

    @classmethod
    def from_stored(cls, stored: StoredFields) -> Self:
        """Build the model from `stored`, checking every shape, since the kernels check no bounds."""
        fields, extractor = stored.pop(cls), FeatureExtractor(**stored.pop(FeatureExtractor))
        count, (grey, colour) = extractor.plane_count, (2, 4) if fields.get("slice_spacing") else (1, 3)
        require(count in (grey, colour), f'key "scaling.centre" has {count} items, not {grey} or {colour}')
        scorer = AnomalyScorer(extractor, SurfaceModel.from_stored(stored, extractor), **stored.pop(AnomalyScorer))
        read_options = ReadOptions.parse(stored.pop_key("reading", dict[str, Any]))
        return cls(**fields, scorer=scorer, read_options=read_options)
