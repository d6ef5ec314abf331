"""The three messages of a learning round: the request, the plan and the outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name, check_range
from airtakt.core.telemetry import MAX_DURATION_S

FULL_BITS = 32
MIN_UPLOAD_NOISE, MAX_UPLOAD_NOISE = 1e-4, 64.0
MIN_POLL_INTERVAL_S, POLL_INTERVAL_S = 0.02, 1.0


def compute_poll_interval_s(wait_s: float) -> float:
    """Return how long a client that must wait `wait_s` sleeps before it asks again whether it may start."""
    return min(max(wait_s, MIN_POLL_INTERVAL_S), POLL_INTERVAL_S)


@lru_cache(maxsize=256)
def round_up_bit_width(bits: int, widths: tuple[int, ...]) -> int:
    """Return the smallest of `widths` that is at least `bits`, or `FULL_BITS` if there is none."""
    return min((width for width in widths if width >= bits), default=FULL_BITS)


def _check_round(run: str, round_: int) -> None:
    check_name("run", run)
    check_range("round", round_, 0, 2**53)


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundRequest:
    """A request to select the devices of one round, which `run` and `round` identify."""

    run: str
    round: int
    min_updates: int
    """n: the round ends when this many updates have arrived."""
    model_bytes: float = 2e6
    """The model size at 32 bits per parameter."""
    timeout_s: float = 10.0
    eligible: tuple[str, ...] | None = None
    """The learners available for this round. If None, all learners of the inventory."""
    bit_widths: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The bit widths that each learner supports in addition to 32."""
    delta_download_bits: Mapping[str, float] = field(default_factory=dict)
    """The learners that support the delta codec, each with the bits per parameter of its next download."""
    noise_tolerance: float | None = None
    """The upload noise that the aggregate tolerates (see `core.codec.tolerance`). None: unmeasured."""
    remaining_rounds: int | None = None
    """The rounds that the job has left, including this one, if known. It avoids needlessly long pauses."""

    def __post_init__(self) -> None:
        _check_round(self.run, self.round)
        check_range("min_updates", self.min_updates, 1, 1e9)
        check_range("model_bytes", self.model_bytes, 1, 1e13)
        check_range("timeout_s", self.timeout_s, 1e-3, MAX_DURATION_S)
        for widths in set(self.bit_widths.values()):
            for bits in widths:
                check_range("a bit width", bits, 1, FULL_BITS)
        for download_bits in set(self.delta_download_bits.values()):
            check_range("delta_download_bits", download_bits, 0, 1e6)
        if self.remaining_rounds is not None:
            check_range("remaining_rounds", self.remaining_rounds, 1, 2**53)
        check_range("noise_tolerance", self.noise_tolerance or 0, 0, 1e9)


class Protection(StrEnum):
    """The status of the availability guard for a plan."""

    PROTECTED = "protected"
    UNPROTECTED = "unprotected"
    """Packet records are stale, or the maximum pause does not restore a device's error budget."""
    OFF = "off"
    """No guard ran, or the site has no URLLC device."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The selected devices of a round, with their bit widths, the timing and the reasons."""

    run: str
    round: int
    devices: tuple[str, ...]
    min_updates: int
    download_bits: tuple[int, ...]
    """One entry per element of `devices`."""
    upload_bits: tuple[int, ...]
    start_after_s: float = 0.0
    """The delay before the model is sent."""
    timeout_s: float
    """The timeout, measured from when the model is sent."""
    policy: str
    """The name of the policy that produced the selection."""
    fallback: str = ""
    """Why the fallback policy was used (`stale_data`, `model_failed`, `model_slower`), or empty."""
    protection: Protection = Protection.OFF
    avoided_by_guard: tuple[str, ...] = ()
    added_by_floor: tuple[str, ...] = ()
    floor_deferred: tuple[str, ...] = ()
    """Learners that were due under the participation floor but excluded by the guard."""
    reasons: tuple[str, ...] = ()
    """Human-readable explanations of the plan."""
    upload_noise: tuple[float, ...] = ()
    """Per device, the delta codec's `noise`, or 0 to use the bit widths. Empty if all would be 0."""
    expected_download_bits: tuple[float, ...] = ()
    """Per device, the bits per parameter that the plan assumes. Empty if `upload_noise` is."""
    expected_upload_bits: tuple[float, ...] = ()

    def get_transfer_bits(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the devices' expected bits per parameter in the download and in the upload."""
        return (
            self.expected_download_bits or self.download_bits,
            self.expected_upload_bits or self.upload_bits,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundOutcome:
    """The result of a planned round."""

    run: str
    round: int
    delay_s: float
    """The time from the request to the new global model, including any pause (eq. 8)."""
    counted: tuple[str, ...]
    """The first `min_updates` learners to deliver, in order. After a timeout, all that delivered."""
    timed_out: bool = False
    loss: Mapping[str, float] = field(default_factory=dict)
    """Training loss, of the learners that report it."""
    samples: Mapping[str, int] = field(default_factory=dict)
    """Training example counts, of the learners that report them."""

    def __post_init__(self) -> None:
        _check_round(self.run, self.round)
        check_range("delay_s", self.delay_s, 0, MAX_DURATION_S)
        if len(set(self.counted)) < len(self.counted):
            raise InputError("counted contains a device twice; list each device once")
        for field_name, reported in (("loss", self.loss), ("samples", self.samples)):
            for name, value in reported.items():
                check_range(
                    f"{field_name} of {name[:40]!r}", value, -1e15 if field_name == "loss" else 0, 1e15
                )
