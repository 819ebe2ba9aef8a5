"""The report's charts, which are embedded in the page and can be saved as SVG or PDF for a paper."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure

from ..errors import Refused
from ..evaluation.metrics import Curves
from ..formatting import format_count
from ..io.outputs import Output
from ..io.storage import PathLike, resolve_location
from ..progress import log_info

STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "text.usetex": False,
    "font.size": 10,
    "pdf.fonttype": 42,  # journals reject the default, Type 3
    "svg.hashsalt": "daskgraphtex",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#eee",
}
CURVE_COLOURS = ("#1f5fae", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a4b00", "#6a3d9a", "#58636f")
ERROR_COLOURS = LinearSegmentedColormap.from_list("errors", ["#fbe9c6", "#f2bb62", "#a8560a"])
CREATOR = "daskgraphtex figure"
# Without a date, the same results give the same file.
METADATA = {"svg": {"Creator": CREATOR, "Date": None}, "pdf": {"Creator": CREATOR, "CreationDate": None}}


@contextmanager
def _use_style() -> Iterator[None]:
    """Apply `STYLE`, which both drawing and saving need, and ignore warnings of glyphs that the font lacks."""
    with rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        yield


def _create_axes(width_inches: float, height_inches: float) -> Any:
    return Figure((width_inches, height_inches), dpi=130, layout="constrained").subplots()


def _truncate(name: str) -> str:
    return name if len(name) <= 20 else f"{name[:9]}…{name[-10:]}"


@_use_style()
def plot_confusion_matrix(classes: Sequence[str], cells: Sequence[Sequence[Any]]) -> Figure:
    """Plot `cells` of (true, predicted, count) as fractions of each true class, in markers of a minimum size."""
    class_count, class_indices = len(classes), {name: i for i, name in enumerate(classes)}
    y, x = (np.array([class_indices[cell[column]] for cell in cells]) for column in (0, 1))
    counts = np.array([cell[2] for cell in cells])
    rates, is_error = counts / np.bincount(y, counts)[y], y != x
    side, matrix_points = (3.6, 160) if class_count <= 5 else (5.5, 300) if class_count <= 25 else (8, 440)
    axes = _create_axes(side + 0.8, side)
    style = {"s": max((matrix_points / class_count) ** 2 * 0.6, 9), "marker": "s"}
    axes.scatter(x[~is_error], y[~is_error], c=rates[~is_error], cmap="Blues", vmin=-0.3, vmax=2.2, lw=0, **style)
    norm = PowerNorm(0.5, 0, 1)  # a fixed scale, so that a few errors stay pale
    errors = axes.scatter(x[is_error], y[is_error], c=rates[is_error], cmap=ERROR_COLOURS, norm=norm, lw=0, **style)
    axes.figure.colorbar(errors, shrink=0.7, format="{x:.0%}", label="errors, fraction of the true class")
    for i in range(len(cells) if class_count <= 25 else 0):
        colour = "white" if is_error[i] and norm(rates[i]) > 0.7 else "black"
        axes.text(x[i], y[i], counts[i], ha="center", va="center", size=9 if class_count < 15 else 6, c=colour)
    ticks = range(0, class_count, -(-class_count // 48))
    axes.set_xticks(ticks, tick_labels := [_truncate(classes[i]) for i in ticks], rotation=90, size=8)
    axes.set_yticks(ticks, tick_labels, size=8)
    limits = -0.6, class_count - 0.4
    axes.set(xlim=limits, ylim=limits[::-1], xlabel="predicted", ylabel="true", aspect=1, axisbelow=True)
    axes.grid(lw=0.6)
    return axes.figure


def _create_curve_axes(x_label: str, y_label: str) -> Any:
    """Return square axes for two fractions, which are labelled in percent."""
    axes = _create_axes(3.4, 3.4)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel=x_label, ylabel=y_label, aspect=1, axisbelow=True)
    axes.set_prop_cycle(color=CURVE_COLOURS)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(np.linspace(0, 1, 5), ["0", "25", "50", "75", "100%"])
    axes.grid()
    return axes


@_use_style()
def plot_roc_curves(curves: dict[str, Curves], operating_point: tuple[float, float] | None) -> Figure:
    """Plot the ROC curve of each class, with the model's own (false-positive rate, sensitivity) if it has one."""
    axes = _create_curve_axes("false alarms (1 − specificity)", "found (sensitivity)")
    handles = [axes.plot([0, *curve["false_positive_rate"]], [0, *curve["recall"]])[0] for curve in curves.values()]
    names = list(map(_truncate, curves))
    axes.plot([0, 1], [0, 1], color="#999", lw=1, ls="--", zorder=1)
    if operating_point:
        handles += axes.plot(*operating_point, "o", color="#1c2430")
        names.append("the model's answers")
    axes.legend(handles, names, loc="lower right", fontsize=8, edgecolor="none")
    return axes.figure


