"""Which images of a collection a detector is trained on."""

import numpy as np
import pytest
from helpers import make_disc_mask, make_texture, save_image

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.defects import classify_labels, select_good_rows
from daskgraphtex.datasets.discovery import discover_collection


def select_ids(images, **options):
    return select_good_rows(discover_collection(images, DiscoveryOptions(**options)), images)[0]["image"].tolist()


def save_masked_images(directory, mask_pattern, marked_indices):
    for index in range(4):
        save_image(directory / f"{index}.png", make_texture(index))
        mask = make_disc_mask(index) * np.uint8(255 * (index in marked_indices))
        save_image(directory / mask_pattern.format(index), mask)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["good", "hole", ""], [False, True, None]),
        (["MT_Free", "MT_Crack"], [False, True]),
        (["OK", "not_ok", "NOK"], [False, True, True]),
        (["no defect", "defect-free", "defect"], [False, False, True]),
        (["wood", "tile", "defective"], [None, None, True]),
        (["0", "1"], [False, True]),
        (["0", "1", "2"], [None, None, None]),
    ],
)
def test_labels_say_which_images_are_defective(labels, expected):
    assert classify_labels(labels) == expected


def test_only_the_good_images_of_the_training_split_are_used(tmp_path):
    for seed, name in enumerate(["train/good/0", "train/good/1", "train/cut/0", "test/good/0", "test/cut/0"]):
        save_image(tmp_path / f"{name}.png", make_texture(seed))
    assert select_ids(tmp_path) == ["train/good/0.png", "train/good/1.png"]


def test_a_mask_beside_an_image_marks_it_as_defective_unless_it_is_empty(tmp_path):
    save_masked_images(tmp_path, "{}_GT.png", {1})
    assert select_ids(tmp_path) == select_ids(sorted(tmp_path.iterdir())) == ["0.png", "2.png", "3.png"]


def test_masks_that_are_named_mark_what_to_inspect(tmp_path):
    save_masked_images(tmp_path, "masks/{}.png", range(4))
    assert len(select_ids(tmp_path, masks=str(tmp_path / "masks"))) == 4
    with pytest.raises(dgt.Refused, match=r"no good image.*--masks"):
        select_ids(tmp_path)
