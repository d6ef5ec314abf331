"""The page of `airtakt evaluate`."""

from collections.abc import Mapping
from pathlib import Path

from airtakt_twin.evaluation.background import format_background_table
from airtakt_twin.evaluation.statistics import format_summary_table, format_with_interval
from airtakt_twin.report.charts import make_availability_chart, make_delay_chart, make_selection_chart
from airtakt_twin.report.comparison import Comparison
from airtakt_twin.report.distributions import make_distribution_charts
from airtakt_twin.report.hall import make_hall_map
from airtakt_twin.report.page import Download, ReportSection, ReportTable, make_provenance_section, write_page
from airtakt_twin.report.violations import make_violation_blocks


def write_evaluation(path: Path, comparison: Comparison, command: str, downloads: Mapping[str, str]) -> None:
    """Write the HTML report to `path`, with `downloads` as CSV text by file name. Raises `OSError`."""
    sections = [
        ReportSection("Summary", [make_summary_table(comparison)]),
        ReportSection("Hall", [make_hall_map(comparison, comparison.training_policies)]),
    ]
    if comparison.training_policies:
        sections.append(ReportSection("Training delay", [make_delay_chart(comparison)]))
    if comparison.urllc_policies:
        sections.append(ReportSection("URLLC availability", [make_availability_chart(comparison)]))
    if violation_blocks := make_violation_blocks(comparison):
        sections.append(ReportSection("Violations", violation_blocks))
    header, rows = format_background_table(
        {name: each.background for name, each in comparison.summaries.items()}
    )
    if rows:
        sections.append(ReportSection("Background traffic", [ReportTable(header, rows, "Per device.")]))
    if distribution_charts := make_distribution_charts(comparison):
        sections.append(ReportSection("Latency and SINR", distribution_charts))
    if comparison.training_policies:
        sections.append(
            ReportSection("Selection", [make_selection_chart(comparison, comparison.training_policies)])
        )
    sections += [
        ReportSection("Details", [_make_details_table(comparison)]),
        ReportSection("Data", [Download(*item) for item in downloads.items()]),
        make_provenance_section(command, comparison.scenario),
    ]
    write_page(
        path, f"Policies compared in “{comparison.scenario.name}”", describe_experiment(comparison), sections
    )


def describe_experiment(comparison: Comparison) -> str:
    """Return a description of the scenario and the size of the experiment."""
    halls = [comparison.scenario.sample_for_episode(seed) for seed in comparison.seeds]
    cells = _format_count([hall.cells.size for hall in halls], "cell")
    urllc = _format_count([len(hall.urllc_names) for hall in halls], "URLLC device")
    learners = _format_count([len(hall.learner_names) for hall in halls], "learner")
    min_updates = _format_count([hall.training.min_updates for hall in halls], "update")
    length = _format_count([comparison.episodes], "episode")
    if comparison.training_policies:
        length += " of " + _format_count(
            [len(comparison.results[comparison.training_policies[0]][0].delay_s)], "round"
        )
    layout = "Another hall in each episode" if comparison.scenario.random_hall else "One hall"
    return (
        f"{layout}, with {cells}, {urllc} and {learners}; a round needs {min_updates}. "
        f"{length} from seed {comparison.seed}, with the same random draws for every policy."
    )


def _format_count(counts: list[int], noun: str) -> str:
    minimum, maximum = min(counts), max(counts)
    number = f"{minimum:,} to {maximum:,}" if minimum < maximum else f"{maximum:,}" if maximum else "no"
    return f"{number} {noun}{'s' * (maximum != 1)}"


def make_summary_table(comparison: Comparison) -> ReportTable:
    """Return the table of results per policy, with 95 % intervals."""
    notes = ["Under a value stands its 95 % interval, from resampling whole episodes."] * (
        comparison.episodes > 1
    )
    if comparison.training_policies:
        notes.append(
            f"The change is against {comparison.training_policies[0]}: the geometric mean of the "
            "episodes' ratios of "
            "median rounds. Least participation is that of the learner whose updates counted least often."
        )
    if len(comparison.training_policies) > 1:
        notes.append(
            "A policy beats the first if its rounds are clearly shorter and its violations not clearly more. "
            "There is no verdict if half of an episode's rounds timed out."
        )
    if comparison.urllc_policies:
        notes.append(
            "The violation share counts the (device, direction, episode) availabilities below their "
            "requirement, which is met if that share is within its sensitivity. A job is one episode; "
            "its downtime is the sum over all flows."
        )
    header, rows = format_summary_table([*comparison.summaries.values()])
    for row, summary in zip(rows, comparison.summaries.values(), strict=True):
        if summary.policy in comparison.training_policies[1:]:  # Unlike the terminal, show this interval.
            row[header.index("Change")] = format_with_interval(
                summary.delay_change, summary.delay_change_interval, "+.1%"
            )
        speed, _, violations = (summary.verdict or "").partition(", ")
        if violations:
            row[row.index(f"{speed}, {violations}")] = f"{speed} ({violations})"
    return _drop_empty_columns(header, rows, " ".join(notes))


def _make_details_table(comparison: Comparison) -> ReportTable:
    columns = {
        "Mean selected": ("mean_selected", ".1f"),
        "Unprotected": ("unprotected_share", ".1%"),
        "Fallback": ("fallback_share", ".1%"),
        "Worst availability": ("worst_availability", ".6f"),
        "Downtime share": ("downtime_share", ".1e"),
        "Simulated seconds": ("simulated_s", ",.0f"),
    }
    rows = [
        [
            policy,
            *(
                format_with_interval(getattr(summary, field), None, style)
                for field, style in columns.values()
            ),
        ]
        for policy, summary in comparison.summaries.items()
    ]
    caption = (
        "Percentages are shares of the rounds. A round is unprotected if the guard could not keep a "
        "requirement, and a fallback if the heuristic answered in the policy's place."
    )
    return _drop_empty_columns(["Policy", *columns], rows, caption if comparison.training_policies else "")


def _drop_empty_columns(header: list[str], rows: list[list[str]], caption: str) -> ReportTable:
    column_indices = [index for index in range(len(header)) if any(row[index] != "-" for row in rows)]
    return ReportTable(
        [header[index] for index in column_indices],
        [[row[index] for index in column_indices] for row in rows],
        caption,
    )
