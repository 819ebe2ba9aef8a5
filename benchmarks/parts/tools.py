"""Timing, inputs and table rows."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from dask.system import CPU_COUNT
from distributed import Client
from helpers import COMMAND, make_environment, make_texture, run_cli_process, save_image
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor


def find_dataset(name: str) -> Path:
    """Return the path of a data set. DASKGRAPHTEX_DATASETS may list several directories, as PATH does."""
    for directory in os.environ.get("DASKGRAPHTEX_DATASETS", "").split(os.pathsep):
        if Path(directory, name).is_dir():
            return Path(directory, name)
    sys.exit(f"This part needs a directory named {name} in DASKGRAPHTEX_DATASETS.")


def get_store_path(name: str, directory: Path) -> Path:
    """Return the path of a data set's store. DASKGRAPHTEX_STORES keeps the stores, which take half an hour to fill."""
    return Path(os.environ.get("DASKGRAPHTEX_STORES", directory), f"{name}.zarr")


def time_best(function: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def time_interleaved(*functions: Callable[[], float], rounds: int = 2) -> list[float]:
    """Return each function's best time. The calls are interleaved, so that machine noise affects all alike."""
    return np.min([[function() for function in functions] for _ in range(rounds)], axis=0).tolist()


def time_extract(images: Any, store: Path, *options: Any) -> float:
    """Time the `extract` command into a new store."""
    shutil.rmtree(store, ignore_errors=True)
    return time_command("extract", images, store, *options)


def start_local_client() -> Client:
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")


def time_command(*arguments: Any, **variables: str) -> float:
    """Return the seconds that the command line takes, with these additional environment `variables`."""
    started = time.perf_counter()
    run_cli_process(*arguments, **variables)
    return time.perf_counter() - started


def time_script(code: str, *arguments: Any, copies: int = 1) -> float:
    """Time `code` in `copies` new processes. Each gets its index and `copies` as its last arguments."""
    started, threads = time.perf_counter(), {"OMP_NUM_THREADS": "1"} if copies > 1 else {}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    processes = [
        subprocess.Popen([*command, str(i), str(copies)], env=make_environment(**threads)) for i in range(copies)
    ]
    assert not any(process.wait() for process in processes)
    return time.perf_counter() - started


def measure_command(*arguments: Any) -> tuple[float, str]:
    """Return a command's seconds, and the peak memory of its client and of its largest worker."""
    started, peaks = time.perf_counter(), [0, 0]
    client = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while client.poll() is None:
        with suppress(psutil.Error):
            workers = [process.memory_info().rss for process in client.children(recursive=True)]
            sizes = client.memory_info().rss, max(workers, default=0)
            peaks = list(map(max, peaks, sizes, strict=True))
        time.sleep(0.2)
    assert client.returncode == 0, arguments
    return time.perf_counter() - started, "client {:.0f} MB, worker {:.0f} MB".format(*(peak / 1e6 for peak in peaks))


def generate_collection(
    root: Path, image_count: int, shapes: list[tuple[int, int]], classes: int = 4, kind: str = "png"
) -> Path:
    """Write distinct images. Each is the mean of two random crops of a large texture, so that no two overlap."""
    corners, side = np.random.default_rng(image_count).integers(0, 1200, (image_count, 2, 2)), np.max(shapes) + 1200
    textures = [make_texture(7, kind, (side, side), colour=True) for kind in range(min(classes, 9))]

    def write_images(indices: range) -> None:
        for i in indices:
            (height, width), texture = shapes[i % len(shapes)], textures[i % classes % 9]
            pixels = sum(texture[top : top + height, left : left + width] // 2 for top, left in corners[i])
            pixels[0, :3, 0] = list(i.to_bytes(3))
            pixels = pixels[..., 0].astype(np.uint16) * 200 + pixels[..., 1] if kind == "tif" else pixels
            save_image(root / f"c{i % classes:04d}/{i:07d}.{kind}", pixels, compress_level=1)

    Parallel(CPU_COUNT)(delayed(write_images)(range(first, image_count, CPU_COUNT)) for first in range(CPU_COUNT))
    get_reusable_executor().shutdown()
    os.sync()  # flush now, so that write-back does not overlap a measurement
    return root


def print_header() -> None:
    print("| What | Time | Peer or floor | Its time | Ratio |\n| --- | ---: | --- | ---: | ---: |")


def print_row(title: str, seconds: float, peer: str, peer_seconds: float) -> None:
    """Print a table row, whose ratio is `seconds / peer_seconds`."""

    def format_seconds(seconds: float) -> str:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"

    cells = title, format_seconds(seconds), peer, format_seconds(peer_seconds), f"{seconds / peer_seconds:.3g}"
    print(f"| {' | '.join(cells)} |", flush=True)


BARE_LOOP = """
import sys, pathlib, numpy as np, daskgraphtex as dgt
from PIL import Image
descriptor = dgt.Micrograph()
files = sorted(str(path) for path in pathlib.Path(sys.argv[1]).glob("*/*"))[int(sys.argv[-2]) :: int(sys.argv[-1])]
descriptor.transform(np.asarray(Image.open(file)) for file in files)
"""
IMPORTS = "import xarray, zarr, distributed"
