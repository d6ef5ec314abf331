"""The labels that identify a UE: `rnti:` for one connection, `imsi:` and `ip:` across connections."""

from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address

RNTI_PREFIX = "rnti:"
STABLE_PREFIXES = ("imsi:", "ip:")


def is_rnti_label(label: str) -> bool:
    """Return whether `label` identifies a single connection to a cell."""
    return label[: len(RNTI_PREFIX)].lower() == RNTI_PREFIX


def parse_rnti(label: str) -> int:
    """Return the RNTI of an `rnti:CELL:0xRNTI` label, or -1 for any other label."""
    try:
        return int(label.rpartition(":")[2], 16) if is_rnti_label(label) else -1
    except ValueError:
        return -1


def is_stable_label(label: str) -> bool:
    """Return whether `label` identifies a subscriber, by IMSI or IP address."""
    return normalize_label(label).startswith(STABLE_PREFIXES)


@lru_cache(2**14)
def normalize_label(label: str) -> str:
    """Return the form in which labels are compared. Labels of other kinds are returned unchanged.

    An IMSI may be written as a SUPI (`imsi-NUMBER`) or without leading zeros. An IPv6 address stands for
    its /64 prefix, which is what the core assigns to a UE.
    """
    lowercase = label.lower()
    if lowercase.startswith(("imsi:", "imsi-")):
        digits = lowercase.removeprefix("imsi:").removeprefix("imsi-").strip()
        return f"imsi:{digits.lstrip('0')}" if digits.isdecimal() else label
    if lowercase.startswith("ip:"):
        with suppress(ValueError):
            address = ip_address(lowercase[3:].strip())
            return f"ip:{address if address.version == 4 else type(address)(int(address) >> 64 << 64)}"
    return lowercase if lowercase.startswith(RNTI_PREFIX) else label
