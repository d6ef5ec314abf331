"""The hall and its 5G network."""

import math
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from airtakt_twin.scenario.section import Position, ScenarioSection, UnitInterval

MAX_CELLS = 128
SYMBOLS_PER_SLOT = 14
SPEED_OF_LIGHT_M_PER_S = 299_792_458.0

_SlotCount = Annotated[float, AfterValidator(lambda slots: int(slots) if slots.is_integer() else slots)]
"""A duration in slots, rounded up to whole ticks. Whole values stay integers in files and checkpoints."""
_SymbolCount = Annotated[int, Field(ge=0, lt=SYMBOLS_PER_SLOT)]

Clutter: TypeAlias = Literal["SL", "DL", "SH", "DH"]
"""TR 38.901 indoor factory types: sparse or dense clutter, low or high base stations."""

# PRB count by subcarrier spacing in kHz and bandwidth in MHz (TS 38.101-1, Table 5.3.2-1).
PRBS = {
    15: {5: 25, 10: 52, 15: 79, 20: 106, 25: 133, 30: 160, 35: 188, 40: 216, 45: 242, 50: 270},
    30: {5: 11, 10: 24, 15: 38, 20: 51, 25: 65, 30: 78, 35: 92, 40: 106, 45: 119, 50: 133}
    | {60: 162, 70: 189, 80: 217, 90: 245, 100: 273},
    60: {10: 11, 15: 18, 20: 24, 25: 31, 30: 38, 35: 44, 40: 51, 45: 58, 50: 65}
    | {60: 79, 70: 93, 80: 107, 90: 121, 100: 135},
}


class Hall(ScenarioSection):
    length_m: float = Field(default=40.0, ge=2, le=600)
    width_m: float = Field(default=40.0, ge=2, le=600)
    height_m: float = Field(default=10.0, ge=2, le=50)
    clutter: Clutter = "DH"
    clutter_density: float = Field(default=0.6, ge=0, lt=1)
    clutter_size_m: float = Field(default=2.0, ge=0.1, le=100)
    clutter_height_m: float = Field(default=6.0, ge=0, le=50)
    shadowing: bool = True


class Cells(ScenarioSection):
    count: int = Field(default=4, ge=1, le=MAX_CELLS)
    """Number of cells on a regular grid. Ignored if `positions_m` is set."""
    positions_m: tuple[Position, ...] = Field(default=(), max_length=MAX_CELLS)
    height_m: float = Field(default=8.0, ge=0.5, le=50)
    power_w: float = Field(default=0.5, ge=1e-6, le=200)
    noise_figure_db: float = Field(default=5.0, ge=0, le=60)

    @property
    def size(self) -> int:
        return len(self.positions_m) or self.count


class Carrier(ScenarioSection):
    frequency_ghz: float = Field(default=2.6, ge=0.5, le=7.125)
    bandwidth_mhz: int = 40
    subcarrier_spacing_khz: int = 30
    tdd_pattern: Annotated[str, StringConstraints(to_upper=True, max_length=40)] = ""
    """One letter per slot, such as DDDSU: downlink, special, uplink. Empty selects FDD."""
    special_slot_symbols: tuple[_SymbolCount, _SymbolCount] = (0, 0)
    """The downlink symbols at the start of a special slot, and the uplink symbols at its end."""
    mini_slot_symbols: _SymbolCount = 0
    """Length of a mini-slot. 0: transmissions take whole slots."""
    urllc_slice: float = Field(default=0.0, ge=0, lt=1)
    """Fraction of PRBs and cell power reserved for URLLC. 0 disables slicing."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        spacing_khz, pattern = self.subcarrier_spacing_khz, set(self.tdd_pattern)
        if spacing_khz not in PRBS:
            raise ValueError(f"subcarrier_spacing_khz is {spacing_khz}; use one of {[*PRBS]}")
        if self.bandwidth_mhz not in PRBS[spacing_khz]:
            raise ValueError(f"bandwidth_mhz is {self.bandwidth_mhz}; use one of {[*PRBS[spacing_khz]]}")
        if pattern and pattern - {"S"} != {"D", "U"}:
            raise ValueError(f"tdd_pattern is {self.tdd_pattern!r}; use D, S and U, with a D and a U")
        if sum(self.special_slot_symbols) >= SYMBOLS_PER_SLOT or 1 in self.special_slot_symbols:
            raise ValueError(
                f"special_slot_symbols is {[*self.special_slot_symbols]}; give [downlink, uplink] with 0 or "
                "at least 2 symbols each, and at most 13 together"
            )
        if self.mini_slot_symbols == 1:
            raise ValueError("mini_slot_symbols is 1; use 2 to 13, or 0 for whole slots")
        if self.urllc_slice and not 0 < self.urllc_prbs < self.prbs:
            raise ValueError(f"urllc_slice is {self.urllc_slice}; each service needs at least one PRB")
        return self

    @property
    def prbs(self) -> int:
        return PRBS[self.subcarrier_spacing_khz][self.bandwidth_mhz]

    @property
    def urllc_prbs(self) -> int:
        """The width of the URLLC slice, or 0 without slicing."""
        return round(self.urllc_slice * self.prbs)

    @property
    def prb_hz(self) -> float:
        return 12e3 * self.subcarrier_spacing_khz

    @property
    def slot_s(self) -> float:
        return 15e-3 / self.subcarrier_spacing_khz

    @property
    def ticks_per_slot(self) -> int:
        """A tick is the simulation's time step: one slot, or one symbol with mini-slots."""
        return SYMBOLS_PER_SLOT if self.mini_slot_symbols else 1

    @property
    def tick_s(self) -> float:
        return self.slot_s / self.ticks_per_slot

    @property
    def pattern_ticks(self) -> int:
        return max(len(self.tdd_pattern), 1) * self.ticks_per_slot

    def convert_to_ticks(self, duration_s: float) -> int:
        """Convert `duration_s` to ticks, rounding up with a tolerance for floating-point error."""
        return math.ceil(duration_s / self.tick_s - 1e-6)

    def convert_slots_to_ticks(self, slot_count: float) -> int:
        """Convert a possibly fractional `slot_count` to ticks, rounding up."""
        return self.convert_to_ticks(slot_count * self.slot_s)

    @property
    def wavelength_m(self) -> float:
        return SPEED_OF_LIGHT_M_PER_S / (self.frequency_ghz * 1e9)


