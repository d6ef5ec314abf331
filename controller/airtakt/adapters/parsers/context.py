"""State shared by all parsers: the device labels and the counts of parsed and skipped records."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import nan
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from airtakt.core.errors import InputError, LimitError
from airtakt.core.formatting import format_count
from airtakt.core.inventory import MAX_NAME_LENGTH
from airtakt.core.table import ColumnTable

MAX_LABELS = 100_000

MALFORMED = "malformed"
IMPOSSIBLE = "impossible value"
REPEATED = "repeated"
UNRECOGNIZED = "unrecognized"

ParsedTables: TypeAlias = list[ColumnTable]
"""The tables parsed from one input block. `device` is an index into `ParseContext.labels`."""

TableT = TypeVar("TableT", bound=ColumnTable)


class UnknownFormatError(InputError):
    """The input may be in a format that no parser reads."""


@dataclass
class ParseContext:
    """Labels, counters and diagnostics accumulated while parsing one input."""

    format: str = ""
    records: int = 0
    """Number of packets or per-device reports parsed."""
    skipped: Counter[str] = field(default_factory=Counter)
    notes: dict[str, str] = field(default_factory=dict)
    """User-facing messages about assumptions and anomalies, keyed by topic."""
    last_report_time_s: float = nan
    """Timestamp of the RAN's latest report, including reports without devices."""
    clock_offset_s: float = 0.0
    """The most negative delay, or 0."""
    has_ran_restarted: bool = False
    """Whether the reports show a restart of the gNB since the consumer last cleared this."""
    labels: list[str] = field(default_factory=list)
    _indices: dict[str, int] = field(default_factory=dict)

    def register_label(self, label: str) -> int:
        """Return the index of `label`, adding it if new, or -1 if it is not a valid device name.

        Raises LimitError beyond `MAX_LABELS` labels.
        """
        if label not in self._indices:
            if not (0 < len(label) <= MAX_NAME_LENGTH and label.isprintable()):
                return -1
            if len(self.labels) == MAX_LABELS:
                raise LimitError(f"device count exceeds {MAX_LABELS:,}; check the device column")
            self._indices[label] = len(self.labels)
            self.labels.append(label)
        return self._indices[label]

    def rename_label(self, label: str, new_label: str) -> None:
        """Give the index of `label`, if it is registered, the unregistered name `new_label`."""
        if label in self._indices and new_label not in self._indices:
            self._indices[new_label] = self._indices.pop(label)
            self.labels[self._indices[new_label]] = new_label

    def clear_labels(self) -> None:
        """Clear the labels. Called between live batches, so that short-lived RNTIs do not accumulate."""
        self.labels.clear()
        self._indices.clear()

    def skip(self, reason: str, count: int = 1) -> None:
        """Count `count` records as skipped for `reason`."""
        if count:
            self.skipped[reason] += int(count)

    def describe(self) -> str:
        """Return a one-line summary of the record count, format and skipped records."""
        reasons = self.describe_skipped()
        return f"{format_count(self.records, 'record')} of format {self.format}" + (
            f" (skipped: {reasons})" if reasons else ""
        )

    def describe_skipped(self) -> str:
        """Return the count of skipped records for each reason, or an empty string."""
        return ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())

    def export_statistics(self) -> dict[str, Any]:
        """Return the counters and notes for `--json` output."""
        return {
            "format": self.format,
            "records": self.records,
            "skipped": self.skipped.total(),
            "skipped_by_reason": dict(self.skipped),
            "clock_offset_s": self.clock_offset_s or None,
            "notes": list(self.notes.values()),
        }

    def update_clock_offset(self, delay_s: NDArray[Any]) -> None:
        """Lower `clock_offset_s` to the most negative of `delay_s`, and add a note if it is negative."""
        self.clock_offset_s = float(np.fmin.reduce(delay_s, initial=self.clock_offset_s))
        if self.clock_offset_s:
            self.notes["clock"] = (
                f"Clock offset: delays go down to {self.clock_offset_s * 1e3:.6g} ms, so the receiver's "
                "clock is behind by at least that much and availability is overestimated. Synchronise the "
                "clocks, or measure round trips."
            )

    def build_table(self, table_type: type[TableT], columns: Mapping[str, NDArray[Any]]) -> TableT:
        """Return a table of the rows whose values are all in range, and count the others as skipped."""
        is_valid = table_type.mask_valid_rows(columns)
        if is_valid.all():
            return table_type(**columns)
        self.skip(IMPOSSIBLE, int(np.count_nonzero(~is_valid)))
        invalid_names = (
            name for name, values in columns.items() if not table_type.mask_valid_rows({name: values}).all()
        )
        fields = ", ".join(name.removesuffix("_s") for name in invalid_names)
        self.notes.setdefault(IMPOSSIBLE, f"Rows were skipped for an empty or impossible value of: {fields}.")
        return table_type(**{name: values[is_valid] for name, values in columns.items()})
