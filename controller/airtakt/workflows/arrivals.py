"""Loading of the arrival trace for `airtakt sensors --arrivals`."""

from pathlib import Path

import numpy as np

from airtakt.adapters.parsers.arrival_trace import read_arrival_times_s
from airtakt.adapters.parsers.context import ParseContext
from airtakt.core.arrays import Floats
from airtakt.workflows.callbacks import MessageCallback
from airtakt_twin.sim.sensors.sampling import trace_gaps_s


def read_interarrival_times_s(
    path: Path,
    column: str | None,
    time_unit: str | None,
    on_message: MessageCallback,
    sensor_column: str | None = None,
) -> Floats:
    """Return the inter-arrival times of each sensor in a trace, concatenated.

    `column`, `time_unit` and `sensor_column` are detected if None. Raises `InputError` for an unusable file.
    """
    context = ParseContext()
    times_by_sensor = read_arrival_times_s(path, column, time_unit, sensor_column, context)
    usable_times = [times_s for times_s in times_by_sensor if np.ptp(times_s)] or times_by_sensor
    interarrivals_s = np.concatenate([trace_gaps_s(times_s) for times_s in usable_times])
    skipped = f" (skipped: {reasons})" if (reasons := context.describe_skipped()) else ""
    span_s = np.ptp(np.concatenate(times_by_sensor))
    on_message(
        " ".join(
            [f"Read {context.records:,} arrivals over {span_s:,.6g} s{skipped}.", *context.notes.values()]
        )
    )
    return interarrivals_s
