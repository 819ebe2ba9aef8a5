"""What a GPU's float16 does to the features of FMD, emulated on the CPU"""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import xarray as xr
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.descriptors.networks.gpu_model import resize_on_device
from daskgraphtex.descriptors.networks.model import Network, _load_cpu_model, run_model

from .tools import find_dataset


def emulate_float16(network: Network, files: list[Path]) -> np.ndarray:
    """Resize as on a GPU, and round the weights and every layer's output to float16. Sums stay float32."""
    model = _load_cpu_model.__wrapped__(network, *network.get_weights_version()).half().float()
    for layer in model.modules():
        layer.register_forward_hook(lambda layer, inputs, output: output.half().float())
    rows = []
    for start in range(0, len(files), 16):
        images = [np.asarray(Image.open(file).convert("RGB")) for file in files[start : start + 16]]
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            levels = resize_on_device(images, network.size, len(images))
        rows.append(run_model(network, model, levels, 4))
    return torch.cat(rows).numpy()


def compute_accuracy(features: np.ndarray, protocol: str, **columns: list[str]) -> float:
    coordinates = {name: ("image", values) for name, values in columns.items()}
    table = xr.DataArray(features, coordinates, ("image", "feature"))
    return 100 * dgt.evaluate(table, classifier="lda", protocol=protocol, workers=1)[0].accuracy


def run_benchmark(directory: Path) -> None:
    files = sorted(find_dataset("fmd").rglob("*.jpg"))
    labels, halves = [file.name.partition("_")[0] for file in files], "holdout:train=0.5,repeats=14"
    print("| Descriptor | Difference | Accuracy, float32 | float16 | Distinguishable |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for descriptor in (dgt.Backbone(), dgt.VisGraphNet()):
        exact = descriptor.transform(files, device="cpu")
        rounded = descriptor.convert_outputs(emulate_float16(descriptor.get_network(), files)).astype(np.float32)
        difference = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
        accuracies = [compute_accuracy(features, halves, label=labels) for features in (exact, rounded)]
        is_rounded = np.random.default_rng(0).permutation(len(files)) % 2 == 1  # each image comes from one device
        device_accuracy = compute_accuracy(
            np.where(is_rounded[:, None], rounded, exact), "kfold", label=list(map(str, is_rounded))
        )
        cells = f"{difference:.1e} | {accuracies[0]:.2f} | {accuracies[1]:.2f} | {device_accuracy:.1f}%"
        print(f"| `{descriptor.kind}` | {cells} |", flush=True)
