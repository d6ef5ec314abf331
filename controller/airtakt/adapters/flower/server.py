"""The server side: a grid that sends a strategy's messages according to the daemon's plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import nan, prod
from time import monotonic, time
from typing import Any
from uuid import uuid4

from flwr.app import DEFAULT_TTL, Error, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from airtakt.adapters.flower.nodes import NodeRegistry, PendingRequest, log
from airtakt.adapters.flower.payload import RECORD_KEY, compute_size_bytes, get_instructions, unpack_content
from airtakt.adapters.flower.planner import Planner, TransferTiming
from airtakt.adapters.flower.strategies import find_strategy_call
from airtakt.adapters.flower.transfers import TransferCodec
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_range
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.telemetry import MAX_DURATION_S
from airtakt.wire.client import Client

LOSS_KEYS, SAMPLES_KEYS = ("train_loss", "train-loss", "loss"), ("num-examples",)
TTL_TIMEOUTS = 3
"""Message time to live, in round timeouts. After it, an unresponsive node is idle again."""


class PlannedGrid(Grid):
    """Pass it to any strategy's `start` instead of the grid.

    The nodes that the strategy addresses are eligible, unless busy or absent. The daemon selects among them,
    and the strategy gets the first `min_updates` replies, as plain arrays.

    >>> FedAvg().start(PlannedGrid(grid, Client("127.0.0.1:50551"), min_updates=15), arrays, timeout=60)
    """

    def __init__(
        self,
        grid: Grid,
        daemon: Client,
        *,
        min_updates: int,
        frozen: Collection[str] | None = None,
        train_unguarded: bool = False,
    ) -> None:
        """`frozen` names the arrays that training does not change. None: a lossless first round finds them.

        With `train_unguarded`, rounds do not wait for an unreachable daemon, and URLLC is unprotected.
        """
        check_range("min_updates", min_updates, 1, 1e9)
        self.rounds: list[tuple[Plan, RoundOutcome]] = []
        """Each training round's plan and outcome."""
        self._grid, self._min_updates, self._codec = grid, min_updates, TransferCodec(frozen)
        self._nodes = NodeRegistry(grid, self._record_reply)
        self._planner = Planner(
            daemon,
            lambda duration_s: self._nodes.wait_until(lambda: False, duration_s),
            train_unguarded=train_unguarded,
        )
        self._timings: list[tuple[str, TransferTiming]] = []
        self._unpulled_replies: dict[str, Message] = {}
        self._run_name = f"flower-{grid.run.run_id}-{uuid4().hex[:6]}"
        self._request_counts = {True: 0, False: 0}  # By `is_training`.

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes, after waiting until there are at least `min_updates`."""
        if len(node_ids := list(self._grid.get_node_ids())) < self._min_updates:
            log.info("airtakt: waiting for %d nodes; %d are connected", self._min_updates, len(node_ids))
            self._nodes.discover_until(
                lambda: len(self._nodes.connected_ids) >= self._min_updates, DEFAULT_TTL
            )
            node_ids = list(self._nodes.connected_ids)
        return node_ids

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send `messages` and return the replies. `timeout` is in seconds.

        Training and evaluation are planned. Raises `InputError` if the strategy's privacy noise does not
        match `min_updates`, or if the daemon refuses the request.
        """
        messages, timeout_s = list(messages), DEFAULT_TTL if timeout is None else timeout
        messages_by_node = {message.metadata.dst_node_id: message for message in messages}
        categories = set(map(_get_category, messages))
        if categories == {MessageType.TRAIN}:
            # Some strategies divide by the number of replies, but all of them skip a round with errors.
            return self._run_training_round(messages_by_node, timeout_s) or [_make_failure_reply(messages[0])]
        if categories == {MessageType.EVALUATE}:
            return self._run_evaluation_round(messages_by_node, timeout_s)
        return self._query_idle_nodes(messages, timeout_s) if messages else []

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Run a whole round of training or evaluation, and return the ids of the messages that were answered.

        Recent Flower strategies push and pull instead of calling `send_and_receive`. Queries are delegated.
        """
        messages = list(messages)
        if set(map(_get_category, messages)) not in ({MessageType.TRAIN}, {MessageType.EVALUATE}):
            return self._grid.push_messages(messages) if messages else []
        timeout_s = find_strategy_call().timeout_s or messages[0].metadata.ttl
        messages_by_node, message_ids = {message.metadata.dst_node_id: message for message in messages}, []
        for reply in self.send_and_receive(messages, timeout=timeout_s):
            if message := messages_by_node.get(reply.metadata.src_node_id):
                message_ids.append(message_id := reply.metadata.reply_to_message_id)
                _set_message_id(message, message_id)
                self._unpulled_replies[message_id] = reply
        return message_ids

    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> Iterable[Message]:
        """Return the replies to the given ids that have arrived. `message_ids` is Flower's older keyword."""
        requested_ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        if requested_ids is None:
            return [*self.pull_messages(list(self._unpulled_replies)), *self._grid.pull_messages()]
        replies = {id_: self._unpulled_replies.pop(id_, None) for id_ in requested_ids}
        delegated_ids = [id_ for id_, reply in replies.items() if reply is None]
        delegated = self._grid.pull_messages(delegated_ids) if delegated_ids else ()
        return [*filter(None, replies.values()), *delegated]

    def _query_idle_nodes(self, messages: Sequence[Message], timeout_s: float) -> list[Message]:
        """Send query messages unencoded, skipping busy nodes."""
        self._nodes.discover_until(lambda: True, timeout_s)
        idle_ids = self._nodes.get_idle_ids()
        pending_requests = self._nodes.send(
            [
                _copy_message(message, message.content, timeout_s)
                for message in messages
                if message.metadata.dst_node_id in idle_ids
            ]
        )
        self._nodes.wait_until(lambda: all(pending.reply for pending in pending_requests), timeout_s)
        return [pending.reply for pending in pending_requests if pending.reply]

    def _run_training_round(self, messages_by_node: Mapping[int, Message], timeout_s: float) -> list[Message]:
        min_updates = min(self._min_updates, len(messages_by_node))
        if min_updates < self._min_updates:
            log.warning(
                "airtakt: the strategy addressed only %d nodes; set its fraction_train to 1", min_updates
            )
        find_strategy_call().check_privacy_noise(min_updates)
        self._nodes.discover_until(
            lambda: len(self._map_idle_learners(messages_by_node)) >= min_updates, timeout_s
        )
        if (idle_count := len(self._map_idle_learners(messages_by_node))) < min_updates:
            log.warning(
                "airtakt: skipping a round: it needs %d idle learners and has %d", min_updates, idle_count
            )
            return []
        if not (result := self._run_round(messages_by_node, min_updates, timeout_s, is_training=True)):
            return []
        plan, outcome, updates = result
        self.rounds.append((plan, outcome))
        if outcome.timed_out:
            log.warning(
                "airtakt: %d of %d updates arrived, so the model is unchanged", len(updates), min_updates
            )
            return []
        self._codec.finish_training_round()
        return updates

    def _run_evaluation_round(
        self, messages_by_node: Mapping[int, Message], timeout_s: float
    ) -> list[Message]:
        """Plan a round that needs every idle learner addressed, in a job of its own."""
        self._nodes.discover_until(lambda: True, timeout_s)
        result = self._map_idle_learners(messages_by_node) and self._run_round(
            messages_by_node, None, timeout_s, is_training=False
        )
        return result[2] if result else []

    def _run_round(
        self,
        messages_by_node: Mapping[int, Message],
        min_updates: int | None,
        timeout_s: float,
        *,
        is_training: bool,
    ) -> tuple[Plan, RoundOutcome, list[Message]] | None:
        """Plan, send, collect and report a round. None if it could not be planned."""
        node_ids, descriptions = self._map_idle_learners(messages_by_node), self._nodes.descriptions
        # Only the nodes in `encoding` support a codec in this round.
        encoding = {} if find_strategy_call().clips_on_nodes else node_ids
        delta_ids = {
            name: node_id for name, node_id in encoding.items() if descriptions[node_id].supports_delta
        }
        contents = {node_id: message.content for node_id, message in messages_by_node.items()}
        self._codec.begin_round(contents, allows_delta=bool(delta_ids))
        request = RoundRequest(
            run=self._run_name if is_training else f"{self._run_name}-evaluate",
            round=self._request_counts[is_training],
            min_updates=min_updates or len(node_ids),
            model_bytes=_compute_float32_size_bytes(next(iter(contents.values()))),
            timeout_s=timeout_s,
            eligible=tuple(sorted(node_ids)),
            bit_widths={name: descriptions[node_id].bit_widths for name, node_id in encoding.items()},
            delta_download_bits=self._codec.estimate_download_bits(delta_ids),
            noise_tolerance=self._codec.noise_tolerance,
        )
        self._request_counts[is_training] += 1
        requested_s = monotonic()
        if (plan := self._planner.start_round(request)) is None:
            return None
        messages = []
        for node_id, content in self._codec.encode_downloads(plan, node_ids, is_training=is_training).items():
            if not descriptions[node_id].has_adapter:
                del content[RECORD_KEY]
            messages.append(_copy_message(messages_by_node[node_id], content, plan.timeout_s))
        replies = self._collect_replies(plan, messages, is_training=is_training)
        outcome = RoundOutcome(
            run=plan.run,
            round=plan.round,
            delay_s=min(monotonic() - requested_s, MAX_DURATION_S),
            counted=tuple(replies),
            timed_out=len(replies) < plan.min_updates,
            loss=_extract_metrics(replies, LOSS_KEYS),
            samples={name: int(count) for name, count in _extract_metrics(replies, SAMPLES_KEYS).items()},
        )
        self._planner.finish_round(plan, outcome, self._timings)
        self._timings.clear()
        return plan, outcome, list(replies.values())

    def _map_idle_learners(self, messages_by_node: Mapping[int, Message]) -> dict[str, int]:
        return {
            name: node_id
            for node_id in self._nodes.get_idle_ids() & messages_by_node.keys()
            if (name := self._nodes.descriptions[node_id].name) not in self._planner.excluded_names
        }

    def _collect_replies(
        self, plan: Plan, messages: Sequence[Message], *, is_training: bool
    ) -> dict[str, Message]:
        """Return the first `min_updates` valid replies by device; fewer after a timeout or node failures."""
        replies: dict[str, Message] = {}
        awaited, resent_ids = set(self._nodes.send(messages)), set()

        def is_complete() -> bool:
            for pending in sorted(
                (each for each in awaited if each.reply), key=lambda each: each.arrival_index
            ):
                if len(replies) == plan.min_updates:
                    break
                awaited.remove(pending)
                name = self._nodes.descriptions[pending.node_id].name
                if (cause := _find_download_error(pending)) and pending.node_id not in resent_ids:
                    log.info("airtakt: sending %s the whole model: %s", name, cause)
                    resent_ids.add(pending.node_id)
                    content = self._codec.encode_full_download(pending.message.content)
                    awaited.update(
                        self._nodes.send([_copy_message(pending.message, content, plan.timeout_s)])
                    )
                    continue
                try:
                    replies[name] = self._decode_reply(pending, is_training=is_training)
                except InputError as error:
                    log.warning("airtakt: no update from %s: %s", name, error)
            return len(replies) == plan.min_updates or not awaited

        self._nodes.wait_until(is_complete, plan.timeout_s)
        return replies

    def _decode_reply(self, pending: PendingRequest, *, is_training: bool) -> Message:
        reply = pending.reply
        assert reply
        if reply.has_error():
            raise InputError(reply.error.reason)
        if cause := _find_download_error(pending):
            raise InputError(cause)
        if is_training:
            weight = _extract_metrics({"": reply}, SAMPLES_KEYS).get("", 1)
            reply.content = self._codec.decode_update(pending.node_id, reply.content, weight)
        else:
            reply.content = unpack_content(reply.content)
        return reply

    def _record_reply(self, pending: PendingRequest) -> None:
        if not (pending.reply and pending.reply.has_content()) or _find_download_error(pending):
            return
        content = pending.reply.content
        self._codec.record_reply(pending.node_id, content)
        if _get_category(pending.message) == MessageType.TRAIN:
            compute_s = get_instructions(content).get("compute-s")
            timing = TransferTiming(
                end_s=time(),
                compute_s=compute_s
                if isinstance(compute_s, float) and 0 <= compute_s <= MAX_DURATION_S
                else nan,
                total_s=monotonic() - pending.sent_s,
                download_bytes=compute_size_bytes(pending.message.content),
                upload_bytes=compute_size_bytes(content),
            )
            self._timings.append((self._nodes.descriptions[pending.node_id].name, timing))

    # The remaining methods delegate to the wrapped grid.

    @property
    def run(self) -> Run:
        return self._grid.run

    def set_run(self, run: Run) -> None:
        """Delegate to the wrapped grid."""
        self._grid.set_run(run)

    def get_nodes(self) -> Iterable[NodeInfo]:
        """Delegate to the wrapped grid."""
        return self._grid.get_nodes()

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        """Delegate to the wrapped grid."""
        return self._grid.create_message(*args, **kwargs)


