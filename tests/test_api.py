"""The public names: typed, documented, and leaving the caller's process as it was."""

import inspect
import shutil
import subprocess
import sys
import textwrap

import pytest
from distributed import Client, LocalCluster
from helpers import ROOT, SMALL_SPEC, make_environment, make_texture, run_cli
from sklearn.utils import estimator_checks
from threadpoolctl import threadpool_info, threadpool_limits

import daskgraphtex as dgt
from daskgraphtex.config.options import ClusterOptions, DiscoveryOptions, ReadOptions, UpdateOptions

SCRIPT = """
import numpy as np
import xarray as xr

import daskgraphtex as dgt


class Mean(dgt.Descriptor):
    bins: int = 2

    def feature_names(self) -> list[str]:
        return ["mean.0"]

    def describe(self, picture: dgt.Picture) -> list[float]:
        strip: dgt.Strip = picture.whole()
        return [float(strip.grey().mean())]


image = np.zeros((64, 64), np.uint8)
kinds = [dgt.Micrograph(neurons=(9,)), dgt.Multiscale(), dgt.Structure(), dgt.LBP(4), dgt.GLCM(), Mean(bins=3)]
kinds += [dgt.Backbone(), dgt.VisGraphNet()]
try:
    done: dgt.Extraction = dgt.extract("leaves", "s", kinds, tiles=(2, 2), range=(0, 99), workers=2)
except (dgt.DamagedStore, dgt.Refused, dgt.BadImage):
    raise
features: xr.DataArray = dgt.describe(image[None], "lbp", masks=image) + dgt.describe_windows(image, size=8)
slide: xr.DataArray = dgt.open_image("slide.svs", resolution="0.5um")
client: dgt.DaskClient | None = None
first: dgt.Evaluation = dgt.evaluate(dgt.open_store("s").isel(image=[0]), classifier=dgt.SVM(C=2), client=client)[0]
figure: float = first.accuracy + first.r2 + dgt.LDA(shrinkage=1).fit(kinds[0].transform([image]), [0]).score(image, [0])
model: dgt.Model = dgt.train(features, "m", target="mass")
print(dgt.load_model("m").predict([image, "a.png"], probabilities=True), model.classes, dgt.similar("s", "a.png", k=2))
tested: dgt.Evaluation = dgt.score(model, "new", by="patient")
treatments: dgt.TreatmentComparison = dgt.compare_predictions(model, "new", "site", report="sites.html")
summary: dgt.StoreInfo = dgt.info("s")
one: dgt.DescriptorInfo = summary["descriptors"]["lbp"]
audited: dgt.Audit = dgt.audit("s")
compared: dgt.Comparison = dgt.compare("s", "t")
damage: list[dgt.Damage] = dgt.verify("s", hashes=True)
outcomes: list[dgt.Outcome] = [dgt.run("job.toml", workers=1), dgt.demo()]
mapper: dgt.MapModel = dgt.train_map(image, "painting.png", names={1: "oak"})
maps: dgt.Maps = dgt.map_images(mapper, "leaves", "maps", truth="truth")
scores: dgt.MapScores | None = maps.scores if mapper.map(image, confidence=True).size else mapper.scores
detector: dgt.Detector = dgt.train_detector([image, "a.png"], false_alarm_rate=0.05, backbone=True)
heat_map: xr.DataArray = detector.heat_map(image) / detector.score(image)
detections: dgt.Detections = dgt.detect(detector, "parts", "results", threshold=1.2)
detection_scores: dgt.DetectionScores | None = detections.scores
print(dgt.export("s", "a.csv") + one["done"], dgt.results(["s"]), dgt.write_report("s"), dgt.visibility_degrees([1, 2]))
"""
TYPE_ERRORS = [
    "dgt.extract('a', 's', tile_sise=4)",
    "dgt.LDA(shrinkge=1)",
    "model.predict('a', tile=1)",
    "first.acuracy",
]


@pytest.mark.slow
def test_mypy_in_strict_mode_accepts_every_public_name_and_finds_type_errors(tmp_path):
    assert all(f"dgt.{name}" in SCRIPT for name in dgt.__all__)
    (tmp_path / "script.py").write_text(SCRIPT + "\n".join(TYPE_ERRORS))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "script.py"]
    shutil.copy(ROOT / "pyproject.toml", tmp_path)  # it skips the sources of large libraries
    output = subprocess.run(
        command, cwd=tmp_path, env=make_environment(MYPYPATH=str(ROOT)), capture_output=True, text=True
    ).stdout
    lines = [int(line.split(":")[1]) - SCRIPT.count("\n") for line in output.splitlines() if ": error:" in line]
    assert lines == [1, 2, 3, 4], output


@pytest.mark.parametrize("name", dgt.__all__)
def test_a_public_name_is_documented_and_takes_no_untyped_keywords(name):
    public_object = getattr(dgt, name)
    assert public_object.__doc__
    assert f"`{name}" in (ROOT / "docs/api.md").read_text()
    for function in [public_object] if inspect.isfunction(public_object) else [dgt.Model.predict]:
        parameters = inspect.signature(function).parameters.values()
        assert not [
            parameter
            for parameter in parameters
            if parameter.kind == parameter.VAR_KEYWORD or "Any" in str(parameter.annotation)[:11]
        ]


def test_the_keywords_are_the_declared_settings():
    for function, groups in (
        (dgt.extract, (DiscoveryOptions, ReadOptions, UpdateOptions, ClusterOptions)),
        (dgt.score, (DiscoveryOptions, ReadOptions, ClusterOptions)),
        (dgt.evaluate, (ClusterOptions,)),
    ):
        parameters = inspect.signature(function).parameters
        for key, field in (item for group in groups for item in group.get_fields().items()):
            assert parameters[key].default == field.default
    assert {*inspect.signature(dgt.extract).parameters} <= {*inspect.signature(dgt.run).parameters}


