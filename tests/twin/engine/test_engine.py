"""The slot loop against closed forms, conservation laws and its interpreted execution."""

import copy
import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from tests.support.twin import make_flat_cell_factory, make_paper_factory, make_plan

from airtakt_twin.engine import phy, slots
from airtakt_twin.engine.state import DOWNLINK, LEARNING, UPLINK, URLLC

SLOT_S = 0.0005
NETWORKS = {
    "shared": {},
    "sliced": {"carrier__urllc_slice": 0.25},
    "tdd": {"carrier__tdd_pattern": "DDSU", "cells__count": 6, "phy__p0_dbm": -70},
}


def run_transfer(factory):
    factory.run_idle(0.5)
    return factory.run_round(make_plan(factory))[0].transfers


@pytest.mark.parametrize(("pattern", "down", "up"), [("", 1, 1), ("DDDSU", 3 / 5, 1 / 5)])
def test_one_user_on_a_perfect_link_gets_the_peak_rate(pattern, down, up):
    transfers = run_transfer(make_flat_cell_factory(70, carrier={"tdd_pattern": pattern}))
    blocks = math.ceil(2e6 / (225_480 / 8 - 8))  # MCS 27, two layers, 106 PRBs, minus the header.
    assert transfers.download_s[0] == pytest.approx(
        (blocks / down + 1) * SLOT_S, abs=2 * SLOT_S if pattern else 1e-6
    )
    assert transfers.upload_s[0] == pytest.approx(
        (blocks / up + 3) * SLOT_S, abs=4 * SLOT_S if pattern else 1e-6
    )
    assert transfers.total_s[0] == pytest.approx(transfers.download_s[0] + 0.05 + transfers.upload_s[0])


@pytest.mark.parametrize("snr_db", [5, 12, 20])
def test_one_users_throughput_follows_shannon_with_the_coding_gap(snr_db):
    transfers = run_transfer(make_flat_cell_factory(snr_db, services={"learning": {"max_rank": 1}}))
    limit_bps = 144 * 106 / SLOT_S * math.log2(1 + 10 ** ((snr_db - 2 - 1.5) / 10))
    assert 0.8 < 8 * 2e6 / transfers.download_s[0] / limit_bps < 1


def test_the_outer_loop_holds_the_target_error_rate():
    factory = make_flat_cell_factory(12, training={"min_updates": 1, "model_bytes": 1e9})
    radio = factory.run_round(make_plan(factory))[0].radio
    failed, sent = radio.block_errors.sum(), radio.blocks.sum()
    assert failed / (sent - failed) == pytest.approx(0.1, abs=0.005)


def test_proportional_fair_shares_the_band_equally_between_unequal_links():
    learners, training = {"learner": {"count": 3}}, {"min_updates": 1, "model_bytes": 1e9}
    factory = make_flat_cell_factory([8, 18, 30], learners=learners, training=training)
    radio = factory.run_round(make_plan(factory, range(3), timeout_s=2))[0].radio
    prbs = np.bincount(radio.device, radio.prbs) / 10
    assert prbs == pytest.approx(106 / 3, rel=0.1)
    assert prbs.sum() == pytest.approx(106)


def measure_robot_delays(snr_db, **robot):
    urllc = {"robot": {"count": 1, "phases": "aligned"} | robot}
    packets = make_flat_cell_factory(snr_db, urllc=urllc).run_idle(6).packets
    return [packets.delay_s[packets.direction == link] / SLOT_S for link in (UPLINK, DOWNLINK)]


def test_packet_delay_is_grant_plus_transmission_plus_decoding():
    uplink, downlink = measure_robot_delays(60)
    assert uplink[5:] == pytest.approx(2 + 1 + 1)
    assert downlink[5:] == pytest.approx(1 + 1)


def test_a_long_packet_is_segmented_and_an_expired_packet_is_dropped():
    _, downlink = measure_robot_delays(70, downlink_bytes=50_000)
    assert downlink[5:] == pytest.approx(3 + 1)  # 21,000 bytes a slot at MCS 28.
    assert np.isnan(measure_robot_delays(70, downlink_bytes=500_000)[1]).all()


