"""Tries the sources and the core that a config names, for `airtakt doctor`. Needs no running daemon."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from airtakt.adapters.identity.poller import CorePoller
from airtakt.adapters.identity.reasons import REASON_TEXTS, UnresolvedReason
from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.core.errors import InputError
from airtakt.core.formatting import format_count, format_names
from airtakt.core.inventory import Device
from airtakt.core.labels import is_rnti_label, is_stable_label
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.telemetry import Telemetry
from airtakt.daemon.config import Config
from airtakt.workflows.attachments import Adapters

CHECK_PERIOD_S = 0.1

_SOURCE_REMEDIES = {
    "srsran": "run the gNB with remote_control.enabled, metrics.enable_json and metrics.layers.enable_sched",
    "udp": "point the gNB's metrics.addr and metrics.port here, and stop any daemon that uses this port",
    "oai": "start the gNB, and set location to nrMAC_stats.log in its working directory",
    "amarisoft": "start the gNB, and set location to its com_addr",
    "stamp": "run `airtakt reflect` on each device, and check the route and firewall for its UDP port",
}
_CORE_REMEDY = "use Open5GS 2.7.7 or later, and set {0} to the address and port of metrics.server in {0}.yaml"
_LOG_REMEDY = "set log.cu_level, log.ngap_level and log.e1ap_level to info in the gNB's YAML, and restart it"
_BUFFER_REMEDY = "the gNB buffers its log; see docs/identity.md#ocudu"


@dataclass(frozen=True)
class DoctorFinding:
    """The result of one check."""

    site: str
    subject: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""
    is_final: bool = False
    """Whether waiting longer cannot change the result."""


async def diagnose_config(config: Config, adapters: Adapters, timeout_s: float) -> list[DoctorFinding]:
    """Read every site's sources and core until all checks pass or `timeout_s` elapses."""
    sites = [
        _SiteDiagnosis(name, site.devices, adapters.sources.get(name, []), adapters.cores.get(name))
        for name, site in config.sites.items()
    ]
    deadline_s = asyncio.get_running_loop().time() + timeout_s
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(site.read_source(source)) for site in sites for source in site.sources]
        tasks += [group.create_task(site.poll_core(site.core)) for site in sites if site.core]
        while True:
            await asyncio.sleep(CHECK_PERIOD_S)
            findings = [finding for site in sites for finding in site.iter_findings()]
            is_complete = all(finding.status == "ok" or finding.is_final for finding in findings)
            if is_complete or asyncio.get_running_loop().time() >= deadline_s:
                break
        for task in tasks:
            task.cancel()
    return findings


