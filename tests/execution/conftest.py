from contextlib import ExitStack

import pytest
from distributed import Client, LocalCluster


@pytest.fixture
def start_cluster():
    """A function that starts a user's own cluster for this test, and returns its client."""

    def start(worker_count, **options):
        options |= {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        cluster = stack.enter_context(LocalCluster(n_workers=worker_count, threads_per_worker=1, **options))
        return stack.enter_context(Client(cluster, set_as_default=False))

    with ExitStack() as stack:
        yield start
