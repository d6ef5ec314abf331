"""Random scenario generation, for training and evaluating policies that must generalize to unseen halls."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from airtakt_twin.scenario.network import Carrier
from airtakt_twin.scenario.ran import MIN_RANGE_PRBS

Choice = TypeVar("Choice")

# Cell height, then the clutter's density, size and height (TR 38.901, Table 7.8-7).
_CLUTTER = {
    "SL": (1.5, 0.2, 10.0, 2.0),
    "DL": (1.5, 0.6, 2.0, 6.0),
    "SH": (8.0, 0.2, 10.0, 2.0),
    "DH": (8.0, 0.6, 2.0, 6.0),
}
# Cell grid (rows, columns) to sampling weight. Most halls are small, so the mean episode is cheap.
_GRIDS = {(1, 1): 14, (1, 2): 18, (1, 3): 14, (2, 2): 28, (2, 3): 14, (2, 4): 6, (3, 3): 3, (3, 4): 3}
MAX_LEARNER_COUNT = 200
ROAMING_PROBABILITY = 0.3
BACKGROUND_PROBABILITY = 0.3
VENDOR_PROBABILITY = 0.3
MAX_STOCK_CELL_COUNT = 3


class ParameterSampler:
    """Seeded sampling of scenario parameters."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, *b"hall"])

    def choose(self, choices: Sequence[Choice], relative_weights: Sequence[float] | None = None) -> Choice:
        """Sample one of `choices` in proportion to `relative_weights` (default: uniformly)."""
        weights = np.array(relative_weights or [1] * len(choices))
        return choices[self.rng.choice(len(choices), p=weights / weights.sum())]

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Sample log-uniformly from [`low`, `high`], rounded to three significant digits."""
        return float(f"{low * (high / low) ** self.rng.random():.3g}")

    def sample_value_or_zero(self, probability: float, value: float) -> float:
        """Return `value` with the given `probability`, otherwise 0."""
        return value if self.rng.random() < probability else 0.0


def draw_settings(seed: int, provided: Mapping[str, Any], *, draws_ran: bool) -> dict[str, Any]:
    """Sample nested scenario settings consistent with the counts and clutter type in `provided`.

    With `draws_ran`, some halls have a vendor's gNB.
    """
    sampler = ParameterSampler(seed)
    rows, columns = sampler.choose([*_GRIDS], [*_GRIDS.values()])
    if (cell_count := provided.get("cells", {}).get("count", rows * columns)) != rows * columns:
        rows, columns = math.isqrt(cell_count), math.ceil(cell_count / math.isqrt(cell_count))
    clutter = provided.get("hall", {}).get("clutter", sampler.choose([*_CLUTTER], (1, 1, 1, 2)))
    cell_height_m, density, size_m, clutter_height_m = _CLUTTER[clutter]
    spacing_m = sampler.sample_log_uniform(15, 45)
    carrier = _draw_carrier(sampler)

    learner_count = min(max(round(cell_count * sampler.sample_log_uniform(4, 20)), 4), MAX_LEARNER_COUNT)
    learner_groups = {} if provided.get("learners") else {"learner": _draw_learners(sampler, learner_count)}
    learner_count = sum(group["count"] for group in provided.get("learners", {}).values()) or learner_count
    min_updates = min(max(round(learner_count * sampler.sample_log_uniform(0.15, 0.5)), 2), learner_count)
    min_updates = provided.get("training", {}).get("min_updates", min_updates)
    if learner_groups:
        learner_groups["learner"]["count"] = max(learner_count, min_updates)
    robots = _draw_robots(sampler, cell_count, tdd=bool(carrier["tdd_pattern"]))
    max_availability = max(
        group.get("availability", 0) for group in (provided.get("urllc") or {"": robots}).values()
    )
    settings: dict[str, Any] = _draw_radio(sampler, max_availability) | {
        "layout": seed,
        "hall": {
            "length_m": round(columns * spacing_m),
            "width_m": round(rows * spacing_m),
            "clutter": clutter,
            "clutter_density": density,
            "clutter_size_m": size_m,
            "clutter_height_m": clutter_height_m,
        },
        "cells": {"count": cell_count, "height_m": cell_height_m},
        "carrier": carrier,
        "urllc": {} if provided.get("urllc") else {"robot": robots},
        "learners": learner_groups,
        "training": {
            "min_updates": min_updates,
            "model_bytes": _draw_model_bytes(sampler, carrier, cell_count, min_updates),
        },
        "reports": _draw_reports(sampler),
    }
    if sampler.rng.random() < ROAMING_PROBABILITY:
        _add_roaming_devices(sampler, settings, settings["hall"] | provided.get("hall", {}))
    if sampler.rng.random() < BACKGROUND_PROBABILITY and "background" not in provided:
        settings["background"] = _draw_background(sampler, carrier, cell_count)
    if sampler.rng.random() < VENDOR_PROBABILITY and draws_ran:
        prb_count = Carrier(**carrier | provided.get("carrier", {})).prbs
        settings["ran"] = _draw_ran(sampler, max_availability, prb_count, cell_count)
        settings["training"]["model_bytes"] /= 2  # These gNBs have about half the generic one's throughput.
    return settings


def _draw_ran(
    sampler: ParameterSampler, availability: float, prb_count: int, cell_count: int
) -> dict[str, Any]:
    """Sample a vendor's gNB: with stock settings where URLLC can work with them, otherwise tuned."""
    profile = sampler.choose(("ocudu", "oai", "amarisoft"))
    if availability <= 0.99 and cell_count <= MAX_STOCK_CELL_COUNT:
        return {"profile": profile}
    reuse = max(min(sampler.choose((2, 3, 4)), cell_count, prb_count // MIN_RANGE_PRBS), 1)
    width = prb_count // reuse
    link = {
        "prb_ranges": [[cell % reuse * width, (cell % reuse + 1) * width] for cell in range(cell_count)],
        "target_bler": 0.01 if profile == "oai" else 0.001,
        "mcs_table": 1,
    } | ({} if profile == "oai" else {"outer_loop_limit_db": 20})
    return {"profile": profile, "uplink": link, "downlink": link}


def _draw_carrier(sampler: ParameterSampler) -> dict[str, Any]:
    pattern = sampler.choose(("", "DDDSU", "DDSUU", "DDDDDDSUUU"), (5, 2, 2, 1))
    return {
        "frequency_ghz": 3.7 if pattern else 2.6,
        "bandwidth_mhz": sampler.choose((40, 60, 100) if pattern else (20, 40, 40)),
        "tdd_pattern": pattern,
    }


def _draw_radio(sampler: ParameterSampler, availability: float) -> dict[str, Any]:
    """Sample RAN settings that let URLLC alone meet `availability`: stricter is more conservative."""
    if availability <= 0.99:
        target_bler, rank, cqi_period_s = (
            sampler.choose((0.1, 0.01), (3, 1)),
            2,
            sampler.choose((0.01, 0.02), (1, 3)),
        )
    elif availability <= 0.999:
        target_bler, rank, cqi_period_s = 0.01, sampler.choose((1, 2)), sampler.choose((0.01, 0.02))
    else:
        target_bler, rank, cqi_period_s = 0.001, 1, 0.01
    table = sampler.choose((1, 3), (1, 2)) if availability <= 0.99 else 3
    return {
        "phy": {
            "antennas": sampler.choose(("cross-polarised", "vertical")),
            "receiver_loss_db": sampler.sample_log_uniform(1, 4),
            "cqi_period_s": cqi_period_s,
            "p0_dbm": sampler.choose((-76, -80, -90), (1, 2, 1)),
        },
        "mac": {"uplink_grant_slots": sampler.choose((1, 2))},
        "services": {
            "urllc": {"target_bler": target_bler, "max_rank": rank, "mcs_table": table},
            "learning": {"max_rank": sampler.choose((1, 2), (1, 4))},
        },
    }


def _draw_model_bytes(
    sampler: ParameterSampler, carrier: Mapping[str, Any], cell_count: int, min_updates: int
) -> float:
    """Sample a model size that makes a round last at most a few seconds at any network capacity."""
    pattern = carrier["tdd_pattern"]
    airtime = len(pattern) / pattern.count("D") + len(pattern) / pattern.count("U") if pattern else 2
    max_cell_learners = min(min_updates / cell_count + math.sqrt(min_updates / cell_count), min_updates)
    round_s_per_byte = 8 * max_cell_learners * airtime / _estimate_cell_rate_bps(carrier, cell_count)
    return float(f"{sampler.sample_log_uniform(0.6, 3.5) / round_s_per_byte:.2g}")


def _estimate_cell_rate_bps(carrier: Mapping[str, Any], cell_count: int) -> float:
    """Return a loaded cell's approximate throughput in a direction that has all slots."""
    bits_per_hz = 5.0 if cell_count == 1 else 3 / math.sqrt(cell_count)
    return float(carrier["bandwidth_mhz"] * 1e6 * bits_per_hz)


def _add_roaming_devices(
    sampler: ParameterSampler, settings: dict[str, Any], hall: Mapping[str, Any]
) -> None:
    """Add vehicles beside the sampled robots, and let the sampled learners roam in half of the cases."""
    corners = ((0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9))
    route_m = [[round(x * hall["length_m"], 1), round(y * hall["width_m"], 1)] for x, y in corners]
    if robots := settings["urllc"].get("robot"):
        mobility: dict[str, Any] = sampler.choose(({"route_m": route_m}, {"random_waypoints": True}))
        settings["urllc"]["roaming-vehicle"] = mobility | {
            "count": round(settings["cells"]["count"] * sampler.sample_log_uniform(1, 3)),
            "speed_m_per_s": sampler.sample_log_uniform(0.5, 3),
            "period_s": 0.02,
            "uplink_delay_bound_s": 0.02,
            "downlink_delay_bound_s": 0.02,
            "survival_time_s": 0.06,  # Covers a handover's interruption, which no policy can avoid.
            "availability": robots["availability"],
        }
    if (learners := settings["learners"].get("learner")) and sampler.rng.random() < 0.5:
        learners |= {"random_waypoints": True, "speed_m_per_s": sampler.sample_log_uniform(0.3, 2)}


def _draw_background(
    sampler: ParameterSampler, carrier: Mapping[str, Any], cell_count: int
) -> dict[str, Any]:
    """Sample cameras or file downloads that offer 2 to 10 % of the capacity of their direction."""
    name, key, slot_kind, model, priority = sampler.choose(
        (
            ("background-video", "uplink_bps", "U", "video", sampler.choose(("high", "equal"))),
            ("background-files", "downlink_bps", "D", "ftp3", sampler.choose(("equal", "low"))),
        )
    )
    pattern, count = carrier["tdd_pattern"] or slot_kind, round(cell_count * sampler.sample_log_uniform(1, 2))
    capacity_bps = (
        cell_count * _estimate_cell_rate_bps(carrier, cell_count) * pattern.count(slot_kind) / len(pattern)
    )
    rate_bps = float(f"{sampler.sample_log_uniform(0.02, 0.1) * capacity_bps / count:.2g}")
    return {name: {"count": count, key: rate_bps, "model": model, "priority": priority}}


def _draw_learners(sampler: ParameterSampler, count: int) -> dict[str, Any]:
    return {
        "count": count,
        "compute_s": sampler.sample_log_uniform(0.02, 0.8),
        "compute_spread": sampler.sample_value_or_zero(0.7, sampler.sample_log_uniform(0.15, 0.8)),
        "compute_jitter": sampler.sample_value_or_zero(0.7, sampler.sample_log_uniform(0.05, 0.3)),
        "straggler_probability": sampler.sample_value_or_zero(0.4, sampler.sample_log_uniform(0.01, 0.1)),
        "straggler_factor": sampler.sample_log_uniform(2, 6),
        "absent_probability": sampler.sample_value_or_zero(0.3, sampler.sample_log_uniform(0.02, 0.2)),
    }


def _draw_robots(sampler: ParameterSampler, cell_count: int, *, tdd: bool) -> dict[str, Any]:
    period_s = sampler.choose((0.01, 0.016, 0.02) if tdd else (0.006, 0.008, 0.012))
    return {
        "count": max(round(cell_count * sampler.sample_log_uniform(1, 5)), 1),
        "speed_m_per_s": sampler.sample_log_uniform(1, 10),
        "period_s": period_s,
        "uplink_bytes": round(sampler.sample_log_uniform(32, 200)),
        "downlink_bytes": round(sampler.sample_log_uniform(32, 200)),
        "uplink_delay_bound_s": period_s,
        "downlink_delay_bound_s": round(period_s * 2 / 3, 4),
        "survival_time_s": period_s,
        "availability": sampler.choose((0.99, 0.999, 0.9999), (5, 3, 2)),
    }


def _draw_reports(sampler: ParameterSampler) -> dict[str, Any]:
    return {
        "grade": sampler.choose(("full", "ocudu", "oai"), (5, 3, 2)),
        "drop_probability": sampler.sample_value_or_zero(0.3, sampler.sample_log_uniform(0.02, 0.3)),
        "stale_probability": sampler.sample_value_or_zero(0.2, sampler.sample_log_uniform(0.02, 0.3)),
        "unreported_share": sampler.sample_value_or_zero(0.15, sampler.sample_log_uniform(0.05, 0.3)),
    }
