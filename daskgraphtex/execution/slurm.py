"""Run workers as Slurm jobs, with dask-jobqueue's scheduler and job script.

Each job is replaced before its walltime, and cancelled when it has no tasks. dask-jobqueue does neither.
"""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
lazy from dask.utils import parse_bytes
lazy from dask_jobqueue import SLURMCluster
lazy from distributed import Security

from ..config.settings import DistinctValues, PositiveInt, Settings, split_spec
from ..errors import Refused, require_extra
from ..io.storage import resolve_location
from ..progress import log_info
from .snapshot import ClusterSnapshot, WorkerSnapshot

DISABLE_PAUSING = "export DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False"  # as on a local cluster
NAME_PLACEHOLDER = "dummy-name"  # the workers' name in dask-jobqueue's script
ABSENCE_TIMEOUT, IDLE_TIMEOUT, QUEUE_POLL_INTERVAL = 15, 120, 10  # seconds
MAX_IDLE_RESULT_BYTES = 2**26  # a worker that holds more keeps its job
MAX_FAILURES_PER_JOB = 2  # a failure is a job that ends before its workers join
# sbatch prints "Submitted batch job 7 on cluster b", or "7;b" with --parsable. It names a cluster only with --clusters.
SUBMISSION_PATTERN = re.compile(r"(?:^|job )(\d+)(?:(?:;| on cluster )(\S+))?", re.MULTILINE)


class SlurmSettings(Settings):
    """The settings of `--slurm`."""

    kind = "slurm"

    cores: PositiveInt  # per job; each runs a worker process
    memory: str  # per job
    jobs: PositiveInt = 1
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?[1-9]\d*$")] | None = None  # per job, as in 2 or a100:2
    walltime: str = "01:00:00"
    queue: str | None = None
    account: str | None = None
    interface: str | None = None
    log_directory: str = "dask-logs"
    directives: DistinctValues[str] | None = None  # further options for sbatch
    prologue: DistinctValues[str] | None = None  # shell lines that run before the worker


def parse_walltime(walltime: str) -> float:
    """Convert minutes[:seconds], hours:minutes:seconds or days-hours[:minutes[:seconds]] to seconds. 0 is no limit."""
    if walltime.lower() in ("unlimited", "infinite"):
        return math.inf
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", walltime)):
        raise Refused(f'slurm: "walltime" should look like 01:30:00, not {walltime}.')
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or math.inf


@contextmanager
def start_slurm_cluster(spec: str | Mapping[str, Any], min_memory_bytes: int) -> Iterator[tuple[Any, SlurmJobManager]]:
    """Start a scheduler, and submit the jobs that `spec` describes, with at least `min_memory_bytes` per core.

    The scheduler listens beyond loopback, so it requires mutual TLS, by default with temporary certificates.
    """
    settings = SlurmSettings.parse(split_spec(f"slurm:{spec}")[1] if isinstance(spec, str) else spec)
    require_extra("slurm", "Running on Slurm")
    if not shutil.which("sbatch"):
        raise Refused("There is no sbatch on this machine. Run from a node that can submit Slurm jobs.")

    directives = [*([f"--gres=gpu:{settings.gpus}"] if settings.gpus else []), *(settings.directives or ())]
    walltime_overrides = re.findall(r"(?:^|\s)(?:-t|--time)[= ]*([\d:-]+)(?!\S)", " ".join(directives))
    walltime = parse_walltime([settings.walltime, *walltime_overrides][-1])
    margin = min(max(walltime / 10, 25), 300, walltime / 3)  # seconds to start up, and to transfer results
    # The shell counts SECONDS from the start of the job, so a slow prologue shortens the workers' lifetime.
    lifetime_flags = ["--lifetime", f"$(({walltime - margin:.0f} - SECONDS))s"] if walltime < math.inf else []
    security, log_directory = Security(require_encryption=True), resolve_location(settings.log_directory)
    try:
        if parse_bytes(settings.memory) < settings.cores * min_memory_bytes:
            raise ValueError(f"memory is per job, and each of its cores needs {min_memory_bytes / 2**20:.0f} MiB")
        os.makedirs(log_directory, exist_ok=True)
        cluster = SLURMCluster(
            cores=settings.cores,
            processes=settings.cores,
            memory=settings.memory,
            walltime=settings.walltime,
            queue=settings.queue,
            account=settings.account,
            interface=settings.interface,
            log_directory=log_directory,
            shared_temp_directory=log_directory,
            job_extra_directives=directives,
            job_script_prologue=[DISABLE_PAUSING, *(settings.prologue or ())],
            security=security if security.tls_ca_file else True,
            protocol="tls://",
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *lifetime_flags],
            silence_logs=logging.CRITICAL,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise Refused(f"slurm: {' '.join(str(error).split()[-40:]).rstrip('.')}.") from None
    with cluster:
        paths = [log_directory, sys.executable, *security.get_tls_config_for_role("worker").values()]
        script = _quote_paths(cluster.job_script(), paths)
        with closing(SlurmJobManager(script, settings.jobs, walltime - 2 * margin, log_directory)) as manager:
            manager.submit_jobs(settings.jobs)
            yield cluster, manager


