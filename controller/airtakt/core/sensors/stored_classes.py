"""The stored text form of a `SensorClass`, which identifies the state that belongs to the class.

The format is `SensorClass(key=value, ...)` with Python literals. An enum value may be wrapped, as in
`<Rule.PAPER: 'paper'>`.
"""

import re
from ast import literal_eval

from airtakt.core.sensors.classes import SensorClass

STORED_CLASS_FIELDS = {
    "name": "name",
    "rule": "rule",
    "objective": "objective",
    "estimator": "estimator",
    "bandwidth_hz": "bandwidth_hz",
    "packet_bits": "packet_bits",
    "noise_dbm_per_hz": "noise_dbm_per_hz",
    "max_power_w": "max_power_w",
    "queue_limit_s": "queue_limit_s",
    "violation_probability": "violation_probability",
    "age_exponent": "age_exponent",
    "age_cost_limit": "age_cost_limit",
    "v_per_mw": "v_per_mw",
}
"""Stored key -> `SensorClass` attribute. The keys are part of the state format and must not change."""

_FIELD_PATTERN = re.compile(r"""(\w+)=(?:<[\w.]+: )?('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,)]+)""")


def serialize_sensor_class(spec: SensorClass) -> str:
    """Return the stored text form of `spec`."""
    items = []
    for key, attribute in STORED_CLASS_FIELDS.items():
        value = getattr(spec, attribute)
        items.append(f"{key}={repr(str(value)) if isinstance(value, str) else value}")
    return f"SensorClass({', '.join(items)})"


def parse_sensor_class(text: str) -> SensorClass:
    """Parse the stored text form by key. Missing keys take their defaults; unknown keys are ignored."""
    return SensorClass(
        **{
            STORED_CLASS_FIELDS[key]: literal_eval(literal)
            for key, literal in _FIELD_PATTERN.findall(text)
            if key in STORED_CLASS_FIELDS
        }
    )
