"""Python functions, after the imports and on a running cluster"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from helpers import make_texture
from PIL import Image
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

import daskgraphtex as dgt
from daskgraphtex.execution.worker import configure_process
from daskgraphtex.images.transforms import AUGMENTATIONS
from daskgraphtex.models.augmented_features import MAX_AUGMENTED_ROWS

from .tools import generate_collection, print_header, print_row, start_local_client, time_best


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    print_header()
    measure_estimators()
    with start_local_client() as client:
        for count in (20, 100_000):
            measure_collection(directory / str(count), count, client)


def measure_estimators() -> None:
    grey = make_texture(0, shape=(333, 517))

    def compute_lbp() -> Any:
        return np.bincount(local_binary_pattern(grey, 8, 1).astype(int).ravel())

    def compute_glcm() -> Any:
        pairs = graycomatrix(grey // 4, (1, 2), np.radians((0, 45, 90, 135)), 64, symmetric=True)
        return [graycoprops(pairs, name) for name in ("contrast", "correlation", "energy", "homogeneity")]

    print_row("`LBP`, 517×333", time_best(lambda: dgt.LBP().transform([grey])), "scikit-image", time_best(compute_lbp))
    print_row(
        "`GLCM`, 517×333", time_best(lambda: dgt.GLCM().transform([grey])), "scikit-image", time_best(compute_glcm)
    )
    for descriptor in (dgt.VisGraphNet(), dgt.Backbone()):
        seconds = time_best(lambda descriptor=descriptor: descriptor.transform([grey] * 16), 3)
        print_row(
            f"`{type(descriptor).__name__}`, 16 of 517×333",
            seconds,
            "timm's forward pass",
            time_forward_pass(descriptor),
        )

    random = np.random.default_rng(0)
    for rows, features, classes in ((3000, 450, 2), (12_000, 450, 2000), (500, 8192, 10)):
        y = np.arange(rows) % classes
        x = np.float32(random.normal(size=(rows, features)) + 0.2 * random.normal(size=(classes, features))[y])
        pairs = [(dgt.LDA(), LinearDiscriminantAnalysis(), x)]
        pairs += [(dgt.SVM(scale=False), SVC(kernel="linear"), normalize(x))] if classes < 1000 else []
        for classifier, peer, peer_features in pairs:
            title = f"`{type(classifier).__name__}`, fit and predict, {rows:,}×{features} in {classes} classes"
            print_row(
                title,
                time_fit_and_predict(classifier, x, y),
                "scikit-learn",
                time_fit_and_predict(peer, peer_features, y),
            )


def time_fit_and_predict(classifier: Any, x: np.ndarray, y: np.ndarray) -> float:
    return time_best(lambda: classifier.fit(x, y).predict(x), 2)


def time_forward_pass(descriptor: Any) -> float:
    import timm
    import torch

    size = descriptor.get_network().size
    options = {"img_size": size} if "vit" in descriptor.model else {}
    model = timm.create_model(descriptor.model, num_classes=0, **options).eval().requires_grad_(False)
    model, x = (tensor.to(memory_format=torch.channels_last) for tensor in (model, torch.randn(16, 3, size, size)))
    return time_best(lambda: model(x), 3)


def measure_collection(directory: Path, count: int, client: Any) -> None:
    images, store, model = (
        generate_collection(directory / "images", count, [(32, 32)]),
        directory / "job.zarr",
        directory / "model",
    )
    files, repeats = sorted(map(str, images.glob("*/*"))), 3 if count < 1000 else 1
    (directory / "job.toml").write_text('collection.images = "images"')

    def describe_files(paths: list[str]) -> None:
        with configure_process():  # as our own tasks are, or Dask's allocator settings would slow the floor
            dgt.Micrograph().transform(np.asarray(Image.open(file)) for file in paths)

    def time_bare_loop(paths: list[str]) -> float:
        return time_best(
            lambda: client.gather(client.map(describe_files, [paths[::2], paths[1::2]], pure=False)), repeats
        )

    def run_with_new_store(function: Any, *arguments: Any) -> None:
        shutil.rmtree(store, ignore_errors=True)
        function(*arguments)

    loop_seconds = time_bare_loop(files)
    for title, run in {
        "extract": lambda: run_with_new_store(dgt.extract, images, store),
        "run": lambda: run_with_new_store(dgt.run, directory / "job.toml"),
    }.items():
        print_row(f"`{title}`, {count:,} of 32×32", time_best(run, repeats), "bare loop", loop_seconds)
    augmentation_seconds = len(AUGMENTATIONS) * time_bare_loop(files[:MAX_AUGMENTED_ROWS])
    print_row(
        "`train`",
        time_best(lambda: dgt.train(store, model), repeats),
        "bare loop over as many augmented images",
        augmentation_seconds,
    )
    print_row(
        "`load_model` and `predict`",
        time_best(lambda: dgt.load_model(model).predict(images), repeats),
        "bare loop",
        loop_seconds,
    )

    with ThreadPoolExecutor(2) as threads:
        read = time_best(lambda: xr.open_zarr(store).load(scheduler=threads), 3)
        for title, run in {
            "open_store": lambda: dgt.open_store(store).load(scheduler=threads),
            "evaluate": lambda: dgt.evaluate(store),
            "similar": lambda: dgt.similar(store, "c0001/0000001.png"),
            "info": lambda: dgt.info(store),
            "results": lambda: dgt.results(store),
            "verify": lambda: dgt.verify(store),
            "export": lambda: dgt.export(store, directory / "out.npz"),
            "write_report": lambda: dgt.write_report(store, directory / "out.html"),
        }.items():
            print_row(f"`{title}`", time_best(run, 3), "one plain read by xarray", read)
    if count < 1000:
        seconds = time_best(
            lambda: (shutil.rmtree(directory / "demo", ignore_errors=True), dgt.demo(directory / "demo")), 3
        )
        print_row("`demo`", seconds, "bare loop", time_bare_loop(sorted(map(str, directory.glob("demo/images/*/*")))))
