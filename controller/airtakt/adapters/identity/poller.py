"""Polls a site's core and gNB logs, and releases the batches that the join holds."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from time import perf_counter

import structlog

from airtakt.adapters.identity.core_view import CoreSnapshot
from airtakt.adapters.identity.join import IdentityJoin
from airtakt.adapters.identity.ocudu_log import LoggedConnection, OcuduLogReader
from airtakt.adapters.identity.open5gs import CoreApiError, Open5gsClient
from airtakt.adapters.identity.reasons import REASON_TEXTS
from airtakt.adapters.identity.settings import CoreSettings
from airtakt.core.telemetry import Telemetry

MIN_IDLE_S = 0.05
STEP_PAUSE_S = 0.001
"""Lets an RPC, which takes several iterations of the event loop, finish between two steps."""

log = structlog.get_logger()


class CorePoller:
    """The daemon's `CoreResolver` for Open5GS."""

    def __init__(self, settings: CoreSettings) -> None:
        self.failures: dict[str, str] = {}
        """Why the last poll failed, or an empty string, for `amf`, `smf` and each `log:SOURCE`."""
        self.settings, self.join = settings, IdentityJoin(settings.gnbs)
        self.log_readers = {name: OcuduLogReader(gnb.log) for name, gnb in settings.gnbs.items() if gnb.log}

    def submit_batch(self, batch: Telemetry) -> list[Telemetry]:
        """Return the batches to ingest now. The others are yielded by `stream`."""
        return self.join.submit_batch(batch, perf_counter())

    def release_all(self) -> list[Telemetry]:
        """Return all held batches without identities."""
        return self.join.release_all()

    async def stream(self) -> AsyncIterator[Telemetry]:
        """Poll until cancelled, and yield each held batch with its identities."""
        async with aclosing(Open5gsClient()) as client:
            while True:
                started_s, previous_failures = perf_counter(), dict(self.failures)
                snapshot = await self._poll_core(client)
                logs = {name: await self._read_log(name, reader) for name, reader in self.log_readers.items()}
                self.join.apply_poll(snapshot, logs, started_s, perf_counter())
                for name, cause in self.failures.items():
                    if bool(cause) != bool(previous_failures.get(name)):
                        log.warning(
                            f"identity input {'failed' if cause else 'recovered'}", input=name, cause=cause
                        )
                await asyncio.sleep(STEP_PAUSE_S)
                pause_s = STEP_PAUSE_S
                while self.join.prepare_batch():
                    await asyncio.sleep(pause_s)
                    pause_s = 0  # A source with many small batches must not fall behind.
                    if batch := self.join.release_batch():
                        yield batch
                await asyncio.sleep(max(started_s + self.settings.poll_period_s - perf_counter(), MIN_IDLE_S))

    def explain_labels(self, labels: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Return the code and text of the reason why each `imsi:` or `ip:` label has no radio link."""
        reasons = self.join.explain_labels(labels)
        return {label: (reason.value, REASON_TEXTS[reason]) for label, reason in reasons.items()}

    def describe_label(self, source: str, label: str) -> tuple[str, str]:
        """Return the identity of a reported label, or the reason why it has none. Both may be empty."""
        result = self.join.results.get(source, {}).get(label)
        return (
            ("", "")
            if result is None
            else (result.identity, REASON_TEXTS[result.reason] if result.reason else "")
        )

    async def _poll_core(self, client: Open5gsClient) -> CoreSnapshot | None:
        addresses = None
        if self.settings.smf:
            try:
                addresses, self.failures["smf"] = await client.fetch_addresses(self.settings.smf), ""
            except CoreApiError as error:
                self.failures["smf"] = str(error)
        try:
            gnb_ids = await client.fetch_gnb_ids(self.settings.amf)
            ues, self.failures["amf"] = await client.fetch_ues(self.settings.amf), ""
        except CoreApiError as error:
            self.failures["amf"] = str(error)
            return None
        return CoreSnapshot(gnb_ids, ues, addresses)

    async def _read_log(self, source: str, reader: OcuduLogReader) -> dict[int, LoggedConnection]:
        try:
            connections, self.failures[f"log:{source}"] = await asyncio.to_thread(reader.read_connections), ""
        except OSError as error:
            connections, self.failures[f"log:{source}"] = None, f"{reader.path}: {error.strerror}"
        return connections or {}
