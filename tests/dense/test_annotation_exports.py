"""The layouts and names files that annotation tools export."""

import shutil

import numpy as np
import pytest
import tifffile
from helpers import save_image
from label_files import (
    PALETTE,
    ROWS,
    assert_classes_equal,
    make_discs,
    make_halves,
    make_palette_image,
    read_training_set,
    render_labels,
    save_halves,
)

import daskgraphtex as dgt


@pytest.mark.parametrize(
    "pattern",
    [
        "s{}_all_objects.png",
        "s{}_Simple Segmentation.tif",
        "s{}.png.png",
        "drawn_s{}.png",
        "s{}_json/label.png",
        "day{0}/s{0}.png",
    ],
)
def test_annotation_is_found_under_a_longer_name(pattern, tmp_path):
    expected = save_halves(tmp_path)
    for seed, labels in enumerate(expected):
        save_image(tmp_path / "labels" / pattern.format(seed), labels)
    assert_classes_equal(read_training_set(tmp_path / "images", tmp_path / "labels"), expected)


def test_annotation_of_an_absent_image_is_not_taken_for_a_suffix(tmp_path):
    expected = save_halves(tmp_path)
    save_image(tmp_path / "labels/s0_mask.png", expected[0])
    save_image(tmp_path / "labels/s1_2_mask.png", expected[0])
    assert_classes_equal(read_training_set(tmp_path / "images", tmp_path / "labels"), expected[:1])


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        "{name}/s{seed}.png",
        "s{seed}_{name}.png",
        "{name}_s{seed}.png",
        "s{seed}/{name}_mask.png",
        "s{seed}-tag-{name}-{seed}.jpg",
    ],
)
def test_binary_mask_for_each_class_gives_named_classes(pattern, is_zipped, tmp_path):
    expected = save_halves(tmp_path)
    for seed, labels in enumerate(expected):
        for label, name in enumerate(["ash", "elm"], 1):
            save_image(tmp_path / "labels" / pattern.format(name=name, seed=seed), np.uint8(255) * (labels == label))
    path = shutil.make_archive(tmp_path / "export", "zip", tmp_path, "labels") if is_zipped else tmp_path / "labels"
    data = read_training_set(tmp_path / "images", path)
    assert data.legend.names == ["ash", "elm"]
    assert_classes_equal(data, expected)


def test_nested_mask_lies_on_top_and_uncovered_pixels_are_a_background(tmp_path):
    labels = np.where(make_discs(8) == 1, 2, make_discs(22) == 1)
    save_image(tmp_path / "images/a.png", render_labels(labels))
    save_image(tmp_path / "labels/pore/a.png", labels == 2)
    save_image(tmp_path / "labels/scale/a.png", labels > 0)
    data = read_training_set(tmp_path / "images", tmp_path / "labels")
    assert data.legend.names == ["0", "pore", "scale"]
    assert_classes_equal(data, [np.array([1, 3, 2])[labels]])


def test_images_with_one_mask_each_keep_the_classes_of_their_directories(tmp_path):
    for label, name in enumerate(["pore", "scale"], 1):
        save_image(tmp_path / f"images/{label}.png", render_labels(make_discs() * (make_discs() == label), label))
        save_image(tmp_path / f"labels/{name}/{label}.png", make_discs() == label)
    assert read_training_set(tmp_path / "images", tmp_path / "labels").legend.names == ["0", "pore", "scale"]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_root_of_a_cvat_export_gives_its_named_classes(is_zipped, tmp_path):
    expected = save_halves(tmp_path)
    shutil.copytree(tmp_path / "images", tmp_path / "export/JPEGImages")
    for seed, labels in enumerate(expected):
        save_image(tmp_path / f"export/SegmentationClass/s{seed}.png", PALETTE[3 - labels])
        save_image(tmp_path / f"export/SegmentationObject/s{seed}.png", PALETTE[labels + (ROWS > 40)])
    lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "elm:200,30,30::", "ash:30,160,60::"]
    (tmp_path / "export/labelmap.txt").write_text("\n".join(lines))
    path = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "export") if is_zipped else tmp_path / "export"
    data = read_training_set(tmp_path / "images", path)
    assert data.legend.names == ["ash", "elm"]
    assert_classes_equal(data, expected)


