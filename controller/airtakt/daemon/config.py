"""The daemon's settings. Precedence: command line, `AIRTAKT__TABLE__KEY` variables, TOML file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from platformdirs.unix import Unix
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from airtakt.config.toml import read_toml
from airtakt.config.validation import format_key_path, format_validation_error
from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, check_name
from airtakt.core.sensors.classes import SensorClass
from airtakt.daemon.security.permissions import Permission
from airtakt.policy.rules import Rules
from airtakt.wire.address import DEFAULT_ADDRESS, DEFAULT_SITE, Address

ENV_PREFIX = "AIRTAKT__"

Model = TypeVar("Model", bound=BaseModel)


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".", os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def _resolve_policy_path(spec: str, info: ValidationInfo) -> str:
    return str(_resolve_path(Path(spec), info)) if spec.endswith((".onnx", ".py")) else spec


def _validate_name(name: str) -> str:
    check_name("the name", name)
    return name


def _normalize_address(text: str) -> str:
    return str(Address.parse(text))


def _normalize_role(device: Any) -> Any:
    return (
        device | {"role": str(device["role"]).lower()}
        if isinstance(device, dict) and "role" in device
        else device
    )


def _get_default_state_dir() -> Path:
    return Unix("airtakt").user_state_path  # The XDG location on every platform.


ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
Name = Annotated[str, AfterValidator(_validate_name)]
HostPort = Annotated[str, AfterValidator(_normalize_address)]
PolicySpec = Annotated[str, AfterValidator(_resolve_policy_path)]
Seconds = Annotated[float, Field(ge=0.01, le=1e7)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class TlsSettings(Settings):
    certificate: ConfigPath
    key: ConfigPath
    client_ca: ConfigPath | None = None
    """If set, every client must present a certificate signed by this CA."""


class Listener(Settings):
    listen: HostPort = DEFAULT_ADDRESS
    tls: TlsSettings | None = None
    open_to_network: bool = False
    """Allow a non-loopback address without TLS or without authentication."""

    @property
    def address(self) -> Address:
        return Address.parse(self.listen)


class MetricsListener(Listener):
    listen: HostPort = "127.0.0.1:9551"
    authenticate: bool = True
    """If `clients` is set, a scrape requires the `read` permission and returns only that client's sites."""
    max_devices: Count = 200
    """Maximum number of URLLC devices, of learners and of unbound labels per site with their own series."""
    subscriber_labels: bool = False
    """Export the radio series of unbound `imsi:` and `ip:` labels."""


class ClientSettings(Settings):
    name: Name
    rights: tuple[Permission, ...]
    sites: tuple[Name, ...] | None = None
    """None: every site."""
    token_file: ConfigPath | None = None
    token_env: str = ""
    certificate_name: str = ""
    """A subject alternative name or the common name of the client's certificate."""

    @model_validator(mode="after")
    def _check_single_credential(self) -> Self:
        if sum(map(bool, (self.token_file, self.token_env, self.certificate_name))) != 1:
            raise InputError("set exactly one of token_file, token_env and certificate_name")
        return self


class Limits(Settings):
    rows: Count = 1_000_000
    """Maximum per batch."""
    devices: Count = 100_000
    """Maximum per site."""
    sites: Count = 256
    streams: Count = 1_024


class RecordingSettings(Settings):
    path: ConfigPath
    max_bytes: Annotated[int, Field(ge=1)] = 2**30


class Inventory(Settings):
    devices: tuple[Annotated[Device, BeforeValidator(_normalize_role)], ...] = ()
    sensor_classes: tuple[SensorClass, ...] = ()


class SiteSettings(Inventory):
    policy: PolicySpec = "default"
    shadow_policy: PolicySpec = ""
    rules: Rules = Rules()
    stale_after_s: Seconds = 30.0
    availability_window_s: Seconds = 300.0
    recording: RecordingSettings | None = None
    sources: tuple[dict[str, Any], ...] = ()
    """Validated by the adapters, which the daemon does not import."""
    core: dict[str, Any] | None = None
    """Also validated by the adapters."""


