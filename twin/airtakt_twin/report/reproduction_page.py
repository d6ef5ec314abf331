"""The page of `airtakt reproduce`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from airtakt_twin.report import sensor_charts
from airtakt_twin.report.charts import make_availability_chart, make_delay_chart, make_selection_chart
from airtakt_twin.report.comparison import Comparison
from airtakt_twin.report.evaluation_page import describe_experiment, make_summary_table
from airtakt_twin.report.hall import make_hall_map
from airtakt_twin.report.page import ReportSection, ReportTable, make_provenance_section, write_page
from airtakt_twin.report.plot import Plot
from airtakt_twin.reproduction.claims import RULE, make_findings_table, summarize_findings
from airtakt_twin.reproduction.selection import AGENTS, POLICIES, Benchmark
from airtakt_twin.reproduction.sensors import MIXED_HURSTS, Reproduction, make_errors_table
from airtakt_twin.sim.sensors.studies import FEDERATED_SENSOR_COUNT

_SELECTION_PAPER = (
    'Ganjalizadeh et al., "Device Selection for the Coexistence of URLLC and Distributed Learning Services"'
)
_SENSOR_PAPER = (
    'Liu and Bennis, "Federated Learning with Correlated Data: Taming the Tail for Age-Optimal '
    'Industrial IoT"'
)
_FIXED, _RANDOM = "URLLC devices that keep their places", "URLLC devices in random places"
_NAMES = (
    "The paper's singleURLLC is urllc-only here, mixedServ[m] is random:m, slicing[m] is slicing:m, and its "
    "agent is paper-sac. sac is airtakt's own network, which is trained on other halls. cell-search is a "
    "rule without a network."
)


def write_reproduction(
    path: Path, benchmarks: Sequence[Benchmark], sensors: Reproduction | None, seed: int, command: str
) -> None:
    """Write the HTML report of the reproduced experiments. Raises `OSError` if the write fails."""
    sections = _make_selection_sections(benchmarks, seed) if benchmarks else []
    sections += _make_sensor_sections(sensors) if sensors else []
    sections.append(make_provenance_section(command, *(benchmark.scenario for benchmark in benchmarks)))
    lead = (
        "Each experiment is run again on airtakt's twin, and each figure has its number in the paper. "
        f"Under a value stands its 95 % interval. {RULE}"
    )
    write_page(path, "Published results beside ours", lead, sections)


def _make_selection_sections(benchmarks: Sequence[Benchmark], seed: int) -> list[ReportSection]:
    order = (*POLICIES["paper-random"][:2], *AGENTS, *POLICIES["paper-random"])
    fixed, random = (Comparison(each.scenario, seed, each.results, order) for each in benchmarks)
    tables = [
        ReportTable(*make_findings_table(each.findings), f"{title}: the scenario “{each.scenario.name}”.")
        for each, title in zip(benchmarks, (_FIXED, _RANDOM), strict=True)
    ]
    verdicts = summarize_findings([finding for benchmark in benchmarks for finding in benchmark.findings])
    return [
        ReportSection("Device selection", [f"{_SELECTION_PAPER}. {verdicts}", _NAMES, *tables]),
        ReportSection(
            _FIXED,
            [
                describe_experiment(fixed),
                make_summary_table(fixed),
                _add_figure_number("3a", make_availability_chart(fixed)),
                _add_figure_number("3b", make_delay_chart(fixed)),
                _add_figure_number("4", make_selection_chart(fixed, AGENTS, as_paper=True)),
                make_hall_map(fixed, ("random:15", *AGENTS)),
            ],
        ),
        ReportSection(
            _RANDOM,
            [
                describe_experiment(random),
                make_summary_table(random),
                _add_figure_number("5a", make_availability_chart(random)),
                _add_figure_number("5b", make_delay_chart(random)),
            ],
        ),
    ]


def _make_sensor_sections(sensors: Reproduction) -> list[ReportSection]:
    sweep = ReportTable(
        *make_findings_table(sensors.sweep_findings),
        f"The paper's Table I, with {sensors.packets:,} packets for each V. Intervals are over the sensors.",
    )
    spreads = ReportTable(
        *make_findings_table(sensors.spread_findings),
        f"Table II, from {sensors.trials} fits of {FEDERATED_SENSOR_COUNT} sensors with Hurst exponents from "
        f"{MIXED_HURSTS[0]:g} to {MIXED_HURSTS[-1]:g}. The paper does not give its sensors' correlation.",
    )
    errors = ReportTable(
        *make_errors_table(sensors),
        "Beyond the paper: root mean square errors of sigma and xi in the same fits, which count bias too. "
        "The default is pooled. The last column is how often Algorithm 1 ends at the exact optimum.",
    )
    return [
        ReportSection(
            "Sensor power",
            [
                f"{_SENSOR_PAPER}. {summarize_findings(sensors.findings)}",
                sweep,
                _add_figure_number("2", sensor_charts.make_power_chart(sensors)),
                _add_figure_number("3", sensor_charts.make_delay_chart(sensors)),
                _add_figure_number("4", sensor_charts.make_queue_chart(sensors)),
            ],
        ),
        ReportSection(
            "The sensors' tail model",
            [_add_figure_number("5", sensor_charts.make_model_chart(sensors)), spreads, errors],
        ),
    ]


def _add_figure_number(number: str, plot: Plot) -> Plot:
    return replace(plot, caption=f"Figure {number}. {plot.caption}")
