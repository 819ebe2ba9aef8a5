"""Configure the processes of a cluster that is not local, for as long as a command runs."""

import os
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from uuid import uuid4

from distributed import WorkerPlugin
from tornado.iostream import SSLIOStream

from .worker import configure_process

_active_plugins: set[str] = set()  # commands can overlap, and the last to end restores the process
_restore_stack = ExitStack()
_PROCESS_TOKEN = uuid4().hex  # process ids repeat between hosts


class ConfigurationPlugin(WorkerPlugin):
    """Applies `configure_process` to every worker, including those that join later, until it is unregistered."""

    def __init__(self) -> None:
        self.name, self.client_process = f"daskgraphtex-{uuid4().hex}", (os.getpid(), _PROCESS_TOKEN)

    def setup(self, worker: Any) -> None:
        if self.client_process != (os.getpid(), _PROCESS_TOKEN):  # the caller's own process is left unchanged
            if not _active_plugins:
                _restore_stack.enter_context(configure_process())
                _restore_stack.enter_context(isolate_tls_errors())
            _active_plugins.add(self.name)

    def teardown(self, worker: Any) -> None:
        _active_plugins.discard(self.name)
        if not _active_plugins:
            _restore_stack.close()


@contextmanager
def isolate_tls_errors() -> Iterator[None]:
    """Patch Tornado to clear OpenSSL's error queue whenever a TLS connection closes, as it does after any error.

    Python leaves a broken pipe in that queue, where the thread's next connection takes it for its own (CPython
    gh-148594). A worker that ends at its walltime could thereby disconnect the client from the scheduler.
    """
    original_close = SSLIOStream.close

    def clear_errors_and_close(stream: SSLIOStream, *arguments: Any, **keywords: Any) -> None:
        with suppress(ssl.SSLError):  # Python clears the queue only when it raises this
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
        original_close(stream, *arguments, **keywords)

    SSLIOStream.close = clear_errors_and_close  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        SSLIOStream.close = original_close  # type: ignore[method-assign]
