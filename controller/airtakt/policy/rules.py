"""Settings of the deterministic stages that convert a policy's proposal into a plan."""

from dataclasses import dataclass
from math import inf

from airtakt.core.inventory import check_range
from airtakt.core.rounds import FULL_BITS


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """Floor, guard and bit width settings. Raises `InputError` if a value is out of range."""

    floor_share: float | None = None
    """Minimum share of rounds that count each eligible learner. None: min(0.1, n / (2 eligible)). 0: off."""
    over_selection: bool = True
    """Select additional learners according to the job's observed failure and straggler rates."""
    guard: bool = True
    max_pause_s: float = inf
    """The maximum delay that the guard adds to one round. A round that needs more starts unprotected."""
    min_pause_s: float = 0.0
    """A fixed pause before every round."""
    download_bits: int = 8
    upload_bits: int = 8
    slow_upload_bits: int = 4
    """The upload width of learners with a slow link. Widths are rounded up to a supported one."""
    delta_noise: float = 2.0
    """Bounds the delta codec's noise energy, as a multiple of the aggregated update's. 0: off."""
    speed_check: bool = True
    """Compare a set network's rounds with the fallback's, and use the fallback while it is faster."""
    explore: bool = False
    """Sample from a trained policy instead of taking its mean, to record rounds for fine-tuning."""

    def __post_init__(self) -> None:
        check_range("floor_share", self.floor_share or 0, 0, 1)
        check_range("max_pause_s", self.max_pause_s, 0, inf)
        check_range("min_pause_s", self.min_pause_s, 0, 86_400)
        for name in ("download_bits", "upload_bits", "slow_upload_bits"):
            check_range(name, getattr(self, name), 1, FULL_BITS)
        check_range("delta_noise", self.delta_noise, 0, 16)

    @property
    def active_delta_noise(self) -> float:
        """`delta_noise`, or 0 if a width of 32 bits requests exact transfers."""
        return self.delta_noise if max(self.download_bits, self.upload_bits) < FULL_BITS else 0.0


BARE = Rules(
    floor_share=0,
    over_selection=False,
    guard=False,
    download_bits=FULL_BITS,
    upload_bits=FULL_BITS,
    slow_upload_bits=FULL_BITS,
    delta_noise=0,
)
"""Rules that apply the policy without floor, guard or quantization, as in the paper."""
