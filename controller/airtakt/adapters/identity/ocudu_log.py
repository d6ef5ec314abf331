"""Reads each RNTI's NGAP IDs from the log of an OCUDU or srsRAN gNB.

Lines are joined on the CU's UE index. A handover within the gNB creates a new index and no NGAP message, so
the IDs follow the E1AP bearer context, which is retained.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

MAX_CONTEXTS = 100_000
BLOCK_BYTES = 2**18
MAX_BYTES_PER_READ = 2**26
MAX_BACKLOG_BYTES = 2**28
REWRITE_CHECK_BYTES = 2**12

_LINE = re.compile(
    rb"\[(?:CU-CP *\] \[I\] ue=(?P<cu_ue>\d{1,9})"
    rb'(?: c-rnti=0x(?P<rnti>[0-9a-fA-F]{1,4}): UE created|: "UE Removal Routine" fin)'
    rb"|NGAP *\] \[I\] (?:[RT]x PDU )?ue=(?P<ngap_ue>\d{1,9}) "
    rb"ran_ue=(?P<ran>\d{1,10}) amf_ue=(?P<amf>\d{1,13}):"
    rb"|NGAP *\] \[I\] Tx PDU: NGSetupRequest"
    rb"|CU-CP-E1\] \[I\] Tx PDU ue=(?P<e1_ue>\d{1,9}) cu_cp_ue=(?P<bearer>\d{1,10})[^:\n]{0,40}: "
    rb"BearerContext(?P<procedure>Setup|Modification)Request)"
)


@dataclass(frozen=True, slots=True, eq=False)
class LoggedConnection:
    """The NGAP IDs of one assignment of an RNTI. Compared by identity, because the values repeat."""

    ran_ue_id: int
    amf_ue_id: int


@dataclass(slots=True)
class _UeContext:
    rnti: int
    connection: LoggedConnection | None = None
    is_removed: bool = False


class OcuduLogParser:
    """Tracks the CU's UE contexts through the lines of one log."""

    def __init__(self) -> None:
        self.line_counts: Counter[str] = Counter()
        """The number of recognized lines of the loggers `cu`, `ngap` and `e1ap`."""
        self._contexts: dict[int, _UeContext] = {}
        self._contexts_by_ran_id: dict[int, _UeContext] = {}
        self._contexts_by_bearer: dict[int, _UeContext] = {}
        self._incomplete_line = b""

    def parse_block(self, block: bytes) -> None:
        """Parse the next bytes of the log."""
        text, _, incomplete_line = (self._incomplete_line + block).rpartition(b"\n")
        self._incomplete_line = incomplete_line[-BLOCK_BYTES:]
        for line in _LINE.finditer(text):
            self.line_counts["cu" if line["cu_ue"] else "e1ap" if line["e1_ue"] else "ngap"] += 1
            if line["rnti"]:
                self._create_context(int(line["cu_ue"]), int(line["rnti"], 16), line.string, line.end())
            elif line["cu_ue"]:
                if removed := self._contexts.pop(int(line["cu_ue"]), None):
                    removed.is_removed = True
            elif not (line["ngap_ue"] or line["e1_ue"]):  # NG setup: no earlier connection remains.
                self._contexts, self._contexts_by_ran_id, self._contexts_by_bearer = {}, {}, {}
            elif context := self._contexts.get(int(line["ngap_ue"] or line["e1_ue"])):
                if line["ngap_ue"]:
                    self._assign_ids(context, int(line["ran"]), int(line["amf"]))
                else:
                    self._assign_bearer(context, int(line["bearer"]), is_new=line["procedure"] == b"Setup")
        for table in (self._contexts, self._contexts_by_ran_id, self._contexts_by_bearer):
            for key in list(table)[:-MAX_CONTEXTS] if len(table) > MAX_CONTEXTS else ():
                del table[key]

    def get_connections(self) -> dict[int, LoggedConnection]:
        """Return the connection of each RNTI that exactly one context has."""
        counts = Counter(context.rnti for context in self._contexts.values())
        return {
            context.rnti: context.connection
            for context in self._contexts.values()
            if context.connection and counts[context.rnti] == 1
        }

    def _create_context(self, index: int, rnti: int, text: bytes, line_offset: int) -> None:
        if (context := self._contexts.get(index)) and text.startswith(b" (RRC Resume)", line_offset):
            connection = context.connection
            context.rnti = rnti
            context.connection = connection and LoggedConnection(connection.ran_ue_id, connection.amf_ue_id)
        else:
            self._contexts[index] = _UeContext(rnti)

    def _assign_ids(self, context: _UeContext, ran_ue_id: int, amf_ue_id: int) -> None:
        connection = context.connection
        if connection is None or (connection.ran_ue_id, connection.amf_ue_id) != (ran_ue_id, amf_ue_id):
            previous = self._contexts_by_ran_id.pop(ran_ue_id, context)
            if previous.connection and previous.connection.ran_ue_id == ran_ue_id:
                previous.connection = None
            context.connection = LoggedConnection(ran_ue_id, amf_ue_id)
            self._contexts_by_ran_id[ran_ue_id] = context

    def _assign_bearer(self, context: _UeContext, bearer: int, *, is_new: bool) -> None:
        previous = self._contexts_by_bearer.pop(bearer, context)
        if is_new and previous is not context and not previous.is_removed:
            # Several CU-UPs use this ID. A context without a connection prevents any transfer.
            context = _UeContext(-1)
        elif previous.rnti < 0:
            context = previous
        elif not is_new and previous.connection and not context.connection:
            self._assign_ids(context, previous.connection.ran_ue_id, previous.connection.amf_ue_id)
        self._contexts_by_bearer[bearer] = context


class OcuduLogReader:
    """Follows a log file, and starts again when a restarted gNB truncates or replaces it."""

    def __init__(self, path: Path) -> None:
        self.path, self.parser = path, OcuduLogParser()
        self._offset, self._tail = 0, b""

    def read_connections(self) -> dict[int, LoggedConnection] | None:
        """Return the connections by RNTI as of the end of the file, or None if that is not yet reached.

        Raises `OSError` if the file cannot be read.
        """
        with self.path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail or not self._tail:
                self.parser, self._tail = OcuduLogParser(), b""
                self._offset = file.seek(max(size - MAX_BACKLOG_BYTES, 0))
            stop = self._offset + MAX_BYTES_PER_READ
            while self._offset < min(size, stop) and (block := file.read(BLOCK_BYTES)):
                self.parser.parse_block(block)
                self._offset += len(block)
                self._tail = (self._tail + block)[-REWRITE_CHECK_BYTES:]
        return self.parser.get_connections() if self._offset >= size else None