@_use_style()
def plot_precision_recall_curves(curves: dict[str, Curves]) -> Figure:
    """Plot the precision of each class against its recall, in the steps whose area is the average precision."""
    axes = _create_curve_axes("found (recall)", "right when answered (precision)")
    for curve in curves.values():
        axes.step([0, *curve["recall"]], [curve["precision"][0], *curve["precision"]], where="pre")
    return axes.figure


@_use_style()
def plot_calibration_curves(curves: dict[str, Curves]) -> Figure:
    """Plot how often each class is true against its stated probability. A marker's area grows with its bin's size."""
    axes = _create_curve_axes("stated probability", "observed frequency")
    axes.plot([0, 1], [0, 1], color="#999", lw=1, ls="--")
    for curve in curves.values():
        points, sizes = (curve["mean_probability"], curve["positive_fraction"]), np.array(curve["bin_size"])
        (line,) = axes.plot(*points, lw=1, alpha=0.6 / len(curves) ** 0.5)
        axes.scatter(*points, s=4 + 50 * np.sqrt(sizes / sizes.max()), color=line.get_color(), lw=0, clip_on=False)
    return axes.figure


@_use_style()
def plot_projection(points: np.ndarray, labels: np.ndarray) -> Figure:
    """Plot `points`, of shape (count, 2), coloured by `labels`."""
    classes, palette, axes = sorted(set(labels)), colormaps["tab20"](np.r_[0:20:2, 1:20:2]), _create_axes(7.5, 5)
    axes.scatter(*points.T, s=12, c=palette[np.searchsorted(classes, labels) % 20], lw=0, alpha=0.8)
    if 1 < len(classes) <= 20:
        handles = [axes.scatter([], [], color=colour) for colour in palette[: len(classes)]]
        names = [_truncate(name) or "no label" for name in classes]
        axes.figure.legend(handles, names, loc="outside right center", frameon=False, fontsize=8)
    axes.set(xticks=[], yticks=[])
    return axes.figure


@_use_style()
def plot_regression(truth: np.ndarray, predicted: np.ndarray, target: str) -> Figure:
    """Plot `predicted` against `truth`, with the identity line."""
    axes = _create_axes(5.5, 5)
    axes.axline((truth[0], truth[0]), slope=1, color="#999", lw=1)
    axes.scatter(truth, predicted, s=14, color="#1f5fae", lw=0, alpha=float(np.clip(200 / len(truth), 0.15, 0.8)))
    axes.set(xlabel=f"true {_truncate(target)}", ylabel=f"predicted {_truncate(target)}", axisbelow=True)
    axes.grid()
    return axes.figure


@_use_style()
def plot_neuron_sweep(curves: dict[str, dict[int, float]]) -> Figure:
    """Plot each of `curves`, which maps the number of hidden neurons to accuracy."""
    axes = _create_axes(7, 3.5)
    for name, curve in curves.items():
        axes.plot(sorted(curve), [100 * curve[q] for q in sorted(curve)], "o-", label=name)
    axes.set(xlabel="hidden neurons, Q", ylabel="accuracy, %", xticks=sorted(set().union(*curves.values())))
    axes.legend(frameon=False)
    axes.grid()
    return axes.figure


@_use_style()
def plot_ranking(summaries: Sequence[dict[str, Any]]) -> Figure:
    """Plot the accuracy and 95% interval of each of the evaluations' `summaries`, from the top down."""
    axes, y = _create_axes(7, 0.8 + 0.3 * len(summaries)), range(len(summaries))
    axes.hlines(y, *(100 * np.array([summary["interval"] for summary in summaries]).T), color="#8db4e2", lw=3)
    axes.plot([100 * summary["accuracy"] for summary in summaries], y, "o", color="#1f5fae")
    axes.set_yticks(y, [f"{_truncate(entry['features'])}, {_truncate(entry['classifier'])}" for entry in summaries])
    axes.set(xlabel="accuracy, %", ylim=(len(summaries) - 0.5, -0.5))
    axes.grid(axis="x")
    return axes.figure


