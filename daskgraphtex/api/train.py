"""`train`: a model with calibrated probabilities or intervals, from labelled features."""

from collections.abc import Sequence

from ..config.options import ClusterOptions, Device, SlurmOptions, parse_arguments
from ..estimators.registry import EstimatorLike, resolve_estimator_and_target
from ..evaluation.rules import OperatingPoint
from ..evaluation.source import FeatureInput, FeatureSource
from ..execution.session import DaskClient, open_session
from ..features.selection import Selection
from ..io.storage import PathLike
from ..models.file import prepare_model_output
from ..models.image_model import Model
from ..models.training import TrainingRequest
from ..progress import log


def train(
    store: FeatureInput,
    model: PathLike | None = None,
    features: str | None = None,
    classifier: EstimatorLike | None = None,
    *,
    target: str | None = None,
    by: str | None = None,
    positive: str | int | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    augment: bool = True,
    ignore_split: bool = False,
    where: str | None = None,
    descriptors: Sequence[str] = (),
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> Model:
    """Train a model on the labelled rows, and save it if `model` is given.

    Rows of one class, or without labels, give a model that only measures novelty.

    Parameters
    ----------
    store, classifier, target, where, positive : as for `evaluate`.
    model : the path to save it to. An estimator that cannot be saved without pickle is then refused.
    features : one selection. The default is every descriptor, joined.
    by : the column of the specimens that `predict` and `score` will pool, if not the groups. The model's scores are
        then for its values.
    sensitivity, specificity : choose the threshold on the probability of `positive` that gives one of these rates, such
        as 0.95, on new specimens. The model reports both, on held-out rows.
    augment : also train on rotated, recompressed, resized, noisy and blurred copies of a store's images, which must
        be accessible. Augmentations that lower the score on the original images are left out.
    ignore_split : train on every row. By default a collection's test and validation rows are held out.
    descriptors : the import path of each custom descriptor that augmentation needs.
    client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

    Returns
    -------
    The model, with its accuracy or R² on held-out rows.
    """
    (cluster_options,) = parse_arguments(locals(), ClusterOptions)
    operating_point = OperatingPoint.from_arguments(sensitivity, specificity, positive)
    source = FeatureSource(store)
    estimator, resolved_target = resolve_estimator_and_target(classifier, source.table, target)
    selection = Selection.parse_or_all(source.table, features)
    if model:
        prepare_model_output(model)
        estimator.check_savable()
    request = TrainingRequest(source, selection, estimator, resolved_target, augment, ignore_split, where, descriptors)
    request.by, request.positive, request.operating_point = by, positive, operating_point
    with open_session(cluster_options, client) as session:
        trained_model, evaluations = request.train_model(session)
    for note in evaluations[0].notes if evaluations else ():
        log.warning("%s", note)
    if model:
        trained_model.save(model)
    return trained_model
