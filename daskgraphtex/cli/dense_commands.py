"""The commands that predict for each pixel: `train-map`, `map`, `train-detector` and `detect`."""

import logging
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import daskgraphtex as dgt

from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, UpdateOptions
from ..errors import Refused
from ..formatting import format_count
from . import dense_output
from .flags import add_flags
from .parameters import (
    ExifOrientation,
    Images,
    Json,
    ModelFile,
    Resample,
    Text,
    Texts,
    Thumbnails,
    TrustedDescriptors,
    Weights,
    exit_with_status,
)

log = logging.getLogger("daskgraphtex")
app = typer.Typer()
NON_MAP_OPTIONS = DiscoveryOptions.get_fields().keys() - {"root", "include", "exclude", "masks"}
DEFECT_STATUS = 4


@app.command("train-map")
@add_flags(
    DiscoveryOptions,
    ReadOptions,
    ClusterOptions,
    exclude=(NON_MAP_OPTIONS | ClusterOptions.get_fields().keys()) - {"group_column", "group_pattern", "device"},
)
def train_map(
    images: Images,
    paintings: Annotated[str, Argument(metavar="PAINTINGS", help="A label image, or a directory or zip of them.")],
    model: ModelFile,
    unpainted: Annotated[
        str, Option(metavar="auto|VALUE|none", help="The value or colour that is no class; none if every value is one.")
    ] = "auto",
    exif_orientation: ExifOrientation = None,
    name: Annotated[
        Texts, Option(metavar="VALUE=NAME", help="Such as 1=ferrite or '#ff0000=rust'. Repeatable.")
    ] = None,
    backbone: Annotated[
        Text, Option(metavar="MODEL", help="Add a timm model's features, such as resnet18.a1_in1k.")
    ] = None,
    weights: Weights = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Train a pixel classifier on annotated images, and save it for map."""
    for assignment in (assignment for assignment in name or () if "=" not in assignment):
        raise Refused(f'--name should look like 1=ferrite, not "{assignment}".')
    names = dict(assignment.split("=", 1) for assignment in name or ())
    options |= {"unpainted": unpainted, "names": names, "backbone": backbone, "weights": weights}
    map_model = dgt.train_map(images, paintings, model, exif_orientation=exif_orientation, **options)
    dense_output.print_map_model(map_model, model, json)


@app.command("map")
@add_flags(
    DiscoveryOptions,
    ReadOptions,
    UpdateOptions,
    ClusterOptions,
    exclude=(NON_MAP_OPTIONS | UpdateOptions.get_fields().keys()) - {"timeout", "group_column", "group_pattern"},
)
def map_images(
    model: ModelFile,
    images: Images,
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="Receives the maps, fractions.csv and report.html.")],
    by: Annotated[
        Text, Option(metavar="COLUMN", help="Compare the values of this column, or the subdirectories.")
    ] = None,
    truth: Annotated[Text, Option(metavar="PATH", help="Annotations, or a table of labelled points.")] = None,
    points: Annotated[int | None, Option(metavar="COUNT", help="Draw this many random points to label.")] = None,
    exif_orientation: ExifOrientation = None,
    resample: Resample = True,
    all_pages: Annotated[bool, Option("--all-pages", help="Map every slice, even if the model has a --page.")] = False,
    confidence: Annotated[bool, Option("--confidence", help="Also write each pixel's probability, in %.")] = False,
    objects: Annotated[bool, Option("--objects", help="Measure each connected region, in objects.csv.")] = False,
    polygons: Annotated[bool, Option("--polygons", help="Also write the regions as GeoJSON.")] = False,
    thumbnails: Thumbnails = True,
    window: Annotated[
        int | None, Option(metavar="PIXELS", help="For a model from train: the side of the sliding window.")
    ] = None,
    descriptors: TrustedDescriptors = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Give every pixel a class, and measure the area fractions."""
    options |= {"confidence": confidence, "thumbnails": thumbnails, "window": window, "descriptors": descriptors or ()}
    options |= {"points": points, "exif_orientation": exif_orientation, "resample": resample, "all_pages": all_pages}
    options |= {"by": by, "objects": objects, "polygons": polygons}
    dense_output.print_maps(maps := dgt.map_images(model, images, directory, truth=truth, **options), json)
    log.info("Mapped %s, kept %d, failed %d.", format_count(maps.computed, "image"), maps.kept, len(maps.failures))
    log.info("Report: %s/report.html", maps.folder)
    exit_with_status(maps.failures)


class _OptionalBackboneCommand(TyperCommand):
    """Lets `--backbone` stand without a name, which Typer has no declaration for."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give `--backbone` an empty name where the next word is an option, or is needed for IMAGES or MODEL."""
        if "--backbone" in args:
            index = args.index("--backbone")
            nameless_args = [*args[:index], "--backbone=", *args[index + 1 :]]
            _, surplus_words, _ = self.make_parser(ctx).parse_args(list(nameless_args))
            args = args if surplus_words else nameless_args
        return super().parse_args(ctx, args)


@app.command("train-detector", cls=_OptionalBackboneCommand)
@add_flags(
    DiscoveryOptions,
    ReadOptions,
    ClusterOptions,
    exclude={"tiles", "tile_size", "regions", "problem", "decimal", "annotations", *ClusterOptions.get_fields()}
    - {"device"},
)
def train_detector(
    images: Images,
    model: ModelFile,
    false_alarm_rate: Annotated[
        float, Option(metavar="FRACTION", help="Of new good images that may be called anomalous.")
    ] = 0.01,
    backbone: Annotated[
        Text, Option(metavar="[NAME]", help="Add a timm model's features; without a name, DINOv2's.")
    ] = None,
    weights: Weights = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Train a defect detector on good images, and save it for detect."""
    options |= {"false_alarm_rate": false_alarm_rate, "backbone": backbone or backbone == "", "weights": weights}
    dense_output.print_detector(dgt.train_detector(images, model, **options), model, json)


@app.command("detect")
@add_flags(
    DiscoveryOptions,
    ReadOptions,
    UpdateOptions,
    ClusterOptions,
    exclude=(NON_MAP_OPTIONS | UpdateOptions.get_fields().keys()) - {"timeout", "label_column", "label_pattern"},
)
def detect_defects(
    model: ModelFile,
    images: Images,
    directory: Annotated[
        str, Argument(metavar="OUTPUT_DIRECTORY", help="Receives the heat maps, detections.csv and report.html.")
    ],
    truth: Annotated[Text, Option(metavar="PATH", help="Masks of the defects, if they lie elsewhere.")] = None,
    threshold: Annotated[float, Option(metavar="X", help="The score above which an image is anomalous.")] = 1.0,
    fail_on_defect: Annotated[
        bool, Option("--fail-on-defect", help=f"Exit with status {DEFECT_STATUS} if any image is anomalous.")
    ] = False,
    exif_orientation: ExifOrientation = None,
    resample: Resample = True,
    thumbnails: Thumbnails = True,
    json: Json = False,
    **options: Any,
) -> None:
    """Give each image a score, a verdict, a heat map and its defect regions."""
    options |= {"truth": truth, "threshold": threshold, "exif_orientation": exif_orientation}
    options |= {"resample": resample, "thumbnails": thumbnails}
    dense_output.print_detections(detections := dgt.detect(model, images, directory, **options), json)
    computed = format_count(detections.computed, "heat map")
    log.info("Computed %s, kept %d, failed %d.", computed, detections.kept, len(detections.failures))
    log.info("Report: %s/report.html", detections.output_directory)
    if fail_on_defect and detections.anomalous_count:
        raise typer.Exit(DEFECT_STATUS)
    exit_with_status(detections.failures)