@pytest.mark.slow
def test_the_callers_process_is_left_as_it_was(images, tmp_path):
    code = """
        import copy, logging, os, cloudpickle, dask, distributed, threadpoolctl, torch
        from PIL import Image
        import daskgraphtex as dgt, faulty
        from daskgraphtex.descriptors.networks.gpu_model import disable_tf32

        def get_state():
            flags = torch.backends.cudnn.conv, torch.backends.cuda.matmul
            return dict(
                pillow=Image.MAX_IMAGE_PIXELS, log=logging.getLogger("tifffile").level, environment=dict(os.environ),
                dask=copy.deepcopy(dask.config.config), flags=[flag.fp32_precision for flag in flags],
                tf32=torch.backends.cudnn.allow_tf32, pickled=cloudpickle.list_registry_pickle_by_value(),
                blas={pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"},
            )

        before = get_state()
        dgt.extract("images", "s", ["micrograph", faulty.Mean()], workers=1)
        dgt.extract("images", "in-process")
        dgt.train("s", augment=False).predict("images")
        with disable_tf32():
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert get_state() == before, [key for key, value in get_state().items() if value != before[key]]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, env=make_environment(), check=True)


class Threads(dgt.Descriptor):
    def feature_names(self):
        return ["blas.threads"]

    def describe(self, picture):
        return [max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")]


@pytest.mark.slow
def test_a_users_own_workers_get_their_threads_back(images, tmp_path):
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        client.run(lambda: __import__("numpy") and threadpool_limits(2) and None)
        dgt.extract(images, tmp_path / "s", Threads(), client=client)
        assert (dgt.open_store(tmp_path / "s").threads == 1).all()
        assert client.submit(lambda: max(pool["num_threads"] for pool in threadpool_info())).result() == 2


USER_DESCRIPTORS = """
import numpy as np, daskgraphtex as dgt
class Plain(dgt.Descriptor):
    def __init__(self, bins=16, gain=1, edges=[1, 2]):
        self.bins, self.gain, self.edges = bins, gain, edges
    def feature_names(self): return [f"a.{i}" for i in range(self.bins)]
    def describe(self, picture): return np.full(self.bins, self.gain * sum(self.edges))
class Listed(dgt.Descriptor):
    edges: list[int] = [1, 2]
    def feature_names(self): return ["a.0"]
    def describe(self, picture): return [self.edges[2]]
"""


def test_a_descriptor_may_be_written_as_any_python_class(images, tmp_path, client, monkeypatch):
    (tmp_path / "custom.py").write_text(USER_DESCRIPTORS)
    monkeypatch.syspath_prepend(tmp_path)
    import custom

    specs = {"a": custom.Plain(4, 3), "b": "custom.Plain:bins=2,gain=0.5,edges=3+4", "c": "custom.Listed:edges=1+2+9"}
    dgt.extract(images, tmp_path / "s", specs, client=client)
    data = dgt.open_store(tmp_path / "s").isel(image=0)
    assert [data[name].values.tolist() for name in specs] == [[9] * 4, [3.5] * 2, [9]]
    assert custom.Plain(3).transform([make_texture(0)]).shape == (1, 3)
    assert 'custom.py", line 11, in describe' in str(
        dgt.extract(images, tmp_path / "s", custom.Listed(), client=client)
    )
    (tmp_path / "broken.py").write_text("\n1 / 0")
    assert "broken.py, line 2" in run_cli("extract", images, "s", "-d", "broken.Mine", cwd=tmp_path, exit_code=2).stderr


def test_objects_of_one_kind_are_named_by_their_settings(images, store, client):
    dgt.extract(images, store, [SMALL_SPEC, dgt.LBP(4), dgt.LBP(8)], client=client)
    assert list(dgt.info(store)["descriptors"]) == ["micrograph", "lbp_points_4", "lbp"]


@pytest.mark.parametrize("estimator", [dgt.LDA(), dgt.LDA(0), dgt.SVM(), dgt.SVM(scale=True)], ids=repr)
def test_a_classifier_passes_scikit_learns_own_checks(estimator):
    expected_failures = (
        {"check_classifiers_train": "rows of length 1 lose a dimension"}
        if getattr(estimator, "scale", 0) is True
        else {}
    )
    outcomes = estimator_checks.check_estimator(estimator, expected_failed_checks=expected_failures, on_skip=None)
    assert "passed" in {outcome["status"] for outcome in outcomes}


@pytest.mark.parametrize("name", ["Micrograph", "Multiscale", "Structure", "LBP", "GLCM", "Backbone", "VisGraphNet"])
def test_a_descriptor_passes_the_checks_that_do_not_feed_it_rows_of_numbers(name):
    for check in (
        "no_attributes_set_in_init",
        "get_params_invariance",
        "set_params",
        "parameters_default_constructible",
    ):
        getattr(estimator_checks, f"check_{check}")(name, getattr(dgt, name)())


def test_the_private_names_that_we_rely_on_are_there():
    """fsspec's asynchronous methods delete by exact name. Without Numba's, commands would only start later."""
    from numba.core import event, registry
    from s3fs import S3FileSystem

    assert all(inspect.iscoroutinefunction(getattr(S3FileSystem, name)) for name in ("_rm_file", "_find"))
    assert callable(registry.cpu_target.target_context.refresh)
    assert callable(event.register)
