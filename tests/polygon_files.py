"""Files of polygons, as annotation tools write them."""

import json

import shapely


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def make_feature(geometry, **properties):
    return {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties}


def make_qupath_feature(geometry, name, colour=(200, 0, 0)):
    return make_feature(geometry, objectType="annotation", classification={"name": name, "color": colour})


def write_features(path, features, **members):
    return write_json(path, {"type": "FeatureCollection", "features": features, **members})


def write_qupath(path, **boxes):
    """Write a rectangle of (left, top, right, bottom) for each class."""
    return write_features(path, [make_qupath_feature(shapely.box(*box), name) for name, box in boxes.items()])


def write_labelme(path, shape, *shapes):
    """Write `shapes` of (label, shape type, points) for an image of `shape`."""
    items = [dict(zip(("label", "shape_type", "points", "mask"), item, strict=False)) for item in shapes]
    return write_json(path, {"version": "5.8.1", "shapes": items, "imageHeight": shape[0], "imageWidth": shape[1]})


def write_coco(path, shape, annotations_by_file):
    """Write a list of (class name, the members of an annotation) for each file name."""
    names = sorted({name for annotations in annotations_by_file.values() for name, _ in annotations}, reverse=True)
    document = {"images": [], "annotations": [], "categories": [{"id": names.index(n), "name": n} for n in names]}
    for image_id, (file_name, annotations) in enumerate(annotations_by_file.items()):
        document["images"].append({"id": image_id, "file_name": file_name, "height": shape[0], "width": shape[1]})
        for name, members in annotations:
            document["annotations"].append({"image_id": image_id, "category_id": names.index(name), **members})
    return write_json(path, document)
