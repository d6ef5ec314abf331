"""Record tables of the slot loop. A record is a view: writing to it modifies its table.

A tick is the time step: one slot, or one symbol with mini-slots. Frequently used indices are unsigned, which
spares the kernels the check for negative indices.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from airtakt.core.arrays import Floats, Ints

RecordTable: TypeAlias = np.recarray[Any, Any]

UPLINK, DOWNLINK = 0, 1
URLLC, LEARNING, BACKGROUND = 0, 1, 2
"""Traffic classes. The first two are also the services; background traffic uses the learning service."""
NEVER = 2**62
HARQ_BLOCKS = 256
"""Capacity of a queue's HARQ buffer. A full queue transmits no new data."""


def _make_dtype(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


def make_table(dtype: np.dtype[np.void], *shape: int) -> RecordTable:
    """Return a zero-initialized record array."""
    return np.zeros(shape, dtype).view(np.recarray)


# The tick clock and the network-wide settings.
NETWORK = _make_dtype(
    tick="i8",
    round_number="i8",
    pending_updates="i8",
    max_run_ticks="i8",  # Maximum interval between collections of packets and reports.
    report_row="u4",
    report_tick="i8",  # End of the current report period.
    report_ticks="i8",
    cqi_delay_ticks="i8",
    harq_ticks="i8",
    arrival_ticks="i8",  # Copied from the current `INTERVAL`, like the next two fields.
    airtime_ticks="f8",
    interval_format="u4",
    grant_ticks="i8",
    reassembly_ticks="f8",
    grants_per_slot="i8",
    header_bytes="i8",
    rlc_attempts="i8",
    reestablishment_ticks="i8",
    fairness_decay="f8",
    grant_error_probability="f8",
    feedback_error_probability="f8",
    tick_s="f8",
    carrier_prbs="f8",
    uplink_target_w="f8",  # Per PRB, before path loss compensation.
    uplink_alpha="f8",
    traffic_tick="i8",  # Next arrival of background traffic.
    # Roaming devices only.
    roaming_tick="i8",  # Next link update.
    roaming_period_ticks="i8",
    route_start_tick="i8",  # Times of the first and last row of `World.route_samples`.
    route_end_tick="i8",
    route_sample_ticks="i8",
    trigger_ticks="i8",
    interruption_ticks="i8",
    hysteresis_lin="f8",
    mean_fading_lin="f8",
)

# The transmission time interval (TTI) that starts at one tick of the duplex pattern, in one direction.
INTERVAL = _make_dtype(
    arrival_ticks="i8",  # From the start of the TTI until its blocks are decoded. 0: no TTI starts.
    airtime_ticks="f8",
    format="i8",  # Index of the TTI's symbol count among those of the pattern, longest first.
)

# The bearers of one direction, cell and service, and their transport blocks pending retransmission.
QUEUE = _make_dtype(
    wake_tick="i8",  # Lower bound of the bearers' `ready_tick`. Set it to 0 to activate a bearer.
    harq_tick="i8",  # Due tick of the oldest failed transport block.
    harq_head="i8",
    harq_tail="i8",
    measure_tick="i8",
    feedback_tick="i8",
    measurement_count="i8",
    cqi_ticks="i8",
    bler_window_ticks="i8",  # If positive, windowed BLER selects the MCS instead of the OLLA offset.
    first_member="i8",  # Range of `World.members`.
    end_member="i8",
    idle_member="i8",  # Members from this index have no data, unless `wake_tick` is 0.
    index="u4",
    service="u4",
    table="u4",  # Index into the link tables of `World`.
    first_prb="i4",
    end_prb="i4",
    csi_first_prb="i4",
    csi_end_prb="i4",
    attempts="i4",
    step_down_db="f8",
    step_up_db="f8",
    offset_limit_db="f8",
    target_bler="f8",
    min_mcs="i4",
    max_mcs="i4",
    max_rank="i4",
)

# One device's traffic in one direction: a byte stream, addressed by offsets from its start.
BEARER = _make_dtype(
    ready_tick="i8",  # First tick with schedulable data.
    served_tick="i8",  # During a handover, the last tick of the interruption.
    efficiency="f8",  # Bits per resource element at the current MCS and rank.
    priority_weight="f8",  # Factor of the proportional-fair metric.
    mean_bytes="f8",  # Moving average over the ticks in which the bearer was ready.
    sent_bytes="i8",
    offered_bytes="i8",
    received_bytes="i8",
    offset_db="f8",
    window_end_tick="i8",
    window_blocks="i4",  # First attempts in the current BLER window.
    window_errors="i4",
    filtered_bler="f8",
    index="u4",
    device_index="u4",
    cell="u4",
    queue="u4",
    direction="u1",
    traffic_class="u1",
    mcs="u1",
    rank="u1",
    cqi="u1",
    measured_cqi="u1",  # Not yet reported to the scheduler.
    measured_rank="u1",
    max_prbs="i4",
    power_w="f4",  # Per PRB, like `noise_w`.
    noise_w="f4",
    first_row="i4",  # Of its track in `World.fading`.
    rows_per_point="i4",
    points="i4",
    track_phase="i8",  # In units of 2^-32 of one oscillation cycle.
    track_step="i8",
    # URLLC only.
    packet_bytes="i8",
    phase_ticks="f8",
    period_ticks="f8",
    discard_ticks="f8",
    first_packet="i8",
    packet_mask="i8",
    # Learning only.
    round_number="i8",
    reestablished_tick="i8",  # End of the re-establishment after a link failure.
    rlc_failures="i4",  # Number of times that its oldest bytes have exhausted their HARQ attempts.
    learner="u4",
)

DEVICE = _make_dtype(
    cell="i4",
    neighbour_cell="i4",
    serving_gain_lin="f8",  # Averaged over fading.
    other_gain_lin="f8",  # Sum over all other cells.
    power_w="f8",  # Uplink power limit.
)

ROAMING = _make_dtype(device_index="i8", resume_tick="i8", handover_count="i8")
ROAMING_LINK = _make_dtype(
    entered_tick="i8",  # First link update since which the A3 condition holds.
    fading_offset="i4",  # In rows of the shared fading table.
    gain_factor_lin="f4",
)

# The arrival process of one background bearer.
SOURCE = _make_dtype(
    arrival_tick="f8",
    interval_ticks="f8",  # Mean inter-arrival time.
    mean_bytes="f8",
    buffer_bytes="f8",
    offered_bytes="i8",  # Includes dropped arrivals.
    random_state="i8",
    bearer="u4",
    model="u4",
)

LEARNER = _make_dtype(
    start_tick="i8",
    downloaded_tick="i8",
    compute_ticks="i8",
    uploaded_tick="i8",
    download_bytes="i8",
    upload_bytes="i8",
    uplink_bearer="u4",
)

PACKET = _make_dtype(received_bytes="i8", arrival_tick="i8")

# A transport block, or the reference signal of a measurement.
BLOCK = _make_dtype(
    bearer="u4",
    device_index="u4",
    cell="u4",
    fading_row="i4",
    power_w="f4",
    first_prb="f4",
    end_prb="f4",
    elements="i4",  # Resource elements of the first attempt.
    exponential_mean="f4",  # Of the current attempt, like the next three fields.
    mean_sinr_lin="f4",
    attempt_lin="f8",  # Effective SINR.
    margin="f8",  # Capacity minus rate, in standard deviations.
    code_blocks="i4",
    table="u1",
    mcs="u1",
    rank="u1",
    attempts="u1",
    bits="i4",
    payload_bytes="i4",
    rlc_failures="i4",  # The bearer's value when the block was filled.
    position="i8",
    round_number="i8",
    combined_lin="f8",
    due_tick="i8",
)

LINK = _make_dtype(gain_lin="f4", column="i4")
"""`column` is the link's offset from the fading row of the device's track point, or -1 without fading."""

# `exponent_factor` is -1 / `beta`.
MCS = _make_dtype(
    efficiency="f8", beta="f8", exponent_factor="f4", inverse_gap_lin="f8", code_block_bits="f8"
)
CQI = _make_dtype(efficiency="f8", beta="f8", exponent_factor="f4", sinr_db="f8")

# One bearer's counters for one report period, and its state at the end of the period.
COUNTERS = _make_dtype(
    blocks="f4",
    block_errors="f4",
    prbs="f4",
    mcs_sum="f4",
    sinr_db_sum="f4",
    received_bytes="f4",
    buffer_bytes="f4",
    serving_gain_lin="f4",
    other_gain_lin="f4",
    cell="u1",
    neighbour_cell="u1",
    cqi="u1",
    rank="u1",
)


class World(NamedTuple):
    network: RecordTable
    """One row."""
    intervals: RecordTable
    """`[tick of the duplex pattern, direction]`"""
    csi_ticks: Ints
    """Per direction: the next tick at which a queue measures or reports CSI."""
    queues: RecordTable
    """Ordered by direction, cell and service."""
    bearers: RecordTable
    """Ordered by direction and device."""
    members: NDArray[np.uint32]
    """Bearer indices, ordered by queue."""
    devices: RecordTable
    roaming: RecordTable
    roaming_links: RecordTable
    """`[roaming device, cell]`"""
    route_samples: RecordTable
    """`[time, roaming device, cell]`: `LINK` records of the near future."""
    sources: RecordTable
    learners: RecordTable
    packets: RecordTable
    """One ring buffer per URLLC bearer."""
    active_blocks: RecordTable
    """The transport blocks of the current tick and direction."""
    active_prbs: Floats
    """Two rows per active block: its first and end PRB within each sub-band."""
    harq: RecordTable
    """`[queue, ring buffer index]`"""
    counters: RecordTable
    """`[report, bearer]`"""
    load_prbs: Floats
    """`[report, direction and cell, traffic class]`: granted PRBs times their airtime in ticks."""
    links: RecordTable
    """`[device, cell]`"""
    fading: Floats
    """`Channel.fading_rows`"""
    widths_prbs: Floats
    """One row: the sub-bands' widths."""
    starts_prb: Floats
    """`[cell, sub-band]`: the sub-band's first PRB in that cell's allocation order."""
    mcs: RecordTable
    """`[table, MCS]`, with one table per direction and service."""
    cqi: RecordTable
    """`[table, CQI]`"""
    mcs_sinr_db: Floats
    """Two rows per table: the minimum SINR at which MCS 1, 2, ... meet the target BLER."""
    cqi_sinr_lin: Floats
    """One row per table: the corresponding thresholds for CQI 1 to 15."""
    block_bits: Ints
    """`[TTI format, table, MCS, rank - 1, PRB count]`"""
    prb_elements: Ints
    """`[TTI format, table]`: data resource elements per PRB."""