class _SiteDiagnosis:
    def __init__(
        self, name: str, devices: Sequence[Device], sources: list[TelemetrySource], core: CorePoller | None
    ) -> None:
        self.sources, self.core, self._name = sources, core, name
        self._inventory = InventoryIndex({device.name: device for device in devices})
        self._errors: dict[TelemetrySource, str] = {}
        self._labels: dict[TelemetrySource, set[str]] = {}
        self._names_with_radio: set[str] = set()
        self._names_with_packets: set[str] = set()

    async def read_source(self, source: TelemetrySource) -> None:
        """Record what `source` reports, or its error, until it ends or is cancelled."""
        try:
            async for batch in source.stream():
                self._labels.setdefault(source, set()).update(batch.names)
                for ready in self.core.submit_batch(batch) if self.core else [batch]:
                    self._add_batch(ready)
        except (InputError, OSError) as error:
            self._errors[source] = str(error)

    async def poll_core(self, core: CorePoller) -> None:
        """Record the batches that `core` releases, until cancelled."""
        async for batch in core.stream():
            self._add_batch(batch)

    def iter_findings(self) -> Iterator[DoctorFinding]:
        """Yield the result of each check as of now."""
        if not self.sources:
            remedy = "add [[sources]], or use `airtakt feed`"
            yield DoctorFinding(self._name, "sources", "warning", "none in the config", remedy, is_final=True)
        yield from map(self._check_source, self.sources)
        if self.core:
            yield from self._check_core(self.core)
            yield from self._check_joins(self.core)
        yield from self._check_radio_links()
        if missing := [name for name in self._inventory.urllc if name not in self._names_with_packets]:
            yield DoctorFinding(
                self._name,
                "availability",
                "warning",
                f"no delivered packet for {format_names(missing)}, so the guard cannot protect them",
                "add a stamp:// source or the application's packet records",
                is_final=not self.sources,
            )
        elif self._inventory.urllc:
            yield DoctorFinding(self._name, "availability", "ok", "every URLLC device has packet records")

    def _add_batch(self, batch: Telemetry) -> None:
        for index in np.unique(batch.radio.device).tolist():
            identity = batch.identities[index] if batch.identities else ""
            names = self._inventory.find_link_devices(batch.source, batch.names[index], identity)
            self._names_with_radio.update(names)
        for index in np.unique(batch.packets.device[~np.isnan(batch.packets.delay_s)]).tolist():
            self._names_with_packets.add(
                self._inventory.resolve_label(batch.source, batch.names[index]) or ""
            )

    def _check_source(self, source: TelemetrySource) -> DoctorFinding:
        settings, state, subject = source.settings, source.state, f"source {source.settings.display_name}"
        kind = settings.scheme if settings.scheme in _SOURCE_REMEDIES else source.parse_context.format
        remedy = _SOURCE_REMEDIES.get(kind, "check that the program that writes the file is running")
        if error := self._errors.get(source):
            return DoctorFinding(
                self._name, subject, "failed", error, remedy * settings.is_live, is_final=True
            )
        if (labels := self._labels.get(source)) and state in ("connected", "reading", "ended"):
            return DoctorFinding(self._name, subject, "ok", f"reports {format_count(len(labels), 'device')}")
        if state == "reading":
            return DoctorFinding(self._name, subject, "warning", "still being read", "increase --timeout")
        if state in ("connected", "connected, no devices"):
            return DoctorFinding(self._name, subject, "warning", state, f"attach a device, or {remedy}")
        return DoctorFinding(self._name, subject, "failed", state, remedy)

    def _check_core(self, core: CorePoller) -> Iterator[DoctorFinding]:
        snapshot = core.join.core.snapshot
        connected_count = sum(ue.ran_ue_id >= 0 for ue in snapshot.ues)
        details = {
            "amf": f"gNB IDs: {format_names(list(map(str, snapshot.gnb_ids)), 16) or 'none'}; "
            f"UEs: {connected_count} connected, {len(snapshot.ues) - connected_count} idle",
            "smf": f"addresses: {len(snapshot.addresses or ())}",
        }
        for name in ["amf", "smf"] if core.settings.smf else ["amf"]:
            if failure := core.failures.get(name, "no reply yet"):
                yield DoctorFinding(self._name, name, "failed", failure, _CORE_REMEDY.format(name))
            else:
                yield DoctorFinding(self._name, name, "ok", details[name])
        for name, reader in core.log_readers.items():
            subject, counts = f"log of {name}", reader.parser.line_counts
            if failure := core.failures.get(f"log:{name}", "not yet read"):
                remedy = f"set core.gnbs.{name}.log to the gNB's log.filename, and make it readable"
                yield DoctorFinding(self._name, subject, "failed", failure, remedy)
            elif missing := [logger for logger in ("cu", "ngap", "e1ap") if not counts[logger]]:
                detail = f"no UE lines of the loggers {', '.join(missing)}"
                yield DoctorFinding(self._name, subject, "warning", detail, _LOG_REMEDY)
            else:
                yield DoctorFinding(self._name, subject, "ok", f"{counts.total():,} lines recognized")
        for name in sorted(core.settings.gnbs.keys() - {source.name for source in self.sources}):
            remedy = f"check its spelling, or send it with `airtakt feed --name {name}`"
            yield DoctorFinding(
                self._name, f"gnbs.{name}", "warning", "no such source", remedy, is_final=True
            )

    def _check_joins(self, core: CorePoller) -> Iterator[DoctorFinding]:
        for source, labels in self._labels.items():
            if not (source.settings.is_live and any(map(is_rnti_label, labels))):
                continue
            results = core.join.results.get(source.name, {}).values()
            reasons = Counter(result.reason for result in results if result.reason)
            identified_count = len(results) - reasons.total()
            texts = [f"{count}: {REASON_TEXTS[reason]}" for reason, count in reasons.most_common()]
            yield DoctorFinding(
                self._name,
                f"identities in {source.name}",
                "failed" if not identified_count else "warning" if reasons else "ok",
                "; ".join([f"{identified_count} of {len(results)} UEs identified", *texts]),
                _BUFFER_REMEDY * (UnresolvedReason.NOT_IN_LOG in reasons),
            )

    def _check_radio_links(self) -> Iterator[DoctorFinding]:
        names = self._inventory.names[: self._inventory.first_sensor]
        names_by_cause: dict[tuple[str, bool], list[str]] = {}
        stable_labels = {
            name: next(
                (b.label for b in self._inventory.devices[name].bindings if is_stable_label(b.label)), ""
            )
            for name in names
            if name not in self._names_with_radio
        }
        reasons = self.core.explain_labels(filter(None, stable_labels.values())) if self.core else {}
        for name, label in stable_labels.items():
            device = self._inventory.devices[name]
            if label:
                cause = reasons[label][1] if self.core else "imsi: and ip: labels need the site's core"
            else:
                cause = "no source reports its label" if device.bindings else "it has no binding"
            names_by_cause.setdefault((cause, not device.bindings), []).append(name)
        for (cause, is_unbound), unlinked in names_by_cause.items():
            detail = f"none for {format_names(unlinked)}: {cause}"
            remedy = "add an imsi: or ip: binding, or run `airtakt devices --suggest`" * is_unbound
            yield DoctorFinding(self._name, "radio links", "warning", detail, remedy, is_final=is_unbound)
        if linked_count := len(names) - len(stable_labels):
            yield DoctorFinding(self._name, "radio links", "ok", f"{linked_count} of {len(names)} devices")
