"""Accuracy in percent, with default settings"""

from pathlib import Path

import daskgraphtex as dgt

from .tools import find_dataset, get_store_path

HALF_SPLITS = "holdout:train=0.5,repeats={}"
LEAF_PATTERN, ONE_SAMPLE = r"(c\d+_\d+)_", "train-on-group"
SPECS = {
    "fc7": "backbone:model=vgg16.tv_in1k,name=fc7",
    "visgraphnet-bfloat16": "visgraphnet:precision=bfloat16,name=visgraphnet-bfloat16",
    "backbone-bfloat16": "backbone:precision=bfloat16,name=backbone-bfloat16",
}
COLOURLESS = "multiscale/contrast+covariance+fine+coarse+fine_absolute+coarse_absolute+redgreen+yellowblue"
COMMON_FEATURES = ["lbp", "glcm", "micrograph", "multiscale", "backbone", COLOURLESS, "multiscale,backbone"]
VGG = ["visgraphnet", "fc7"]
MATERIAL_FEATURES = [*COMMON_FEATURES, *VGG, "visgraphnet-bfloat16", "backbone-bfloat16"]
# Directory, protocol, group pattern and selections. Holding out each of 400 leaves takes 400 fits.
SETS = {
    "Outex": ("outex13", "loo", None, COMMON_FEATURES),
    "Brodatz": ("brodatz", "loo", None, COMMON_FEATURES),
    "1200Tex": ("1200tex", "loo", None, COMMON_FEATURES),
    "1200Tex, by leaf": ("1200tex", "leave-group-out", LEAF_PATTERN, COMMON_FEATURES[:5]),
    "FMD": ("fmd", HALF_SPLITS.format(14), None, MATERIAL_FEATURES),
    "UIUC": ("uiuc", HALF_SPLITS.format(10), None, MATERIAL_FEATURES),
    "KTH-TIPS2-b": ("KTH-TIPS2-b", ONE_SAMPLE, None, MATERIAL_FEATURES),
}


def run_benchmark(directory: Path) -> None:
    columns = {}
    for title, (name, protocol, group_pattern, selections) in SETS.items():
        store, names = (
            get_store_path(name, directory),
            [selection for selection in selections if not {*",/"} & {*selection}],
        )
        dgt.extract(
            find_dataset(name),
            store,
            [SPECS.get(selection, selection) for selection in names],
            group_pattern=group_pattern or "",
        )
        evaluations = dgt.evaluate(store, selections, "lda", protocol)
        evaluations += dgt.evaluate(store, VGG, "svm:scale=false", protocol) if "fc7" in selections else []
        columns[title] = {
            (result.features, result.classifier): f"{100 * result.accuracy:.2f}" for result in evaluations
        }
    print(f"| Features | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for key in columns["FMD"]:
        print(f"| `{key[0]}`, {key[1]} | {' | '.join(column.get(key, '') for column in columns.values())} |")
