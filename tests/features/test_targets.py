"""A numeric target is read with its separators, units, sentinels and dates, or refused with the cause."""

import datetime
import json

import numpy as np
import openpyxl
import pytest
import xarray as xr
from helpers import run_cli, save_image
from scipy.ndimage import gaussian_filter

import daskgraphtex as dgt
from daskgraphtex.features import targets
from daskgraphtex.features.array_table import ArrayTable
from daskgraphtex.features.queries import match_rows
from daskgraphtex.features.targets import Target

NAN = np.nan
ROW_COUNT = 24


def make_table(text):
    cells = text.split("|")
    return ArrayTable(xr.DataArray(np.eye(len(cells)), {"size": ("image", cells)}, ("image", "feature")))


def read_target(text):
    """Return the values and the notes of a column whose cells are joined by "|" in `text`."""
    table = make_table(text)
    target = Target.from_column(table, "size", can_classify=True, can_regress=True)
    return target.read_values(table)[0].tolist(), " ".join(target.describe_reading(table))


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("1 250|1'250|1\u202f250,125|1.250,5|2.000.000", [1250, 1250, 1250.125, 1250.5, 2e6], ""),
        ("1,250.5|1,250,000|12,34,567|(3.5)|2.5-|\uff17", [1250.5, 1.25e6, 1234567, -3.5, -2.5, 7], ""),
        ("7.5%|12 %|20|0%|#WERT!", [7.5, 12, 20, 0, NAN], "in %"),
        ("10um|12 \u00b5m|14\u03bcm|16 microns", [10, 12, 14, 16], "in \u03bcm."),
        ("500 um|800 um|1,2 mm|90000nm", [500, 800, 1200, 90], "mm, nm were converted"),
        ("5 mm²|7 mm2|1 cm^2", [5, 7, 100], "cm^2 were converted"),
        ("$5|-$1,200.50|$ 7", [5, -1200.5, 7], "in $"),
        ("5,50 €|12 €", [5.5, 12], "in €"),
        ("3 days|4 days|-999", [3, 4, NAN], "-999 in 1 row"),
        ("5|20|35|-999|9999|9999", [5, 20, 35, NAN, NAN, NAN], "9999 in 2 rows"),
        ("-40|0|25|-9999.9|-3.4028235e38", [-40, 0, 25, NAN, NAN], "-9999.9 in 1 row"),
        ("0|9000|20000|-999", [0, 9000, 20000, NAN], "-999 in 1 row"),
        ("600|999|1600", [600, 999, 1600], ""),
        ("-3|-1|0|1|2|4", [-3, -1, 0, 1, 2, 4], ""),
        ("5|9|14|20|35|-1", [5, 9, 14, 20, 35, -1], '--where "size != -1"'),
        ("1|2|3|4|5|99", [1, 2, 3, 4, 5, 99], '--where "size != 99"'),
        ("1970-01-03|1970-01-04 12:00:00|", [2, 3.5, NAN], "dates"),
        ("03.01.1970|01.02.1970", [2, 31], "dates"),
        ("1/13/1970|2/1/1970", [12, 31], "dates"),
    ],
)
def test_formatted_numbers_are_read_and_reported(text, expected, note):
    numbers, notes = read_target(text)
    assert numbers == pytest.approx(expected, nan_ok=True)
    assert note in notes if note else not notes


@pytest.mark.parametrize("text", ["40X|100X|200X", "304|304L|316L", "1a|1b|2a", "Grade 1|Grade 2", "100%|wool|silk"])
def test_codes_stay_classes(text):
    assert read_target(text) == (text.split("|"), "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,250|2,500", "--decimal point"),
        ("10um|12um|5px|6px", "'5px', '6px'.*one unit"),
        ("11%|30%|0.12", "'0.12'"),
        ("1.5|2.5|3.5|<0.5", "'<0.5'"),
        ("1.5|2.5|3.5|12 k", "'12 k'"),
        ("1/2/2024|3/4/2024", "dates as YYYY-MM-DD"),
        ("=B2/10|=B3/10", "=B2/10"),
    ],
)
def test_ambiguous_numbers_are_refused(text, message):
    with pytest.raises(dgt.Refused, match=message):
        read_target(text)


