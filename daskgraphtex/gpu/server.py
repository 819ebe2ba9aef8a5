"""The process that drives one GPU for all workers of one command on a machine.

    python -m daskgraphtex.gpu.server GPU_INDEX LISTENER_FD [MODULE_TO_PRELOAD...] < SECRET

Workers only decode, and need not import torch. As a separate process, the server survives an image that kills a worker.
"""

import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from multiprocessing import AuthenticationError
from typing import Any

from .cuda import LocalGpu, pin_memory, wait_for_stream
from .protocol import GpuError, ReplayableStream, Reply, Transport, open_connection

IDLE_TIMEOUT_SECONDS = 60  # then the server exits to free the GPU, and the next call starts a new one
MAX_PINNED_CONNECTIONS = 16  # of 64 MiB each; CUDA copies the arrays of further workers through its own buffer


class GpuServer:
    """Serves each connection in a thread, and exits when the last one closes.

    It does not exit on a fatal CUDA error. Every later call raises that error, so each worker learns the cause.
    """

    def __init__(self, gpu_index: int, secret: bytes) -> None:
        self.gpu_index, self.secret, self.lock = gpu_index, secret, threading.Lock()
        self.gpu: LocalGpu | None = None  # created by the first call, so an unused server does not initialize CUDA
        self.pin_slots = threading.Semaphore(MAX_PINNED_CONNECTIONS)
        self.connection_count, self.call_count, self.last_active_time = 0, 0, time.monotonic()

    def listen(self, listener: socket.socket) -> None:
        """Accept connections until no call has been active for `IDLE_TIMEOUT_SECONDS`."""
        listener.settimeout(1)
        while self.call_count or time.monotonic() - self.last_active_time < IDLE_TIMEOUT_SECONDS:
            with suppress(TimeoutError):
                worker = listener.accept()[0]
                self._update_counts(connection_change=1)
                threading.Thread(target=self._serve_worker, args=(worker,), daemon=True).start()

    def _update_counts(self, connection_change: int = 0, call_change: int = 0) -> None:
        with self.lock:
            self.connection_count += connection_change
            self.call_count += call_change
            self.last_active_time = time.monotonic()
            if not self.connection_count:
                os._exit(0)

    def _serve_worker(self, worker: socket.socket) -> None:
        with suppress(EOFError, OSError, GpuError, AuthenticationError), ExitStack() as cleanup, worker:
            cleanup.callback(self._update_counts, connection_change=-1)
            transport, is_pinned = Transport.accept(cleanup.enter_context(open_connection(worker)), self.secret), False
            stream = ReplayableStream(partial(_request_items, transport))
            while data := transport.connection.recv_bytes():
                self._update_counts(call_change=1)
                try:
                    with self.lock:
                        self.gpu = self.gpu or LocalGpu(self.gpu_index)
                    if not is_pinned and self.pin_slots.acquire(blocking=False):
                        is_pinned = True
                        cleanup.callback(self.pin_slots.release)
                        cleanup.callback(self.gpu.call, self.gpu.call(pin_memory, transport.memory))
                    method, arguments = transport.deserialize(data, stream)
                    reply: Reply = "result", getattr(self.gpu, method)(*arguments)
                except Exception as error:
                    reply = "error", error
                self._update_counts(call_change=-1)
                transport.connection.send(reply)


def _request_items(transport: Transport) -> Iterator[Any]:
    """Yield the items of the stream in the worker's current call."""
    transport.connection.send(("first_item", None))
    while items := transport.deserialize(transport.connection.recv_bytes()):
        yield items[0]
        wait_for_stream()  # the next item overwrites this one's shared memory
        transport.connection.send(("next_item", None))


if __name__ == "__main__":
    gc.set_threshold(100_000)
    with suppress(Exception):  # the first call raises the same error, and reports it
        for module in ("torch", *sys.argv[3:]):
            import_module(module)
    GpuServer(int(sys.argv[1]), sys.stdin.buffer.read()).listen(socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
