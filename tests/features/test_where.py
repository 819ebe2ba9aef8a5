"""`--where` selects the intended rows, and refuses any other syntax."""

import json

import numpy as np
import pytest
import xarray as xr

import daskgraphtex as dgt
from daskgraphtex.features.array_table import ArrayTable
from daskgraphtex.features.queries import match_rows

COLUMNS = {
    "image": ["north/a.jpg", "North/deep/b.TIF#0,1", "south/north/c.png", "far north/d=1,5~.jpg"],
    "label": ["oak", "red-oak", "elm", "label"],
    "format": ["JPEG", "TIFF", "PNG", "JPEG"],
    "split": ["train", "validation", "test", ""],
    "site": ["007", "7", "1,5", ""],
    "width": [40, 48, 64, 128],
}


@pytest.fixture(scope="module")
def table():
    coordinates = {name: ("image", values) for name, values in COLUMNS.items()}
    return ArrayTable(xr.DataArray(np.eye(4), coordinates, ("image", "feature")))


@pytest.mark.parametrize(
    ("expression", "rows"),
    [
        *((text, [0]) for text in ("label == 'oak'", "label=oak", "label = 'oak'", "(Label == oak)", "'oak' == label")),
        ("label=red-oak or image=north/a.jpg", [0, 1]),
        ("label in ('oak', elm) and not image == 'north/a.jpg'", [2]),
        ("label not in ['oak'] and 40 < width <= 64", [1, 2]),
        ("label='label'", [3]),
        ("label != yew", [0, 1, 2, 3]),
        ("width=48 or width>=128", [1, 3]),
        ("width in (40,64)", [0, 2]),
        ("site=007", [0]),
        ("site=7", [0, 1]),
        ("site=1,5", [2]),
        *((f"format={name}", [0, 3]) for name in ("jpeg", "JPEG", "jpg", "'.Jpg'")),
        ("format not in [tif, 'png']", [0, 3]),
        ("split != val", [0, 2, 3]),
        ("split == 'Test'", [2]),
        ("image~north/*", [0, 1]),
        ("image !~ north/*", [2, 3]),
        ("image!~north and label==u'elm'", [2]),
        ("image~*.tif", [1]),
        ("image ~ 'far north/*' or (label~[e]?m)", [2, 3]),
        ("not image~*north/* or format~tif", [1]),
        ("image~'*1,5*' and image == 'far north/d=1,5~.jpg'", [3]),
        ("width~4?", [0, 1]),
    ],
)
def test_where_selects_rows(expression, rows, table):
    assert np.flatnonzero(match_rows(table, expression)).tolist() == rows


@pytest.mark.parametrize(
    "expression",
    [
        *("__import__('os').getcwd()", "label.upper() == 'A'", "label == open('x')", "label === oak", "label=", "~oak"),
        *("label!=oak,ash", "image!~a/*|b/*", "label=oak&width>3"),
        *("label = red oak", "width == site", "width > site", "plot == 1", "plot~a*", "label != 'Oak'"),
    ],
)
def test_where_refuses_invalid_expressions(expression, table):
    with pytest.raises(dgt.Refused, match="--where"):
        match_rows(table, expression)


@pytest.mark.parametrize("where", ["format != 'png'", "label != 'Oak'"])
@pytest.mark.slow
def test_evaluation_is_outdated_if_its_condition_now_selects_other_rows(where, store):
    assert dgt.evaluate(store, where="format=png and image!~oak/*")[0].rows == 16
    assert len(dgt.info(store)["evaluations"]) == 1
    (record,) = store.glob("records/evaluations/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"where": where}))
    assert dgt.info(store)["outdated_evaluations"] == 1
