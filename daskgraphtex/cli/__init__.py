"""The command line: arguments in, tables out."""

import atexit
import gc
import logging
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ..errors import Refused
from ..execution.worker import reduce_garbage_collection, silence_decoder_logs
from ..formatting import escape_control_characters
lazy from ..execution.gpus import prestart_gpu_servers
lazy from ..execution.local import start_forkserver
lazy from .commands import app

# The modules that each command's tasks need, for the fork server to import.
_DESCRIBING = ("store.extraction.execute", "descriptors.micrograph", "kernels.warm")
_FITTING = ("estimators.registry", "store.table")
PRELOADED_MODULES = {
    "extract": _DESCRIBING,
    "evaluate": _FITTING,
    "audit": (*_FITTING, "evaluation.audit"),
    "map": ("dense.class_maps", "models.pixel_model", "kernels.warm"),
    "detect": ("dense.detection.heat_maps", "dense.anomaly.scorer", "kernels.warm"),
} | dict.fromkeys(("demo", "run", "train"), _DESCRIBING + _FITTING)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequested(BaseException):
    """A signal has stopped the command. Typer would convert a `KeyboardInterrupt` to an exit of its own."""


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


def main(arguments: Sequence[str], on_start: Callable[[str, Mapping[str, Any]], None] | None = None) -> int:
    """Run the command line with `arguments`, and return its exit status. The process is left as it was found.

    `on_start(command_name, parameters)` is called before a command that can use a cluster.
    """
    log, handler = logging.getLogger("daskgraphtex"), logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    with ExitStack() as stack, silence_decoder_logs():
        stack.callback(log.removeHandler, handler)
        stack.callback(log.setLevel, log.level)
        stack.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            app(list(arguments), "daskgraphtex", obj=on_start, windows_expand_args=False)  # a name is never a glob
        except SystemExit as request:
            return int(request.code or 0)
        except Refused as error:
            log.error("Error: %s", error)
        except StopRequested:
            log.error("Stopped. What was finished is kept; run the same command to resume.")
    return 2


def run_console() -> None:
    """Run the console script: `main`, with the process-wide settings that only a program's owner may change."""
    reduce_garbage_collection()
    atexit.register(gc.freeze)  # skips the collection at exit
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _request_stop)
    sys.exit(main(sys.argv[1:], _start_helper_processes))


def _request_stop(*_: object) -> None:
    for signal_number in STOP_SIGNALS:  # a second signal must not interrupt the clean-up
        signal.signal(signal_number, lambda *_: None)
    raise StopRequested


def _start_helper_processes(command_name: str, parameters: Mapping[str, Any]) -> None:
    """Start the fork server and the GPU servers, so that their imports overlap with the client's."""
    if command_name in PRELOADED_MODULES and not parameters.keys() & {"scheduler", "slurm"}:
        start_forkserver(PRELOADED_MODULES[command_name] + (_DESCRIBING if parameters.get("alter") else ()))
    if command_name in ("run", "extract"):
        prestart_gpu_servers(parameters, parameters["descriptors"] or ())
