"""Traffic, training and report settings, estimated from a recording without simulation."""

import math
from collections import Counter
from itertools import compress
from typing import Any, TypeAlias, get_args

import numpy as np

from airtakt.core.arrays import Floats, argsort_by_key_and_time, fill_nan
from airtakt.core.inventory import Requirement
from airtakt.core.rounds import FULL_BITS
from airtakt.core.telemetry import Direction
from airtakt_twin.calibration.assumptions import Assumption, round_significant
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.calibration.link_adaptation import estimate_ran, estimate_services
from airtakt_twin.calibration.statistics import (
    DOWN,
    UP,
    compute_finite_median,
    compute_group_means,
    compute_group_quantiles,
    compute_log,
)
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.devices import DeviceGroup, LearnerGroup, UrllcGroup
from airtakt_twin.scenario.reports import Measure
from airtakt_twin.scenario.scenario import MAX_STEP_S

Settings: TypeAlias = dict[str, Any]

DEVIATIONS_PER_MAD = 1.4826
MIN_STRAGGLER_FACTOR = 1.5
MAX_LOSS_PERIODS = 10
"""A longer interval between reports counts as an interruption of the recording, not as loss."""
_PER_DEVICE = {
    "count",
    "names",
    "positions_m",
    "placement",
    "extra_loss_db",
    "links",
    "route_m",
    "random_waypoints",
}


