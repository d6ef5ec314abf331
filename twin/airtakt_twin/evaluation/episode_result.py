"""The measurements of one episode, and the recorder that collects them round by round."""

from dataclasses import dataclass, field

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt.core.rounds import Protection
from airtakt.core.state.site import get_flow_identity
from airtakt.core.telemetry import Direction
from airtakt_twin.evaluation.histograms import TelemetryHistograms
from airtakt_twin.sim.episode import Episode, EpisodeRound
from airtakt_twin.sim.factory_background import BackgroundFlow


@dataclass(frozen=True, slots=True)
class FlowInfo:
    """The identity and location of one URLLC device and direction."""

    device: str
    group: str
    direction: str
    x_m: float
    y_m: float
    cell: int
    """The serving cell at the initial position `x_m`, `y_m`."""


@dataclass(frozen=True, kw_only=True)
class EpisodeResult:
    seed: int
    delay_s: Floats
    """Per round: the interval from its start to the start of the next round, including `pause_s`."""
    pause_s: Floats
    selected: Ints
    """Per round: the number of selected learners."""
    timed_out: Bools
    unprotected: Bools
    fallback: Bools
    flows: tuple[FlowInfo, ...]
    availability: Floats
    """Per entry of `flows`, over the whole episode, like the next three fields."""
    required: Floats
    sensitivity: Floats
    downtime_s: Floats
    selected_share: Floats
    """Per learner: the fraction of rounds in which it was selected."""
    participation: Floats
    """Per learner: the fraction of rounds in which its update was counted."""
    simulated_s: float
    handover_count: int = 0
    background: tuple[BackgroundFlow, ...] = ()
    histograms: TelemetryHistograms = field(default_factory=TelemetryHistograms)


class EpisodeRecorder:
    """Collects the rounds of `episode`. Memory grows by one small row per round."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._round_rows: list[tuple[float, ...]] = []
        self._learner_indices = {name: index for index, name in enumerate(episode.site.inventory.learners)}
        self._selected_counts, self._counted_counts = np.zeros((2, len(self._learner_indices)))
        self.histograms = TelemetryHistograms()

    def add_round(self, episode_round: EpisodeRound) -> None:
        """Record one result of `Episode.step`."""
        plan, outcome = episode_round.decision.plan, episode_round.outcome
        self._round_rows.append(
            (
                outcome.delay_s,
                plan.start_after_s,
                len(plan.devices),
                outcome.timed_out,
                plan.protection == Protection.UNPROTECTED,
                bool(plan.fallback),
            )
        )
        self._selected_counts[[self._learner_indices[name] for name in plan.devices]] += 1
        if not outcome.timed_out:
            self._counted_counts[[self._learner_indices[name] for name in outcome.counted]] += 1

    def build_result(self) -> EpisodeResult:
        """Return the measurements of the episode so far."""
        delay_s, pause_s, selected, timed_out, unprotected, fallback = (
            np.array(self._round_rows, float).reshape(-1, 6).T
        )
        availability, round_count = self._episode.site.availability, max(len(delay_s), 1)
        flow_rows = (availability.flows["packets"] > 0).nonzero()[0]
        return EpisodeResult(
            seed=self._episode.factory.seed,
            delay_s=delay_s,
            pause_s=pause_s,
            selected=selected.astype(int),
            timed_out=timed_out > 0,
            unprotected=unprotected > 0,
            fallback=fallback > 0,
            flows=describe_flows(self._episode, flow_rows),
            availability=availability.compute_cumulative()[flow_rows],
            required=availability.required[flow_rows],
            sensitivity=availability.sensitivity[flow_rows],
            downtime_s=availability.flows["downtime_s"][flow_rows],
            selected_share=self._selected_counts / round_count,
            participation=self._counted_counts / round_count,
            simulated_s=self._episode.factory.time_s,
            handover_count=self._episode.factory.handover_count,
            background=self._episode.factory.measure_background(),
            histograms=self.histograms,
        )


def describe_flows(episode: Episode, flow_rows: Ints) -> tuple[FlowInfo, ...]:
    """Return the identity and location of the given rows of `episode.site.availability.flows`."""
    factory = episode.factory
    devices = [
        (name, key) for key, group in factory.scenario.urllc.items() for name in group.get_device_names(key)
    ]
    locations = {
        name: (group, x_m, y_m, cell)
        for (name, group), (x_m, y_m), cell in zip(
            devices, factory.device_positions_m.tolist(), factory.serving_cells.tolist(), strict=False
        )
    }
    flows = []
    for row in flow_rows.tolist():
        name, direction = get_flow_identity(episode.site, row)
        group, *location = locations[name]
        flows.append(FlowInfo(name, group, Direction(direction).name.lower(), *location))
    return tuple(flows)
