"""Cell and device positions, as `[x, y, height]` in metres."""

import math
from hashlib import sha256

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.radio.routes import rotate_route
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.devices import DeviceGroup

RANDOM_WAYPOINT_COUNT = 256


def compute_cell_positions_m(scenario: Scenario) -> Floats:
    """Return `cells.positions_m`, or a near-square grid offset from the walls by half a spacing."""
    hall, cells = scenario.hall, scenario.cells
    positions_m = list(cells.positions_m)
    if not positions_m:
        rows = min(max(round(math.sqrt(cells.count * hall.width_m / hall.length_m)), 1), cells.count)
        for row, members in enumerate(np.array_split(range(cells.count), rows)):
            y_m = (row + 0.5) / rows * hall.width_m
            positions_m += [((i + 0.5) / len(members) * hall.length_m, y_m) for i in range(len(members))]
    return np.array([(*position_m, cells.height_m) for position_m in positions_m])


def compute_device_positions_m(scenario: Scenario, seed: int) -> Floats:
    """Return each device's position at time 0. For a device on a track, it is the track's midpoint."""
    return np.array([route_m[0] for route_m in compute_device_routes_m(scenario, seed)])


def compute_device_routes_m(scenario: Scenario, seed: int) -> list[Floats]:
    """Return each device's `[waypoint, axis]` route from its initial position, or only that position."""
    return [
        np.column_stack([route_m, np.full(len(route_m), group.height_m)])
        for name, group in scenario.groups
        for route_m in _compute_group_routes_m(scenario, seed, name, group)
    ]


def compute_layout_id(scenario: Scenario) -> str:
    """Return a hash of the `layout` seed, the hall, and the cell and device positions in episode 0.

    Policy files store it, so its inputs must not change between releases.
    """
    positions_m = np.vstack([compute_cell_positions_m(scenario), compute_device_positions_m(scenario, 0)])
    hall = sorted(scenario.hall.model_dump(exclude_defaults=True).items())
    return sha256(repr((scenario.layout, hall, positions_m.round(2).tolist())).encode()).hexdigest()[:12]


def _compute_group_routes_m(scenario: Scenario, seed: int, name: str, group: DeviceGroup) -> list[Floats]:
    """Return ground routes. Each group has an independent random stream."""
    size_m, is_urllc = (scenario.hall.length_m, scenario.hall.width_m), group in scenario.urllc.values()
    entropy = [scenario.layout, *([seed + 1] if group.placement == "episode" else []), *name.encode()]
    drawn = np.random.default_rng([is_urllc, *entropy]).random((group.count, 2))
    if group.route_m:
        shift = drawn[:1, 0] * (group.placement == "episode")
        return rotate_route(np.array(group.route_m), (np.arange(group.count) + shift) / max(group.count, 1))
    routes_m = np.array(group.positions_m or drawn * size_m)[:, None]
    if group.random_waypoints:
        rng = np.random.default_rng([is_urllc, seed, *b"waypoints", *name.encode()])
        routes_m = np.hstack([routes_m, rng.random((group.count, RANDOM_WAYPOINT_COUNT, 2)) * size_m])
    return list(routes_m)


def get_device_values(scenario: Scenario, setting: str) -> Floats:
    """Return the group attribute `setting` per device, for all groups that define it."""
    groups = [group for _, group in scenario.groups if hasattr(group, setting)]
    return np.concatenate([[], *(np.broadcast_to(getattr(group, setting), group.count) for group in groups)])
