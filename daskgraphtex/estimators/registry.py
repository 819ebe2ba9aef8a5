"""The built-in estimators by name, and their fitted models by the name that a model file records."""

from ..config.settings import Spec, is_spec, parse_spec
from ..errors import Refused
from ..features.table import FeatureTable
from ..features.targets import Target
from .auto import Auto
from .base import Estimator, FittedModel
from .kernel import KernelModel, KernelRidge
from .knn import KNN, KnnModel
from .lda import LDA
from .linear import LinearClassifier, LinearRegressor
from .ridge import Ridge
from .scikit import Forest, ForestModel, Logistic, ScikitAdapter, ScikitEstimator
from .svm import SVM, SvmModel

ESTIMATOR_CLASSES: tuple[type[Estimator], ...] = (Auto, LDA, KernelRidge, SVM, Ridge, Logistic, KNN, Forest)
_DUAL_PURPOSE_MODELS: dict[str, type[FittedModel]] = {"knn": KnnModel, "trees": ForestModel, "kernel": KernelModel}
CLASSIFIER_MODELS: dict[str, type[FittedModel]] = {"linear": LinearClassifier, "svm": SvmModel, **_DUAL_PURPOSE_MODELS}
REGRESSOR_MODELS: dict[str, type[FittedModel]] = {"number": LinearRegressor, **_DUAL_PURPOSE_MODELS}

type EstimatorLike = Spec | Estimator | ScikitEstimator


def resolve_estimator(classifier: EstimatorLike) -> Estimator:
    """Return the validated estimator for a SPEC, or for any object with `fit` and `predict`."""
    if isinstance(classifier, Estimator) or is_spec(classifier):
        return parse_spec(classifier, {cls.kind: cls for cls in ESTIMATOR_CLASSES}, "classifier")
    if isinstance(classifier, type) or not (hasattr(classifier, "fit") and hasattr(classifier, "predict")):
        raise Refused(f"{classifier!r} should be a SPEC, or an object with fit and predict, such as LinearSVC().")
    return ScikitAdapter(classifier)


def list_default_selections(classifier: EstimatorLike | None, descriptors: list[str]) -> list[str]:
    """Return each of `descriptors` alone, or their join for `auto`, which chooses among them itself."""
    is_auto = classifier is not None and isinstance(resolve_estimator(classifier), Auto)
    return [",".join(descriptors)] if is_auto else descriptors


def resolve_estimator_and_target(
    classifier: EstimatorLike | None, table: FeatureTable, column: str | None
) -> tuple[Estimator, Target]:
    """Return the estimator and the target, which constrain each other. The default is LDA, or ridge for numbers."""
    estimator = None if classifier is None else resolve_estimator(classifier)
    target = Target.from_column(table, column, *(estimator.get_supported_tasks() if estimator else (True, True)))
    return estimator or (Ridge() if target.is_number else LDA()), target
