"""Polygons as masks and as regions."""

import numpy as np
import shapely
from helpers import SMALL_SPEC, make_texture, read_features_by_id, run_cli, save_image, write_manifest
from polygon_files import make_qupath_feature, write_coco, write_features, write_qupath

from daskgraphtex.config.options import ReadOptions
from daskgraphtex.images.source import ImageSource, compute_content_hash, open_picture
from daskgraphtex.images.tiling import Tiling

SHAPE = (40, 48)


def make_mask(left, top, right, bottom, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


def test_polygons_give_the_features_of_their_mask_image(tmp_path):
    boxes = {"a": (4, 6, 30, 36), "b": (10, 2, 44, 30)}
    for seed, (name, box) in enumerate(boxes.items()):
        save_image(tmp_path / f"images/{name}.png", make_texture(seed))
        save_image(tmp_path / f"masks/{name}.png", make_mask(*box))
        write_qupath(tmp_path / f"images/{name}.geojson", leaf=box)
    annotations = {f"{name}.png": [("leaf", {"bbox": [x, y, r - x, b - y]})] for name, (x, y, r, b) in boxes.items()}
    write_coco(tmp_path / "coco.json", SHAPE, annotations)
    write_manifest(tmp_path / "images/list.csv", path=["a.png", "b.png"], mask=["a.geojson", "../coco.json"])
    inputs = [["images", "--masks", "masks"], ["images", "--masks", "images"], ["images/list.csv"]]
    features = []
    for index, (images, *options) in enumerate(inputs):
        run_cli("extract", images, f"{index}.zarr", "-d", SMALL_SPEC, *options, cwd=tmp_path)
        features.append(read_features_by_id(tmp_path / f"{index}.zarr"))
    assert len(features[0]) == 2
    assert features[0] == features[1] == features[2]


def test_mask_has_holes_follows_the_resolution_and_selects_by_colour(tmp_path):
    features = [
        make_qupath_feature(shapely.box(4, 6, 30, 36), "leaf", (0, 255, 0)),
        make_qupath_feature(shapely.box(10, 10, 20, 20), "Ignore*"),
        make_qupath_feature(shapely.box(36, 0, 44, 10), "stem"),
    ]
    image, mask = save_image(tmp_path / "a.png", make_texture(0)), write_features(tmp_path / "a.geojson", features)
    leaf = make_mask(4, 6, 30, 36) & ~make_mask(10, 10, 20, 20)
    for options, expected in [
        ({}, leaf | make_mask(36, 0, 44, 10)),
        ({"mask_value": "#00ff00", "pixel_size": "1um", "resolution": "2um"}, leaf[::2, ::2]),
    ]:
        with open_picture(ImageSource(str(image), str(mask)), ReadOptions.parse(options)) as picture:
            assert (picture.whole().inside == expected).all()


def test_each_shape_is_a_whole_region(tmp_path):
    boxes = [(4, 6, 30, 36), (10, 10, 20, 20)]
    mask = write_features(tmp_path / "a.geojson", [make_qupath_feature(shapely.box(*box), "cell") for box in boxes])
    source = ImageSource(str(save_image(tmp_path / "a.png", make_texture(0))), str(mask))
    with open_picture(source, ReadOptions(), regions=True) as picture:
        assert list(picture.mask.find_regions(picture.rows, picture.columns)) == ["region1", "region2"]
        regions = [Tiling(regions=True).extract_tile(picture, f"region{number}") for number in (1, 2)]
        assert [len(region.whole().values()) for region in regions] == [26 * 30, 100]


def test_hash_depends_only_on_the_shapes_of_its_image(tmp_path):
    image, hashes = save_image(tmp_path / "a.png", make_texture(0)), []
    for own_side, other_side in ((5, 5), (5, 20), (20, 5)):
        sides = {"a.png": own_side, "b.png": other_side}
        annotations = {name: [("leaf", {"bbox": [0, 0, side, side]})] for name, side in sides.items()}
        path = write_coco(tmp_path / "coco.json", SHAPE, annotations)
        hashes.append(compute_content_hash(ImageSource(str(image), str(path))))
    assert hashes[0] == hashes[1] != hashes[2]
