"""The /metrics page: process metrics, and the metrics of the sites that the caller may read."""

from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, disable_created_metrics

from airtakt.daemon import VERSION
from airtakt.daemon.metrics.exposition import CounterBaseline, MetricsPage, convert_metric
from airtakt.daemon.metrics.rpc import RpcMetrics
from airtakt.daemon.metrics.sites import SiteMetrics
from airtakt.daemon.metrics.time_slices import TimeSlicer
from airtakt.daemon.security.access import Caller
from airtakt.daemon.sites import Sites


class DaemonMetrics:
    def __init__(self, sites: Sites) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._sites = sites
        self._registry = registry = CollectorRegistry()
        self.rpc = RpcMetrics(registry)
        ProcessCollector(registry=registry)
        Gauge("airtakt_build_info", "The daemon's version.", ["version"], registry=registry).labels(
            VERSION
        ).set(1)
        writable = Gauge("airtakt_state_writable", "0 while the state cannot be written.", registry=registry)
        writable.set_function(lambda: not sites.store.failure)
        self._baselines = WeakKeyDictionary(
            {
                hosted: CounterBaseline(
                    SiteMetrics(hosted, len(hosted.site.devices)).iter_persistent_families()
                )
                for hosted in sites.hosted.values()
            }
        )

    async def render(self, caller: Caller) -> MetricsPage:
        """Render the page, yielding to the event loop so that RPCs are not blocked.

        Each site's values are one consistent snapshot.
        """
        page, slicer, settings = MetricsPage(), TimeSlicer(), self._sites.config.metrics
        for metric in self._registry.collect():
            page.add(convert_metric(metric))
            await slicer.yield_if_due()
        for hosted in self._sites.list_visible_sites(caller):
            families = list(
                SiteMetrics(hosted, settings.max_devices, subscriber_labels=settings.subscriber_labels)
            )
            baseline = self._baselines.get(hosted)
            for family in families:
                await slicer.yield_if_due()
                if baseline:
                    baseline.subtract_from(family)
                page.add(family)
            await slicer.yield_if_due()
        return page
