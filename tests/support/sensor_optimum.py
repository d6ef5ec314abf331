"""The minimum cost of any rule, by dynamic programming on the true distributions.

It shares no code with the controller: other grids, every action tried, and the dual maximised by SciPy.
"""

import numpy as np
from scipy import optimize, stats

INTERARRIVAL_BIN_COUNT = 16


def make_interarrival_distribution(settings):
    mean_s, spread_s = settings.mean_gap_s, settings.mean_gap_s * settings.jitter
    return {
        "half-normal": stats.halfnorm(scale=mean_s * np.sqrt(np.pi / 2)),
        "exponential": stats.expon(scale=mean_s),
        "periodic": stats.triang(0.5, mean_s - spread_s, 2 * spread_s),
    }[settings.arrivals]


def project_onto_grid(nodes, values, weights):
    """Distribute each row's weighted values over the adjacent nodes, preserving the mean."""
    position = np.interp(values, nodes, np.arange(len(nodes)))
    low = np.minimum(position.astype(int), len(nodes) - 2)
    mass = np.zeros((len(values), len(nodes)))
    rows = np.arange(len(values))[:, None]
    np.add.at(mass, (rows, low), weights * (low + 1 - position))
    np.add.at(mass, (rows, low + 1), weights * (position - low))
    return mass


class PowerControlProblem:
    """Axes are inter-arrival bin, queuing delay, gain and airtime."""

    def __init__(self, settings):
        self.limits = np.array([settings.violation_probability, settings.age_cost_limit])
        distribution, limit_s, beta = (
            make_interarrival_distribution(settings),
            settings.queue_limit_s,
            settings.age_exponent,
        )
        queues_s = limit_s * np.append(np.linspace(0, 1.2, 97), np.geomspace(1.25, 12, 24))
        beyond_s = limit_s + distribution.ppf(
            np.append(np.geomspace(1e-6, 0.01, 9), np.linspace(0.02, 0.999, 60))
        )
        self.finishes_s = np.unique([*queues_s, *beyond_s])
        self.risk = distribution.cdf(self.finishes_s - limit_s)

        edges_s = np.linspace(
            distribution.ppf(0), distribution.ppf(1 - 1e-6), 40 * INTERARRIVAL_BIN_COUNT + 1
        )
        interarrivals_s, shares = (edges_s[1:] + edges_s[:-1]) / 2, np.diff(distribution.cdf(edges_s))
        shares /= shares.sum()
        cell = (
            np.minimum((interarrivals_s - edges_s[0]) / (distribution.ppf(0.995) - edges_s[0]), 0.999)
            * INTERARRIVAL_BIN_COUNT
        )
        cells = (
            [cell.astype(int) == each for each in range(INTERARRIVAL_BIN_COUNT)] if beta != 1 else [cell >= 0]
        )
        waits_s = np.maximum(self.finishes_s[:, None] - interarrivals_s, 0)
        self.next = np.hstack([project_onto_grid(queues_s, waits_s[:, mask], shares[mask]) for mask in cells])

        fading_edges = 10 ** (np.arange(-60, 13, 1.5) / 10)
        direct = settings.rice_factor_lin
        fading_distribution = (
            stats.ncx2(2, 2 * direct, scale=1 / (2 + 2 * direct)) if direct else stats.expon()
        )
        self.gain_shares = np.diff([0, *fading_distribution.cdf(fading_edges[:-1]), 1])
        fading = np.append(1e-6, np.sqrt(fading_edges[1:] * fading_edges[:-1]))
        share_hz = settings.bandwidth_hz / settings.count
        noise_w = 10 ** (settings.noise_dbm_per_hz / 10 - 3) * share_hz
        snr_per_w = (settings.mean_gain_lin * fading / noise_w)[:, None]

        fastest_s = settings.packet_bits / share_hz / np.log2(1 + snr_per_w * settings.max_power_w)
        latest_s = self.finishes_s[-1]
        if settings.rule == "default":
            latest_s = limit_s + distribution.ppf(settings.violation_probability)
        slowest_s = np.maximum(latest_s - queues_s[:, None, None], fastest_s)
        airtime_s = fastest_s * (slowest_s / fastest_s) ** np.linspace(0, 1, 80)
        self.cost = (2 ** (settings.packet_bits / share_hz / airtime_s) - 1) / snr_per_w
        if settings.objective == "energy":
            self.cost = self.cost * airtime_s
        self.finish_s = queues_s[:, None, None] + airtime_s
        fine_s = np.linspace(0, self.finish_s.max(), 20_000)
        means = [
            np.average((interarrivals_s[mask] + fine_s[:, None]) ** beta, 1, shares[mask]) for mask in cells
        ]
        self.age = np.array([np.interp(self.finish_s, fine_s, mean / beta) for mean in means])
        self.full_power = self.evaluate_policy(np.zeros((*self.age.shape[:-1], 1), int))
        self.latest = self.full_power

    def evaluate_policy(self, choice):
        """A policy's mean cost, violation rate and age cost, and their relative values."""
        cost, finish_s, age = (
            np.take_along_axis(np.broadcast_to(each, self.age.shape), choice, -1).reshape(-1, choice.shape[2])
            for each in (self.cost, self.finish_s, self.age)
        )
        steps = [self.next @ cost @ self.gain_shares, self.risk, self.next @ age @ self.gain_shares]
        system = np.eye(len(self.risk)) - self.next @ project_onto_grid(
            self.finishes_s, finish_s, self.gain_shares
        )
        system[:, 0] = 1
        values = np.linalg.lstsq(system, np.transpose(steps))[0]
        return values[0], np.vstack([np.zeros(3), values[1:]])

    def evaluate_dual(self, multipliers):
        """Minimize the Lagrangian over all policies: a lower bound on the cost of any feasible rule."""
        weights = np.append(1, multipliers)
        for _ in range(30):
            before, values = self.latest
            total = self.cost + np.interp(self.finish_s, self.finishes_s, values @ weights)
            self.latest = self.evaluate_policy((total + multipliers[1] * self.age).argmin(-1, keepdims=True))
            means = self.latest[0]
            if abs((before - means) @ weights) < 1e-4 * means[0]:
                break
        return means[0] + multipliers @ (means[1:] - self.limits), means


def compute_min_cost(settings):
    """Mean power or energy. None if full power uses over half the violation limit or the whole age limit."""
    problem = PowerControlProblem(settings)
    full_cost, *used = problem.full_power[0]
    if used[0] > problem.limits[0] / 2 or used[1] > problem.limits[1]:
        return None
    units = full_cost / problem.limits
    log_multipliers, best = np.array([-12.0, -30.0]), -np.inf

    def compute_log_excess(log_multiplier, limit):
        nonlocal best
        log_multipliers[limit] = log_multiplier
        bound, means = problem.evaluate_dual(units * np.exp(log_multipliers))
        best = max(best, bound)
        return np.log(max(means[1 + limit] / problem.limits[limit], 1e-9))

    for _ in range(8):
        before = best
        for limit in (1, 0):
            if compute_log_excess(-30, limit) > 0:
                compute_log_excess(
                    optimize.brentq(compute_log_excess, -30, 8, args=(limit,), xtol=0.03), limit
                )
        if best - before < 5e-4 * best:
            break
    return best
