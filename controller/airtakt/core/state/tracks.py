"""The stored state of a track: one flow, as one source reports it."""

from collections.abc import Mapping
from math import inf, nan
from typing import Any, NamedTuple, Self

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, Records
from airtakt.core.records import make_default_record, restore_records

DEFAULT_TRACK_RECORD = make_default_record(
    {
        "flow": -1,
        # Times are on the flow's timeline, which continues across clock steps and sources.
        "packet_offset_s": 0.0,  # Added to the flow's timestamps.
        "watermark_offset_s": 0.0,  # Added to the source's watermark.
        "watermark_s": -inf,
        "observed_until_s": -inf,
        "last_sent_s": nan,
        "last_sequence": -1,
        "silent_since_s": nan,  # The last packet, or the end of a later gap. NaN while unobserved.
        "outage_start_s": inf,
        "interval_s": 0.0,  # The mean time between consecutive packets, over `interval_count` of them.
        "interval_count": 0.0,
        "discarded_s": nan,  # The newest packet of the last batch, if all its packets were discarded.
        "has_wrapped": False,  # The sequence number has 8 bits.
        "is_resumed": True,  # Records after the last packet may be missing.
        "is_closed": False,  # The source ended while the flow was up, so its next epoch may omit the flow.
    }
)


class PacketRows(NamedTuple):
    """Packets with their flow."""

    flow: Ints
    sent_s: Floats
    sequence: Ints
    delay_s: Floats

    def take(self, rows: Ints | Bools) -> Self:
        """Return the selected `rows`."""
        return type(self)(self.flow[rows], self.sent_s[rows], self.sequence[rows], self.delay_s[rows])


NO_PACKET_ROWS = PacketRows(np.zeros(0, np.intp), np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


def get_previous(values: Any, first_rows: Ints, initial: Any) -> Any:
    """Return each row's predecessor in `values`, and `initial` for `first_rows`."""
    previous = np.empty_like(values)
    previous[1:] = values[:-1]
    previous[first_rows] = initial
    return previous


def convert_released_flows(flows: Records, source_number: int) -> Records:
    """Return the tracks of one source from the flow records of state format 1, which held one per flow."""
    flow = (flows["source"] == source_number).nonzero()[0]
    tracks = restore_records(flows[flow], DEFAULT_TRACK_RECORD)
    converted: Mapping[str, Any] = {
        "flow": flow,
        "observed_until_s": flows["judged_until_s"][flow],
        "silent_since_s": tracks["last_sent_s"],
        "is_resumed": np.isnan(tracks["last_sent_s"]),
        "is_closed": np.isnan(tracks["last_sent_s"]),
    }
    for name, values in converted.items():
        tracks[name] = values
    return tracks
