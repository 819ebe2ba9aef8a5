"""Adapters to and from scikit-learn's interface, and the `logistic` and `forest` estimators that use them."""

from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
lazy from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.pipeline import Pipeline, make_pipeline
lazy from sklearn.preprocessing import StandardScaler

from ..config.settings import NonNegativeInt, PositiveInt
from ..config.sklearn_bases import BaseEstimator, ClassifierMixin
from ..errors import Refused
from ..features.origins import FeatureOrigins, find_summary_features
from ..io.stored_fields import Array, require
from .base import SMOOTHING, Estimator, FittedModel, Units, check_limit, iter_row_batches
from .linear import LinearClassifier, LinearRegressor

MAX_VALUES = 500_000_000
# The classes of scikit-learn that can be converted to arrays.
LINEAR_CLASS_NAMES = (
    *("LinearDiscriminantAnalysis", "LinearSVC", "LogisticRegression", "LogisticRegressionCV", "SGDClassifier"),
    *("RidgeClassifier", "RidgeClassifierCV", "Ridge", "RidgeCV", "LinearRegression", "LinearSVR", "SGDRegressor"),
    *("Lasso", "LassoCV", "ElasticNet", "ElasticNetCV", "HuberRegressor"),
)
FOREST_CLASS_NAMES = tuple(
    kind + task for kind in ("RandomForest", "ExtraTrees", "DecisionTree") for task in ("Classifier", "Regressor")
)


class Classifier(ClassifierMixin, BaseEstimator, Estimator):
    """An `Estimator` that also has scikit-learn's `fit`, `predict` and `decision_function`."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to the rows × features `X` and the labels `y`, as `evaluate` does to one descriptor."""
        estimator = self.copy_validated()
        x, labels = validate_data(self, X, y, dtype=(np.float64, np.float32))
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise Refused(f'There is one class, "{self.classes_[0]}". A classifier needs two or more.')
        self.check_size(len(x), x.shape[1], len(self.classes_))
        table: Any = X  # a DataArray or a DataFrame names its features
        names = table.indexes.get(table.dims[-1]) if hasattr(X, "dims") else getattr(X, "columns", None)
        family = np.unique(find_summary_features(names, x.shape[1]), return_inverse=True)[1]
        self.model_ = estimator.fit_model(x, class_indices, FeatureOrigins(np.zeros_like(family), family))
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the label of each row."""
        x = self._validate_input(X)
        return self.classes_[self.model_.predict(x)[0]]

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return rows × classes of scores, or with two classes the margin of the second."""
        x = self._validate_input(X)
        scores = self.model_.compute_scores(x)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _validate_input(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=(np.float64, np.float32))


class ScikitEstimator(Protocol):
    """Any object with scikit-learn's `fit` and `predict`."""

    def fit(self, X: Any, y: Any, /) -> Any: ...

    def predict(self, X: Any, /) -> Any: ...


