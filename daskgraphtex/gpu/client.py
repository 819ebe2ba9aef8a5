"""Running work on a GPU from any process: starting and calling GPU servers, and falling back to the CPU.

Servers listen in Linux's abstract socket namespace, where a name disappears with the process that bound it.
"""

import errno
import hashlib
import hmac
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import IO, Any, Self

from ..progress import log_info
from .protocol import Gpu, GpuError, GpuMismatchError, ReplayableStream, Reply, Transport, open_connection
from .selection import CAN_SHARE_GPU, list_visible_gpus
lazy from .cuda import get_local_gpu

SESSION_KEY = secrets.token_hex()  # identifies the work that this process submits, and is secret
CALL_TIMEOUT_SECONDS, SETUP_TIMEOUT_SECONDS = 90, 900  # a call must time out before the task for its images does
MAX_CONSECUTIVE_FAILURES = 3  # after these, a process stays on the CPU


def _try_bind(address: str) -> socket.socket | None:
    """Return a socket bound to `address`, or None if a process on this machine has bound it."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return listener


class GpuConnection:
    """The `Gpu` at `gpu_index`, through the server for session `key`, which is started on demand. Not thread-safe."""

    def __init__(self, key: str, gpu_ids: Sequence[str], gpu_index: int) -> None:
        gpu_id, self.gpu_index = gpu_ids[gpu_index], gpu_index
        self.secret = hmac.digest(key.encode(), gpu_id.encode(), "sha256")
        self.address = f"\0daskgraphtex-{hashlib.sha256(self.secret).hexdigest()[:32]}"  # public, in /proc/net/unix
        self.prepared, self.is_closed = dict[str, Any](), False
        self.connection: Connection | None = None
        self.transport: Transport | None = (
            None  # created by the first call, as the server is importing torch until then
        )
        self.exit_cause: Future[str] | None = None  # of the last server that this connection started
        self.reservation: socket.socket | None = None  # counts this connection towards its GPU's load

    @classmethod
    def reserve(cls, key: str, gpu_ids: Sequence[str]) -> Self:
        """Return a connection to the GPU with the fewest reservations, or the first such: a dask-cuda worker's own."""
        candidates = ((cls(key, gpu_ids, index), rank) for rank in count() for index in range(len(gpu_ids)))
        return next(connection for connection, rank in candidates if connection._try_reserve(rank))

    def _try_reserve(self, rank: int) -> bool:
        self.reservation = _try_bind(f"{self.address}-{rank}")
        return self.reservation is not None

    def call[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        timeout = CALL_TIMEOUT_SECONDS if self.transport else SETUP_TIMEOUT_SECONDS
        return self._request("call", (function, *arguments), timeout)

    def call_setup[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        return self._request("call_setup", (function, *arguments))

    def call_on_cpu[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        return self._request("call_on_cpu", (function, *arguments))

    def disable(self, reason: str, /) -> None:
        self._request("disable", (reason,))

    def connect(self, preload_modules: Sequence[str] = ()) -> Connection:
        """Connect to the server. If there is none, start one that imports `preload_modules`, without waiting for it."""
        if self.is_closed:
            raise GpuError("the connection is closed")
        while not self.connection:
            if listener := _try_bind(self.address):
                self._start_server(listener, preload_modules)
            with socket.socket(socket.AF_UNIX) as server:
                if server.connect_ex(self.address):  # another worker has bound the address, but is not yet listening
                    time.sleep(0.01)
                else:
                    self.connection = open_connection(server)
        return self.connection

    def close(self) -> None:
        self.is_closed = True
        self._disconnect()
        if self.reservation:
            self.reservation.close()

    def _disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = self.transport = None

    def _start_server(self, listener: socket.socket, preload_modules: Sequence[str]) -> None:
        stderr = tempfile.TemporaryFile()  # noqa: SIM115 (not a pipe, as the server may outlive this process)
        secret_fd, write_fd = os.pipe()  # other processes can read a command line or an environment
        os.write(write_fd, self.secret)
        os.close(write_fd)
        with listener, open(secret_fd, "rb") as stdin:
            listener.listen(socket.SOMAXCONN)
            arguments = str(self.gpu_index), str(listener.fileno()), *preload_modules
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server", *arguments],
                pass_fds=[listener.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,  # only the user's process handles Ctrl-C
            )
        self.exit_cause = Future()
        threading.Thread(target=_record_exit_cause, args=(process, stderr, self.exit_cause), daemon=True).start()

    def _request(self, method: str, arguments: tuple[Any, ...], timeout: float = SETUP_TIMEOUT_SECONDS) -> Any:
        """Call `method` of the server's `Gpu`. Restart the server once if it has exited when idle, or has died."""
        for attempt_timeout in (timeout, SETUP_TIMEOUT_SECONDS):
            try:
                kind, value = self._send_request(method, arguments, attempt_timeout)
            except BaseException as error:
                self._disconnect()  # the server may be in the middle of the call
                if isinstance(error, AuthenticationError):
                    raise GpuError("authentication with its server failed") from None
                if not isinstance(error, EOFError | ConnectionError):
                    raise
            else:
                if kind == "error":
                    raise value
                return value
        cause = ""
        with suppress(TimeoutError):  # the worker that started the server reports the cause
            cause = self.exit_cause.result(timeout=5) if self.exit_cause else ""
        raise GpuError(f"its server process died twice{cause}")

    def _send_request(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Reply:
        """Send a call and any stream items that the server requests, and return its final reply."""
        stream = next((argument for argument in arguments if isinstance(argument, ReplayableStream)), ())
        items: Iterator[Any] = iter(())
        connection = self.connect()
        if not self.transport:
            _wait_for_message(connection, timeout)
            self.transport = Transport.create(connection, self.secret)
        transport = self.transport
        transport.send((method, arguments))
        while True:
            _wait_for_message(connection, timeout)
            kind, value = connection.recv()
            if kind in ("result", "error"):
                return kind, value
            items = iter(stream) if kind == "first_item" else items
            transport.send(list(islice(items, 1)))


def _wait_for_message(connection: Connection, timeout: float) -> None:
    if not connection.poll(timeout):
        raise GpuError(f"its server did not reply within {timeout} s")


def _record_exit_cause(process: subprocess.Popen[bytes], stderr: IO[bytes], cause: Future[str]) -> None:
    """Wait for the server `process`, and set `cause` to its exit status and the last line of its `stderr`."""
    with stderr:
        status = process.wait()
        stderr.seek(0)
        last_line = stderr.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    summary = f", with signal {-status}" if status < 0 else f", with exit status {status}"
    cause.set_result(f"{summary}: {last_line}" if last_line else summary)


def connect_to_servers(preload_modules: Sequence[str] = ()) -> Iterator[GpuConnection]:
    """Yield a connection to this session's server for each visible GPU. A server runs while it has a connection."""
    gpu_ids = list_visible_gpus() if CAN_SHARE_GPU else ()
    for gpu_index in range(len(gpu_ids)):
        connection = GpuConnection(SESSION_KEY, gpu_ids, gpu_index)
        with suppress(GpuError):  # the workers will raise the same error, and report it
            connection.connect(preload_modules)
        yield connection


def format_fallback_warning(kind: str, error: GpuError) -> str:
    """Return the message that the descriptor `kind` runs on the CPU because of `error`."""
    return f"Computing {kind} on the CPU, because the GPU failed: {error}."


@dataclass
class _SessionState:
    """This process's state for one session key."""

    idle_connections: list[GpuConnection] = field(default_factory=list)
    failure_counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)


_session_states = defaultdict[str, _SessionState](_SessionState)
_connection_lock = threading.Lock()


@dataclass(frozen=True)
class GpuClient:
    """A picklable handle that tasks use to reach a GPU. Processes with the same `key` share each GPU's server.

    With no key, the calling process drives its first GPU itself.
    """

    key: str = field(default="", repr=False)
    gpu_ids: tuple[str, ...] | None = None  # those that the workers see, if the submitting process knows them

    def run[R](self, name: str, prepare: Callable[[Gpu], Any], compute: Callable[[Gpu, Any], R]) -> R | None:
        """Return `compute(gpu, prepare(gpu))`, or None if the GPU fails and the caller must use the CPU.

        `prepare` runs once for each connection and `name`. A `GpuMismatchError` disables the GPU for all processes.
        """
        state = _session_states[self.key]
        if state.failure_counts[name] >= MAX_CONSECUTIVE_FAILURES:
            return None
        is_prepared = False
        try:
            with self._acquire_gpu(state) as gpu:
                if name not in gpu.prepared:
                    gpu.prepared[name] = prepare(gpu)
                is_prepared = True
                try:
                    result = compute(gpu, gpu.prepared[name])
                except GpuMismatchError as error:
                    gpu.disable(str(error))
                    raise
        except GpuError as error:
            can_retry = is_prepared and not isinstance(error, GpuMismatchError)
            state.failure_counts[name] += 1 if can_retry else MAX_CONSECUTIVE_FAILURES
            warning = format_fallback_warning(name.partition(":")[0], error)
            if warning not in state.warnings:
                state.warnings.append(warning)
                log_info(warning)
            return None
        state.failure_counts[name] = 0
        return result

    def get_warnings(self) -> list[str]:
        """Return the reasons why this process has fallen back to the CPU."""
        return list(_session_states[self.key].warnings)

    def release(self) -> list[str]:
        """Close this process's connections, and return its warnings."""
        state = _session_states.pop(self.key, _SessionState())
        for connection in state.idle_connections:
            connection.close()
        return state.warnings

    @contextmanager
    def _acquire_gpu(self, state: _SessionState) -> Iterator[Gpu]:
        if not (gpu_ids := list_visible_gpus() if self.gpu_ids is None else self.gpu_ids):
            raise GpuError("none is visible on this machine")
        if not self.key or not CAN_SHARE_GPU:
            yield get_local_gpu(0)
            return
        with _connection_lock:
            idle = state.idle_connections
            connection = idle.pop() if idle else GpuConnection.reserve(self.key, gpu_ids)
        try:
            yield connection
        finally:
            idle.append(connection)
