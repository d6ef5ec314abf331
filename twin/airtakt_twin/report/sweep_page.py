"""The page of `airtakt sweep`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from airtakt_twin.evaluation.tables import Row, format_csv
from airtakt_twin.report.comparison import format_label
from airtakt_twin.report.page import (
    Download,
    ReportSection,
    ReportTable,
    make_provenance_section,
    write_page,
)
from airtakt_twin.report.plot import COLOURS, Plot
from airtakt_twin.scenario import Scenario

_METRICS = {
    "delay_median_s": "Median round, s",
    "violation_share": "Violation share",
    "job_downtime_s": "Downtime per job, s",
    "job_duration_s": "Job duration, s",
}
_MAX_LINEAR_RATIO = 30


def write_sweep(
    path: Path, scenario: Scenario, keys: Sequence[str], rows: Sequence[Row], command: str
) -> None:
    """Write one figure per metric, with the first of `keys` on the x axis. Raises `OSError` on failure."""
    sections = [
        ReportSection(
            title,
            [
                Plot(
                    partial(_draw_metric, keys=keys, rows=rows, metric=metric),
                    f"{title} against {keys[0]}, with 95 % intervals from resampling whole episodes."
                    + " A triangle is a lower bound: at least half of the rounds timed out."
                    * any(_is_lower_bound(row, metric) for row in rows),
                )
            ],
        )
        for metric, title in _METRICS.items()
        if any(row[metric] is not None for row in rows)
    ]
    table = ReportTable(*format_sweep_table(keys, rows))
    sections += [
        ReportSection("Data", [table, Download("sweep.csv", format_csv(rows))]),
        make_provenance_section(command, scenario),
    ]
    lead = "Every point and policy is evaluated on the same episode seeds."
    write_page(path, f"“{scenario.name}” against {', '.join(keys)}", lead, sections)


def format_sweep_table(keys: Sequence[str], rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the header and text rows of the sweep's main metrics."""
    return [*keys, "Policy", *_METRICS.values(), "Timed out"], [
        [
            *(str(row[key]) for key in (*keys, "policy")),
            *(_format_metric(row, metric) for metric in _METRICS),
            "-" if row["timeout_share"] is None else f"{row['timeout_share']:.0%}",
        ]
        for row in rows
    ]


def _format_metric(row: Row, metric: str) -> str:
    value, low, high = (row[f"{metric}{suffix}"] for suffix in ("", "_low", "_high"))
    if value is None or _is_lower_bound(row, metric):
        return "-" if value is None else f"≥ {value:.4g}"
    return f"{value:.4g}" + ("" if low is None else f" ({low:.4g} to {high:.4g})")


def _is_lower_bound(row: Row, metric: str) -> bool:
    return bool(row["delay_censored"]) and metric in ("delay_median_s", "job_duration_s")


def _draw_metric(figure: Figure, keys: Sequence[str], rows: Sequence[Row], metric: str) -> None:
    axes, series = figure.subplots(), defaultdict(list)
    for row in rows:
        if row[metric] is not None:
            label = ", ".join([format_label(str(row["policy"])), *(f"{key}={row[key]}" for key in keys[1:])])
            series[label].append(row)
    values = list(dict.fromkeys(row[keys[0]] for row in rows))
    is_numeric = all(type(value) in (int, float) for value in values)
    positions = np.array(values, float) if is_numeric else np.arange(len(values))
    handles = []
    for points, (style, colour) in zip(series.values(), cycle(product(("-", "--", ":"), COLOURS))):
        x = positions[[values.index(row[keys[0]]) for row in points]]
        order = np.argsort(x)
        y, low, high = (
            np.array([row[f"{metric}{suffix}"] for row in points], float) for suffix in ("", "_low", "_high")
        )
        handles += axes.plot(
            x[order], y[order], color=colour, marker="o", linestyle=style if is_numeric else ""
        )
        axes.vlines(x, low, high, colour, linewidth=3, alpha=0.4)
        is_bound = np.array([_is_lower_bound(row, metric) for row in points])
        axes.plot(x[is_bound], y[is_bound], "^", color=colour, markersize=10)
    if is_numeric and 0 < _MAX_LINEAR_RATIO * positions.min() < positions.max():
        axes.set_xscale("log")
    elif not is_numeric:
        axes.set_xticks(positions, map(str, values))
    axes.set(xlabel=keys[0], ylabel=_METRICS[metric])
    axes.set_ylim(bottom=0)
    figure.legend(handles, list(series), loc="outside right upper")
