"""Synthetic sites and telemetry with low generation cost, for load tests of the daemon."""

import time
from collections.abc import Iterator
from itertools import count

import numpy as np

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.telemetry import Packets, Radio, Telemetry

PERIOD_S = 0.006
REQUIREMENT = Requirement(delay_bound_s=PERIOD_S, survival_time_s=PERIOD_S)


class SyntheticSite:
    def __init__(
        self, urllc_count: int = 20, learner_count: int = 50, cell_count: int = 4, min_updates: int = 15
    ) -> None:
        self.devices = [
            *(
                Device(name=f"arm-{index}", role=Role.URLLC, requirement=REQUIREMENT)
                for index in range(urllc_count)
            ),
            *(Device(name=f"cam-{index}", role=Role.LEARNER) for index in range(learner_count)),
        ]
        self.names = tuple(device.name for device in self.devices)
        self._urllc_count, self._cell_count, self._min_updates = urllc_count, cell_count, min_updates
        self._bit_widths = dict.fromkeys(self.names[urllc_count:], (4, 8, 16))
        self._rng = np.random.default_rng(0)
        self._sinr_db = self._rng.uniform(-3, 20, len(self.names))
        self._round_counter = count()

    def make_request(self) -> RoundRequest:
        return RoundRequest(
            run="load",
            round=next(self._round_counter),
            min_updates=self._min_updates,
            bit_widths=self._bit_widths,
        )

    def generate_batches(
        self, packet_rows: int, radio_rows: int, source: str = "load"
    ) -> Iterator[Telemetry]:
        """Every URLLC device sends each period in both directions, and 1 packet in 1,000 is late."""
        epoch, flow_count, link_count = time.time_ns(), 2 * self._urllc_count, 2 * len(self.names)
        step_s = PERIOD_S * max(packet_rows / flow_count, 1)
        for batch_index in count():
            packet_indices = np.arange(batch_index * packet_rows, (batch_index + 1) * packet_rows)
            report_indices = np.arange(batch_index * radio_rows, (batch_index + 1) * radio_rows)
            device = report_indices % link_count // 2
            sinr_db = self._sinr_db[device] + self._rng.normal(0, 2, radio_rows)
            yield Telemetry(
                source=source,
                epoch=epoch,
                sequence=batch_index,
                complete_until_s=(batch_index + 1) * step_s - PERIOD_S / flow_count / 2,
                names=self.names,
                packets=Packets(
                    device=packet_indices % flow_count // 2,
                    direction=packet_indices % 2,
                    sequence=packet_indices // flow_count,
                    sent_s=packet_indices * (PERIOD_S / flow_count),
                    delay_s=self._rng.exponential(PERIOD_S / np.log(1_000), packet_rows),
                ),
                radio=Radio(
                    device=device,
                    direction=report_indices % 2,
                    end_s=report_indices * (step_s / max(radio_rows, 1)),
                    interval_s=np.full(radio_rows, 0.1),
                    cell=device % self._cell_count,
                    sinr_db=sinr_db,
                    reference_sinr_db=sinr_db - 1,
                    rsrp_dbm=sinr_db - 90,
                    cqi=np.clip(sinr_db / 2 + 4, 0, 15),
                    buffer_bytes=np.zeros(radio_rows),
                ),
            )


def make_outcome(plan: Plan) -> RoundOutcome:
    return RoundOutcome(run=plan.run, round=plan.round, delay_s=2.0, counted=plan.devices[: plan.min_updates])


def read_cpu_time_s(pid: int) -> float:
    """Return the CPU time of all threads of `pid`, at nanosecond resolution (clock_getcpuclockid)."""
    return time.clock_gettime(~pid << 3 | 2)
