"""Images, files and processes for the tests."""

import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter

import daskgraphtex as dgt
lazy from daskgraphtex.cli import main

ROOT = Path(__file__).parent.parent
RELEASE_DIRECTORY = ROOT / "tests/released/0.2.0"
SPECIAL_NAME = "-u\\n 'a' \"b\"\n$c%s é\x7f" + (os.fsdecode(b"\xe9") if sys.platform == "linux" else "")
COMMAND = [sys.executable, "-m", "daskgraphtex"]
SMALL_SPEC = "micrograph:neurons=4+9"


def make_texture(seed, kind=0, shape=(40, 48), colour=False):
    """Return noise whose grain depends on `kind`."""
    noise = np.random.default_rng([seed, kind]).normal(size=(*shape, 3))
    smooth = gaussian_filter(noise, (0.4 + 0.7 * (kind % 3), 0.4 + 0.7 * (kind // 3 % 3), 1))
    pixels = np.clip(128 + 40 * smooth / (smooth.std() or 1), 0, 255).astype(np.uint8)
    return pixels if colour else pixels[..., 0].copy()


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def make_collection(directory, classes=("ash", "elm", "oak"), images_per_class=8, **options):
    for kind, label in enumerate(classes):
        for seed in range(images_per_class):
            save_image(directory / label / f"{seed:03d}.png", make_texture(seed, kind, **options))
    return directory


def make_disc_mask(shift=0, shape=(40, 48)):
    """Return a circular boolean mask."""
    rows, columns = np.indices(shape)
    return np.hypot(rows - 20, columns - 20 - shift) < 14


def write_manifest(path, /, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def read_column_by_id(store, name):
    """Return `{id: value}` for the files that are present."""
    data = dgt.open_store(store)[[name, "present"]].compute(scheduler="sync")
    return data[name].to_series()[data.present.values].to_dict()


def read_features_by_id(store, name="micrograph"):
    """Return `{id: feature bytes}` for the finished rows whose files are present."""
    data = dgt.open_store(store).compute(scheduler="sync")
    is_done = data.present.values & (data[f"{name}_status"].values == 1)
    return dict(zip(data.image.values[is_done], map(np.ndarray.tobytes, data[name].values[is_done]), strict=True))


def snapshot_directory(directory):
    return {
        path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and "lock" not in path.parts
    }


def make_environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)])} | variables


def check_cli_result(result, exit_code):
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_cli(*arguments, exit_code=0, cwd="."):
    """Run the command line in this process, and return its `CompletedProcess`."""
    with chdir(cwd), redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        returncode = main(list(map(str, arguments)))
    result = subprocess.CompletedProcess(arguments, returncode, stdout.getvalue(), stderr.getvalue())
    return check_cli_result(result, exit_code)


def run_cli_process(*arguments, exit_code=0, cwd=None, **variables):
    """Run the command line in a new process, with these additional environment `variables`."""
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=make_environment(**variables))
    return check_cli_result(result, exit_code)


def start_cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=make_environment(), start_new_session=True, **options
    )


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.02)
    return value


def count_done_rows(store, name="micrograph"):
    try:
        return dgt.info(store)["descriptors"][name]["done"]
    except dgt.Refused, KeyError:
        return 0


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)
