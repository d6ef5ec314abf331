"""OCUDU's and srsRAN's YAML keys (`du_high_config_cli11_schema.cpp`, `du_high_config_validator.cpp`)."""

from collections.abc import Mapping
from io import StringIO
from typing import Any, TypeAlias

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from airtakt_twin.scenario.link_adaptation import OCUDU_OLLA_INCREMENT
from airtakt_twin.scenario.ran import DB_PER_CQI, PROFILES
from airtakt_twin.tuning.changes import MCS_TABLE_NAMES, ChangeSet, get_link_values

Sections: TypeAlias = dict[str, dict[str, Any]]
"""Keys by section of a `cell_cfg` or of a `cells` entry."""

CHANNELS = ("pusch", "pdsch")
"""By direction, like `_OLLA_KEYS`."""
TDD_SECTION, P0_KEY = "tdd_ul_dl_cfg", "p0_nominal_with_grant"
DEFAULT_P0_DBM = -76
_OLLA_KEYS = (
    ("olla_snr_inc_step", "olla_max_snr_offset", 1.0),
    ("olla_cqi_inc_step", "olla_max_cqi_offset", DB_PER_CQI),
)
"""The increment's key, the limit's key, and their unit in dB."""
_PLAIN_KEYS = {
    "min_mcs": "min_ue_mcs",
    "max_mcs": "max_ue_mcs",
    "max_rank": "max_rank",
    "target_bler": "olla_target_bler",
}


def format_settings(changes: ChangeSet) -> str:
    """Return a YAML fragment with `cell_cfg` and, if their PRB ranges change, one entry per cell."""
    document: dict[str, Any] = {}
    if common := build_common_sections(changes):
        document["cell_cfg"] = common
    if cell_sections := build_cell_sections(changes):
        document["cells"] = cells = CommentedSeq(cell_sections)
        for index, (label, sections) in enumerate(zip(changes.cell_labels, cell_sections, strict=True)):
            if cell_ids := changes.after.ran.cell_ids:
                cells[index] = {"pci": cell_ids[index]} | sections
            else:
                cells.yaml_set_comment_before_after_key(index, label, indent=2)
    yaml, text = YAML(), StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(document, text)
    return text.getvalue()


def list_notes(changes: ChangeSet) -> list[str]:
    """Return what applying the settings needs."""
    notes = ["OCUDU reads these keys at start: restart the gNB, which disconnects its devices."]
    if any(changes.get_link_changes(direction).get("mcs_table") == 3 for direction in range(2)):
        notes.append("A device without qam64lowse support gets qam64, which the twin does not model.")
    return notes


def build_common_sections(changes: ChangeSet) -> Sections:
    """Return the changed keys that are equal in all cells."""
    sections: Sections = {}
    for direction, channel in enumerate(CHANNELS):
        old_keys, new_keys = (
            _encode_link(get_link_values(scenario, direction), direction)
            for scenario in (changes.before, changes.after)
        )
        sections[channel] = {key: value for key, value in new_keys.items() if value != old_keys[key]}
    if changes.power_step_db:
        sections["pusch"][P0_KEY] = changes.p0_dbm
    if changes.has_new_tdd_pattern:
        pattern = changes.after.carrier.tdd_pattern
        sections[TDD_SECTION] = {
            "dl_ul_tx_period": len(pattern),
            "nof_dl_slots": pattern.count("D"),
            "nof_ul_slots": pattern.count("U"),
        }
    return {name: keys for name, keys in sections.items() if keys}


def build_cell_sections(changes: ChangeSet) -> list[Sections]:
    """Return each cell's PRB ranges, or an empty list if none changes."""
    return [
        {
            channel: dict(zip(("start_rb", "end_rb"), changes.get_ranges(direction)[1][cell], strict=True))
            for direction, channel in enumerate(CHANNELS)
        }
        for cell in range(changes.after.cells.size * changes.has_new_ranges)
    ]


def _encode_link(values: Mapping[str, Any], direction: int) -> dict[str, Any]:
    increment_key, limit_key, unit_db = _OLLA_KEYS[direction]
    increment = values["outer_loop_step_db"] / unit_db * values["target_bler"] / (1 - values["target_bler"])
    return {key: values[name] for name, key in _PLAIN_KEYS.items()} | {
        "mcs_table": MCS_TABLE_NAMES[values["mcs_table"]].lower(),
        increment_key: float(f"{increment:.3g}"),
        limit_key: round(values["outer_loop_limit_db"] / unit_db, 1),
    }


def decode_link(keys: Mapping[str, Any], direction: int) -> dict[str, Any]:
    """Return the `LinkSettings` fields in which a `pusch` or `pdsch` section departs from the defaults.

    Raises `TypeError` or `ValueError` for a value of the wrong type.
    """
    increment_key, limit_key, unit_db = _OLLA_KEYS[direction]
    values = {name: keys[key] for name, key in _PLAIN_KEYS.items() if key in keys}
    if "max_rank" in values:
        values["max_rank"] = min(values["max_rank"], 2)
    if "mcs_table" in keys:
        tables = {name.lower(): table for table, name in MCS_TABLE_NAMES.items()}
        if (table := tables.get(str(keys["mcs_table"]).lower())) is None:
            raise ValueError(f"mcs_table is {keys['mcs_table']!r}, not one of {', '.join(tables)}")
        values["mcs_table"] = table
    if limit_key in keys:
        values["outer_loop_limit_db"] = float(keys[limit_key]) * unit_db
    target_bler = float(values.get("target_bler") or PROFILES["ocudu"].defaults[direction].target_bler or 0)
    increment = float(keys.get(increment_key, OCUDU_OLLA_INCREMENT))
    if increment != min(OCUDU_OLLA_INCREMENT, target_bler):
        values["outer_loop_step_db"] = increment * unit_db * (1 - target_bler) / target_bler
    defaults = {"min_mcs": 0, "max_mcs": 28} | PROFILES["ocudu"].defaults[direction].model_dump(
        exclude_none=True
    )
    return {name: value for name, value in values.items() if value != defaults.get(name)}
