"""Bounded selections of a site's devices, for per-device metrics and status."""

from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.inventory import Role
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Direction

DIRECTION_NAMES = [direction.name.lower() for direction in Direction]


class LinkRow(NamedTuple):
    name: str
    """A device's name, or an unbound label."""
    row: int
    """Index into `site.network.links`."""


def select_worst_flows(site: Site, availability: Floats, max_devices: int) -> Ints:
    """Return the observed flows of the `max_devices` devices with the highest burn rate, highest first."""
    budget_used_ratio = (1 - availability) / site.availability.error_budget_ratio
    worst_ratio_by_device = np.fmax.reduce(budget_used_ratio.reshape(-1, DIRECTIONS), axis=1, initial=-1)
    devices = np.argsort(-worst_ratio_by_device, kind="stable")[:max_devices]
    flows: Ints = (devices[:, None] * DIRECTIONS + np.arange(DIRECTIONS)).ravel()
    return flows[~np.isnan(availability[flows])]


def list_named_links(site: Site, max_devices: int) -> list[LinkRow]:
    """Return the first `max_devices` URLLC devices and learners in name order, for a stable selection."""
    roster = site.inventory
    return [
        LinkRow(name, roster.rows[name])
        for name in roster.urllc[:max_devices] + roster.learners[:max_devices]
    ]


def list_unbound_links(site: Site, max_devices: int) -> list[tuple[str, LinkRow]]:
    """Return (source, link) for the newest `max_devices` labels that are bound to no device."""
    newest = list(site.network.unbound.items())[::-1][:max_devices]
    return [(source, LinkRow(label, row)) for (source, label), row in newest]


def get_serving_cells(site: Site, rows: list[int]) -> list[int | None]:
    """Return the source's ID of the serving cell for each link in `rows`, or None if unknown."""
    cell_ids = [*(cell_id for _, cell_id in site.network.cells), None]
    return [cell_ids[cell] for cell in site.network.get_cell_rows()[rows].tolist()]


def count_devices_by_role(site: Site) -> dict[str, int]:
    """Return the inventory's device count for each role."""
    roster = site.inventory
    return {
        Role.URLLC: len(roster.urllc),
        Role.LEARNER: len(roster.learners),
        Role.SENSOR: len(roster.sensors),
    }
