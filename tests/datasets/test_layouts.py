"""Published directory layouts give the classes, groups, split and masks that their authors intend."""

import io
import itertools
import re
import zipfile
from functools import cache

import numpy as np
import pytest
from helpers import (
    SMALL_SPEC,
    make_collection,
    make_disc_mask,
    make_texture,
    read_column_by_id,
    read_features_by_id,
    run_cli,
    save_image,
)
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection

WOODS = ["ash", "elm", "oak"]


def expand_paths(patterns):
    """Return the paths of `patterns` such as "{a,b}/W/N.png|c.png". W stands for each wood, and N for 1 and 2."""
    paths = []
    for pattern in filter(None, patterns.split("|")):
        choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(re.split("[{}]", pattern))]
        for template in map("".join, itertools.product(*choices)):
            paths += [template.replace("W", wood).replace("N", number) for wood in WOODS for number in "12"]
    return list(dict.fromkeys(paths))


@cache
def encode_image(seed, suffix, is_mask):
    pixels = make_disc_mask(seed % 9) * np.uint8(255) if is_mask else make_texture(seed)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), Image.registered_extensions()[suffix])
    return buffer.getvalue()


def write_layout(root, images, masks=""):
    for patterns, is_mask in ((images, False), (masks, True)):
        for seed, path in enumerate(root / path for path in expand_paths(patterns)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_image(seed, path.suffix, is_mask))
    return root


def discover_rows(root, **options):
    return discover_collection(root, DiscoveryOptions.parse(options)).rows


def list_values(rows, column):
    return sorted({*rows.get(column, ())} - {""})


@pytest.mark.parametrize(
    ("pattern", "groups", "splits"),
    [
        ("woods/W/N.png", "", ""),
        ("export/woods v2/2750/W/N.png", "", ""),
        ("W/W/N.png", "", ""),
        ("W/{images}/N.png", "", ""),
        ("W/W_images/N.png", "", ""),
        ("ash/Imgs/N.png|{elm,oak}/N.png", "", ""),
        ("W/scans/N.png", "", ""),
        ("W/tree_of_W/N.png", "", ""),
        ("W/WN/picture.png", "", ""),
        ("a/ash/N.png|e/elm/N.png|o/oak/N.png", "", ""),
        ("woods/W_N.png", "", ""),
        ("all/W/images/{tree_a,tree_b}/N.png", "tree_a tree_b", ""),
        ("W/N.png|oak/old_tree/N.png", "old_tree", ""),
        ("W/{north,south}/N.png", "north south", ""),
        ("fold_{0,1}/W/N.png", "fold_0 fold_1", ""),
        ("cv/{FoldA,FoldB}/W/N.png", "FoldA FoldB", ""),
        ("{first,second}-fold/W/N.png", "first-fold second-fold", ""),
        ("split{1,2}/W_N.png", "split1 split2", ""),
        ("patient{01,02}/W/N.png", "patient01 patient02", ""),
        ("{2023,2024}/W/N.png", "2023 2024", ""),
        ("{train,test}_set/W/N.png", "", "test train"),
        ("data/{TrainingData,ValidationData}/W/N.png", "", "train validation"),
        ("{trainset,testset}/images/W/N.png", "", "test train"),
        ("seg_train/seg_train/W/N.png|seg_test/seg_test/W/N.png|seg_pred/seg_pred/N.png", "", "test train"),
        ("{train,val}2017/W/N.png", "", "train validation"),
        ("{val,test}/W/N.png", "", "test validation"),
        ("{train,test,extra}/W/N.png", "", "test train"),
        ("{Entraînement,Test}/W/N.png", "", "test train"),
        ("W/{train,test}/N.png", "", "test train"),
        ("{train,test}/W_N.png", "", "test train"),
    ],
)
def test_class_level_is_detected(pattern, groups, splits, tmp_path):
    rows = discover_rows(write_layout(tmp_path, pattern))
    assert [list_values(rows, name) for name in ("label", "group", "split")] == [WOODS, groups.split(), splits.split()]
    assert all(label in image for image, label in zip(rows["image"], rows["label"], strict=True))


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("{bus,car,train}/N.png", "bus car train"),
        ("{test_tube,train_station,W}/N.png", "ash elm oak test_tube train_station"),
        ("{1,2}/{1,2}/N.png", "1 2"),
        ("class_{0,1}/{top,side}/N.png", "class_0 class_1"),
        ("{north,south}/grade_{0,1}/N.png", "grade_0 grade_1"),
        ("{mask,no_mask}/N.png", "mask no_mask"),
        ("{masks,gloves,labels}/N.png", "gloves labels masks"),
        ("{photos,drawings}/N.png", "drawings photos"),
        ("{mask,plain}_N.png", "mask plain"),
        ("{steel_304,steel_316,brass}_00N.png", "brass steel_304 steel_316"),
        ("{steel-304,steel-316L}-N.png", "steel-304 steel-316L"),
        ("{steel_304,steel_316,alu_6061}_N.png", "alu_6061 steel_304 steel_316"),
        ("grade_{1,2}_N.png", "grade_1 grade_2"),
        ("W_{01,02}_N.png", "ash elm oak"),
        ("W_{20240101,20240309}_N.png", "ash elm oak"),
        ("tile_{0,1}_N.png", ""),
        ("{007,7}/N.png", "007 7"),
        ("{1,1.0,2}/N.png|1/3.png", "1 2"),
        ("{oak,oak ,Oak,elm}/N.png|oak/3.png", "elm oak"),
    ],
)
def test_class_names_that_resemble_splits_masks_or_counters_are_kept(pattern, labels, tmp_path):
    rows = discover_rows(write_layout(tmp_path, pattern))
    assert list_values(rows, "label") == labels.split()
    assert len(rows) == len(expand_paths(pattern))


