"""JSON objects that several commands print. Keys are explicit, so renaming an attribute keeps the output."""

from typing import Any

from airtakt_twin.evaluation.statistics import PolicySummary


def serialize_policy_summary(summary: PolicySummary) -> dict[str, Any]:
    """Return the `--json` object of one evaluated selection policy."""
    return {
        "policy": summary.policy,
        "delay_median_s": summary.delay_median_s,
        "delay_median_interval_s": summary.delay_median_interval_s,
        "delay_censored": summary.delay_censored,
        "delay_max_s": summary.delay_max_s,
        "delay_change": summary.delay_change,
        "delay_change_interval": summary.delay_change_interval,
        "verdict": summary.verdict,
        "timeout_share": summary.timeout_share,
        "mean_selected": summary.mean_selected,
        "min_participation": summary.min_participation,
        "unprotected_share": summary.unprotected_share,
        "fallback_share": summary.fallback_share,
        "violation_share": summary.violation_share,
        "violation_share_interval": summary.violation_share_interval,
        "requirement_met": summary.requirement_met,
        "worst_availability": summary.worst_availability,
        "downtime_share": summary.downtime_share,
        "job_duration_s": summary.job_duration_s,
        "job_duration_interval_s": summary.job_duration_interval_s,
        "job_downtime_s": summary.job_downtime_s,
        "job_downtime_interval_s": summary.job_downtime_interval_s,
        "violations": [
            {
                "group": each.group,
                "direction": each.direction,
                "violation_share": each.violation_share,
                "worst_availability": each.worst_availability,
                "worst_device": each.worst_device,
            }
            for each in summary.violations
        ],
        "simulated_s": summary.simulated_s,
        "handover_count": summary.handover_count,
        "background": [
            {
                "group": flow.group,
                "direction": flow.direction,
                "offered_bps": flow.offered_bps,
                "throughput_bps": flow.throughput_bps,
                "min_throughput_bps": flow.min_throughput_bps,
            }
            for flow in summary.background
        ],
    }