class Config(Settings):
    state_dir: ConfigPath = Field(default_factory=_get_default_state_dir)
    checkpoint_period_s: Seconds = 5.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    sites_on_first_use: bool | None = None
    """None: enabled if `sites` is empty and gRPC listens on loopback."""
    grpc: Listener = Listener()
    metrics: MetricsListener = MetricsListener()
    clients: tuple[ClientSettings, ...] = ()
    anonymous_rights: tuple[Permission, ...] = (Permission.READ, Permission.REPORT)
    """The permissions of a gRPC caller without the admin token. Unused if `clients` is set."""
    limits: Limits = Limits()
    sites: dict[Name, SiteSettings] = {}

    @property
    def creates_sites(self) -> bool:
        if self.sites_on_first_use is None:
            return not self.sites and self.grpc.address.is_loopback
        return self.sites_on_first_use

    @model_validator(mode="after")
    def _check_security_and_limits(self) -> Self:
        for table, listener, authenticates in (
            ("grpc", self.grpc, bool(self.clients)),
            ("metrics", self.metrics, bool(self.clients) and self.metrics.authenticate),
        ):
            if not (
                listener.address.is_loopback or listener.open_to_network or (listener.tls and authenticates)
            ):
                raise InputError(
                    f"{table}.listen is {listener.listen}, a non-loopback address without TLS and "
                    f"authentication; add [{table}.tls] and [[clients]], "
                    f"or set {table}.open_to_network = true"
                )
        verifies_certificates = any(
            listener.tls and listener.tls.client_ca for listener in (self.grpc, self.metrics)
        )
        for client in self.clients:
            if client.certificate_name and not verifies_certificates:
                raise InputError(
                    f"client {client.name!r} has a certificate_name; also set grpc.tls.client_ca"
                )
            unknown_sites = set(client.sites or ()).difference(self.sites or [DEFAULT_SITE])
            if unknown_sites and not self.creates_sites:
                raise InputError(
                    f"client {client.name!r} references unknown site {min(unknown_sites)!r}; "
                    "check its spelling, or add it to [sites]"
                )
        if len(self.sites) > self.limits.sites:
            raise InputError(
                f"site count {len(self.sites)} exceeds limits.sites={self.limits.sites}; increase it"
            )
        return self


def load_config(path: Path | None, overrides: Mapping[tuple[str, ...], str] | None = None) -> Config:
    """Load the TOML file at `path`, if any, then apply environment variables and `overrides`.

    `overrides` maps key paths to values. Raises `InputError` or `OSError`.
    """
    values = read_toml(path) if path else {}
    environment_overrides = {
        tuple(name.removeprefix(ENV_PREFIX).split("__")): value
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX)
    }
    for keys, value in [*environment_overrides.items(), *(overrides or {}).items()]:
        _apply_override(values, keys, value)
    return validate_settings(Config, values, path)


def validate_settings(
    model: type[Model], values: object, path: Path | None, key_prefix: Sequence[str | int] = ()
) -> Model:
    """Validate `values`, found at `key_prefix` in the file at `path`. Raises `InputError`.

    Relative paths are resolved against the directory of `path`.
    """
    try:
        return model.model_validate(values, context=path.absolute().parent if path else None)
    except ValidationError as error:
        message = format_validation_error(error, format_key=lambda key: format_key_path((*key_prefix, *key)))
        raise InputError(f"{path or 'settings'}: {message}") from None


def _apply_override(values: dict[str, Any], keys: Sequence[str], value: str) -> None:
    """Set `value` at `keys`. Existing keys match case-insensitively, as variable names are upper case."""
    table: Any = values
    for depth, requested_key in enumerate(keys, 1):
        if not isinstance(table, dict):
            raise InputError(f"cannot set {'.'.join(keys).lower()}: {keys[depth - 2].lower()} is not a table")
        key = next((key for key in table if key.lower() == requested_key.lower()), requested_key.lower())
        if depth == len(keys):
            table[key] = value
        table = table.setdefault(key, {})
