"""Reported downtime equals a per-packet oracle's, whatever happens to the records on their way.

Each seed draws true outages, and then the faults of the sources that report them. The environment variable
AIRTAKT_PROPERTY_EXAMPLES sets the number of seeds.
"""

import os
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Packets, Telemetry

EXAMPLE_COUNT = int(os.environ.get("AIRTAKT_PROPERTY_EXAMPLES", 200))
START_S = 1_750_000_000.0
PERIOD_S, BOUND_S, SURVIVAL_S = 0.01, 0.02, 0.015
MARGIN_S = 0.3
"""The time around a fault in which a flow keeps its state, where the records could not tell otherwise."""
RARE_SEEDS = {
    "step back inside another flow's loss": [538, 9788],
    "step or wrap inside an outage that spans a gap": [1541, 2708, 8023],
    "step back that sorts into a plausible 8-bit gap": [4117, 7068, 9210, 9668],
    "device offset near a multiple of the 8-bit cycle": [5734, 7199, 7584],
    "loss of whole 8-bit cycles": [4882, 8772, 9575],
}


@dataclass
class Flow:
    """The truth: every packet that was sent, with times relative to `START_S`."""

    name: str
    is_periodic: bool
    sent_s: np.ndarray
    delay_s: np.ndarray
    sequence: np.ndarray
    has_loss_records: bool
    is_down_in_gap: bool = False

    def set_delay(self, start_s, end_s, delay_s):
        self.delay_s[(self.sent_s > start_s) & (self.sent_s < end_s)] = delay_s


def compute_oracle(flow):
    """Return downtime, observed time, outages and missed packets by the definition, one packet at a time."""
    downtimes_s, outage_start_s, missed_count = [], None, 0
    for sent_s, delay_s in zip(flow.sent_s.tolist(), flow.delay_s.tolist(), strict=True):
        if not delay_s <= BOUND_S:
            missed_count += 1
            outage_start_s = sent_s + BOUND_S if outage_start_s is None else outage_start_s
        elif outage_start_s is not None:
            downtimes_s.append(sent_s + delay_s - outage_start_s - SURVIVAL_S)
            outage_start_s = None
    end_s = flow.sent_s[-1] + BOUND_S
    if outage_start_s is not None:
        downtimes_s.append(end_s - outage_start_s - SURVIVAL_S)
    downtimes_s = [downtime_s for downtime_s in downtimes_s if downtime_s > 0]
    return sum(downtimes_s), end_s - flow.sent_s[0], len(downtimes_s), missed_count


def draw_flow(rng, name, duration_s):
    count = round(duration_s / PERIOD_S)
    delay_s = rng.choice([0.002, 0.004, 0.019], count)
    for _ in range(rng.integers(6)):
        start = rng.integers(count)
        delay_s[start : start + rng.choice([1, 2, 3, 9, 50, 200, 300, 1300])] = rng.choice(
            [np.nan, np.nan, 0.05]
        )
    modulus = int(rng.choice([2**8, 2**16, 2**32, 2**62]))
    first = -int(rng.integers(10, count if modulus > 2**8 else 25)) % modulus if modulus < 2**62 else 0
    sent_s = (np.arange(count) + rng.uniform(0.1, 0.9)) * PERIOD_S
    flow = Flow(
        name, rng.random() < 0.7, sent_s, delay_s, (first + np.arange(count)) % modulus, rng.random() < 0.3
    )
    flow.set_delay(0, MARGIN_S, 0.004)
    if not flow.has_loss_records:
        flow.delay_s[-1] = 0.05 if np.isnan(flow.delay_s[-1]) else flow.delay_s[-1]
    return flow


def keep_up(flows, start_s, end_s):
    for flow in flows:
        flow.set_delay(start_s - MARGIN_S, end_s + MARGIN_S, 0.004)


def draw_clocks(rng, flows, duration_s):
    """Return the source's clock and each flow's timestamps, after a step or an outlier."""
    time_s = rng.uniform(1, duration_s - 1)
    step_s = float(rng.choice([-86_400, -3600, -37, -2.5, -0.3, 1000, 3600, 86_400]))
    fault = rng.choice(["none", "source step", "device step", "outlier"])
    stepped = {"source step": flows, "device step": flows[-1:]}.get(fault, [])
    if stepped:
        # A step ahead that no packet brackets is indistinguishable from an outage.
        is_8_bit = [flow.sequence.max() < 2**8 for flow in stepped]
        keep_up([stepped[0], *np.compress(is_8_bit, stepped)], time_s, time_s)
    stamps_s = [
        START_S + flow.sent_s + step_s * (flow.sent_s > time_s) * any(flow is other for other in stepped)
        for flow in flows
    ]
    if fault == "outlier":
        keep_up(flows[-1:], time_s, time_s)
        stamps_s[-1][flows[-1].sent_s.searchsorted(time_s)] += step_s
    source_step_s = step_s * (fault == "source step")
    return (lambda now_s: START_S + now_s + source_step_s * (now_s > time_s)), stamps_s, time_s


