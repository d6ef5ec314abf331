import time

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict

from airtakt.adapters.flower.client import PlannedClientApp
from digits import model

app = PlannedClientApp()  # Instead of ClientApp().


@app.train()
def train_model(message: Message, context: Context) -> Message:
    data = np.load(str(context.node_config["data"]))
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights, loss = model.train_weights(weights, data["images"], data["labels"])
    time.sleep(float(context.node_config.get("slow-s", 0)))
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(data["labels"])})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=message)