@pytest.mark.parametrize(
    ("pattern", "message", "options"),
    [
        ("{1,2}/W/N.png", "--label-pattern", {"label_pattern": "([^/]+)/[^/]+$"}),
        ("{nut,bolt}/{train,test}/W/N.png", "--label-pattern", {"include": "nut"}),
        ("images/W/N.png|docs/logo.png", "--include 'images'", {"include": "images"}),
        ("fold{0,1}/{train,test}/W/N.png", "--include 'fold0'", {"include": "fold0"}),
        ("W_{1042,2311}_N.png", "--label-pattern", {"label_pattern": r"^([^\d/]+)[-_ ]\d[^/]*$"}),
        ("{Aa,aa,W}/N.png", '"Aa" and "aa"', {"exclude": "aa"}),
    ],
)
def test_ambiguous_layout_is_refused_with_an_option_that_resolves_it(pattern, message, options, tmp_path):
    with pytest.raises(dgt.Refused, match=message):
        discover_rows(write_layout(tmp_path, pattern))
    assert list_values(discover_rows(tmp_path, **options), "label") == WOODS


def test_label_pattern_gives_no_groups_that_equal_the_labels(tmp_path):
    options = {"label_pattern": "([^/]+)/[^/]+$"}
    assert not list_values(
        discover_rows(write_layout(tmp_path / "a", "soft/{fir,yew}/N.png|hard/W/N.png"), **options), "group"
    )
    assert list_values(discover_rows(write_layout(tmp_path / "b", "{north,south}/W/N.png"), **options), "group") == [
        "north",
        "south",
    ]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("W/N.png", "W/N_mask.png"),
        ("W/N.png", "W/N-Masks.tif"),
        ("W/img_N.png", "W/gt_N.png"),
        ("W/N_sat.jpg", "W/N_mask.png"),
        ("W/Imgs/N.jpg", "W/Imgs/N.png"),
        ("W/N.png", "W/N_lesion.png"),
        ("W/N.png", "W/masks/N.png"),
        ("W/images/N.png", "W/Annotations/N.gif"),
        ("set/{train,test}/images/W/N.png", "set/{train,test}/labels/W/N.png"),
        ("{train,test}_images/W/N.png", "{train,test}_masks/W/N.jpg"),
        ("images/W/N.png", "manual/W/N.png"),
        ("seg_data/images/W/N.png", "seg_data/manual/W/N.png"),
        ("JPEGImages/W/N.jpg", "SegmentationClass/W/N.png"),
        ("test/W/N.png", "ground_truth/W/N_mask.png"),
        ("W/N/image.png", "W/N/mask.png"),
    ],
)
def test_masks_are_excluded_and_applied_on_request(images, masks, tmp_path):
    rows = discover_rows(write_layout(tmp_path, images, masks))
    assert sorted(rows["image"]) == sorted(expand_paths(images))
    assert (list_values(rows, "label"), list_values(rows, "mask")) == (WOODS, [])
    applied = discover_rows(tmp_path, masks=tmp_path).set_index("image")["mask"].to_dict()
    assert applied == dict(zip(expand_paths(images), expand_paths(masks), strict=True))


