"""Background traffic: offered against carried load, arrival statistics and priorities."""

import numpy as np
import pytest
from tests.support.twin import make_flat_cell_factory, make_plan

PEAK_BPS = (225_480 - 64) / 0.0005  # MCS 27, two layers, 106 PRBs, minus the header.


def make_camera_factory(**camera):
    return make_flat_cell_factory(
        70, background={"camera": {"count": 1} | camera}, training={"min_updates": 1, "model_bytes": 1e10}
    )


@pytest.mark.parametrize(("model", "tolerance"), [("constant", 0.001), ("video", 0.01), ("ftp3", 0.07)])
def test_an_underloaded_cell_carries_the_offered_load(model, tolerance):
    factory = make_camera_factory(model=model, uplink_bps=20e6, downlink_bps=50e6, file_bytes=5e4)
    cells = factory.run_idle(40).cells
    uplink, downlink = factory.measure_background()
    assert (uplink.name, uplink.group, uplink.direction) == ("camera-00", "camera", "uplink")
    for flow, expected_bps in ((uplink, 20e6), (downlink, 50e6)):
        assert flow.offered_bps == pytest.approx(expected_bps, rel=tolerance)
        assert flow.throughput_bps == pytest.approx(flow.offered_bps, rel=0.002)
    assert cells.used_prbs[cells.direction == 1].mean() / 106 == pytest.approx(50e6 / PEAK_BPS, rel=0.15)
    assert not cells.learning_prbs.any()


def test_an_overloaded_cell_carries_its_peak_rate_and_drops_the_rest():
    factory = make_camera_factory(downlink_bps=2 * PEAK_BPS, buffer_bytes=1e6)
    factory.run_idle(10)
    (flow,) = factory.measure_background()
    assert flow.throughput_bps == pytest.approx(PEAK_BPS, rel=0.01)
    bearer = factory.world.bearers[factory.world.sources.bearer[0]]
    assert bearer.offered_bytes - bearer.sent_bytes < 1.1e6


@pytest.mark.parametrize(("priority", "share"), [("high", 0.8), ("equal", 0.5), ("low", 0)])
def test_priority_decides_the_share_beside_a_saturating_learner(priority, share):
    factory = make_camera_factory(downlink_bps=0.8 * PEAK_BPS, priority=priority)
    factory.run_round(make_plan(factory))
    assert factory.measure_background()[0].throughput_bps / PEAK_BPS == pytest.approx(share, abs=0.01)


def sample_offered_bytes(factory, interval_s, count):
    totals = [0]
    for _ in range(count):
        factory.run_idle(interval_s)
        totals.append(factory.world.sources.offered_bytes[0])
    return np.diff(totals)


def test_file_arrivals_are_poisson_and_frame_sizes_follow_tr_38_838():
    files = sample_offered_bytes(make_camera_factory(model="ftp3", uplink_bps=8e6, file_bytes=1e4), 0.05, 600)
    assert [np.mean(files / 1e4), np.var(files / 1e4)] == pytest.approx([5, 5], rel=0.15)
    frames = sample_offered_bytes(
        make_camera_factory(model="video", uplink_bps=8e6, frame_rate_hz=50), 0.02, 600
    )
    assert frames.mean() == pytest.approx(2e4, rel=0.02)
    assert frames.std() / frames.mean() == pytest.approx(0.105, abs=0.01)


def test_arrivals_do_not_depend_on_the_plan():
    idle, training = (make_camera_factory(model="ftp3", downlink_bps=1e8) for _ in range(2))
    idle.run_idle(3)
    training.run_round(make_plan(training, timeout_s=3))
    assert idle.measure_background()[0].offered_bps == training.measure_background()[0].offered_bps
