"""On a GPU, whole commands with their start-up"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pynvml
import timm
from helpers import COMMAND, compute_relative_error, make_environment, save_image
from PIL import Image
from reference import descriptors as reference
from safetensors.torch import save_file
from skimage import data

import daskgraphtex as dgt

from .tools import generate_collection, print_header, print_row, time_best, time_extract

PEER = """
import sys, timm, torch
from torchvision import datasets, transforms as T
directory, name, weights, size = *sys.argv[1:4], int(sys.argv[4])
options = {"img_size": size} if name.startswith("vit") else {}
model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": weights}, num_classes=0, **options)
model, config = model.eval().cuda(), model.pretrained_cfg
steps = [T.Resize((size, size), T.InterpolationMode.BICUBIC), T.ToTensor(), T.Normalize(config["mean"], config["std"])]
images = datasets.ImageFolder(directory, T.Compose(steps))
loader = torch.utils.data.DataLoader(images, batch_size=128, num_workers=15, pin_memory=True)
with torch.inference_mode(), torch.autocast("cuda"):
    torch.cat([model(x.cuda(non_blocking=True)).float().cpu() for x, _ in loader])
"""
# The command line without a GPU server: one worker drives the GPU itself, and has a thread for each CPU.
THREADED_COMMAND = """
import os, distributed, daskgraphtex.gpu.client as client
from distributed import LocalCluster
from daskgraphtex.cli import run_console
client.SESSION_KEY, client.connect_to_servers = "", lambda *_: iter(())
one_worker = {"n_workers": 1, "threads_per_worker": os.process_cpu_count(), "memory_limit": 0}
distributed.LocalCluster = lambda **options: LocalCluster(**options | one_worker)
run_console()
"""


def link_collection(
    directory: Path, distinct: int, count: int, shape: tuple[int, int], kind: str, is_grey: bool = False
) -> Path:
    """Create `count` files as hard links to `distinct` images."""
    files = sorted(generate_collection(directory / "distinct", distinct, [shape], kind=kind).glob("*/*"))
    for file in files if is_grey else ():
        save_image(file, Image.open(file).convert("L"), compress_level=1)
    for i in range(count):
        (parent := directory / "all" / f"{i // distinct:04d}").mkdir(parents=True, exist_ok=True)
        os.link(file := files[i % distinct], parent / file.name)
    return directory / "all"


def measure_gpu_extraction(images: Path, spec: str, command: list[str] = COMMAND) -> tuple[float, float]:
    """Return the seconds and the peak GPU memory in GiB of `extract` into a new store, with the default device."""
    shutil.rmtree(store := images.with_name("store"), ignore_errors=True)
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    time.sleep(1)  # for the previous command's GPU server to release its memory
    used, started = [pynvml.nvmlDeviceGetMemoryInfo(gpu).used], time.perf_counter()
    arguments = [*command, "extract", str(images), str(store), "-d", spec]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=make_environment())
    while process.poll() is None:
        used.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
    seconds, stderr = time.perf_counter() - started, process.communicate()[1]
    assert process.returncode == 0, stderr
    assert "on 1 GPU" in stderr, stderr
    assert "because the GPU failed" not in stderr, stderr
    return seconds, (max(used) - used[0]) / 2**30


def measure_networks(directory: Path, count: int = 100_000) -> None:
    """Weights are random, so that it runs with no network. They cost the same."""
    images = link_collection(directory / "jpegs", 1000, count, (384, 512), "jpg")
    for descriptor in (dgt.Backbone(), dgt.VisGraphNet()):
        network, weights = descriptor.get_network(), directory / f"{descriptor.kind}.safetensors"
        save_file(timm.create_model(network.model).state_dict(), weights)
        spec = f"{descriptor.kind}:weights={weights}"
        time_extract(images / "0000", directory / "warm", "-d", spec, "--device", "cuda")  # this fills the caches
        seconds, memory = measure_gpu_extraction(images, spec)
        peer = [sys.executable, "-c", PEER, images, network.model, weights, str(network.size)]
        peer_seconds = time_best(partial(subprocess.check_call, peer), 1)
        title = f"`{descriptor.kind}`, {count:,} JPEGs of 512×384; {memory:.1f} GiB of the GPU"
        print_row(title, seconds, "`ImageFolder`, `DataLoader` of 15, autocast", peer_seconds)


def measure_kernel(directory: Path, kind: str, is_grey: bool, count: int = 10_000) -> None:
    directory /= f"{kind}-{is_grey}"
    images = link_collection(directory, 32, count, (960, 1280), "png", is_grey)
    time_extract(images / "0000", directory / "warm", "-d", kind, "--device", "cuda")
    seconds, memory = measure_gpu_extraction(images, kind)
    title = f"`{kind}`, {count:,} {'grey' if is_grey else 'RGB'} PNGs of 1280×960; {memory:.1f} GiB of the GPU"
    print_row(title, seconds, "`--device cpu`", time_extract(images, directory / "cpu", "-d", kind, "--device", "cpu"))


def measure_server(directory: Path) -> None:
    """Compare the GPU server with decoding threads in the process that drives the GPU."""
    jpegs = link_collection(directory / "few-jpegs", 1000, 20_000, (384, 512), "jpg")
    pngs = link_collection(directory / "few-pngs", 32, 10_000, (960, 1280), "png", is_grey=True)
    for title, images, spec in (
        ("`backbone`, 20,000 JPEGs", jpegs, f"backbone:weights={directory / 'backbone.safetensors'}"),
        ("`micrograph`, 10,000 grey PNGs", pngs, "micrograph"),
    ):
        threaded_seconds, _ = measure_gpu_extraction(images, spec, [sys.executable, "-c", THREADED_COMMAND])
        print_row(
            title, measure_gpu_extraction(images, spec)[0], "one worker with threads, no server", threaded_seconds
        )


def measure_small_images(directory: Path, count: int = 50_000) -> None:
    images = link_collection(directory / "small", 1000, count, (128, 128), "png")
    auto, cpu = (time_extract(images, directory / "store", "--device", device) for device in ("auto", "cpu"))
    print_row(f"`micrograph`, {count:,} PNGs of 128×128, `--device auto`", auto, "`--device cpu`", cpu)


def measure_arrays() -> None:
    """The error is the largest difference from the NumPy reference, relative to its largest feature."""
    descriptor, photographs = dgt.Micrograph(), [data.camera(), data.brick(), data.grass(), data.astronaut()]
    features = descriptor.transform(photographs, device="cuda")
    error = max(map(compute_relative_error, features, map(reference.compute_micrograph, photographs), strict=True))
    stack = np.stack([np.roll(np.tile(data.grass(), (2, 3))[:960, :1280], shift) for shift in range(1024)])
    core = time_best(lambda: descriptor.transform(stack[:4], device="cpu"), 3) / 4
    eager = time_best(lambda: descriptor.transform(stack, device="cuda"), 3) / len(stack)
    print_row(f"`transform`, a grey image of 1280×960 in memory; error {error:.0e}", eager, "one core", core)
    lazy = dgt.describe(da.from_array(stack, (32, -1, -1), name=False), device="cuda")
    print_row(
        "`describe`, the same in a Dask array, on threads", time_best(lazy.compute, 3) / len(stack), "one core", core
    )


def run_benchmark(directory: Path) -> None:
    print_header()
    measure_networks(directory)
    measure_kernel(directory, "micrograph", is_grey=True)
    measure_kernel(directory, "micrograph", is_grey=False)
    measure_kernel(directory, "multiscale", is_grey=False)
    measure_server(directory)
    measure_small_images(directory)
    measure_arrays()
