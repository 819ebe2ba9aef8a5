"""The console script's helper processes, and the absence of side effects in `main`."""

import logging
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import pandas as pd
import psutil
import pytest
from helpers import ROOT, make_environment, run_cli, run_cli_process, start_cli

from daskgraphtex.cli import PRELOADED_MODULES, output


def test_main_leaves_process_unchanged(tmp_path):
    def get_state():
        log = logging.getLogger("daskgraphtex")
        return log.level, log.propagate, list(log.handlers), signal.getsignal(signal.SIGINT), dict(os.environ)

    import_module("sklearn")  # its import sets KMP_* variables
    expected = get_state()
    assert run_cli("evaluate", tmp_path / "missing.zarr", exit_code=2).stderr.startswith("Error: ")
    assert "--workers" in run_cli("evaluate", "--help").stdout
    assert get_state() == expected


def test_preloaded_modules_exist():
    """The fork server ignores a module that it cannot import."""
    names = {name for names in PRELOADED_MODULES.values() for name in names}
    assert {name for name in names if find_spec(f"daskgraphtex.{name}")} == names


def test_table_aligns_wide_characters_and_keeps_numeric_text(capsys):
    output.print_table(pd.DataFrame({"label": ["木材木", "007"], "score": [0.5, None], "rows": [1, 20]}))
    expected = ["label   score  rows", "------  -----  ----", "木材木  0.500  1", "007            20"]
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.slow
def test_console_script_imports_nothing_from_working_directory(images, tmp_path):
    (tmp_path / "distributed.py").write_text("open('imported', 'w')")
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["daskgraphtex"].split(
        ":"
    )
    (tmp_path / "bin").mkdir()
    (script := tmp_path / "bin/script").write_text(
        f"from {module} import {function}\nif __name__ == '__main__':\n    {function}()"
    )
    command = [sys.executable, script, "extract", images, "s", "--workers", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, env=make_environment())
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_command_that_needs_no_worker_leaves_no_forkserver(images, store):
    def has_forkserver():
        processes = psutil.process_iter(["cmdline"])
        return any(
            "execution.preload" in str(process.info["cmdline"]) and os.getsid(process.pid) == command.pid
            for process in processes
        )

    with start_cli("extract", images, store, "--dry-run", "--tiles", "wrong") as command:
        has_started_forkserver = False
        while command.poll() is None:
            with suppress(ProcessLookupError):
                has_started_forkserver |= has_forkserver()
    assert (command.returncode, has_started_forkserver, has_forkserver()) == (2, True, False)


@pytest.mark.slow
def test_workers_start_where_temporary_path_is_too_long_for_socket(images, tmp_path):
    (directory := tmp_path / ("x" * 120)).mkdir()
    result = run_cli_process("extract", images, tmp_path / "s", "--workers", 1, TMPDIR=str(directory))
    assert "24 computed" in result.stderr
