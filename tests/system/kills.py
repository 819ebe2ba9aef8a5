"""Kill runs at seeded random moments, resume them, and compare with an uninterrupted run.

The whole series: PYTHONPATH=tests python tests/system/kills.py 50
"""

import random
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from helpers import make_texture, read_features_by_id, save_image, start_cli, wait_until

import daskgraphtex as dgt

OLD_SPEC, NEW_SPEC = "micrograph:neurons=9", "micrograph:neurons=99+199"
PHASES, TARGETS = ("creating", "appending", "replacing"), ("client", "worker", "both")
MAX_KILL_ATTEMPTS = 5


def list_workers(process):
    """Return the workers of a command, which are the children of its fork server."""
    with suppress(psutil.Error):
        return [worker for child in process.children() for worker in child.children()]
    return []


def is_lease_held(store):
    return any(b'"token"' in path.read_bytes() for path in store.glob("records/lock/*.json"))


class KillSeries:
    """A collection, a store for each phase, and the expected features. `client` runs whatever is not killed."""

    def __init__(self, root, image_count, client=None):
        self.root, self.images, self.client = root, root / "images", client
        for index in range(image_count):
            if index == image_count // 4:
                dgt.extract(self.images, root / "appending", NEW_SPEC, client=client)
            save_image(self.images / f"{index % 3}/{index}.png", make_texture(index, index % 3, (128, 128)))
        dgt.extract(self.images, root / "replacing", OLD_SPEC, client=client)
        start_time = time.monotonic()
        dgt.extract(self.images, root / "complete", NEW_SPEC, client=client)
        self.run_seconds = time.monotonic() - start_time
        self.expected, self.old_features = (read_features_by_id(root / name) for name in ("complete", "replacing"))
        assert len(self.expected) == len(self.old_features) == image_count

    def kill_run(self, store, phase, target, delay, waits_for_workers):
        """Kill `target` after `delay` seconds. Return whether the run was still writing, so that the kill counts."""
        shutil.rmtree(store, ignore_errors=True)
        if phase != "creating":
            shutil.copytree(self.root / phase, store, ignore=shutil.ignore_patterns("lock"))
        with start_cli("extract", self.images, store, "-d", NEW_SPEC, "--replace", "--workers", 2) as command:
            process = psutil.Process(command.pid)
            wait_until((store / "records/lock").exists)
            wait_until(lambda: not waits_for_workers or list_workers(process) or command.poll() is not None)
            time.sleep(delay)
            workers = list_workers(process)
            process.suspend()  # so that the run cannot end between the check and the kill
            victims = {"client": [process], "worker": workers[:1], "both": [process, *workers]}[target]
            is_hit = is_lease_held(store) and bool(victims)
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            process.resume()
            errors = command.communicate(timeout=120)[1]
        assert not is_hit or command.returncode == (0 if target == "worker" else -9), errors
        return is_hit

    def run(self, seed):
        """Kill one run, resume it, check the store after each step, and return a summary."""
        phase, target, generator = PHASES[seed % 3], TARGETS[(seed + seed // 3) % 3], random.Random(seed)
        store = self.root / f"store-{seed}"
        # The store's shape changes before the workers start, so a third of the client's kills come then.
        is_early = target == "client" and generator.random() < 1 / 3
        delay = generator.uniform(0, 0.3 if is_early else self.run_seconds)
        delays = (delay / 2**attempt for attempt in range(MAX_KILL_ATTEMPTS))
        assert any(self.kill_run(store, phase, target, delay, not is_early) for delay in delays), "every kill missed"

        features = read_features_by_id(store) if "micrograph" in dgt.open_store(store) else {}
        assert features == self.old_features or features.items() <= self.expected.items()
        assert phase != "replacing" or len(features) == len(self.old_features)
        dgt.extract(self.images, store, NEW_SPEC, replace=True, client=self.client)
        assert read_features_by_id(store) == self.expected
        assert not dgt.verify(store)
        return f"{phase}, killed {target}, {len(features)} rows before resuming"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        series = KillSeries(Path(directory), 600)
        for seed in range(int(sys.argv[1])):
            print(seed, series.run(seed), flush=True)
    print("Every store ended bit-identical to an uninterrupted run's.")
