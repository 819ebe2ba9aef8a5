"""Classifiers, on both cores"""

from pathlib import Path

import numpy as np
from distributed import Client
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import LeaveOneOut, StratifiedShuffleSplit, cross_val_score
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

import daskgraphtex as dgt

from .tools import find_dataset, print_header, print_row, time_best, time_command, time_script

REFERENCE_SCRIPT = """
import sys, pathlib, numpy as np
from reference.descriptors import compute_micrograph
from PIL import Image
files = sorted(pathlib.Path(sys.argv[1]).glob("*.png"))
[compute_micrograph(np.asarray(Image.open(file))) for file in files]
"""


def read_matrix(store: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    data = dgt.open_store(store).compute(scheduler="sync")
    return data[name].values.astype(np.float64), data.label.values.astype(str)


def run_benchmark(directory: Path) -> None:
    outex, fmd = directory / "outex", directory / "fmd"
    dgt.Micrograph().compile()
    total_seconds = time_command("extract", find_dataset("outex13"), outex) + time_command(
        "evaluate", outex, "--classifier", "lda:shrinkage=0", "--protocol", "loo"
    )
    x, y = read_matrix(outex, "micrograph")
    refit_seconds = time_best(lambda: cross_val_score(LinearDiscriminantAnalysis(), x, y, cv=LeaveOneOut()), 1)
    print_header()
    print_row(
        "`extract` and `evaluate`, Outex",
        total_seconds,
        "the NumPy reference and scikit-learn",
        time_script(REFERENCE_SCRIPT, find_dataset("outex13")) + refit_seconds,
    )
    time_command("extract", find_dataset("fmd"), fmd, "-d", "visgraphnet")
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", set_as_default=False
    ) as client:
        seconds = time_best(lambda: dgt.evaluate(outex, classifier="lda:shrinkage=0", protocol="loo", client=client))
        print_row("`evaluate()`, `loo`, Outex, running cluster", seconds, "scikit-learn, refitting", refit_seconds)
        x, y = read_matrix(fmd, "visgraphnet")
        splits = StratifiedShuffleSplit(14, train_size=0.5, random_state=0)
        for kind, peer, rows in (
            ("lda", LinearDiscriminantAnalysis(), x),
            ("svm:scale=false", SVC(kernel="linear"), normalize(x)),
        ):
            seconds = time_best(
                lambda kind=kind: dgt.evaluate(fmd, "visgraphnet", kind, "holdout:repeats=14", client=client), 3
            )
            peer_seconds = time_best(lambda peer=peer, rows=rows: cross_val_score(peer, rows, y, cv=splits), 1)
            print_row(f"`evaluate()`, `{kind}`, 14 splits of FMD's H1+DS", seconds, "scikit-learn", peer_seconds)
