"""The commands. Each passes its arguments to the Python function of the same name, and prints the result."""

import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
lazy import pandas as pd

import daskgraphtex as dgt

from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, UpdateOptions
from ..errors import DamagedStore, Refused
from ..formatting import escape_control_characters, format_count, format_list
from . import dense_commands, output
from .flags import add_flags
from .parameters import (
    Classifier,
    Descriptors,
    Features,
    Images,
    Json,
    ModelFile,
    Store,
    Target,
    Text,
    Texts,
    Thumbnails,
    TrustedDescriptors,
    Where,
    exit_with_status,
)
from .treatment_output import print_treatments
lazy from ..api.treatments import predict_and_compare
lazy from ..io import tables
lazy from ..store import reader

log = logging.getLogger("daskgraphtex")
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
TABLE_FORMATS = "as .csv, .tsv, .json or .parquet; - is standard output."
By = Annotated[Text, Option(metavar="COLUMN", help="One answer for each group, parent or value of another column.")]
Positive = Annotated[Text, Option(metavar="LABEL", help="The class to detect, for sensitivity and specificity.")]
PredictionsFile = Annotated[Text, Option(metavar="FILE", help=f"Write each prediction, {TABLE_FORMATS}")]
Sensitivity = Annotated[
    float | None, Option(metavar="X", help="Set a threshold that finds this fraction of --positive.")
]
Specificity = Annotated[float | None, Option(metavar="X", help="Or one that clears this fraction of the rest.")]
HELD_OUT_HEADERS = [["image", "split", truth, "predicted"] for truth in ("label", "value")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(dgt.__version__)
        raise typer.Exit


@app.callback()
def handle_global_flags(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Texture analysis: extract features on Dask into a Zarr store, then evaluate, train, predict, map and detect.

    Exit status: 0 done; 2 refused or stopped; 3 done, but some images failed; 4 detect --fail-on-defect found one.
    """


@app.command("demo")
@add_flags(ClusterOptions)
def run_demo(
    directory: Annotated[str, Argument(metavar="DIRECTORY")] = "daskgraphtex-demo",
    descriptors: Descriptors = None,
    **options: Any,
) -> None:
    """Extract, evaluate and report on built-in textures."""
    output.print_outcome(outcome := dgt.demo(directory, descriptors or ["micrograph"], **options))
    exit_with_status(outcome.extraction.failed)


@app.command()
@add_flags(DiscoveryOptions, ReadOptions, UpdateOptions, ClusterOptions)
def run(
    job: Annotated[str, Argument(metavar="IMAGES", help="A directory, a manifest or a URL; or a JOB.toml.")],
    output_directory: Annotated[
        Text, Option("--output", "-o", metavar="PATH", help="The results.", show_default="IMAGES-results")
    ] = None,
    descriptors: Annotated[
        Texts, Option("--descriptor", "-d", metavar="SPEC", help="One more to try, such as backbone.")
    ] = None,
    target: Target = None,
    by: By = None,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    images: Annotated[Text, Option(metavar="PATH", help="Overrides a job file's images.")] = None,
    store: Annotated[Text, Option(metavar="PATH", help="Overrides a job file's store.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Go from images to the best model, an audit and a report; or run a job file."""
    options |= {"by": by, "positive": positive, "sensitivity": sensitivity, "specificity": specificity}
    outcome = dgt.run(
        job, images, store, output=output_directory, descriptors=descriptors or (), target=target, **options
    )
    output.print_outcome(outcome, json)
    exit_with_status(outcome.extraction.failed or (outcome.detections and outcome.detections.failures))


@app.command()
@add_flags(DiscoveryOptions, ReadOptions, UpdateOptions, ClusterOptions)
def extract(images: Images, store: Store, descriptors: Descriptors = None, **options: Any) -> None:
    """Compute the features that a store lacks."""
    exit_with_status(dgt.extract(images, store, descriptors or ["micrograph"], **options).failed)


@app.command()
@add_flags(ClusterOptions)
def evaluate(
    store: Store,
    features: Annotated[
        Texts, Option(metavar="SELECTION", help="Such as micrograph/Q39. Repeatable.", show_default="each descriptor")
    ] = None,
    classifier: Classifier = None,
    target: Target = None,
    protocol: Annotated[
        Text, Option(metavar="SPEC", help="loo, kfold, holdout, leave-group-out, train-on-group or fixed.")
    ] = None,
    where: Where = None,
    positive: Positive = None,
    by: By = None,
    alter: Annotated[
        Texts,
        Option(metavar="SPEC", help="Also test under noise, blur, rotation, scale or jpeg, as in noise:5. Repeatable."),
    ] = None,
    descriptors: TrustedDescriptors = None,
    json: Json = False,
    predictions: PredictionsFile = None,
    **options: Any,
) -> None:
    """Measure how well features predict the classes, or a number."""
    if predictions:
        manifest = reader.Store.open(store).header.manifest
        table_output = tables.prepare_table_output(
            predictions, "a table of held-out predictions", HELD_OUT_HEADERS, [manifest]
        )
    options |= {"target": target, "where": where, "alter": alter or (), "descriptors": descriptors or ()}
    evaluations = dgt.evaluate(store, features, classifier, protocol, positive=positive, by=by, **options)
    with output.redirect_for_output(predictions):
        (output.print_json if json else output.print_evaluations)([item.summary() for item in evaluations])
    if predictions:
        table = pd.concat(item.predictions.assign(features=item.features, alter=item.alter) for item in evaluations)
        tables.write_table(table_output, table.drop(columns=[] if alter else ["alter"]))


@app.command()
@add_flags(ClusterOptions, exclude={"device"})
def audit(store: Store, features: Features = None, where: Where = None, json: Json = False, **options: Any) -> None:
    """Find duplicates, suspect labels, outliers and clusters."""
    output.print_audit(dgt.audit(store, features, where=where, **options), json)


@app.command("report")
def write_report(
    store: Store,
    output_path: Annotated[str, Option("--output", "-o", metavar="FILE")] = "report.html",
    thumbnails: Thumbnails = True,
    figures: Annotated[Text, Option(metavar="DIRECTORY", help="Also save each chart there.")] = None,
    figure_format: Annotated[str, Option(metavar="svg|pdf", help="The format of those files.")] = "svg",
) -> None:
    """Write one self-contained HTML page about a store."""
    location = dgt.write_report(store, output_path, thumbnails=thumbnails, figures=figures, figure_format=figure_format)
    with output.redirect_for_output(output_path):
        output.print_lines(location)


@app.command("info")
def show_info(store: Store, json: Json = False) -> None:
    """Show a store's rows, descriptors and evaluations."""
    (output.print_json if json else output.print_info)(dgt.info(store))


@app.command("results")
def show_results(
    stores: Annotated[list[str], Argument(metavar="STORE...")],
    format: Literal["markdown", "csv", "latex"] = "markdown",
    compare: Annotated[bool, Option("--compare", help="As methods × collections, with ranks and costs.")] = False,
    tests: Annotated[bool, Option("--tests", help="Corrected paired tests of all pairs of methods.")] = False,
) -> None:
    """Print one table of the evaluations in several stores."""
    format_table = {"markdown": tables.format_markdown, "csv": tables.format_csv, "latex": tables.format_latex}[format]
    if compare or tests:
        comparison = dgt.compare(*stores)
        result_tables = [output.build_score_table(comparison, has_spread_columns=format == "csv")] if compare else []
        result_tables += [output.build_test_table(comparison)] if tests else []
    else:
        result_tables = [tables.format_evaluations(dgt.results(*stores)).map(escape_control_characters)]
    print("\n".join(map(format_table, result_tables)), end="")


@app.command()
def verify(
    store: Store,
    repair: Annotated[bool, Option("--repair", help="Mark damaged rows as pending.")] = False,
    hashes: Annotated[bool, Option("--hashes", help="Also compare each image file with its stored hash.")] = False,
) -> None:
    """Check every chunk of a store."""
    damages = dgt.verify(store, repair, hashes=hashes)
    for damage in damages:
        rows = damage.rows
        subject = f"row {rows[0]} is" if len(rows) == 1 else f"rows {rows[0]} to {rows[-1]} are"
        output.print_lines(f"{damage.array}: {subject} damaged: {format_list(damage.images, 20)}")
    if damages and not repair:
        remedy = f"Run verify --repair{' --hashes' if hashes else ''}, then extract again."
        raise DamagedStore(f"{store} is damaged in {format_count(len(damages), 'place')}. {remedy}")
    print("Repaired. Run extract to restore these rows." if damages else "No damage.")


@app.command()
def export(
    store: Store,
    file: Annotated[str, Argument(metavar="FILE", help=".csv, .parquet or .npz; - is standard output.")],
    features: Features = None,
    where: Where = None,
) -> None:
    """Write features to a file."""
    log.info("Wrote %s to %s", format_count(dgt.export(store, file, features, where), "row"), file)


@app.command("similar")
@add_flags(ClusterOptions)
def find_similar(
    store: Store,
    image: Annotated[str, Argument(metavar="IMAGE", help="A stored id, or an image file.")],
    k: Annotated[int, Option("-k", help="The number of rows.")] = 5,
    features: Features = None,
    where: Where = None,
    descriptors: TrustedDescriptors = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Find the rows that are most similar to an image."""
    table = dgt.similar(store, image, k, features=features, where=where, descriptors=descriptors or (), **options)
    output.print_table(table, json)


@app.command()
@add_flags(ClusterOptions)
def train(
    store: Store,
    model: ModelFile,
    features: Features = None,
    classifier: Classifier = None,
    target: Target = None,
    by: Annotated[
        Text, Option(metavar="COLUMN", help="The specimens that predict and score will pool.", show_default="group")
    ] = None,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    augment: Annotated[bool, Option(help="Augment by rotation, recompression, resizing and noise.")] = True,
    ignore_split: Annotated[bool, Option("--ignore-split", help="Train on the test rows too.")] = False,
    where: Where = None,
    descriptors: TrustedDescriptors = None,
    **options: Any,
) -> None:
    """Train a classifier, and save it for predict."""
    options |= {"augment": augment, "ignore_split": ignore_split, "where": where, "descriptors": descriptors or ()}
    options |= {"by": by, "positive": positive, "sensitivity": sensitivity, "specificity": specificity}
    output.print_model(dgt.train(store, model, features, classifier, target=target, **options), model)


@app.command()
@add_flags(
    DiscoveryOptions,
    ReadOptions,
    ClusterOptions,
    exclude={*DiscoveryOptions.label_keys} - {"group_column", "group_pattern"},
)
def predict(
    model: ModelFile,
    images: Images,
    descriptors: TrustedDescriptors = None,
    by: By = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for every class.")] = False,
    json: Json = False,
    path: Annotated[Text, Option("--output", "-o", metavar="FILE", help=f"Write the table, {TABLE_FORMATS}")] = None,
    report: Annotated[Text, Option(metavar="FILE", help="Plot a number's comparison --by COLUMN, as HTML.")] = None,
    **options: Any,
) -> None:
    """Label a file, a directory, a manifest, or the features in a store."""
    if path:
        headers = [["image", *names, "unfamiliar"] for names in (["label", "probability"], ["value", "low", "high"])]
        table_output = tables.prepare_table_output(path, "a table of predictions", headers, [model, images])
    loaded_model = dgt.load_model(model)
    if (by or options.keys() & {"group_column", "group_pattern"}) and not isinstance(loaded_model, dgt.Model):
        raise Refused(f"--by and groups need a model of train, and {model} is of another kind. Leave them out.")
    if report and not by:
        raise Refused("--report compares a predicted number between treatments. Name their column with --by.")
    if by and isinstance(loaded_model, dgt.Model) and (report or not loaded_model.classes):
        table, comparison = predict_and_compare(loaded_model, images, by, report, descriptors or (), options)
    else:
        options |= {"probabilities": probabilities, "descriptors": descriptors or ()} | ({"by": by} if by else {})
        table, comparison = loaded_model.predict(images, **options), None
    if path:
        tables.write_table(table_output, table)
    with output.redirect_for_output(path, report):
        if json or not path:
            output.print_table(table, json)
        if comparison:
            with redirect_stdout(sys.stderr if json else sys.stdout):
                print_treatments(comparison, as_percent=False)
    for line in output.summarize_predictions(table):
        log.info("%s", line)
    exit_with_status(table["failed_rows" if by else "error"].any())


@app.command()
@add_flags(DiscoveryOptions, ReadOptions, ClusterOptions)
def score(
    model: ModelFile,
    images: Annotated[str, Argument(metavar="IMAGES", help="Labelled images, or their store.")],
    by: By = None,
    positive: Positive = None,
    target: Annotated[Text, Option(metavar="COLUMN", help="The truth.", show_default="as in training")] = None,
    where: Where = None,
    descriptors: TrustedDescriptors = None,
    json: Json = False,
    predictions: PredictionsFile = None,
    report: Annotated[Text, Option(metavar="FILE", help="Write the report, as HTML.")] = None,
    thumbnails: Thumbnails = True,
    **options: Any,
) -> None:
    """Test a saved model on new labelled images."""
    if predictions:
        table_output = tables.prepare_table_output(
            predictions, "a table of held-out predictions", HELD_OUT_HEADERS, [model, images]
        )
    options |= {"by": by, "positive": positive, "target": target, "where": where, "descriptors": descriptors or ()}
    evaluation = dgt.score(model, images, report=report, thumbnails=thumbnails, **options)
    with output.redirect_for_output(predictions, report):
        if json:
            output.print_json(evaluation.summary())
        else:
            output.print_evaluations([evaluation.summary()])
    if predictions:
        tables.write_table(table_output, evaluation.predictions)
    exit_with_status(evaluation.left_out.get("failed"))


app.add_typer(dense_commands.app)
