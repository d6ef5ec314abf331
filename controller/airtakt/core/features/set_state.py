"""The state of the set network: one row per eligible learner, for any site and any telemetry grade.

Times are encoded as log ratios to the expected round duration, so the same weights apply to any model size
and bandwidth. The feature names are part of the schema fingerprint and must not change.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from airtakt.core.arrays import Bools, Floats, fill_nan
from airtakt.core.features.finish_times import FinishTimes, compute_warm_up_order, estimate_finish_times
from airtakt.core.features.observation import Feature, FeatureBlock, Schema
from airtakt.core.features.situation import LINK_QUALITY, Situation
from airtakt.core.reductions import count_true, find_max
from airtakt.core.selection import compute_cumulative_cell_load
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.measurement_tracker import MeasurementTracker
from airtakt.core.state.network import LINK_MEASURES
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Direction

UP, DOWN = Direction.UPLINK.value, Direction.DOWNLINK.value
_SINR = Feature(8, 8, optional=True)

LEARNERS = FeatureBlock(
    {
        "airtime_share": Feature(0.3, 0.3),
        "log_airtime": Feature(-1.3, 0.8),
        "log_cell_load": Feature(0, 0.7),
        "load_rank": Feature(0, 0.7),
        "log_finish": Feature(0, 0.7),
        "finish_rank": Feature(0, 0.7),
        "place_in_cell": Feature(0.4, 0.3),
        "cell_lead": Feature(-0.4, 0.4),
        "best_cell": Feature(),
        "neighbour_lead": Feature(-0.4, 0.4, optional=True),
        "last_finish": Feature(-0.3, 0.3, optional=True),
        "cell_last_finish": Feature(-0.2, 0.3, optional=True),
        "cell_last_load": Feature(0, 0.6, optional=True),
        "in_best_round": Feature(),
        "last_regret": Feature(0.1, 0.15),
        "best_round_with_it": Feature(0.1, 0.2, optional=True),
        "usual_round_with_it": Feature(0.15, 0.2),
        "best_round": Feature(0, 0.7, optional=True),
        "worst_round": Feature(0.2, 0.25),
        "place_beyond_best": Feature(0, 0.3),
        "overreach": Feature(0, 0.1),
        "opening": Feature(),
        "opening_rank": Feature(0, 0.7),
        "timings": Feature(2, 1.5),
        "surprise": Feature(0, 0.3, optional=True),
        "cell_surprise": Feature(0, 0.2),
        "rank": Feature(1.5, 0.3, optional=True),
        "log_compute": Feature(-2, 1.5, optional=True),
        "compute_spread": Feature(0.2, 0.3),
        "link_sinr_db": _SINR,
        "reference_sinr_db": _SINR,
        "uplink_sinr_db": _SINR,
        "downlink_sinr_db": _SINR,
        "rsrp_dbm": Feature(-75, 10, optional=True),
        "cqi": Feature(10, 4, optional=True),
        "log_link_age_s": Feature(0, 2),
        "backlog": Feature(0, 0.5),
        "selected": Feature(),
        "straggled": Feature(),
        "timeouts": Feature(),
        "suspicion": Feature(0, 2),
        "cell_strain": Feature(0, 2),
        "neighbour_strain": Feature(0, 2),
        "site_strain": Feature(0, 2, optional=True),
        "log_cell_size": Feature(0, 1),
        "log_cells": Feature(1, 1),
        "log_min_updates": Feature(2.3, 1),
        "chosen_share": Feature(0.4, 0.3),
        "log_round": Feature(-2, 1),
        "site_compute_share": Feature(0.2, 0.3),
        "site_compute_spread": Feature(0.2, 0.3),
    }
)


def compute_learner_features(situation: Situation, times: FinishTimes, *, runs_trials: bool) -> Floats:
    """Return the scaled `LEARNERS` block. `runs_trials` is that of `compute_warm_up_order`."""
    request, history, cell = situation.request, situation.history, situation.cell
    count, n = len(situation), situation.request.min_updates
    (airtime_s, airtime_residual, cell_residual), compute_s, _, _, finish_s, round_s = times
    load_s = compute_cumulative_cell_load(airtime_s, cell, airtime_s)
    warm_up_order = compute_warm_up_order(situation, times, runs_trials=runs_trials)

    log_compute_s = situation.transfer_mean("log_compute_s")
    spread = np.sqrt(np.maximum(situation.transfer_mean("log_compute_s_squared") - log_compute_s**2, 0.0))
    is_measured = ~np.isnan(spread)
    backlog_bytes = situation.links["last"][..., LINK_MEASURES.index("buffer_bytes")]
    cell_burn_rate, neighbour_burn_rate, site_burn_rate = _compute_burn_rates(situation)
    sinr_db = situation.link_mean("sinr_db")
    cell_position = compute_cumulative_cell_load(np.ones(count), cell, finish_s)
    airtime_share, finish_share, cell_count = (
        airtime_s / round_s,
        finish_s / round_s,
        len(situation.cell_sizes),
    )

    values = {
        "airtime_share": airtime_share,
        "log_airtime": np.log(airtime_share),
        "log_cell_load": np.log(load_s / round_s),
        "load_rank": compute_log_ranks(load_s, n),
        "log_finish": np.log(finish_share),
        "finish_rank": compute_log_ranks(finish_s, n),
        "place_in_cell": cell_position / n,
        **_compute_cell_rank_features(situation, finish_share),
        "opening": warm_up_order is not None,
        "opening_rank": 0 if warm_up_order is None else compute_log_ranks(warm_up_order, n),
        "timings": situation.site_history["timings"],
        "surprise": airtime_residual,
        "cell_surprise": cell_residual,
        "rank": situation.link_mean("rank")[:, DOWN],
        **_compute_last_round_features(situation, airtime_share),
        **_compute_regret_features(situation, cell_position, round_s),
        "log_compute": log_compute_s - np.log(round_s),
        "compute_spread": spread,
        "link_sinr_db": situation.sinr_db[:, DOWN],
        "reference_sinr_db": situation.link_mean("reference_sinr_db")[:, DOWN],
        "uplink_sinr_db": sinr_db[:, UP],
        "downlink_sinr_db": sinr_db[:, DOWN],
        "rsrp_dbm": situation.link_mean("rsrp_dbm")[:, DOWN],
        "cqi": situation.link_mean("cqi")[:, DOWN],
        "log_link_age_s": np.log1p(situation.link_age_s),
        "backlog": np.fmax(backlog_bytes[:, UP], backlog_bytes[:, DOWN]) / situation.payload_bytes,
        "selected": history["selected"],
        "straggled": history["selected"] & ~history["counted"],
        "timeouts": history["timeouts"],
        "suspicion": situation.site.history.compute_downtime_z_scores()[situation.learners],
        "cell_strain": cell_burn_rate,
        "neighbour_strain": neighbour_burn_rate,
        "site_strain": site_burn_rate,
        "log_cell_size": np.log(situation.cell_sizes * (cell_count / count))[cell],
        "log_cells": np.log(float(cell_count)),
        "log_min_updates": np.log(float(n)),
        "chosen_share": n / count,
        "log_round": np.log(round_s / request.timeout_s),
        "site_compute_share": np.add.reduce(compute_s) / count / round_s,
        "site_compute_spread": np.add.reduce(spread[is_measured]) / max(count_true(is_measured), 1),
    }
    return LEARNERS.scale(count, values)


def compute_log_ranks(sort_key: Floats, n: int) -> Floats:
    """Return log ranks, negative for the `n` smallest of `sort_key`. Ties share a rank."""
    log_ranks: Floats = np.log((sort_key[sort_key.argsort()].searchsorted(sort_key) + 0.5) / n)
    return log_ranks


def _compute_cell_rank_features(situation: Situation, finish: Floats) -> dict[str, Floats]:
    """Rank cells by their count of fast learners. Using one cell avoids inter-cell interference."""
    cell, site = situation.cell, situation.site
    fast_count = np.bincount(cell, 1.0 / (1.0 + finish * finish))
    lead = np.log(fast_count / find_max(fast_count))[cell]
    by_site_cell = np.full(len(site.network.cells) + 1, np.nan)
    by_site_cell[situation.site_cell] = lead
    by_site_cell[-1] = np.nan
    return {
        "cell_lead": lead,
        "best_cell": lead == 0.0,
        "neighbour_lead": by_site_cell[situation.neighbour_cell],
    }


def _compute_last_round_features(situation: Situation, airtime_share: Floats) -> dict[str, Floats]:
    """Return the last round's relative finish times per learner and per cell, and its cell loads."""
    cell, history = situation.cell, situation.history
    total_s = situation.site.history.transfers.get_last("total_s")[:, 0][situation.learners]
    finish = np.log(np.where(history["counted"], np.maximum(total_s, 1e-6), np.nan))
    cell_finish = np.full(len(situation.cell_sizes), np.nan)
    np.fmax.at(cell_finish, cell, finish)
    slowest, load = np.fmax.reduce(cell_finish), np.bincount(cell, airtime_share * history["selected"])
    return {
        "last_finish": finish - slowest,
        "cell_last_finish": (cell_finish - slowest)[cell],
        "cell_last_load": np.log(np.where(load > 0.0, load, np.nan))[cell],
    }


