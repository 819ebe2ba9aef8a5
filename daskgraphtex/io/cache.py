"""A least-recently-used cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Buffer, Hashable


class BufferCache[Value: Buffer]:
    """A thread-safe cache of at most `max_bytes`. The newest value is kept even if it is larger."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.size_bytes = max_bytes, 0
        self.values, self.lock = OrderedDict[Hashable, Value](), threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self.lock:
            if key in self.values:
                self.values.move_to_end(key)
            return self.values.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        with self.lock:
            if key in self.values:
                return
            self.values[key] = value
            self.size_bytes += memoryview(value).nbytes
            while self.size_bytes > self.max_bytes and len(self.values) > 1:
                self.size_bytes -= memoryview(self.values.popitem(last=False)[1]).nbytes
