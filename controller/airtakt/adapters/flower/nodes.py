"""The server's registry of Flower nodes: their device names and their pending requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from logging import getLogger
from time import monotonic, sleep

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid

from airtakt.adapters.flower.payload import HANDSHAKE_TYPE, RECORD_KEY
from airtakt.core.codec import BIT_WIDTHS
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name

POLL_INTERVAL_S = 0.1
HANDSHAKE_TIMEOUT_S = 60.0
"""Independent of the round timeout, because a new node first installs the app."""

log = getLogger("flwr.airtakt")


@dataclass(frozen=True, slots=True)
class NodeDescription:
    name: str
    bit_widths: tuple[int, ...] = ()
    has_adapter: bool = False
    supports_delta: bool = False


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A sent message. Flower cannot cancel it, so its node is busy until the reply arrives."""

    message: Message
    sent_s: float
    reply: Message | None = None
    """The node's reply, or the SuperLink's error reply."""
    arrival_index: int = 0
    """Increases in order of arrival."""

    @property
    def node_id(self) -> int:
        return self.message.metadata.dst_node_id


class NodeRegistry:
    def __init__(self, grid: Grid, on_reply: Callable[[PendingRequest], None]) -> None:
        """`on_reply` is called for every reply except handshakes, including those of stragglers."""
        self._grid, self._on_reply = grid, on_reply
        self._pending: dict[str, PendingRequest] = {}
        self._arrival_counter = count()
        self.descriptions: dict[int, NodeDescription] = {}
        self.connected_ids: set[int] = set()

    def get_idle_ids(self) -> set[int]:
        """Return the connected nodes with no pending request; for a duplicate name, only the newest."""
        newest = {
            node.name: node_id for node_id, node in self.descriptions.items() if node_id in self.connected_ids
        }
        return set(newest.values()) - {pending.node_id for pending in self._pending.values()}

    def send(self, messages: Sequence[Message]) -> list[PendingRequest]:
        """Push `messages` and return the requests that the SuperLink accepted."""
        pending_requests = [PendingRequest(message, monotonic()) for message in messages]
        message_ids = self._grid.push_messages(list(messages)) if messages else ()
        accepted = {id_: pending for id_, pending in zip(message_ids, pending_requests, strict=False) if id_}
        self._pending |= accepted
        return list(accepted.values())

    def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Poll for replies until `condition()` holds or `timeout_s` elapses."""
        deadline_s = monotonic() + timeout_s
        self._poll_replies()
        while not condition() and (remaining_s := deadline_s - monotonic()) > 0:
            sleep(min(POLL_INTERVAL_S, remaining_s))
            self._poll_replies()

    def discover_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Like `wait_until`, but also track connections and complete the handshake with new nodes."""

        deadline_s = monotonic() + timeout_s

        def is_complete() -> bool:
            self.connected_ids = set(self._grid.get_node_ids())
            busy_ids = {pending.node_id for pending in self._pending.values()}
            new_ids = self.connected_ids - self.descriptions.keys() - busy_ids
            self.send([Message(RecordDict(), node_id, HANDSHAKE_TYPE) for node_id in sorted(new_ids)])
            return (condition() or monotonic() >= deadline_s) and not any(
                pending.node_id not in self.descriptions
                and monotonic() - pending.sent_s < HANDSHAKE_TIMEOUT_S
                for pending in self._pending.values()
            )

        self.wait_until(is_complete, max(timeout_s, HANDSHAKE_TIMEOUT_S))

    def _poll_replies(self) -> None:
        replies = self._grid.pull_messages(list(self._pending)) if self._pending else ()
        # The SuperLink returns the replies of one poll in arbitrary order.
        for reply in sorted(replies, key=lambda reply: reply.metadata.created_at):
            if (pending := self._pending.pop(reply.metadata.reply_to_message_id, None)) is None:
                continue
            pending.reply, pending.arrival_index = reply, next(self._arrival_counter)
            if pending.message.metadata.message_type != HANDSHAKE_TYPE:
                self._on_reply(pending)
            elif reply.metadata.src_node_id != SUPERLINK_NODE_ID:
                self._register_node(pending.node_id, reply)

    def _register_node(self, node_id: int, reply: Message) -> None:
        record = reply.content.config_records.get(RECORD_KEY) if reply.has_content() else None
        node = _parse_handshake(node_id, record)
        for other_id, other in self.descriptions.items():
            if other.name == node.name and other_id in self.connected_ids:
                # A SuperNode that restarts gets a new id, and the SuperLink lists the old one a while longer.
                log.warning(
                    "airtakt: nodes %d and %d both have name=%r; using the newer",
                    other_id,
                    node_id,
                    node.name,
                )
        self.descriptions[node_id] = node


def _parse_handshake(node_id: int, record: ConfigRecord | None) -> NodeDescription:
    default_name = f"flower-node-{node_id}"
    if record is None:
        log.warning(
            "airtakt: node %d runs no PlannedClientApp; it trains as %s at 32 bits", node_id, default_name
        )
        return NodeDescription(default_name)
    name, widths = str(record.get("name", "")), record.get("bit-widths")
    try:
        check_name("name", name)
    except InputError as error:
        log.warning(
            "airtakt: node %d trains as %s: %s in --node-config 'name=...'", node_id, default_name, error
        )
        name = default_name
    supported = tuple(bits for bits in BIT_WIDTHS if isinstance(widths, list) and bits in widths)
    return NodeDescription(name, supported, has_adapter=True, supports_delta=record.get("delta") is True)