def test_where_reads_units_and_can_select_a_sentinel():
    table = make_table("5um|20um|-9999")
    assert [match_rows(table, query).tolist() for query in ("size > 10", "size = -9999")] == [[0, 1, 0], [0, 0, 1]]


@pytest.fixture(scope="module")
def grain_directory(tmp_path_factory):
    """Noise of increasing grain size, a workbook that gives that size in several ways, and their store."""
    directory, rng, workbook = tmp_path_factory.mktemp("grains"), np.random.default_rng(0), openpyxl.Workbook()
    workbook.active.append(["file", "thousands", "sentinel", "error", "percent", "unit", "day", "formula"])
    workbook.active.append([None, "MPa", "mm", "mm"])
    for index in range(ROW_COUNT):
        noise = gaussian_filter(rng.normal(size=(48, 48)), 0.6 + index / 20)
        save_image(directory / f"{index:03}.png", np.uint8((128 + 30 * noise / noise.std()).clip(0, 255)))
        thousands = f"{700 + 50 * index:,}".replace(",", ".")
        missing_cells = (-9999, "#NUM!") if index in (4, 15) else (index, index)
        day = datetime.date(2023, 12, 20) + datetime.timedelta(index)
        workbook.active.append([index, thousands, *missing_cells, f"{index}.5%", f"{index + 3}nm", day, "=C3*2"])
    workbook.active.append(["Total", "=SUM(B3:B26)"])
    workbook.save(directory / "list.xlsx")
    run_cli("extract", directory / "list.xlsx", directory / "store.zarr", "-d", "glcm", "--decimal", "comma")
    return directory


@pytest.mark.parametrize(
    ("target", "row_count", "last_value"),
    [
        ("thousands", 24, 1850),
        ("sentinel", 22, 23),
        ("error", 22, 23),
        ("percent", 24, 23.5),
        ("unit", 24, 26),
        ("day", 24, (datetime.date(2024, 1, 12) - datetime.date(1970, 1, 1)).days),
    ],
)
def test_formatted_target_is_predicted(target, row_count, last_value, grain_directory, tmp_path):
    arguments = ("--target", target, "--json", "--predictions", tmp_path / "predictions.json")
    (summary,) = json.loads(run_cli("evaluate", grain_directory / "store.zarr", *arguments).stdout)
    assert summary["r2"] > 0.8
    assert summary["rows"] == row_count
    assert max(row["value"] for row in json.loads((tmp_path / "predictions.json").read_text())) == last_value


def test_target_of_uncomputed_formulas_is_refused(grain_directory):
    stderr = run_cli("evaluate", grain_directory / "store.zarr", "--target", "formula", exit_code=2).stderr
    assert '"formula" has formulas with no computed values' in stderr


def test_store_remembers_the_decimal_mark(grain_directory):
    stderr = run_cli("extract", grain_directory / "list.xlsx", grain_directory / "store.zarr", "--dry-run").stderr
    assert "--decimal=comma, as before" in stderr


def test_stored_evaluation_that_took_a_sentinel_for_a_value_is_outdated(grain_directory, monkeypatch):
    store = grain_directory / "store.zarr"
    with monkeypatch.context() as patch:
        patch.setattr(targets, "is_sentinel", lambda number: False)
        assert dgt.evaluate(store, target="sentinel")[0].rows == ROW_COUNT
    assert dgt.info(store)["outdated_evaluations"] == 1
    assert '"sentinel" is -9999 in 2 rows' in dgt.evaluate(store, target="sentinel")[0].notes[0]
    assert dgt.info(store)["outdated_evaluations"] == 0
