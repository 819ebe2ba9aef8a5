"""A zip's members are found under any spelling of their names, and a remote zip is fetched about once."""

import http.server
import re
import threading
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from helpers import SMALL_SPEC, make_disc_mask, make_texture, read_column_by_id, read_features_by_id
from image_files import encode_with_pillow
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.io import archives


def write_zip(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file


def write_shuffled_zip(file, image_count=60, seed=0):
    """Write incompressible images, stored in another order than that of their names."""
    rng = np.random.default_rng(seed)
    names = [f"{'ab'[index % 2]}/{index:03d}.png" for index in rng.permutation(image_count)]
    return write_zip(file, [(name, encode_with_pillow(rng.integers(0, 256, (160, 160), np.uint8))) for name in names])


def compute_member_features(file):
    with zipfile.ZipFile(file) as archive:
        images = {name: np.asarray(Image.open(archive.open(name))) for name in archive.namelist()}
    return {name: dgt.Micrograph((4, 9)).transform([pixels]).tobytes() for name, pixels in images.items()}


@pytest.fixture
def server(tmp_path):
    """Serve `tmp_path` on loopback, and count the bytes of the bodies that it sends."""

    class Handler(http.server.BaseHTTPRequestHandler):
        body_sizes, supports_ranges, sends_length = [], True, True

        def do_GET(self):
            if not (file := tmp_path / self.path[1:]).is_file():
                return self.send_error(404)
            data = body = file.read_bytes()
            requested = self.supports_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if requested else 200)
            if requested:
                start = int(requested[1])
                body = data[start : int(requested[2]) + 1]
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
            if self.sends_length:
                self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", str(file.stat().st_mtime_ns))
            self.end_headers()
            if self.command == "GET":
                self.body_sizes.append(len(body))
                with suppress(ConnectionError):
                    self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", Handler
        http_server.shutdown()


@pytest.mark.slow
def test_member_names_are_normalized(tmp_path):
    names = ["./oak/1.png", "oak/./2.png", "oak//3.png", ".\\elm\\4.png", "/elm/5.png", "../elm/6.png", "./.git/7.png"]
    members = [(name, encode_with_pillow(make_texture(seed))) for seed, name in enumerate(names)]
    dgt.extract(write_zip(tmp_path / "a.zip", [("./", b""), *members]), tmp_path / "s", SMALL_SPEC)
    expected = {f"{label}/{number}.png": label for number, label in enumerate(["oak"] * 3 + ["elm"] * 3, 1)}
    assert read_column_by_id(tmp_path / "s", "label") == expected
    assert len(set(read_features_by_id(tmp_path / "s").values())) == 6


@pytest.mark.slow
def test_zipped_manifest_resolves_paths_that_start_with_a_dot(tmp_path):
    members = {"./a.png": encode_with_pillow(make_texture(0)), "./m.png": encode_with_pillow(make_disc_mask())}
    write_zip(tmp_path / "a.zip", [*members.items(), ("./list.csv", "path,mask\n./a.png,./m.png\n")])
    dgt.extract(tmp_path / "a.zip/list.csv", tmp_path / "s", SMALL_SPEC)
    assert list(read_features_by_id(tmp_path / "s")) == ["a.png"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("second_name", ["oak/1.png", "./oak/1.png", "oak\\1.png"])
def test_members_with_one_name_are_refused_unless_they_are_equal(second_name, tmp_path):
    first, second = encode_with_pillow(make_texture(0)), encode_with_pillow(make_texture(1))
    write_zip(tmp_path / "a.zip", [("oak/1.png", first), (second_name, second)])
    with pytest.raises(dgt.Refused, match=r"same name and different contents: oak/1\.png"):
        discover_collection(tmp_path / "a.zip", DiscoveryOptions())
    write_zip(tmp_path / "b.zip", [("oak/1.png", first), (second_name, first), (".DS_Store", "a"), (".DS_Store", "b")])
    assert discover_collection(tmp_path / "b.zip", DiscoveryOptions()).rows["image"].tolist() == ["oak/1.png"]


@pytest.mark.parametrize(
    ("supports_ranges", "sends_length", "max_transfer_ratio"),
    # Without ranges, each process downloads the file, after probes that it abandons.
    [(True, True, 1.6), (False, True, 6), (False, False, None)],
)
@pytest.mark.slow
def test_remote_zip_is_read_without_excess_transfer(
    supports_ranges, sends_length, max_transfer_ratio, server, tmp_path, client
):
    url, handler = server
    handler.supports_ranges, handler.sends_length = supports_ranges, sends_length
    file = write_shuffled_zip(tmp_path / "a.zip")
    dgt.extract(f"{url}/a.zip", tmp_path / "remote", SMALL_SPEC, client=client)
    assert len(read_features_by_id(tmp_path / "remote")) == 60
    assert read_features_by_id(tmp_path / "remote") == compute_member_features(file)
    if max_transfer_ratio:
        assert sum(handler.body_sizes) <= max_transfer_ratio * file.stat().st_size


def test_remote_member_is_read_across_several_blocks(server, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_READ_AHEAD_BYTES", 300_000)
    data = np.random.default_rng(0).bytes(2_000_000)
    write_zip(tmp_path / "a.zip", [("first", data[::-1]), ("second", data), ("third", data[::-1])])
    assert archives.read_bytes(f"{server[0]}/a.zip/second") == data
    assert sum(server[1].body_sizes) < 1.5 * len(data)


@pytest.mark.slow
def test_replaced_remote_zip_is_reopened(server, tmp_path):
    for seed in range(2):
        file = write_shuffled_zip(tmp_path / "a.zip", 4, seed)
        dgt.extract(f"{server[0]}/a.zip", tmp_path / "remote", SMALL_SPEC)
        assert read_features_by_id(tmp_path / "remote") == compute_member_features(file)
