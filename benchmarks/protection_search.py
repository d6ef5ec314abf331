"""A search over selections for the lowest violation share on `paper`, with and without a round time limit.

    python benchmarks/protection_search.py [--episodes 3]

Unlike a policy, the search tries each candidate on the episode's own channel. A mixed-integer program then
shares the time between the candidates, and that schedule is scored on other random draws.
It takes about 1 CPU minute.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from airtakt.cli.output import print_table
from airtakt.core.rounds import FULL_BITS, Plan
from airtakt.core.state.site import Site
from airtakt_twin.evaluation.comparison import get_episode_seeds
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.factory import Factory

LAYOUTS = range(5)
SEED = 1
SAMPLED_COUNT, FAST_COUNT, SLOW_COUNT = 200, 14, 8
TRIAL_ROUNDS, REFINEMENT_COUNT, EPISODE_ROUNDS = 6, 3, 25
MAX_DOWNTIME_SHARE, TARGET_DOWNTIME_SHARE = 0.01, 0.006
"""Downtime above the target has a small cost, which leaves a margin for the estimation error."""
ROUND_TIME_RATIOS = (0.64, 0.8, np.inf)
"""Limits on the mean round time, relative to that of `random:15`."""


class Measurement(NamedTuple):
    delays_s: list[float]
    downtime_s: np.ndarray
    """Per URLLC flow."""

    def merge_measurement(self, other):
        return Measurement(self.delays_s + other.delays_s, self.downtime_s + other.downtime_s)

    @property
    def downtime_share(self):
        return self.downtime_s / sum(self.delays_s)


def run_selections(factory, draw, selections):
    """Run one round for each array of learner indices in `selections`, on the random streams `draw`."""
    fork, site, delays_s = factory.fork(draw, radio_reports=False), Site(), []
    site.update_inventory(fork.inventory)
    names, training = fork.scenario.learner_names, fork.scenario.training
    for index, selection in enumerate(selections):
        bits = (FULL_BITS,) * len(selection)
        plan = Plan(
            run="search",
            round=index,
            devices=tuple(names[learner] for learner in selection),
            min_updates=training.min_updates,
            download_bits=bits,
            upload_bits=bits,
            timeout_s=training.timeout_s,
            policy="search",
        )
        telemetry, outcome = fork.run_round(plan)
        site.ingest(telemetry)
        delays_s.append(outcome.delay_s)
    flows = site.availability.flows
    return Measurement(delays_s, flows["downtime_s"][flows["packets"] > 0])


def sample_candidates(factory, rng):
    """Sample sets that vary the load per cell, the learners' geometry and the over-selection.

    Return the fastest of them, and of the others those with the least downtime in their worst flow.
    """
    first_learner = len(factory.scenario.urllc_names)
    gains_lin, cells = factory.channel.mean_gain_lin[first_learner:], factory.serving_cells[first_learner:]
    serving_lin = gains_lin[np.arange(len(cells)), cells]
    geometry_db = 10 * np.log10(serving_lin / (gains_lin.sum(axis=1) - serving_lin))
    measurements = {}
    for _ in range(SAMPLED_COUNT):
        scores = geometry_db + rng.uniform(0, 3) * rng.standard_normal(len(cells))
        rank_in_cell = ((cells[:, None] == cells) & (scores[:, None] < scores)).sum(axis=1)
        weights = rng.dirichlet(np.full(cells.max() + 1, rng.choice([0.3, 1, 5]))) + 1e-9
        count = factory.scenario.training.min_updates + rng.choice([0, 0, 0, 0, 1, 2])
        selection = tuple(sorted(np.argsort((rank_in_cell + 0.5) / weights[cells])[:count]))
        if selection not in measurements:
            measurements[selection] = run_selections(factory, 1, [selection])
    by_delay = sorted(measurements, key=lambda selection: measurements[selection].delays_s[0])
    by_downtime = sorted(by_delay[FAST_COUNT:], key=lambda other: measurements[other].downtime_share.max())
    return by_delay[:FAST_COUNT] + by_downtime[:SLOW_COUNT]


def solve_round_shares(measurements, max_round_s):
    """Return each candidate's share of the rounds that minimizes the estimated number of violations.

    The variables are a time share per candidate, then a violation flag and the excess downtime per flow.
    """
    downtime = np.array([measurement.downtime_share for measurement in measurements]).T
    rates_hz = np.array([1 / np.mean(measurement.delays_s) for measurement in measurements])
    flow_count, candidate_count = downtime.shape
    identity, zeros, padding = np.eye(flow_count), np.zeros((flow_count,) * 2), np.zeros(2 * flow_count)
    solution = milp(
        np.concatenate([-1e-3 * rates_hz, np.ones(flow_count), np.full(flow_count, 30)]),
        integrality=np.repeat([0, 1, 0], [candidate_count, flow_count, flow_count]),
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(np.append(np.ones(candidate_count), padding), 1, 1),
            LinearConstraint(np.append(rates_hz, padding), lb=min(1 / max_round_s, rates_hz.max())),
            LinearConstraint(np.hstack([downtime, -identity, zeros]), ub=MAX_DOWNTIME_SHARE),
            LinearConstraint(np.hstack([downtime, zeros, -identity]), ub=TARGET_DOWNTIME_SHARE),
        ],
    )
    round_rates_hz = solution.x[:candidate_count].clip(0) * rates_hz
    return round_rates_hz / round_rates_hz.sum()


def search_episode(factory, candidates, rng):
    """Return the measurements of `random:15`, and of the best schedule for each of `ROUND_TIME_RATIOS`."""
    learner_count, min_updates = len(factory.scenario.learner_names), factory.scenario.training.min_updates
    random_selections = [rng.permutation(learner_count)[:min_updates] for _ in range(EPISODE_ROUNDS)]
    results = [run_selections(factory, 0, random_selections)]
    measurements = [run_selections(factory, 2, [selection] * TRIAL_ROUNDS) for selection in candidates]
    for ratio in ROUND_TIME_RATIOS:
        max_round_s = ratio * np.mean(results[0].delays_s)
        # The solver favors candidates whose downtime was underestimated, so those are measured again.
        for _ in range(REFINEMENT_COUNT):
            for index in np.flatnonzero(solve_round_shares(measurements, max_round_s) > 0.15):
                draw = 2 + len(measurements[index].delays_s)
                trial = run_selections(factory, draw, [candidates[index]] * TRIAL_ROUNDS)
                measurements[index] = measurements[index].merge_measurement(trial)
        cumulative_shares = solve_round_shares(measurements, max_round_s).cumsum()
        indices = cumulative_shares.searchsorted((np.arange(EPISODE_ROUNDS) + 0.5) / EPISODE_ROUNDS)
        results.append(run_selections(factory, 0, [candidates[index] for index in indices]))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=3)
    seeds, rows = get_episode_seeds(SEED, parser.parse_args().episodes), []
    for layout in LAYOUTS:
        scenario, rng = load_scenario("paper", [f"layout={layout}"]), np.random.default_rng(layout)
        candidates = sample_candidates(Factory(scenario, 0), rng)
        episodes = [search_episode(Factory(scenario, seed), candidates, rng) for seed in seeds]
        medians_s = np.median([[result.delays_s for result in episode] for episode in episodes], axis=(0, 2))
        downtime = np.array([[result.downtime_share for result in episode] for episode in episodes])
        rows.append([(downtime > MAX_DOWNTIME_SHARE).mean(axis=(0, 2)), medians_s / medians_s[0] - 1])
    print_table(
        "Violation share and median round against random:15, by limit on the mean round time",
        ["layout", "random:15", *(f"limit {ratio:g}" for ratio in ROUND_TIME_RATIOS)],
        [
            [label, *(f"{share:.3f}, {change:+.0%}" for share, change in zip(*row, strict=True))]
            for label, row in zip([*map(str, LAYOUTS), "mean"], [*rows, np.mean(rows, axis=0)], strict=True)
        ],
    )


if __name__ == "__main__":
    main()
