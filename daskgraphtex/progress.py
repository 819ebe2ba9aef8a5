"""Report progress on stderr: a bar on a terminal, and periodic log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tqdm import tqdm

from .formatting import escape_control_characters

log = logging.getLogger("daskgraphtex")
LOG_INTERVAL_SECONDS, STALL_SECONDS = 15, 120


def log_info(*lines: str) -> None:
    """Log each of `lines` as a separate, escaped record, so that a line break in a file name cannot forge one."""
    for line in lines:
        log.info("%s", escape_control_characters(line))


@contextmanager
def track_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the number of images just finished, out of `total`. Call it with 0 while waiting."""
    start_time = log_time = advance_time = time.monotonic()
    done_count = 0
    with tqdm(total=total, unit=" images", smoothing=0, leave=False, disable=not sys.stderr.isatty()) as bar:

        def advance(count: int) -> None:
            nonlocal done_count, log_time, advance_time
            done_count += count
            bar.update(count)
            now = time.monotonic()
            advance_time = now if count else advance_time
            if now - max(advance_time, log_time) > STALL_SECONDS:
                log_time, stall = now, timedelta(seconds=round(now - advance_time))
                log.info("No image has finished for %s. The workers may be busy with other tasks.", stall)
            if bar.disable and count and done_count and now - log_time > LOG_INTERVAL_SECONDS:
                log_time, rate = now, done_count / (now - start_time)
                remaining = timedelta(seconds=round((total - done_count) / rate))
                log.info("%d of %d images, %.1f a second, %s left", done_count, total, rate, remaining)

        yield advance
