"""Format tables as CSV, Markdown and LaTeX with users' text escaped, and write them to files."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import IO, Any

import numpy as np
import pandas as pd
lazy import pyarrow.parquet

from ..errors import require_extra
from ..formatting import format_list
from .outputs import EditedOutputError, Output
from .storage import PathLike

SEPARATORS = {".csv": ",", ".tsv": "\t"}
# Every column that each kind of table can have, as a regular expression. Any other column is the user's.
_SPECIMEN_COLUMNS = r"rows|failed_rows|deciding_image_\d"
_PREDICTION_COLUMNS = (
    "image|unfamiliar|error|novelty|parent|top|left|height|width|pixel_size_um|map_(left|top|right|bottom|crs)|"
    + _SPECIMEN_COLUMNS
)
TABLE_COLUMNS = (
    f"{_PREDICTION_COLUMNS}|label|probability(_.*)?|runner_up(_probability)?",
    f"{_PREDICTION_COLUMNS}|value|low|high",
    f"image|split|label|predicted|features|alter|probability_.*|{_SPECIMEN_COLUMNS}",
    f"image|split|value|predicted|features|alter|{_SPECIMEN_COLUMNS}",
    "image|class|value|pixels|fraction|iou|low|high|area|unit|volume|page|(corrected|true|unknown)_fraction",
    "image|z|position|unit|class|value|pixels|fraction",
    "image|class|object|area|unit|equivalent_diameter|axis_(major|minor)_length|orientation|centroid_[yx]|touches_edge"
    "|pixels|top|left|height|width|page|map_(x|y|left|top|right|bottom|crs)"
    "|volume|axis_middle_length|centroid_z|front|depth",
    "image|score|is_anomalous|region_count|error|is_defective|kind",
    "image|region|score|top|left|height|width|pixels|area|unit|page|map_(left|top|right|bottom|crs)"
    "|equivalent_diameter|axis_(major|minor)_length|volume|front|depth",
)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "–": "--", "±": r"$\pm$", "²": "$^2$"}
)


class Bold(str):
    """A cell that Markdown and LaTeX set in bold."""


def format_csv_line(cells: Iterable[Any], separator: str = ",") -> str:
    """Return `cells` as one line of CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=@+-]|[\t\r]", cell)
        return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d*\.?\d+", cell) else cell

    line = io.StringIO()
    csv.writer(line, delimiter=separator).writerow(map(escape_formula, cells))
    return line.getvalue().removesuffix("\r\n")


def format_csv(table: pd.DataFrame, separator: str = ",") -> str:
    """Return `table` as CSV."""
    return "".join(f"{format_csv_line(row, separator)}\n" for row in [list(table), *table.itertuples(index=False)])


def to_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return the rows of `table` for JSON, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def format_markdown(table: pd.DataFrame) -> str:
    """Return `table` as Markdown."""

    def escape_cell(cell: Any) -> str:
        text = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(cell).split()))
        return f"**{text}**" if isinstance(cell, Bold) else text

    rows = [list(table), ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "".join(f"| {' | '.join(map(escape_cell, row))} |\n" for row in rows)


def format_latex(table: pd.DataFrame) -> str:
    """Return `table` as a LaTeX tabular."""

    def escape_cell(cell: Any) -> str:
        text = str(cell).translate(LATEX_ESCAPES)
        return f"\\textbf{{{text}}}" if isinstance(cell, Bold) else text

    header, *body = (
        " & ".join(map(escape_cell, row)) + r" \\" for row in [list(table), *table.itertuples(index=False)]
    )
    lines = [rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, "\\end{tabular}\n"])