def _compute_regret_features(
    situation: Situation, cell_position: Floats, round_s: float
) -> dict[str, Floats | float]:
    """Compare each learner's rounds with this run's best, to capture effects absent from reports."""
    cell, history = situation.cell, situation.history
    best_log_s = np.fmin.reduce(history["best_log_s"])
    best_regret, mean_regret = history["best_log_s"] - best_log_s, history["usual_log_s"] - best_log_s
    in_best_round, last_regrets = best_regret == 0.0, fill_nan(mean_regret[history["selected"]], 0.0)
    beyond_best = cell_position - np.bincount(cell, in_best_round)[cell]
    cell_regret = np.zeros(len(situation.cell_sizes))
    np.fmax.at(cell_regret, cell, best_regret)
    return {
        "best_round": best_log_s - np.log(round_s),
        "in_best_round": in_best_round,
        "last_regret": np.add.reduce(last_regrets) / max(len(last_regrets), 1),
        "best_round_with_it": best_regret,
        "usual_round_with_it": mean_regret,
        "worst_round": np.fmax.reduce(mean_regret),
        "place_beyond_best": beyond_best / situation.request.min_updates,
        "overreach": np.where(beyond_best > 0.0, cell_regret[cell], 0.0),
    }


def _compute_burn_rates(situation: Situation) -> tuple[Floats, Floats, float]:
    """Return log(1 + burn rate) of the URLLC devices for each learner's cell, neighbour cell and the site.

    The burn rate is downtime over error budget. A learner's uplink interferes with its neighbour cell; its
    downlink interferes with devices that report its serving cell as their neighbour.
    """
    site = situation.site
    flows = site.availability.flows
    error_budget_s = site.availability.error_budget_ratio * np.maximum(flows["observed_s"], 1e-3)
    burn_rate = (flows["downtime_s"] / error_budget_s).reshape(-1, DIRECTIONS)
    urllc, bins = slice(len(burn_rate)), len(site.network.cells) + 1
    downlink_burn_rate = np.bincount(situation.link_neighbour_cell[urllc] + 1, burn_rate[:, DOWN], bins)
    uplink_burn_rate = np.bincount(situation.link_cell[urllc] + 1, burn_rate[:, UP], bins)
    downlink_burn_rate[0] = uplink_burn_rate[0] = 0
    site_burn_rate = float(np.log1p(find_max(burn_rate))) if np.count_nonzero(flows["packets"]) else np.nan
    return (
        np.log1p(downlink_burn_rate)[situation.site_cell + 1],
        np.log1p(uplink_burn_rate)[situation.neighbour_cell + 1],
        site_burn_rate,
    )


