"""Reading each tool's files into the pixels of an image."""

import base64
import io

import numpy as np
import pytest
import rasterio.warp
import shapely
from PIL import Image
from polygon_files import make_feature, make_qupath_feature, write_coco, write_features, write_json, write_labelme
from roifile import ROI_TYPE, ImagejRoi, roiwrite

from daskgraphtex.errors import BadImage
from daskgraphtex.images.chunk_grid import PixelBox
from daskgraphtex.images.geometry import Georeference
from daskgraphtex.images.image import ImageHeader
from daskgraphtex.images.polygons import has_polygons, read_polygons

SHAPE = (200, 300)
HEADER = ImageHeader(*SHAPE)
SCENE_HEADER = ImageHeader(*SHAPE, georeference=Georeference(np.array([[10, 0, 5e5], [0, -10, 5e6]]), "EPSG:32632"))
BOX, OTHER_BOX = shapely.box(10, 20, 40, 30), shapely.box(50, 50, 60, 60)


def read_masks(path, header=HEADER, **options):
    """Return the pixels of each class, by name."""
    polygons = read_polygons(str(path), "/data/a.png", header, **options)
    classes = polygons.rasterize(PixelBox.from_shape(polygons.shape))
    return {name: classes == index for index, name in enumerate(polygons.names, 1)}


def read_extents(path, header=HEADER, **options):
    """Return the left, top, right, bottom and pixel count of each class, by name."""
    pixels = {name: np.nonzero(mask) for name, mask in read_masks(path, header, **options).items()}
    return {name: (x.min(), y.min(), x.max() + 1, y.max() + 1, len(x)) for name, (y, x) in pixels.items()}


def test_qupath_classes_and_colours_are_read_from_old_and_new_keys(tmp_path):
    child = make_feature(OTHER_BOX, objectType="cell", classification={"names": ["Tumor", "CD8"], "color": [1, 2, 3]})
    features = [
        make_feature(BOX, classification={"name": "Stroma", "colorRGB": -6895466}, isLocked=False),
        make_feature(shapely.box(0, 0, 100, 100), objectType="annotation", name="parent", childObjects=[child]),
    ]
    path = write_json(tmp_path / "a.json", features)
    assert read_extents(path) == {"Stroma": (10, 20, 40, 30, 300), "Tumor: CD8": (50, 50, 60, 60, 100)}
    assert read_polygons(str(path), "", HEADER).colours == {"Stroma": (150, 200, 150), "Tumor: CD8": (1, 2, 3)}
    assert sum(mask.sum() for mask in read_masks(path, needs_classes=False).values()) == 100 * 100


def test_qupath_objects_belong_to_their_planes(tmp_path):
    features = [make_qupath_feature(BOX, "first"), make_qupath_feature(BOX, "third")]
    features[1]["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    path = write_features(tmp_path / "a.geojson", features)
    assert [list(read_masks(path, plane=plane)) for plane in range(3)] == [["first"], [], ["third"]]


def test_degenerate_rings_do_not_fail_their_file(tmp_path):
    feature = make_qupath_feature(shapely.MultiPolygon([BOX]), "a")
    feature["geometry"]["coordinates"] = [[[*BOX.exterior.coords], [[15, 25], [15, 25]]], [[[20, 25], [21, 25]]]]
    assert read_extents(write_features(tmp_path / "a.geojson", [feature])) == {"a": (10, 20, 40, 30, 300)}


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("EPSG:32632", "urn:ogc:def:crs:EPSG::32632"),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:4326", None),
        ("EPSG:32632", None),
    ],
)
def test_gis_layer_is_placed_from_any_crs(crs, name, tmp_path):
    features = []
    for box in (shapely.box(500_100, 4_999_700, 500_400, 4_999_800), shapely.box(6e5, 5e6, 6.1e5, 5.1e6)):
        features.append(make_feature(shapely.geometry.shape(rasterio.warp.transform_geom("EPSG:32632", crs, box))))
    members = {"crs": {"type": "name", "properties": {"name": name}}} if name else {}
    path = write_features(tmp_path / "a.geojson", features, **members)
    assert read_extents(path, SCENE_HEADER) == {"foreground": (10, 20, 40, 30, 300)}
    with pytest.raises(BadImage, match=r"no georeference|outside the image"):
        read_masks(path)