def format_evaluations(results: pd.DataFrame) -> pd.DataFrame:
    """Return a table of evaluations as text, with accuracies in percent, and only the columns that some row needs."""
    results = results.reindex(columns=results.columns.union(["accuracy", "r2", "target"], sort=False))
    is_regression = results["r2"].notna()

    def format_column(name: str, pattern: str, factor: float = 100, row_mask: Any = True) -> list[str]:
        return [
            pattern.format(*np.atleast_1d(value) * factor) if is_shown and np.all(pd.notna(value)) else ""
            for value, is_shown in zip(results[name], pd.Series(row_mask, results.index), strict=True)
        ]

    conditions = (name for name in ("where", "alter", "by") if name in results and results[name].notna().any())
    columns: dict[str, Any] = {name: results[name].fillna("") for name in conditions}
    if (results["target"] != "label").any():
        columns["target"] = results["target"]
    if not is_regression.all() or results.empty:
        columns["accuracy %"] = format_column("accuracy", "{:.2f}")
        columns["95% interval"] = format_column("interval", "{:.1f}–{:.1f}", row_mask=~is_regression)
        columns["spread"] = format_column("spread", "{:.2f}", row_mask=~is_regression)
        columns["balanced %"] = format_column("balanced_accuracy", "{:.2f}")
        columns["guessing %"] = format_column("chance", "{:.2f}")
    if is_regression.any():
        columns["R²"] = format_column("r2", "{:.3f}", 1)
        columns["R² interval"] = format_column("interval", "{:.2f} to {:.2f}", 1, is_regression)
        errors = {"RMSE": "rmse", "MAE": "mae", "guessing RMSE": "chance_rmse"}
        columns |= {title: format_column(name, "{:.4g}", 1) for title, name in errors.items()}
    if "confounder" in results:
        if (row_mask := results["confounder"].notna() & ~is_regression).any():
            columns["baseline %"] = format_column("baseline", "{:.2f}", row_mask=row_mask)
        if (row_mask := results["confounder"].notna() & is_regression).any():
            columns["baseline R²"] = format_column("baseline", "{:.3f}", 1, row_mask)
    if "augmentations" in results:
        results["classifier"] += np.where(results["augmentations"].notna(), " (saved model)", "")
    names = results[[name for name in ("store", "features", "classifier", "protocol") if name in results]]
    return names.assign(**columns, rows=results["rows"])


def prepare_table_output(
    path: PathLike, description: str, headers: Sequence[list[str]], inputs: Iterable[PathLike]
) -> Output:
    """Return an `Output` that replaces only a table that starts with one of `headers` and has no added column."""

    def is_previous_output(file: IO[bytes], extension: str) -> bool:
        names = read_column_names(file, extension)
        if "deciding_image_1" in names:  # the first column is that of --by
            names[0] = "image"
        if not any(names[: len(header)] == header for header in headers):
            return False
        unknown_names = ([name for name in names if not re.fullmatch(kind, name, re.DOTALL)] for kind in TABLE_COLUMNS)
        check_no_added_columns(path, min(unknown_names, key=len))
        return True

    output = Output.from_path(path, description, [*SEPARATORS, ".json", ".parquet"], is_previous_output, inputs)
    if output.extension == ".parquet":
        require_extra("parquet", "Writing Parquet")
    return output


def check_no_added_columns(path: PathLike, added_columns: Sequence[str]) -> None:
    """Raise `EditedOutputError` if the table at `path` has `added_columns`, which replacing it would lose."""
    if added_columns:
        quoted_names = format_list(f'"{name}"' for name in added_columns)
        raise EditedOutputError(
            f"{path} has added columns ({quoted_names}), so it is left as it is. Rename it, or name another output."
        )


def read_column_names(file: IO[bytes], extension: str) -> list[str]:
    """Return the header of the table in `file`, whose format `extension` gives."""
    if extension == ".parquet":
        return list(pyarrow.parquet.read_schema(file).names)
    if extension == ".json":
        return list(dict.fromkeys(name for record in json.load(file) for name in record))
    lines = map(bytes.decode, iter(partial(file.readline, 2**24), b""))  # a quoted name can span lines
    return next(csv.reader(lines, delimiter=SEPARATORS[extension]))


def write_table(output: Output, table: pd.DataFrame) -> None:
    """Write `table` in the format of `output.extension`."""
    with output.open() as file:
        if output.extension == ".parquet":
            table.to_parquet(file, index=False)
        elif output.extension == ".json":
            file.write(json.dumps(to_records(table), indent=2, allow_nan=False).encode())
        else:
            file.write(format_csv(table.astype(object).fillna(""), SEPARATORS[output.extension]).encode())
