"""Finds the sensors that have stopped delivering, for status and metrics."""

from math import isfinite, nan

import numpy as np

from airtakt.core.sensors.fleet import DeadSensors
from airtakt.daemon.hosted_site import HostedSite


def find_dead_sensors(hosted: HostedSite, max_count: int) -> DeadSensors:
    """Return the dead sensors outside maintenance, naming at most `max_count`.

    The time of a source that has gone silent continues on the daemon's clock.
    """
    sources = hosted.site.sources
    now_s = np.full(max((source.number for source in sources.values()), default=-1) + 2, nan)
    for name, source in sources.items():
        silent_s = 0.0 if name in hosted.ended_sources else hosted.get_source_age_s(name)
        now_s[source.number] = source.watermark_s + (silent_s if isfinite(silent_s) else 0.0)
    if (excluded := hosted.controls.devices_in_maintenance) is None:
        return DeadSensors(0, {})
    return hosted.site.sensors.find_dead_sensors(now_s, excluded, max_count)
