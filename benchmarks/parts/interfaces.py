"""`run`, `audit`, regression and maps, through each interface"""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from helpers import save_image, write_manifest
from scenes import make_scene, make_strokes
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import daskgraphtex as dgt
from daskgraphtex.estimators.ridge import ALPHAS

from .map_peers import FilterForest
from .tools import (
    IMPORTS,
    generate_collection,
    print_header,
    print_row,
    start_local_client,
    time_best,
    time_command,
    time_script,
)

Call = Callable[[], Any]


def run_benchmark(directory: Path) -> None:
    """A command's floor is the function's floor and the imports. Functions have a running cluster."""
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    import_seconds = time_best(lambda: time_script(IMPORTS))
    print_header()
    with start_local_client():
        for count in (40, 3000):
            measure_collection(directory / str(count), count, import_seconds)
        for shape in ((160, 224), (1500, 2000)):
            measure_scene(directory / str(shape[0]), shape, import_seconds)


def measure_command_and_function(
    title: str,
    arguments: list[Any],
    function: Call,
    peer: str,
    floor: float,
    import_seconds: float,
    clear_output: Call = int,
) -> None:
    """Time a command and its function. A short one runs twice, as the first time may compile."""

    def time_call(call: Call) -> float:
        first = time_best(lambda: (clear_output(), call()), 1)
        return first if first > 20 else min(first, time_best(lambda: (clear_output(), call()), 1))

    print_row(
        f"`{arguments[0]}` {title}",
        time_call(lambda: time_command(*arguments)),
        f"{peer}, and imports",
        floor + import_seconds,
    )
    print_row("the same in Python", time_call(function), peer, floor)


def measure_collection(directory: Path, count: int, import_seconds: float) -> None:
    images, output_directory, title = (
        generate_collection(directory / "images", count, [(96, 80)]),
        directory / "out",
        f"of {count:,} images",
    )
    files, store, model = sorted(images.glob("*/*")), output_directory / "features.zarr", output_directory / "model.npz"
    descriptors = dgt.Structure(), dgt.Multiscale()
    transform_seconds = time_best(lambda: [descriptor.transform(files) for descriptor in descriptors], 2) / 2

    def clear_output() -> None:
        shutil.rmtree(output_directory, ignore_errors=True)

    floor = "`transform` on both cores", transform_seconds, import_seconds
    measure_command_and_function(
        title,
        ["run", images, "-o", output_directory],
        lambda: dgt.run(images, output=output_directory),
        *floor,
        clear_output,
    )
    shutil.rmtree(store)
    print_row(
        "the same as a job file",
        time_command("run", output_directory / "job.toml"),
        f"{floor[0]}, and imports",
        transform_seconds + import_seconds,
    )

    sizes = write_manifest(
        directory / "sizes.csv", path=files, size=np.arange(count) * 4 // count + np.arange(count) / count
    )
    dgt.extract(sizes, numbers := directory / "numbers.zarr", "multiscale")
    floor = "one plain read by xarray", time_best(lambda: xr.open_zarr(store).load(scheduler="sync"), 3), import_seconds
    measure_command_and_function(title, ["audit", store], lambda: dgt.audit(store), *floor)
    measure_command_and_function(
        f"{title}, from the store", ["predict", model, store], lambda: dgt.load_model(model).predict(store), *floor
    )
    measure_command_and_function(
        f"{title}, `--compare`", ["results", store, "--compare"], lambda: dgt.compare(store), *floor
    )
    arguments = ["evaluate", numbers, "--target", "size"]
    data, peer = dgt.open_store(numbers).compute(), make_pipeline(StandardScaler(), RidgeCV(ALPHAS))
    folds = time_best(
        lambda: cross_val_predict(peer, data.multiscale.values, data["size"].values.astype(float), cv=10), 1
    )
    floor = "ten folds of scikit-learn's `RidgeCV`", folds, import_seconds
    measure_command_and_function(
        f"{title}, `--target`", arguments, lambda: dgt.evaluate(numbers, target="size"), *floor
    )


def measure_scene(directory: Path, shape: tuple[int, int], import_seconds: float) -> None:
    (pixels, truth), model, output_directory = make_scene(1, shape), directory / "model.npz", directory / "maps"
    image, annotation, title = save_image(directory / "a.png", pixels), make_strokes(truth), "of {1}×{0}".format(*shape)
    annotation_path, peers = save_image(directory / "painted.png", annotation), []
    fit_seconds = time_best(lambda: peers.append(FilterForest(False, [pixels], [annotation])), 1)
    arguments, peer = ["train-map", image, annotation_path, model], "filter bank and forest"
    measure_command_and_function(
        title, arguments, lambda: dgt.train_map(image, annotation_path, model), peer, fit_seconds, import_seconds
    )
    map_seconds, arguments = (
        time_best(lambda: peers[0].predict_maps(pixels), 1),
        ["map", model, image, output_directory],
    )
    measure_command_and_function(
        title,
        arguments,
        lambda: dgt.map_images(model, image, output_directory),
        peer,
        map_seconds,
        import_seconds,
        lambda: shutil.rmtree(output_directory, True),
    )
