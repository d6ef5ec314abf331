"""Compares power rules with common random numbers for inter-arrival times and gains."""

from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.sensors import rules
from airtakt.core.sensors.classes import Rule
from airtakt.core.telemetry import MAX_DURATION_S, MAX_TIME_S
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.simulation import SampleBatch, SensorSimulation
from airtakt_twin.sim.workers import CPU_COUNT, ProgressCallback, ignore_progress


@dataclass(frozen=True, kw_only=True)
class Result:
    """Means over the packets after the warm-up."""

    rule: str
    packets: int
    mean_power_w: float
    mean_energy_j: float
    peak_aoi_s: float
    age_cost: float
    queue_delay_s: float
    violation_rate: float
    infeasible_rate: float
    """The fraction of samples for which no power satisfies eq. 8."""
    out_of_reach: tuple[str, ...]
    """The constraints that are violated even at maximum power."""
    feasible: bool
    limits_met: bool
    warm_up_packets: int
    warm_up_power_w: float
    warm_up_energy_j: float
    warm_up_violation_rate: float


def simulate_rule(
    settings: SensorSettings,
    packets: int,
    seed: int = 0,
    trace_gaps_s: Floats | None = None,
    report: ProgressCallback = ignore_progress,
) -> Result:
    """Simulate `settings.rule`; equal seeds give every rule the same inter-arrival times and gains.

    Raises `InputError` if there are no sensors or the queue diverges during warm-up.
    """
    simulation = SensorSimulation(settings, seed, trace_gaps_s)
    warm_up, measured = _PacketStatistics(), _PacketStatistics()
    for batch in simulation.run_warm_up():
        warm_up.add_batch(simulation, batch)
    for batch in simulation.run(packets):
        measured.add_batch(simulation, batch)
        report(measured.packets, packets)
    if not measured.packets:
        raise InputError(
            f"queuing delay exceeded {MAX_DURATION_S:g} s or the clock {MAX_TIME_S:g} s during the warm-up; "
            "check that the airtime is shorter than the inter-arrival time, and that times are in seconds"
        )
    means, warm_up_means = measured.compute_means(), warm_up.compute_means()
    return Result(
        rule=settings.rule,
        packets=measured.packets,
        **means,
        out_of_reach=simulation.group.out_of_reach,
        feasible=not simulation.group.out_of_reach,
        limits_met=means["violation_rate"] <= settings.violation_probability
        and means["age_cost"] <= settings.age_cost_limit,
        warm_up_packets=warm_up.packets,
        warm_up_power_w=warm_up_means["mean_power_w"],
        warm_up_energy_j=warm_up_means["mean_energy_j"],
        warm_up_violation_rate=warm_up_means["violation_rate"],
    )


def compare_rules(
    settings: SensorSettings,
    power_rules: Sequence[Rule],
    packets: int,
    *,
    seed: int = 0,
    trace_gaps_s: Floats | None = None,
    workers: int | None = None,
    report: ProgressCallback = ignore_progress,
) -> list[Result]:
    """Simulate each of `power_rules`. Uses threads, because kernels and array operations dominate."""
    packet_counts = dict.fromkeys(power_rules, 0.0)
    cancelled = Event()

    def run_rule(rule: Rule) -> Result:
        def report_rule_progress(packet_count: float, _: float) -> None:
            if cancelled.is_set():
                raise CancelledError
            packet_counts[rule] = packet_count
            report(sum(packet_counts.values()), packets * len(packet_counts))

        return simulate_rule(
            settings.model_copy(update={"rule": rule}), packets, seed, trace_gaps_s, report_rule_progress
        )

    with ThreadPoolExecutor(workers or CPU_COUNT) as pool:
        try:
            return list(pool.map(run_rule, list(packet_counts)))
        finally:
            cancelled.set()


class _PacketStatistics:
    """Sums of the simulated per-packet values, independent of the fleet's counters."""

    def __init__(self) -> None:
        self.packets = 0
        self._sums: dict[str, float] = {}

    @np.errstate(over="ignore")
    def add_batch(self, simulation: SensorSimulation, batch: SampleBatch) -> None:
        """Accumulate the packets of `batch`."""
        table, peak_s = simulation.group.table, batch.gap_s + batch.finish_s
        feasible = rules.can_meet_deadline(table.link, table.deadline_s, batch.queue_delay_s, batch.gain_lin)
        values = {
            "mean_power_w": batch.power_w,
            "mean_energy_j": batch.power_w * (batch.finish_s - batch.queue_delay_s),
            "peak_aoi_s": peak_s,
            "age_cost": rules.compute_age_cost(peak_s, simulation.settings.age_exponent),
            "queue_delay_s": batch.queue_delay_s,
            "violation_rate": batch.queue_delay_s > simulation.settings.queue_limit_s,
            "infeasible_rate": ~feasible,
        }
        self.packets += peak_s.size
        self._sums = {name: self._sums.get(name, 0) + float(column.sum()) for name, column in values.items()}

    def compute_means(self) -> dict[str, float]:
        """Return the per-packet means, keyed by result field name."""
        return {name: total / self.packets for name, total in self._sums.items()}
