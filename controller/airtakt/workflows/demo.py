"""The demo: the twin runs in this process and calls a daemon in a child process over gRPC."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from math import inf

from airtakt.core.rounds import Plan, RoundOutcome
from airtakt.daemon.process import DaemonProcess
from airtakt.workflows.callbacks import ProgressFactory
from airtakt_twin.evaluation.comparison import run_episode
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.evaluation.statistics import PolicySummary, summarize_policies
from airtakt_twin.radio.channel import build_channel
from airtakt_twin.scenario import load_scenario
from airtakt_twin.scenario.ran import DIRECTION_NAMES
from airtakt_twin.sim.live import feed_rounds
from airtakt_twin.tuning.configuration import STARTING_POINTS, Configuration
from airtakt_twin.tuning.frequency_plans import list_frequency_plans
from airtakt_twin.tuning.result import Performance, measure_performance
from airtakt_twin.tuning.trials import Trial, run_trial

BASELINE_LABELS = {"random": "Random selection", "random+bits": "Random, with the same bit widths"}


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    """Values read from the daemon's /metrics; None if the series is absent."""

    round_count: int
    delay_median_s: float | None
    worst_availability: float | None
    peak_aoi_s: float | None
    sensor_power_w: float | None
    baselines: list[PolicySummary]


def run_demo(
    round_count: int,
    seed: int,
    overrides: list[str] | None,
    *,
    speed: float,
    track_progress: ProgressFactory,
    on_ready: Callable[[str, str], None],
    on_round: Callable[[Plan, RoundOutcome, DemoResult], None],
) -> DemoResult:
    """Simulate the baselines, then `round_count` rounds planned by a temporary daemon.

    `speed` is in simulated seconds per real second; 0 is unthrottled. `on_ready` receives the daemon's gRPC
    address and metrics URL. Raises `InputError` if `overrides` are invalid.
    """
    scenario, baselines = load_scenario("paper", overrides), {}
    with track_progress("Compiling the twin (first run only) and simulating random selection") as on_progress:
        for spec in BASELINE_LABELS:
            baselines[spec] = [run_episode((EvaluatedPolicy(spec), seed), scenario, round_count)]
            on_progress(len(baselines), len(BASELINE_LABELS))

    with DaemonProcess() as daemon, daemon.create_client() as client:
        on_ready(daemon.address, daemon.metrics_url)
        for plan, outcome in islice(feed_rounds(scenario, client, seed, speed), round_count):
            result = _read_metrics(daemon, summarize_policies(baselines))
            on_round(plan, outcome, result)
    return result


def compare_gnb_settings(round_count: int, seed: int) -> dict[str, Performance]:
    """Run one episode of `strict` with OCUDU's defaults, and one with a starting point of `airtakt tune`."""
    scenario = load_scenario("strict", ["ran.profile=ocudu"])
    link = (
        list_frequency_plans(scenario, build_channel(scenario, seed))[-1]._asdict()
        | STARTING_POINTS["ocudu"][0]
    )
    scenarios = {
        "default": scenario,
        "reuse": scenario.apply_overrides({f"ran.{name}": link for name in DIRECTION_NAMES}),
    }
    trials = {
        name: Trial(Configuration.from_scenario(each), seed, round_count, inf)
        for name, each in scenarios.items()
    }
    return {
        name: measure_performance([run_trial(trial, scenario)], scenario) for name, trial in trials.items()
    }


def _read_metrics(daemon: DaemonProcess, baselines: list[PolicySummary]) -> DemoResult:
    samples = daemon.scrape_samples()
    metrics = {sample.name.removeprefix("airtakt_"): sample.value for sample in samples}
    # Use the counters: the availability gauge covers a window, while the baselines cover the whole run.
    downtimes_s, observed_times_s = (
        [sample.value for sample in samples if sample.name == f"airtakt_urllc_{name}_seconds_total"]
        for name in ("downtime", "observed")
    )
    availabilities = [
        1 - downtime_s / observed_s
        for downtime_s, observed_s in zip(downtimes_s, observed_times_s, strict=True)
    ]
    delivery_count = metrics.get("sensor_peak_age_seconds_count")
    return DemoResult(
        round_count=int(metrics["training_delay_seconds_count"]),
        delay_median_s=metrics.get("training_median_delay_seconds"),
        worst_availability=min(availabilities, default=None),
        peak_aoi_s=metrics["sensor_peak_age_seconds_sum"] / delivery_count if delivery_count else None,
        sensor_power_w=metrics.get("sensor_mean_power_watts"),
        baselines=baselines,
    )
