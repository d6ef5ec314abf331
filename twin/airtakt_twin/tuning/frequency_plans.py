"""Frequency reuse plans, from colourings of the cells' interference graph."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.radio.channel import Channel, sample_link_gains_lin
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.ran import MIN_RANGE_PRBS, PROFILES, PrbRange

REUSE_FACTORS = (2, 3, 4, 6)
"""Tried in addition to one range per cell."""
URLLC_EDGE_WEIGHT = 10.0
"""Weight of the interference at a URLLC device, relative to that at any other device."""
URLLC_BAND_SHARES = (0.25, 0.5)
COLOURING_RESTARTS = 20


class FrequencyPlan(NamedTuple):
    """The `LinkSettings` fields of the same names."""

    prb_ranges: tuple[PrbRange, ...] | None = None
    urllc_prb_ranges: tuple[PrbRange, ...] | None = None


def list_frequency_plans(scenario: Scenario, channel: Channel) -> list[FrequencyPlan]:
    """Return full reuse, each reuse factor and, where the gNB has one, each band reserved for URLLC."""
    cell_count, prb_count = scenario.cells.size, scenario.carrier.prbs
    urllc_count = len(scenario.urllc_names)
    edge_weights = compute_edge_weights(channel, urllc_count)
    load = np.bincount(channel.serving[urllc_count:], minlength=cell_count).astype(float)
    load += load.mean()  # Halfway between equal widths and widths proportional to the device count.

    def split_band(first_prb: int, end_prb: int, reuse: int, cell_load: Floats) -> tuple[PrbRange, ...]:
        colour_count = min(reuse, cell_count, (end_prb - first_prb) // MIN_RANGE_PRBS)
        return _assign_ranges(colour_graph(edge_weights, colour_count), cell_load, first_prb, end_prb)

    plans = [FrequencyPlan()]
    if scenario.carrier.urllc_slice or cell_count == 1 or prb_count < 2 * MIN_RANGE_PRBS:
        return plans
    plans += [FrequencyPlan(split_band(0, prb_count, reuse, load)) for reuse in (*REUSE_FACTORS, cell_count)]
    if urllc_count and "urllc_prb_ranges" in PROFILES[scenario.ran.profile].offered_settings[0]:
        for share in URLLC_BAND_SHARES:
            border = max(round(share * prb_count), MIN_RANGE_PRBS)
            urllc_ranges = split_band(0, border, cell_count, np.ones(cell_count))
            plans.append(FrequencyPlan(split_band(border, prb_count, 1, load), urllc_ranges))
    return list(dict.fromkeys(plans))


def compute_edge_weights(channel: Channel, urllc_count: int) -> Floats:
    """Return the symmetric `[cell, cell]` harm of sharing PRBs. The first `urllc_count` devices are URLLC.

    A device adds its interference-to-signal ratio to the edges between its strongest cell and every other,
    averaged over its route.
    """
    device, gain_lin = sample_link_gains_lin(channel)
    sample_weights = np.where(device < urllc_count, URLLC_EDGE_WEIGHT, 1.0) / np.bincount(device)[device]
    ratios = gain_lin / gain_lin.max(axis=1, keepdims=True)
    weights = np.zeros((gain_lin.shape[1],) * 2)
    np.add.at(weights, gain_lin.argmax(axis=1), sample_weights[:, None] * ratios)
    np.fill_diagonal(weights, 0)
    return weights + weights.T


def colour_graph(edge_weights: Floats, colour_count: int) -> Ints:
    """Return a colour per cell with a locally minimal weight of equally coloured edges (max k-cut).

    Colours are consecutive from 0, in the order of their first cells.
    """
    rng, cell_count = np.random.default_rng(0), len(edge_weights)
    colourings = []
    for _ in range(COLOURING_RESTARTS):
        colours, has_changed = rng.permutation(cell_count) % colour_count, True
        while has_changed:
            has_changed = False
            for cell in range(cell_count):
                conflicts = np.bincount(colours, edge_weights[cell], colour_count)
                if conflicts.min() < conflicts[colours[cell]] * (1 - 1e-9):
                    colours[cell], has_changed = conflicts.argmin(), True
        colourings.append(colours)
    best = min(colourings, key=lambda colours: edge_weights[colours == colours[:, None]].sum()).tolist()
    order = list(dict.fromkeys(best))
    return np.array([order.index(colour) for colour in best])


def _assign_ranges(colours: Ints, load: Floats, first_prb: int, end_prb: int) -> tuple[PrbRange, ...]:
    """Split the PRBs among the colours, in proportion to the load of each colour's busiest cell."""
    peak_load = np.zeros(colours.max() + 1)
    np.maximum.at(peak_load, colours, load)
    spare_prbs = end_prb - first_prb - MIN_RANGE_PRBS * len(peak_load)
    spare_edges = np.rint(spare_prbs * np.append(0, peak_load.cumsum()) / peak_load.sum()).astype(int)
    ranges = list(pairwise((first_prb + spare_edges + MIN_RANGE_PRBS * np.arange(len(spare_edges))).tolist()))
    return tuple(ranges[colour] for colour in colours)
