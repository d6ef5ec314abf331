"""Candidate configurations of a gNB, and the moves of the local search between them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

from airtakt.core.errors import InputError
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.scenario.ran import DIRECTION_NAMES, PROFILES, LinkSettings, ProfileName
from airtakt_twin.tuning.frequency_plans import FrequencyPlan

TDD_PATTERN_KEY = "carrier.tdd_pattern"
TDD_PATTERNS = ("DDDSU", "DDSUU", "DSUUU", "DDDDDDSUUU", "DDDDSUUUUU")
"""Their periods are valid at every subcarrier spacing (TS 38.213, 11.1)."""

_LADDERS: dict[str, tuple[float, ...]] = {
    "target_bler": (0.0001, 0.001, 0.01, 0.1),
    "outer_loop_limit_db": (10, 20),
    "mcs_table": (3, 1, 2),
    "max_mcs": (4, 9, 14, 20, 28),
    "min_mcs": (0, 4, 9, 14),
    "max_rank": (1, 2),
    "power_offset_db": (-12, -6, 0, 6, 12),
    "urllc_mcs_table": (3,),
    "urllc_max_mcs": (3, 6, 12, 28),
}
"""The values of each setting. A move goes to an adjacent one."""
STARTING_POINTS: dict[ProfileName, tuple[dict[str, float], ...]] = {
    "generic": ({"urllc_mcs_table": 3, "urllc_max_mcs": 6},),
    "ocudu": (
        {"target_bler": 0.001, "outer_loop_limit_db": 20},
        {"target_bler": 0.001, "outer_loop_limit_db": 20, "mcs_table": 1, "max_rank": 1},
    ),
    "oai": ({"target_bler": 0.01, "min_mcs": 4}, {"target_bler": 0.01, "min_mcs": 9, "max_rank": 1}),
    "amarisoft": (
        {"target_bler": 0.01, "outer_loop_limit_db": 20},
        {"urllc_mcs_table": 3, "urllc_max_mcs": 12, "outer_loop_limit_db": 20},
    ),
}
"""Link adaptation that is screened with every frequency plan, in addition to the present one."""


@dataclass(frozen=True, slots=True)
class Configuration:
    links: tuple[LinkSettings, LinkSettings]
    """Uplink, then downlink."""
    tdd_pattern: str

    @classmethod
    def from_scenario(cls, scenario: Scenario) -> Self:
        """Return the present configuration of `scenario`."""
        uplink, downlink = (_update_link(link, {}) for link in scenario.ran.directions)
        return cls((uplink, downlink), scenario.carrier.tdd_pattern)

    def apply_to(self, scenario: Scenario) -> Scenario:
        """Return `scenario` with this configuration. Raises `InputError` if its gNB cannot have it."""
        links = {
            f"ran.{name}": link.model_dump() for name, link in zip(DIRECTION_NAMES, self.links, strict=True)
        }
        return scenario.apply_overrides(links | {TDD_PATTERN_KEY: self.tdd_pattern})


class SearchSpace:
    """The configurations that the gNB of `scenario` offers. The dotted `fixed_keys` keep their values."""

    def __init__(
        self, scenario: Scenario, plans: Sequence[FrequencyPlan], fixed_keys: Collection[str]
    ) -> None:
        self.present = Configuration.from_scenario(scenario)
        self._scenario, self._plans = scenario, plans
        self._profile = PROFILES[scenario.ran.profile]
        self._free_keys = [
            {key for key in offered if not _is_fixed(f"ran.{name}.{key}", fixed_keys)}
            for name, offered in zip(DIRECTION_NAMES, self._profile.offered_settings, strict=True)
        ]
        has_free_pattern = self.present.tdd_pattern and not _is_fixed(TDD_PATTERN_KEY, fixed_keys)
        self._patterns = TDD_PATTERNS if has_free_pattern else ()
        defaults = scenario.apply_overrides(
            {f"ran.{name}": LinkSettings().model_dump() for name in DIRECTION_NAMES}
        )
        self._defaults = [_get_effective_values(defaults, direction) for direction in range(2)]

    def list_starting_points(self) -> list[Configuration]:
        """Return the present configuration, then every frequency plan with a few link adaptations."""
        changes = [
            plan._asdict() | adaptation
            for plan in self._plans
            for adaptation in ({}, *STARTING_POINTS[self._scenario.ran.profile])
        ]
        return self._select_valid(
            [self.present, *(self._update(self.present, both, both) for both in changes)]
        )

    def list_link_moves(self, origin: Configuration) -> list[Configuration]:
        """Return configurations that each move one link adaptation setting in each direction."""
        moves = zip_longest(*(self._iter_moves(origin, direction) for direction in range(2)), fillvalue={})
        return self._select_valid([self._update(origin, uplink, downlink) for uplink, downlink in moves])

    def list_carrier_moves(self, origin: Configuration) -> list[Configuration]:
        """Return `origin` with every other frequency plan, and with every other TDD pattern."""
        candidates = [self._update(origin, plan._asdict(), plan._asdict()) for plan in self._plans]
        return self._select_valid(
            candidates + [replace(origin, tdd_pattern=pattern) for pattern in self._patterns]
        )

    def is_valid(self, configuration: Configuration) -> bool:
        """Return whether the gNB can have `configuration`."""
        try:
            configuration.apply_to(self._scenario)
        except InputError:
            return False
        return True

    def _select_valid(self, candidates: Sequence[Configuration | None]) -> list[Configuration]:
        return [
            candidate for candidate in dict.fromkeys(candidates) if candidate and self.is_valid(candidate)
        ]

    def _iter_moves(self, origin: Configuration, direction: int) -> Iterator[dict[str, float]]:
        defaults = self._defaults[direction]
        values = defaults | origin.links[direction].model_dump(exclude_none=True)
        for key, ladder in _LADDERS.items():
            if key not in self._free_keys[direction]:
                continue
            if key == "mcs_table":
                steps = [table for table in ladder if table in self._profile.mcs_tables]
            elif key == "max_rank":  # The present rank may be all that the antennas allow.
                steps = list(range(1, (self.present.links[direction].max_rank or int(defaults[key])) + 1))
            else:
                steps = sorted({*ladder, values[key], defaults[key]})
            index = steps.index(values[key])
            for value in steps[max(index - 1, 0) : index] + steps[index + 1 : index + 2]:
                moved = values | {key: value}
                if moved["min_mcs"] <= min(moved["max_mcs"], moved["urllc_max_mcs"]):
                    yield {key: value}

    def _update(self, origin: Configuration, *changes: Mapping[str, Any]) -> Configuration | None:
        """Apply the free keys of one set of changes per direction, or return None if they conflict."""
        try:
            uplink, downlink = (
                _update_link(
                    link,
                    {
                        key: None if value == defaults.get(key) else value
                        for key, value in own.items()
                        if key in free
                    },
                )
                for link, own, free, defaults in zip(
                    origin.links, changes, self._free_keys, self._defaults, strict=True
                )
            )
        except ValueError:
            return None
        return replace(origin, links=(uplink, downlink))


def _update_link(link: LinkSettings, changes: Mapping[str, Any]) -> LinkSettings:
    """Return a copy without unset keys, so that equal settings compare equal."""
    values = link.model_dump() | dict(changes)
    return LinkSettings(**{key: value for key, value in values.items() if value is not None})


def _get_effective_values(scenario: Scenario, direction: int) -> dict[str, float]:
    """Return the value of each ladder's setting. That of `urllc_mcs_table` is 0, which means no own table."""
    adaptation = resolve_link_adaptation(scenario, direction, urllc=False)
    values = {key: getattr(adaptation, key, 0) for key in _LADDERS}
    return values | {"urllc_max_mcs": adaptation.max_mcs}


def _is_fixed(key: str, fixed_keys: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{fixed}.") for fixed in fixed_keys)
