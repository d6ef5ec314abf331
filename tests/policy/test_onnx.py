import json

import numpy as np
import onnx
import pytest
import torch

from airtakt.core.errors import InputError
from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation
from airtakt.core.selection import select_devices
from airtakt.policy.catalog import load_shipped_policy
from airtakt.policy.onnx import OnnxPolicy
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.export import load_weights
from airtakt_twin.train.networks import ObservationBatch


@pytest.fixture
def model():
    return onnx.load_from_string(load_shipped_policy("sac").model)


def test_onnx_and_torch_selections_match_on_10_000_states():
    rng, policy = np.random.default_rng(0), load_shipped_policy("sac")
    states = [
        Observation(
            rng.standard_normal((size, len(EXTENDED_SET_SCHEMA.columns)), np.float32),
            rng.permutation(size) % rng.integers(1, 5),
        )
        for size in rng.integers(4, 60, 10_000)
    ]
    for number, state in enumerate(states):
        state.features[:, EXTENDED_SET_SCHEMA.columns["opening"][0]] = number % 50 == 0
    actor = AGENT_CONFIGS["set"].build_agent(states[0]).actor
    load_weights(actor, policy)
    with torch.no_grad():
        means = actor(ObservationBatch.from_observations(states, [1] * len(states)))[0][:, 0].split(
            [len(state.cell) for state in states]
        )
    for state, torch_mean in zip(states, means, strict=True):
        n = len(state.cell) // 3
        assert set(select_devices(policy.run(state)[0], n)) == set(select_devices(torch_mean.numpy(), n))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "0123"}, "feature schema .*set 0123"),
        ({"format": 2}, "policy format 2"),
        (None, "no airtakt metadata"),
    ],
)
def test_incompatible_metadata_is_rejected(model, change, message):
    onnx.helper.set_model_props(
        model, {"airtakt": json.dumps(load_shipped_policy("sac").metadata | change)} if change else {}
    )
    with pytest.raises(InputError, match=message):
        OnnxPolicy(model.SerializeToString())


def test_nan_outputs_are_rejected(model):
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "actor.head.bias")
    bias.raw_data = np.full(1, np.nan, np.float32).tobytes()
    with pytest.raises(InputError, match="NaN"):
        OnnxPolicy(model.SerializeToString())


def test_external_tensors_are_rejected_even_if_their_file_exists(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "split.onnx", save_as_external_data=True, location="weights.bin")
    with pytest.raises(InputError, match="external tensors"):
        OnnxPolicy.from_file(tmp_path / "split.onnx")


@pytest.mark.parametrize("length", [0, 1000])
def test_truncated_file_is_rejected(length):
    with pytest.raises(InputError, match="not a usable ONNX model"):
        OnnxPolicy(load_shipped_policy("sac").model[:length])
