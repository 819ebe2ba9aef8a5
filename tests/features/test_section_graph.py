"""One very large TIFF on several workers. In these tests, a picture has sections above 4,096 pixels."""

import os
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import tifffile
from helpers import SMALL_SPEC, compute_relative_error, make_texture, read_features_by_id, save_image

import daskgraphtex as dgt
from daskgraphtex.descriptors import sections
from daskgraphtex.features.section_graph import SectionGraph
from daskgraphtex.gpu.client import GpuClient
from daskgraphtex.store.reader import Store
from daskgraphtex.store.schema import FINGERPRINT

SHAPE = 235, 61  # the last section has fewer rows than a halo
PIXELS = make_texture(0, 4, SHAPE, colour=True) // np.linspace(1, 3, SHAPE[0]).astype(np.uint8)[:, None, None]
MASK = (np.add.outer(*map(np.arange, SHAPE)) % 47 > 4) & (np.arange(SHAPE[0]) > 70)[:, None]
MASKED_PIXELS = np.ma.array(PIXELS, mask=np.dstack([~MASK] * 3))
SECTION_SIZES = {"MAX_UNSECTIONED_PIXELS": 4096, "SECTION_PIXELS": 1, "SECTION_ROWS": 32}


@contextmanager
def use_small_sections(client, log_directory, fault=None):
    """Patch the client and its workers. Each worker that sums a shard creates a file in `log_directory`.

    `fault` is called once, in the second pass of the top section.
    """

    def patch_worker():
        sum_shard, compute_sums = SectionGraph.sum_shard, sections.SectionLayout.compute_sums

        def log_shard(*arguments):
            (log_directory / f"{os.getpid()}.shard").touch()
            return sum_shard(*arguments)

        def inject_fault(layout, descriptor, view, core, first_sums=None):
            if fault and first_sums is not None and not core.start and not (log_directory / "fault").exists():
                (log_directory / "fault").touch()
                fault()
            return compute_sums(layout, descriptor, view, core, first_sums)

        mock.patch.multiple(sections, **SECTION_SIZES).start()
        mock.patch.object(SectionGraph, "sum_shard", log_shard).start()
        mock.patch.object(sections.SectionLayout, "compute_sums", inject_fault).start()

    client.run(patch_worker)
    try:
        with mock.patch.multiple(sections, **SECTION_SIZES):
            yield
    finally:
        client.run(lambda: mock.patch.stopall())


@pytest.fixture
def tiff_directory(tmp_path):
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", PIXELS, tile=(16, 16))
    return tmp_path / "images"


def describe_in_process(descriptor, image):
    with mock.patch.multiple(sections, **SECTION_SIZES):
        return descriptor.transform([image])[0]


@pytest.mark.parametrize("descriptor", [dgt.Micrograph(), dgt.Multiscale(), dgt.Multiscale(invariant=True)], ids=str)
@pytest.mark.parametrize(
    "image",
    [PIXELS, PIXELS[:224, :, 0].astype(np.uint16) * 200 + PIXELS[:224, :, 1], MASKED_PIXELS],
    ids=["colour", "16-bit", "masked"],
)
def test_sections_give_the_features_of_the_whole_image(descriptor, image):
    with mock.patch.object(sections.SectionLayout, "from_view", wraps=sections.SectionLayout.from_view) as from_view:
        actual = describe_in_process(descriptor, image)
    assert from_view.called
    assert compute_relative_error(actual, descriptor.transform([image])[0]) < 1e-5


@pytest.mark.slow
def test_large_file_is_distributed_when_its_gpu_fails(tiff_directory, client, tmp_path, monkeypatch):
    absent_gpu = GpuClient(gpu_ids=())
    monkeypatch.setattr("daskgraphtex.execution.gpus.ClusterGpus.select_gpu_clients", lambda *_: [absent_gpu])
    with use_small_sections(client, tmp_path):
        assert dgt.extract(tiff_directory, tmp_path / "store", SMALL_SPEC, client=client).computed == 1
    client.run(absent_gpu.release)
    assert len(list(tmp_path.glob("*.shard"))) == 2


@pytest.mark.slow
def test_large_file_is_distributed_and_bit_identical(tiff_directory, client, tmp_path):
    store, reference = tmp_path / "store", tmp_path / "reference"
    save_image(tmp_path / "masks/a.png", MASK)
    descriptors = {"micrograph": dgt.Micrograph(), "multiscale": dgt.Multiscale(invariant=True), "lbp": dgt.LBP()}
    options = {"masks": tmp_path / "masks", "crop": (3, 5, 0, 0)}
    dgt.extract(tiff_directory, reference, "lbp", **options)
    with use_small_sections(client, tmp_path):
        dgt.extract(tiff_directory, store, descriptors, client=client, **options)
    assert len([*tmp_path.glob("*.shard")]) == 2
    for name, descriptor in descriptors.items():
        expected = describe_in_process(descriptor, MASKED_PIXELS[5:, 3:]).tobytes()
        assert read_features_by_id(store, name) == {"a.tif": expected}
    for name in ("hash", "width", "height", "format", FINGERPRINT):
        assert np.array_equal(Store.open(store).read_column(name), Store.open(reference).read_column(name))


@pytest.mark.slow
def test_each_band_is_distributed_with_its_own_read_options(tiff_directory, client, tmp_path):
    with use_small_sections(client, tmp_path):
        dgt.extract(tiff_directory, tmp_path / "store", "micrograph", channel="each", client=client)
    assert [*tmp_path.glob("*.shard")]
    for band in range(3):
        expected = describe_in_process(dgt.Micrograph(), PIXELS[..., band]).tobytes()
        assert read_features_by_id(tmp_path / "store", f"micrograph_band{band}") == {"a.tif": expected}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["error", "hang", "change"])
def test_one_worker_describes_the_whole_file_after_a_fault(fault, tiff_directory, client, tmp_path):
    final_pixels = PIXELS[::-1] if fault == "change" else PIXELS
    faults = {
        "error": lambda: 1 / 0,
        "hang": lambda: time.sleep(600),
        "change": lambda: tifffile.imwrite(tiff_directory / "a.tif", final_pixels, tile=(16, 16)),
    }
    with use_small_sections(client, tmp_path, faults[fault]):
        dgt.extract(
            tiff_directory, tmp_path / "store", SMALL_SPEC, client=client, timeout=2 if fault == "hang" else 120
        )
    assert (tmp_path / "fault").exists()
    expected = describe_in_process(dgt.Micrograph(neurons=(4, 9)), final_pixels).tobytes()
    assert read_features_by_id(tmp_path / "store") == {"a.tif": expected}


@pytest.mark.slow
def test_empty_mask_fails_a_large_file_like_any_other(tiff_directory, client, tmp_path):
    save_image(tmp_path / "masks/a.png", np.indices(SHAPE)[0] % 2 > 0)
    with use_small_sections(client, tmp_path):
        extraction = dgt.extract(
            tiff_directory, tmp_path / "store", SMALL_SPEC, masks=tmp_path / "masks", client=client
        )
    assert [*tmp_path.glob("*.shard")]
    assert extraction.failures == {"a.tif": "empty mask: no whole 3×3 window lies inside it"}
