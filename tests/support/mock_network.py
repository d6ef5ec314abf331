"""A model of UEs, gNBs and an Open5GS core that knows each report's true UE. It has no clock and no sockets.

The rendered formats follow Open5GS (`ue-info.c`, `gnb-info.c`, `pdu-info.c`, `json_pager.c`), OCUDU (CU-CP,
NGAP and E1AP log lines, scheduler metrics), OpenAirInterface (MAC statistics) and Amarisoft's manual.
A report's uplink SINR in dB is its UE's number, which tests compare with the device that receives it.
"""

import json
import random
from dataclasses import dataclass, field
from itertools import count

import orjson

FIRST_RNTI = 0x4601
GNB_ID_BITS = {"ocudu": 22, "oai": 28, "amarisoft": 28}


def format_imsi(ue):
    return f"00101{ue:010d}"


def find_lowest_free(first, used):
    return next(value for value in count(first) if value not in used)


@dataclass(eq=False)
class MockConnection:
    ue: int
    gnb: "MockGnbState"
    cell: int
    rnti: int
    ran_ue_id: int
    amf_ue_id: int
    bearer: int
    index: int = -1


@dataclass(eq=False)
class MockGnbState:
    ran: str
    id: int
    reuses_rntis: bool
    """Assign the lowest free RNTI. Otherwise they increase from the start of the process, as in OCUDU."""
    connections: dict = field(default_factory=dict)
    log: bytearray = field(default_factory=bytearray)
    instance: int = 0
    is_running: bool = True
    context_count: int = 0

    def write_log(self, logger, text):
        if self.ran == "ocudu":
            self.log += f"2026-03-02T09:15:04.120000 [{logger:<8}] [I] {text}\n".encode()

    def create_context(self, connection):
        used = {other.rnti for other in self.connections.values()}
        connection.index, self.context_count = self.context_count, self.context_count + 1
        # OpenAirInterface draws its RNTIs at random, so they do not repeat after a restart.
        first_rnti = FIRST_RNTI + 0x100 * (self.instance % 64) * (self.ran == "oai")
        connection.rnti = find_lowest_free(first_rnti + connection.index * (not self.reuses_rntis), used)
        self.connections[connection.ue] = connection
        self.write_log("CU-UEMNG", f"ue={connection.index} du_index=0: Created new CU-CP UE")
        self.write_log("CU-CP", f"ue={connection.index} c-rnti={connection.rnti:#x}: UE created")

    def remove_context(self, index):
        self.write_log("CU-CP", f'ue={index}: "UE Removal Routine" finished successfully')

    def write_bearer_log(self, connection, procedure):
        ids = f"ue={connection.index} cu_cp_ue={connection.bearer}"
        ids += f" cu_up_ue={connection.bearer}" * (procedure == "Modification")
        self.write_log("CU-CP-E1", f"Tx PDU {ids}: BearerContext{procedure}Request")

    def render_ocudu_frame(self, time_s):
        cells = [
            {
                "cell_metrics": {"pci": cell},
                "ue_list": [
                    {"ue": each.index, "pci": cell, "rnti": each.rnti, "cqi": 12, "pusch_snr_db": each.ue}
                    | {
                        "dl_mcs": 20,
                        "dl_brate": 5e5,
                        "dl_nof_ok": 90,
                        "dl_nof_nok": 1,
                        "dl_bs": 0,
                        "dl_ri": 1,
                    }
                    | {"ul_mcs": 15, "ul_brate": 2e5, "ul_nof_ok": 48, "ul_nof_nok": 2, "bsr": 0, "ul_ri": 1}
                    for each in self.connections.values()
                    if each.cell == cell
                ],
            }
            for cell in (1, 2)
        ]
        return json.dumps({"cells": cells, "timestamp": time_s})

    def render_oai_block(self, block_index):
        attempts = 100 * (block_index + 1)
        return f"[NR_MAC]   Frame.Slot {block_index * 128 % 1024}.0\n" + "".join(
            f"UE RNTI {each.rnti:04x} CU-UE-ID {each.ran_ue_id} in-sync PH 29 dB PCMAX 21 dBm, "
            "average RSRP -80 (16 meas)\n"
            f"UE {each.rnti:04x}: dlsch_rounds {attempts}/0/0/0, dlsch_errors 0, pucch0_DTX 0, "
            "BLER 0.00000 MCS (1) 9\n"
            f"UE {each.rnti:04x}: ulsch_rounds {attempts}/0/0/0, ulsch_errors 0, ulsch_DTX 0, "
            f"BLER 0.00000 MCS (1) 9 (Qm 4 deltaMCS 0 dB) NPRB 5  SNR {each.ue}.0 dB\n"
            for each in self.connections.values()
        )

    def list_amarisoft_ues(self):
        link = {"cqi": 15, "ri": 2, "dl_bitrate": 148, "ul_bitrate": 35, "dl_mcs": 26, "ul_mcs": 25.5}
        return [
            {"ran_ue_id": each.ran_ue_id, "amf_ue_id": each.amf_ue_id, "rnti": each.rnti}
            | {"cells": [{"cell_id": each.cell, "pusch_snr": each.ue, **link}]}
            for each in self.connections.values()
        ]


