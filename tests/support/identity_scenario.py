"""Drives the identity join through a seeded history of a `MockNetwork`, in simulated time."""

import heapq
import random
from collections import Counter
from itertools import count

from tests.support.mock_network import GNB_ID_BITS, MockNetwork, format_imsi

from airtakt.adapters.identity import open5gs
from airtakt.adapters.identity.core_view import CoreSnapshot
from airtakt.adapters.identity.join import IdentityJoin
from airtakt.adapters.identity.ocudu_log import OcuduLogParser
from airtakt.adapters.identity.settings import GnbSettings
from airtakt.core.telemetry import Radio, Telemetry, format_rnti_label

UES = range(1, 6)
PAGE_SIZE = 3
LOG_BUFFER_BYTES = 4096
MAX_RECOVERY_S = 5.0


class IdentityScenario:
    """Each process is a generator that yields the seconds until its next step."""

    def __init__(self, seed, duration_s=12.0):
        self.counts, self._random, self._duration_s = Counter(), random.Random(seed), duration_s
        ran = ("ocudu", "oai", "amarisoft")[seed % 3]
        gnb_ids = self._random.choice([(411,), (411,), (411, 412), (1, 2)])
        # A buffered log hides an RNTI's reuse. OCUDU reuses one only after a restart, which clears its log.
        self._is_log_buffered = ran == "ocudu" and self._random.random() < 0.4
        self._network = MockNetwork(ran, gnb_ids, reuses_rntis=not self._is_log_buffered, seed=seed)
        has_ids = self._random.random() < 0.8
        self._is_configured = (has_ids or len(gnb_ids) == 1) and not self._is_log_buffered
        self._gnbs = {
            f"gnb-{gnb_id}": GnbSettings(
                id=gnb_id if has_ids else None,
                id_bits=GNB_ID_BITS[ran] if gnb_ids == (1, 2) else None,
                log=f"{gnb_id}.log" if ran == "ocudu" else None,
            )
            for gnb_id in gnb_ids
        }
        self._now_s, self._queue, self._order, self._daemon_count = 0.0, [], count(), 0
        self._truth, self._last_attributed_s, self._settled_s = {}, {}, duration_s

    def run(self):
        """Return the counts of reports that were `attributed`, `wrong` and `wrong_with_last_poll` alone.

        `unrecovered` counts the UEs without an attributed report `MAX_RECOVERY_S` after the last change.
        """
        for ue in UES:
            self._network.attach_ue(ue, self._random.choice(self._network.gnbs))
        self._restart_daemon()
        self._start_process(self._generate_changes())
        while self._queue[0][0] < self._settled_s + MAX_RECOVERY_S:
            self._now_s, _, process = heapq.heappop(self._queue)
            if (delay_s := next(process, None)) is not None:
                heapq.heappush(self._queue, (self._now_s + delay_s, next(self._order), process))
        if self._is_configured:
            self.counts["unrecovered"] += sum(
                self._last_attributed_s.get(ue, 0) < self._settled_s for ue in UES
            )
        return self.counts

    def _start_process(self, process):
        heapq.heappush(self._queue, (self._now_s, next(self._order), process))

    def _generate_changes(self):
        network, rate_hz = self._network, self._random.choice([0.5, 2, 6])
        kinds = {"reconnect": 8, "reregister": 4, "cell_handover": 4, "gnb_handover": 3}
        kinds |= {"gnb_restart": 1, "core_restart": 1, "daemon_restart": 1}
        while self._now_s < self._duration_s - 4:
            [kind], ue = self._random.choices(list(kinds), kinds.values()), self._random.choice(UES)
            self.counts[kind] += 1
            if kind == "cell_handover":
                network.hand_over_within_gnb(ue)
            elif kind == "gnb_handover":
                self._attach_ue(ue)
            elif kind == "gnb_restart":
                self._start_process(self._restart_gnb(self._random.choice(network.gnbs)))
            elif kind == "core_restart":
                network.restart_core()
                for gnb in network.gnbs:
                    self._start_process(self._reconnect_gnb(gnb))
            elif kind == "daemon_restart":
                self._restart_daemon()
            else:
                (network.release_ue if kind == "reconnect" else network.deregister_ue)(ue)
                self._start_process(self._attach_later(ue))
            yield min(self._random.expovariate(rate_hz), self._duration_s - self._now_s)
        yield self._duration_s - self._now_s
        for ue in UES:
            if not network.contexts.get(ue):
                self._attach_ue(ue)

    def _attach_ue(self, ue):
        if gnbs := list(filter(self._network.is_associated, self._network.gnbs)):
            self._network.attach_ue(ue, self._random.choice(gnbs), self._random.choice((1, 2)))

    def _attach_later(self, ue):
        yield self._random.uniform(0, 0.8)
        self._attach_ue(ue)

    def _restart_gnb(self, gnb):
        if not gnb.is_running:
            return
        stale = self._network.stop_gnb(gnb)
        self._start_process(self._remove_association(stale))
        yield self._random.uniform(0, 1.5)
        self._network.start_gnb(gnb)
        for connection in stale[1]:
            self._start_process(self._attach_later(connection.ue))

    def _remove_association(self, stale):
        yield self._random.choice([0, self._random.uniform(0, 3.9)])  # A power loss sends no SCTP abort.
        self._network.remove_association(*stale)

    def _reconnect_gnb(self, gnb):
        yield self._random.uniform(0, 3)
        if gnb.is_running and not self._network.is_associated(gnb):
            self._network.set_up_ng(gnb)
            for ue in UES:
                self._start_process(self._attach_later(ue))

    def _restart_daemon(self):
        self._daemon_count += 1
        self._join, self._last_poll = IdentityJoin(self._gnbs), {}
        self._start_process(self._poll_core(self._daemon_count))
        for gnb in self._network.gnbs:
            self._start_process(self._send_reports(gnb, self._daemon_count))

    def _send_reports(self, gnb, epoch):
        clock_offset_s, arrival_s = self._random.uniform(0, 2e9), 0.0
        yield self._random.random()
        for sequence in count():
            if epoch != self._daemon_count:
                return
            if connections := list(gnb.connections.values()):
                is_stalled = arrival_s and self._now_s < self._duration_s - 4 and self._random.random() < 0.1
                arrival_s = max(
                    arrival_s + 1e-6, self._now_s + self._random.uniform(0, 4 if is_stalled else 0.2)
                )
                batch = self._build_batch(gnb, connections, epoch, sequence, self._now_s + clock_offset_s)
                self._start_process(self._deliver_batch(batch, arrival_s))
            yield 1.28 if gnb.ran == "oai" else 1.0

    def _build_batch(self, gnb, connections, epoch, sequence, end_s):
        ids = {"ran_ue_id": [each.ran_ue_id for each in connections]} if gnb.ran != "ocudu" else {}
        ids |= {"amf_ue_id": [each.amf_ue_id for each in connections]} if gnb.ran == "amarisoft" else {}
        source, ones = f"gnb-{gnb.id}", [1] * len(connections)
        self._truth[source, epoch, sequence] = [
            (each.ue, self._network.get_address(each.ue), self._now_s, (gnb.id, each.ran_ue_id))
            for each in connections
        ]
        return Telemetry(
            source=source,
            epoch=epoch,
            sequence=sequence,
            complete_until_s=end_s,
            names=tuple(format_rnti_label(each.cell, each.rnti) for each in connections),
            radio=Radio(
                device=range(len(ones)), direction=ones, end_s=[end_s] * len(ones), interval_s=ones, **ids
            ),
        )

    def _deliver_batch(self, batch, arrival_s):
        yield arrival_s - self._now_s
        if batch.epoch == self._daemon_count:
            for ue, _, _, key in self._truth[batch.source, batch.epoch, batch.sequence]:
                self.counts["reports"] += 1
                self.counts["wrong_with_last_poll"] += self._last_poll.get(key, ue) != ue
            for ready in self._join.submit_batch(batch, self._now_s):
                self._check_batch(ready)

    def _check_batch(self, batch):
        truth = self._truth[batch.source, batch.epoch, batch.sequence]
        for identity, (ue, address, generated_s, _) in zip(batch.identities, truth, strict=True):
            if identity:
                self.counts["attributed"] += 1
                self.counts["wrong"] += not {*identity.split()} <= {
                    f"imsi:{format_imsi(ue)}",
                    f"ip:{address}",
                }
                if len(identity.split()) == 2:
                    self._last_attributed_s[ue] = generated_s

    def _poll_core(self, epoch):
        join, logs = self._join, {}
        yield self._random.random()
        while epoch == self._daemon_count:
            started_s = self._now_s
            addresses = yield from self._fetch_list("pdu-info", open5gs.parse_addresses)
            gnb_ids = yield from self._fetch_list("gnb-info", open5gs.parse_gnb)
            ues = yield from self._fetch_list("ue-info", open5gs.parse_ue)
            if epoch != self._daemon_count:
                return
            snapshot = None if gnb_ids is None or ues is None else CoreSnapshot(gnb_ids, ues, addresses)
            connections = {
                f"gnb-{gnb.id}": self._read_log(gnb, logs) for gnb in self._network.gnbs if gnb.ran == "ocudu"
            }
            join.apply_poll(snapshot, connections, started_s, self._now_s)
            self._last_poll = {
                (each.gnb.id, each.ran_ue_id): each.ue for each in self._network.contexts.values() if each
            }
            while batch := join.release_batch():
                self._check_batch(batch)
            yield max(started_s + 1 - self._now_s, 0.05)

    def _fetch_list(self, endpoint, parse_item):
        items, is_settled = [], self._now_s > self._duration_s - 1
        for page in count():
            yield self._random.uniform(0, 0.01 if is_settled else 0.15)
            if not is_settled and self._random.random() < 0.02:
                return None
            page_items, has_next = open5gs.parse_page(
                self._network.render_page(endpoint, page, PAGE_SIZE), parse_item
            )
            items += page_items
            if not has_next:
                return items

    def _read_log(self, gnb, logs):
        log, parser, offset = logs.get(gnb, (None, None, 0))
        if log is not gnb.log:
            parser, offset = OcuduLogParser(), 0
        size = len(gnb.log) - len(gnb.log) % LOG_BUFFER_BYTES * self._is_log_buffered
        parser.parse_block(bytes(gnb.log[offset:size]))
        logs[gnb] = (gnb.log, parser, size)
        return parser.get_connections()
