"""`promtool test rules` on a healthy site, and on that site with one fault at a time."""

import re

import pytest
import yaml
from tests.support.deployment import DEPLOY, RULE_FILES, RULES, get_output

FLOW = 'site="a", device="arm", direction="uplink"'
SITE = 'site="a"'
CLASS = 'site="a", class="probe"'

DOWNTIME = f"airtakt_urllc_downtime_seconds_total{{{FLOW}}}"
OBSERVED = f"airtakt_urllc_observed_seconds_total{{{FLOW}}}"
AVAILABILITY = f"airtakt_urllc_availability_ratio{{{FLOW}}}"
UNREACHABLE = f"airtakt_urllc_unreachable{{{FLOW}}}"
UNPROTECTED = f'airtakt_plans_total{{{SITE}, protection="unprotected"}}'
FALLBACKS = f'airtakt_fallbacks_total{{{SITE}, cause="model_failed"}}'
TIMED_OUT = f'airtakt_rounds_total{{{SITE}, result="timed_out"}}'
PEAK_AGE = f"airtakt_sensor_peak_age_seconds_sum{{{CLASS}}}"
VIOLATIONS = f"airtakt_sensor_violations_total{{{CLASS}}}"
INFEASIBLE = f"airtakt_sensor_infeasible_decisions_total{{{CLASS}}}"
OUT_OF_REACH = f'airtakt_sensor_limit_out_of_reach{{{CLASS}, limit="age"}}'
STALE = f'airtakt_source_stale{{{SITE}, source="gnb"}}'
UNRESOLVED = f'airtakt_device_unresolved{{{SITE}, device="arm", reason="gnb_restarted"}}'
RECORDING_FULL = f"airtakt_recording_full{{{SITE}}}"
REJECTION_LABELS = 'method="PlanRound", code="UNAUTHENTICATED"'
REJECTED_CALLS = f"airtakt_calls_total{{{REJECTION_LABELS}}}"
UP = 'up{job="airtakt"}'

# One sample per minute. Each value is as close to its limit as the guard and the power rule allow.
HEALTHY = {
    DOWNTIME: "0+0.48x100",
    OBSERVED: "0+60x100",
    AVAILABILITY: "0.992x100",
    UNREACHABLE: "0x100",
    f"airtakt_urllc_required_availability_ratio{{{FLOW}}}": "0.99x100",
    f"airtakt_urllc_sensitivity_ratio{{{FLOW}}}": "0.02x100",
    f'airtakt_plans_total{{{SITE}, protection="protected"}}': "0+30x100",
    UNPROTECTED: "0+1x100",
    FALLBACKS: "0x20 1x79",
    f'airtakt_rounds_total{{{SITE}, result="completed"}}': "0+30x100",
    TIMED_OUT: "0+1x100",
    PEAK_AGE: "0+7500x100",
    f"airtakt_sensor_peak_age_seconds_count{{{CLASS}}}": "0+30000x100",
    f"airtakt_sensor_peak_age_limit_seconds{{{CLASS}}}": "0.25x100",
    VIOLATIONS: "0+3x100",
    f"airtakt_sensor_deliveries_total{{{CLASS}}}": "0+30000x100",
    f"airtakt_sensor_violation_limit_ratio{{{CLASS}}}": "0.0001x100",
    INFEASIBLE: "0+3x100",
    f"airtakt_sensor_decisions_total{{{CLASS}}}": "0+30000x100",
    OUT_OF_REACH: "0x100",
    STALE: "0x10 1 0x88",
    f'airtakt_device_unresolved{{{SITE}, device="cam", reason="idle"}}': "1x100",
    RECORDING_FULL: "0x100",
    "airtakt_state_writable": "1x100",
    'airtakt_calls_total{method="PlanRound", code="OK"}': "0+30x100",
    REJECTED_CALLS: "1x20 9x79",
    UP: "1x100",
}

