"""A grid that runs ClientApps in this process, for cases that take minutes with a real SuperLink.

Its clock advances only while the server sleeps, so results do not depend on the machine's load.
"""

from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.task_identity import TaskIdentity

from airtakt.adapters.flower.payload import HANDSHAKE_TYPE


@dataclass
class LocalNode:
    app: object
    config: dict
    delays_s: dict
    """By the type of the message."""
    received: list = field(default_factory=list)
    replied: list = field(default_factory=list)
    state: RecordDict = field(default_factory=RecordDict)

    def handle_message(self, message):
        self.received.append(serialize_round_trip(message))
        context = Context(1, message.metadata.dst_node_id, self.config, self.state, {})
        try:
            reply = self.app(serialize_round_trip(message), context)
        except Exception as error:
            reply = Message(Error(2, str(error)), reply_to=message)
        self.replied.append(reply)
        return serialize_round_trip(reply)


class LocalGrid:
    run = SimpleNamespace(run_id=1)

    def __init__(self):
        self.nodes, self._due, self._ids, self.now_s = {}, {}, count(100), 0.0

    def sleep(self, duration_s):
        self.now_s += max(duration_s, 1e-6)

    def add(self, app, name=None, training_s=0.0, evaluating_s=0.0, installing_s=0.0):
        delays_s = {"train": training_s, "evaluate": evaluating_s, HANDSHAKE_TYPE: installing_s}
        node = self.nodes[next(self._ids)] = LocalNode(app, {"name": name} if name else {}, delays_s)
        return node

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            node = self.nodes[message.metadata.dst_node_id]
            delay_s = node.delays_s[message.metadata.message_type]
            self._due[message.object_id] = (self.now_s + delay_s, node.handle_message(message))
        return [message.object_id for message in messages]

    def pull_messages(self, message_ids):
        return [self._due.pop(id_)[1] for id_ in message_ids if self._due[id_][0] <= self.now_s]


def serialize_round_trip(message):
    return message_from_proto(message_to_proto(message))


@pytest.fixture
def grid(monkeypatch):
    for name, value in (("_task_id", 1), ("_run_id", 1), ("_node_id", SUPERLINK_NODE_ID)):
        monkeypatch.setattr(TaskIdentity, name, value)
    grid = LocalGrid()
    monkeypatch.setattr("airtakt.adapters.flower.nodes.sleep", grid.sleep)
    for module in ("nodes", "planner", "server"):
        monkeypatch.setattr(f"airtakt.adapters.flower.{module}.monotonic", lambda: grid.now_s)
    return grid