def make_batches(rng, source, flows, stamps_s, clock, cuts_s):
    """Return (true time, batch) pairs. A batch has the records up to its time, and its watermark may lag."""
    lateness_s, is_shuffled = rng.choice([0, 0, 0.1]), rng.random() < 0.3
    batches = []
    for number, (start_s, end_s) in enumerate(pairwise(cuts_s)):
        parts = []
        for device, (flow, stamp_s) in enumerate(zip(flows, stamps_s, strict=True)):
            is_reported = flow.has_loss_records | ~np.isnan(flow.delay_s)
            rows = (is_reported & (flow.sent_s > start_s) & (flow.sent_s <= end_s)).nonzero()[0]
            columns = {"sequence": flow.sequence, "sent_s": stamp_s, "delay_s": flow.delay_s}
            parts.append(
                Packets(device=[device] * len(rows), **{key: column[rows] for key, column in columns.items()})
            )
        packets = Packets.join(parts)
        if is_shuffled and max(flow.sequence.max() < 2**8 for flow in flows) == 0:
            packets = packets.take(rng.permutation(len(packets)))
        is_final = end_s == cuts_s[-1]
        batch = Telemetry(
            source=source,
            epoch=2**60,
            sequence=number,
            complete_until_s=clock(end_s) - lateness_s,
            final=is_final,
            names=tuple(flow.name for flow in flows),
            packets=packets,
        )
        batches.append((end_s, batch))
    return batches


def draw_cuts_s(rng, duration_s, required_s=()):
    return sorted({0.0, duration_s, *required_s, *rng.uniform(0, duration_s, rng.integers(14)).tolist()})


def make_site(flows):
    site = Site()
    requirement = Requirement(delay_bound_s=BOUND_S, survival_time_s=SURVIVAL_S)
    site.update_inventory(
        Device(
            name=flow.name,
            role=Role.URLLC,
            requirement=replace(requirement, period_s=PERIOD_S if flow.is_periodic else None),
        )
        for flow in flows
    )
    return site


def run_example(seed):
    """Return the flows, the counters of the site that received their records, and the gap's duration."""
    rng = np.random.default_rng(seed)
    duration_s = float(rng.choice([4, 8, 30]))
    flows = [draw_flow(rng, f"robot-{index}", duration_s) for index in range(rng.integers(1, 4))]
    clock, stamps_s, fault_s = draw_clocks(rng, flows, duration_s)

    # In a gap the records are lost: the source is restarting, or the daemon crashed after acknowledging them.
    gap_kind, gap_start_s = rng.choice(["none", "epoch", "crash"]), rng.uniform(1, duration_s - 2)
    gap_end_s = gap_start_s + rng.uniform(0.2, 0.8)
    cuts_s = draw_cuts_s(rng, duration_s)
    if gap_kind == "none" or gap_start_s - 1 < fault_s < gap_end_s + 1:
        gap_kind, gap_start_s, gap_end_s = "none", np.inf, np.inf
    else:
        cuts_s = draw_cuts_s(rng, duration_s, [gap_start_s, gap_end_s, gap_end_s + 0.02])
        for flow in flows:
            flow.is_down_in_gap = flow.is_periodic and rng.random() < 0.5
            flow.set_delay(
                gap_start_s - MARGIN_S, gap_end_s + MARGIN_S, np.nan if flow.is_down_in_gap else 0.004
            )

    # A watermark that steps ahead before any packet does is indistinguishable from an outage.
    cuts_s = [cut_s for cut_s in cuts_s if not 0 <= cut_s - fault_s < PERIOD_S]
    deliveries = []
    for time_s, batch in make_batches(rng, "plc", flows, stamps_s, clock, cuts_s):
        if time_s > gap_end_s and gap_kind == "epoch":
            batch = replace(batch, epoch=5)
        if not gap_start_s < time_s <= gap_end_s:
            deliveries.append((time_s, batch))
    is_crash = [gap_kind == "crash" and time_s == gap_start_s for time_s, _ in deliveries]
    restarts_after = [is_due or rng.random() < 0.05 for is_due in is_crash]
    index = rng.integers(2, 12)
    if index + 2 < len(deliveries) and gap_kind == "none" and not any(restarts_after[index - 2 : index + 2]):
        (first_s, first), (second_s, second) = deliveries[index : index + 2]
        deliveries[index : index + 2] = (first_s, second), (second_s, first)
    events = [(*delivery, restart) for delivery, restart in zip(deliveries, restarts_after, strict=True)]
    if gap_kind == "none" and rng.random() < 0.5:
        true_stamps_s = [START_S + flow.sent_s for flow in flows]
        tap = make_batches(
            rng, "tap", flows, true_stamps_s, START_S.__add__, draw_cuts_s(rng, duration_s, [0.5])
        )
        events = sorted(events + [(*delivery, False) for delivery in tap], key=lambda event: event[0])

    site = make_site(flows)
    for index, (_, batch, restarts) in enumerate(events):
        assert not site.ingest(batch).duplicate
        if restarts:
            state, site = site.export_state(), make_site(flows)
            site.restore(state)
        if rng.random() < 0.2:
            assert site.ingest(events[rng.integers(index + 1)][1]).duplicate
    return flows, site.availability.flows[::3], 0.0 if gap_kind == "none" else gap_end_s - gap_start_s


def check_example(seed):
    flows, counters, gap_s = run_example(seed)
    for flow, reported in zip(flows, counters, strict=True):
        downtime_s, observed_s, outage_count, missed_count = compute_oracle(flow)
        unobserved_s = observed_s - reported["observed_s"]
        context = f"seed {seed}, {flow.name}"
        assert unobserved_s == pytest.approx(gap_s, abs=0.25 if gap_s else 1e-3), context
        expected_s = downtime_s - unobserved_s * flow.is_down_in_gap
        assert reported["downtime_s"] == pytest.approx(expected_s, abs=1e-3), context
        assert reported["outages"] == outage_count, context
        if not gap_s:
            assert reported["missed"] == missed_count, context


def test_downtime_equals_oracle_under_source_faults():
    for seed in range(EXAMPLE_COUNT):
        check_example(seed)


@pytest.mark.parametrize("seed", [seed for seeds in RARE_SEEDS.values() for seed in seeds])
def test_downtime_equals_oracle_under_rare_faults(seed):
    check_example(seed)