# Per alert: the faulty series, a minute at which it is inactive, one at which it fires, and its labels.
FAULTS = {
    "AirtaktBudgetBurningFast": ({DOWNTIME: "0x30 12+12x69"}, 33, 37, FLOW),
    "AirtaktBudgetBurning": ({DOWNTIME: "0+1.2x100"}, 14, 17, FLOW),
    "AirtaktSensitivityExceeded": ({AVAILABILITY: "0.995x10 0.98x4 0.995x84"}, 50, 70, FLOW),
    "AirtaktRequirementUnreachable": ({UNREACHABLE: "0x9 1x90"}, 14, 15, FLOW),
    "AirtaktPlansUnprotected": ({UNPROTECTED: "0x20 10+10x79"}, 25, 35, SITE),
    "AirtaktFallbackPlanning": ({FALLBACKS: "0x20 1+1x79"}, 21, 22, f'{SITE}, cause="model_failed"'),
    "AirtaktRoundsTimingOut": ({TIMED_OUT: "0x20 10+10x79"}, 25, 35, SITE),
    "AirtaktSensorAgeOverLimit": ({PEAK_AGE: "0+9000x100"}, 9, 12, CLASS),
    "AirtaktSensorQueuesOverLimit": ({VIOLATIONS: "0+9x100"}, 11, 15, CLASS),
    "AirtaktSensorsInfeasible": ({INFEASIBLE: "0+600x100"}, 4, 7, CLASS),
    "AirtaktSensorLimitOutOfReach": ({OUT_OF_REACH: "1x100"}, 9, 10, f'{CLASS}, limit="age"'),
    "AirtaktDown": ({UP: "1x9 0x90"}, 10, 11, 'job="airtakt"'),
    "AirtaktStateNotWritable": ({"airtakt_state_writable": "1x9 0x90"}, 9, 10, ""),
    "AirtaktCallsRefused": ({REJECTED_CALLS: "0x20 1+1x79"}, 30, 32, REJECTION_LABELS),
    "AirtaktSourceStale": ({STALE: "0x9 1x90"}, 11, 12, f'{SITE}, source="gnb"'),
    "AirtaktDeviceUnresolved": ({UNRESOLVED: "_x10 1x90"}, 11, 12, f'{SITE}, device="arm"'),
    "AirtaktRecordingFull": ({RECORDING_FULL: "0x9 1x90"}, 9, 10, SITE),
}
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
FIRING = 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})'


@pytest.fixture
def assert_queries(tmp_path):
    """Checks (minute, query, {labels: value}) on the healthy site with some series changed."""

    def run_rule_test(changes, *expectations):
        series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
        queries = [
            {
                "eval_time": f"{minute}m",
                "expr": f"round({query}, 1 / 1024)",
                "exp_samples": [{"labels": f"{{{key}}}", "value": value} for key, value in samples.items()],
            }
            for minute, query, samples in expectations
        ]
        case = {"interval": "1m", "input_series": series, "promql_expr_test": queries}
        path = tmp_path / "case.yml"
        path.write_text(yaml.safe_dump({"rule_files": list(map(str, RULE_FILES)), "tests": [case]}))
        assert "SUCCESS" in get_output("promtool", "test", "rules", path)

    return run_rule_test


def test_prometheus_config_and_rules_load():
    assert "2 rule files found" in get_output(
        "promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"
    )


def test_manual_lists_each_alert_with_its_severity():
    listed = re.findall(r"^\| `(Airtakt\w+)` \| (\w+)", (DEPLOY.parent / "docs/deploy.md").read_text(), re.M)
    assert dict(listed) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}


def test_healthy_site_never_alerts(assert_queries):
    assert_queries({}, (100, 'count_over_time(ALERTS{alertstate="firing"}[100m])', {}))


@pytest.mark.parametrize("alert", ALERTS)
def test_fault_fires_only_its_alert_and_not_early(assert_queries, alert):
    changes, inactive_minute, firing_minute, labels = FAULTS[alert]
    assert_queries(
        changes, (inactive_minute, FIRING, {}), (firing_minute, FIRING, {f'alertname="{alert}", {labels}': 1})
    )
    for label in re.findall(r"\$labels\.(\w+)", ALERTS[alert]["annotations"]["summary"]):
        assert f"{label}=" in labels


def test_burn_rate_is_downtime_over_error_budget_across_restart(assert_queries):
    # Ten times real time. 15 s in 600 s is 2.5 %, where 1 % is allowed.
    restarted = {DOWNTIME: "0+15x17 15+15x82", OBSERVED: "0+600x17 600+600x82"}
    assert_queries(
        restarted,
        (20, "flow:airtakt_urllc_budget_burn:ratio_rate5m", {FLOW: 2.5}),
        (70, "flow:airtakt_urllc_budget_burn:ratio_rate1h", {FLOW: 2.5}),
    )


def test_time_below_requirement_is_a_daily_fraction(assert_queries):
    below_for_20_of_80 = {AVAILABILITY: "0.995x20 0.98x19 0.995x59"}
    assert_queries(below_for_20_of_80, (80, "flow:airtakt_urllc_below_requirement:avg1d", {FLOW: 0.25}))


def test_unobserved_flow_has_no_derived_series(assert_queries):
    assert_queries(
        {OBSERVED: "0+60x10 600x89", DOWNTIME: "0x100"},
        (30, "flow:airtakt_urllc_below_requirement:bool", {}),
        (30, "flow:airtakt_urllc_budget_burn:ratio_rate5m", {}),
    )