@dataclass
class ForestModel(FittedModel):
    """A fitted forest as arrays. The nodes of all trees share one numbering, and a leaf is its own child.

    The leaves' predictions are a CSR matrix of nodes × outputs.
    """

    split_features: Annotated[np.ndarray, Array("feature", "i", ("node",), index_of="feature")]
    thresholds: Annotated[np.ndarray, Array("threshold", "f", ("node",))]
    children: Annotated[np.ndarray, Array("children", "i", (2, "node"), index_of="node")]
    roots: Annotated[np.ndarray, Array("roots", "i", ("tree",), index_of="node")]
    leaf_data: Annotated[np.ndarray, Array("values", "f", ("entry",), can_be_empty=True)]
    leaf_indices: Annotated[np.ndarray, Array("columns", "i", ("entry",), index_of="output")]
    leaf_indptr: Annotated[np.ndarray, Array("starts", "i", lambda sizes: (sizes["node"] + 1,))]
    class_count: Annotated[int, Array("classes", "i")]  # 0 for regression

    @classmethod
    def from_scikit(cls, forest: Any, class_count: int) -> ForestModel:
        trees = [member.tree_ for member in getattr(forest, "estimators_", [forest])]
        roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
        children, leaves = [], []
        for root, tree in zip(roots, trees, strict=True):
            is_leaf, values, nodes = tree.children_left < 0, tree.value[:, 0], np.arange(tree.node_count)
            children.append(root + np.where(is_leaf, nodes, [tree.children_left, tree.children_right]))
            outputs = values / values.sum(axis=1, keepdims=True) if class_count else values
            leaves.append(sparse.csr_array(outputs * is_leaf[:, None]))
        features = np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32)
        thresholds, csr = np.concatenate([tree.threshold for tree in trees]), sparse.vstack(leaves, "csr")
        all_children = np.hstack(children).astype(np.int32)
        return cls(features, thresholds, all_children, roots, csr.data, csr.indices, csr.indptr, class_count)

    def validate(self, class_count: int) -> None:
        """Check that every descent ends at a leaf, and the CSR matrix, whose indices SciPy does not check."""
        require(self.class_count == class_count, f'array "rule.classes" is {self.class_count}, not {class_count}')
        nodes, indptr, entry_count = np.arange(len(self.thresholds)), self.leaf_indptr, len(self.leaf_data)
        is_split = (self.children != nodes).any(axis=0)
        is_acyclic = ((self.children > nodes) | ~is_split).all()
        require(is_acyclic, 'array "rule.children" has a cycle, or a child before its parent')
        parent_counts = np.bincount(np.append(self.roots, self.children[:, is_split]), minlength=len(nodes))
        require((parent_counts == 1).all(), 'arrays "rule.roots" and "rule.children" must list each node exactly once')
        is_monotonic = indptr[0] == 0 and indptr[-1] == entry_count and (np.diff(indptr) >= 0).all()
        require(is_monotonic, f'array "rule.starts" does not rise from 0 to {entry_count}')
        require(not class_count or (self.leaf_data >= 0).all(), 'array "rule.values" holds a negative probability')

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Average, over the trees, the leaf that each row reaches."""
        node_count, tree_count, output_count = len(self.thresholds), len(self.roots), self.class_count or 1
        leaves = sparse.csr_array((self.leaf_data, self.leaf_indices, self.leaf_indptr), (node_count, output_count))
        totals = np.zeros((len(x), output_count))
        for rows in iter_row_batches(len(x), tree_count):
            batch = x[rows].astype(np.float32)  # as scikit-learn compares them
            nodes, row_indices = np.tile(self.roots, (len(batch), 1)), np.arange(len(batch))[:, None]
            while True:
                goes_right = batch[row_indices, self.split_features[nodes]] > self.thresholds[nodes]
                parents, nodes = nodes, self.children[goes_right.astype(np.intp), nodes]
                if (nodes == parents).all():
                    break
            indptr = np.arange(len(batch) + 1) * tree_count
            reached = sparse.csr_array((np.ones(nodes.size), nodes.ravel(), indptr), (len(batch), node_count))
            totals[rows] = (reached @ leaves).toarray()
        return np.log(totals / tree_count + SMOOTHING) if self.class_count else totals[:, 0] / tree_count


@dataclass
class ScikitModel(FittedModel):
    """A fitted `ScikitEstimator`."""

    estimator: Any
    classes: np.ndarray | None  # the labels that it was fitted to, by class index; None for regression
    mean_scores: np.ndarray | float = 0.0

    def compute_mean_scores(self) -> np.ndarray | float:
        return self.mean_scores

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return np.ravel(self.estimator.predict(x)).astype(float) if len(x) else np.zeros(0)
        scores = np.full((len(x), len(self.classes)), -np.inf)
        if not len(x):
            return scores
        class_indices = {label: index for index, label in enumerate(self.classes)}
        fitted_classes = [class_indices[label] for label in getattr(self.estimator, "classes_", self.classes)]
        scores[:, fitted_classes] = self._compute_raw_scores(x, len(fitted_classes))
        # The estimator's prediction gets the top score, even where its own scores tie or disagree.
        predicted = np.array([class_indices[label] for label in self.estimator.predict(x)])
        disagrees = scores.argmax(axis=1) != predicted
        scores[disagrees, predicted[disagrees]] = scores[disagrees].max(axis=1) + 1e-9
        return scores

    def _compute_raw_scores(self, x: np.ndarray, class_count: int) -> np.ndarray | float:
        if hasattr(self.estimator, "decision_function"):
            scores = self.estimator.decision_function(x)
            scores = np.column_stack([np.zeros(len(x)), scores]) if scores.ndim == 1 else scores
            if scores.shape[1] == class_count:
                return scores
        return np.log(self.estimator.predict_proba(x) + SMOOTHING) if hasattr(self.estimator, "predict_proba") else 0

    def to_savable(self) -> FittedModel:
        """Return an equivalent model that consists of arrays, or raise `Refused`."""
        *scalers, final_step = _get_savable_steps(self.estimator)
        if type(final_step).__name__ in FOREST_CLASS_NAMES:
            return ForestModel.from_scikit(final_step, 0 if self.classes is None else len(self.classes))
        weights = np.atleast_2d(final_step.coef_).astype(float)
        intercepts = np.zeros(len(weights)) + final_step.intercept_
        for scaler in reversed(scalers):
            weights = weights / scaler.scale_ if scaler.with_std else weights
            intercepts = intercepts - weights @ scaler.mean_ if scaler.with_mean else intercepts
        zeros = np.zeros(weights.shape[1])
        if self.classes is None:
            return LinearRegressor(zeros, weights[0], intercepts[0])
        if len(self.classes) == 2:
            weights, intercepts = np.vstack([zeros, weights]), np.append(0, intercepts)
        return LinearClassifier(zeros, weights, intercepts)


def _get_savable_steps(estimator: Any) -> list[Any]:
    """Return the steps of a pipeline, or the bare `estimator`. Raise `Refused` if arrays cannot represent them."""
    *scalers, final_step = [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]
    class_names = LINEAR_CLASS_NAMES if scalers else LINEAR_CLASS_NAMES + FOREST_CLASS_NAMES
    # A subclass from another package may predict differently.
    is_known = type(final_step).__module__.startswith("sklearn.") and type(final_step).__name__ in class_names
    if not (is_known and all(type(step) is StandardScaler for step in scalers)):
        raise Refused(
            f"{format_scikit_object(estimator)} cannot be saved without pickle, which a model file never holds. "
            "Train with no path and use the model in this process, or use a forest, a linear model (with or without "
            "StandardScaler), or one of lda, svm, ridge, logistic, knn and forest."
        )
    return [*scalers, final_step]


def format_scikit_object(instance: object) -> str:
    """Return the `repr` of an estimator or splitter on one line, without a memory address."""
    return type(instance).__name__ if type(instance).__repr__ is object.__repr__ else " ".join(repr(instance).split())


class ScikitAdapter(Estimator):
    """Wraps a `ScikitEstimator`, which is cloned for each fit and given the original labels."""

    has_spec = False

    estimator: Any
    name: str = ""
    classes: Any = None

    def copy_validated(self) -> ScikitAdapter:
        return self

    def spec(self) -> str:
        return self.name or format_scikit_object(self.estimator)

    def get_supported_tasks(self) -> tuple[bool, bool]:
        if not hasattr(self.estimator, "__sklearn_tags__"):
            return True, True
        return not is_regressor(self.estimator), not is_classifier(self.estimator)

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        check_limit(self.spec(), row_count * feature_count, MAX_VALUES, "values (rows × features) in one process")

    def check_savable(self) -> None:
        _get_savable_steps(self.estimator)

    def bind_classes(self, classes: np.ndarray | None) -> Estimator:
        if classes is not None:  # scikit-learn takes neither numbers in an object array, nor fractions, as labels
            labels = np.array(classes.tolist())
            classes = np.arange(len(labels)) if labels.dtype.kind == "f" and (labels % 1).any() else labels
        return ScikitAdapter(self.estimator, self.name, classes)

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        if self.classes is not None and y.min() == y.max():  # as in leave-one-out; most estimators reject one class
            intercepts = np.append(np.full(y[0], -np.inf), 0)
            return LinearClassifier(np.zeros(x.shape[1]), np.zeros((len(intercepts), x.shape[1])), intercepts)
        estimator = clone(self.estimator, safe=False)
        estimator.fit(x, y if self.classes is None else self.classes[y])
        model = ScikitModel(estimator, self.classes)
        if self.classes is None:
            return model
        if hasattr(estimator[-1] if isinstance(estimator, Pipeline) else estimator, "coef_"):
            model.mean_scores = model.compute_scores(x.mean(axis=0, keepdims=True))[0]
        elif not hasattr(estimator, "decision_function"):
            model.mean_scores = np.log(np.bincount(y, minlength=len(self.classes)) / len(y) + SMOOTHING)
        return model


class Logistic(Estimator):
    """scikit-learn's logistic regression, on standardised features."""

    kind = "logistic"

    C: Annotated[float, Field(gt=0)] = 1.0

    def bind_classes(self, classes: np.ndarray | None) -> Estimator:
        pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / self.C, max_iter=2000))
        return ScikitAdapter(pipeline, self.spec()).bind_classes(classes)


class Forest(Estimator):
    """scikit-learn's random forest. Each split considers the square root of the feature count, in regression too."""

    kind = "forest"
    supports_regression = True

    trees: Annotated[PositiveInt, Field(le=10_000)] = 100
    seed: NonNegativeInt = 0

    def bind_classes(self, classes: np.ndarray | None) -> Estimator:
        forest_class = RandomForestRegressor if classes is None else RandomForestClassifier
        forest = forest_class(self.trees, max_features="sqrt", random_state=self.seed)
        return ScikitAdapter(forest, self.spec()).bind_classes(classes)
