"""The simulated factory of one episode, with the interface that a controller uses."""

import copy
from collections.abc import Mapping
from itertools import compress
from typing import Self

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role, check_range
from airtakt.core.rounds import FULL_BITS, Plan, RoundOutcome, RoundRequest
from airtakt.core.telemetry import Telemetry
from airtakt_twin.engine.mobility import advance_route_window, scale_link_gains
from airtakt_twin.engine.setup import build_world, copy_world, get_network_record
from airtakt_twin.engine.slots import run_slots
from airtakt_twin.engine.state import DOWNLINK, NEVER
from airtakt_twin.radio.channel import Channel, build_channel
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.factory_background import BackgroundFlow, measure_background_flows
from airtakt_twin.sim.factory_reports import RanReports
from airtakt_twin.sim.factory_telemetry import TelemetryCollector
from airtakt_twin.sim.transfer_sizes import TransferSizeModel


class Factory:
    """A simulation that starts at time 0 and advances with each `run_idle` and `run_round`.

    Positions, channel, packet phases, absences and compute times depend only on the seed, so all policies are
    evaluated with common random numbers.
    """

    def __init__(self, scenario: Scenario, seed: int, channel: Channel | None = None) -> None:
        """`channel` may be that of a factory with this `seed` and another gNB configuration."""
        self.scenario = scenario = scenario.sample_for_episode(seed)
        self.seed, self._max_step_s = seed, scenario.max_step_s
        self.channel = channel or build_channel(scenario, seed)
        self.inventory = tuple(
            Device(name=name, role=Role.URLLC, requirement=group.requirement)
            for key, group in scenario.urllc.items()
            for name in group.get_device_names(key)
        ) + tuple(Device(name=name, role=Role.LEARNER) for name in scenario.learner_names)
        self._learners = _LearnerModel(scenario)
        self.transfer_sizes = TransferSizeModel()
        self._init_episode(0, radio_reports=True)

    def fork(self, draw: int, *, radio_reports: bool = True) -> Self:
        """Return a new episode at time 0 with the same channel. `draw=0` repeats the original random streams.

        With `radio_reports=False` the telemetry contains only packets; the simulation is identical.
        """
        clone = copy.copy(self)
        clone._init_episode(draw, radio_reports=radio_reports)
        return clone

    @property
    def time_s(self) -> float:
        return self._tick * self.scenario.carrier.tick_s

    @property
    def cell_positions_m(self) -> Floats:
        return self.channel.cells_m[:, :2]

    @property
    def device_positions_m(self) -> Floats:
        """Positions at time 0, in the order of `inventory`."""
        return self.channel.devices_m[: len(self.inventory), :2]

    @property
    def serving_cells(self) -> Ints:
        """The current serving cells, in the order of `inventory`."""
        return np.array(self.world.devices.cell[: len(self.inventory)], np.intp)

    @property
    def handover_count(self) -> int:
        """The number of handovers of all devices since time 0."""
        return int(self.world.roaming.handover_count.sum())

    def scale_link_gains(self, factor_lin: Floats) -> None:
        """Multiply the channel's gains by `factor_lin[device, cell]`, which includes background devices."""
        scale_link_gains(self.world, factor_lin)

    def measure_background(self) -> tuple[BackgroundFlow, ...]:
        """Return the offered load and the throughput of each background flow since time 0."""
        return measure_background_flows(self.scenario, self.world)

    def request(self) -> RoundRequest:
        """Return the request for the next round."""
        training = self.scenario.training
        eligible = self._learners.names
        if self._learners.has_absences:
            eligible = self._learners.draw_eligible(
                self._make_rng("presence", self._round), training.min_updates
            )
        request = RoundRequest(
            run=f"twin-{self.seed}",
            round=self._round,
            min_updates=training.min_updates,
            model_bytes=training.model_bytes,
            timeout_s=training.timeout_s,
            eligible=eligible,
            bit_widths=self._learners.bit_widths,
        )
        return self.transfer_sizes.complete_request(request, self._get_held_rounds())

    def _get_held_rounds(self) -> dict[str, int | None]:
        """Return the round whose model each delta codec learner holds; None unless its reply has arrived."""
        has_replied = (self.world.learners.view(np.ndarray)["uploaded_tick"] < NEVER).tolist()
        rounds = (
            self.world.bearers.view(np.ndarray)["round_number"][self._learner_bearers[DOWNLINK]] - 1
        ).tolist()
        rows = self._learners.rows
        return {
            name: rounds[rows[name]] if has_replied[rows[name]] else None
            for name in self._learners.delta_names
        }

    def run_idle(self, duration_s: float) -> Telemetry:
        """Advance by `duration_s` without starting a round. Stragglers continue their transfers.

        Raises `InputError` if `duration_s` is outside [0, `scenario.longest_step_s`].
        """
        check_range("duration_s", duration_s, 0, self._max_step_s)
        self._run_until(self._tick + self.scenario.carrier.convert_to_ticks(duration_s))
        return self._collector.build_batch()

    def run_round(
        self, plan: Plan, compute_s: Mapping[str, float] | None = None
    ) -> tuple[Telemetry, RoundOutcome]:
        """Pause, send the model, and wait for `plan.min_updates` updates or the timeout (eq. 8).

        Stragglers continue into later rounds; a reselected straggler discards its progress and restarts.
        `compute_s` maps learner names to recorded training times, which override the sampled ones. Raises
        `InputError` for an invalid plan.
        """
        outcome = self._simulate_round(plan, compute_s or {})
        return self._collector.build_batch(), outcome

    def simulate_counterfactual(self, plan: Plan) -> RoundOutcome:
        """Return the outcome that `run_round(plan)` would have, without modifying this factory."""
        clone = copy.copy(self)
        clone.world = copy_world(self.world)
        clone._network, clone._block_errors = (
            get_network_record(clone.world),
            copy.deepcopy(self._block_errors),
        )
        clone._network["report_tick"] = NEVER
        clone._collecting = False
        return clone._simulate_round(plan, {})

    def _simulate_round(self, plan: Plan, compute_s: Mapping[str, float]) -> RoundOutcome:
        selected, requested_s = self._validate_plan(plan), self.time_s
        self._run_until(self._tick + self.scenario.carrier.convert_to_ticks(plan.start_after_s))
        deadline_tick = self._tick + self.scenario.carrier.convert_to_ticks(plan.timeout_s)
        self._send_model(selected, plan, compute_s)
        self._run_until(deadline_tick, plan.min_updates)

        arrival_ticks = self.world.learners["uploaded_tick"][selected]
        counted_indices = arrival_ticks.argsort(kind="stable")[: plan.min_updates]
        counted_indices = counted_indices[arrival_ticks[counted_indices] <= deadline_tick]
        timed_out = len(counted_indices) < plan.min_updates
        aggregation_ticks = self.scenario.carrier.convert_to_ticks(self.scenario.training.aggregation_s)
        last_tick = NEVER if timed_out else arrival_ticks[counted_indices[-1]]
        self._run_until(min(last_tick + aggregation_ticks, deadline_tick))
        self._round += 1
        return RoundOutcome(
            run=plan.run,
            round=plan.round,
            delay_s=self.time_s - requested_s,
            counted=tuple(plan.devices[index] for index in counted_indices.tolist()),
            timed_out=timed_out,
        )

    def _init_episode(self, draw: int, *, radio_reports: bool) -> None:
        self._draw, self._round, self._collecting = draw, 0, True
        self.world = build_world(self.scenario, self.channel, self._make_rng("phases"))
        self._network = get_network_record(self.world)
        self._learner_bearers = self.world.learners.uplink_bearer + np.array([[0], [len(self.world.devices)]])
        self._block_errors = self._make_rng("block errors")
        reports = None
        if radio_reports:
            reports = RanReports(self.scenario, self.world, self._make_rng("reports"))
        else:
            self._network["report_tick"] = NEVER
        self._collector = TelemetryCollector(self.scenario, self.world, reports)

    def _make_rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, self._draw, index, *purpose.encode()])

    @property
    def _tick(self) -> int:
        return int(self._network["tick"])

    def _validate_plan(self, plan: Plan) -> Ints:
        """Return the learner table indices of `plan.devices`. Raises `InputError` for an invalid plan."""
        check_range("start_after_s", plan.start_after_s, 0, self._max_step_s)
        check_range("timeout_s", plan.timeout_s, 1e-6, self._max_step_s)
        check_range("min_updates", plan.min_updates, 1, len(self._learners.rows))
        if unknown_names := set(plan.devices) - self._learners.rows.keys():
            raise InputError(f"the plan names {min(unknown_names)!r}, which is not a learner of this factory")
        columns = (set(plan.devices), plan.download_bits, plan.upload_bits, *plan.get_transfer_bits())
        if any(len(column) != len(plan.devices) for column in columns):
            raise InputError("the plan must name each device once, with its download and upload bits")
        for bits in {*plan.download_bits, *plan.upload_bits}:
            check_range("a bit width", bits, 1, FULL_BITS)
        return np.array([self._learners.rows[name] for name in plan.devices], np.intp)

    def _send_model(self, selected: Ints, plan: Plan, recorded_s: Mapping[str, float]) -> None:
        learners, bearers = self.world.learners.view(np.ndarray), self.world.bearers.view(np.ndarray)
        drawn_s = self._learners.median_s[selected]
        if self._learners.has_random_compute:
            drawn_s = self._learners.draw_compute_s(self._make_rng("compute", self._round))[selected]
        compute_s = np.array(list(map(recorded_s.get, plan.devices, drawn_s.tolist())))
        bits = self.transfer_sizes.compute_transfer_bits(plan)
        download_bytes, upload_bytes = np.maximum(
            np.ceil(self.scenario.training.model_bytes * bits / FULL_BITS), 1.0
        )
        learners["start_tick"][selected], learners["uploaded_tick"][selected] = self._tick, NEVER
        learners["compute_ticks"][selected] = np.ceil(compute_s / self.scenario.carrier.tick_s - 1e-6)
        learners["download_bytes"][selected], learners["upload_bytes"][selected] = (
            download_bytes,
            upload_bytes,
        )

        self._network["round_number"] = self._round + 1
        bearer_rows = self._learner_bearers[:, selected]
        for counter in ("offered_bytes", "sent_bytes", "received_bytes", "rlc_failures"):
            bearers[counter][bearer_rows] = 0
        bearers["round_number"][bearer_rows], bearers["ready_tick"][bearer_rows] = (
            self._round + 1,
            NEVER,
        )
        bearers["offered_bytes"][bearer_rows[DOWNLINK]] = download_bytes
        bearers["ready_tick"][bearer_rows[DOWNLINK]] = self._tick
        self.world.queues.view(np.ndarray)["wake_tick"] = 0

    def _run_until(self, end_tick: int, update_count: int = NEVER) -> None:
        """Advance to `end_tick`, or until `update_count` updates of the current round have arrived."""
        network = self._network
        network["pending_updates"] = update_count
        while self._tick < end_tick and network["pending_updates"] > 0:
            if self.channel.roaming and self._tick == network["route_end_tick"]:
                advance_route_window(self.world, self.channel.roaming)
            full_at_tick = self._collector.full_at_tick if self._collecting else NEVER
            run_slots(
                self.world, self._block_errors, int(min(end_tick, full_at_tick, network["route_end_tick"]))
            )
            if self._collecting:
                self._collector.collect_pending()


