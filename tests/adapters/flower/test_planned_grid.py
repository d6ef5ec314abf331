import re
import socket
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as strategies

from airtakt.adapters.flower.client import PlannedClientApp
from airtakt.adapters.flower.payload import HANDSHAKE_TYPE, compute_size_bytes, pack_content, unpack_content
from airtakt.adapters.flower.server import PlannedGrid
from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding, Device, Role
from airtakt.daemon.process import DaemonProcess
from airtakt.wire.address import DEFAULT_ADDRESS
from airtakt.wire.client import Client

MANUAL = Path(__file__).parents[3] / "docs/flower.md"
OPTIMUM = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
SITES = """
[sites.default]
[sites.spares]
policy = "random:4"
[sites.paced]
rules.min_pause_s = 0.5
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    config = tmp_path_factory.mktemp("daemon") / "daemon.toml"
    config.write_text(SITES)
    with DaemonProcess(config) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.create_client() as client:
        yield client
        client.update_inventory(remove=[device.name for device in client.devices()])


def make_app(app=None, step=0.5):
    """Return an app whose training moves the weights by `step` of the distance to `OPTIMUM`."""
    app = app or PlannedClientApp()

    @app.train()
    def train_model(message, context):
        assert set(message.content) == {"arrays", "config"}
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        metrics = MetricRecord({"num-examples": 10, "train_loss": float(np.mean((OPTIMUM - weights) ** 2))})
        arrays = ArrayRecord([weights + step * (OPTIMUM - weights)])
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate_model(message, context):
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    return app


def run_strategy(planned, strategy=None, rounds=3, timeout_s=5):
    """Train, and return the distance to `OPTIMUM` relative to the initial distance."""
    strategy = strategy or strategies.FedAvg()
    result = strategy.start(planned, ArrayRecord([np.zeros_like(OPTIMUM)]), rounds, timeout_s)
    (weights,) = result.arrays.to_numpy_ndarrays() or [np.zeros_like(OPTIMUM)]
    return np.linalg.norm(weights - OPTIMUM) / np.linalg.norm(OPTIMUM)


def filter_by_type(messages, message_type):
    return [message for message in messages if message.metadata.message_type == message_type]


@pytest.mark.parametrize("app_options", [{}, {"delta": False}])
def test_training_follows_the_closed_form_in_a_quarter_of_the_bytes(app_options, grid, client, daemon):
    nodes = [grid.add(make_app(PlannedClientApp(**app_options)), name) for name in "abcd"]
    rows_before = daemon.get_metric("airtakt_source_rows_total", site="default", source="flower") or 0
    planned = PlannedGrid(grid, client, min_updates=3, frozen=())
    assert run_strategy(planned) == pytest.approx(0.5**3, rel=0.1)

    messages = [message for node in nodes for message in node.received + node.replied]
    assert len(filter_by_type(messages, "train")) == 2 * 3 * 3
    assert len(filter_by_type(messages, "evaluate")) == 2 * 3 * 4
    assert all(compute_size_bytes(message.content) < 0.26 * OPTIMUM.nbytes for message in messages)
    assert len(planned.rounds) == 3
    first = planned.rounds[0][1]
    assert first.loss == pytest.approx(dict.fromkeys(first.counted, np.mean(OPTIMUM**2)))
    assert first.samples == dict.fromkeys(first.counted, 10)
    assert daemon.get_metric("airtakt_source_rows_total", site="default", source="flower") == rows_before + 9
    assert [source.state for source in client.status().sites[0].sources] == ["ended"]


@pytest.mark.parametrize("min_updates", [1, 3])
def test_delta_codec_converges_to_float32_precision(min_updates, grid, client):
    for name in "abc":
        grid.add(make_app(step=1), name)
    assert run_strategy(PlannedGrid(grid, client, min_updates=min_updates), rounds=25) < 1e-5


def test_node_that_lost_its_model_gets_a_full_transfer_in_the_same_round(grid, client):
    nodes = [grid.add(make_app(), name) for name in "ab"]
    planned = PlannedGrid(grid, client, min_updates=2)
    strategy = strategies.FedAvg(fraction_evaluate=0)
    arrays = ArrayRecord([np.zeros_like(OPTIMUM)])
    result = strategy.start(planned, arrays, 3, 5, evaluate_fn=lambda *_: nodes[0].state.clear())
    assert [len(filter_by_type(node.received, "train")) for node in nodes] == [5, 3]
    assert np.linalg.norm(result.arrays["0"].numpy() - OPTIMUM) / np.linalg.norm(OPTIMUM) < 0.14


@pytest.mark.parametrize("app_options", [{}, {"delta": False}])
def test_integral_and_untrained_arrays_arrive_exactly(app_options, grid, client):
    constants = {
        "indices": np.random.default_rng(0).permutation(512).reshape(16, 32),
        "backbone.weight": OPTIMUM,
        "table": np.arange(512, dtype=np.float32).reshape(16, 32),
    }
    seen, app = [], PlannedClientApp(**app_options)

    @app.train()
    def train_model(message, context):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        seen.append(arrays)
        changes = {
            "head.weight": (arrays["head.weight"] + OPTIMUM) / 2,
            "count": np.asarray(arrays["count"] + 1),
        }
        record = make_content(**arrays | changes)["arrays"]
        metrics = MetricRecord({"num-examples": message.metadata.dst_node_id % 7 + 1})
        return Message(RecordDict({"weights": record, "metrics": metrics}), reply_to=message)

    for name in "abc":
        grid.add(app, name)
    initial = make_content(**constants, **{"head.weight": -OPTIMUM, "count": np.array(0)})["arrays"]
    strategies.FedAvg(fraction_evaluate=0).start(PlannedGrid(grid, client, min_updates=3), initial, 6, 5)
    assert [arrays["count"].item() for arrays in seen] == sorted(3 * list(range(6)))
    for arrays in seen:
        for name, expected in constants.items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)
    assert 0 < np.abs(seen[-1]["head.weight"] - OPTIMUM * (1 - 2 * 0.5**5)).max() < 0.3


def test_personalized_models_use_fixed_widths(grid, client):
    nodes = [grid.add(make_app(step=0), name) for name in "ab"]
    messages = [
        Message(
            RecordDict({"arrays": ArrayRecord([node_id * OPTIMUM]), "config": ConfigRecord()}),
            node_id,
            "train",
        )
        for node_id in grid.nodes
    ]
    planned = PlannedGrid(grid, client, min_updates=2, frozen=())
    for reply in planned.send_and_receive(messages, timeout=5):
        assert np.array_equal(reply.content["arrays"]["0"].numpy(), reply.metadata.src_node_id * OPTIMUM)
    assert all(compute_size_bytes(node.received[-1].content) < 0.26 * OPTIMUM.nbytes for node in nodes)


def create_strategy(name):
    strategy_type = getattr(strategies, name)
    if name.endswith("FixedClipping"):
        return strategy_type(strategies.FedAvg(), 0.001, 100.0, 3)
    if name.endswith("AdaptiveClipping"):
        return strategy_type(strategies.FedAvg(), 0.001, 3)
    return strategy_type(**{"client_learning_rate": 1.0} if name == "QFedAvg" else {})


@pytest.mark.parametrize("name", sorted(set(strategies.__all__) - {"Result", "Strategy"}))
def test_every_stock_strategy_survives_a_failed_round(name, grid, client):
    for node_name in "abc":
        grid.add(make_app(), node_name, training_s=1e9)
    planned = PlannedGrid(grid, client, min_updates=1 if name == "FedXgbCyclic" else 3)
    assert run_strategy(planned, create_strategy(name), rounds=1, timeout_s=0.2) == 1
    assert planned.rounds[0][1].timed_out


def test_privacy_noise_must_match_min_updates(grid, client):
    nodes = [grid.add(make_app(), name) for name in "abc"]
    with pytest.raises(InputError, match=r"num_sampled_clients=3.*min_updates=2"):
        run_strategy(
            PlannedGrid(grid, client, min_updates=2),
            create_strategy("DifferentialPrivacyServerSideFixedClipping"),
        )
    assert not any(node.received for node in nodes)


def test_updates_clipped_on_the_nodes_are_not_quantized(grid, client):
    for name in "abc":
        grid.add(make_app(), name)
    planned = PlannedGrid(grid, client, min_updates=3)
    run_strategy(planned, create_strategy("DifferentialPrivacyClientSideFixedClipping"), rounds=1)
    assert planned.rounds[0][0].get_transfer_bits() == ((32,) * 3,) * 2


@pytest.mark.parametrize(
    "strategy",
    [
        strategies.FedAdam(eta=0.3),
        strategies.FedAvgM(),
        strategies.FedMedian(),
        strategies.FedProx(proximal_mu=0.1),
        strategies.FedTrimmedAvg(),
        strategies.Krum(),
        strategies.QFedAvg(client_learning_rate=1.0, q=0.0),
        strategies.DifferentialPrivacyServerSideFixedClipping(strategies.FedAvg(), 0.001, 100.0, 3),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_stock_strategies_converge(strategy, grid, client, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # QFedAvg calls it for each array, which takes seconds here.
    for name in "abcde":
        grid.add(make_app(), name)
    assert run_strategy(PlannedGrid(grid, client, min_updates=3), strategy) < 0.6


def test_first_n_replies_count_and_straggler_is_skipped_until_it_replies(grid, daemon):
    slow = grid.add(make_app(step=-100), "slow", training_s=4.0)
    for name, training_s in (("third", 0.9), ("first", 0.0), ("second", 0.4)):
        grid.add(make_app(), name, training_s)
    with daemon.create_client("spares") as client:
        planned = PlannedGrid(grid, client, min_updates=3)
        assert run_strategy(planned, rounds=2) == pytest.approx(0.25, rel=0.05)
        assert [len(plan.devices) for plan, _ in planned.rounds] == [4, 3]
        assert {outcome.counted for _, outcome in planned.rounds} == {("first", "second", "third")}
        assert not filter_by_type(slow.received, "evaluate")
        run_strategy(planned, rounds=10)
    assert len(filter_by_type(slow.received, "train")) >= 2


def test_unresponsive_node_times_out_one_round(grid, client, caplog):
    grid.add(make_app(), "a", training_s=1e9)
    for name in "bcd":
        grid.add(make_app(), name)
    planned = PlannedGrid(grid, client, min_updates=3)
    assert run_strategy(planned, timeout_s=0.2) == pytest.approx(0.25, rel=0.05)
    assert [outcome.timed_out for _, outcome in planned.rounds] == [True, False, False]
    assert "2 of 3 updates arrived" in caplog.text


def test_a_diverged_node_does_not_reach_the_model(grid, client, caplog):
    grid.add(make_app(step=np.nan), "a")
    for name in "bcd":
        grid.add(make_app(), name)
    assert run_strategy(PlannedGrid(grid, client, min_updates=3)) == pytest.approx(0.25, rel=0.05)
    assert "no update from a: tensor '0/0' contains NaN" in caplog.text


def test_node_without_bit_widths_gets_32_bits(grid, client):
    plain = grid.add(make_app(ClientApp()))
    grid.add(make_app(PlannedClientApp(bit_widths=())), "exact")
    grid.add(make_app(PlannedClientApp(bit_widths=[16])), "wide")
    planned = PlannedGrid(grid, client, min_updates=3)
    assert run_strategy(planned, rounds=1) == pytest.approx(0.5, rel=1e-3)
    ((plan, _),) = planned.rounds
    assert dict(zip(plan.devices, plan.upload_bits, strict=True)) == {
        "flower-node-100": 32,
        "exact": 32,
        "wide": 16,
    }
    assert set(filter_by_type(plain.received, "train")[0].content) == {"arrays", "config"}


def test_a_restarted_node_keeps_its_name_and_its_binding(grid, client):
    bound = Device(name="a", role=Role.LEARNER, bindings=(Binding(label="rnti:1:0x4601"),))
    client.update_inventory([bound, Device(name="c", role=Role.SENSOR)])
    old, _, sensor = (grid.add(make_app(), name) for name in "abc")
    planned = PlannedGrid(grid, client, min_updates=2)
    run_strategy(planned, rounds=1)
    new = grid.add(make_app(), "a")
    run_strategy(planned, rounds=2)
    assert [len(filter_by_type(node.received, "train")) for node in (old, new, sensor)] == [1, 2, 0]
    assert bound in client.devices()


def test_non_learner_does_not_replace_busy_learner(grid, client, caplog):
    client.update_inventory([Device(name="c", role=Role.SENSOR)])
    grid.add(make_app(), "a", training_s=1e9)
    for name in "bc":
        grid.add(make_app(), name)
    run_strategy(PlannedGrid(grid, client, min_updates=2), rounds=2, timeout_s=0.1)
    assert "it needs 2 idle learners and has 1" in caplog.text


def test_training_and_evaluation_each_wait_for_the_planned_pause(grid, daemon):
    nodes = [grid.add(make_app(), name) for name in "ab"]
    with daemon.create_client("paced") as client:
        assert run_strategy(PlannedGrid(grid, client, min_updates=2), rounds=1) == pytest.approx(
            0.5, rel=0.05
        )
    # The daemon measures a pause on the real clock.
    created_s = [message.metadata.created_at for message in nodes[0].received]
    assert len(created_s) == 3
    assert np.diff(created_s).min() > 0.45


@pytest.mark.parametrize(("installing_s", "names"), [(30, "abc"), (1e9, "bc")])
def test_handshake_timeout_is_independent_of_round_timeout(installing_s, names, grid, client):
    grid.add(make_app(), "a", installing_s=installing_s)
    for name in "bc":
        grid.add(make_app(), name, installing_s=20)
    planned = PlannedGrid(grid, client, min_updates=len(names))
    run_strategy(planned, rounds=2, timeout_s=5)
    assert [sorted(outcome.counted) for _, outcome in planned.rounds] == [list(names)] * 2
    assert grid.now_s == pytest.approx(min(installing_s, 60), abs=0.3)


@pytest.mark.usefixtures("client")
def test_the_manuals_snippets_train(grid, daemon):
    server, node = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    for number in range(16):
        exec(node, names := {})
        grid.add(make_app(names["app"]), f"node-{number}")
    names = {"grid": grid, "FedAvg": strategies.FedAvg, "arrays": ArrayRecord([np.zeros_like(OPTIMUM)])}
    exec(server.replace(DEFAULT_ADDRESS, daemon.address).replace("rounds=100", "rounds=2"), names)
    assert names["result"].arrays["0"].numpy() == pytest.approx(0.75 * OPTIMUM, abs=0.2)


@pytest.fixture
def unreachable_client():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{closed_socket.getsockname()[1]}", retry_for_s=0) as client:
            yield client


def test_no_round_starts_without_the_daemon(grid, unreachable_client, caplog):
    nodes = [grid.add(make_app(), name) for name in "abc"]
    assert run_strategy(PlannedGrid(grid, unreachable_client, min_updates=2), rounds=1, timeout_s=5) == 1
    assert {message.metadata.message_type for node in nodes for message in node.received} == {HANDSHAKE_TYPE}
    assert grid.now_s >= 5
    assert "waiting up to 5 s for the daemon" in caplog.text


def test_round_starts_when_the_daemon_returns(grid, client, unreachable_client, monkeypatch):
    for name in "ab":
        grid.add(make_app(), name)
    list_devices = client.devices
    monkeypatch.setattr(
        client, "devices", lambda: unreachable_client.devices() if grid.now_s < 20 else list_devices()
    )
    assert run_strategy(PlannedGrid(grid, client, min_updates=2), rounds=1, timeout_s=60) == pytest.approx(
        0.5, rel=0.05
    )
    assert 20 <= grid.now_s < 22


def test_unguarded_training_continues_without_the_daemon(grid, unreachable_client, caplog):
    for name in "abcdef":
        grid.add(make_app(), name)
    planned = PlannedGrid(grid, unreachable_client, min_updates=2, train_unguarded=True)
    assert run_strategy(planned, rounds=8) < 0.01
    assert {plan.fallback for plan, _ in planned.rounds} == {"daemon_unreachable"}
    assert len({frozenset(plan.devices) for plan, _ in planned.rounds}) > 1
    assert "choosing at random" in caplog.text


def make_content(**arrays):
    return RecordDict({"arrays": ArrayRecord({name: Array(values) for name, values in arrays.items()})})


def test_only_large_float_arrays_are_rounded():
    arrays = {
        "small": OPTIMUM[:4],
        "variances": OPTIMUM.ravel() ** 2,
        "scales": OPTIMUM.reshape(1, -1, 1, 1),
        "flat": np.tile(OPTIMUM.ravel(), 10),
        "steps": np.arange(1000),
        "half": OPTIMUM.astype(np.float16),
        "count": np.array(3),
    }
    restored = unpack_content(pack_content(make_content(**arrays), 8, np.random.default_rng(0)))["arrays"]
    for name, values in arrays.items():
        assert (restored[name].numpy().dtype, restored[name].numpy().shape) == (values.dtype, values.shape)
        assert np.array_equal(restored[name].numpy(), values) == (name not in ("half", "flat"))


def test_download_quantization_error_does_not_accumulate():
    rng, model = np.random.default_rng(0), make_content(frozen=OPTIMUM, gradient=OPTIMUM)
    received = unpack_content(pack_content(model, 2, rng))
    reply = make_content(frozen=received["arrays"]["frozen"].numpy(), gradient=OPTIMUM / 1000)
    restored = unpack_content(pack_content(reply, 8, rng, received), model)["arrays"]
    assert np.array_equal(restored["frozen"].numpy(), OPTIMUM)
    assert np.abs(restored["gradient"].numpy() - OPTIMUM / 1000).max() < 1e-4


@pytest.mark.parametrize("masked_value", [-np.inf, np.finfo(np.float32).min])
def test_attention_mask_round_trips_exactly(masked_value):
    rng, mask = np.random.default_rng(0), np.triu(np.full((32, 32), masked_value, np.float32), 1)
    model = make_content(mask=mask)
    received = unpack_content(pack_content(model, 8, rng))
    assert np.array_equal(
        unpack_content(pack_content(received, 4, rng, received), model)["arrays"]["mask"].numpy(), mask
    )


def test_truncated_array_is_rejected():
    packed = pack_content(make_content(weights=OPTIMUM), 8, np.random.default_rng(0))
    packed["arrays"]["weights"].data = packed["arrays"]["weights"].data[:-1]
    with pytest.raises(InputError, match="truncated"):
        unpack_content(packed)
