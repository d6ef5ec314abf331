"""Whether downtime and round time changed between two recordings of a site."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airtakt.adapters.ingest.files import is_recording
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.recording import read_events
from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.events import FinishedRound, SiteState, apply_event
from airtakt.core.formatting import format_names
from airtakt.core.inventory import Requirement
from airtakt.core.state.site import get_flow_identity
from airtakt.core.telemetry import Direction, Telemetry
from airtakt.workflows.callbacks import ProgressFactory
from airtakt.workflows.inspection.ratios import Rate, RateChange, compare_rates

DOWNTIME_TOLERANCE, ROUND_TOLERANCE = 0.25, 0.05
MAX_SNAPSHOT_COUNT = 80
_COUNTERS = ("downtime_s", "observed_s", "outages")

FlowKey = tuple[str, int]
"""The device's name and the direction."""


@dataclass(frozen=True, kw_only=True)
class RecordingComparison:
    observed_s: tuple[float, float]
    """Before and after, for the longest observed flow."""
    round_counts: tuple[int, int]
    downtime_share: RateChange
    """Over the flows of both recordings. Pauses dilute it, unlike `downtime_per_round_s`."""
    downtime_per_round_s: RateChange
    round_s: RateChange
    """The mean, including pauses."""
    flows: dict[FlowKey, RateChange]
    """Each flow's downtime share."""
    notes: list[str]


class _Series(NamedTuple):
    flows: dict[FlowKey, Floats]
    """`[counter, period]`: the increments of `_COUNTERS` in consecutive periods."""
    requirements: dict[str, Requirement | None]
    round_counts: Floats
    """Per period."""
    delays_s: Floats
    has_timeouts: bool
    notes: list[str]


def compare_recordings(
    before_path: Path, after_path: Path, track_progress: ProgressFactory
) -> RecordingComparison:
    """Compare two recordings. Raises `InputError` if one is not a recording, or if they share nothing."""
    for path in (after_path, before_path):
        if not is_recording(path):
            raise InputError(f"{path} is not an airtakt recording; --against compares two recordings")
    if before_path.samefile(after_path):
        raise InputError(f"--against is {before_path}, the inspected file; give the earlier recording")
    before, after = both = [_read_series(path, track_progress) for path in (before_path, after_path)]
    keys = [
        key
        for key in after.flows
        if key in before.flows and _is_comparable(before.requirements[key[0]], after.requirements[key[0]])
    ]
    if not (keys or (len(before.delays_s) and len(after.delays_s))):
        raise InputError(
            "the recordings have no URLLC flow in common, and not both have rounds; are they of one site?"
        )
    notes = before.notes + after.notes
    if excluded := sorted({name for name, _ in (before.flows.keys() | after.flows.keys()) - set(keys)}):
        notes.append(
            f"Left out, because one recording lacks the flow or has another bound: {format_names(excluded)}."
        )

    def compare_downtime(flow_keys: list[FlowKey], *, per_round: bool = False) -> RateChange:
        rates = []
        for series in both:
            empty = np.zeros((len(_COUNTERS), len(series.round_counts)))
            downtime_s, observed_s, outages = sum((series.flows[key] for key in flow_keys), empty)
            exposures = series.round_counts * bool(flow_keys) if per_round else observed_s
            rates.append(Rate.from_series(downtime_s, exposures, outages.sum()))
        return compare_rates(rates[0], rates[1], DOWNTIME_TOLERANCE)

    before_s, after_s = (max((each.flows[key][1].sum() for key in keys), default=0.0) for each in both)
    return RecordingComparison(
        observed_s=(before_s, after_s),
        round_counts=(len(before.delays_s), len(after.delays_s)),
        downtime_share=compare_downtime(keys),
        downtime_per_round_s=compare_downtime(keys, per_round=True),
        round_s=_compare_rounds(before, after),
        flows={key: compare_downtime([key]) for key in keys},
        notes=notes,
    )


def _is_comparable(before: Requirement | None, after: Requirement | None) -> bool:
    """Return whether both requirements count the same intervals as downtime."""
    fields = ("delay_bound_s", "downlink_delay_bound_s", "survival_time_s")
    return all(getattr(before, field) == getattr(after, field) for field in fields)


def _compare_rounds(before: _Series, after: _Series) -> RateChange:
    rates = [Rate.from_series(series.delays_s, np.ones(len(series.delays_s))) for series in (before, after)]
    change = compare_rates(rates[0], rates[1], ROUND_TOLERANCE)
    # A timeout hides how long its round would have taken, so only a verdict against that recording holds.
    is_censored = (after.has_timeouts and change.verdict in ("lower", "unchanged")) or (
        before.has_timeouts and change.verdict in ("higher", "unchanged")
    )
    return replace(change, verdict="censored") if is_censored else change


def _read_series(path: Path, track_progress: ProgressFactory) -> _Series:
    state, context, has_timeouts = SiteState(), ParseContext(), False
    delays_s: list[float] = []
    snapshots: list[tuple[int, dict[FlowKey, Floats]]] = []
    batch_count, stride = 0, 1

    def take_snapshot() -> None:
        flows = state.site.availability.flows
        counters = np.array([flows[name] for name in _COUNTERS], float)
        rows = flows["observed_s"].nonzero()[0].tolist()
        snapshots.append(
            (len(delays_s), {get_flow_identity(state.site, row): counters[:, row] for row in rows})
        )

    with track_progress(f"Reading {path.name}") as report_progress:
        for _, event in read_events(path, context, report_progress):
            if isinstance(event, Telemetry) and (batch_count := batch_count + 1) % stride == 0:
                take_snapshot()
                if len(snapshots) == MAX_SNAPSHOT_COUNT:  # Halve the resolution, to bound the memory.
                    snapshots, stride = snapshots[1::2], 2 * stride
            apply_event(state, event)
            if isinstance(event, FinishedRound):
                delays_s.append(event.outcome.delay_s)
                has_timeouts |= event.outcome.timed_out
    take_snapshot()
    zeros = np.zeros(len(_COUNTERS))
    return _Series(
        flows={
            key: np.diff([zeros, *(flows.get(key, zeros) for _, flows in snapshots)], axis=0).clip(0).T
            for key in snapshots[-1][1]
        },
        requirements={name: device.requirement for name, device in state.site.devices.items()},
        round_counts=np.diff([count for count, _ in snapshots], prepend=0.0),
        delays_s=np.array(delays_s),
        has_timeouts=has_timeouts,
        notes=[f"{path.name}: {note}" for note in context.notes.values()],
    )


def format_flow(key: FlowKey) -> tuple[str, str]:
    """Return the device's name and the direction's name."""
    return key[0], Direction(key[1]).name.lower()
