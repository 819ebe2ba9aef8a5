"""Write the stores, models and maps of the installed release, with its answers, for `test_released.py`.

    python tests/released/write_fixtures.py tests/released/VERSION

Run it once for each release, at the released commit. Never rewrite an earlier release's directory.
"""

import json
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd
from helpers import SMALL_SPEC, make_texture, save_image
from scenes import make_scene, make_strokes

import daskgraphtex as dgt

CLASSES = ("ash", "elm", "oak")
CLASSIFIERS = ("lda", "svm", "kernel", "ridge", "logistic", "knn", "forest:trees=5", "auto")
REGRESSORS = ("ridge", "kernel", "knn", "forest:trees=5")


def write_images():
    records = []
    for kind, label in enumerate(CLASSES):
        for seed in range(8):
            path = f"{label}/{seed}.png"
            save_image(Path("images", path), make_texture(seed, kind, (32, 40)))
            records.append({"path": path, "label": label, "group": f"{label}{seed // 2}", "density": kind + seed / 16})
        save_image(Path("new", f"{label}.png"), make_texture(50, kind, (32, 40)))
    pd.DataFrame(records).to_csv("images/manifest.csv", index=False)
    image, truth = make_scene(shape=(96, 160))
    save_image(Path("scenes", "scene.png"), image)
    save_image(Path("annotations", "scene.png"), make_strokes(truth))


def write_store():
    dgt.extract("images/manifest.csv", "store.zarr", [SMALL_SPEC, "lbp"], workers=1)
    dgt.evaluate("store.zarr")
    dgt.evaluate("store.zarr", "micrograph", "svm", "holdout:repeats=2")
    dgt.evaluate("store.zarr", "micrograph", protocol="loo", where="label != 'elm'")
    dgt.evaluate("store.zarr", classifier="auto")
    dgt.evaluate("store.zarr", "lbp", target="density")


def write_models():
    Path("models").mkdir()
    options = {"features": "micrograph", "augment": False}
    for spec in CLASSIFIERS:
        dgt.train("store.zarr", f"models/{spec.partition(':')[0]}.npz", classifier=spec, **options)
    for spec in REGRESSORS:
        path = f"models/{spec.partition(':')[0]}-regression.npz"
        dgt.train("store.zarr", path, classifier=spec, target="density", **options)
    dgt.train("store.zarr", "models/one-class.npz", where="label == 'oak'", **options)
    dgt.train("store.zarr", "models/augmented.npz", workers=1)
    dgt.train_map("scenes", "annotations", "map-model.npz", names={1: "fine", 2: "tall", 3: "wide"})
    dgt.map_images("map-model.npz", "scenes", "maps", confidence=True, thumbnails=False)


def write_expected_answers():
    dataset = dgt.open_store("store.zarr").compute()
    models = {path.name: dgt.load_model(path) for path in sorted(Path("models").iterdir())}
    expected = {
        "store": {name: np.asarray(variable.values).tolist() for name, variable in dataset.variables.items()},
        "results": dgt.results("store.zarr").drop(columns="store", errors="ignore").to_dict("list"),
        "predictions": {name: model.predict("new").to_dict("list") for name, model in models.items()},
        "scores": {name: [model.accuracy, model.r2] for name, model in models.items()},
        "map_accuracy": dgt.load_model("map-model.npz").accuracy,
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


def remove_absolute_paths():
    """Replace the working directory's name, so that the fixtures name no machine's path."""
    shutil.rmtree("store.zarr/records/lock")
    for path in (Path("store.zarr/zarr.json"), Path("maps/report.html")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_images()
    write_store()
    write_models()
    write_expected_answers()
    remove_absolute_paths()
