from zlib import crc32

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from airtakt.adapters.flower.client import PlannedClientApp

app = PlannedClientApp()


@app.train()
def train_model(message, context):
    weights, indices = message.content["arrays"].to_numpy_ndarrays()
    assert np.array_equal(indices.ravel(), np.arange(512))
    rng = np.random.default_rng(message.content["config"]["server-round"])
    trained = weights + np.float32(0.01) * rng.standard_normal(weights.shape, np.float32)
    metrics = MetricRecord({"num-examples": 1, "checksum": crc32(weights)})
    return Message(
        RecordDict({"arrays": ArrayRecord([trained, indices]), "metrics": metrics}), reply_to=message
    )
