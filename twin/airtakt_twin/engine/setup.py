"""Construction of the initial engine state from a scenario and its channel."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.engine import state
from airtakt_twin.engine.intervals import build_intervals
from airtakt_twin.engine.mobility import build_roaming_tables, init_tracks
from airtakt_twin.engine.phy import MIN_UPLINK_PRBS, compute_uplink_power, compute_uplink_target_w
from airtakt_twin.engine.sources import build_background_sources, init_periodic_flows
from airtakt_twin.engine.state import (
    BACKGROUND,
    DOWNLINK,
    LEARNING,
    NEVER,
    UPLINK,
    URLLC,
    RecordTable,
    World,
    make_table,
)
from airtakt_twin.engine.tables import LinkTables, build_link_tables
from airtakt_twin.radio.channel import (
    SUB_BANDS,
    Channel,
    allocate_aligned,
    compute_noise_w,
    compute_reference_sinr_db,
    split_mean_gains_lin,
)
from airtakt_twin.radio.nr import get_mcs_table
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.link_adaptation import LinkAdaptation, resolve_link_adaptation
from airtakt_twin.scenario.network import SYMBOLS_PER_SLOT

MAX_RUN_S = 4.0
MAX_COUNTER_ROWS = 100_000
_MUTABLE_TABLES = (
    "network csi_ticks queues bearers members devices roaming roaming_links route_samples sources learners "
    "packets active_blocks active_prbs harq counters load_prbs links"
)


def build_world(scenario: Scenario, channel: Channel, rng: np.random.Generator) -> World:
    """Return the state at tick 0. `rng` draws packet phases, arrivals and positions in the fading table."""
    devices, cells = channel.gain_lin.shape
    adaptations = [
        resolve_link_adaptation(scenario, direction, urllc=service == URLLC)
        for direction in (UPLINK, DOWNLINK)
        for service in (URLLC, LEARNING)
    ]
    intervals, prb_elements = build_intervals(scenario)
    tables = build_link_tables(adaptations, scenario.phy, scenario.carrier.prbs, np.tile(prb_elements, 2))
    network, device_table = _build_network(scenario, channel), _build_devices(scenario, channel)
    bearers = make_table(state.BEARER, 2, devices)
    _attach_bearers(bearers, scenario, channel, tables)
    bearers.power_w[UPLINK], bearers.max_prbs[UPLINK] = _compute_uplink_power(
        scenario, network[0], device_table
    )
    init_tracks(bearers, scenario, channel, rng)
    packet_rows = init_periodic_flows(bearers, scenario, network[0], rng)
    sources = build_background_sources(bearers, scenario, rng)
    roaming, roaming_links, route_samples = build_roaming_tables(network[0], scenario, channel, rng)
    bearers = bearers.ravel().view(np.recarray)
    members = np.argsort(bearers.queue, kind="stable")
    queues = _build_queues(scenario, bearers.queue[members], cells, adaptations)
    # Windowed BLER steps from the previous MCS: in the downlink, the first CQI sets it.
    is_stepped = (queues.bler_window_ticks[bearers.queue] > 0) & (bearers.direction == DOWNLINK)
    bearers.mcs = np.where(is_stepped, queues.max_mcs[bearers.queue], queues.min_mcs[bearers.queue])

    learners = make_table(state.LEARNER, len(scenario.learner_names))
    learners.uploaded_tick = NEVER
    learners.uplink_bearer = len(scenario.urllc_names) + np.arange(len(learners))
    links = make_table(state.LINK, devices, cells)
    links.gain_lin, links.column = channel.gain_lin, -1
    np.put_along_axis(links["column"], channel.strongest, np.arange(channel.strongest.shape[1]), axis=1)
    block_count = cells * scenario.mac.grants_per_slot + 1
    report_count = network[0].max_run_ticks // network[0].report_ticks + 2
    return World(
        network=network,
        intervals=intervals,
        csi_ticks=np.zeros(2, np.int64),
        queues=queues,
        bearers=bearers,
        members=members.astype(np.uint32),
        devices=device_table,
        roaming=roaming,
        roaming_links=roaming_links,
        route_samples=route_samples,
        sources=sources,
        learners=learners,
        packets=make_table(state.PACKET, packet_rows),
        active_blocks=make_table(state.BLOCK, block_count),
        active_prbs=allocate_aligned((2 * block_count, SUB_BANDS)),
        harq=make_table(state.BLOCK, 4 * cells, state.HARQ_BLOCKS),
        counters=make_table(state.COUNTERS, report_count, len(bearers)),
        load_prbs=np.zeros((report_count, 2 * cells, 3), np.float32),
        links=links,
        fading=channel.fading_rows,
        widths_prbs=np.diff(channel.sub_band_edges)[None].astype(np.float32),
        starts_prb=_compute_start_prbs(scenario, channel.sub_band_edges, cells),
        **tables._asdict(),
    )


def get_network_record(world: World) -> np.void:
    """Return a view of `world.network[0]` for use outside kernels, where `np.record` is 20 times slower."""
    record: np.void = world.network.view(state.NETWORK, np.ndarray)[0]
    return record


def copy_world(world: World) -> World:
    """Copy the mutable tables of `world`. Read-only tables are shared."""
    tables = {name: getattr(world, name) for name in _MUTABLE_TABLES.split()}
    # Copy as bytes, because NumPy copies records field by field.
    return world._replace(
        **{name: rows.view(np.uint8).copy().view(rows.dtype, type(rows)) for name, rows in tables.items()}
    )


def _build_devices(scenario: Scenario, channel: Channel) -> RecordTable:
    devices = make_table(state.DEVICE, len(channel.serving))
    devices.cell, devices.neighbour_cell = channel.serving, channel.strongest[:, :2][:, -1]
    devices.serving_gain_lin, devices.other_gain_lin = split_mean_gains_lin(channel)
    devices.power_w = get_device_values(scenario, "power_w")
    return devices


def _build_network(scenario: Scenario, channel: Channel) -> RecordTable:
    mac, carrier, network = scenario.mac, scenario.carrier, make_table(state.NETWORK, 1)
    network.pending_updates = NEVER
    network.report_tick = network.report_ticks = report_ticks = scenario.carrier.convert_to_ticks(
        scenario.reports.interval_s
    )
    reports = MAX_COUNTER_ROWS // (2 * len(channel.devices_m))
    network.max_run_ticks = min(scenario.carrier.convert_to_ticks(MAX_RUN_S), reports * report_ticks)
    network.cqi_delay_ticks = scenario.carrier.convert_to_ticks(scenario.phy.cqi_delay_s)
    interval_s = carrier.slot_s * (carrier.mini_slot_symbols / SYMBOLS_PER_SLOT or 1)
    network.harq_ticks = carrier.convert_to_ticks(max(mac.harq_round_trip_slots * carrier.slot_s, interval_s))
    network.grant_ticks = carrier.convert_slots_to_ticks(mac.uplink_grant_slots)
    network.reassembly_ticks = mac.reassembly_s / carrier.tick_s
    network.grants_per_slot = mac.grants_per_slot
    network.header_bytes = mac.header_bytes
    network.rlc_attempts = mac.rlc_attempts
    network.reestablishment_ticks = scenario.carrier.convert_to_ticks(mac.reestablishment_s)
    network.fairness_decay = math.exp(-interval_s / mac.fairness_window_s)
    network.grant_error_probability = mac.grant_error_probability
    network.feedback_error_probability = mac.feedback_error_probability
    network.tick_s, network.carrier_prbs = carrier.tick_s, carrier.prbs
    target_dbm = scenario.phy.p0_dbm + (scenario.ran.uplink.power_offset_db or 0)
    network.uplink_target_w = 10 ** ((target_dbm - 30) / 10) * carrier.prb_hz / 180e3
    network.uplink_alpha = scenario.phy.alpha
    return network


def _build_queues(
    scenario: Scenario, member_queues: Ints, cells: int, adaptations: Sequence[LinkAdaptation]
) -> RecordTable:
    carrier, queues = scenario.carrier, make_table(state.QUEUE, 2, cells, 2)
    queues.index = index = np.arange(queues.size).reshape(queues.shape)
    queues.service = URLLC, LEARNING
    queues.first_member = member_queues.searchsorted(index)
    queues.end_member = member_queues.searchsorted(index, "right")
    queues.harq_tick = NEVER
    for table, adaptation in enumerate(adaptations):
        direction, service = divmod(table, 2)
        subset = queues[direction, :, service].view(np.recarray)
        ranges = np.transpose(scenario.ran.get_prb_ranges(direction, carrier, cells)[service])
        subset.first_prb, subset.end_prb = ranges
        subset.csi_first_prb, subset.csi_end_prb = (
            (0, carrier.prbs) if adaptation.has_carrier_wide_cqi else ranges
        )
        subset.cqi_ticks = scenario.carrier.convert_to_ticks(adaptation.cqi_period_s)
        subset.measure_tick = np.arange(cells) % subset.cqi_ticks  # Staggers the cells' reference signals.
        subset.bler_window_ticks = scenario.carrier.convert_to_ticks(adaptation.bler_window_s)
        subset.table, subset.attempts, subset.max_rank = table, adaptation.harq_attempts, adaptation.max_rank
        subset.target_bler = target_bler = adaptation.target_bler
        subset.step_down_db = adaptation.outer_loop_step_db
        subset.step_up_db = adaptation.outer_loop_step_db * target_bler / (1 - target_bler)
        subset.offset_limit_db = adaptation.outer_loop_limit_db
        subset.max_mcs = min(adaptation.max_mcs, len(get_mcs_table(adaptation.mcs_table).code_rate) - 1)
        subset.min_mcs = np.minimum(adaptation.min_mcs, subset.max_mcs)
    return queues.ravel().view(np.recarray)


def _compute_start_prbs(scenario: Scenario, edges: Ints, cells: int) -> Floats:
    """Return `World.starts_prb`. Each cell starts at a different sub-band of each slice and wraps around."""
    is_staggered = scenario.ran.profile == "generic" and not scenario.ran.has_prb_ranges
    points = min(scenario.mac.start_points, cells) if is_staggered else 1
    shares = np.arange(cells) % points / points
    starts = []
    for low, high in pairwise(sorted({0, scenario.carrier.urllc_prbs, scenario.carrier.prbs})):
        subset = edges[edges.searchsorted(low) : edges.searchsorted(high)]
        first = subset[(shares * len(subset)).astype(int), None]
        starts.append(low + (subset - first) % (high - low))
    return np.hstack(starts, dtype=np.float32)


def _attach_bearers(bearers: RecordTable, scenario: Scenario, channel: Channel, tables: LinkTables) -> None:
    """Set serving cells, downlink powers, and an initial CQI that assumes full load in all cells."""
    (devices, cells), carrier = channel.gain_lin.shape, scenario.carrier
    bearers.direction = direction = np.array([[UPLINK], [DOWNLINK]])
    bearers.device_index = device = np.arange(devices)
    bearers.index, bearers.cell = direction * devices + device, channel.serving
    learner = device - len(scenario.urllc_names)
    bearers.traffic_class = np.select(
        [learner < 0, learner < len(scenario.learner_names)], [URLLC, LEARNING], BACKGROUND
    )
    service = np.where(learner < 0, URLLC, LEARNING)
    bearers.priority_weight = 1.0
    bearers.learner = np.maximum(learner, 0)
    bearers.queue = (direction * cells + channel.serving) * 2 + service
    bearers.ready_tick, bearers.served_tick = NEVER, -1

    bearers.noise_w[UPLINK] = compute_noise_w(scenario, np.array(scenario.cells.noise_figure_db))
    bearers.noise_w[DOWNLINK] = compute_noise_w(scenario, get_device_values(scenario, "noise_figure_db"))
    bearers.power_w[DOWNLINK], bearers.max_prbs[DOWNLINK] = (
        scenario.cells.power_w / carrier.prbs,
        carrier.prbs,
    )
    sinr_lin = 10 ** (compute_reference_sinr_db(scenario, channel) / 10)
    bearers.measured_cqi = (tables.cqi_sinr_lin[2 * direction + service] <= sinr_lin[:, None]).sum(axis=-1)
    bearers.measured_rank = bearers.rank = 1


def _compute_uplink_power(
    scenario: Scenario, network: np.record, devices: RecordTable
) -> tuple[Floats, Floats]:
    """Return each device's power per PRB and power-limited PRB count, with those of measured links."""
    limit_w, target_w = devices.power_w, compute_uplink_target_w(network, devices.serving_gain_lin)
    power_w, prbs = compute_uplink_power(network, devices.serving_gain_lin, limit_w)
    offset_lin = 10 ** ((scenario.ran.uplink.power_offset_db or 0) / 10)
    for device, link in scenario.links.items():
        # The measured grant is a lower bound of the power budget, which an offset spreads over other widths.
        measured_prbs = min(link.uplink_prbs, scenario.carrier.prbs)
        budget_prbs = max(measured_prbs / offset_lin, min(measured_prbs, limit_w[device] // target_w[device]))
        prbs[device] = np.clip(budget_prbs // 1, min(MIN_UPLINK_PRBS, measured_prbs), scenario.carrier.prbs)
        power_w[device] = (
            target_w[device] * 10 ** (-link.uplink_loss_db / 10) * min(budget_prbs / prbs[device], 1)
        )
    return power_w, prbs
