"""scikit-learn's base classes, with the types that it does not ship.

To a type checker, a class with an untyped base takes any keyword, so a misspelt setting would pass.
"""

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import ArrayLike, NDArray

    class BaseEstimator:
        """Provides access to the parameters."""

        def get_params(self, deep: bool = True) -> dict[str, Any]: ...
        def set_params(self, **params: object) -> Self: ...
        def __sklearn_tags__(self) -> Any: ...

    class ClassifierMixin:
        """Provides `score`, the accuracy."""

        def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float: ...

    class TransformerMixin:
        """Provides `fit_transform`."""

        def fit_transform(self, X: object, y: object = None) -> NDArray[float32]: ...
        def set_output(self, *, transform: str | None = None) -> Self: ...

else:
    from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin

__all__ = ["BaseEstimator", "ClassifierMixin", "TransformerMixin"]
