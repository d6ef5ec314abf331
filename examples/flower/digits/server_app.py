import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from airtakt.adapters.flower.server import PlannedGrid
from airtakt.wire.client import Client
from digits import model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    data_directory = Path(str(config["data-directory"]))
    test = dict(np.load(data_directory / "test.npz"))

    accuracy = {}  # By the number of rounds run. A round with too few idle nodes is skipped.

    def evaluate_model(_round: int, arrays: ArrayRecord) -> MetricRecord:
        accuracy[len(planned.rounds)] = value = model.compute_accuracy(*arrays.to_numpy_ndarrays(), **test)
        return MetricRecord({"accuracy": value})

    strategy = FedAvg(fraction_evaluate=0.0, min_available_nodes=int(config["min-updates"]))
    initial_arrays = ArrayRecord([np.zeros((model.PIXELS, model.CLASSES), np.float32)])
    with Client(str(config["daemon"])) as daemon:
        planned = PlannedGrid(grid, daemon, min_updates=int(config["min-updates"]))
        strategy.start(
            planned,
            initial_arrays,
            int(config["rounds"]),
            float(config["timeout-s"]),
            evaluate_fn=evaluate_model,
        )

    summary = {
        "accuracy": list(accuracy.values()),
        "rounds": [{"plan": asdict(plan), "outcome": asdict(outcome)} for plan, outcome in planned.rounds],
    }
    (data_directory / "rounds.json").write_text(json.dumps(summary))
