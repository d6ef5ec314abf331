"""HOST:PORT addresses of clients and listeners."""

import re
from ipaddress import ip_address
from typing import NamedTuple, Self

from airtakt.core.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:50551"
DEFAULT_SITE = "default"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse HOST:PORT, with an IPv6 host in brackets. Raises `InputError`."""
        match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", text, re.ASCII)
        if not match or int(match[2]) >= 2**16:
            raise InputError(f"the address {text!r} is not HOST:PORT; use a form such as 127.0.0.1:50551")
        return cls(match[1].strip("[]"), int(match[2]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
