"""The papers' results, on the public data sets."""

import csv
import json
from itertools import combinations

import numpy as np
import pytest
from helpers import ROOT, compute_relative_error, save_image
from PIL import Image

import daskgraphtex as dgt

pytestmark = pytest.mark.slow

NEURON_COUNTS = {"outex13": (9, 19, 29, 39, 49, 59, 69), "brodatz": (19, 39, 49), "1200tex": (19, 39, 49, 69)}
SETS = {"outex13": 1360, "brodatz": 1776, "1200tex": 1200}


@pytest.fixture(scope="module")
def stores(datasets, tmp_path_factory, client):
    root = tmp_path_factory.mktemp("papers")
    for name in SETS:
        neurons = "+".join(map(str, NEURON_COUNTS[name]))
        dgt.extract(datasets / name, root / name, [f"micrograph:neurons={neurons}", "multiscale"], client=client)
    return root


def find_reference_file(datasets, name):
    if not (datasets.parent / name).exists():
        pytest.skip(f"there is no {name} beside the data sets")
    return datasets.parent / name


def compute_loo_percentages(store, features, classifier, client):
    return [100 * result.accuracy for result in dgt.evaluate(store, features, classifier, "loo", client=client)]


def test_features_equal_the_reference(datasets):
    reference = json.loads(find_reference_file(datasets, "reference/micrograph.json").read_text())
    for key, scale_ridge in (("default_features", True), ("features_with_fixed_ridge", False)):
        for file, expected in reference[key].items():
            assert (
                compute_relative_error(
                    dgt.Micrograph(scale_ridge=scale_ridge).transform([datasets / file])[0], expected
                )
                < 1e-5
            )


@pytest.mark.parametrize(("name", "column"), [("outex13", "outex"), ("brodatz", "brodatz")])
def test_table_2(name, column, stores, datasets, client):
    with find_reference_file(datasets, "reference/micrograph-table2.csv").open() as file:
        published = {f"micrograph/Q{row['q1']}+Q{row['q2']}": float(row[column]) for row in csv.DictReader(file)}
    text = (ROOT / "jobs/pairs.toml").read_text()
    assert all(f'"{pair}"' in text for pair in published)
    pairs = [f"micrograph/Q{first}+Q{second}" for first, second in combinations(NEURON_COUNTS[name], 2)]
    accuracies = compute_loo_percentages(stores / name, pairs, "lda:shrinkage=0", client)
    assert accuracies == pytest.approx([published[pair] for pair in pairs], abs=0.2)
    best = "micrograph/Q39+Q49"
    assert accuracies[pairs.index(best)] == pytest.approx(published[best], abs=200 / SETS[name])
    assert compute_loo_percentages(stores / name, best, "lda", client) == pytest.approx([published[best]], abs=0.5)


def test_1200tex_and_the_default_lda_where_the_plain_one_collapses(stores, client):
    pair, four = "micrograph/Q19+Q69", "micrograph/Q19+Q39+Q49+Q69"
    assert compute_loo_percentages(stores / "1200tex", [pair, four], "lda:shrinkage=0", client) == pytest.approx(
        [90.92, 83.8], abs=0.17
    )
    assert compute_loo_percentages(stores / "1200tex", four, "lda", client)[0] >= 89.5


@pytest.mark.parametrize(("name", "min_accuracy"), [("outex13", 97.3), ("brodatz", 98.3), ("1200tex", 97.0)])
def test_multiscale_beats_the_paper(name, min_accuracy, stores, client):
    assert compute_loo_percentages(stores / name, "multiscale", "lda", client)[0] >= min_accuracy


def test_a_model_of_1200tex_holds_up_on_other_leaves(datasets, tmp_path, client):
    transforms = {
        "plain": lambda image: image,
        "cropped": lambda image: image.crop((16, 16, 112, 112)),
        "rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
        "jpeg": lambda image: image,
        "resized": lambda image: image.resize((96, 96), Image.Resampling.LANCZOS),
    }
    for file in (file for file in datasets.glob("1200tex/*/*.png") if int(file.name[1:3]) % 2):  # half of the species
        name, image = f"{file.parent.name}/{file.stem}", Image.open(file)
        for variant, transform in transforms.items() if int(file.name[4:7]) > 15 else [("train", transforms["plain"])]:
            save_image(
                tmp_path / variant / f"{name}.{'jpg' if variant == 'jpeg' else 'png'}", transform(image), quality=90
            )
    dgt.extract(tmp_path / "train", tmp_path / "s", client=client)

    def compute_accuracy(table):
        return 100 * (table.label == table.image.str.partition("/")[0]).mean()

    for augment, limits in ((False, {"cropped": 5}), (True, {"cropped": 5, "rotated": 5, "jpeg": 5, "resized": 10})):
        model = dgt.train(tmp_path / "s", augment=augment, client=client)
        plain = model.predict(tmp_path / "plain")
        accuracy = compute_accuracy(plain)
        losses = {variant: accuracy - compute_accuracy(model.predict(tmp_path / variant)) for variant in limits}
        assert accuracy > 84
        assert all(losses[variant] < limit for variant, limit in limits.items()), losses
        assert 100 * plain.probability.mean() == pytest.approx(accuracy, abs=5)
        assert plain.unfamiliar.mean() <= 0.1
    unfamiliar_share = model.predict(sorted(datasets.glob("fmd/**/*.jpg"))[::5], client=client).unfamiliar.mean()
    assert unfamiliar_share >= 0.9


def test_similar_finds_the_class_of_outex_images_left_out(datasets, tmp_path, client):
    files = sorted(datasets.glob("outex13/*.png"))
    queries = files[7::20]
    (tmp_path / "list.csv").write_text(
        "path,label\n" + "".join(f"{f},{f.name[:4]}\n" for f in files if f not in queries)
    )
    dgt.extract(tmp_path / "list.csv", tmp_path / "s", client=client)
    assert np.mean([dgt.similar(tmp_path / "s", file, k=1).label[0] == file.name[:4] for file in queries]) >= 0.9


def test_files_as_people_save_them(datasets, tmp_path, client):
    inputs = find_reference_file(datasets, "inputs")
    failures = dgt.extract(inputs / "images", tmp_path / "s", client=client).failures
    features = dgt.open_store(tmp_path / "s").micrograph.to_pandas()
    with (inputs / "expected.csv").open(encoding="utf-8") as file:
        for name, expected in list(csv.reader(file))[1:]:
            if expected == "ignored":
                assert name not in features.index
            elif expected.startswith("failed: "):
                assert expected.removeprefix("failed: ") in failures[name]
            else:
                other = features.loc[name if expected == "finite" else expected[2:]]
                assert np.linalg.norm(features.loc[name] - other) <= 1e-3 * np.linalg.norm(other), name
