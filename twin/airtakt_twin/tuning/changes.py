"""The settings that differ between two configurations of one scenario, independent of any vendor."""

from dataclasses import dataclass
from typing import Any

from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.scenario.ran import DIRECTION_NAMES, PROFILES, PrbRange

MCS_TABLE_NAMES = {1: "qam64", 2: "qam256", 3: "qam64LowSE"}
"""As in TS 38.331."""
_LABELS = {
    "mcs_table": "MCS table",
    "min_mcs": "Minimum MCS",
    "max_mcs": "Maximum MCS",
    "max_rank": "Maximum rank",
    "target_bler": "BLER target",
    "outer_loop_step_db": "OLLA step after an error, dB",
    "outer_loop_limit_db": "OLLA offset limit, dB",
    "urllc_mcs_table": "MCS table of URLLC devices",
    "urllc_max_mcs": "Maximum MCS of URLLC devices",
}


@dataclass(frozen=True)
class ChangeSet:
    before: Scenario
    after: Scenario

    @property
    def power_step_db(self) -> int:
        return (self.after.ran.uplink.power_offset_db or 0) - (self.before.ran.uplink.power_offset_db or 0)

    @property
    def p0_dbm(self) -> int:
        """The new uplink power target per 180 kHz, as the even number that TS 38.331 requires."""
        target_dbm = 2 * round(self.after.phy.p0_dbm / 2) + (self.after.ran.uplink.power_offset_db or 0)
        return min(target_dbm, 24)

    @property
    def has_new_tdd_pattern(self) -> bool:
        return self.after.carrier.tdd_pattern != self.before.carrier.tdd_pattern

    @property
    def has_new_ranges(self) -> bool:
        return any(
            _get_ranges(self.before, direction) != self.get_ranges(direction) for direction in range(2)
        )

    @property
    def has_urllc_bandwidth_part(self) -> bool:
        return any(
            key.startswith("urllc_")
            for link in self.after.ran.directions
            for key in link.model_dump(exclude_none=True)
        )

    @property
    def cell_labels(self) -> list[str]:
        cell_ids = self.after.ran.cell_ids
        return [f"PCI {cell_id}" for cell_id in cell_ids] or [
            f"cell {n}" for n in range(self.after.cells.size)
        ]

    def get_ranges(self, direction: int) -> list[tuple[PrbRange, ...]]:
        """Return each cell's new PRB range for URLLC, then each cell's for all other traffic."""
        return _get_ranges(self.after, direction)

    def get_link_changes(self, direction: int) -> dict[str, Any]:
        """Return the new effective values of the changed link adaptation, by `LinkSettings` field."""
        old_values = get_link_values(self.before, direction)
        new_values = get_link_values(self.after, direction)
        return {key: value for key, value in new_values.items() if value != old_values.get(key)}

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and one text row per changed setting."""
        rows = []
        for direction, name in enumerate(DIRECTION_NAMES):
            old_values = get_link_values(self.before, direction)
            for key, value in self.get_link_changes(direction).items():
                old_value = old_values.get(key, old_values[key.removeprefix("urllc_")])
                texts = [
                    MCS_TABLE_NAMES[v] if key.endswith("table") else f"{v:.3g}" for v in (old_value, value)
                ]
                rows.append([_LABELS[key], name, *texts])
        if step_db := self.power_step_db:
            rows.append(["Power target P0, dBm", "uplink", str(self.p0_dbm - step_db), str(self.p0_dbm)])
        if self.has_new_tdd_pattern:
            rows.append(
                ["TDD pattern", "both", self.before.carrier.tdd_pattern, self.after.carrier.tdd_pattern]
            )
        for cell, label in enumerate(self.cell_labels):
            uplink, downlink = (
                [format_cell_ranges(scenario, direction, cell) for scenario in (self.before, self.after)]
                for direction in range(2)
            )
            by_direction = (
                {"both": uplink} if uplink == downlink else {"uplink": uplink, "downlink": downlink}
            )
            rows += [
                [f"PRBs of {label}", name, old, new]
                for name, (old, new) in by_direction.items()
                if old != new
            ]
        return ["Setting", "Direction", "Before", "After"], rows


def get_link_values(scenario: Scenario, direction: int) -> dict[str, Any]:
    """Return the effective link adaptation settings that the gNB offers. URLLC's appear only if set."""
    adaptation = resolve_link_adaptation(scenario, direction, urllc=False)
    offered, link = (
        PROFILES[scenario.ran.profile].offered_settings[direction],
        scenario.ran.directions[direction],
    )
    values = {
        key: getattr(link if key.startswith("urllc_") else adaptation, key)
        for key in _LABELS
        if key in offered
    }
    return {key: value for key, value in values.items() if value is not None}


def format_cell_ranges(scenario: Scenario, direction: int, cell: int) -> str:
    """Return the first and the last PRB that `cell` uses, and those of URLLC if they differ."""
    urllc, other = (f"{ranges[cell][0]}-{ranges[cell][1] - 1}" for ranges in _get_ranges(scenario, direction))
    return other if urllc == other else f"{other}, URLLC {urllc}"


def _get_ranges(scenario: Scenario, direction: int) -> list[tuple[PrbRange, ...]]:
    return scenario.ran.get_prb_ranges(direction, scenario.carrier, scenario.cells.size)