@_use_style()
def plot_trade_off(good: np.ndarray, defective: np.ndarray, threshold: float) -> Figure:
    """Plot the rates of misses among the scores `defective`, and of false alarms among `good`, by threshold."""
    low, high = min(good.min(), defective.min(), threshold), max(good.max(), np.median(defective), threshold)
    axes, thresholds = _create_axes(6, 3.4), np.linspace(0.9 * low, 1.1 * high, 600)
    misses, passes = (100 * np.searchsorted(np.sort(x), thresholds, "right") / len(x) for x in (defective, good))
    axes.plot(thresholds, misses, color="#d55e00", label="misses")
    axes.plot(thresholds, 100 - passes, color="#1f5fae", label="false alarms")
    axes.axvline(threshold, color="#555", lw=1, ls="--", label="this run")
    axes.set(xlabel="threshold", ylabel="% of defective or good images", ylim=(-2, 102))
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    axes.grid()
    return axes.figure


@_use_style()
def plot_treatments(specimens: pd.DataFrame, means: pd.DataFrame, axis_label: str, factor: float) -> Figure:
    """Plot one quantity of a `TreatmentComparison`, times `factor`: each specimen, and each mean with its interval."""
    axes, y = _create_axes(4.2, 0.8 + 0.45 * len(means)), np.arange(len(means))
    specimen_y = pd.Index(means["treatment"]).get_indexer(pd.Index(specimens["treatment"]))
    offsets = np.random.default_rng(0).uniform(-0.3, -0.12, len(specimens))  # so that equal values stay visible
    axes.scatter(factor * specimens["value"], specimen_y + offsets, s=14, color="#58636f", lw=0, alpha=0.6)
    axes.hlines(y + 0.1, factor * means["low"], factor * means["high"], color="#8db4e2", lw=3)
    axes.plot(factor * means["mean"], y + 0.1, "o", color="#1f5fae")
    axes.set_yticks(y, [_truncate(str(name)) for name in means["treatment"]])
    axes.set(xlabel=axis_label, ylim=(len(means) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="x")
    return axes.figure


def to_data_uri(data: bytes, subtype: str) -> str:
    """Return the URI that holds `data`, of the MIME type image/`subtype`."""
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"


@dataclass
class FigureSet:
    """The figures of one report by file stem, to be saved in `output_directory` if that is set."""

    output_directory: PathLike | None = None
    format: str = "svg"
    figures: dict[str, Figure] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.format not in METADATA:
            raise Refused(f'Figures are saved as {" or ".join(METADATA)}, not as "{self.format}".')

    def add(self, title: str, figure: Figure) -> None:
        """Add `figure` under a unique file stem that is derived from `title`."""
        name = stem = re.sub(r"\W+", "-", title.lower()).strip("-")[:80]
        for suffix in range(2, len(self.figures) + 2):
            name = f"{stem}-{suffix}" if name in self.figures else name
        self.figures[name] = figure

    @_use_style()
    def add_inline(self, title: str, figure: Figure) -> str:
        """Add `figure`, and return it as a PNG's data URI."""
        self.add(title, figure)
        figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
        return to_data_uri(buffer.getvalue(), "png")

    @_use_style()
    def save(self) -> None:
        """Write all figures, or none if one would replace a file that is not a report's figure."""
        if (directory := self.output_directory) is None:
            return
        paths = (f"{resolve_location(directory)}/{name}.{self.format}" for name in self.figures)
        outputs = [Output.from_path(path, "a figure of a report", None, _is_report_figure) for path in paths]
        for output, figure in zip(outputs, self.figures.values(), strict=True):
            with output.open() as file:
                figure.savefig(file, format=self.format, metadata=METADATA[self.format])
        count = format_count(len(outputs), "figure")
        log_info(f"Wrote {count} to {directory}" if outputs else "There are no figures to save.")


def _is_report_figure(file: IO[bytes], extension: str) -> bool:
    return CREATOR.encode() in file.read()