@pytest.mark.parametrize(("deficit_db", "slots_taken"), [(-3, 2), (0.5, 6), (6, np.nan)])
def test_harq_combines_attempts_a_round_trip_apart_up_to_its_limit(deficit_db, slots_taken):
    # MCS 0 has 50 % BLER at the Shannon limit plus 1.3 dB coding gap and 2 dB receiver loss.
    _, downlink = measure_robot_delays(10 * math.log10(2 ** (240 / 1024) - 1) + 3.3 - deficit_db)
    assert np.isclose(downlink[5:], slots_taken, equal_nan=True).mean() > 0.8


@pytest.mark.parametrize("network", NETWORKS)
def test_bytes_and_packets_are_conserved(network):
    low_attempt_limits = {
        "services__learning__uplink_attempts": 1,
        "services__learning__downlink_attempts": 2,
    }
    factory = make_paper_factory(
        **NETWORKS[network], **low_attempt_limits, mac__rlc_attempts=2, training__model_bytes=300_001
    )
    batches = [factory.run_round(make_plan(factory))[0], factory.run_idle(9)]
    assert factory.world.bearers.reestablished_tick.any()
    received = sum(
        np.bincount(2 * radio.device + radio.direction, radio.throughput_bps * radio.interval_s / 8, 120)
        for radio in (batch.radio for batch in batches)
    )
    assert received[20:] == pytest.approx([300_001] * 30 + [0] * 70, rel=1e-6)

    for flow in range(20):
        rows = [b.packets.take(2 * b.packets.device + b.packets.direction == flow) for b in batches]
        packets = rows[0].join(rows)
        assert (packets.sequence == np.arange(len(packets))).all()
        assert np.diff(packets.sent_s) == pytest.approx(0.006)
        assert 0 <= batches[-1].complete_until_s - packets.sent_s[-1] < 0.006
        # The RAN's reports end up to 0.2 s earlier, and count the segments of lost packets too.
        packet_count = received[flow] / (8 + (64, 80)[flow % 2])
        assert packet_count == pytest.approx(np.isfinite(packets.delay_s).sum(), abs=40)


@pytest.fixture(scope="module", params=NETWORKS)
def traced_run(request):
    """Run 150 loaded slots interpreted, tracing all transport blocks, and the same slots compiled."""
    factory = make_paper_factory(**NETWORKS[request.param], training__model_bytes=4e5)
    factory.run_round(make_plan(factory, range(30), min_updates=3))
    interpreted, compiled = copy.deepcopy(factory.world), copy.deepcopy(factory.world)
    for world in interpreted, compiled:
        world.network.pending_updates, world.network.report_tick = 99, world.network.tick + 100
    end_tick, active_blocks, measure_attempt_sinr = (
        int(interpreted.network[0].tick) + 150,
        defaultdict(list),
        slots.measure_attempt_sinr,
    )
    slots.run_slots(compiled, np.random.default_rng(0), end_tick)

    def trace_reception(world, index, direction, active_count):
        receptions = phy.compute_subband_sinr(
            world, index, phy.compute_interference_w(world, index, direction, active_count)
        )
        active_blocks[int(world.network[0].tick), direction].append(
            (world.active_blocks[index].copy(), *receptions)
        )
        measure_attempt_sinr(world, index, direction, active_count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "measure_attempt_sinr", trace_reception)
        slots.run_slots.py_func(interpreted, np.random.default_rng(0), end_tick)
    return factory, interpreted, compiled, active_blocks


def get_service(world, block):
    return world.queues[world.bearers[block.bearer].queue].service


def get_carrier_prbs(factory, block):
    """Map a block's cell-relative PRB range to carrier PRB indices."""
    edges, starts = factory.channel.sub_band_edges, factory.world.starts_prb[block.cell]
    order = np.concatenate([np.arange(edges[band], edges[band + 1]) for band in np.argsort(starts)])
    return order[int(block.first_prb) : int(block.end_prb)]