def _compute_features(situation: Situation) -> Floats:
    return compute_learner_features(situation, estimate_finish_times(situation), runs_trials=True)


SET_SCHEMA = Schema("set", 1, {"learners": LEARNERS}, _compute_features)

Coverage: TypeAlias = Literal["measured", "derived", "missing"]


def compute_input_coverage(site: Site, dead_sources: Sequence[str] = ()) -> dict[str, Coverage]:
    """Return for each input of the set network whether a source other than `dead_sources` provides it."""
    learners = slice(len(site.inventory.urllc), site.inventory.first_sensor)

    def find_measured(measurements: MeasurementTracker, measure: str) -> Bools:
        is_dead = site.find_from_sources(measurements.records, dead_sources)
        return ~(np.isnan(measurements.get_last(measure)) | is_dead)

    def is_reported(measure: str, direction: slice | int = slice(None)) -> bool:
        return bool(find_measured(site.network.links, measure)[learners, direction].any())

    def classify_coverage(measured: bool, derived: bool = False) -> Coverage:
        return "measured" if measured else "derived" if derived else "missing"

    transfers, is_observed = site.history.transfers, site.availability.flows["observed_s"] > 0
    return {
        "link_sinr_db": classify_coverage(
            is_reported("reference_sinr_db"), any(map(is_reported, LINK_QUALITY))
        ),
        "uplink_sinr_db": classify_coverage(is_reported("sinr_db", UP)),
        "downlink_sinr_db": classify_coverage(is_reported("sinr_db", DOWN)),
        **{
            name: classify_coverage(is_reported(name))
            for name in ("rsrp_dbm", "cqi", "buffer_bytes", "cell", "neighbour_cell")
        },
        "cell_prbs": classify_coverage(bool(find_measured(site.network.loads, "total_prbs").any())),
        "compute_s": classify_coverage(not np.isnan(transfers.get_last("log_compute_s")).all()),
        "urllc_downtime_s": classify_coverage(bool((is_observed & site.find_live_flows(dead_sources)).any())),
    }
