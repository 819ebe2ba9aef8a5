"""Large collections and large images, start-up included"""

import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import tifffile
from helpers import make_texture, save_image

import daskgraphtex as dgt
from daskgraphtex.features import partitions

from .tools import (
    generate_collection,
    measure_command,
    print_header,
    print_row,
    start_local_client,
    time_best,
    time_command,
    time_extract,
    time_interleaved,
    time_script,
)

# The least that `extract` must do for each image. It neither hashes the files nor keeps what it computes.
FLOOR = """
import sys, pathlib, numpy as np, daskgraphtex as dgt
from PIL import Image
from daskgraphtex.images import arrays, fingerprint
descriptor = dgt.Micrograph()
files = sorted(str(path) for path in pathlib.Path(sys.argv[1]).glob("*/*"))[int(sys.argv[-2]) :: int(sys.argv[-1])]
for start in range(0, len(files), 32):
    sketches = []
    for file in files[start : start + 32]:
        picture = arrays.to_picture(np.asarray(Image.open(file)))
        descriptor.describe(picture)
        sketches.append(fingerprint.compute_sketch(picture))
    fingerprint.compute_fingerprints(sketches)
"""


def run_benchmark(directory: Path) -> None:
    print_header()
    for count, shape in ((1000, (960, 1280)), (100_000, (128, 128))):
        images, title = (
            generate_collection(directory / "images", count, [shape]),
            f"`extract`, {count:,} of {shape[1]}×{shape[0]}",
        )
        store = directory / f"{count}.zarr"
        one_worker_seconds, two_worker_seconds, loop_seconds = time_interleaved(
            partial(time_extract, images, store, "--workers", 1),
            partial(time_extract, images, store, "--workers", 2),
            partial(time_script, FLOOR, images, copies=2),
        )
        print_row(f"{title}, 2 workers", two_worker_seconds, "1 worker", one_worker_seconds)
        print_row("the same", two_worker_seconds, "bare loop that also fingerprints, on both cores", loop_seconds)
        if count > 1000:
            for seed in range(100):
                save_image(images / f"c0001/new-{seed}.png", make_texture(seed, 1, shape))
            print_row(
                "`extract`, 100 more", time_command("extract", images, store), "the first run", two_worker_seconds
            )
        shutil.rmtree(images)

    tile = make_texture(0, 4, (512, 512), colour=True)
    (directory / "slide").mkdir()
    tifffile.imwrite(
        directory / "slide/a.tif",
        (tile for _ in range(40 * 40)),
        shape=(20_000, 20_000, 3),
        dtype=np.uint8,
        tile=(512, 512),
    )
    seconds, memory = measure_command("extract", directory / "slide", directory / "slide.zarr", "--workers", 2)
    part = np.tile(tile, (4, 4, 1))
    kernel = time_best(lambda: dgt.Micrograph().transform([part])) * 20_000**2 / 2048**2
    print_row(
        f"`extract`, one RGB TIFF of 20,000×20,000, 2 workers; {memory}", seconds, "the kernel on one core", kernel
    )
    print_row(
        "the same", seconds, "1 worker", time_extract(directory / "slide", directory / "slide.zarr", "--workers", 1)
    )

    with start_local_client() as client:
        images = generate_collection(directory / "tiny", 2000, [(32, 32)])
        dgt.extract(images / "c0000", directory / "warm")
        # One image to a partition, so that scheduling is nearly all that this process does.
        cpu_seconds_before = sum(psutil.Process().cpu_times()[:2])
        with mock.patch.multiple(partitions, MIN_PARTITION_SECONDS=0, MAX_PARTITION_SECONDS=0):
            dgt.extract(images, directory / "tiny.zarr", client=client)
        cost = (sum(psutil.Process().cpu_times()[:2]) - cpu_seconds_before) / 2000
    print_row(
        "CPU time of scheduler and client, per partition",
        cost,
        "a partition's work in a large run",
        partitions.MAX_PARTITION_SECONDS,
    )
