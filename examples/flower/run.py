"""Trains with Flower on five nodes, planned by a real daemon. One node is slow and one is killed."""

import json
import signal
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer
from federation import LocalFederation
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits

NODES = ("agv", "crane", "lathe", "press", "welder")
KILLED_NODE, SLOW_NODE = "agv", "crane"
SLOW_SHARE = 0.4
"""The slow node's additional delay, as a share of the round timeout."""


def partition_dataset(directory: Path) -> None:
    """Write one file of images for each node, and a test set for the server."""
    images, labels = load_digits(return_X_y=True)
    owners = (*NODES, "test")
    parts = np.array_split(np.random.default_rng(0).permutation(len(labels)), len(owners))
    for owner, rows in zip(owners, parts, strict=True):
        np.savez(directory / f"{owner}.npz", images=np.float32(images[rows] / 16), labels=labels[rows])


def run_training(directory: Path, policy: str, rounds: int, timeout_s: float) -> dict[str, Any]:
    config = directory / "daemon.toml"
    config.write_text(f"[sites.default]\npolicy = {json.dumps(policy)}\n")
    with LocalFederation(directory) as federation:
        addresses = federation.start_daemon(config)
        federation.start_link()
        for name in NODES:
            slow_s = SLOW_SHARE * timeout_s if name == SLOW_NODE else 0
            federation.start_node(name, {"name": name, "data": f"{directory / name}.npz", "slow-s": slow_s})
        for name in NODES:
            federation.wait_for_log_line(name, "SuperNode ID")

        settings = {
            "daemon": addresses["listen"],
            "data-directory": str(directory),
            "rounds": rounds,
            "timeout-s": timeout_s,
        }
        run = federation.start_run(Path(__file__).parent, settings)
        while run.poll() is None and "Receiving: train" not in federation.read_log(KILLED_NODE):
            time.sleep(0.05)
        federation.kill(KILLED_NODE)
        print(f"Killed node {KILLED_NODE}", file=sys.stderr)
        run.wait()
        if not (directory / "rounds.json").exists():
            sys.exit("The run failed; its log is above.")
        metrics = scrape_metrics(addresses["metrics_listen"])
        return json.loads((directory / "rounds.json").read_text()) | {"metrics": metrics}


def scrape_metrics(address: str) -> str:
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def print_summary(summary: dict[str, Any]) -> None:
    table = Table("round", "planned, bits down/up", "counted", "seconds", "accuracy", title="Rounds")
    for record, accuracy in zip(summary["rounds"], summary["accuracy"][1:], strict=True):
        plan, outcome = record["plan"], record["outcome"]
        bits = (plan[f"expected_{key}"] or plan[key] for key in ("download_bits", "upload_bits"))
        rates = zip(plan["devices"], *bits, strict=True)
        planned = ", ".join(f"{name} {down:.2g}/{up:.2g}" for name, down, up in rates)
        counted = "timed out" if outcome["timed_out"] else ", ".join(outcome["counted"])
        table.add_row(
            str(plan["round"] + 1), planned, counted, f"{outcome['delay_s']:.1f}", f"{accuracy:.3f}"
        )
    Console().print(table)


def main(
    policy: Annotated[str, typer.Option(help="The daemon's policy. random:5 over-selects.")] = "default",
    rounds: Annotated[int, typer.Option(min=1)] = 6,
    timeout_s: Annotated[float, typer.Option("--timeout", min=1, help="For a round, in seconds.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print plans, outcomes and metrics.")] = False,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the children are stopped then too.
    print("Starting the daemon, a SuperLink and five SuperNodes on 127.0.0.1 ...", file=sys.stderr)
    with TemporaryDirectory(prefix="airtakt-flower-") as directory:
        partition_dataset(Path(directory))
        summary = run_training(Path(directory), policy, rounds, timeout_s)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


if __name__ == "__main__":
    typer.run(main)
