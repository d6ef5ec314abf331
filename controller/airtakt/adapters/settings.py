"""Settings of a telemetry source, from the daemon's config file or the command line."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from airtakt.core.inventory import MAX_NAME_LENGTH, check_name
from airtakt.core.telemetry import Direction
from airtakt.wire.address import Address

STDIN = "-"
DEFAULT_PORTS = {"ws": 8001, "wss": 443, "udp": 55555, "stamp": 862}
AMARISOFT_PORT = 9001
MAX_REFLECTORS = 500
MAX_PROBE_RATE_HZ = 20_000

Format: TypeAlias = Literal["csv", "outages", "irtt", "ping", "srsran", "oai", "amarisoft", "scope"]
TimeUnit: TypeAlias = Literal["s", "ms", "us", "ns"]
ColumnField: TypeAlias = Literal[
    "sent", "received", "delay", "sequence", "lost", "device", "direction", "start", "end", "duration"
]


class SourceSettings(BaseModel):
    """The location of one source and the options for parsing it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    location: Annotated[str, Field(min_length=1)]
    """A file, `ws://HOST:PORT` to connect to, `udp://HOST:PORT` to listen on, `stamp://HOST:PORT` to probe,
    or `-` for standard input."""
    name: str = ""
    """The source's name in bindings and metrics. Empty: derived from `location`."""
    format: Format | None = None
    """None: detected from the content."""
    follow: bool = False
    """Read a file continuously as it is appended to or rewritten."""
    open_to_network: bool = False
    """Allow a UDP listener on a non-loopback address. Datagrams are not authenticated."""
    password_file: Path | None = None
    """A file with the password of an Amarisoft gNB's remote API."""
    cell: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Cell ID for reports that contain none."""
    device: str = ""
    """Device name for packet records that contain none. Empty: the file name."""
    direction: Literal["uplink", "downlink", "round-trip"] | None = None
    columns: dict[ColumnField, str] = {}
    """The CSV column of each field, by name or 1-based number. An empty string disables the field."""
    lost_values: tuple[str, ...] = ()
    """Further values of a CSV's status or delay column that mean a lost packet."""
    observed_from: datetime | None = None
    observed_until: datetime | None = None
    """The time that an outage log covers, in UTC if it has no zone. None: as far as its outages reach."""
    time_unit: TimeUnit | None = None
    delay_unit: TimeUnit | None = None
    period_s: Annotated[float, Field(ge=1e-6, le=86_400)] | None = None
    """Packet interval, for records without timestamps."""
    lateness_s: Annotated[float, Field(ge=0, le=3_600)] = 1.0
    """Maximum time by which a live packet record may trail the records of packets sent later.

    For a probe, the time after which a packet without a reply is lost.
    """
    targets: dict[str, str] = {}
    """Further reflectors of a probe: HOST:PORT by device name."""
    packet_bytes: Annotated[int, Field(ge=44, le=9_000)] = 44
    """The UDP payload size of a probe's packets."""
    dscp: Annotated[int, Field(ge=0, le=63)] = 0

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        for field_name, name in (("name", self.name), ("device", self.device)):
            if name:
                check_name(field_name, name)
        if self.password_file and not (self.format == "amarisoft" and self.scheme):
            raise ValueError("password_file applies only to a ws:// source of format amarisoft; omit it")
        if self.scheme == "stamp":
            return self._validate_probe()
        if probe_keys := self.model_fields_set & {"targets", "packet_bytes", "dscp"}:
            raise ValueError(f"{min(probe_keys)} applies only to a stamp:// source; omit it")
        if not self.scheme:
            return self
        if self.scheme not in DEFAULT_PORTS:
            raise ValueError(
                f"location starts with {self.scheme}://; use a file, ws://, wss://, udp:// or stamp://"
            )
        if self.format not in (None, "srsran") and (self.format != "amarisoft" or self.scheme == "udp"):
            raise ValueError(f"{self.scheme}:// carries srsRAN metrics, not {self.format}; omit format")
        if not self.address.is_loopback and self.scheme == "udp" and not self.open_to_network:
            raise ValueError(
                f"location={self.location} accepts unauthenticated remote datagrams; listen on 127.0.0.1, "
                "or set open_to_network"
            )
        return self

    def _validate_probe(self) -> Self:
        if bool(urlsplit(self.location).hostname) != bool(self.device) or not self.reflectors:
            raise ValueError("a probe needs stamp://HOST:PORT with its device, or stamp:// with targets")
        for name, address in self.reflectors.items():
            check_name("a target's device", name)
            if not address.port:
                raise ValueError(f"the reflector of {name!r} has port 0; use its UDP port, such as 862")
        if self.device in self.targets or self.format or self.follow:
            raise ValueError("a probe takes each device once, and neither format nor follow; omit them")
        if not self.period_s or self.period_s < 1e-3:
            raise ValueError("a probe needs a period of at least 1 ms; set one, such as 10 ms")
        if not 0.01 <= self.lateness_s <= 60:
            raise ValueError(f"lateness_s={self.lateness_s} is a probe's reply timeout; use 0.01 to 60 s")
        if len(self.reflectors) > min(MAX_REFLECTORS, MAX_PROBE_RATE_HZ * self.period_s):
            raise ValueError(
                f"a probe is limited to {MAX_REFLECTORS} devices and {MAX_PROBE_RATE_HZ:,} packets per "
                "second; increase the period, or run several feeds"
            )
        return self

    @property
    def reflectors(self) -> dict[str, Address]:
        """The reflector of each device of a probe."""
        targets = {name: Address.parse(address) for name, address in self.targets.items()}
        return ({self.device: self.address} if self.device else {}) | targets

    @property
    def scheme(self) -> str:
        """The lower-case URL scheme of `location`; empty for a file or standard input."""
        return self.location.partition("://")[0].lower() if "://" in self.location else ""

    @property
    def address(self) -> Address:
        """The host and port of a URL `location`."""
        url = urlsplit(self.location)
        default_port = AMARISOFT_PORT if self.format == "amarisoft" else DEFAULT_PORTS[self.scheme]
        return Address(url.hostname or "127.0.0.1", default_port if url.port is None else url.port)

    @property
    def is_live(self) -> bool:
        """Whether the input is a stream, as opposed to a file that is read once."""
        return bool(self.scheme) or self.follow or self.location == STDIN

    @property
    def display_name(self) -> str:
        """`name`, or a short form of `location` without any URL credentials."""
        if self.scheme == "stamp":  # Keeps source names unique with one probe per device.
            return self.name or f"stamp:{next(iter(self.reflectors))}"[:MAX_NAME_LENGTH]
        if self.scheme:
            return self.name or f"{self.scheme}://{self.address}"
        file_name = "stdin" if self.location == STDIN else Path(self.location).name
        if self.is_live and self.device:  # Keeps source names unique with one ping process per device.
            file_name += f":{self.device}"
        return self.name or "".join(filter(str.isprintable, file_name))[: MAX_NAME_LENGTH - 16]

    @property
    def device_name(self) -> str:
        """The label for packet records that contain no device name."""
        return self.device or self.name or Path(self.display_name.removesuffix(".gz")).stem

    def get_direction(self, default: Direction) -> Direction:
        """Return the configured direction, or `default` if there is none."""
        return Direction[self.direction.upper().replace("-", "_")] if self.direction else default

    def resolve_location(self, base_directory: Path) -> Self:
        """Return the settings with relative paths resolved against `base_directory`."""
        if self.password_file:
            return self.model_copy(update={"password_file": base_directory / self.password_file})
        if self.scheme or self.location == STDIN:
            return self
        return self.model_copy(update={"location": str(base_directory / self.location)})
