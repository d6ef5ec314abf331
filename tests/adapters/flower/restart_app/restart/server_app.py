import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from airtakt.adapters.flower.server import PlannedGrid
from airtakt.wire.client import Client

app = ServerApp()


class MeasuredGrid:
    """Records the size of every training message that crosses the real grid."""

    def __init__(self, grid):
        self._grid, self.run, self.get_node_ids = grid, grid.run, grid.get_node_ids
        self.downloads, self.uploads, self.checksums = [], [], []

    def push_messages(self, messages):
        self.downloads += [count_bytes(each) for each in messages if each.metadata.message_type == "train"]
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids):
        replies = list(self._grid.pull_messages(message_ids))
        for reply in replies:
            if reply.has_content() and "metrics" in reply.content:
                self.uploads.append(count_bytes(reply))
                self.checksums.append(reply.content["metrics"]["checksum"])
        return replies


def count_bytes(message):
    return sum(record.count_bytes() for record in message.content.values())


@app.main()
def main(grid, context):
    directory, measured = Path(context.run_config["directory"]), MeasuredGrid(grid)

    def wait_for_restart(round_, _arrays):
        if round_ == 2:
            node_ids = set(grid.get_node_ids())
            (directory / "restart").touch()
            while set(grid.get_node_ids()) <= node_ids:
                time.sleep(0.2)

    weights = np.random.default_rng(0).standard_normal((400, 500), np.float32)
    arrays = ArrayRecord([weights, np.arange(512).reshape(16, 32)])
    with Client(context.run_config["daemon"]) as daemon:
        planned = PlannedGrid(measured, daemon, min_updates=4, frozen=())
        result = FedAvg(fraction_evaluate=0).start(planned, arrays, 3, 300, evaluate_fn=wait_for_restart)
    np.save(directory / "change.npy", result.arrays["0"].numpy() - weights)
    summary = {name: getattr(measured, name) for name in ("downloads", "uploads", "checksums")}
    (directory / "summary.json").write_text(json.dumps(summary))
