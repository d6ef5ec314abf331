"""Geometry of closed routes. A route is `[waypoint, axis]` in metres, and returns to its first waypoint."""

from collections.abc import Sequence

import numpy as np

from airtakt.core.arrays import Floats


class Routes:
    """Closed routes of positive length, concatenated on one distance axis for vectorized interpolation."""

    def __init__(self, routes_m: Sequence[Floats]) -> None:
        self._waypoints_m = np.concatenate([np.vstack([route_m, route_m[:1]]) for route_m in routes_m])
        self._distance_m = _accumulate_distance_m(self._waypoints_m)
        bounds = np.cumsum([0, *(len(route_m) + 1 for route_m in routes_m)])
        self._start_m = self._distance_m[bounds[:-1]]
        self.length_m: Floats = self._distance_m[bounds[1:] - 1] - self._start_m

    def compute_positions_m(self, travelled_m: Floats) -> Floats:
        """Return `[..., route, axis]` positions after `travelled_m[..., route]` from the first waypoint."""
        distance_m = self._start_m + travelled_m % self.length_m
        return np.stack([np.interp(distance_m, self._distance_m, axis) for axis in self._waypoints_m.T], -1)


def rotate_route(route_m: Floats, start_fractions: Floats) -> list[Floats]:
    """Return one copy of a route per fraction of its length in [0, 1), starting at that position."""
    routes = Routes([route_m])
    start_m = start_fractions * routes.length_m
    next_indices = _accumulate_distance_m(route_m).searchsorted(start_m, "right")
    return [
        np.vstack([position_m, np.roll(route_m, -index, axis=0)])
        for position_m, index in zip(routes.compute_positions_m(start_m), next_indices, strict=True)
    ]


def _accumulate_distance_m(waypoints_m: Floats) -> Floats:
    return np.append(0.0, np.linalg.norm(np.diff(waypoints_m, axis=0), axis=1).cumsum())
