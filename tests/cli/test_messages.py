"""Messages are grammatical, give advice that works, and cannot be forged by a file name."""

import json
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_collection, make_texture, run_cli, save_image, write_manifest

import daskgraphtex as dgt
from daskgraphtex.cli import output
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection


@pytest.mark.slow
def test_counts_of_one_are_singular(tmp_path, capsys, caplog):
    images, store = make_collection(tmp_path / "images", ["oak"], 2), tmp_path / "s"
    (images / "oak/empty.png").touch()
    with caplog.at_level("INFO", "daskgraphtex"):
        dgt.extract(images, store, SMALL_SPEC, group_pattern=r"\d")
    (images / "oak/001.png").unlink()
    dgt.extract(images, store, SMALL_SPEC)
    output.print_info(dgt.info(store))
    output.print_audit(dgt.audit(store))
    page = dgt.write_report(store, tmp_path / "r.html", thumbnails=False).read_text().partition("<body>")[2]
    text = capsys.readouterr().out + caplog.text + page
    assert all(phrase in text for phrase in ("1 class, 1 group", "1 row was left out", "1 image failed"))
    assert not re.findall(r"(?<![\d.,])1 (?:more )?(?:rows|images|classes|groups|clusters|of files)", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "reason"), [("xxyy", 'only the class "(ash|elm)" to train on'), ("xxxx", "no rows to train on")]
)
def test_too_few_specimens_are_refused_with_advice_that_works(groups, reason, images, tmp_path):
    paths = [f"{label}/00{number}.png" for label in ("ash", "elm") for number in (0, 1)]
    manifest = write_manifest(images / "a.csv", image=paths, label=[path[:3] for path in paths], group=list(groups))
    extract = partial(dgt.extract, manifest, tmp_path / "s", SMALL_SPEC)
    extract()
    with pytest.raises(dgt.Refused, match=f"kfold leaves {reason}. .*--no-groups"):
        dgt.train(tmp_path / "s", augment=False)
    extract(no_groups=True)
    assert dgt.train(tmp_path / "s", augment=False).classes == ["ash", "elm"]


@pytest.mark.slow
def test_refusal_names_real_cause(store, images, tmp_path):
    with pytest.raises(dgt.Refused, match="satisfies --where label=yew"):
        dgt.evaluate(store, where="label=yew")
    with pytest.raises(dgt.Refused, match=r"lost\.npz: no such file"):
        dgt.load_model(tmp_path / "lost.npz")
    dgt.extract(images, store, SMALL_SPEC, group_pattern="png")
    with pytest.raises(dgt.Refused, match='all are in "png"'):
        dgt.evaluate(store, protocol="leave-group-out")


def test_numbers_are_listed_by_value_and_pattern_finds_specimens(tmp_path):
    for label, leaf, window in np.ndindex(11, 2, 2):
        save_image(tmp_path / f"{label}/c{label}_00{leaf}_a_w{window}.png", make_texture(0))
    text = "\n".join(discover_collection(tmp_path, DiscoveryOptions(group_pattern=r"c\d+_\d+")).format_summary())
    assert all(phrase in text for phrase in ("22 groups", "1 (4), 2 (4)", "9 (4), 10 (4)", "matches every image"))


def test_one_mask_serves_every_image(tmp_path):
    for name in ("a", "b", "outline"):
        save_image(tmp_path / f"{name}.png", make_texture(0))
    collection = discover_collection(tmp_path, DiscoveryOptions(masks=str(tmp_path / "outline.png")))
    assert collection.rows[["image", "mask"]].values.tolist() == [["a.png", "outline.png"], ["b.png", "outline.png"]]
    assert "no labels and no groups" in collection.format_summary()[0]
    with pytest.raises(dgt.Refused, match="neither a mask nor a directory of masks"):
        discover_collection(tmp_path, DiscoveryOptions(masks=str(tmp_path / "lost.png")))


def test_refusals_spell_out_option_to_pass():
    features = xr.DataArray(np.eye(4)).assign_coords(mass=("dim_0", [1, 2, 3, 4]))
    with pytest.raises(dgt.Refused, match="as with --target mass"):
        dgt.evaluate(features)
    with pytest.raises(dgt.Refused, match="as in kfold:folds=5"):
        dgt.evaluate(features, protocol="kfold:5", target="mass")


def test_summary_of_predictions_distinguishes_labels_from_counts():
    table = pd.DataFrame({"image": ["a"], "error": "", "unfamiliar": False, "novelty": 0.5})
    assert (
        "Labels: 7 (1 row)." in output.summarize_predictions(table.assign(label="7", runner_up="1", probability=1))[1]
    )
    assert len(output.summarize_predictions(table.assign(value=0.8))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", ["99999999999", "9" * 400])
def test_huge_number_is_refused_or_used(number, store, images):
    for protocol in ("kfold:seed=", "kfold:folds=", "holdout:repeats=", "holdout:seed="):
        with pytest.raises(dgt.Refused):
            dgt.evaluate(store, protocol=protocol + number)
    for option in ("tile_size", "page", "channel", "workers"):
        with pytest.raises(dgt.Refused):
            dgt.extract(images, store, SMALL_SPEC, **{option: number})
    with pytest.raises(dgt.Refused):
        dgt.evaluate(store, where=f"width > {number}")
    assert len(dgt.similar(store, "oak/000.png", int(number))) == 23


@pytest.mark.slow
def test_file_name_cannot_forge_line(store, images, tmp_path):
    forged = "x\nAll 99 rows are fine.\u202e\u2028"
    save_image(images / forged / "a.png", make_texture(70))
    (images / f"oak/{forged}.png").touch()
    results = [
        run_cli("extract", images, store, "-d", SMALL_SPEC, exit_code=3),
        run_cli("evaluate", store),
        run_cli("info", store),
        run_cli("similar", store, "oak/000.png", "-k", 99),
        run_cli("similar", store, forged, exit_code=2),
    ]
    for text in (result.stdout + result.stderr for result in results):
        assert r"x\nAll 99 rows are fine.\u202e\u2028" in text
        assert not any(line.startswith("All 99") or "\u202e" in line for line in text.splitlines())
    assert forged in json.loads(run_cli("info", store, "--json").stdout)["classes"]
