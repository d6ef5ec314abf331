"""Round counts required to reach a target accuracy (Ganjalizadeh et al., eq. 9 to 11)."""

from dataclasses import dataclass
from math import ceil, log
from typing import TypeAlias

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from airtakt.config.validation import format_validation_error
from airtakt.core.errors import InputError


def _compute_error_margin(epsilon: float, noise: float, min_updates: int) -> float:
    if epsilon <= noise / min_updates:
        raise InputError(
            f"epsilon is {epsilon} but gradient noise keeps the error above {noise / min_updates:.3g}; "
            "increase epsilon or training.min_updates"
        )
    return epsilon - noise / min_updates


@dataclass(frozen=True)
class StronglyConvex:
    """Gradient descent on a strongly convex loss (eq. 9). The error is divided by `base` per round."""

    epsilon: PositiveFloat
    distance: PositiveFloat
    noise: PositiveFloat
    base: PositiveFloat

    def count_rounds(self, min_updates: int) -> int:
        """Return the rounds to converge. Raises `InputError` if `base` <= 1 or `epsilon` is unreachable."""
        if self.base <= 1:
            raise InputError(f"base is {self.base}; it must exceed 1")
        return max(
            ceil(
                log(self.distance / _compute_error_margin(self.epsilon, self.noise, min_updates), self.base)
                + 1
            ),
            1,
        )


@dataclass(frozen=True)
class NonConvex:
    """Gradient descent on any smooth loss (eq. 10)."""

    epsilon: PositiveFloat
    distance: PositiveFloat
    noise: PositiveFloat

    def count_rounds(self, min_updates: int) -> int:
        """Return the rounds to converge. Raises `InputError` if `epsilon` is below the noise floor."""
        return ceil(self.distance / _compute_error_margin(self.epsilon, self.noise, min_updates))


@dataclass(frozen=True)
class FederatedAveraging:
    """FedAvg on a strongly convex loss (eq. 11). `gradient` is G^2 and `noise` is sigma^2."""

    epsilon: PositiveFloat
    local_steps: PositiveInt
    gradient: PositiveFloat
    noise: PositiveFloat
    scale: PositiveFloat = 1.0
    """The constant of proportionality."""

    def count_rounds(self, min_updates: int) -> int:
        """Return the rounds to converge with `min_updates` updates per round."""
        steps, gradient = self.local_steps, self.gradient
        bracket = (1 + 1 / min_updates) * steps * gradient + (self.noise + gradient) / steps + gradient
        return ceil(self.scale * bracket / self.epsilon)


Convergence: TypeAlias = StronglyConvex | NonConvex | FederatedAveraging
_KINDS: dict[str, type[Convergence]] = {
    "convex": StronglyConvex,
    "nonconvex": NonConvex,
    "fedavg": FederatedAveraging,
}


def parse_convergence(text: str) -> Convergence:
    """Parse a specification such as `nonconvex:epsilon=0.2,distance=5,noise=1.5`. Raises `InputError`."""
    kind, _, pairs = text.partition(":")
    if kind not in _KINDS:
        raise InputError(f"unknown convergence model {kind!r}; use {', '.join(_KINDS)}")
    constants = dict(pair.partition("=")[::2] for pair in pairs.split(",") if pair)
    try:
        return TypeAdapter(_KINDS[kind]).validate_python(constants, extra="forbid")
    except ValidationError as error:
        raise InputError(f"{kind} convergence: {format_validation_error(error, max_errors=1)}") from None
