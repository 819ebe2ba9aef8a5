"""The manual's examples run and print what it shows, and its links lead somewhere.

A `console` block holds commands after `$ `, each followed by some of its output. The `python` blocks of a page are one
script, and its `output` blocks show what that prints. A block with a file's name after its language is that file.
"""

import math
import re
import shlex
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, make_environment, make_texture, run_cli, save_image, write_manifest
from slides import write_patient_slides

import daskgraphtex as dgt

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*) ?([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?")
MACHINE_DEPENDENT = re.compile(r"[\d.,]+ (?:s|ms|min|images a second|workers?)\b")


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def write_leaves(directory):
    for kind, leaf, window in np.ndindex(2, 3, 2):
        save_image(
            directory / f"leaves/{kind}/c0{kind}_00{leaf}_a_w0{window}.png", make_texture(2 * leaf + window, kind)
        )
    for seed, name in enumerate(("a", "b", "cat"), 90):
        save_image(directory / f"new/{name}.png", make_texture(seed))


def write_cells(directory):
    paths = [f"images/cell{index:04d}.png" for index in range(12)]
    for index, path in enumerate(paths):
        save_image(directory / path, make_texture(index, index % 3))
    write_manifest(directory / "cells.csv", path=paths, defect=[index % 3 / 2 for index in range(12)])


def write_slides(directory):
    write_patient_slides(directory, "slides", range(6))
    write_patient_slides(directory, "new", range(6, 8))


# These pages show large data sets, which cannot be shipped. They run on a few generated files of the same layout.
DATA_GENERATORS = {"docs/run.md": write_leaves, "docs/regression.md": write_cells, "docs/slides.md": write_slides}


@pytest.fixture(scope="module")
def demo_root(tmp_path_factory):
    """A directory in which the demo was run as `demo`, and then renamed to `original`."""
    directory = tmp_path_factory.mktemp("docs")
    dgt.demo(directory / "demo")
    (directory / "demo").rename(directory / "original")
    return directory


def run_process(*command):
    result = subprocess.run(
        command, env=make_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, command[-1] + "\n" + result.stdout
    return result.stdout


def run_command(line):
    """Run a shell line and return its output. The project's own commands run in this process, for speed."""
    program, *words = shlex.split(line)
    if program != "daskgraphtex":
        return run_process("bash", "-ec", line)
    result = run_cli(*(argument for word in words for argument in sorted(glob(word)) or [word]))
    return result.stderr + result.stdout


def run_examples(page):
    """Run a page's examples in the working directory. Yield the expected and the actual output of each."""
    blocks = BLOCK.findall(page.read_text())
    for language, name, body in blocks:
        if name:
            Path(name).write_text(body)
        elif language == "console":
            yield from ((expected, run_command(command)) for command, expected in COMMAND.findall(body))
    if script := "".join(body for language, name, body in blocks if language == "python" and not name):
        expected = "".join(body for language, _, body in blocks if language == "output")
        yield expected, run_process(sys.executable, "-c", script)


def parse_line(line):
    """Return a line's text and its numbers, without durations, worker counts and column widths."""
    line = " ".join(re.sub("-+", "-", MACHINE_DEPENDENT.sub("", line)).split())
    return NUMBER.sub("0", line), [index.replace(",", "") for index in NUMBER.findall(line)]


def is_same_line(expected, actual):
    """Compare two lines. Integers must be equal; other numbers may differ by the rounding errors between CPUs."""
    (expected_text, expected_numbers), (actual_text, actual_numbers) = parse_line(expected), parse_line(actual)
    return expected_text == actual_text and all(
        first == second if first.isdigit() else math.isclose(float(first), float(second), rel_tol=0.005, abs_tol=0.005)
        for first, second in zip(expected_numbers, actual_numbers, strict=True)
    )


def has_same_first_word(expected, actual):
    return parse_line(expected)[0].split()[:1] == parse_line(actual)[0].split()[:1]


@pytest.mark.parametrize(
    ("actual", "is_same"),
    [
        ("588 rows,  83.8% in 12 s", True),
        ("587 rows, 83.7% in 2.1 s", False),
        ("588 rows, 82.7% in 2.1 s", False),
        ("588 images, 83.7% in 2.1 s", False),
    ],
)
def test_line_comparison_detects_changed_figures(actual, is_same):
    assert is_same_line("588 rows, 83.7% in 2.1 s", actual) == is_same


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("^```(console|python)", page.read_text(), re.MULTILINE)],
    ids=get_page_name,
)
def test_examples_print_the_documented_output(page, demo_root, monkeypatch):
    directory = demo_root / "demo"  # the path under which the demo's store recorded its images
    shutil.rmtree(directory, ignore_errors=True)
    if write_data := DATA_GENERATORS.get(get_page_name(page)):
        write_data(directory)
    else:
        shutil.copytree(demo_root / "original", directory)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [*sys.path])
    is_match = has_same_first_word if write_data else is_same_line
    for expected, actual in run_examples(page):
        actual_lines = actual.replace(f"{directory}/", "").replace(str(directory), ".").splitlines()
        expected_lines = [line for line in expected.splitlines() if line not in ("", "...")]
        missing = [line for line in expected_lines if not any(is_match(line, other) for other in actual_lines)]
        assert not missing, "\n".join([*missing, "is not in:", actual])


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path
