"""Arrays, after the imports"""

import logging
from pathlib import Path

import dask.array as da
import numpy as np
from helpers import make_texture
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import daskgraphtex as dgt

from .tools import print_header, print_row, time_best


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    print_header()
    textures = [make_texture(7, kind, (1400, 1400), colour=True) for kind in range(4)]
    corners, descriptor = np.random.default_rng(0).integers(0, 1200, (2000, 2)), dgt.Micrograph()
    images = np.array([textures[i % 4][y : y + 128, x : x + 128] for i, (y, x) in enumerate(corners)])
    loop_seconds = time_best(lambda: descriptor.transform(list(images)), 3)
    print_row(
        "`describe`, 2000 of 128×128 in memory", time_best(lambda: dgt.describe(images), 3), "bare loop", loop_seconds
    )
    chunked = da.from_array(images, (100, -1, -1, -1))
    print_row(
        "`describe`, the same in chunks, on threads",
        time_best(lambda: dgt.describe(chunked).compute(), 3),
        "bare loop",
        loop_seconds,
    )

    def create_terabyte_array() -> da.Array:
        return da.zeros((10**6, 1024, 1024), dtype=np.uint8, chunks=(16, -1, -1))

    print_row(
        "`describe`, building on 1 TB in 62,500 chunks",
        time_best(lambda: dgt.describe(create_terabyte_array()), 3),
        "building its mean",
        time_best(lambda: create_terabyte_array().mean((1, 2)), 3),
    )
    windows = [textures[0][y : y + 64, x : x + 64] for y in range(0, 1337, 32) for x in range(0, 1337, 32)]
    seconds = time_best(lambda: dgt.describe_windows(da.from_array(textures[0], 512), size=64, step=32).compute(), 3)
    print_row(
        "`describe_windows`, 1764 windows, in chunks",
        seconds,
        "bare loop",
        time_best(lambda: descriptor.transform(windows), 3),
    )

    labels, mass = np.arange(2000) % 4, images.std(axis=(1, 2, 3))
    features = dgt.describe(images).assign_coords(label=("image", labels), mass=("image", mass))
    forest, folds = RandomForestClassifier(), KFold(5, shuffle=True, random_state=0)
    seconds = time_best(lambda: dgt.evaluate(features, classifier=forest, protocol=folds), 2)
    peer_seconds = time_best(lambda: cross_val_predict(forest, features.values, labels, cv=folds), 2)
    print_row("`evaluate`, a forest on those features", seconds, "scikit-learn", peer_seconds)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 7, 37)))
    seconds = time_best(lambda: dgt.evaluate(features, protocol=folds, target="mass"), 3)
    peer_seconds = time_best(lambda: cross_val_predict(ridge, features.values.astype(float), mass, cv=folds), 3)
    print_row("`evaluate`, ridge", seconds, "scikit-learn's `RidgeCV`", peer_seconds)
    model = dgt.train(features)
    print_row(
        "`predict`, those images in memory", time_best(lambda: model.predict(images), 3), "bare loop", loop_seconds
    )
