"""Text and JSON output of `airtakt calibrate`."""

from math import isnan
from typing import Any

from airtakt.cli.output import print_table, stdout
from airtakt.workflows.calibrate import describe_fit
from airtakt_twin.calibration import Calibration
from airtakt_twin.calibration.quality import DeviceFit, FlowFit, MeasurementPair, RoundFit
from airtakt_twin.scenario import Scenario

CONDITIONS = ("idle", "learning")


def serialize_calibration(result: Calibration, notes: list[str]) -> dict[str, Any]:
    """Return the `--json` object."""
    return {
        "scenario": _summarize_scenario(result.scenario),
        "fit": result.fit,
        "rounds": _serialize_rounds(result.rounds) if result.rounds else None,
        "devices": [_serialize_device(device) for device in result.devices],
        "flows": [_serialize_flow(flow) for flow in result.flows],
        "assumptions": [
            {"setting": assumption.setting, "reason": assumption.reason, "devices": assumption.devices}
            for assumption in result.assumptions
        ],
        "notes": notes,
    }


def _serialize_rounds(rounds: RoundFit) -> dict[str, Any]:
    return {
        "count": rounds.count,
        "median_s": _serialize_pair(rounds.median_s),
        "median_error": rounds.median_error,
        "typical_error": rounds.typical_error,
    }


def _serialize_device(device: DeviceFit) -> dict[str, Any]:
    return {
        "name": device.name,
        "role": device.role,
        "cell": device.cell,
        "cqi": _serialize_pair(device.cqi),
        "downlink_mcs": _serialize_pair(device.downlink_mcs),
        "uplink_sinr_db": _serialize_pair(device.uplink_sinr_db),
        "download_s": _serialize_pair(device.download_s),
        "upload_s": _serialize_pair(device.upload_s),
        "total_s": _serialize_pair(device.total_s),
    }


def _serialize_flow(flow: FlowFit) -> dict[str, Any]:
    return {
        "device": flow.device,
        "direction": flow.direction,
        "delay_median_s": _serialize_pair(flow.delay_median_s),
        "availability": _serialize_pair(flow.availability),
        "miss_rate": dict(zip(CONDITIONS, map(_serialize_pair, flow.miss_rate), strict=True)),
        "downtime_share": dict(zip(CONDITIONS, map(_serialize_pair, flow.downtime_share), strict=True)),
        "required": flow.required,
    }


def _serialize_pair(pair: MeasurementPair) -> dict[str, float]:
    return {"recorded": pair.recorded, "twin": pair.twin}


def print_calibration(result: Calibration, notes: list[str]) -> None:
    """Print recorded and simulated values side by side, then `notes`, the assumptions and the fit quality."""
    print_table(
        "Devices, recorded / twin",
        ["Device", "Role", "Cell", "CQI", "MCS", "Uplink SINR, dB", "Download, s", "Upload, s", "Total, s"],
        (
            [
                *(entry.name, entry.role, entry.cell or "-"),
                *(
                    _format_pair(pair, ".1f")
                    for pair in (entry.cqi, entry.downlink_mcs, entry.uplink_sinr_db)
                ),
                *(_format_pair(pair, ".2f") for pair in (entry.download_s, entry.upload_s, entry.total_s)),
            ]
            for entry in result.devices
        ),
    )
    if result.flows:
        print_table(
            "URLLC flows, recorded / twin",
            [
                "Device",
                "Direction",
                "Median delay, ms",
                "Availability",
                *(f"{name}, {condition}, %" for name in ("Missed", "Downtime") for condition in CONDITIONS),
            ],
            (
                [
                    entry.device,
                    entry.direction,
                    _format_pair(entry.delay_median_s, ".1f", 1e3),
                    _format_pair(entry.availability),
                    *(_format_pair(pair, ".3f", 100) for pair in (*entry.miss_rate, *entry.downtime_share)),
                ]
                for entry in result.flows
            ),
        )
    scenario_summary = (
        "{name}: cells {cells}, URLLC devices {urllc_devices}, learners {learners}; {bandwidth_mhz} MHz, "
        "{duplex}; a round needs {min_updates} updates of {model_bytes:,.0f} bytes; "
        "a report every {report_period_s:g} s."
    ).format(**_summarize_scenario(result.scenario))
    lines = [
        *notes,
        "Assumed:",
        *(f"  {entry}" for entry in result.assumptions),
        "",
        scenario_summary,
        describe_fit(result),
    ]
    stdout.print("\n".join(lines), soft_wrap=True)


def _summarize_scenario(scenario: Scenario) -> dict[str, Any]:
    return {
        "name": scenario.name,
        "profile": scenario.ran.profile,
        "cells": scenario.cells.size,
        "urllc_devices": len(scenario.urllc_names),
        "learners": len(scenario.learner_names),
        "bandwidth_mhz": scenario.carrier.bandwidth_mhz,
        "duplex": scenario.carrier.tdd_pattern or "FDD",
        "min_updates": scenario.training.min_updates,
        "model_bytes": scenario.training.model_bytes,
        "report_period_s": scenario.reports.interval_s,
    }


def _format_pair(pair: MeasurementPair, format_spec: str = ".5f", scale: float = 1) -> str:
    if isnan(pair.recorded):
        return "-"
    return f"{pair.recorded * scale:{format_spec}} / " + (
        "-" if isnan(pair.twin) else f"{pair.twin * scale:{format_spec}}"
    )