def test_pixel_coordinates_serve_a_georaster_and_qgis_negates_them(tmp_path):
    expected = {"a": (10, 20, 40, 30, 300)}
    assert read_extents(write_features(tmp_path / "a.json", [make_qupath_feature(BOX, "a")]), SCENE_HEADER) == expected
    path = write_features(tmp_path / "b.json", [make_feature(shapely.box(10, -30, 40, -20), kind="a")])
    assert read_extents(path) == expected


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": [1, 2, 3], "name": ["A", "B", "C"], "crop": ["rye", "oat", "rye"], "area": [0.5, 1.5, 2]}, "oat rye"),
        ({"class_id": [1, 2, 1], "ClassName": ["rye", "oat", "rye"], "owner": ["x", "y", "y"]}, "oat rye"),
        ({"id": [4, 7, 4], "surveyor": ["x", "x", "x"]}, "4 7"),
        ({"fid": [1, 2, 3], "name": ["rye", "oat", "hay"]}, "hay oat rye"),
        ({"crop": ["rye", "oat", "rye"], "owner": ["x", "y", "y"]}, None),
    ],
)
def test_class_property_is_found_or_refused_as_ambiguous(columns, expected, tmp_path):
    features = [make_feature(BOX, **{key: values[index] for key, values in columns.items()}) for index in range(3)]
    path = write_features(tmp_path / "a.geojson", features)
    if expected:
        assert list(read_masks(path)) == expected.split()
    else:
        with pytest.raises(BadImage, match=r'crop, owner .* rename it to "class"'):
            read_masks(path)


def test_every_labelme_shape_type_is_read(tmp_path):
    Image.fromarray(np.tri(4, dtype=np.uint8)).save(buffer := io.BytesIO(), "PNG")
    path = write_labelme(
        tmp_path / "a.json",
        SHAPE,
        ("polygon", None, [[0, 0], [20, 0], [20, 10], [0, 10]]),
        ("rectangle", "rectangle", [[40, 30], [10, 20]]),
        ("circle", "circle", [[100, 100], [103, 104]]),
        ("strip", "linestrip", [[0, 150.5], [200, 150.5], [300, 150.5]]),
        ("point", "point", [[200.5, 50.5]]),
        ("mask", "mask", [[60, 70], [63, 73]], base64.b64encode(buffer.getvalue()).decode()),
    )
    assert read_extents(path) == {
        "polygon": (0, 0, 20, 10, 200),
        "rectangle": (10, 20, 40, 30, 300),
        "circle": (95, 95, 105, 105, 80),
        "strip": (0, 148, 300, 153, 1500),
        "point": (198, 48, 203, 53, 21),
        "mask": (60, 70, 64, 74, 10),
    }


def test_coco_polygons_boxes_and_runs_are_read_for_the_named_image(tmp_path):
    runs = [2 * 200 + 5, 40, 160, 10, 10, 20, 200 * 300 - 645]
    annotations = [
        ("parts", {"segmentation": [[10, 20, 40, 20, 40, 30, 10, 30], [50, 50, 60, 50, 60, 60, 50, 60]]}),
        ("box", {"segmentation": [], "bbox": [100, 110, 5, 6]}),
        ("runs", {"segmentation": {"size": SHAPE, "counts": runs}}),
    ]
    path = write_coco(tmp_path / "all.json", SHAPE, {"b.png": annotations[:1], "images\\a.jpg": annotations})
    assert read_extents(path) == {
        "parts": (10, 20, 60, 60, 400),
        "box": (100, 110, 105, 116, 30),
        "runs": (2, 5, 4, 45, 70),
    }
    compressed = {"segmentation": {"size": SHAPE, "counts": "e<X1P5ROZK:ani1"}}  # from pycocotools
    masks = read_masks(write_coco(tmp_path / "compressed.json", SHAPE, {"a.png": [("runs", compressed)]}))
    assert (masks["runs"] == np.repeat(np.arange(7) % 2, runs).reshape(300, 200).T).all()


