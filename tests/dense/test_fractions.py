"""What `map` reports: unknown pixels, intervals, corrections by a truth or by points, and stacks."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import run_cli, save_image
from PIL import Image
from scenes import make_scene

import daskgraphtex as dgt

NAMES = np.array(["", "fine", "tall", "wide"])
SHAPE = (96, 160)


def read_truth(scenes, image):
    return np.asarray(Image.open((scenes.parent / "truth" / image).with_suffix(".png")))


def label_points(scenes, path, names=NAMES):
    points = pd.read_csv(path)
    points["class"] = [names[read_truth(scenes, row.image)[row.y, row.x]] for row in points.itertuples()]
    return points


def test_strokes_alone_give_intervals_that_say_what_they_lack(model, scenes, tmp_path):
    maps = dgt.map_images(model, scenes, tmp_path / "out")
    for table in (pd.read_csv(tmp_path / "out/fractions.csv"), maps.totals()):
        assert table.eval("0 <= low < fraction < high <= 1").all()
    assert "between the 3 images" in maps.interval_basis
    assert "cannot be known from strokes" in maps.interval_basis
    assert "cannot be known from strokes" in (tmp_path / "out/report.html").read_text()


def test_errors_from_training_shift_the_intervals(model, scenes, tmp_path):
    errors = [[0.2 + offset, -0.2 - offset, 0] for offset in (-0.01, 0, 0.01)]
    maps = dgt.map_images(replace(model, fraction_errors=errors), scenes / "a.png", tmp_path / "out")
    fine, tall, wide = maps.fractions.itertuples()
    assert (fine.low, tall.high) == (fine.fraction, tall.fraction)
    assert fine.high - fine.fraction > 0.2 > wide.high - wide.low
    assert "3 held-out images" in maps.interval_basis


def test_unknown_pixels_count_in_no_class_and_as_wrong(model, tmp_path):
    image, truth = make_scene(1, (256, 160))
    image[128:] = 0
    tifffile.imwrite(tmp_path / "truth.tif", np.where(np.arange(256)[:, None] < 32, np.nan, truth))
    model.save(tmp_path / "model")
    arguments = "map", tmp_path / "model", save_image(tmp_path / "a.png", image), tmp_path / "out"
    arguments += "--truth", tmp_path / "truth.tif"
    summary = json.loads(run_cli(*arguments, "--json").stdout)
    unknown_fraction = (np.asarray(Image.open(tmp_path / "out/a.png")) == model.legend.unknown_value).mean()
    assert summary["unknown_fraction"] == unknown_fraction == pytest.approx(0.53, abs=0.04)
    assert [row["fraction"] for row in summary["classes"]] == pytest.approx([1 / 3] * 3, abs=0.06)
    assert (summary["unscored_fraction"], summary["accuracy"]) == (0.125, pytest.approx(0.39, abs=0.05))
    output = run_cli(*arguments).stdout
    assert f"Unknown: {unknown_fraction:.1%}" in output
    assert "Unscored: 12.5% of the truth" in output
    assert f"{unknown_fraction:.0%} of a.png" in output


def test_truth_of_some_images_corrects_the_others(model, scenes, tmp_path):
    for name in ("a.png", "b.png"):  # here "fine" ends 16 columns later than the model maps it
        truth = read_truth(scenes, name)
        save_image(tmp_path / "shifted" / name, np.where(np.roll(truth, 16, 1) == 1, 1, truth))
    maps = dgt.map_images(model, scenes, tmp_path / "out", truth=tmp_path / "shifted")
    labelled, _, unlabelled = maps.fractions.query("`class` == 'fine'").itertuples()
    true_fraction = (np.asarray(Image.open(tmp_path / "shifted/a.png")) == 1).mean()
    assert labelled.true_fraction == labelled.corrected_fraction == labelled.high == true_fraction
    assert np.isnan(unlabelled.true_fraction)
    assert unlabelled.corrected_fraction == pytest.approx((read_truth(scenes, "c.png") == 1).mean() + 0.1, abs=0.02)
    assert unlabelled.low <= unlabelled.fraction < unlabelled.corrected_fraction < unlabelled.high


def test_partial_truth_corrects_nothing(model, scenes, tmp_path):
    truth = read_truth(scenes, "a.png") * (np.arange(SHAPE[0]) < 24)[:, None].astype(np.uint8)
    maps = dgt.map_images(model, scenes / "a.png", tmp_path / "out", truth=save_image(tmp_path / "part.png", truth))
    assert maps.unscored_fraction == 0.75
    assert "corrected_fraction" not in maps.fractions
    assert maps.fractions["true_fraction"].isna().all()
    assert "the true fractions are unknown" in maps.notes[0]


def test_labelled_points_correct_the_fractions(model, scenes, tmp_path):
    mask = save_image(tmp_path / "mask.png", np.uint8(255) * (np.indices(SHAPE)[1] >= 30))
    arguments = model, scenes, tmp_path / "out"
    dgt.map_images(*arguments, points=300, masks=mask)
    points = label_points(scenes, tmp_path / "out/points.csv", ["", "Fine", "3", "wide "])  # no point is "tall"
    assert points["x"].min() == 30
    assert points["x"].mean() == pytest.approx(94.5, abs=6)
    points.loc[200:, "class"] = ""
    points.to_csv(tmp_path / "out/points.csv", sep=";", index=False)
    maps = dgt.map_images(*arguments, truth=tmp_path / "out/points.csv", masks=mask)
    fine = np.mean([read_truth(scenes, name)[:, 30:] == 1 for name in "abc"])
    totals = maps.totals()
    assert totals["corrected_fraction"].tolist() == pytest.approx([fine, 0, 1 - fine], abs=0.03)
    assert totals["high"][1] < totals["fraction"][1]
    assert (maps.computed, "at 200 points" in maps.interval_basis) == (0, True)
    with pytest.raises(dgt.Refused, match=r"points\.csv.* is left as it is"):
        dgt.map_images(*arguments, points=300, masks=mask)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a.png,1,1,rust"], 'line 2: there is no class "rust"'),
        (["a.png,1,1,fine", "a.png,160,1,fine"], "line 3: x=160, y=1 is outside a.png"),
        (["a.png,left,1,fine"], "line 2: x, y and any page should be numbers"),
        (["a.png,1,1,"], "No point in .* has a class"),
        (["d.png,1,1,fine"], "No point in .* lies in a mapped image"),
        ([f"a.png,{x},1,fine" for x in range(30)], "67% of the area, so it is not a random sample"),
    ],
)
def test_invalid_points_are_refused(lines, message, model, scenes, tmp_path):
    (tmp_path / "points.csv").write_text("\n".join(["Image,X,Y,Class", *lines]))
    with pytest.raises(dgt.Refused, match=message):
        dgt.map_images(model, scenes, tmp_path / "out", truth=tmp_path / "points.csv")


@pytest.fixture
def stack(tmp_path):
    """A stack of three slices whose bands differ in width, and its labels."""
    scenes = [make_scene(seed, (64, 96 + 96 * seed)) for seed in range(3)]
    for name, slices in zip(("stack.tif", "labels.tif"), zip(*scenes, strict=True), strict=True):
        tifffile.imwrite(tmp_path / name, np.array([page[:, :96] for page in slices]), photometric="minisblack")
    return tmp_path / "stack.tif"


def test_every_slice_of_a_stack_is_mapped(model, stack, tmp_path):
    maps = dgt.map_images(model, stack, tmp_path / "out", truth=tmp_path / "labels.tif", points=20)
    expected = np.array([model.map(page) for page in tifffile.imread(stack)])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/stack.tif"), expected)
    fine = maps.fractions.query("`class` == 'fine'")
    assert fine["page"].tolist() == [0, 1, 2]
    assert fine["pixels"].tolist() == (expected == 1).sum(axis=(1, 2)).tolist()
    assert maps.scores.accuracy == (expected == tifffile.imread(tmp_path / "labels.tif")).mean()
    points = pd.read_csv(tmp_path / "out/points.csv")
    points.assign(**{"class": expected[points.page, points.y, points.x]}).to_csv(tmp_path / "points.csv")
    totals = dgt.map_images(model, stack, tmp_path / "out", truth=tmp_path / "points.csv").totals()
    np.testing.assert_allclose(totals["corrected_fraction"], totals["fraction"])


def test_stack_with_one_slice_of_truth_fails(model, stack, tmp_path):
    truth = save_image(tmp_path / "truth.png", tifffile.imread(tmp_path / "labels.tif")[0])
    with pytest.raises(dgt.Refused, match=r"stack of 3 slices, and its truth has 1.*--page"):
        dgt.map_images(model, stack, tmp_path / "out", truth=truth)


def test_page_of_a_model_is_not_applied_in_silence(model, stack, tmp_path):
    model = replace(model, read_options=replace(model.read_options, page=1))
    maps = dgt.map_images(model, stack, tmp_path / "out")
    assert maps.fractions["pixels"].sum() <= 64 * 96
    assert "Only page 1" in maps.notes[0]
    assert dgt.map_images(model, stack, tmp_path / "out", all_pages=True).fractions["page"].nunique() == 3