def _get_category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


def _find_download_error(pending: PendingRequest) -> str:
    """Return why the node could not decode its download, or an empty string."""
    reply = pending.reply
    return (
        str(get_instructions(reply.content).get("download-error", ""))
        if reply and reply.has_content()
        else ""
    )


def _set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id  # As Flower's own grids do; there is no setter.


def _make_failure_reply(message: Message) -> Message:
    placeholder = _copy_message(message, RecordDict(), DEFAULT_TTL)
    _set_message_id(placeholder, uuid4().hex)
    return Message(Error(ErrorCode.UNKNOWN, "airtakt: the round had too few updates"), reply_to=placeholder)


def _copy_message(original: Message, content: RecordDict, timeout_s: float) -> Message:
    """Return a new message, so that its time to live starts now."""
    metadata = original.metadata
    ttl_s = TTL_TIMEOUTS * timeout_s
    return Message(
        content, metadata.dst_node_id, metadata.message_type, ttl=ttl_s, group_id=metadata.group_id
    )


def _compute_float32_size_bytes(content: RecordDict) -> int:
    arrays = (array for record in content.array_records.values() for array in record.values())
    return max(4 * sum(prod(array.shape) for array in arrays), 1)


def _extract_metrics(updates: Mapping[str, Message], keys: Sequence[str]) -> dict[str, float]:
    """Return each device's value of a metric, omitting diverged values."""
    return {
        name: value
        for name, reply in updates.items()
        for metrics in reply.content.metric_records.values()
        for value in map(metrics.get, reversed(keys))
        if isinstance(value, int | float) and 0 <= value <= 1e15
    }
