"""Commands on small and awkward inputs, start-up included"""

import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import s3fs
from helpers import save_image, wait_until

from .tools import (
    BARE_LOOP,
    IMPORTS,
    generate_collection,
    print_header,
    print_row,
    time_best,
    time_command,
    time_extract,
    time_interleaved,
    time_script,
)

S3_READ = """
import sys, s3fs
fs = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=sys.argv[1])
fs.cat(fs.find("bucket/images"))
"""


def run_benchmark(directory: Path) -> None:
    images, store, model = (
        generate_collection(directory / "small", 40, [(128, 128)]),
        directory / "small.zarr",
        directory / "model",
    )
    image_path, import_seconds = next(images.glob("*/*")), time_best(lambda: time_script(IMPORTS))
    (directory / "job.toml").write_text('collection.images = "small"')
    print_header()
    cold_seconds = time_command("extract", images, store, NUMBA_CACHE_DIR=str(directory / "cache"))
    print_row(
        "`extract`, 40 images, compiling the kernels",
        cold_seconds,
        "importing xarray, zarr and distributed",
        import_seconds,
    )

    def rerun_command(target: Path, *arguments: object) -> None:
        shutil.rmtree(target, ignore_errors=True)
        time_command(*arguments)

    for title, run in {
        "`--help`": lambda: time_command("--help"),
        "`extract`, 40 images": lambda: time_extract(images, store),
        "`extract`, nothing to do": lambda: time_command("extract", images, store),
        "`extract()` in a script": lambda: time_script(
            "import sys, tempfile, daskgraphtex as d; d.extract(sys.argv[1], tempfile.mkdtemp(dir=sys.argv[2]))",
            images,
            directory,
        ),
        "`run` of a job file, the same images": lambda: rerun_command(
            directory / "job.zarr", "run", directory / "job.toml"
        ),
        "`demo`": lambda: rerun_command(directory / "demo", "demo", directory / "demo"),
        "`evaluate`": lambda: time_command("evaluate", store),
        "`info`": lambda: time_command("info", store),
        "`results`": lambda: time_command("results", store),
        "`verify`": lambda: time_command("verify", store),
        "`export`": lambda: time_command("export", store, directory / "out.csv"),
        "`report`": lambda: time_command("report", store, "-o", directory / "out.html"),
        "`similar`, a stored id": lambda: time_command("similar", store, image_path.relative_to(images)),
        "`similar`, a file": lambda: time_command("similar", store, image_path),
        "`train`": lambda: time_command("train", store, model),
        "`predict`, one image": lambda: time_command("predict", model, image_path),
        "`open_store()` in a script": lambda: time_script(
            "import sys, daskgraphtex as d; d.open_store(sys.argv[1]).load()", store
        ),
    }.items():
        print_row(title, time_best(run, 3), "the same imports", import_seconds)

    sizes = [(97, 131), (480, 640), (33, 901), (255, 255), (700, 499)]
    mixed, masks = generate_collection(directory / "mixed", 1000, sizes), directory / "masks"
    for file in mixed.glob("*/*"):
        height, width = sizes[int(file.stem) % 5]
        save_image(
            masks / file.relative_to(mixed), np.hypot(*np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]) < 1.1
        )
    many_classes = generate_collection(directory / "many", 12_000, [(64, 64)], classes=2000)
    for index, (title, source, *options) in enumerate(
        [
            ("1000 PNGs of mixed, odd sizes", mixed),
            ("the same, with masks", mixed, "--masks", masks),
            ("1000 JPEGs of 640×480, 2 classes", generate_collection(directory / "jpeg", 1000, [(480, 640)], 2, "jpg")),
            ("1000 16-bit TIFFs of 640×480", generate_collection(directory / "deep", 1000, [(480, 640)], kind="tif")),
            (
                "100 plates of 1280×1280 in 8×8 tiles",
                generate_collection(directory / "plates", 100, [(1280, 1280)]),
                "--tiles",
                "8x8",
            ),
            ("12,000 images of 64×64, 2000 classes", many_classes),
        ]
    ):
        store = directory / f"{index}.zarr"
        seconds, loop_seconds = time_interleaved(
            partial(time_extract, source, store, *options), partial(time_script, BARE_LOOP, source, copies=2)
        )
        print_row(f"`extract`, {title}", seconds, "bare loop", loop_seconds)
    for name, *flags in (("evaluate",), ("report", "-o", directory / "out.html"), ("train", model, "--no-augment")):
        print_row(f"`{name}`, 2000 classes", time_command(name, store, *flags), "the same imports", import_seconds)
    print_row(
        "`predict`, those 12,000 images",
        time_command("predict", model, many_classes),
        "bare loop",
        time_script(BARE_LOOP, many_classes, copies=2),
    )
    measure_s3(directory)


def measure_s3(directory: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    aws = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": url}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with psutil.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(server.net_connections)
            fs = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=url)
            fs.mkdir("bucket")
            fs.put(str(generate_collection(directory / "remote", 1000, [(128, 128)])), "bucket/images", recursive=True)
            seconds = time_command(
                "extract", "s3://bucket/images", "s3://bucket/store", AWS_EC2_METADATA_DISABLED="true", **aws
            )
            print_row(
                "`extract`, 1000 images and the store on moto's S3",
                seconds,
                "one plain read",
                time_script(S3_READ, url),
            )
        finally:
            server.kill()
