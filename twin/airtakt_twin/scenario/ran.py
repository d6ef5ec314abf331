"""RAN profiles: the default link adaptation of each gNB, and the settings that it offers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from airtakt_twin.scenario.network import MAX_CELLS, Carrier
from airtakt_twin.scenario.section import ScenarioSection

ProfileName: TypeAlias = Literal["generic", "ocudu", "oai", "amarisoft"]
PrbRange: TypeAlias = tuple[int, int]
"""The first PRB and the exclusive end."""
_PrbRanges = Annotated[tuple[PrbRange, ...], Field(min_length=1, max_length=MAX_CELLS)]
_Mcs = Annotated[int, Field(ge=0, le=28)]
_McsTable = Annotated[int, Field(ge=1, le=3)]

DIRECTION_NAMES = ("uplink", "downlink")
DB_PER_CQI = 1.9
MIN_RANGE_PRBS = 6
"""The width of the smallest CORESET, and so of the smallest bandwidth part."""
_GENERIC_SETTINGS = {
    "services": ("urllc", "learning"),
    "mac": ("start_points",),
    "carrier": ("urllc_slice", "mini_slot_symbols"),
}


class LinkSettings(ScenarioSection):
    """The gNB's settings for one direction. None selects the profile's default."""

    prb_ranges: _PrbRanges | None = None
    """One per cell."""
    mcs_table: _McsTable | None = None
    min_mcs: _Mcs | None = None
    max_mcs: _Mcs | None = None
    max_rank: int | None = Field(default=None, ge=1, le=2)
    target_bler: float | None = Field(default=None, ge=1e-5, lt=0.5)
    outer_loop_step_db: float | None = Field(default=None, ge=0.01, le=2)
    outer_loop_limit_db: float | None = Field(default=None, ge=0.1, le=40)
    power_offset_db: int | None = Field(default=None, ge=-30, le=30, multiple_of=2)
    """Added to the uplink power target `phy.p0_dbm`."""
    urllc_prb_ranges: _PrbRanges | None = None
    """The URLLC devices' own bandwidth part in each cell, like the next two settings."""
    urllc_mcs_table: _McsTable | None = None
    urllc_max_mcs: _Mcs | None = None

    @model_validator(mode="after")
    def _check_mcs_range(self) -> Self:
        for key in ("max_mcs", "urllc_max_mcs"):
            if (limit := getattr(self, key)) is not None and (self.min_mcs or 0) > limit:
                raise ValueError(f"min_mcs is {self.min_mcs}; it must not exceed {key}, which is {limit}")
        return self


class RanProfile(NamedTuple):
    """Pairs are indexed by direction: uplink, then downlink."""

    title: str
    defaults: tuple[LinkSettings, LinkSettings]
    """Unset values come from the scenario's `services`."""
    offered_settings: tuple[frozenset[str], frozenset[str]]
    mcs_tables: tuple[int, ...] = (1, 2, 3)
    harq_attempts: int | None = None


def _parse_names(shared: str, uplink: str = "", downlink: str = "") -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(f"{shared} power_offset_db {uplink}".split()), frozenset(f"{shared} {downlink}".split())


PROFILES: dict[ProfileName, RanProfile] = {
    "generic": RanProfile(
        "a generic gNB",
        (LinkSettings(), LinkSettings()),
        _parse_names(" ".join(LinkSettings.model_fields.keys() - {"power_offset_db"})),
    ),
    "ocudu": RanProfile(
        "OCUDU",
        (
            LinkSettings(mcs_table=2, max_rank=2, target_bler=0.01, outer_loop_limit_db=5),
            LinkSettings(mcs_table=2, max_rank=2, target_bler=0.01, outer_loop_limit_db=4 * DB_PER_CQI),
        ),
        _parse_names(
            "prb_ranges mcs_table min_mcs max_mcs max_rank target_bler outer_loop_step_db outer_loop_limit_db"
        ),
        harq_attempts=5,
    ),
    "oai": RanProfile(
        "OpenAirInterface",
        (
            LinkSettings(mcs_table=2, max_rank=1, target_bler=0.1),
            LinkSettings(mcs_table=2, max_rank=2, target_bler=0.1),
        ),
        _parse_names("prb_ranges mcs_table min_mcs max_mcs max_rank target_bler urllc_prb_ranges"),
        mcs_tables=(1, 2),
        harq_attempts=4,
    ),
    "amarisoft": RanProfile(
        "Amarisoft",
        (
            LinkSettings(
                mcs_table=1, max_rank=1, target_bler=0.1, outer_loop_step_db=0.3, outer_loop_limit_db=10
            ),
            LinkSettings(
                mcs_table=1,
                max_rank=2,
                target_bler=0.1,
                outer_loop_step_db=0.3 * DB_PER_CQI,
                outer_loop_limit_db=2 * DB_PER_CQI,
            ),
        ),
        _parse_names(
            "prb_ranges mcs_table max_rank target_bler outer_loop_limit_db urllc_prb_ranges urllc_mcs_table",
            uplink="max_mcs urllc_max_mcs",
        ),
        harq_attempts=5,
    ),
}


