"""Feeding a capture, a live source or a recording into a daemon."""

import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from math import inf
from pathlib import Path
from threading import Event, Thread
from typing import Any

from airtakt.adapters.identity.registration import fetch_inventory_index, select_devices_to_put
from airtakt.adapters.ingest.pacing import ReplayPacer
from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.formatting import format_names
from airtakt.core.inventory import Device, Role
from airtakt.core.telemetry import Telemetry
from airtakt.wire.client import Client
from airtakt.wire.stream import MAX_PENDING_BATCHES, StreamTotals
from airtakt.workflows.callbacks import MessageCallback, ProgressFactory

FeedResult = dict[str, Any]
"""The `--json` object. Its `summary` and `notes` are the text output."""

FILE_RETRY_S = 10.0
LIVE_RETRY_S = 86_400.0
"""Reconnection timeouts, which apply once the daemon has responded."""
PACED_BATCH_S = 0.1
STATE_POLL_INTERVAL_S = 0.25
MAX_LISTED_NAMES = 8


def feed_recording(
    path: Path, client: Client, speed: float | None, *, overwrite: bool, track_progress: ProgressFactory
) -> FeedResult:
    """Replay a recording at `speed` times real time (None: unthrottled) and compare the plans.

    Raises `InputError` if the file is unreadable, or a device would change and `overwrite` is false.
    """
    from airtakt.adapters.recording import read_events
    from airtakt.adapters.recording.replay import replay_events

    context = ParseContext()
    with track_progress("Replaying") as on_progress:
        replayed = replay_events(read_events(path, context, on_progress), client, speed, overwrite=overwrite)
    if replayed.duplicates:
        context.notes["duplicates"] = f"The site had already counted {replayed.duplicates:,} of the batches."
    if replayed.first_difference:
        context.notes["plans"] = (
            f"The first plan to differ is that of {replayed.first_difference}. Plans are identical if the "
            "policy and rules are, and both sites started empty."
        )
    return context.export_statistics() | {
        "batches": replayed.batches,
        "duplicates": replayed.duplicates,
        "rounds": replayed.rounds,
        "same_plans": replayed.same_plans,
        "first_difference": replayed.first_difference,
        "summary": f"Replayed {replayed.batches:,} batches and {replayed.rounds:,} rounds; "
        f"{replayed.same_plans:,} plans are the same as recorded.",
    }