def test_image_is_not_paired_with_another_images_mask_or_with_itself(tmp_path):
    write_layout(tmp_path / "a", "{train,test}/good/N.png|test/cut/N.png", "ground_truth/cut/N_mask.png")
    rows = discover_rows(tmp_path / "a", masks=tmp_path / "a/ground_truth")
    assert ((rows["mask"] != "?") == (rows["label"] == "cut")).all()
    write_layout(tmp_path, "b/W/N.png", "flat/N.png")
    for masks in ("b", "flat"):
        with pytest.raises(dgt.Refused, match="No mask in"):
            discover_rows(tmp_path / "b", masks=tmp_path / masks)


def test_same_stem_in_two_formats_gives_two_images(tmp_path):
    assert len(discover_rows(write_layout(tmp_path, "W/N.{jpg,png}"))) == 12


def test_readme_illustrations_are_excluded_but_samples_are_not(tmp_path):
    write_layout(tmp_path, "W/N.png|overview.jpg|docs/figure.png")
    (tmp_path / "README.md").write_text('![all](./overview.jpg) <img width=9 src="docs/figure.png"> ![](oak/1.png)')
    assert sorted(discover_rows(tmp_path)["image"]) == sorted(expand_paths("W/N.png"))


@pytest.mark.parametrize(
    ("options", "expected_paths"),
    [
        ({"include": "oak"}, "oak/N.{png,jpg}"),
        ({"include": ["*.PNG", "elm/1*"]}, "W/N.png|elm/1.jpg"),
        ({"exclude": ["**/2.*", "./all/ash/"]}, "{elm,oak}/1.{png,jpg}"),
        ({"include": "all/**/*.jpg", "exclude": "elm/*"}, "{ash,oak}/N.jpg"),
        ({"include": "*_mask.png"}, "W/N_mask.png"),
    ],
)
def test_include_and_exclude_match_any_path_components(options, expected_paths, tmp_path):
    write_layout(tmp_path / "all", "W/N.{png,jpg}", "W/N_mask.png")
    assert {*discover_rows(tmp_path, **options)["image"]} == {f"all/{path}" for path in expand_paths(expected_paths)}
    with pytest.raises(dgt.Refused, match="leaves no images"):
        discover_rows(tmp_path, include="yew")


@pytest.mark.slow
def test_summary_is_printed_and_exclusions_persist(tmp_path):
    write_layout(tmp_path / "in", "W/tree_{a,b}/N.png|junk/N.png|junk2/1.png")
    stderr = run_cli("extract", "in", "s", "--exclude", "junk", "--exclude", "junk2", cwd=tmp_path).stderr
    assert "Classes: ash (4), elm (4), oak (4)\n  Groups: tree_a (6), tree_b (6)\n" in stderr
    assert dgt.extract(tmp_path / "in", tmp_path / "s").kept == 12
    assert dgt.extract(tmp_path / "in", tmp_path / "s", exclude="", dry_run=True).rows == 15


