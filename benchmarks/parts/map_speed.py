"""Texture maps: speed and memory"""

import filecmp
import logging
import time
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import tifffile
from distributed import Client
from threadpoolctl import threadpool_limits

import daskgraphtex as dgt

from .map_peers import PEERS, FilterForest
from .maps import read_images
from .tools import find_dataset, print_header, print_row, time_best

SIDE, TILE = 20_000, 512


def measure_workers(worker_count: int, model: dgt.MapModel, directory: Path) -> tuple[float, float]:
    """Return the seconds to map the large TIFF on running workers of 1 GB, and their peak memory in MB."""
    options = {"threads_per_worker": 1, "memory_limit": "1GB", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=worker_count, set_as_default=False, **options) as client:
        started = time.perf_counter()
        assert not dgt.map_images(model, directory / "large.tif", directory / str(worker_count), client=client).failures
        seconds, processes = time.perf_counter() - started, client.run(lambda: psutil.Process().pid).values()
        peaks = [Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0] for pid in processes]
    return seconds, max(map(int, peaks)) * 1024 / 1e6


def run_benchmark(directory: Path) -> None:
    logging.getLogger("daskgraphtex").setLevel(logging.ERROR)
    mosaics, (discs, truth) = (
        read_images(find_dataset("mosaics") / "images"),
        read_images(find_dataset("mosaics"), "*.png"),
    )
    image, large = mosaics[0], np.tile(mosaics[0], (4, 4))
    strokes = truth * (np.arange(512) % 128 // 8 == 8)[:, None]  # these can be held out, which takes a second model
    print_header()
    with threadpool_limits(1):
        model = dgt.train_map(image, discs)
        seconds = time_best(lambda: model.map(large), 3)
        for name, tensors in PEERS.items():
            peer = FilterForest(tensors, [image], [discs])
            print_row(
                "Map 2048×2048, one core", seconds, name, time_best(lambda peer=peer: peer.predict_maps(large), 1)
            )
        for title, annotation in (("five discs", discs), ("strokes, with its test", strokes), ("full labels", truth)):
            seconds = time_best(lambda annotation=annotation: dgt.train_map(image, annotation), 3)
            peer_seconds = time_best(lambda annotation=annotation: FilterForest(False, [image], [annotation]), 1)
            print_row(f"Train on 512×512, {title}", seconds, next(iter(PEERS)), peer_seconds)

    tiles = (np.roll(image, 37 * i, (0, 1)) for i in range((-(-SIDE // TILE)) ** 2))
    tifffile.imwrite(directory / "large.tif", tiles, shape=(SIDE, SIDE), dtype=np.uint8, tile=(TILE, TILE))
    (one_worker_seconds, _), (two_worker_seconds, peak) = (
        measure_workers(1, model, directory),
        measure_workers(2, model, directory),
    )
    print_row(
        f"Map a TIFF of {SIDE}×{SIDE} on two workers of 1 GB (peak {peak:.0f} MB)",
        two_worker_seconds,
        "one worker",
        one_worker_seconds,
    )

    assert filecmp.cmp(directory / "1/large.tif", directory / "2/large.tif", shallow=False)
    corner = np.array(tifffile.imread(directory / "large.tif", out="memmap")[:3500, :3500])
    written = tifffile.imread(directory / "2/large.tif", out="memmap")[:3000, :3000]
    assert all(np.array_equal(model.map(da.from_array(corner, side))[:3000, :3000], written) for side in (500, 1333))
    print("\nThe files from one and two workers are identical, and so are the maps of a corner in other chunks.")