def _quote_paths(script: str, paths: list[str | None]) -> str:
    """Quote `paths` in the log directives and the worker command of `script`, where dask-jobqueue leaves them bare."""
    pattern = "|".join(map(re.escape, sorted(filter(None, paths), key=len, reverse=True)))
    return re.sub(
        rf"(?m)^(#SBATCH -[eo] |.*{NAME_PLACEHOLDER}).*",
        lambda line: re.sub(pattern, lambda path: shlex.quote(path[0]), line[0]),
        script,
    )


@dataclass
class SlurmJob:
    """A submitted job. Times are those of `time.monotonic`."""

    id: str  # unique only within `cluster`
    cluster: str  # empty for the default cluster
    last_needed_time: float
    join_time: float | None = None
    last_seen_time: float = 0


def get_job_name(worker: WorkerSnapshot) -> str:
    """Return the name of the Slurm job that runs `worker`."""
    return worker.name.partition("-")[0]


class SlurmJobManager:
    """Keeps `job_count` jobs of `script` running, and submits a job's successor `replacement_age` s after it joins."""

    def __init__(self, script: str, job_count: int, replacement_age: float, log_directory: str) -> None:
        self.script, self.job_count = script, job_count
        self.replacement_age, self.log_directory = replacement_age, log_directory
        self.jobs: dict[str, SlurmJob] = {}
        self.job_numbers, self.failure_count = count(), 0
        self.poll_time, self.rejection_time = time.monotonic(), -math.inf

    def reconcile_jobs(self, snapshot: ClusterSnapshot) -> None:
        """Cancel the jobs that have ended or are idle, and submit others if tasks are waiting."""
        now, workers_by_job = time.monotonic(), defaultdict(list)
        for worker in snapshot.workers:
            workers_by_job[get_job_name(worker)].append(worker)
        young_jobs = {name for name, job in self.jobs.items() if now - (job.join_time or now) < self.replacement_age}
        thread_count = sum(
            worker.thread_count for worker in snapshot.running_workers if get_job_name(worker) in young_jobs
        )
        task_count = snapshot.unassigned_count + sum(worker.assigned_count for worker in snapshot.workers)
        needs_workers = not thread_count or task_count > thread_count
        for name, job in list(self.jobs.items()):
            if workers := workers_by_job[name]:
                job.last_seen_time = now
                if not job.join_time:
                    job.join_time, self.failure_count = now, 0
            is_busy = any(worker.assigned_count or worker.result_bytes > MAX_IDLE_RESULT_BYTES for worker in workers)
            if needs_workers or is_busy:
                job.last_needed_time = now
            has_ended = job.join_time and now - job.last_seen_time > ABSENCE_TIMEOUT  # a crashed worker returns sooner
            if has_ended or (now - job.last_needed_time > IDLE_TIMEOUT and len(self.jobs) > 1):
                self._cancel_jobs(name)
        if now - self.poll_time > QUEUE_POLL_INTERVAL:
            self.poll_time = now
            self._check_failed_jobs()
        if needs_workers and now - self.rejection_time > QUEUE_POLL_INTERVAL:
            self.submit_jobs(self.job_count - len(self.jobs.keys() & young_jobs))

    def submit_jobs(self, job_count: int) -> None:
        """Submit `job_count` jobs, or as many as Slurm accepts. If that leaves none, refuse with Slurm's reason."""
        for _ in range(job_count):
            name, now = f"job{next(self.job_numbers)}", time.monotonic()
            with tempfile.NamedTemporaryFile("w", suffix=".sh") as file:
                file.write(self.script.replace(NAME_PLACEHOLDER, name))
                file.flush()
                result = _run_slurm("sbatch", file.name)
            if result.returncode or not (submissions := SUBMISSION_PATTERN.findall(result.stdout)):
                reason = " ".join((result.stderr or result.stdout).split()).rstrip(".")
                if not self.jobs:
                    raise Refused(f"Slurm rejected the workers' job: {reason}. Check the settings of --slurm.")
                if self.rejection_time < 0:
                    log_info(f"Slurm accepts no more jobs for now: {reason}.")
                self.rejection_time = now
                return
            job_id, cluster = submissions[-1]
            self.jobs[name] = SlurmJob(job_id, cluster, now)

    def close(self) -> None:
        """Cancel every job."""
        self._cancel_jobs(*self.jobs)

    def _cancel_jobs(self, *names: str) -> None:
        for cluster, job_ids in _group_by_cluster(self.jobs.pop(name) for name in names).items():
            _run_slurm("scancel", *job_ids, cluster=cluster)

    def _check_failed_jobs(self) -> None:
        """Count the jobs that left the queue before their workers joined. If all fail, refuse with the last log."""
        pending_jobs = {name: job for name, job in self.jobs.items() if not job.join_time}
        if not pending_jobs or not shutil.which("squeue"):
            return
        ended_jobs = _find_ended_jobs(pending_jobs.values())
        for name in (name for name, job in pending_jobs.items() if (job.cluster, job.id) in ended_jobs):
            self._cancel_jobs(name)
            self.failure_count += 1
            has_workers = any(job.join_time for job in self.jobs.values())
            if self.failure_count >= MAX_FAILURES_PER_JOB * self.job_count and not has_workers:
                logs = Path(self.log_directory).glob(f"*-{pending_jobs[name].id}.err")
                tail = " ".join(line for log in logs for line in log.read_text(errors="replace").splitlines()[-3:])
                raise Refused(
                    f"Slurm's jobs end before their workers join. See {self.log_directory}: {tail or 'no log'}"
                )


def _group_by_cluster(jobs: Iterable[SlurmJob]) -> dict[str, list[str]]:
    """Return the job ids of each cluster. With `--clusters=a,b`, sbatch chooses a cluster for each job."""
    job_ids = defaultdict(list)
    for job in jobs:
        job_ids[job.cluster].append(job.id)
    return job_ids


def _find_ended_jobs(jobs: Iterable[SlurmJob]) -> set[tuple[str, str]]:
    """Return `(cluster, id)` for the `jobs` that have left the queue. A cluster whose squeue fails is skipped."""
    ended_jobs = set[tuple[str, str]]()
    for cluster, job_ids in _group_by_cluster(jobs).items():
        result = _run_slurm("squeue", "--noheader", "--format=%i", f"--jobs={','.join(job_ids)}", cluster=cluster)
        if not result.returncode or "Invalid job id" in result.stderr:
            ended_jobs.update((cluster, job_id) for job_id in {*job_ids} - {*result.stdout.split()})
    return ended_jobs


def _run_slurm(program: str, *arguments: str, cluster: str = "") -> subprocess.CompletedProcess[str]:
    """Run a Slurm `program` against `cluster`, in a new session so that Ctrl-C cannot lose a submitted job's id."""
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", start_new_session=True)