class RanSettings(ScenarioSection):
    profile: ProfileName = "generic"
    cell_ids: tuple[Annotated[int, Field(ge=0)], ...] = Field(default=(), max_length=MAX_CELLS)
    """The physical cell id of each cell. If empty, cells are identified by their order."""
    link_error_db: float = Field(default=2.0, ge=0, le=20)
    """Standard deviation of the error of each link's gain, against which `airtakt tune` checks its result."""
    uplink: LinkSettings = LinkSettings()
    downlink: LinkSettings = LinkSettings()

    @property
    def directions(self) -> tuple[LinkSettings, LinkSettings]:
        return self.uplink, self.downlink

    @property
    def has_prb_ranges(self) -> bool:
        return any(link.prb_ranges or link.urllc_prb_ranges for link in self.directions)

    def has_paired_ranges(self, carrier: Carrier) -> bool:
        """Return whether the gNB requires the same PRB ranges in both directions."""
        return self.profile == "oai" or (self.profile == "amarisoft" and bool(carrier.tdd_pattern))

    def get_prb_ranges(self, direction: int, carrier: Carrier, cell_count: int) -> list[tuple[PrbRange, ...]]:
        """Return each cell's PRB range for URLLC, then each cell's range for all other traffic."""
        link = self.directions[direction]
        if border := carrier.urllc_prbs:
            return [((0, border),) * cell_count, ((border, carrier.prbs),) * cell_count]
        shared_ranges = link.prb_ranges or ((0, carrier.prbs),) * cell_count
        return [link.urllc_prb_ranges or shared_ranges, shared_ranges]

    @model_validator(mode="after")
    def _check_offered_settings(self) -> Self:
        profile = PROFILES[self.profile]
        for name, link, offered in zip(
            DIRECTION_NAMES, self.directions, profile.offered_settings, strict=True
        ):
            for key, value in link.model_dump(exclude_none=True).items():
                if key not in offered:
                    raise ValueError(
                        f"{profile.title} has no setting for {name}.{key}; remove it, or use one of "
                        f"{', '.join(sorted(offered))}"
                    )
                if key.endswith("mcs_table") and value not in profile.mcs_tables:
                    raise ValueError(
                        f"{name}.{key} is {value}; {profile.title} has the tables {list(profile.mcs_tables)}"
                    )
        return self

    def check_cells(self, carrier: Carrier, cell_count: int) -> None:
        """Raise `ValueError` unless the per-cell settings match `cell_count` and `carrier`."""
        if len(self.cell_ids) not in (0, cell_count):
            raise ValueError(
                f"ran.cell_ids has {len(self.cell_ids)} entries but there are {cell_count} cells; "
                "give one per cell"
            )
        if self.has_prb_ranges and carrier.urllc_slice:
            raise ValueError("carrier.urllc_slice cannot be combined with PRB ranges; use urllc_prb_ranges")
        for name, link in zip(DIRECTION_NAMES, self.directions, strict=True):
            for key in ("prb_ranges", "urllc_prb_ranges"):
                if ranges := getattr(link, key):
                    _check_ranges(f"ran.{name}.{key}", ranges, carrier.prbs, cell_count)
        uplink, downlink = (self.get_prb_ranges(direction, carrier, cell_count) for direction in (0, 1))
        for name, (urllc_ranges, other_ranges) in zip(DIRECTION_NAMES, (uplink, downlink), strict=True):
            for urllc, other in zip(urllc_ranges, other_ranges, strict=True):
                if urllc[0] != other[0] and urllc[1] > other[0]:
                    raise ValueError(
                        f"ran.{name}.urllc_prb_ranges has {list(urllc)} in a cell whose other traffic uses "
                        f"{list(other)}; it must start at the same PRB, or lie below that range"
                    )
        if uplink != downlink and self.has_paired_ranges(carrier):
            raise ValueError(
                f"{PROFILES[self.profile].title} pairs the uplink and downlink bandwidth parts; "
                "give ran.uplink and ran.downlink the same PRB ranges"
            )


def _check_ranges(key: str, ranges: tuple[PrbRange, ...], prb_count: int, cell_count: int) -> None:
    if len(ranges) != cell_count:
        raise ValueError(
            f"{key} has {len(ranges)} entries but there are {cell_count} cells; give one per cell"
        )
    for first_prb, end_prb in ranges:
        if not 0 <= first_prb <= end_prb - MIN_RANGE_PRBS <= prb_count - MIN_RANGE_PRBS:
            raise ValueError(
                f"{key} has [{first_prb}, {end_prb}]; give [first, end] with at least {MIN_RANGE_PRBS} "
                f"of the carrier's PRBs, from 0 to {prb_count}"
            )


def find_generic_settings(scenario: ScenarioSection) -> list[str]:
    """Return the dotted keys that are set in `scenario` and that only the generic profile has."""
    return [
        f"{section}.{key}"
        for section, keys in _GENERIC_SETTINGS.items()
        for key in keys
        if key in getattr(scenario, section).model_fields_set
    ]


def remove_generic_settings(settings: Mapping[str, Any], profile: str) -> dict[str, Any]:
    """Return the nested scenario `settings` without the keys that a vendor's `profile` does not have."""
    kept = dict(settings)
    if profile != "generic":
        for section in _GENERIC_SETTINGS.keys() & kept.keys():
            keys = _GENERIC_SETTINGS[section]
            kept[section] = {key: value for key, value in kept[section].items() if key not in keys}
    return kept
