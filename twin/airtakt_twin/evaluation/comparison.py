"""Policy comparison on common random numbers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

from airtakt.core.errors import InputError
from airtakt_twin.evaluation.episode_result import EpisodeRecorder, EpisodeResult
from airtakt_twin.evaluation.policies import URLLC_ONLY, EvaluatedPolicy
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.workers import ProgressCallback, Result, ignore_progress, run_jobs

MAX_EPISODES = 100_000
IDLE_ROUND_S = 2.04
"""Idle time per round for `urllc-only`. The paper simulates 102 s instead of 50 rounds."""


def get_episode_seeds(seed: int, episodes: int) -> range:
    """Return episode seeds, disjoint from those of any other `seed` and from the training seeds.

    Raises `InputError` unless 1 <= `episodes` <= `MAX_EPISODES`.
    """
    if not 0 < episodes <= MAX_EPISODES:
        raise InputError(f"episodes is {episodes}; use 1 to {MAX_EPISODES:,}")
    return range(seed * MAX_EPISODES, seed * MAX_EPISODES + episodes)


def evaluate_policies(
    scenario: Scenario,
    policies: Sequence[str],
    pool: Executor,
    *,
    episodes: int = 10,
    rounds: int = 50,
    seed: int = 0,
    histograms: bool = False,
    report_progress: ProgressCallback = ignore_progress,
) -> dict[str, list[EpisodeResult]]:
    """Return the episode results by policy. The i-th episodes of all policies use common random numbers."""
    function = partial(run_episode, scenario=scenario, rounds=rounds, histograms=histograms)
    return map_episodes(
        function, scenario, policies, get_episode_seeds(seed, episodes), pool, report_progress
    )


def map_episodes(
    function: Callable[[tuple[EvaluatedPolicy, int]], Result],
    scenario: Scenario,
    policies: Sequence[str],
    seeds: range,
    pool: Executor,
    report_progress: ProgressCallback,
) -> dict[str, list[Result]]:
    """Map `function` over all policies and seeds. Raises `InputError` first if a policy cannot run."""
    evaluated_policies = [EvaluatedPolicy(spec) for spec in dict.fromkeys(policies)]
    for evaluated_policy in evaluated_policies:
        evaluated_policy.check(scenario, seeds[0])
    evaluated_policies = run_jobs(
        pool, partial(EvaluatedPolicy.prepare, scenario=scenario), evaluated_policies
    )
    jobs = [
        (evaluated_policy, episode_seed) for episode_seed in seeds for evaluated_policy in evaluated_policies
    ]
    results = run_jobs(pool, function, jobs, report_progress)
    return {
        evaluated_policy.spec: results[index :: len(evaluated_policies)]
        for index, evaluated_policy in enumerate(evaluated_policies)
    }


def run_episode(
    job: tuple[EvaluatedPolicy, int], scenario: Scenario, rounds: int, *, histograms: bool = False
) -> EpisodeResult:
    """Run `rounds` rounds for the `(policy, seed)` pair `job`. `histograms` adds latency and SINR counts."""
    evaluated_policy, seed = job
    episode = evaluated_policy.create_episode(scenario, seed)
    recorder = EpisodeRecorder(episode)
    if histograms:
        episode.on_telemetry = recorder.histograms.add_batch
    for remaining_rounds in range(rounds, 0, -1):
        if evaluated_policy.name == URLLC_ONLY:
            episode.ingest_batch(episode.factory.run_idle(IDLE_ROUND_S))
        else:
            recorder.add_round(episode.step(remaining_rounds=remaining_rounds))
    return recorder.build_result()
