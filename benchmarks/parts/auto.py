"""Accuracy of `auto` in percent, without pretrained weights"""

from pathlib import Path

import daskgraphtex as dgt

from .accuracy import HALF_SPLITS, ONE_SAMPLE
from .tools import find_dataset, get_store_path

# Directory and protocol.
SETS = {
    "EuroSAT": ("eurosat/2750", "holdout:train=0.8,repeats=3"),
    "NEU": ("neu", HALF_SPLITS.format(10)),
    "Outex": ("outex13", "loo"),
    "Brodatz": ("brodatz", "loo"),
    "1200Tex": ("1200tex", "loo"),
    "KTH-TIPS2-b, three samples": ("KTH-TIPS2-b", "leave-group-out"),
    "KTH-TIPS2-b, one sample": ("KTH-TIPS2-b", ONE_SAMPLE),
    "UIUC": ("uiuc", HALF_SPLITS.format(10)),
    "FMD": ("fmd", HALF_SPLITS.format(14)),
}
DESCRIPTORS = ["structure", "multiscale"]


def run_benchmark(directory: Path) -> None:
    print("| Set | Protocol | `multiscale`, `lda` | `structure`, `lda` | `auto` |\n| --- | --- | ---: | ---: | ---: |")
    for title, (name, protocol) in SETS.items():
        store = get_store_path(name.partition("/")[0], directory)
        dgt.extract(find_dataset(name), store, DESCRIPTORS)
        evaluations = dgt.evaluate(store, DESCRIPTORS[::-1], "lda", protocol)
        evaluations += dgt.evaluate(store, ",".join(DESCRIPTORS), "auto", protocol)
        print(
            f"| {title} | `{protocol}` | {' | '.join(f'{100 * result.accuracy:.2f}' for result in evaluations)} |",
            flush=True,
        )
