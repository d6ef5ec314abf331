"""Replays recorded rounds on a twin and collects the same measurements as the recording."""

from dataclasses import replace

from airtakt.core.rounds import FULL_BITS, Plan
from airtakt_twin.calibration.data import CalibrationData, CalibrationWindow
from airtakt_twin.calibration.flow_counters import IDLE, OBSERVED_S
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.scenario import MAX_STEP_S
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.factory import Factory

MIN_REPORT_PERIODS = 10
"""The minimum duration of a replay, in report periods."""
MAX_IDLE_S = 20.0
"""The most of the recorded time without learning that a replay repeats."""


def replay_rounds(scenario: Scenario, window: CalibrationWindow, seed: int) -> CalibrationWindow:
    """Run the rounds of `window` in `scenario` and return the twin's measurements."""
    # Disable report loss: it would not coincide with the site's and would only add noise.
    changes = {"reports.unreported_share": 0.0, "reports.drop_probability": 0.0}
    if window.rounds:
        changes["training.model_bytes"] = window.rounds[-1].request.model_bytes
    factory = Factory(scenario.apply_overrides(changes), seed)
    data = CalibrationData()
    data.update_inventory(factory.inventory)
    data.add_telemetry(factory.run_idle(LEAD_IN_S))
    plans = {each.number: replace(each.plan, start_after_s=each.replayed_pause_s) for each in window.rounds}
    compute_s = _collect_compute_times_s(window)
    for number, plan in plans.items() or enumerate(_make_round_robin_plans(scenario)):
        plan = replace(plan, timeout_s=min(plan.timeout_s, scenario.max_step_s))
        data.add_plan(factory.request(), plan)
        telemetry, outcome = factory.run_round(plan, compute_s.get(number))
        data.add_telemetry(telemetry)
        data.add_outcome(outcome)
    period_s = scenario.reports.interval_s
    data.add_telemetry(factory.run_idle(period_s))  # It overlaps the last round, unlike the next batch.
    idle_s = min(window.flow_totals[IDLE, OBSERVED_S].max(initial=0), MAX_IDLE_S) - LEAD_IN_S - period_s
    data.add_telemetry(factory.run_idle(max(MIN_REPORT_PERIODS * period_s - factory.time_s, idle_s, 0)))
    return data.build_window(reference=window)


def _collect_compute_times_s(window: CalibrationWindow) -> dict[int, dict[str, float]]:
    """Return compute times by round and learner, so that a replay differs only in its network."""
    times_s: dict[int, dict[str, float]] = {}
    for (number, name), row in window.transfer_rows.items():
        if (compute_s := float(window.transfers.compute_s[row])) <= MAX_STEP_S:
            times_s.setdefault(number, {})[name] = compute_s
    return times_s


def _make_round_robin_plans(scenario: Scenario) -> list[Plan]:
    """Return plans that select each learner once, to measure links without recorded rounds."""
    names, size = scenario.learner_names, scenario.training.min_updates
    return [
        Plan(
            run="calibration",
            round=0,
            devices=devices,
            min_updates=len(devices),
            download_bits=(FULL_BITS,) * len(devices),
            upload_bits=(FULL_BITS,) * len(devices),
            timeout_s=scenario.training.timeout_s,
            policy="in-turn",
        )
        for devices in (names[start : start + size] for start in range(0, len(names), size))
    ]
