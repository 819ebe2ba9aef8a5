"""Retries of storage requests, and paths in printed commands."""

import asyncio
import errno
import os
import subprocess
from unittest.mock import AsyncMock, Mock

import pytest
from helpers import SPECIAL_NAME

from daskgraphtex.formatting import escape_control_characters
from daskgraphtex.io import storage
from daskgraphtex.io.storage import await_with_retry, call_with_retry, quote_path, resolve_location


@pytest.mark.parametrize(
    ("mock_type", "call"),
    [(Mock, call_with_retry), (AsyncMock, lambda request: asyncio.run(await_with_retry(request)))],
)
def test_only_transient_errors_are_retried_within_limits(mock_type, call, monkeypatch):
    def count_attempts(error_number):
        with pytest.raises(OSError, match="injected"):
            call(request := mock_type(side_effect=OSError(error_number, "injected")))
        return request.call_count

    monkeypatch.setattr(storage, "RETRY_DELAYS", (0,))
    assert call(mock_type(side_effect=[OSError(errno.ESTALE, "stale")] * 2 + ["data"])) == "data"
    assert list(map(count_attempts, (errno.EIO, errno.ENOSPC, errno.ENOENT))) == [6, 1, 1]
    monkeypatch.setattr(storage, "MAX_RETRY_SECONDS", 0)
    assert count_attempts(errno.EIO) == 1


@pytest.mark.parametrize("name", ["plain", "-un", "-", "~", "a\\b", "it's $HOME", "é\u202e", SPECIAL_NAME])
def test_quoted_path_reaches_command_unchanged(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / name / "model.npz"
    command = f"printf %s {escape_control_characters(quote_path(path))}"
    argument = os.fsdecode(subprocess.check_output(["sh", "-c", command]))
    assert not argument.startswith("-")
    assert resolve_location(argument) == str(path)
