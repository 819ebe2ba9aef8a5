"""`sbatch`, `squeue` and `scancel` for tests. A job is a process group that is killed at its walltime.

Each cluster numbers its jobs from 1. With `--clusters=a,b`, a job goes to the cluster that has had the fewest.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

STATE_DIRECTORY = Path(os.environ["MOCK_SLURM"])


def get_state_directory(cluster):
    (directory := STATE_DIRECTORY / cluster).mkdir(exist_ok=True)
    return directory


def count_jobs(cluster):
    return len(list(get_state_directory(cluster).glob("*.pid")))


def run_sbatch(clusters, file):
    script = Path(file).read_text()
    clusters = [clusters, *re.findall(r"(?m)^#SBATCH (?:--clusters|-M)[= ](.*)", script)][-1]
    cluster = min(clusters.split(","), key=count_jobs)
    directives = dict(shlex.split(line)[1:] for line in re.findall(r"(?m)^#SBATCH -[etp] .*", script))
    if directives.get("-p", "main") != "main":
        sys.exit(f"sbatch: error: invalid partition specified: {directives['-p']}")
    number = count_jobs(cluster) + 1
    minutes, seconds = map(int, directives["-t"].split(":")[-2:])
    command = ["timeout", "--signal=KILL", str(60 * minutes + seconds or 3600), "bash", "-c", script]
    with open(directives["-e"].replace("%J", str(number)), "w") as log:
        job = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    (STATE_DIRECTORY / cluster / f"{number}.pid").write_text(str(job.pid))
    if "#SBATCH --parsable" in script:
        print(f"{number};{cluster}" if cluster else number)
    else:
        print(f"Submitted batch job {number}" + (f" on cluster {cluster}" if cluster else ""))


def run_squeue(cluster, *_):
    for file in get_state_directory(cluster).glob("*.pid"):
        with suppress(psutil.Error):
            if psutil.Process(int(file.read_text())).status() != psutil.STATUS_ZOMBIE:
                print(file.stem)


def run_scancel(cluster, *numbers):
    for number in numbers:
        with suppress(ProcessLookupError, FileNotFoundError):
            os.killpg(int((STATE_DIRECTORY / cluster / f"{number}.pid").read_text()), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--clusters", default="")
    options, arguments = parser.parse_known_args(sys.argv[2:])
    commands = {"sbatch": run_sbatch, "squeue": run_squeue, "scancel": run_scancel}
    commands[sys.argv[1]](options.clusters, *arguments)