class _LearnerModel:
    """Per-round sampling of learner eligibility and compute time."""

    def __init__(self, scenario: Scenario) -> None:
        self.names = scenario.learner_names
        self.rows = {name: row for row, name in enumerate(self.names)}
        self.bit_widths = {
            name: group.bit_widths
            for key, group in scenario.learners.items()
            for name in group.get_device_names(key)
        }
        self.delta_names = [
            name
            for key, group in scenario.learners.items()
            if group.delta_codec and group.bit_widths
            for name in group.get_device_names(key)
        ]
        speeds = np.random.default_rng([scenario.layout, *b"compute"]).standard_normal(len(self.names))
        self.median_s = get_device_values(scenario, "compute_s") * np.exp(
            get_device_values(scenario, "compute_spread") * speeds
        )
        self._jitter = get_device_values(scenario, "compute_jitter")
        self._straggler_probability = get_device_values(scenario, "straggler_probability")
        self._straggler_factor = get_device_values(scenario, "straggler_factor")
        self._absent_probability = get_device_values(scenario, "absent_probability")
        # Without these, a round needs no random generator, whose seeding is slow.
        self.has_absences = self._absent_probability.any()
        self.has_random_compute = self._jitter.any() or self._straggler_probability.any()

    def draw_eligible(self, rng: np.random.Generator, min_count: int) -> tuple[str, ...]:
        """Sample the names of the eligible learners, at least `min_count` of them."""
        presence = rng.random(len(self.names)) - self._absent_probability
        return tuple(compress(self.names, presence >= min(0, np.sort(presence)[-min_count])))

    def draw_compute_s(self, rng: np.random.Generator) -> Floats:
        """Sample every learner's training time for one round."""
        slowdown = np.where(
            rng.random(len(self.names)) < self._straggler_probability, self._straggler_factor, 1
        )
        return self.median_s * slowdown * np.exp(self._jitter * rng.standard_normal(len(self.names)))
