"""The interfaces through which the daemon uses sources and recorders without importing the adapters."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from airtakt.core.events import Event
from airtakt.core.telemetry import Telemetry


class ParseStatistics(Protocol):
    """The counters of a source's parser."""

    @property
    def skipped(self) -> Mapping[str, int]:
        """The number of skipped records, by reason."""


class Feed(Protocol):
    """A source that the daemon reads itself."""

    @property
    def name(self) -> str:
        """The source name, unique within the site."""

    @property
    def state(self) -> str:
        """The connection state, as text."""

    @property
    def parse_context(self) -> ParseStatistics:
        """The parser's counters."""

    def stream(self) -> AsyncIterator[Telemetry]:
        """Yield batches until the source ends."""


class EventSink(Protocol):
    """The destination of a site's recording."""

    @property
    def full(self) -> bool:
        """Whether recording has stopped."""

    def record_event(self, event: Event) -> None:
        """Buffer `event` for writing."""

    def flush(self) -> None:
        """Write the buffered events."""

    def close(self) -> None:
        """Flush and release the destination."""


class CoreResolver(Protocol):
    """Adds the subscriber identities that a 5G core reports to a site's batches."""

    @property
    def failures(self) -> Mapping[str, str]:
        """For each polled input, why its last poll failed, or an empty string."""

    def submit_batch(self, batch: Telemetry) -> list[Telemetry]:
        """Return the batches to ingest now. `stream` yields the others later."""

    def stream(self) -> AsyncIterator[Telemetry]:
        """Poll until cancelled, and yield each held batch with its identities."""

    def release_all(self) -> list[Telemetry]:
        """Return all held batches without identities."""

    def explain_labels(self, labels: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Return the code and text of the reason why each `imsi:` or `ip:` label has no radio link."""

    def describe_label(self, source: str, label: str) -> tuple[str, str]:
        """Return the identity of a reported label, and the reason why it has none."""


class Attachments(NamedTuple):
    """The sources, the recorder and the core of one site."""

    feeds: Sequence[Feed] = ()
    recorder: EventSink | None = None
    core: CoreResolver | None = None