class Workload:
    """`settings` are nested like a scenario's; omitted keys keep the base scenario's values."""

    def __init__(self, window: CalibrationWindow, base: Scenario) -> None:
        self._window, self._base = window, base
        self.assumptions: list[Assumption] = []
        self.settings: Settings = {
            "cells": {"count": max(len(window.cells), 1)},
            "urllc": self._estimate_urllc(),
            "learners": self._estimate_learners(),
            "training": self._estimate_training(),
            "reports": self._estimate_reports(),
            "ran": estimate_ran(window, base),
        }
        if base.ran.profile == "generic":
            self.settings["services"], assumptions = estimate_services(window, base)
            self.assumptions += assumptions
        if base.cells.size != self.settings["cells"]["count"]:
            self.settings["cells"]["positions_m"] = ()
        if not window.cells:
            self._add_assumption("cells.count", "no report names a cell, so there is one")

    def _add_assumption(self, setting: str, reason: str, devices: tuple[str, ...] = ()) -> None:
        self.assumptions.append(Assumption(setting, reason, devices))

    def _estimate_urllc(self) -> Settings:
        window, count = self._window, self._window.first_learner
        template = next(iter(self._base.urllc.values()), UrllcGroup(count=0))
        if not count:
            self._add_assumption(
                "urllc", "the inventory has no URLLC device, so the twin has none to protect"
            )
            return {}
        packets, radio, devices = window.packets, window.radio, len(window.devices)
        flow = packets.direction.astype(np.intp) * devices + packets.device
        traced = np.bincount(flow, minlength=3 * devices).reshape(3, -1)[:, :count] > 0
        sent = traced[:2] | traced[Direction.ROUND_TRIP] | ~traced.any(axis=0)
        periods_s = np.fmin.reduce(self._estimate_periods_s(flow).reshape(3, -1))
        max_delay_s = np.fmax.reduce(
            compute_group_quantiles(flow, packets.delay_s, 3 * devices, 1.0).reshape(3, -1)
        )
        link = radio.direction.astype(np.intp) * devices + radio.device
        rates_bps = compute_group_quantiles(link, radio.throughput_bps, 2 * devices, 0.5).reshape(2, -1)

        settings, aperiodic, unsized = [], [], []
        for index, device in enumerate(window.devices[:count]):
            assert device.requirement
            period_s = device.requirement.period_s or round_significant(periods_s[index])
            if math.isnan(period_s):
                period_s = template.period_s
                aperiodic.append(device.name)
            device_settings = _make_requirement_settings(
                device.requirement, traced[Direction.ROUND_TRIP, index]
            ) | {"period_s": period_s}
            for direction, key in ((UP, "uplink_bytes"), (DOWN, "downlink_bytes")):
                size_bytes = rates_bps[direction, index] * period_s / 8 - self._base.mac.header_bytes
                if not size_bytes >= 1 and sent[direction, index]:
                    size_bytes = getattr(template, key)
                    unsized.append(device.name)
                device_settings[key] = round(round_significant(np.fmax(size_bytes, 0), 2))
            # The twin's senders discard late packets by default; real senders mostly deliver them.
            bound_s = max(device_settings["uplink_delay_bound_s"], device_settings["downlink_delay_bound_s"])
            if max_delay_s[index] > 1.2 * (bound_s + self._base.mac.reassembly_s):
                device_settings["discard_after_s"] = min(round_significant(max_delay_s[index], 1), 10)
            settings.append(device_settings)
        if aperiodic:
            self._add_assumption(
                "urllc.*.period_s", "no packet and no requirement tells it", tuple(aperiodic)
            )
        if unsized:
            reason = "no throughput was reported, so packets have the base's sizes"
            self._add_assumption(
                "urllc.*.uplink_bytes, downlink_bytes", reason, tuple(dict.fromkeys(unsized))
            )
        return _group_devices("robot", template, window.names[:count], settings, {})

    def _estimate_periods_s(self, flow: np.ndarray) -> Floats:
        """Return each flow's median inter-arrival time, which is robust to packet loss."""
        order = argsort_by_key_and_time(flow, self._window.packets.sent_s)
        interarrivals_s = np.diff(self._window.packets.sent_s[order])
        within = (np.diff(flow[order]) == 0) & (interarrivals_s > 0)
        return compute_group_quantiles(
            flow[order][1:][within], interarrivals_s[within], 3 * len(self._window.devices), 0.5
        )

    def _estimate_learners(self) -> Settings:
        window, names = self._window, self._window.names[self._window.first_learner :]
        template = next(iter(self._base.learners.values()), LearnerGroup(count=0))
        if window.placeholder_learners:
            self._add_assumption(
                "learners", "the recording has no learner, so some stand in", window.placeholder_learners
            )
        elif set(window.unbound) & set(names):
            self._add_assumption(
                "learners", "the inventory has no learner, so unbound labels are taken for them", names
            )
        elif window.unbound:
            self._add_assumption(
                "learners", "labels that are bound to no device are no learners", window.unbound
            )

        shared, per_device = self._estimate_compute_times(names, template)
        widths = [template.bit_widths] * len(names)
        if rounds := window.rounds:
            stated = {
                name: bits
                for recorded_round in rounds
                for name, bits in recorded_round.request.bit_widths.items()
            }
            widths = [tuple(sorted(set(stated.get(name, ())) - {FULL_BITS})) for name in names]
            present = [len(recorded_round.request.eligible or names) for recorded_round in rounds]
            shared["absent_probability"] = round_significant(max(1 - np.mean(present) / len(names), 0), 2)
        settings = [shared | {"bit_widths": bits} for bits in widths]
        return _group_devices("learner", template, names, settings, per_device)

    def _estimate_compute_times(
        self, names: tuple[str, ...], template: LearnerGroup
    ) -> tuple[Settings, Settings]:
        """Return the settings common to all learners, and lists of per-learner values."""
        transfers = self._window.transfers
        timed = (transfers.device >= self._window.first_learner) & np.isfinite(transfers.compute_s)
        if not timed.any():
            default_s = compute_finite_median(np.array(template.compute_s))
            self._add_assumption(
                "learners.*.compute_s", f"no training was timed; it takes the base's {default_s:g} s"
            )
            return {"compute_s": default_s}, {}
        learner = transfers.device[timed] - self._window.first_learner
        log_s = compute_log(np.maximum(transfers.compute_s[timed], 1e-4))
        counts = np.bincount(learner, minlength=len(names))
        # A quantile below the median detects one straggler in two rounds.
        excess = log_s - compute_group_quantiles(learner, log_s, len(names), 0.4)[learner]
        jitter = DEVIATIONS_PER_MAD * compute_finite_median(np.abs(excess[counts[learner] >= 4]), 0)
        is_straggler = excess > max(3.5 * jitter, math.log(MIN_STRAGGLER_FACTOR))
        log_median_s = compute_group_means(learner, log_s, len(names), ~is_straggler)
        excess = log_s - log_median_s[learner]
        degrees_of_freedom = np.count_nonzero(~is_straggler) - np.count_nonzero(counts)
        shared = {
            "compute_spread": 0.0,
            "compute_jitter": min(
                round(math.sqrt(np.square(excess[~is_straggler]).sum() / max(degrees_of_freedom, 1)), 3), 3
            ),
            "straggler_probability": round_significant(is_straggler.mean(), 2),
        }
        if is_straggler.any():
            shared["straggler_factor"] = min(round_significant(math.exp(excess[is_straggler].mean())), 1000)
        if untimed := tuple(compress(names, counts == 0)):
            self._add_assumption(
                "learners.*.compute_s", "never timed, so taken to be the median learner's", untimed
            )
        median_s = np.exp(fill_nan(log_median_s, compute_finite_median(log_median_s)))
        return shared, {"compute_s": [round_significant(value_s) for value_s in median_s]}

    def _estimate_training(self) -> Settings:
        window, base = self._window, self._base.training
        learners = len(window.devices) - window.first_learner
        if not window.rounds:
            min_updates = min(base.min_updates, math.ceil(learners / 2))
            self._add_assumption(
                "training.min_updates", f"no round was recorded; a round needs {min_updates}"
            )
            self._add_assumption(
                "training.model_bytes", f"no round was recorded; it is {base.model_bytes:,.0f}"
            )
            self._add_assumption("training.timeout_s", f"no round was recorded; it is {base.timeout_s:g} s")
            return {"min_updates": min_updates}
        min_updates = Counter(
            recorded_round.request.min_updates for recorded_round in reversed(window.rounds)
        ).most_common(1)[0][0]
        last = window.rounds[-1].request
        return {
            "min_updates": min(min_updates, learners),
            "model_bytes": last.model_bytes,
            "timeout_s": min(last.timeout_s, MAX_STEP_S),
            "aggregation_s": 0.0,
        }

    def _estimate_reports(self) -> Settings:
        """Match the site's reported measures, so that training and deployment observations agree."""
        radio, loads = self._window.radio, self._window.loads
        observed = {"cell": radio.cell >= 0, "neighbour_cell": radio.neighbour_cell >= 0}
        for measure in set(get_args(Measure)) - observed.keys():
            direction, _, name = measure.partition("link_")
            if name:
                rows = radio.direction == (UP if direction == "up" else DOWN)
                observed[measure] = np.isfinite(getattr(radio, name)[rows])
            else:
                observed[measure] = np.isfinite(getattr(radio if hasattr(radio, measure) else loads, measure))
        settings = {
            "grade": "full",
            "missing": [measure for measure in get_args(Measure) if not observed[measure].any()],
            "unreported_share": round_significant(
                1 - len(np.unique(radio.device)) / len(self._window.devices), 2
            ),
            "period_s": self._base.reports.interval_s,
        }
        if period_s := round_significant(compute_finite_median(radio.interval_s, 0)):
            link = 2 * radio.device + radio.direction
            order = argsort_by_key_and_time(link, radio.end_s)
            steps = np.rint(np.diff(radio.end_s[order]) / period_s)[np.diff(link[order]) == 0]
            steps = steps[(steps >= 1) & (steps <= MAX_LOSS_PERIODS)]
            lost = round_significant(1 - len(steps) / steps.sum(), 2) if len(steps) else 0.0
            settings |= {"period_s": period_s, "drop_probability": lost}
        return settings


