import csv
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def reference(reference_dir):
    """Return a reader that parses a reference table to a list of rows, with numbers as floats."""

    def parse_cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    def read_table(name):
        with (reference_dir / "reference" / name).open() as file:
            return [{key: parse_cell(text) for key, text in row.items()} for row in csv.DictReader(file)]

    return read_table


@pytest.fixture
def cluster():
    """Start a scheduler and two worker processes. Explicit hosts restrict Dask to loopback."""
    from distributed import LocalCluster

    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=options) as scheduler:
        command = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address, *local]
        workers = [subprocess.Popen([*command, "--no-nanny", "--nthreads", "1"]) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
