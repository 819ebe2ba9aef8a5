"""Full names of protocols and classifiers, for summaries. The command line imports this module, so it stays light."""

from collections import Counter

PROTOCOL_NAMES = {
    "loo": "leave-one-out cross-validation",
    "kfold": "k-fold cross-validation",
    "holdout": "random splits",
    "leave-group-out": "leave-one-group-out cross-validation",
    "train-on-group": "training on each group in turn",
    "score": "a test on new images",
    "fixed": "the collection's own split",
}
CLASSIFIER_NAMES = {
    "auto": "an automatic choice of method",
    "lda": "linear discriminant analysis",
    "kernel": "a kernel method",
    "ridge": "ridge regression",
    "svm": "a support vector machine",
    "logistic": "logistic regression",
    "knn": "nearest neighbours",
    "forest": "a random forest",
}
SETTING_NAMES = {"weigh=false": "unweighted", "scale=false": "unscaled", "apart=all": "specimens kept apart"}


def describe_spec(spec: str, names: dict[str, str] | None = None, has_settings: bool = True) -> str:
    """Return `spec` in words, as in "noise (sigma 5)". `names` has the full name of each kind."""
    kind, _, settings = spec.partition(":")
    name = (names or {}).get(kind, kind)
    phrases = (SETTING_NAMES.get(setting, setting.replace("=", " ")) for setting in settings.split(","))
    return f"{name} ({', '.join(phrases)})" if settings and has_settings else name


def describe_protocol(spec: str, has_settings: bool = False) -> str:
    """Return the full name of the protocol `spec`."""
    return describe_spec(spec, PROTOCOL_NAMES, has_settings)


def describe_classifier(spec: str, has_settings: bool = False) -> str:
    """Return the full name of the classifier or regressor `spec`."""
    return describe_spec(spec, CLASSIFIER_NAMES, has_settings)


def describe_specimen(by: str) -> str:
    """Return the noun for one value of the column `by`."""
    return "whole image" if by == "parent" else by


def describe_choice(classifier: str, features: str) -> str:
    """Return the names of a `classifier` SPEC and a selection of `features`, with the flags that request them."""
    return f"{_describe_method(classifier, features)} (--classifier {classifier} --features {features})"


def describe_choices(chosen: dict[str, int]) -> dict[str, int]:
    """Return `Evaluation.chosen` by full name. Choices that differ only in their settings count together."""
    counts = Counter[str]()
    for choice, count in chosen.items():
        classifier, _, features = choice.partition(" on ")
        counts[_describe_method(classifier, features)] += count
    return dict(counts.most_common())


def _describe_method(classifier: str, features: str) -> str:
    return f"{describe_classifier(classifier)} on {' and '.join(features.split(','))} features"


def describe_baseline(confounder: str, baseline: float, is_number: bool) -> str:
    """Return the sentence that names `baseline`, the accuracy or R² of `confounder` alone."""
    score = f"R² {baseline:.3f}" if is_number else f"{baseline:.1%}"
    return f"The baseline to beat is {score}, from {confounder} alone."
