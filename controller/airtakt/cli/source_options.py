"""Options shared by `feed` and `inspect`: the source format and the properties of its devices."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Requirement, Role

if TYPE_CHECKING:
    from airtakt.adapters.settings import SourceSettings

CAPTURE_OPTIONS = frozenset(
    {"--delay-bound", "--survival-time", "--period", "--role", "--sensor-class", "--device", "--direction"}
    | {"--cell", "--format", "--column", "--time-unit", "--delay-unit"}
    | {"--lost-value", "--observed-from", "--observed-until"}
    | {"--name", "--follow", "--lateness", "--open-to-network", "--batch-size"}
)
"""Invalid for a recording or a scenario, which defines its own devices and sources."""

_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "\u00b5s": 1e6, "ns": 1e9}
_SECONDS_PER_UNIT = {"m": 60, "min": 60, "h": 3_600, "d": 86_400}


def parse_duration_s(text: str) -> float:
    """Parse a duration such as `20ms` into seconds. Raises `typer.BadParameter` if the unit is missing."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) *(.?s|min|[mhd])?", text.strip().lower())
    if not match or not (match[2] in _UNITS_PER_SECOND | _SECONDS_PER_UNIT or float(match[1]) == 0):
        raise typer.BadParameter(
            f"{text!r} is not a duration with a unit; use a value such as 250us, 20ms, 0.5s, 30min or 8h"
        )
    return float(match[1]) * _SECONDS_PER_UNIT.get(match[2], 1) / _UNITS_PER_SECOND.get(match[2], 1)


def _make_duration_option(flag: str, help_text: str) -> Any:
    return typer.Option(flag, parser=parse_duration_s, metavar="DURATION", help=help_text)


FormatName = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="csv|outages|irtt|ping|srsran|oai|amarisoft|scope",
        help="[default: detected from the content]",
    ),
]
DeviceName = Annotated[
    str,
    typer.Option(
        "--device", metavar="NAME", help="The packets' device, if no column has it.  [default: the file name]"
    ),
]
DirectionName = Annotated[
    str | None,
    typer.Option(
        "--direction",
        metavar="uplink|downlink|round-trip",
        help="The packets' direction, if no column has it.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="The CSV column for sent, received, delay, sequence, lost, device or direction; in an outage "
        "log, for start, end or duration. Repeatable.",
    ),
]
LostValues = Annotated[
    list[str] | None,
    typer.Option("--lost-value", metavar="TEXT", help="A CSV status or delay that means a loss. Repeatable."),
]
ObservedFrom = Annotated[
    str | None,
    typer.Option(
        "--observed-from", metavar="TIME", help="The start of an outage log, such as 2025-06-14T06:00."
    ),
]
ObservedUntil = Annotated[
    str | None, typer.Option("--observed-until", metavar="TIME", help="The end of an outage log.")
]
TimeUnit = Annotated[
    str | None,
    typer.Option("--time-unit", metavar="s|ms|us|ns", help="Unit of CSV timestamps, if not detected."),
]
DelayUnit = Annotated[
    str | None,
    typer.Option("--delay-unit", metavar="s|ms|us|ns", help="Unit of CSV delays, if not detected."),
]
Cell = Annotated[int | None, typer.Option("--cell", help="The cell ID, for OpenAirInterface and SCOPE.")]
DelayBound = Annotated[
    float | None,
    _make_duration_option("--delay-bound", "The packet deadline, such as 20ms. Implies --role urllc."),
]
SurvivalTime = Annotated[
    float | None,
    _make_duration_option("--survival-time", "The longest outage without downtime.  [default: 0]"),
]
Period = Annotated[
    float | None,
    _make_duration_option("--period", "The packet period. A longer interval without packets is an outage."),
]
Lateness = Annotated[
    float | None,
    _make_duration_option(
        "--lateness", "The maximum reordering delay of live packet records.  [default: 1s]"
    ),
]
DeviceRole = Annotated[
    Role | None, typer.Option("--role", case_sensitive=False, help="The role of the source's devices.")
]


def build_source_settings(columns: list[str] | None, **options: object) -> "SourceSettings":
    """Validate the options that are not None. Raises an `InputError` that names the invalid option."""
    from pydantic import ValidationError

    from airtakt.adapters.settings import SourceSettings
    from airtakt.config.validation import format_validation_error

    if invalid_pair := next((pair for pair in columns or () if "=" not in pair), None):
        raise InputError(f"--column is {invalid_pair!r}; use FIELD=NAME, such as sent=tx_time")
    column_names = {
        field.strip().lower(): name for field, _, name in (pair.partition("=") for pair in columns or ())
    }
    values = {key: value for key, value in options.items() if value is not None}
    try:
        return SourceSettings.model_validate(values | {"columns": column_names})
    except ValidationError as error:
        raise InputError(format_validation_error(error, format_key=_format_option, max_errors=1)) from None


def _format_option(key_path: Sequence[str | int]) -> str:
    """Return the option that sets a `SourceSettings` key."""
    if not key_path:
        return ""
    key = str(key_path[0])
    return "--" + (key[:-1] if key in ("columns", "lost_values") else key.removesuffix("_s")).replace(
        "_", "-"
    )


def build_device_template(
    role: Role | None,
    delay_bound_s: float | None,
    survival_time_s: float | None,
    period_s: float | None,
    sensor_class: str = "",
) -> Device | None:
    """Return the template for the source's devices, or None if no option describes them.

    Raises `InputError` if the options imply a URLLC device but `delay_bound_s` is None.
    """
    if delay_bound_s is None:
        if role == Role.URLLC or survival_time_s is not None:
            raise InputError("availability needs a delay bound; set one, such as --delay-bound 20ms")
        role = role or (Role.SENSOR if sensor_class else None)
        return Device(name="each device", role=role, sensor_class=sensor_class) if role else None
    requirement = Requirement(
        delay_bound_s=delay_bound_s, survival_time_s=survival_time_s or 0.0, period_s=period_s
    )
    return Device(
        name="each device", role=role or Role.URLLC, requirement=requirement, sensor_class=sensor_class
    )
