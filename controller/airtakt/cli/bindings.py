"""Parses the NAME=LABEL arguments of `devices` and `init`."""

import re
from ipaddress import ip_address

from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding
from airtakt.core.labels import normalize_label


def parse_binding(pair: str, option: str, source: str = "") -> tuple[str, Binding]:
    """Return the device name and binding in `pair`. Raises an `InputError` that names `option`."""
    name, separator, label = pair.rpartition("=")
    if not separator:
        raise InputError(f"{option} is {pair!r}; use NAME=LABEL, such as robot-1=rnti:1:0x4601")
    kind, _, value = normalize_label(label).partition(":")
    if kind.lower() == "imsi" and not re.fullmatch(r"\d{1,15}", value):
        raise InputError(f"{option} has the label {label!r}; use up to 15 digits, as in imsi:001010000000001")
    if kind.lower() == "ip":
        try:
            ip_address(value)
        except ValueError:
            raise InputError(
                f"{option} has the label {label!r}; use one address, as in ip:10.45.0.2"
            ) from None
    return name, Binding(label=label, source=source)
