"""Generated slides, a fifth of them tissue, start-up included"""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tifffile
from dask.system import CPU_COUNT
from helpers import SMALL_SPEC, count_done_rows, start_cli, wait_until
from moto.server import DomainDispatcherApplication, create_backend_app
from s3fs import S3FileSystem
from slides import GeneratedSlide
from werkzeug.serving import make_server

import daskgraphtex as dgt

from .tools import print_header, print_row, time_extract, time_interleaved, time_script

SCALE = float(os.environ.get("DASKGRAPHTEX_SLIDE_SCALE", 1))  # of each side, for a quicker run
FULL_SHAPE, TIMED_SHAPE = ((round(80_000 * scale), round(100_000 * scale)) for scale in (SCALE, 0.4 * SCALE))
TISSUE_FRACTION = 0.2
REMOTE_SHAPE = 12_000, 15_000  # moto reads the whole object for each request
OPENSLIDE_POOL = """
import multiprocessing, sys, numpy as np, openslide, daskgraphtex as dgt
from threadpoolctl import threadpool_limits

def describe_tiles(origins):
    with openslide.OpenSlide(sys.argv[1]) as slide, threadpool_limits(1):
        tiles = (np.asarray(slide.read_region((x, y), 0, (256, 256)).convert("RGB")) for y, x in origins.tolist())
        return dgt.Micrograph().transform(tiles)

with openslide.OpenSlide(sys.argv[1]) as slide:
    width, height = slide.dimensions
    saturation = slide.get_thumbnail((width // 64, height // 64)).convert("HSV").getchannel("S")
origins = 256 * np.argwhere(np.asarray(saturation.resize((width // 256, height // 256), 4)) > 20)
with multiprocessing.get_context("fork").Pool(int(sys.argv[3])) as pool:
    np.save(sys.argv[2], np.concatenate(pool.map(describe_tiles, np.array_split(origins, len(origins) // 256 + 1))))
"""
DESCRIPTOR_ALONE = """
import sys, daskgraphtex as dgt
from slides import FINE, make_tile
dgt.Micrograph().transform(make_tile(FINE, 256) for _ in range(int(sys.argv[1]) // int(sys.argv[-1])))
"""
SMALL_WORKERS = """
import sys, distributed, daskgraphtex as dgt
options = dict(n_workers=2, threads_per_worker=1, memory_limit="1GB", host="127.0.0.1", dashboard_address="127.0.0.1:0")
with distributed.Client(**options) as client:
    before = set(client.nthreads())
    assert not dgt.extract(sys.argv[1], sys.argv[2]).failed
    assert set(client.nthreads()) == before, "a worker was restarted"
"""


def run_benchmark(directory: Path) -> None:
    slide, store = GeneratedSlide(TIMED_SHAPE, TISSUE_FRACTION), directory / "store.zarr"
    path, tile_count = slide.write_svs(directory / "slide.svs"), int(slide.is_tissue.sum())
    one_worker, two_workers, pool, descriptor = time_interleaved(
        lambda: time_extract(path, store, "--workers", 1),
        lambda: time_extract(path, store, "--workers", 2),
        lambda: time_script(OPENSLIDE_POOL, path, directory / "features.npy", min(CPU_COUNT, 2)),
        lambda: time_script(DESCRIPTOR_ALONE, tile_count, copies=2),
        rounds=1,
    )
    assert tile_count <= dgt.info(store)["rows"] < 1.01 * tile_count  # a few tiles of glass near tissue are kept
    print_header()
    for peer, seconds in (
        ("one worker", one_worker),
        ("OpenSlide, a tissue mask and a pool of two processes", pool),
        ("the descriptor alone, in two processes", descriptor),
    ):
        print_row(f"`extract` of {tile_count:,} tiles on two workers", two_workers, peer, seconds)
    full_slide = GeneratedSlide(FULL_SHAPE, TISSUE_FRACTION)
    seconds = time_script(SMALL_WORKERS, full_slide.write_svs(directory / "full.svs"), directory / "full.zarr")
    full_count = int(full_slide.is_tissue.sum())
    title = f"{FULL_SHAPE[1]:,}×{FULL_SHAPE[0]:,} pixels and {full_count:,} tiles, on two workers of 1 GB"
    print_row(title, seconds, "the descriptor alone, extrapolated", descriptor * full_count / tile_count)
    print(f"\n{measure_resumption(path, directory / 'killed.zarr', store)}")
    for tile_side in (240, 512):
        print(f"\n{measure_fetched_bytes(directory, tile_side)}")


def measure_resumption(path: Path, store: Path, complete_store: Path) -> str:
    """Kill a run into `store` once a third of its rows are done, resume it, and compare it with `complete_store`."""
    process, row_count = start_cli("extract", path, store), dgt.info(complete_store)["rows"]
    wait_until(lambda: count_done_rows(store) > row_count / 3, timeout=600)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    extraction = dgt.extract(path, store)
    assert np.array_equal(dgt.open_store(store).micrograph, dgt.open_store(complete_store).micrograph)
    return (
        f"After a kill, {extraction.kept:,} rows were kept and {extraction.computed:,} computed, with equal features."
    )


def measure_fetched_bytes(directory: Path, tile_side: int) -> str:
    """Compare the bytes that `extract` fetches from S3 with those of the tissue's tiles, which have `tile_side`."""
    slide = GeneratedSlide(REMOTE_SHAPE, TISSUE_FRACTION, tile_side)
    path = slide.write_svs(directory / f"remote-{tile_side}.svs")
    with tifffile.TiffFile(path) as tiff:
        needed_bytes = np.array(tiff.pages.first.databytecounts)[slide.is_tissue.ravel()].sum()
    with serve_s3() as response_sizes:
        filesystem = S3FileSystem(skip_instance_cache=True)
        filesystem.makedirs("slides", exist_ok=True)
        filesystem.put_file(str(path), f"slides/{path.name}")
        time_extract(f"s3://slides/{path.name}", directory / "remote.zarr", "--workers", 2, "-d", SMALL_SPEC)
    return (
        f"From S3, with tiles of {tile_side} pixels: {sum(response_sizes) / needed_bytes:.2f} times the tissue's bytes."
    )


@contextmanager
def serve_s3() -> Iterator[list[int]]:
    """Serve S3 at a loopback address, and yield a list that receives the size of each response to a GET."""
    application, sizes = DomainDispatcherApplication(create_backend_app), []

    def count_bytes(environment, start_response):
        body = b"".join(application(environment, start_response))
        if environment["REQUEST_METHOD"] == "GET":
            sizes.append(len(body))
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, count_bytes, threaded=True)
    variables = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "AWS_EC2_METADATA_DISABLED": "true"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        with patch.dict(os.environ, variables):
            yield sizes
    finally:
        server.shutdown()
