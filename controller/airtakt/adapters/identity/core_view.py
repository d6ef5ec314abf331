"""The UEs of a core as of the last successful poll, with the time since which each has been listed."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from airtakt.adapters.identity.reasons import UnresolvedReason
from airtakt.adapters.identity.settings import MAX_GNB_ID_BITS, MIN_GNB_ID_BITS, GnbSettings
from airtakt.core.labels import normalize_label

NR_CELL_IDENTITY_BITS = 36
MAX_RECENT_POLLS = 256

KeyT = TypeVar("KeyT", bound=Hashable)


class AmfUe(NamedTuple):
    """A UE context of the AMF. Equal values in two polls denote one uninterrupted connection."""

    imsi_label: str
    ran_ue_id: int = -1
    """-1 for an idle UE."""
    amf_ue_id: int = -1
    cell_identity: int = -1
    tmsi: int = -1
    """Random, so it distinguishes connections whose other IDs repeat after a restart of the AMF."""


class PduAddress(NamedTuple):
    """An IP address that the SMF has assigned to a subscriber."""

    imsi_label: str
    ip_label: str


class CoreSnapshot(NamedTuple):
    """The result of one poll. Its pages are not read atomically, so a UE may be missing or repeated."""

    gnb_ids: list[int]
    ues: list[AmfUe]
    addresses: list[PduAddress] | None
    """None if the SMF was not polled successfully."""


def update_first_seen(
    first_seen_s: dict[KeyT, float], keys: Iterable[KeyT], now_s: float
) -> dict[KeyT, float]:
    """Return the time since which each of `keys` has been present."""
    return {key: first_seen_s.get(key, now_s) for key in keys}


class CoreView:
    """An index of the last `CoreSnapshot`."""

    def __init__(self) -> None:
        self.snapshot = CoreSnapshot([], [], None)
        self.ue_since_s: dict[AmfUe, float] = {}
        self.ues_by_ran_id: dict[int, list[AmfUe]] = {}
        self.addresses_by_imsi: dict[str, list[tuple[str, float]]] = {}
        """The labels of unambiguous addresses, each with the time since which it has been assigned."""
        self._imsis_by_address: dict[str, list[str]] = {}
        self._address_since_s: dict[PduAddress, float] = {}
        self._ues_by_imsi: dict[str, AmfUe] = {}
        self._all_gnb_ids: set[int] = set()
        self._recent_polls: deque[tuple[float, float, list[int]]] = deque(maxlen=MAX_RECENT_POLLS)

    def update(self, snapshot: CoreSnapshot, started_s: float, finished_s: float) -> None:
        """Index `snapshot`, which was read between `started_s` and `finished_s`."""
        self._recent_polls.append((started_s, finished_s, snapshot.gnb_ids))
        if snapshot.ues != self.snapshot.ues:
            self.ue_since_s = update_first_seen(self.ue_since_s, snapshot.ues, finished_s)
            self.ues_by_ran_id, self._ues_by_imsi = {}, {}
            for ue in self.ue_since_s:
                self.ues_by_ran_id.setdefault(ue.ran_ue_id, []).append(ue)
        if snapshot.addresses != self.snapshot.addresses:
            self._address_since_s = update_first_seen(
                self._address_since_s, snapshot.addresses or (), finished_s
            )
            self._imsis_by_address, self.addresses_by_imsi = {}, {}
            for imsi_label, ip_label in self._address_since_s:
                self._imsis_by_address.setdefault(ip_label, []).append(imsi_label)
            for (imsi_label, ip_label), since_s in self._address_since_s.items():
                if len(self._imsis_by_address[ip_label]) == 1:
                    self.addresses_by_imsi.setdefault(imsi_label, []).append((ip_label, since_s))
        self._all_gnb_ids.update(snapshot.gnb_ids)
        self.snapshot = snapshot

    def find_cells(self, gnb: GnbSettings, *, is_only_source: bool) -> set[int] | UnresolvedReason:
        """Return the identities of the cells of `gnb` that serve a UE, or why they are not known."""
        gnb_ids, cells = self.snapshot.gnb_ids, {ue.cell_identity for ue in self.snapshot.ues} - {-1}
        if gnb.id is None and (len(self._all_gnb_ids) > 1 or not is_only_source):
            return UnresolvedReason.GNB_ID_REQUIRED
        match_count = _count_associations(gnb, gnb_ids)
        if match_count != 1:
            return UnresolvedReason.DUPLICATE_GNB_ID if match_count else UnresolvedReason.GNB_NOT_CONNECTED
        if len(gnb_ids) == 1:
            return cells
        if gnb.id_bits:
            return {cell for cell in cells if cell >> (NR_CELL_IDENTITY_BITS - gnb.id_bits) == gnb.id}
        # A cell identity starts with its gNB's ID, whose length the AMF does not report (TS 38.413, 9.3.1.7).
        shifts = range(NR_CELL_IDENTITY_BITS - MAX_GNB_ID_BITS, NR_CELL_IDENTITY_BITS - MIN_GNB_ID_BITS + 1)
        owners = {cell: {cell >> shift for shift in shifts}.intersection(gnb_ids) for cell in cells}
        if any(gnb.id in candidates and len(candidates) > 1 for candidates in owners.values()):
            return UnresolvedReason.GNB_ID_BITS_REQUIRED
        return {cell for cell in cells if gnb.id in owners[cell]}

    def has_listed_gnb_once(self, gnb: GnbSettings, start_s: float, end_s: float) -> bool:
        """Return whether a poll between `start_s` and `end_s` listed exactly one association of `gnb`."""
        return any(
            start_s <= started_s and finished_s <= end_s and _count_associations(gnb, gnb_ids) == 1
            for started_s, finished_s, gnb_ids in reversed(self._recent_polls)
        )

    def find_ue(self, label: str) -> AmfUe | UnresolvedReason:
        """Return the connected UE with the `imsi:` or `ip:` label, or why there is none."""
        label = normalize_label(label)
        if label.startswith("ip:"):
            if self.snapshot.addresses is None:
                return UnresolvedReason.SMF_UNAVAILABLE
            if len(imsi_labels := self._imsis_by_address.get(label, [""])) > 1:
                return UnresolvedReason.AMBIGUOUS_ADDRESS
            label = normalize_label(imsi_labels[0])
        if not self._ues_by_imsi:
            self._ues_by_imsi = {normalize_label(ue.imsi_label): ue for ue in self.ue_since_s}
        if (ue := self._ues_by_imsi.get(label)) is None:
            return UnresolvedReason.NOT_REGISTERED
        return UnresolvedReason.IDLE if ue.ran_ue_id < 0 else ue


def _count_associations(gnb: GnbSettings, gnb_ids: list[int]) -> int:
    return len(gnb_ids) if gnb.id is None else gnb_ids.count(gnb.id)
