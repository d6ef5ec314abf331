"""Metrics of a site's device identification. No label contains a subscriber identifier."""

from collections import Counter
from collections.abc import Iterator

from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.identity import list_unresolved_devices
from airtakt.daemon.metrics.exposition import MetricFamily, format_label_rows, format_labels, make_family


def collect_identity_metrics(hosted: HostedSite, max_devices: int) -> Iterator[MetricFamily]:
    """Yield the unresolved devices and, with a core, the state of its polls."""
    site_label = format_labels({"site": hosted.name})
    devices = list_unresolved_devices(hosted)
    counts = Counter(device.reason for device in devices)
    yield make_family(
        "unresolved_devices",
        "Devices whose radio link is not identified.",
        format_label_rows(site_label, {"reason": counts}),
        list(counts.values()),
    )
    names = [device.name for device in devices[:max_devices]]
    columns: dict[str, list[str]] = {
        "device": names,
        "role": [hosted.site.devices[name].role for name in names],
        "reason": [device.reason for device in devices[:max_devices]],
    }
    yield make_family(
        "device_unresolved",
        "1 for each device whose radio link is not identified.",
        format_label_rows(site_label, columns),
        [1] * len(names),
    )
    if hosted.core:
        failures = hosted.core.failures
        yield make_family(
            "identity_input_up",
            "1 if the last poll of the AMF, the SMF or a gNB's log succeeded.",
            format_label_rows(site_label, {"input": failures}),
            [not failure for failure in failures.values()],
        )
