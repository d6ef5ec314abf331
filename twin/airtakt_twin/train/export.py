"""ONNX export of an actor, with metadata, verified against torch."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from airtakt.core.features.observation import Observation, Schema
from airtakt.core.features.set_state import SET_SCHEMA
from airtakt.policy.onnx import FORMAT_VERSION, METADATA_KEY, OUTPUTS, OnnxPolicy
from airtakt_twin.train.networks import Actor, ObservationBatch, sum_groups
from airtakt_twin.train.stored_weights import extend_weights, map_stored_names, restore_weights

OPSET = 18
TOLERANCE = 1e-3
INPUT_NAMES = ["features", "cell"]
WEIGHT_PREFIX = "actor."
"""`INPUT_NAMES` and `WEIGHT_PREFIX` are part of the policy file format."""


class _SumRows(torch.autograd.Function):
    """`sum_groups` of a matrix as one `ScatterND` node. The exporter's own form has about 20 nodes."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Tensor) -> Tensor:
        """Return one sum for each index up to the largest in `group`."""
        return sum_groups(values, group, int(group.max()) + 1)

    @staticmethod
    def symbolic(graph: Any, values: Any, group: Any) -> Any:
        """Add the nodes of `forward` to `graph`."""
        one = graph.op("Constant", value_t=torch.tensor([1]))
        group_count = graph.op("Add", graph.op("ReduceMax", group), one)
        shape = graph.op("Concat", group_count, graph.op("Shape", values, start_i=1), axis_i=0)
        zeros, indices = graph.op("ConstantOfShape", shape), graph.op("Unsqueeze", group, one)
        return graph.op("ScatterND", zeros, indices, values, reduction_s="add")


class _SingleObservation(ObservationBatch):
    """A batch of one observation, whose averages need few nodes. Inference time is mostly per node."""

    def average_rows(self, values: Tensor) -> Tensor:
        """Return for each cell the mean of its rows. An appended column of ones counts them."""
        padded = nn.functional.pad(values, (0, 1), value=1.0)
        sums = _SumRows.apply(padded, self.cell)  # type: ignore[no-untyped-call]
        totals, counts = sums.split([int(values.shape[1]), 1], dim=1)
        means: Tensor = totals / counts.clamp(min=1)
        return means

    def average_cells(self, values: Tensor) -> Tensor:
        """Return for each cell the mean over all cells."""
        return values.mean(0, keepdim=True).expand_as(values)


class _SingleObservationActor(nn.Module):
    """Wraps an actor in the single-observation interface that the daemon calls."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, features: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flattened pre-tanh mean and the log standard deviation."""
        rows, unused = features[None] if features.dim() == 1 else features, torch.zeros(0)
        mean, log_std = self.actor(_SingleObservation(rows, unused, cell, unused, unused))
        return mean.reshape(-1), log_std.reshape(-1)


def export_policy(
    actor: Actor, schema: Schema, examples: Sequence[Observation], extra_metadata: Mapping[str, Any]
) -> OnnxPolicy:
    """Export `actor` with `extra_metadata`. Raises `RuntimeError` if ONNX and torch differ on `examples`."""
    features, cell = examples[0].features, examples[0].cell
    axes = {"cell": {0: "learners"}} | ({"features": {0: "learners"}} if features.ndim == 2 else {})
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes 30 ms where the newer one takes seconds, and rollouts need many exports.
        # Constant folding is disabled to preserve the weight names that `load_weights` reads.
        torch.onnx.export(
            _SingleObservationActor(actor),
            (torch.from_numpy(features), torch.from_numpy(cell)),
            file,  # type: ignore[arg-type]
            input_names=INPUT_NAMES,
            output_names=OUTPUTS,
            dynamic_axes=axes,
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    _rename_weights(model.graph, actor)
    metadata = {
        "format": FORMAT_VERSION,
        "schema": schema.name,
        "fingerprint": schema.fingerprint,
        "scaling": json.loads(schema.scaling),
        **extra_metadata,
    }
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    policy = OnnxPolicy(model.SerializeToString())
    _verify_export(actor, policy, examples)
    return policy


def _rename_weights(graph: onnx.GraphProto, actor: Actor) -> None:
    """Replace the exporter's attribute-derived weight names with the stored names."""
    names = {f"actor.{name}": WEIGHT_PREFIX + stored for name, stored in map_stored_names(actor).items()}
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def load_weights(actor: Actor, policy: OnnxPolicy) -> None:
    """Load the weights of `policy` into `actor`. Raises `RuntimeError` if names or shapes differ."""
    weights = {
        tensor.name.removeprefix(WEIGHT_PREFIX): torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in onnx.load_from_string(policy.model).graph.initializer
    }
    if policy.schema is SET_SCHEMA:
        weights = extend_weights(weights, actor)
    restore_weights(actor, weights)


@torch.no_grad()
def _verify_export(actor: Actor, policy: OnnxPolicy, examples: Sequence[Observation]) -> None:
    in_torch = actor(ObservationBatch.from_observations(examples, [1] * len(examples)))[0].flatten().numpy()
    in_onnx = np.concatenate([policy.run(example)[0] for example in examples])
    if not np.allclose(in_onnx, in_torch, rtol=TOLERANCE, atol=TOLERANCE):
        raise RuntimeError(f"ONNX and torch differ by up to {np.abs(in_onnx - in_torch).max():.3g}")
