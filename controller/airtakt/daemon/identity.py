"""Runs a site's core polling, and explains which devices have no identified radio link."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

import structlog

from airtakt.core.errors import InputError
from airtakt.core.labels import is_stable_label
from airtakt.core.state.rnti_bindings import EXPIRY_REASONS
from airtakt.core.state.unresolved import find_unresolved_devices
from airtakt.core.telemetry import Telemetry
from airtakt.daemon.attachments import CoreResolver
from airtakt.daemon.hosted_site import HostedSite

NO_REPORT = ("not_reported", "no source reports its IMSI or address")
IDLE = "idle"
RESTART_DELAY_S = 1.0

log = structlog.get_logger()


class DeviceWithoutLink(NamedTuple):
    """A device whose radio link is not identified."""

    name: str
    reason: str
    """One of a fixed set of codes."""
    detail: str


async def poll_core(hosted: HostedSite, core: CoreResolver) -> None:
    """Apply the batches that `core` releases, until cancelled. A failure affects no other task."""
    while True:
        try:
            async for batch in core.stream():
                apply_held_batches(hosted, [batch])
                await asyncio.sleep(0)
        except Exception as error:
            log.error("core polling failed", site=hosted.name, error=type(error).__name__)
            await asyncio.sleep(RESTART_DELAY_S)


def apply_held_batches(hosted: HostedSite, batches: Iterable[Telemetry]) -> None:
    """Apply `batches`, whose senders have already been answered. Logs each one that is rejected."""
    for batch in batches:
        try:
            hosted.apply_batch(batch)
        except InputError as error:
            log.warning("batch rejected", site=hosted.name, source=batch.source, cause=str(error))


def list_unresolved_devices(hosted: HostedSite) -> list[DeviceWithoutLink]:
    """Return the site's unresolved devices by name, with idle UEs last."""
    site = hosted.site
    names = find_unresolved_devices(site, filter(hosted.is_stale, site.sources))
    labels = {
        name: [binding.label for binding in site.devices[name].bindings if is_stable_label(binding.label)]
        for name in names
    }
    first_labels = [device_labels[0] for device_labels in labels.values() if device_labels]
    reasons = hosted.core.explain_labels(first_labels) if hosted.core and first_labels else {}
    devices = []
    for name in names:
        if not labels[name] and (expiry := site.network.rnti_bindings.expiry_reasons.get(name)):
            detail = f"{EXPIRY_REASONS.get(expiry, expiry)}; bind it again"
            devices.append(DeviceWithoutLink(name, expiry, detail))
        else:
            devices.append(DeviceWithoutLink(name, *reasons.get(labels[name][0], NO_REPORT)))
    return sorted(devices, key=lambda device: device.reason == IDLE)
