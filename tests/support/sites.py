"""A small site with scripted telemetry, for policy tests."""

import numpy as np

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.rounds import RoundOutcome, RoundRequest
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Packets, Radio, Telemetry

PERIOD_S = 0.01


class ScriptedSite:
    """Learners with fixed SINRs and cells, and an optional URLLC device with scripted packet loss."""

    def __init__(self, sinr_db, cell=None, names=None, required=None):
        self.names = tuple(names or (f"l{index:03}" for index in range(len(sinr_db))))
        self.sinr_db, self.cell = sinr_db, np.zeros(len(sinr_db), int) if cell is None else cell
        self.site, self.packets, self.batches, self.rounds = Site(), 0, 0, 0
        devices = [Device(name=name, role=Role.LEARNER) for name in self.names]
        if required:
            requirement = Requirement(
                delay_bound_s=0.005, survival_time_s=0.005, availability=required, period_s=PERIOD_S
            )
            devices.append(Device(name="robot", role=Role.URLLC, requirement=requirement))
        self.site.update_inventory(devices)
        self.robot_label = "robot"
        self.advance_time(1.0)

    def advance_time(self, duration_s, downtime_s=0.0):
        """Ingest `duration_s` of telemetry that starts with one outage of `downtime_s`."""
        count, lost_count = max(round(duration_s / PERIOD_S), 1), round(downtime_s / PERIOD_S)
        numbers = self.packets + np.arange(count)
        delay_s = np.where(np.arange(count) < lost_count + (lost_count > 0), np.nan, 0)
        self.packets, self.batches, learners = self.packets + count, self.batches + 1, len(self.names)
        now_s = numbers[-1] * PERIOD_S
        self.site.ingest(
            Telemetry(
                source="hall",
                epoch=0,
                sequence=self.batches,
                complete_until_s=now_s,
                names=self.names + (self.robot_label,) * bool(self.site.inventory.urllc),
                packets=Packets(
                    device=np.full(count, learners),
                    sequence=numbers,
                    sent_s=numbers * PERIOD_S,
                    delay_s=delay_s,
                )
                if self.site.inventory.urllc
                else Packets(),
                radio=Radio(
                    device=np.arange(learners),
                    direction=np.ones(learners, int),
                    end_s=np.full(learners, now_s),
                    interval_s=np.ones(learners),
                    cell=self.cell,
                    reference_sinr_db=self.sinr_db,
                ),
            )
        )

    def make_request(self, min_updates, **request_fields):
        return RoundRequest(round=self.rounds, min_updates=min_updates, **{"run": "test"} | request_fields)

    def run_round(
        self,
        controller,
        min_updates,
        round_downtime_s=lambda plan: 0.0,
        idle_loss=0.0,
        unresponsive=(),
        round_duration_s=lambda plan: 1.0,
        **request_fields,
    ):
        """Run a round with one second of telemetry, in which learners deliver in descending SINR order."""
        request = self.make_request(min_updates, **request_fields)
        plan = controller.decide(request).plan
        controller.commit(request, plan)
        pause_s = int(np.ceil(plan.start_after_s))
        if pause_s and not idle_loss:
            self.advance_time(pause_s)
        for _ in range(pause_s if idle_loss else 0):
            self.advance_time(1.0, idle_loss)
        self.advance_time(1.0, round_downtime_s(plan) + idle_loss)
        responsive = sorted(
            set(plan.devices) - set(unresponsive), key=lambda name: -self.sinr_db[self.names.index(name)]
        )
        outcome = RoundOutcome(
            run=plan.run,
            round=self.rounds,
            delay_s=plan.start_after_s + round_duration_s(plan),
            counted=tuple(responsive[:min_updates]),
            timed_out=len(responsive) < min_updates,
        )
        controller.finish(plan, outcome)
        self.rounds += 1
        return plan, outcome
