"""Raw measurements, in the format that the twin, all adapters and all clients emit.

Times are seconds on the source's clock. `device` is an index into the batch's `names`.
"""

from dataclasses import dataclass
from enum import IntEnum
from math import nan

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name
from airtakt.core.reductions import find_max
from airtakt.core.table import ColumnTable, define_column

MAX_TIME_S = 1e11  # Accepts epoch seconds and rejects epoch milliseconds, a common error.
MAX_DURATION_S = 1e7
MAX_INDEX = 2**31 - 1
MAX_IDENTITY_LENGTH = 1024
MIN_WALL_CLOCK_S = 1e9
"""Timestamps from this value on are Unix time, which different sources share. Smaller ones are relative."""
STATE_CHANGE = -2
"""The `Packets.sequence` of a row of an outage log: from `sent_s`, the flow is down (delay NaN) or up (0)."""


class Direction(IntEnum):
    UPLINK = 0
    DOWNLINK = 1
    ROUND_TRIP = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class Packets(ColumnTable):
    """One row per application packet. Availability is computed from these records only."""

    device: Ints = define_column(np.int32, 0, MAX_INDEX)
    direction: Ints = define_column(np.int8, 0, Direction.ROUND_TRIP, missing=Direction.UPLINK)
    sequence: Ints = define_column(np.int64, STATE_CHANGE, 2**62, missing=-1)
    """Increments per packet of a device and direction, so a skipped value is a loss. -1 if unnumbered."""
    sent_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    delay_s: Floats = define_column(np.float64, -MAX_DURATION_S, MAX_DURATION_S, missing=nan)
    """NaN for a lost packet. A negative value indicates clock offset."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Radio(ColumnTable):
    """One row per device, direction and reporting interval, such as a slot or one second."""

    device: Ints = define_column(np.int32, 0, MAX_INDEX)
    direction: Ints = define_column(np.int8, 0, Direction.DOWNLINK)
    end_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    interval_s: Floats = define_column(np.float32, 0, MAX_DURATION_S)
    samples: Ints = define_column(np.int32, 0, MAX_INDEX, missing=1)
    """The number of measurements averaged in `sinr_db`."""
    cell: Ints = define_column(np.int32, -1, MAX_INDEX, missing=-1)
    """The source's identifier of the serving cell."""
    neighbour_cell: Ints = define_column(np.int32, -1, MAX_INDEX, missing=-1)
    """The strongest other cell in the device's measurement report."""
    sinr_db: Floats = define_column(np.float32, -60, 100, missing=nan)
    """The SINR of the data transmissions in the interval."""
    reference_sinr_db: Floats = define_column(np.float32, -60, 100, missing=nan)
    """SS-SINR (TS 38.215, 5.1.5): with every cell transmitting. An idle device reports it too."""
    rsrp_dbm: Floats = define_column(np.float32, -160, 0, missing=nan)
    """The received power per resource element of the serving cell."""
    cqi: Floats = define_column(np.float32, 0, 15, missing=nan)
    mcs: Floats = define_column(np.float32, 0, 31, missing=nan)
    rank: Floats = define_column(np.float32, 1, 8, missing=nan)
    buffer_bytes: Floats = define_column(np.float32, 0, 1e13, missing=nan)
    """The buffer occupancy at the end of the interval."""
    throughput_bps: Floats = define_column(np.float32, 0, 1e12, missing=nan)
    prbs: Floats = define_column(np.float32, 0, 1e4, missing=nan)
    """Resource blocks granted, as a mean over the interval's slots."""
    blocks: Floats = define_column(np.float32, 0, 1e12, missing=nan)
    """HARQ attempts."""
    block_errors: Floats = define_column(np.float32, 0, 1e12, missing=nan)
    """HARQ attempts that failed. These are not packet losses."""
    ran_ue_id: Ints = define_column(np.int64, -1, 2**32 - 1, missing=-1)
    """The RAN UE NGAP ID of the device's connection (TS 38.413, 9.3.3.2)."""
    amf_ue_id: Ints = define_column(np.int64, -1, 2**40 - 1, missing=-1)
    """The AMF UE NGAP ID (9.3.3.1)."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CellLoad(ColumnTable):
    """Resource blocks of a cell and direction, as a mean over the interval's slots."""

    cell: Ints = define_column(np.int32, 0, MAX_INDEX)
    direction: Ints = define_column(np.int8, 0, Direction.DOWNLINK)
    end_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    interval_s: Floats = define_column(np.float32, 0, MAX_DURATION_S)
    total_prbs: Floats = define_column(np.float32, 0, 1e4, missing=nan)
    """The available PRBs. Under TDD, fewer than the carrier's PRB count."""
    used_prbs: Floats = define_column(np.float32, 0, 1e4, missing=nan)
    urllc_prbs: Floats = define_column(np.float32, 0, 1e4, missing=nan)
    learning_prbs: Floats = define_column(np.float32, 0, 1e4, missing=nan)


