"""One simulated episode of one configuration: the unit of work of the search."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from airtakt.core.arrays import Bools, Floats
from airtakt.core.telemetry import Direction
from airtakt.policy.catalog import load_policy, split_spec
from airtakt_twin.evaluation.comparison import IDLE_ROUND_S
from airtakt_twin.radio.channel import Channel, build_channel
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.ran import DIRECTION_NAMES
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory
from airtakt_twin.tuning.configuration import Configuration

POLICY = "random+bits"
"""It has no guard, and it selects every learner equally often."""
FLOW_COUNTERS = ("packets", "missed", "outages", "downtime_s", "observed_s")


class Condition(Enum):
    NOMINAL = auto()
    PERTURBED = auto()
    """Each link's gain has a random error of `ran.link_error_db`."""
    IDLE = auto()
    """No learning traffic."""
    SEAMLESS = auto()
    """As `IDLE`, and handovers do not interrupt a link."""
    ISOLATED = auto()
    """As `SEAMLESS`, and devices that stay in their cell have no link to another."""


@dataclass(frozen=True, slots=True)
class Trial:
    configuration: Configuration
    seed: int
    round_count: int
    max_duration_s: float
    """No round starts after this time, which bounds the cost of a slow configuration."""
    condition: Condition = Condition.NOMINAL


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialResult:
    delay_s: Floats
    """Per round, like `timed_out`."""
    timed_out: Bools
    transfer_s: Floats
    """`[round, direction]`: the longest transfer."""
    flows: dict[str, Floats]
    """`[direction, URLLC device]` arrays by the names in `FLOW_COUNTERS`."""
    background_bits: Floats
    """`[(offered, delivered), direction, background group]`"""


def run_trial(trial: Trial, scenario: Scenario) -> TrialResult:
    """Simulate `trial`. All configurations of `scenario` have common random numbers for one seed."""
    channel = get_channel(scenario.model_dump_json(exclude_unset=True), trial.seed)
    scenario = trial.configuration.apply_to(scenario)
    if trial.condition in (Condition.SEAMLESS, Condition.ISOLATED):
        scenario = scenario.apply_overrides({"handover.interruption_s": 0})
    factory = Factory(scenario, trial.seed, channel)
    _apply_condition(factory, trial.condition)
    name, rules = split_spec(POLICY)
    episode, rows = Episode(factory, load_policy(name, trial.seed), rules), []
    for _ in range(trial.round_count):
        if factory.time_s > trial.max_duration_s:
            break
        if trial.condition not in (Condition.NOMINAL, Condition.PERTURBED):
            episode.site.ingest(factory.run_idle(IDLE_ROUND_S))
            continue
        start_s, outcome = factory.time_s, episode.step().outcome
        rows.append((outcome.delay_s, outcome.timed_out, *_measure_transfers_s(factory, start_s)))
    table = np.reshape(rows, (-1, 4))
    site_names = sorted(scenario.urllc_names)
    order = [site_names.index(name) for name in scenario.urllc_names]
    flows = episode.site.availability.flows.reshape(-1, len(Direction))[order, :2].T
    return TrialResult(
        delay_s=table[:, 0],
        timed_out=table[:, 1] > 0,
        transfer_s=table[:, 2:],
        flows={counter: flows[counter].astype(float) for counter in FLOW_COUNTERS},
        background_bits=_measure_background_bits(factory),
    )


@lru_cache(maxsize=2)
def get_channel(scenario_json: str, seed: int) -> Channel:
    """Return the channel of one seed, which no configuration changes. Building it costs more than a trial."""
    return build_channel(Scenario.model_validate_json(scenario_json), seed)


def _apply_condition(factory: Factory, condition: Condition) -> None:
    channel = factory.channel
    if condition == Condition.PERTURBED:
        rng = np.random.default_rng([factory.seed, *b"link error"])
        error_db = rng.normal(0, factory.scenario.ran.link_error_db, channel.gain_lin.shape)
        factory.scale_link_gains(10 ** (error_db / 10))
    elif condition == Condition.ISOLATED:
        is_kept = channel.serving[:, None] == np.arange(len(channel.cells_m))
        if channel.roaming:
            is_kept[channel.roaming.device_indices] = True
        factory.scale_link_gains(is_kept.astype(float))


def _measure_background_bits(factory: Factory) -> Floats:
    groups = list(factory.scenario.background)
    rates_bps = np.zeros((2, len(DIRECTION_NAMES), len(groups)))
    for flow in factory.measure_background():
        direction, group = DIRECTION_NAMES.index(flow.direction), groups.index(flow.group)
        rates_bps[:, direction, group] += flow.offered_bps, flow.throughput_bps
    return rates_bps * factory.time_s


def _measure_transfers_s(factory: Factory, start_s: float) -> tuple[float, float]:
    """Return the longest upload and download of the round since `start_s`. Unfinished ones end now."""
    tick_s, learners = factory.scenario.carrier.tick_s, factory.world.learners.view(np.ndarray)
    learners = learners[(learners["start_tick"] * tick_s >= start_s - tick_s / 2)]
    is_downloaded = learners["downloaded_tick"] >= learners["start_tick"]
    downloaded_s = np.where(is_downloaded, learners["downloaded_tick"] * tick_s, factory.time_s)
    uploaded_s = np.minimum(learners["uploaded_tick"] * tick_s, factory.time_s)
    upload_s = uploaded_s - downloaded_s - learners["compute_ticks"] * tick_s
    return float(upload_s.max(initial=0)), float(downloaded_s.max() - start_s)
