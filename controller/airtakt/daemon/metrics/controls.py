"""Metrics of holds and maintenance windows."""

from collections.abc import Iterator
from math import nan

from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.metrics.exposition import MetricFamily, format_label_rows, make_family


def collect_control_metrics(hosted: HostedSite, site_label: str, max_devices: int) -> Iterator[MetricFamily]:
    """Yield the families of one site, with series for at most `max_devices` devices."""
    hold, devices = hosted.controls.hold, hosted.controls.devices_in_maintenance
    names = sorted(devices or ())
    for name, help_text, value in (
        ("hold_active", "1 while an operator holds training.", hosted.get_hold_remaining_s() > 0),
        ("hold_end_timestamp_seconds", "When a timed hold ends.", hold.end_s if hold and hold.end_s else nan),
        ("maintenance_site_active", "1 while the whole site is in maintenance.", devices is None),
        (
            "maintenance_devices",
            "Devices in maintenance.",
            len(hosted.site.devices if devices is None else names),
        ),
    ):
        yield make_family(name, help_text, [f"{{{site_label}}}"], float(value))
    rows = format_label_rows(site_label, {"device": names[:max_devices]})
    yield make_family("maintenance_active", "1 for a device in maintenance.", rows, [1.0] * len(rows))