def make_roi(name, roitype, left, top, right, bottom, **fields):
    return ImagejRoi(name=name, roitype=roitype, left=left, top=top, right=right, bottom=bottom, **fields)


def test_imagej_rois_are_classes_by_name_without_their_counters(tmp_path):
    outer, inner = ([0, a, a, 1, b, a, 1, b, b, 1, a, b, 4] for a, b in ((100, 130), (110, 120)))
    path = np.array(outer + inner, np.float32)
    rois = [
        make_roi("pore-1", ROI_TYPE.RECT, 10, 20, 40, 30, stroke_color=b"\xff\x01\x02\x03"),
        make_roi("pore-2", ROI_TYPE.RECT, 50, 50, 60, 60),
        make_roi("Gleason 3", ROI_TYPE.OVAL, 195, 95, 205, 105),
        make_roi("ring", ROI_TYPE.RECT, 100, 100, 130, 130, multi_coordinates=path, shape_roi_size=len(path)),
        make_roi("crack", ROI_TYPE.LINE, 0, 0, 0, 0, x1=0, y1=150, x2=299, y2=150, stroke_width=9),
        make_roi("0005-0005", ROI_TYPE.RECT, 0, 0, 9, 9),
    ]
    roiwrite(tmp_path / "RoiSet.zip", rois)
    assert read_extents(tmp_path / "RoiSet.zip") == {
        "pore": (10, 20, 60, 60, 400),
        "Gleason 3": (195, 95, 205, 105, 80),
        "ring": (100, 100, 130, 130, 800),
        "crack": (0, 146, 300, 155, 2700),
    }
    assert read_polygons(str(tmp_path / "RoiSet.zip"), "", HEADER).colours == {"pore": (1, 2, 3)}


def test_exif_orientation_is_applied_to_tools_that_ignore_it(tmp_path):
    header, stored = ImageHeader(300, 200, orientation=6), np.zeros(SHAPE, bool)
    stored[20:30, 10:40] = True
    make_roi("a", ROI_TYPE.RECT, 10, 20, 40, 30).tofile(tmp_path / "a.roi")
    coco_path = write_coco(tmp_path / "all.json", SHAPE, {"a.png": [("a", {"bbox": [10, 20, 30, 10]})]})
    for path in (tmp_path / "a.roi", coco_path):
        assert (read_masks(path, header)["a"] == np.rot90(stored, -1)).all()
    path = write_labelme(tmp_path / "a.json", (300, 200), ("a", "rectangle", [[10, 20], [40, 30]]))
    assert read_extents(path, header) == {"a": (10, 20, 40, 30, 300)}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([make_feature(BOX), make_feature(shapely.box(900, 0, 950, 9))], "1 of the 2 shapes .* outside the image"),
        ({"shapes": [], "imageHeight": 100, "imageWidth": 150}, "an image of 150×100, and this one is 300×200"),
        ({"images": [], "annotations": [], "categories": []}, "does not list exactly one image named a.png"),
        ({"shapes": [{"label": "a"}]}, "malformed .the key 'points' is missing"),
        ({"exposure": 3}, "is not GeoJSON, LabelMe or COCO"),
    ],
)
def test_unusable_file_fails_with_its_cause(document, message, tmp_path):
    with pytest.raises(BadImage, match=message):
        read_masks(write_json(tmp_path / "a.json", document))


def test_json_table_is_told_from_polygons(tmp_path):
    assert has_polygons(str(write_json(tmp_path / "a.json", [make_feature(BOX)])))
    assert has_polygons(str(write_json(tmp_path / "malformed.json", {"shapes": [{}]})))
    assert not has_polygons(str(write_json(tmp_path / "table.json", [{"image": "a.png", "type": "pore"}])))