def test_labelme_directories_are_unified_by_their_own_names(tmp_path):
    expected = save_halves(tmp_path, "s{}_json/img.png", 3)
    for seed, labels in enumerate(expected):
        directory, values = tmp_path / f"s{seed}_json", 3 - labels if seed == 1 else labels
        save_image(directory / "label.png", make_palette_image(values, PALETTE))
        save_image(directory / "label_viz.png", PALETTE[values] // 2 + render_labels(labels)[..., None] // 2)
        (directory / "label_names.txt").write_text("_background_\n" + ("elm\nash" if seed == 1 else "ash\nelm"))
    data = read_training_set(tmp_path, tmp_path)
    assert data.legend.names == ["ash", "elm"]
    assert_classes_equal(data, expected)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("_classes.csv", "\ufeffPixel Value, Class\r\n0, background\r\n1, phase 1\r\n2, phase 2\r\n3, unlabeled\r\n"),
        ("classes.txt", "phase 1\nphase 2\nignore\n"),
        ("classes.txt", "3 ignore\n2 phase 2\n1 phase 1\n"),
        ("class_dict.csv", "name,r,g,b\nphase 2,30,160,60\nphase 1,200,30,30\nunlabeled,40,40,220\n"),
        ("label_colors.txt", "30 160 60 phase 2\n200 30 30 phase 1\n40 40 220 Unlabelled\n"),
    ],
)
def test_names_file_names_the_classes_and_the_ignored_value(file_name, text, tmp_path):
    labels = np.where(ROWS < 20, 3, make_halves())
    (tmp_path / file_name).write_text(text, "utf-8")
    data = read_training_set(render_labels(labels), save_image(tmp_path / "a.png", make_palette_image(labels, PALETTE)))
    assert data.legend.names == ["phase 1", "phase 2"]
    assert_classes_equal(data, [labels % 3])


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (make_halves() - 1, "resin\nvoid", ["resin", "void"]),
        (make_discs(), "fibre\nvoid", ["0", "fibre", "void"]),
        (make_discs(), "fibre\nvoid\ncrack\ndust", ["0", "fibre", "void"]),
    ],
)
def test_list_of_names_without_a_background_counts_as_the_values_do(labels, text, expected, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    assert read_training_set(render_labels(labels), save_image(tmp_path / "a.png", labels)).legend.names == expected


@pytest.mark.parametrize(
    ("names", "is_binary", "message"),
    [
        (["s0.xml"], False, "s0.xml in .* holds shapes"),
        (["s0.npy"], False, "holds arrays"),
        (["task-7-tag-ash.png"], True, "Start the name of each, such as task-7-tag-ash.png"),
        (["amy/s0.png", "bob/s0.png"], False, "several files for one image.*amy/s0.png, bob/s0.png"),
        (["eve/s0.png", "bob/s0.png"], True, "mark mostly the same pixels"),
        (["train/s0.png", "val/s0.png"], True, "several files for one image"),
    ],
)
def test_unusable_export_is_refused_with_its_cause(names, is_binary, message, tmp_path):
    (labels,) = save_halves(tmp_path, count=1)
    for name in names:
        save_image(tmp_path / "labels" / name, labels - np.uint8(is_binary), format="PNG")
    with pytest.raises(dgt.Refused, match=message):
        dgt.train_map(tmp_path / "images", tmp_path / "labels")


def test_every_annotated_slice_of_a_stack_is_used_as_one_group(tmp_path):
    labels = np.stack([make_halves(seed) for seed in range(5)])
    tifffile.imwrite(stack := tmp_path / "stack.tif", np.stack(list(map(render_labels, labels, range(5), strict=True))))
    labels[::2] = 0
    tifffile.imwrite(tmp_path / "labels.tif", labels.astype(np.uint32))
    data = read_training_set(stack, tmp_path / "labels.tif")
    assert_classes_equal(data, labels[1::2])
    assert data.patches[0].group == data.patches[1].group

    save_image(tmp_path / "slice.png", labels[3])
    assert_classes_equal(read_training_set(stack, tmp_path / "slice.png", page=3), [labels[3]])
    with pytest.raises(dgt.Refused, match=r"stack of 5 slices, and its annotation has 1.*--page"):
        dgt.train_map(stack, tmp_path / "slice.png")
