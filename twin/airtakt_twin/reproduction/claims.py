"""Published values, estimates on the twin, and the criterion for their agreement."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

import numpy as np

from airtakt.core.arrays import Ints
from airtakt_twin.evaluation.statistics import Interval, compute_bootstrap_interval, format_with_interval

TOLERANCE = 0.1
RULE = (
    f"A number is reproduced if ours is within {100 * TOLERANCE:g} % of it, and a bound if our whole "
    "interval keeps it. Otherwise it is undecided while our interval contains it. It is exceeded if the "
    "agent does better than published."
)


class ClaimStatus(StrEnum):
    REPRODUCED = "reproduced"
    EXCEEDED = "exceeded"
    UNDECIDED = "undecided"
    MISSED = "not reproduced"


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval = None


def compute_estimate(statistic: Callable[[Ints], float | np.floating], unit_count: int) -> Estimate:
    """Return the value and bootstrap interval of `statistic`, which takes indices of independent units such
    as episodes.
    """
    return Estimate(
        float(statistic(np.arange(unit_count))), compute_bootstrap_interval(statistic, unit_count)
    )


@dataclass(frozen=True)
class Published:
    value: float
    style: str
    """A format, such as `.3f`."""
    relation: Literal["", "about", "above", "below"] = ""
    lower_is_better: bool = False

    def __str__(self) -> str:
        return f"{self.relation} {format(self.value, self.style) if self.value else 0}".strip()

    def classify_estimate(self, ours: Estimate) -> ClaimStatus:
        """Compare the estimate `ours` with the published value according to `RULE`."""
        low, high = ours.interval or (ours.value, ours.value)
        if self.relation in ("above", "below"):
            satisfied = [
                end > self.value if self.relation == "above" else end < self.value for end in (low, high)
            ]
            return (
                ClaimStatus.REPRODUCED
                if all(satisfied)
                else ClaimStatus.UNDECIDED
                if any(satisfied)
                else ClaimStatus.MISSED
            )
        if abs(ours.value - self.value) <= TOLERANCE * abs(self.value):
            return ClaimStatus.REPRODUCED
        if low <= self.value <= high:
            return ClaimStatus.UNDECIDED
        return (
            ClaimStatus.EXCEEDED if self.lower_is_better and ours.value < self.value else ClaimStatus.MISSED
        )


@dataclass(frozen=True)
class Finding:
    quantity: str
    published: Published
    ours: Estimate
    sac: Estimate | None = None
    """If `ours` measures the paper's agent, the same estimate for the `sac` policy."""
    cell_search: Estimate | None = None
    """Likewise for `cell-search`, which has no network."""
    verdict: ClaimStatus = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", self.published.classify_estimate(self.ours))


def make_findings_table(findings: Sequence[Finding]) -> tuple[list[str], list[list[str]]]:
    """Return the header and text rows of `findings`, for a terminal or a page."""

    def format_estimate(ours: Estimate | None, style: str) -> str:
        return format_with_interval(ours.value, ours.interval, style) if ours else ""

    columns = 6 if any(finding.sac for finding in findings) else 4
    return ["Quantity", "Published", "Ours", "Verdict", "With sac", "With cell-search"][:columns], [
        [
            finding.quantity,
            str(finding.published),
            format_estimate(finding.ours, finding.published.style),
            finding.verdict,
            format_estimate(finding.sac, finding.published.style),
            format_estimate(finding.cell_search, finding.published.style),
        ][:columns]
        for finding in findings
    ]


def summarize_findings(findings: Sequence[Finding]) -> str:
    """Return a sentence that counts `findings` by status."""
    verdicts = [finding.verdict for finding in findings]
    counts = ", ".join(
        f"{verdicts.count(verdict)} {verdict}" for verdict in ClaimStatus if verdict in verdicts
    )
    return f"Of {len(verdicts)} published results: {counts}."
