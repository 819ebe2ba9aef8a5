"""The interface for running a function on a GPU, and the transport of such calls from a worker to a GPU server."""

import ctypes
import io
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Literal, Protocol, Self

import numpy as np

MAX_CALL_BYTES = 2**26  # the shared memory for the arrays of one call, or of one item of a `ReplayableStream`
MIN_SHARED_BYTES = 2**13  # smaller arrays are pickled
ALIGNMENT, MFD_CLOEXEC = 256, 1

# A server's message ends the call with a result or an error, or requests an item of the call's stream.
type Reply = tuple[Literal["result", "error", "first_item", "next_item"], Any]


class GpuError(Exception):
    """The GPU cannot run a call, so the CPU must. An invalid image never causes this error."""


class GpuOutOfMemoryError(GpuError):
    """The GPU has run out of memory."""


class GpuMismatchError(GpuError):
    """A result of the GPU differs from the CPU's, so none of its unverified results can be trusted."""

    def __str__(self) -> str:
        return f"{self.args[0]}, so its results since the last successful check were discarded"


@dataclass(frozen=True)
class ReplayableStream[T]:
    """An iterable that calls `generate` for each pass. As an argument of a GPU call, it is sent one item at a time."""

    generate: Callable[[], Iterable[T]]

    def __iter__(self) -> Iterator[T]:
        return iter(self.generate())


class Gpu(Protocol):
    """A GPU that this process drives, or a connection to a GPU server."""

    prepared: dict[str, Any]  # the results of `GpuClient.run`'s `prepare`, by name

    def call[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Call an importable `function` with this GPU as torch's current device. It must not retain array arguments."""

    def call_setup[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Call like `call`, for a `function` that may take minutes to import, compile or load weights."""

    def call_on_cpu[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Call `function` in the process that drives this GPU, which has imported torch, without using the GPU."""

    def disable(self, reason: str, /) -> None:
        """Make every later `call` and `call_setup`, from any process, raise `GpuError(reason)`."""


def open_connection(peer: socket.socket) -> Connection:
    """Take over the socket `peer`. Raise `GpuError` if its other end belongs to another user."""
    _, user_id, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user_id != os.geteuid():
        raise GpuError("the server's socket belongs to another user")
    return Connection(peer.detach())


class Transport:
    """One end of a connection with shared memory. The arrays of a worker's message are valid until its next message.

    Abstract sockets have no permissions, and messages are pickles, so both ends first prove that they know `secret`.
    A wrong one raises `multiprocessing.AuthenticationError`.
    """

    def __init__(self, connection: Connection, memory_fd: int) -> None:
        self.connection = connection
        self.memory = np.frombuffer(mmap.mmap(memory_fd, MAX_CALL_BYTES), np.uint8)
        os.close(memory_fd)

    @classmethod
    def create(cls, server: Connection, secret: bytes) -> Self:
        """Authenticate with `server`, and pass it new shared memory.

        The memory is anonymous, so a killed process does not leak it, and a small /dev/shm does not limit it.
        """
        answer_challenge(server, secret)
        deliver_challenge(server, secret)
        memory_fd = ctypes.CDLL(None).memfd_create(b"daskgraphtex", MFD_CLOEXEC)  # portable Pythons lack it in `os`
        if memory_fd < 0:
            raise GpuError("memfd_create could not allocate shared memory")
        os.ftruncate(memory_fd, MAX_CALL_BYTES)
        send_handle(server, memory_fd, None)
        return cls(server, memory_fd)

    @classmethod
    def accept(cls, worker: Connection, secret: bytes) -> Self:
        """Authenticate with `worker`, and map the shared memory that it passes."""
        deliver_challenge(worker, secret)
        answer_challenge(worker, secret)
        return cls(worker, recv_handle(worker))

    def send(self, message: Any) -> None:
        """Send `message` to the server. Large arrays go through shared memory until it is full."""
        memory, used_bytes, buffer = self.memory, 0, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                nonlocal used_bytes
                if type(value) is np.ndarray and MIN_SHARED_BYTES <= value.nbytes <= len(memory) - used_bytes:
                    np.ndarray(value.shape, value.dtype, memory, offset := used_bytes)[...] = value
                    used_bytes += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
                    return value.shape, value.dtype.str, offset
                return "stream" if isinstance(value, ReplayableStream) else None

        Pickler(buffer, 5).dump(message)
        self.connection.send_bytes(buffer.getbuffer())

    def deserialize(self, data: bytes, stream: ReplayableStream[Any] | None = None) -> Any:
        """Return the message that a worker's `send` encoded as `data`, with `stream` replacing the worker's."""
        memory = self.memory

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                return stream if key == "stream" else np.ndarray(key[0], key[1], memory, key[2])

        return Unpickler(io.BytesIO(data)).load()
