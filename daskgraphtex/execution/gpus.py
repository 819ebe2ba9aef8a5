"""Assigning a command's descriptors to its cluster's GPUs, and starting the local GPU servers early.

The command line imports this module before any slow import, so everything that needs NumPy is imported lazily.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

lazy from dask.system import CPU_COUNT

from ..errors import Refused
from ..formatting import format_count
lazy from ..config.options import ClusterOptions
lazy from ..descriptors.base import RecordedDescriptor
lazy from ..descriptors.gpu import (
    NO_GPU_MESSAGE,
    GpuDescriptor,
    Workload,
    check_local_gpu,
    select_gpu_descriptors,
    select_local_gpu,
)
lazy from ..gpu.client import SESSION_KEY, GpuClient, GpuConnection, connect_to_servers, format_fallback_warning
lazy from ..gpu.cuda import get_local_gpu
lazy from ..gpu.protocol import GpuError
lazy from ..gpu.selection import CAN_SHARE_GPU, list_visible_gpus
lazy from ..progress import log_info

NETWORK_KINDS = ("backbone", "visgraphnet")
_prestarted_connections: list[object] = []  # these keep the servers running until this process exits


def prestart_gpu_servers(options: Mapping[str, Any], descriptor_specs: Sequence[str]) -> None:
    """Start the local GPU servers in the background if these unparsed `options` will probably use them.

    The servers import torch meanwhile, and initialize no GPU until their first call.
    """
    has_network = any(spec.lower().startswith(NETWORK_KINDS) for spec in descriptor_specs)
    device = str(options.get("device")).lower()
    is_local = not options.keys() & {"scheduler", "slurm", "dry_run"}
    if is_local and (device == "cuda" or (has_network and device != "cpu")):
        # Creating the generator imports NumPy in this thread, since two threads must not import it concurrently.
        connections = connect_to_servers(["timm"] if has_network else [])
        threading.Thread(target=_prestarted_connections.extend, args=(connections,), daemon=True).start()


class GpuSession(Protocol):
    """The part of `ClusterSession` that `ClusterGpus` uses."""

    options: ClusterOptions
    owns_workers: bool

    @property
    def will_be_local(self) -> bool: ...
    @property
    def client(self) -> Any: ...
    def wait_for_workers(self) -> int: ...


class ClusterGpus:
    """Decides which descriptors of one command run on a GPU, and closes all GPU connections at the end."""

    def __init__(self, session: GpuSession) -> None:
        self.session, self.device = session, session.options.device
        self.gpu_client: GpuClient | None = None  # set once any descriptor is assigned to a GPU
        self.connections: list[GpuConnection] = []
        self.prepared_specs, self.logged_messages = set[str](), set[str]()

    def assign_devices(
        self,
        descriptors: Mapping[str, RecordedDescriptor],
        pixel_counts: Mapping[str, Any],
        repeat_count: float = 1,
        in_process: bool = False,
    ) -> dict[str, RecordedDescriptor]:
        """Return `descriptors`, each with a `GpuClient` if its `Workload` should run on a GPU."""
        workloads = [Workload(descriptors[name].descriptor, pixel_counts[name], repeat_count) for name in descriptors]
        clients = zip(descriptors, self.select_gpu_clients(workloads, in_process), strict=True)
        return {name: descriptors[name]._replace(gpus=client) for name, client in clients}

    def select_gpu_clients(self, workloads: list[Workload], in_process: bool = False) -> list[GpuClient | None]:
        """Return each workload's `GpuClient`, or None for the CPU. It is for the workers, unless `in_process`."""
        if in_process:
            return [select_local_gpu(workload, self.device) for workload in workloads]
        is_local = self.session.will_be_local
        selected, gpu_ids = self._select_local(workloads) if is_local else self._select_remote(workloads)
        if selected:
            self.gpu_client = GpuClient(SESSION_KEY, gpu_ids if is_local else None)
            kinds = ", ".join(dict.fromkeys(descriptor.kind for descriptor in selected))
            self.log_once([f"Computing {kinds} on {format_count(len(gpu_ids), 'GPU')}."])
        return [self.gpu_client if workload.descriptor in selected else None for workload in workloads]

    def warm_up(self, workloads: list[Workload]) -> None:
        """Prepare the local GPUs in the background while the command plans. That takes seconds, mostly for imports."""
        if self.session.will_be_local:
            self._select_local(workloads)

    def _select_local(self, workloads: list[Workload]) -> tuple[list[GpuDescriptor], tuple[str, ...]]:
        """Return the descriptors for this machine's GPUs and those GPUs' ids, and start preparing them."""
        core_count = min(self.session.options.workers or CPU_COUNT, CPU_COUNT)
        selected = select_gpu_descriptors(workloads, self.device, core_count)
        check_local_gpu(self.device)
        if not selected or not (gpu_ids := list_visible_gpus()):
            return [], ()
        if not CAN_SHARE_GPU:  # a GPU limits the cluster to two workers, so first check that torch can use it
            try:
                get_local_gpu(0)
            except GpuError as error:
                self.log_once(format_fallback_warning(descriptor.kind, error) for descriptor in selected)
                return [], ()
        if unprepared := [descriptor for descriptor in selected if descriptor.spec() not in self.prepared_specs]:
            self.prepared_specs.update(descriptor.spec() for descriptor in unprepared)
            for connection in connect_to_servers():
                self.connections.append(connection)
                threading.Thread(target=_prepare_descriptors, args=(connection, unprepared), daemon=True).start()
        return selected, gpu_ids

    def _select_remote(self, workloads: list[Workload]) -> tuple[list[GpuDescriptor], tuple[str, ...]]:
        """Return the descriptors for the workers' GPUs, and those GPUs' ids."""
        if not select_gpu_descriptors(workloads, self.device, core_count=1) and self.device != "cuda":
            return [], ()
        thread_count = self.session.wait_for_workers()
        gpu_ids = tuple(set().union(*self.session.client.run(list_visible_gpus, on_error="ignore").values()))
        if not gpu_ids:
            if self.device == "cuda":
                slurm_hint = " Under Slurm, ask for one with gpus=1." if self.session.owns_workers else ""
                raise Refused(NO_GPU_MESSAGE.format("to the workers") + slurm_hint)
            return [], ()
        per_gpu = [workload._replace(repeat_count=workload.repeat_count / len(gpu_ids)) for workload in workloads]
        return select_gpu_descriptors(per_gpu, self.device, max(thread_count // len(gpu_ids), 1)), gpu_ids

    def log_once(self, messages: Iterable[str]) -> None:
        """Log the `messages` that this command has not yet logged."""
        new_messages = [message for message in dict.fromkeys(messages) if message not in self.logged_messages]
        self.logged_messages.update(new_messages)
        log_info(*new_messages)

    def close(self, client: Any) -> None:
        """Close the GPU connections of this process and of the Dask `client`'s workers, and log their warnings."""
        with suppress(Exception):  # if the scheduler is unreachable, the command's tasks report it
            if self.gpu_client and client and client.status == "running":
                for warnings in client.run(self.gpu_client.release, on_error="ignore").values():
                    self.log_once(warnings)
        for connection in self.connections:
            connection.close()


def _prepare_descriptors(connection: GpuConnection, descriptors: list[GpuDescriptor]) -> None:
    for descriptor in descriptors:
        with suppress(Exception):  # the workers will raise the same error, and report it
            descriptor.prepare_gpu(connection)