def _make_requirement_settings(requirement: Requirement, round_trip: bool) -> Settings:
    """Convert `requirement` to settings.

    The twin measures one-way delays, so a round-trip bound is halved.
    """
    share = 0.5 if round_trip else 1
    return {
        "uplink_delay_bound_s": requirement.delay_bound_s * share,
        "downlink_delay_bound_s": (requirement.downlink_delay_bound_s or requirement.delay_bound_s) * share,
        "survival_time_s": requirement.survival_time_s,
        "availability": requirement.availability,
        "sensitivity": requirement.sensitivity,
    }


def _group_devices(
    title: str, template: DeviceGroup, names: tuple[str, ...], settings: list[Settings], per_device: Settings
) -> Settings:
    """Return one group per distinct entry of `settings`. `per_device` has lists with one value per device."""
    members: dict[tuple[Any, ...], list[int]] = {}
    for index, device_settings in enumerate(settings):
        members.setdefault(tuple(device_settings.items()), []).append(index)
    return {
        title if number == 1 else f"{title}-{number}": template.model_dump(exclude=_PER_DEVICE)
        | dict(shared)
        | {
            key: [values[index] for index in indices]
            for key, values in ({"names": names} | per_device).items()
        }
        for number, (shared, indices) in enumerate(members.items(), 1)
    }
