"""Settings that calibration assumed because the recording does not determine them."""

from dataclasses import dataclass

from airtakt.core.formatting import format_names


@dataclass(frozen=True, slots=True)
class Assumption:
    setting: str
    """The key for `--set`, or the section that contains it."""
    reason: str
    devices: tuple[str, ...] = ()
    """The affected devices; empty means all."""

    def __str__(self) -> str:
        return f"{self.setting}: {self.reason}" + (f" ({format_names(self.devices)})" if self.devices else "")


def round_significant(value: float, digits: int = 3) -> float:
    """Round `value` to `digits` significant digits."""
    return float(f"{value:.{digits}g}")