@pytest.mark.slow
def test_split_with_one_training_class_is_not_used_for_evaluation(tmp_path):
    make_collection(tmp_path / "in/test", ["good", "cut", "hole"], 4)
    write_layout(tmp_path / "in", "train/good/{7,8,9}N.png", "ground_truth/{cut,hole}/00N_mask.png")
    dgt.extract(tmp_path / "in", tmp_path / "s", SMALL_SPEC)
    (result,) = dgt.evaluate(tmp_path / "s")
    assert result.protocol != "fixed"
    assert len(result.predictions) == 18


@pytest.mark.parametrize("pattern", ["W/pN_jpg.rf.{3fa9,b071}.png", "W/pN_aug{1,2}.png", "W/pN{,_flip}.png"])
def test_augmented_copies_are_grouped_by_their_original(pattern, tmp_path):
    groups = discover_rows(write_layout(tmp_path, pattern))["group"]
    assert groups.value_counts().to_dict() == dict.fromkeys(expand_paths("W/pN"), 2)


@pytest.mark.slow
def test_augmented_copies_of_random_classes_score_at_chance(tmp_path):
    for original, copy in itertools.product(range(60), range(3)):
        crop = make_texture(original, shape=(36, 36))[2 * copy :, 2 * copy :][:32, :32]  # too shifted for a fingerprint
        save_image(tmp_path / "in" / "ab"[original % 2] / f"p{original}_aug{copy}.png", crop)
    accuracies = []
    for no_groups in (False, True):
        dgt.extract(tmp_path / "in", tmp_path / "s", no_groups=no_groups)
        accuracies.append(dgt.evaluate(tmp_path / "s", protocol="kfold")[0].accuracy)
    assert accuracies[0] < 0.66 < accuracies[1]


@pytest.mark.slow
def test_zip_is_read_in_place_and_updated_like_a_directory(images, store, tmp_path):
    def write_archive():
        with zipfile.ZipFile(tmp_path / "Woods.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("__MACOSX/woods/oak/._000.png", b"x")
            archive.writestr("list.csv", "path,label\nwoods/oak/000.png,a\n")
            for path in images.rglob("*"):
                archive.write(path, f"woods/{path.relative_to(images)}")
        return tmp_path / "Woods.ZIP"

    dgt.extract(write_archive(), tmp_path / "s", SMALL_SPEC)
    assert read_features_by_id(tmp_path / "s") == {
        f"woods/{key}": row for key, row in read_features_by_id(store).items()
    }
    assert {*read_column_by_id(tmp_path / "s", "label").values()} == {*WOODS}
    save_image(images / "oak/000.png", make_texture(99))
    assert dgt.extract(write_archive(), tmp_path / "s", SMALL_SPEC).computed == 1
    assert [len(discover_rows(write_archive() / part)) for part in ("woods/oak", "woods/oak/000.png", "list.csv")] == [
        8,
        1,
        1,
    ]
    write_archive().write_bytes(write_archive().read_bytes()[:-99])
    with pytest.raises(dgt.Refused, match="not a whole zip"):
        discover_rows(tmp_path / "Woods.ZIP")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.NEF", b"x", "camera RAW"),
        ("a0001", b"II*\0\0\0\0\0CR\x02", "camera RAW"),
        ("a.tar.gz", b"x", "unpack it"),
    ],
)
def test_unsupported_formats_are_refused_by_name(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "list.csv").write_text(f"path\n{name}\n")
    for location in [tmp_path, *([tmp_path / name, tmp_path / "list.csv"] if "." in name else [])]:
        with pytest.raises(dgt.Refused, match=cause):
            discover_rows(location)
    if "." in name:
        assert cause in "".join(
            discover_collection(write_layout(tmp_path, "W/N.png"), DiscoveryOptions()).format_summary()
        )
