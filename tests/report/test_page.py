import base64
import re
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from helpers import SMALL_SPEC, make_texture, save_image
from PIL import Image

import daskgraphtex as dgt

pytestmark = pytest.mark.slow


@pytest.fixture
def open_report(browser_page):
    """A function that loads a report, checks it at a desktop's and a phone's width, and returns its text."""
    messages, urls = [], []
    browser_page.on("console", lambda message: messages.append(message.text))
    browser_page.on("request", lambda request: urls.append(request.url))

    def load_and_check(path):
        urls.clear()
        browser_page.goto(path.as_uri())
        for width in (375, 1200):
            browser_page.set_viewport_size({"width": width, "height": 800})
            assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
        assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not messages
        assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
        assert not browser_page.query_selector("script, u")
        return browser_page.text_content("body")

    return load_and_check


def test_report_has_every_section_and_no_private_data(tmp_path, open_report):
    images, store, exif = tmp_path / "images", tmp_path / "store.zarr", Image.Exif()
    exif[0x0110] = "SecretCamera"
    for kind, label in enumerate(("<u>x", "$\\frac$", "_oak")):
        for seed in range(12):
            save_image(images / label / f'"><script>{seed}.jpg', make_texture(seed, kind + 3, (8, 8)), exif=exif)
    shutil.copy(images / '_oak/"><script>1.jpg', images / "_oak/copy.jpg")
    (images / "_oak/empty.png").touch()
    dgt.extract(images, store, SMALL_SPEC)
    assert "no current evaluation" in open_report(dgt.write_report(store, tmp_path / "before.html"))

    dgt.evaluate(store, ["micrograph/Q4", "micrograph/Q9"])
    report = dgt.write_report(store, tmp_path / "report.html")
    text, html = open_report(report), report.read_text()
    for expected in ("<u>x", "paired test", "against Q", "most confused", "copy.jpg", "empty file", "neurons=4+9"):
        assert expected in text
    thumbnails = re.findall(r"data:image/jpeg;base64,([^)]+)", html)
    assert len(thumbnails) > 3
    assert not any(b"SecretCamera" in base64.b64decode(thumbnail) for thumbnail in thumbnails)
    assert str(tmp_path) not in html


def test_thumbnails_are_omitted_on_request_or_without_the_images(store, images, tmp_path):
    html = dgt.write_report(store, tmp_path / "report.html", thumbnails=False).read_text()
    assert "image/jpeg" not in html
    assert "images are not available" not in html
    shutil.rmtree(images)
    assert "images are not available" in dgt.write_report(store, tmp_path / "report.html").read_text()


def test_report_hides_directories_outside_a_manifest(images, tmp_path):
    private_directory, store = images.rename(tmp_path / "confidential"), tmp_path / "store.zarr"
    shutil.copy(private_directory / "oak/000.png", private_directory / "oak/copy.png")
    (private_directory / "oak/empty.png").touch()
    (manifest := tmp_path / "lists/all.csv").parent.mkdir()
    manifest.write_text(
        "\n".join(["path,label", *(f"{path},{path.stem[-1]}" for path in private_directory.glob("*/*"))])
    )
    dgt.extract(manifest, store, SMALL_SPEC)
    dgt.evaluate(store)
    html = dgt.write_report(store, tmp_path / "report.html").read_text()
    assert all(expected in html for expected in ("copy.png", "empty.png", "Misclassified"))
    assert "confidential" not in html


def test_report_of_191_classes_fits_the_page_and_stays_small(tmp_path, open_report):
    for label, seed in np.ndindex(191, 3):
        save_image(tmp_path / f"images/c{label:03d}_{seed}.png", make_texture(3 * label + seed, label, (12, 12)))
    dgt.extract(tmp_path / "images", tmp_path / "store.zarr", "micrograph:neurons=4")
    dgt.evaluate(tmp_path / "store.zarr")
    report = dgt.write_report(tmp_path / "store.zarr", tmp_path / "report.html")
    assert "c190" in open_report(report)
    assert report.stat().st_size < 5e6


def test_job_with_one_unlabelled_image_gets_a_report(tmp_path, open_report):
    save_image(tmp_path / "images/a.png", make_texture(0))
    (job := tmp_path / "job.toml").write_text(f'descriptors = "{SMALL_SPEC}"\ncollection.images = "images"')
    assert "48×40 (1)" in open_report(dgt.run(job).report)


def test_error_is_beside_nearest_training_image_and_enlarges(images, store, tmp_path, open_report, browser_page):
    shutil.copy(images / "elm/000.png", images / (mislabelled := "oak/mislabelled.png"))
    dgt.extract(images, store, SMALL_SPEC)
    (evaluation,) = dgt.evaluate(store, protocol="kfold:folds=3")
    features, splits = dgt.open_store(store).micrograph.to_pandas(), evaluation.predictions.set_index("image").split
    distances = (((features - features.loc[mislabelled]) / features.std()) ** 2).sum(axis=1)
    expected_nearest = distances[splits != splits[mislabelled]].idxmin()
    text = open_report(dgt.write_report(store, tmp_path / "report.html"))
    assert all(expected in text for expected in ("1 with labels that disagree", "oak → elm?", "typical elm"))
    pair = browser_page.locator(".together", has_text="nearest", has=browser_page.locator(f"[title='{mislabelled}']"))
    thumbnail = pair.locator(".picture").last
    assert thumbnail.get_attribute("title") == expected_nearest != "elm/000.png"
    initial_width = thumbnail.bounding_box()["width"]
    pair.click()
    assert thumbnail.bounding_box()["width"] > 3 * initial_width


def test_unlabelled_collection_gets_mosaic_clusters_and_manifest(tmp_path, open_report, browser_page):
    images, store = tmp_path / "images", tmp_path / "store.zarr"
    for seed in range(24):
        save_image(images / f"-é{seed}.png", make_texture(seed, seed % 2 * 8))
    dgt.extract(images, store, SMALL_SPEC)
    report = dgt.write_report(store, tmp_path / "report.html")
    assert "Which images to label first" in open_report(report)
    assert str(tmp_path) not in unquote(report.read_text())
    assert browser_page.locator(".mosaic .picture").count() == browser_page.locator(".sheet .picture").count() == 24
    with browser_page.expect_download() as download:
        browser_page.click("text=this manifest")
    download.value.save_as(images / "to-label.csv")
    assert dgt.extract(images / "to-label.csv", store, SMALL_SPEC).kept == 24