class MockNetwork:
    def __init__(self, ran, gnb_ids=(411,), *, reuses_rntis=False, seed=0):
        self.gnbs = [MockGnbState(ran, gnb_id, reuses_rntis) for gnb_id in gnb_ids]
        self._random = random.Random(seed)
        self.restart_core()
        for gnb in self.gnbs:
            self.set_up_ng(gnb)

    def restart_core(self):
        """The gNBs keep their connections until `set_up_ng`."""
        self.associations, self.contexts, self.tmsis, self.addresses = [], {}, {}, {}
        self._amf_ue_ids = count(1)

    def set_up_ng(self, gnb):
        for ue in list(gnb.connections):
            gnb.remove_context(gnb.connections.pop(ue).index)
        gnb.write_log("NGAP", "Tx PDU: NGSetupRequest")
        self.associations.append((gnb, gnb.instance))

    def is_associated(self, gnb):
        return (gnb, gnb.instance) in self.associations

    def stop_gnb(self, gnb):
        """The core keeps the association and its UE contexts until `remove_association`."""
        association, stale = (gnb, gnb.instance), list(gnb.connections.values())
        gnb.connections, gnb.instance, gnb.context_count, gnb.is_running = {}, gnb.instance + 1, 0, False
        return association, stale

    def remove_association(self, association, stale_connections):
        self.associations = [other for other in self.associations if other != association]
        for connection in stale_connections:
            if self.contexts.get(connection.ue) is connection:
                self.contexts[connection.ue] = None

    def start_gnb(self, gnb):
        gnb.log, gnb.is_running = bytearray(), True
        self.set_up_ng(gnb)

    def restart_gnb(self, gnb):
        self.remove_association(*self.stop_gnb(gnb))
        self.start_gnb(gnb)

    def attach_ue(self, ue, gnb=None, cell=1):
        """Connect `ue`, also as the target of a handover between gNBs."""
        gnb = gnb or self.gnbs[0]
        self.release_ue(ue)
        if ue not in self.tmsis:
            self.tmsis[ue] = 0xC0000000 | self._random.getrandbits(22)
            self.addresses[ue] = find_lowest_free(2, set(self.addresses.values()))
        ran_ue_id = find_lowest_free(1, {other.ran_ue_id for other in gnb.connections.values()})
        bearer = find_lowest_free(0, {other.bearer for other in gnb.connections.values()})
        connection = self.contexts[ue] = MockConnection(
            ue, gnb, cell, -1, ran_ue_id, next(self._amf_ue_ids), bearer
        )
        gnb.create_context(connection)
        ids = f"ue={connection.index} ran_ue={ran_ue_id}"
        gnb.write_log("NGAP", f"Tx PDU {ids}: InitialUEMessage")
        gnb.write_log("NGAP", f"Rx PDU {ids} amf_ue={connection.amf_ue_id}: DownlinkNASTransport")
        gnb.write_bearer_log(connection, "Setup")

    def release_ue(self, ue):
        """Make `ue` idle. A gNB without an association is not notified."""
        if connection := self.contexts.get(ue):
            self.contexts[ue] = None
            if connection.gnb.connections.get(ue) is connection:
                connection.gnb.remove_context(connection.gnb.connections.pop(ue).index)

    def deregister_ue(self, ue):
        self.release_ue(ue)
        for table in (self.contexts, self.tmsis, self.addresses):
            table.pop(ue, None)

    def hand_over_within_gnb(self, ue):
        """Move `ue` to the other cell. The AMF is not notified."""
        connection = self.contexts.get(ue)
        if connection and connection.gnb.connections.get(ue) is connection:
            source_index, connection.cell = connection.index, 3 - connection.cell
            connection.gnb.create_context(connection)
            connection.gnb.write_bearer_log(connection, "Modification")
            connection.gnb.remove_context(source_index)

    def get_address(self, ue):
        return "10.45.{}.{}".format(*divmod(self.addresses[ue], 256)) if ue in self.addresses else None

    def render_page(self, endpoint, page, page_size, padding=None):
        """Return a reply of the info API. `padding` adds keys to each item."""
        keys, render_item = {
            "gnb-info": (self.associations, self._render_gnb),
            "ue-info": (list(self.contexts), self._render_ue),
            "pdu-info": (list(self.addresses), self._render_sessions),
        }[endpoint]
        items = [render_item(key) | (padding or {}) for key in keys[page * page_size :][:page_size]]
        pager = {"page": page, "page_size": page_size, "count": len(items)}
        if len(keys) > (page + 1) * page_size:
            pager["next"] = f"/{endpoint}?page={page + 1}"
        return orjson.dumps({"items": items, "pager": pager})

    def _render_gnb(self, association):
        gnb, instance = association
        sctp = {"peer": f"[192.0.2.5]:{40001 + instance}"}
        return {"gnb_id": gnb.id, "plmn": "00101", "ng": {"sctp": sctp, "setup_success": True}}

    def _render_ue(self, ue):
        item = {"supi": f"imsi-{format_imsi(ue)}", "m_tmsi": self.tmsis[ue]}
        if not (connection := self.contexts[ue]):
            return item | {"cm_state": "idle", "gnb": {"ostream_id": 1, "status": "not-connected"}}
        nci = connection.gnb.id << 36 - GNB_ID_BITS[connection.gnb.ran] | 1
        cell = {"gnb_id": nci >> 14, "cell_id": nci & 0x3FFF}
        return item | {
            "cm_state": "connected",
            "gnb": {"amf_ue_ngap_id": connection.amf_ue_id, "ran_ue_ngap_id": connection.ran_ue_id, **cell},
            "location": {"nr_cgi": {"plmn": "00101", "nci": nci, **cell}},
        }

    def _render_sessions(self, ue):
        session = {"psi": 1, "dnn": "factory", "ipv4": self.get_address(ue), "pdu_state": "active"}
        return {"supi": f"imsi-{format_imsi(ue)}", "pdu": [session], "ue_activity": "active"}
