"""`run` and `audit`"""

import sys
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import daskgraphtex as dgt

from .tools import (
    find_dataset,
    generate_collection,
    measure_command,
    print_header,
    print_row,
    time_best,
    time_command,
    time_extract,
    time_script,
)

DESCRIPTOR_FLAGS = ("-d", "structure", "-d", "multiscale")
READ = "import sys, xarray; xarray.open_zarr(sys.argv[1]).micrograph.data.sum().compute()"


def run_benchmark(directory: Path) -> None:
    leaves, images = directory / "leaves.zarr", find_dataset("eurosat") / "2750"
    time_extract(
        find_dataset("1200tex"), leaves, *DESCRIPTOR_FLAGS, "-d", "micrograph"
    )  # which also compiles the kernels
    print_header()
    extraction = time_extract(images, directory / "eurosat.zarr", *DESCRIPTOR_FLAGS)
    seconds, memory = measure_command("run", images, "-o", directory / "eurosat")
    print_row(f"`run`, EuroSAT; {memory}", seconds, "`extract` of the same descriptors", extraction)
    measure_label_audit(leaves)
    measure_million_tiles(directory)


def measure_label_audit(store: Path, draws: int = 3) -> None:
    """Change 5% of the labels, and measure their recall among as many top suspects."""
    try:
        from cleanlab.rank import get_label_quality_scores
    except ImportError:
        sys.exit("This part needs cleanlab: pip install cleanlab")
    data = dgt.open_store(store).compute()
    classes, truth = np.unique(data.label.values.astype(str), return_inverse=True)
    for features in ("structure,multiscale", "multiscale", "micrograph"):
        x, measurements = np.hstack([data[name].values for name in features.split(",")]), []
        for random in map(np.random.default_rng, range(draws)):
            changed, y = random.choice(len(x), len(x) // 20, replace=False), truth.copy()
            y[changed] = (y[changed] + random.integers(1, len(classes), len(changed))) % len(classes)
            started = time.perf_counter()
            suspects = dgt.audit(data.assign(label=("image", classes[y])), features).suspect_labels.image[
                : len(changed)
            ]
            audit_finished = time.perf_counter()
            model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            folds = StratifiedKFold(5, shuffle=True, random_state=0)
            probabilities = cross_val_predict(model, x, y, cv=folds, method="predict_proba")
            peer_suspects = np.argsort(get_label_quality_scores(y, probabilities))[: len(changed)]
            times = audit_finished - started, time.perf_counter() - audit_finished
            measurements.append(
                [suspects.isin(data.image.values[changed]).mean(), np.isin(peer_suspects, changed).mean(), *times]
            )
        recall, peer_recall, seconds, peer_seconds = np.mean(measurements, axis=0)
        title = f"`audit()`, 1200Tex, `{features}`: {recall:.1%} of changed labels found"
        print_row(title, seconds, f"cleanlab with logistic regression: {peer_recall:.1%}", peer_seconds)


def measure_million_tiles(directory: Path) -> None:
    """Use tiles, since a million files would take longer to write than to audit."""
    store, plates = directory / "million.zarr", generate_collection(directory / "plates", 1000, [(1024, 1024)], 9)
    time_command("extract", plates, store, "--tile-size", 32)
    seconds, memory = measure_command("audit", store, "--json")
    read = time_best(lambda: time_script(READ, store), 2)
    print_row(f"`audit --json`, 1,024,000 tiles; {memory}", seconds, "one plain read by xarray", read)
