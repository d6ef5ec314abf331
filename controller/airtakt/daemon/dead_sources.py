"""Sources that stopped reporting without a final batch, and their effect on flows and measurements."""

from collections.abc import Mapping
from time import monotonic

import numpy as np
import structlog

from airtakt.core.arrays import Bools, Floats, Records
from airtakt.core.state.site import Site

log = structlog.get_logger()


class SourceMonitor:
    """Watches the sources of one site. After a restart, silence counts from start-up."""

    def __init__(
        self, name: str, site: Site, last_batch_s: Mapping[str, float], stale_after_s: float
    ) -> None:
        """`last_batch_s` holds the monotonic time of each source's last batch. Its owner updates it."""
        self._name, self._site, self._last_batch_s = name, site, last_batch_s
        self._stale_after_s, self._start_s = stale_after_s, monotonic()
        self._logged_dead: set[str] = set()

    def list_dead_sources(self) -> list[str]:
        """Return the sources that have not ended, and have been silent for longer than `stale_after_s`."""
        sources = zip(self._site.sources.items(), self._get_stale_times_s(), strict=False)
        return [name for (name, source), stale_s in sources if stale_s and not source.is_ended]

    def find_stale_flows(self) -> Bools:
        """Return a mask of the flows whose availability is out of date. That of an ended capture is not."""
        site, dead = self._site, self.list_dead_sources()
        is_stale = ~site.find_live_flows(dead)
        if dead:
            ended = [name for name, source in site.sources.items() if source.is_ended]
            flow = np.concatenate([site.sources[name].tracker.tracks["flow"] for name in dead])
            is_stale[flow] = ~site.find_live_flows(dead + ended)[flow]
        return is_stale

    def compute_age_s(self, records: Records) -> Floats:
        """Return the age of measurements, including the time for which a stale source has been silent."""
        age_s: Floats = self._site.compute_age_s(records) + self._get_stale_times_s()[records["source"], None]
        return age_s

    def log_changes(self) -> None:
        """Log each source that has died or recovered since the last call."""
        dead = set(self.list_dead_sources())
        for name in sorted(dead - self._logged_dead):
            log.warning(
                "source disconnected", site=self._name, source=name, stale_after_s=self._stale_after_s
            )
        for name in sorted(self._logged_dead - dead):
            if (source := self._site.sources.get(name)) and not source.is_ended:
                log.info("source reconnected", site=self._name, source=name)
        self._logged_dead = dead

    def _get_stale_times_s(self) -> Floats:
        """Return each source's silence if it is stale and otherwise 0, followed by 0 for source index -1."""
        now_s = monotonic()
        silent_s = now_s - np.array(
            [*(self._last_batch_s.get(name, self._start_s) for name in self._site.sources), now_s]
        )
        return np.where(silent_s > self._stale_after_s, silent_s, 0)