class SourceFeed:
    """Streams a capture or a live source to a daemon and registers its devices."""

    def __init__(
        self,
        settings: SourceSettings,
        client: Client,
        device_template: Device | None,
        *,
        overwrite: bool,
        track_progress: ProgressFactory,
        on_message: MessageCallback,
    ) -> None:
        """New devices are registered as copies of `device_template`; None leaves the inventory unchanged."""
        self._source, self._client = TelemetrySource(settings), client
        self._device_template, self._overwrite = device_template, overwrite
        self._track_progress, self._on_message = track_progress, on_message
        self._seen_labels: set[str] = set()
        self._registered_names: list[str] = []
        self._unknown_labels: list[str] = []
        self._accepted_count = self._duplicate_count = 0

    def run(self, batch_rows: int, speed: float | None) -> FeedResult:
        """Stream until the source ends. A file is paced at `speed` times real time (None: unthrottled).

        Raises `InputError` if the source is unreadable or its devices conflict with the inventory.
        """
        source, is_live = self._source, self._source.settings.is_live
        fetch_inventory_index(self._client)  # If the daemon is unreachable, fail before parsing a large file.
        self._client.retry_for_s = LIVE_RETRY_S if is_live else FILE_RETRY_S
        batches = (
            self._iter_live_batches(batch_rows) if is_live else self._iter_file_batches(batch_rows, speed)
        )
        with self._client.stream() as stream, closing(batches):
            for batch in batches:
                self._register_devices(batch)
                stream.send(batch)
                if is_live:
                    stream.flush()  # Otherwise a batch lost in a disconnect is resent only with the next one.
                    self._check_batches_accepted(stream.totals)
        totals = stream.totals
        self._add_notes(totals)
        summary = (
            f"Fed {source.parse_context.describe()} as source {source.name!r}."
            if totals.duplicates < totals.batches or not totals.batches
            else f"Nothing was counted: the site has already received source {source.name!r}, or a later "
            "capture with that name. If this is different data, set another --name."
        )
        return source.parse_context.export_statistics() | {
            "source": source.name,
            "batches": totals.batches,
            "duplicates": totals.duplicates,
            "late_packets": totals.late_packets,
            "unassigned_rows": totals.unassigned_rows,
            "entered": self._registered_names,
            "unknown_devices": self._unknown_labels,
            "summary": summary,
        }

    def _iter_file_batches(self, batch_rows: int, speed: float | None) -> Generator[Telemetry, None, None]:
        source, pacer, row_count = self._source, ReplayPacer(speed), 0
        span_s = PACED_BATCH_S * speed if speed else inf
        # Parsing is the first half of the progress range and sending is the second.
        with self._track_progress("Feeding") as on_progress:
            for batch in source.iter_batches(
                batch_rows, span_s, lambda done, total: on_progress(done / total, 2)
            ):
                pacer.wait_until_due(batch.complete_until_s)
                yield batch
                row_count += batch.row_count
                on_progress(1 + row_count / source.total_rows, 2)

    def _iter_live_batches(self, batch_rows: int) -> Generator[Telemetry, None, None]:
        with _watch_source(self._source, self._on_message):
            yield from self._source.iter_batches(batch_rows)

    def _register_devices(self, batch: Telemetry) -> None:
        """Register or check new labels. All labels of a file are handled before its first batch is sent."""
        source, template, is_first = self._source, self._device_template, not self._seen_labels
        labels = source.parse_context.labels if is_first and not source.settings.is_live else batch.names
        if not (new_labels := [label for label in labels if label not in self._seen_labels]):
            return
        self._seen_labels.update(new_labels)
        inventory, has_packets = fetch_inventory_index(self._client), len(batch.packets) > 0
        if template:
            if has_packets and template.role == Role.LEARNER:
                raise InputError(
                    "--role is learner, but packet records belong to URLLC devices or sensors; "
                    "set --delay-bound or --role sensor"
                )
            if source.parse_context.format == "outages" and template.role == Role.SENSOR:
                raise InputError(
                    "--role is sensor, but an outage log has no samples; set --delay-bound instead"
                )
            # A RAN reports devices of every role, so --role applies only to devices without one.
            on_conflict = "overwrite" if self._overwrite else "refuse" if has_packets and is_first else "keep"
            if devices := select_devices_to_put(
                inventory, source.name, new_labels, template, on_conflict=on_conflict
            ):
                self._client.update_inventory(devices)
                self._registered_names += [device.name for device in devices]
            return
        names_by_label = {label: inventory.resolve_label(source.name, label) for label in new_labels}
        unknown_labels = [
            label
            for label, name in names_by_label.items()
            if not name or (has_packets and name in inventory.learner_index)
        ]
        if has_packets and is_first and unknown_labels == new_labels:
            raise InputError(
                f"the site has no URLLC device or sensor {new_labels[0]!r}, so its packets would be ignored; "
                "set --delay-bound and --survival-time, or --role sensor, or a configured --device"
            )
        self._unknown_labels += unknown_labels
        if unknown_labels and source.settings.is_live:
            self._on_message(_format_unknown_labels(unknown_labels))

    def _check_batches_accepted(self, totals: StreamTotals) -> None:
        """A reconnect may resend a window of duplicates. More mean that a newer feed uses the source name."""
        if (accepted_count := totals.batches - totals.duplicates) > self._accepted_count:
            self._accepted_count, self._duplicate_count = accepted_count, totals.duplicates
        elif totals.duplicates - self._duplicate_count > 2 * MAX_PENDING_BATCHES:
            raise InputError(
                f"another feed has taken the name {self._source.name!r}, so this feed's batches are ignored; "
                "set a unique --name for each feed"
            )

    def _add_notes(self, totals: StreamTotals) -> None:
        notes = self._source.parse_context.notes
        if self._registered_names:
            notes["registered"] = (
                f"Added to the inventory: {format_names(self._registered_names, MAX_LISTED_NAMES)}."
            )
        if self._unknown_labels and not self._source.settings.is_live:
            notes["unknown_labels"] = _format_unknown_labels(self._unknown_labels)
        if totals.late_packets:
            notes["late"] = f"{totals.late_packets:,} packets arrived behind the watermark and were dropped."


def _format_unknown_labels(labels: list[str]) -> str:
    return (
        f"Not in the inventory: {format_names(labels, MAX_LISTED_NAMES)}. "
        "Bind each with `airtakt devices --bind NAME=LABEL`, "
        "or feed with --role learner (radio) or --delay-bound (packets)."
    )


@contextmanager
def _watch_source(source: TelemetrySource, on_message: MessageCallback) -> Iterator[None]:
    """Report state changes of `source`, and stop it gracefully on the first SIGINT or SIGTERM."""
    finished = Event()
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def stop_source(*_: object) -> None:
        restore_handlers()
        source.stop()

    def poll_state() -> None:
        reported_state = ""
        while not finished.wait(STATE_POLL_INTERVAL_S):
            if source.state != reported_state:
                reported_state = source.state
                on_message(f"{source.name}: {reported_state}")

    for number in previous_handlers:
        signal.signal(number, stop_source)
    Thread(target=poll_state, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        restore_handlers()
