"""Storage access: transient errors on shared file systems and servers, URLs, and the writer's lease."""

import asyncio
import errno
import http.server
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import fsspec
import pytest
import zarr
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from helpers import SMALL_SPEC, make_texture, read_column_by_id, read_features_by_id, save_image
from zarr.storage import _local

import daskgraphtex as dgt
from daskgraphtex.io import storage
from daskgraphtex.store.storage import acquire_lease, open_zarr_store


class FakeRemoteFileSystem(LocalFileSystem):
    """Local files under a URL scheme, so that they take the code path of an object store."""

    protocol = "remote"

    def __init__(self, **_):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("remote://"))


fsspec.register_implementation("remote", FakeRemoteFileSystem, clobber=True)


@pytest.fixture
def inject_errors(monkeypatch):
    """A function that makes calls of `owner.name` fail with a probability, and returns the list of all failures."""
    generator, failures = random.Random(0), []
    monkeypatch.setattr(storage, "RETRY_DELAYS", (1e-4,) * 5)

    def patch_function(owner, name, probability, error_number):
        original = getattr(owner, name)

        def call_or_fail(*arguments, **keywords):
            if generator.random() < probability:
                failures.append(name)
                raise OSError(error_number, "Injected")
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call_or_fail)
        return failures

    return patch_function


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "remote://"])
def test_transient_errors_do_not_change_the_result(scheme, extracted, inject_errors, tmp_path):
    expected_features = read_features_by_id(extracted / "store.zarr")
    images, store = f"{scheme}{extracted}/images", f"{scheme}{tmp_path}/s"
    failures = inject_errors(_local, "_get", 0.02, errno.ESTALE)
    for name in ("ls", "_open", "cp_file", "rm_file"):
        inject_errors(LocalFileSystem, name, 0.02, errno.ESTALE)
    inject_errors(LocalFileSystem, "info", 0.005, errno.ESTALE)  # a listing calls it for each file
    dgt.extract(images, store, "micrograph:neurons=3")
    assert dgt.extract(images, store, SMALL_SPEC, replace=True).computed == 24
    assert (read_features_by_id(store), dgt.verify(store)) == (expected_features, [])
    assert len(failures) > 5


@pytest.mark.parametrize(("error_number", "attempt_count"), [(errno.EIO, 6), (errno.EACCES, 1), (errno.ENOSPC, 1)])
def test_persistent_error_is_refused_after_its_retries(error_number, attempt_count, extracted, inject_errors):
    failures = inject_errors(LocalFileSystem, "_open", 1, error_number)
    with pytest.raises(dgt.Refused, match="Injected"):
        dgt.info(extracted / "store.zarr")
    assert len(failures) == attempt_count


@pytest.mark.parametrize("pipeline", ["BatchedCodecPipeline", "FusedCodecPipeline"])
@pytest.mark.slow
def test_missing_chunk_is_detected_with_each_codec_pipeline(pipeline, copied_store):
    (copied_store / "label/c.0").unlink()
    assert not hasattr(open_zarr_store(str(copied_store)), "get_sync")
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        assert [damage.array for damage in dgt.verify(copied_store)] == ["label"]


def test_remote_deletion_uses_fsspecs_rm_file_and_find_coroutines_and_expands_no_glob(tmp_path):
    assert {"_rm_file", "_find"} <= set(vars(AsyncFileSystem))
    for name in ("a[1]", "a1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "c.0").touch()
    asyncio.run(open_zarr_store(f"remote://{tmp_path}").delete_dir("a[1]"))
    assert [path.parent.name for path in tmp_path.glob("*/c.0")] == ["a1"]


@pytest.fixture
def server(tmp_path):
    """Serve `tmp_path` on loopback. Every seventh request fails."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        request_count, has_index_pages = 0, True

        def send_head(self):
            Handler.request_count += 1
            if Handler.request_count % 7 == 0:
                return self.send_error(503)
            return self.send_error(403) if self.path.endswith("/") and not self.has_index_pages else super().send_head()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", Handler
        http_server.shutdown()


@pytest.mark.slow
def test_directory_and_manifest_are_read_over_http(server, images, store, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS", (1e-3,) * 5)
    (url, handler), unusual_path = server, "red oak/é #1.png"
    save_image(images / unusual_path, make_texture(77))
    dgt.extract(images, store, SMALL_SPEC)
    dgt.extract(f"{url}/images", tmp_path / "s", SMALL_SPEC)
    assert read_features_by_id(tmp_path / "s") == read_features_by_id(store)
    assert read_column_by_id(tmp_path / "s", "label")[unusual_path] == "red oak"
    assert dgt.extract(f"{url}/images/", tmp_path / "s", SMALL_SPEC).kept == 25
    handler.has_index_pages = False
    (images / "list.csv").write_text(f"path,label\noak/000.png,a\n{unusual_path},b\n")
    dgt.extract(f"{url}/images/list.csv", tmp_path / "listed", SMALL_SPEC)
    assert len(read_features_by_id(tmp_path / "listed").items() & read_features_by_id(store).items()) == 2
    with pytest.raises(dgt.Refused, match="403"):
        dgt.extract(f"{url}/images", tmp_path / "none")


def test_azure_container_name_is_not_a_credential():
    """`resolve_location` only parses these URLs."""
    url = "abfss://container@account.dfs.core.windows.net/a"
    assert storage.resolve_location(url) == url
    for url_with_secret in ("abfss://user:key@account/a", f"{url}?sig=key", "https://token@host/a"):
        with pytest.raises(dgt.Refused, match="credentials"):
            storage.resolve_location(url_with_secret)


@pytest.mark.slow
def test_second_writer_is_refused_with_the_holder_of_the_lease(copied_store, extracted):
    with acquire_lease(str(copied_store)), pytest.raises(dgt.Refused, match=rf"process \d+ on {socket.gethostname()}"):
        dgt.extract(extracted / "images", copied_store, SMALL_SPEC)
    assert dgt.extract(extracted / "images", copied_store, SMALL_SPEC).kept == 24


@pytest.mark.slow
def test_exactly_one_of_many_contenders_acquires_the_lease(tmp_path):
    def try_acquire(_):
        with suppress(dgt.Refused):
            return leases.enter_context(acquire_lease(str(tmp_path)))

    for _ in range(10):
        with ExitStack() as leases, ThreadPoolExecutor(8) as executor:
            assert sum(token is not None for token in executor.map(try_acquire, range(8))) == 1


@pytest.mark.slow
def test_lease_of_another_host_holds_until_it_expires_and_then_its_token_is_invalid(copied_store, extracted):
    with acquire_lease(str(copied_store)) as token:
        path = copied_store / f"records/lock/{token.name}.json"
        lease = json.loads(path.read_text()) | {"machine": ["node7", 0]}
        path.write_text(json.dumps(lease))
        with pytest.raises(dgt.Refused, match="node7"):
            dgt.extract(extracted / "images", copied_store, SMALL_SPEC)
        path.write_text(json.dumps(lease | {"expires": time.time() - 1}))
        assert dgt.extract(extracted / "images", copied_store, SMALL_SPEC).kept == 24
        with pytest.raises(dgt.Refused, match="taken over"):
            token.check_valid()