class Phy(ScenarioSection):
    antennas: Literal["cross-polarised", "vertical"] = "cross-polarised"
    """Two isotropic elements at each end: slanted by 45 degrees, or vertical at half-wave spacing."""
    receiver_loss_db: float = Field(default=2.0, ge=0, le=30)
    """Implementation loss: additional SINR required relative to an ideal receiver."""
    data_symbols: int = Field(default=13, ge=4, le=14)
    pilots_per_prb: int = Field(default=12, ge=0, le=36)
    """Resource elements of the data symbols that carry reference signals."""
    cqi_period_s: float = Field(default=0.01, ge=2.5e-4, le=1)
    cqi_delay_s: float = Field(default=0.002, ge=0, le=1)
    p0_dbm: float = Field(default=-80.0, ge=-150, le=24)
    """Uplink power control target per 180 kHz, to which `alpha` times the path loss is added."""
    alpha: UnitInterval = 1.0

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.cqi_delay_s > self.cqi_period_s:
            raise ValueError(f"cqi_delay_s is {self.cqi_delay_s}; it must not exceed cqi_period_s")
        return self


class Mac(ScenarioSection):
    start_points: int = Field(default=16, ge=1, le=16)
    """Maximum number of distinct PRB offsets at which cells start allocating. 1: all start at PRB 0."""
    harq_round_trip_slots: _SlotCount = Field(default=4, gt=0, le=64)
    """Minimum interval between two transmission attempts of a transport block."""
    decode_slots: _SlotCount = Field(default=1, ge=0, le=32)
    uplink_grant_slots: _SlotCount = Field(default=2, ge=0, le=1000)
    """Delay from data arrival in an empty uplink buffer to its first grant. 0: configured grant."""
    grants_per_slot: int = Field(default=16, ge=1, le=64)
    """Per cell and direction."""
    grant_error_probability: UnitInterval = 0.0
    """Probability that a device misses a grant (PDCCH), which wastes that attempt."""
    feedback_error_probability: UnitInterval = 0.0
    """Probability that a failed downlink attempt is read as acknowledged (PUCCH), which ends its HARQ."""
    fairness_window_s: float = Field(default=0.1, ge=0.002, le=100)
    """Averaging window of the proportional-fair scheduler."""
    header_bytes: int = Field(default=8, ge=0, le=100)
    """Added to each URLLC packet, and to each transport block of learning data."""
    reassembly_s: float = Field(default=0.02, ge=0, le=1)
    """Reassembly timeout after a URLLC packet's discard time, during which retransmissions count."""
    rlc_attempts: int = Field(default=8, ge=1, le=1000)
    """Number of consecutive HARQ failures of a learner's data that causes a radio link failure."""
    reestablishment_s: float = Field(default=0.2, ge=0, le=3600)
    """Link re-establishment time, after which the transfer resumes."""
    transport_delay_s: float = Field(default=0.0, ge=0, le=10)
    """Added to each URLLC packet's delay, for the core network and the protocol stacks."""


class Service(ScenarioSection):
    """Link adaptation and HARQ settings of one traffic class. The defaults are for learning traffic."""

    mcs_table: int = Field(default=2, ge=1, le=3)
    max_rank: int = Field(default=2, ge=1, le=2)
    target_bler: float = Field(default=0.1, ge=1e-6, le=0.5)
    outer_loop_step_db: float = Field(default=0.5, ge=0, le=10)
    """SINR margin added after a failed first attempt. 0 disables outer-loop link adaptation."""
    outer_loop_limit_db: float = Field(default=20.0, ge=0, le=40)
    uplink_attempts: int = Field(default=10, ge=1, le=32)
    downlink_attempts: int = Field(default=10, ge=1, le=32)


class UrllcService(Service):
    mcs_table: int = Field(default=1, ge=1, le=3)
    target_bler: float = Field(default=0.01, ge=1e-6, le=0.5)
    uplink_attempts: int = Field(default=3, ge=1, le=32)
    downlink_attempts: int = Field(default=2, ge=1, le=32)


class Services(ScenarioSection):
    urllc: UrllcService = UrllcService()
    learning: Service = Service()
