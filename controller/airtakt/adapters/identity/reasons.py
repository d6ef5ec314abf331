"""The reasons for which a device or a reported UE is not identified."""

from enum import StrEnum, auto


class UnresolvedReason(StrEnum):
    """The values are used as metric labels."""

    AMF_UNAVAILABLE = auto()
    SMF_UNAVAILABLE = auto()
    NOT_REGISTERED = auto()
    IDLE = auto()
    AMBIGUOUS_ADDRESS = auto()
    AMBIGUOUS_CONNECTION = auto()
    GNB_ID_REQUIRED = auto()
    GNB_ID_BITS_REQUIRED = auto()
    GNB_NOT_CONNECTED = auto()
    DUPLICATE_GNB_ID = auto()
    NO_NGAP_ID = auto()
    NOT_IN_LOG = auto()
    UNKNOWN_CONNECTION = auto()
    CONFIRMING = auto()
    LATE_REPORT = auto()
    NOT_REPORTED = auto()


REASON_TEXTS = {
    UnresolvedReason.AMF_UNAVAILABLE: "the AMF could not be polled",
    UnresolvedReason.SMF_UNAVAILABLE: "ip: bindings need core.smf, which is not set or could not be polled",
    UnresolvedReason.NOT_REGISTERED: "the core has no subscriber with this IMSI or address",
    UnresolvedReason.IDLE: "the UE is idle, so it has no radio link",
    UnresolvedReason.AMBIGUOUS_ADDRESS: "several subscribers have this address; bind the device by IMSI",
    UnresolvedReason.AMBIGUOUS_CONNECTION: "several UEs have the same NGAP ID or RNTI",
    UnresolvedReason.GNB_ID_REQUIRED: "there are several gNBs; set core.gnbs.SOURCE.id",
    UnresolvedReason.GNB_ID_BITS_REQUIRED: "a cell matches several gNB IDs; set core.gnbs.SOURCE.id_bits",
    UnresolvedReason.GNB_NOT_CONNECTED: "the AMF does not list the source's gNB",
    UnresolvedReason.DUPLICATE_GNB_ID: "the AMF lists several gNBs with the same ID",
    UnresolvedReason.NO_NGAP_ID: "the reports have no NGAP ID; for OCUDU, set core.gnbs.SOURCE.log",
    UnresolvedReason.NOT_IN_LOG: "the gNB's log has no NGAP ID for the RNTI",
    UnresolvedReason.UNKNOWN_CONNECTION: "the AMF has no UE with the connection's NGAP ID",
    UnresolvedReason.CONFIRMING: "the connection is new and is being confirmed",
    UnresolvedReason.LATE_REPORT: "the reports are not live",
    UnresolvedReason.NOT_REPORTED: "the UE is connected, but no source reports it",
}