@dataclass(frozen=True, kw_only=True, eq=False)
class Transfers(ColumnTable):
    """One row for each finished download, local training and upload, a straggler's too."""

    device: Ints = define_column(np.int32, 0, MAX_INDEX)
    end_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    download_s: Floats = define_column(np.float32, 0, MAX_DURATION_S, missing=nan)
    compute_s: Floats = define_column(np.float32, 0, MAX_DURATION_S, missing=nan)
    upload_s: Floats = define_column(np.float32, 0, MAX_DURATION_S, missing=nan)
    total_s: Floats = define_column(np.float32, 0, MAX_DURATION_S, missing=nan)
    """From the start of the device's round until its update arrived."""
    download_bytes: Floats = define_column(np.float32, 0, 1e13, missing=nan)
    upload_bytes: Floats = define_column(np.float32, 0, 1e13, missing=nan)


@dataclass(frozen=True, kw_only=True, eq=False)
class Deliveries(ColumnTable):
    """One row for each sensor sample that reached the controller."""

    device: Ints = define_column(np.int32, 0, MAX_INDEX)
    sampled_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    delivered_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    queue_delay_s: Floats = define_column(np.float64, 0, MAX_DURATION_S, missing=nan)
    power_w: Floats = define_column(np.float64, 0, 1e3, missing=nan)
    gain_lin: Floats = define_column(np.float64, 0, 1e3, missing=nan)


@dataclass(frozen=True, kw_only=True, eq=False)
class UnobservedSpans(ColumnTable):
    """One row per interval in which the source could not measure any of its flows."""

    start_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)
    end_s: Floats = define_column(np.float64, -MAX_TIME_S, MAX_TIME_S)


@dataclass(frozen=True, kw_only=True, eq=False)
class Telemetry:
    """One batch from one source."""

    source: str
    epoch: int
    """Changes at each restart of the source, which may then reset its clock and `sequence`."""
    sequence: int
    """Increases with each batch of an epoch. Used to detect duplicate batches."""
    complete_until_s: float
    """The watermark: every packet sent up to this time is in this batch or an earlier one."""
    final: bool = False
    """The source has ended: each flow is observed up to its last deadline."""
    resumed: bool = False
    """If `sequence` skips a value, the skipped batches were lost and their time is unobserved."""
    names: tuple[str, ...] = ()
    """Device names, or the source's own labels, which the inventory binds to names."""
    identities: tuple[str, ...] = ()
    """Empty, or for each of `names` its UE's `imsi:` and `ip:` labels in this batch, separated by spaces."""
    ran_restarted: bool = False
    """The gNB may have restarted since the previous batch, so its RNTIs may belong to other UEs."""
    packets: Packets = Packets()
    radio: Radio = Radio()
    cells: CellLoad = CellLoad()
    transfers: Transfers = Transfers()
    deliveries: Deliveries = Deliveries()
    unobserved: UnobservedSpans = UnobservedSpans()
    """Report a span no later than the first watermark that passes its start."""

    def __post_init__(self) -> None:
        check_name("source", self.source)
        if not (0 <= self.epoch < 2**63 and 0 <= self.sequence < 2**63):
            raise InputError(f"epoch is {self.epoch} and sequence is {self.sequence}; use 0 to 2^63 - 1")
        if not abs(self.complete_until_s) <= MAX_TIME_S:
            raise InputError(f"complete_until_s is {self.complete_until_s}; pass a time in seconds")
        if self.identities and len(self.identities) != len(self.names):
            raise InputError(
                f"identities has {len(self.identities)} entries but names has {len(self.names)}; "
                "pass one per name, or none"
            )
        if max(map(len, self.identities), default=0) > MAX_IDENTITY_LENGTH:
            raise InputError(f"an entry of identities exceeds {MAX_IDENTITY_LENGTH} characters; shorten it")
        for table in (self.packets, self.radio, self.transfers, self.deliveries):
            if len(table) and find_max(table.device) >= len(self.names):
                raise InputError(
                    f"{type(table).__name__}.device is {table.device.max()} but the batch has "
                    f"{len(self.names)} names; a device is an index into names"
                )

    @property
    def row_count(self) -> int:
        return sum(map(len, (self.packets, self.radio, self.cells, self.transfers, self.deliveries)))


def format_rnti_label(cell: int, rnti: int) -> str:
    """Return a RAN source's label for a device. It includes `cell`, as RNTIs are unique only per cell."""
    return f"rnti:{cell}:0x{rnti:04x}"
