"""The two benchmarks of Ganjalizadeh et al., and every number that their section VII states."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.episode_result import EpisodeResult
from airtakt_twin.evaluation.policies import URLLC_ONLY, EvaluatedPolicy
from airtakt_twin.reproduction.claims import Estimate, Finding, Published
from airtakt_twin.reproduction.measures import Measures
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress

AGENTS = ("paper-sac", "sac", "cell-search")
"""The policies that take the role of the paper's agent, in the order of the estimates of a `Finding`."""
_AGENT = "the agent"


class Claim(NamedTuple):
    quantity: str
    """With a `{}` for each policy."""
    measure: Callable[..., Estimate]
    policies: tuple[str, ...]
    published: Published


@dataclass(frozen=True)
class Benchmark:
    scenario: Scenario
    results: Mapping[str, Sequence[EpisodeResult]]
    findings: Sequence[Finding]


def _make_median_claim(policy: str, baseline: str, published: Published) -> Claim:
    return Claim("Median round, {} against {}", Measures.compute_median_change, (policy, baseline), published)


def _make_max_delay_claim(policy: str, baseline: str, published: Published) -> Claim:
    return Claim(
        "Longest round, {} against {}", Measures.compute_max_delay_change, (policy, baseline), published
    )


def _make_violation_claim(policy: str, published: Published) -> Claim:
    return Claim("Violation share, {}", Measures.compute_violation_share, (policy,), published)


def _make_agent_claim(quantity: str, measure: Callable[..., Estimate], published: Published) -> Claim:
    return Claim(quantity, measure, (_AGENT,), published)


_SLOWER = Published(0, "+.0%", "above")
_CLAIMS = {
    "paper": (
        _make_median_claim(_AGENT, "random:15", Published(-0.36, "+.0%", lower_is_better=True)),
        _make_max_delay_claim(_AGENT, "random:20", Published(-0.43, "+.0%", lower_is_better=True)),
        _make_agent_claim(
            "Longest round of {}, s",
            Measures.compute_max_delay_s,
            Published(2.6, ".1f", lower_is_better=True),
        ),
        _make_median_claim("random:20", "random:15", _SLOWER),
        _make_median_claim("random:30", "random:20", _SLOWER),
        _make_median_claim("random:50", "random:30", _SLOWER),
        _make_median_claim("slicing:15", "random:15", _SLOWER),
        _make_median_claim("slicing:20", "random:20", _SLOWER),
        _make_max_delay_claim("random:15", "random:20", _SLOWER),
        _make_violation_claim(URLLC_ONLY, Published(0.012, ".3f")),
        _make_violation_claim("slicing:15", Published(0.014, ".3f")),
        _make_violation_claim("random:15", Published(0.1, ".3f", "about")),
        _make_violation_claim("random:20", Published(0.1, ".3f", "about")),
        _make_violation_claim(_AGENT, Published(0.013, ".3f", lower_is_better=True)),
        Claim(
            "Violation share, {} less {}",
            Measures.compute_violation_difference,
            (_AGENT, "random:15"),
            Published(-0.087, "+.3f", "about", lower_is_better=True),
        ),
        _make_agent_claim(
            "Rounds in which {} adds a spare",
            Measures.compute_over_selection_share,
            Published(0.4, ".0%", "above"),
        ),
        _make_agent_claim(
            "Learners that {} selects in over 90 % of rounds",
            Measures.count_frequent_learners,
            Published(9, ".0f"),
        ),
        _make_agent_claim(
            "Learners that {} selects in 10 to 90 %",
            Measures.compute_occasional_share,
            Published(0.24, ".0%"),
        ),
    ),
    "paper-random": (
        _make_median_claim(_AGENT, "random:15", Published(-0.30, "+.0%", lower_is_better=True)),
        _make_max_delay_claim(_AGENT, "random:20", Published(-0.15, "+.0%", lower_is_better=True)),
        # The paper says only that slicing's share is more than twice these two.
        _make_violation_claim("slicing:15", Published(0.02, ".3f")),
        _make_violation_claim(URLLC_ONLY, Published(0.01, ".3f", "below")),
        _make_violation_claim(_AGENT, Published(0.01, ".3f", "below")),
    ),
}
_SLICING = ("slicing:15", "slicing:20")
POLICIES = {
    "paper": (*(f"random:{count}" for count in (15, 20, 30, 40, 50)), *_SLICING, *AGENTS, URLLC_ONLY),
    "paper-random": ("random:15", "random:20", *_SLICING, *AGENTS, URLLC_ONLY),
}


def reproduce_selection(
    pool: Executor,
    *,
    episodes: int = 30,
    rounds: int = 50,
    seed: int = 0,
    overrides: Sequence[str] = (),
    report: ProgressCallback = ignore_progress,
) -> list[Benchmark]:
    """Run both benchmarks; figures and tables share their episodes.

    Raises `InputError` for invalid `overrides`.
    """
    scenarios = {name: load_scenario(name, overrides) for name in POLICIES}
    for scenario in scenarios.values():
        EvaluatedPolicy(AGENTS[0]).check(scenario, seed)  # Fail before the first benchmark runs.
    job_count, completed_count = episodes * sum(map(len, POLICIES.values())), 0

    def report_progress(*_: float) -> None:
        nonlocal completed_count
        completed_count += 1
        report(completed_count, job_count)

    benchmarks = []
    for name, scenario in scenarios.items():
        results = evaluate_policies(
            scenario,
            POLICIES[name],
            pool,
            episodes=episodes,
            rounds=rounds,
            seed=seed,
            report_progress=report_progress,
        )
        measures = Measures(results, scenario.training.min_updates)
        benchmarks.append(
            Benchmark(scenario, results, [_evaluate_claim(claim, measures) for claim in _CLAIMS[name]])
        )
    return benchmarks


def _evaluate_claim(claim: Claim, measures: Measures) -> Finding:
    def measure_agent(agent: str) -> Estimate:
        return claim.measure(measures, *(agent if name == _AGENT else name for name in claim.policies))

    estimates = map(measure_agent, AGENTS if _AGENT in claim.policies else AGENTS[:1])
    return Finding(claim.quantity.format(*claim.policies), claim.published, *estimates)
