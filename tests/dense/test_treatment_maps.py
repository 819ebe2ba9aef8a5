"""`map --by` compares treatments over specimens, which come from directories or from a table."""

import json
import shutil

import numpy as np
import pytest
from helpers import make_texture, run_cli, save_image, write_manifest
from scenes import TEXTURE_KINDS

import daskgraphtex as dgt

FINE_WIDTHS = {"annealed": (24, 32, 40), "<quenched>": (88, 96, 104)}  # of each specimen, in images of 128


@pytest.fixture(scope="module")
def micrographs(tmp_path_factory):
    """Two treatments of three specimens, with two images of each."""
    root = tmp_path_factory.mktemp("treatments") / "micrographs"
    for treatment, widths in FINE_WIDTHS.items():
        for specimen, field in np.ndindex(3, 2):
            fine, tall = (make_texture(widths[specimen] + field, kind, (64, 128)) for kind in TEXTURE_KINDS[:2])
            pixels = np.where(np.arange(128) < widths[specimen], fine, tall)
            save_image(root / treatment / f"s{specimen}" / f"{field}.png", pixels)
    return root


@pytest.fixture(scope="module")
def comparison(model, micrographs):
    return dgt.map_images(model, micrographs, micrographs.parent / "maps", by="treatment").comparison


def test_subdirectories_are_treatments_and_theirs_are_specimens(comparison, micrographs):
    means = comparison.means.query("quantity == 'fine'").set_index("treatment")
    assert means["specimens"].tolist() == [3, 3]
    assert means["mean"].to_dict() == pytest.approx({"annealed": 0.25, "<quenched>": 0.75}, abs=0.04)
    assert comparison.differences.query("quantity == 'fine'")["is_different"].item()
    assert not comparison.notes
    page = (micrographs.parent / "maps/report.html").read_text()
    assert "fine: &lt;quenched&gt; is" in page
    assert "<quenched>" not in page


def test_a_table_gives_the_same_comparison_through_the_command_line(model, comparison, micrographs, tmp_path):
    model.save(tmp_path / "model")
    root = shutil.copytree(micrographs, tmp_path / "images")
    paths = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    columns = {"Heat Treatment": [path.parts[0] for path in paths], "Sample ID": [path.parent for path in paths]}
    write_manifest(root / "metadata.csv", path=paths, **columns)
    command = ("map", tmp_path / "model", root, tmp_path / "maps", "--by")
    assert "heat_treatment" in run_cli(*command, "site", exit_code=2).stderr
    summary = json.loads(run_cli(*command, "Heat Treatment", "--json").stdout)["comparison"]
    assert summary["differences"] == comparison.summary()["differences"]
    assert "points higher than annealed" in run_cli(*command, "directory").stdout


def test_without_specimens_each_image_is_one_and_without_treatments_nothing_is_mapped(model, micrographs, tmp_path):
    comparison = dgt.map_images(model, micrographs / "annealed", tmp_path / "maps", by="site").comparison
    assert set(comparison.means["specimens"]) == {2}
    assert "Each image counts as a specimen" in comparison.notes[0]
    with pytest.raises(dgt.Refused, match="needs a subdirectory for each site"):
        dgt.map_images(model, micrographs / "annealed/s0", tmp_path / "none", by="site")
    assert not list(tmp_path.glob("none/*.png"))