def test_compiled_equals_interpreted(traced_run):
    _, interpreted, compiled, _ = traced_run
    for table in ("network", "queues", "bearers", "learners", "packets", "counters"):
        actual, expected = getattr(interpreted, table), getattr(compiled, table)
        for field in actual.dtype.names:
            if actual[field].dtype.kind == "f":
                np.testing.assert_allclose(
                    actual[field], expected[field], rtol=1e-5, atol=1e-3, err_msg=field
                )
            else:
                np.testing.assert_array_equal(actual[field], expected[field], err_msg=field)


def test_prb_allocations_are_disjoint_and_urllc_has_priority(traced_run):
    factory, world, _, active_blocks = traced_run
    carrier, seen = factory.scenario.carrier, set()
    for (slot, direction), receptions in active_blocks.items():
        assert (carrier.tdd_pattern or "F")[slot % (len(carrier.tdd_pattern) or 1)] in ("F", "UD"[direction])
        for _, cell_blocks in itertools.groupby(
            (block for block, *_ in receptions), lambda block: block.cell
        ):
            blocks = list(cell_blocks)
            allocated = np.concatenate([get_carrier_prbs(factory, block) for block in blocks])
            assert len(set(allocated)) == sum(block.end_prb - block.first_prb for block in blocks)
            assert len({block.device_index for block in blocks}) == len(blocks)
            services = [get_service(world, block) for block in blocks]
            assert services == sorted(services)
            for block, service in zip(blocks, services, strict=True):
                seen.add((service, direction, block.attempts > 0))
                if carrier.urllc_slice:
                    assert ((get_carrier_prbs(factory, block) < 26) == (service == URLLC)).all()
    assert seen >= {
        *itertools.product((URLLC, LEARNING), (UPLINK, DOWNLINK), [False]),
        (LEARNING, UPLINK, True),
    }


def test_transmit_power_stays_within_the_limit(traced_run):
    for (_, direction), receptions in traced_run[-1].items():
        powers_w = defaultdict(float)
        for block, *_ in receptions:
            powers_w[block.cell if direction else block.device_index] += block.power_w * (
                block.end_prb - block.first_prb
            )
        assert max(powers_w.values()) <= (0.2, 0.5)[direction] * (1 + 1e-6)


def test_sinr_matches_the_interference_transmitted_in_the_slot(traced_run):
    factory, world, _, active_blocks = traced_run
    channel, interfered_count = factory.channel, 0

    def compute_received_w(sent, at_device, cell):
        """Return the received power per carrier PRB."""
        powers_w, faded = np.zeros(106), [*channel.strongest[at_device.device_index]]
        powers_w[get_carrier_prbs(factory, sent)] = (
            sent.power_w * channel.gain_lin[at_device.device_index, cell]
        )
        fading = world.fading[at_device.fading_row + faded.index(cell)] if cell in faded else np.ones(16)
        return powers_w * np.repeat(fading, np.diff(channel.sub_band_edges))

    for (_, direction), receptions in [*active_blocks.items()][:60]:
        noise_w = 10 ** ((-174 + (5, 9)[direction] - 30) / 10) * 360e3
        for block, shares, single_lin, layer_lin in receptions:
            signal_w, others_w = compute_received_w(block, block, block.cell), np.zeros(106)
            for other, *_ in receptions:
                if other.cell != block.cell:
                    link = (other, block.cell) if direction == UPLINK else (block, other.cell)
                    others_w += compute_received_w(other, *link) * (signal_w > 0)
            bands = channel.sub_band_edges[:-1]
            prbs, signal_w, others_w = (
                np.add.reduceat(x, bands) for x in (1.0 * (signal_w > 0), signal_w, others_w)
            )
            used, interfered_count = prbs > 0, interfered_count + others_w.any()
            assert shares == pytest.approx(prbs / prbs.sum())
            expected = 2 * signal_w[used] / (others_w + prbs * noise_w)[used]
            assert single_lin[used] == pytest.approx(expected, rel=1e-4)
            assert (layer_lin[used] <= expected / 2 * (1 + 1e-4)).all()
    assert interfered_count > 50
