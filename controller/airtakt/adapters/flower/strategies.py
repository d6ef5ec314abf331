"""Reads the calling strategy and its timeout from the stack, since Flower does not pass them to the grid."""

from inspect import currentframe
from traceback import walk_stack
from typing import NamedTuple

from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyClientSideFixedClipping,
    Strategy,
)

from airtakt.core.errors import InputError

_CLIENT_SIDE_CLIPPING = (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyClientSideFixedClipping,
)


class StrategyCall(NamedTuple):
    strategies: list[Strategy]
    """The running strategy, then those that it wraps. Empty if no strategy is the caller."""
    timeout_s: float | None

    @property
    def clips_on_nodes(self) -> bool:
        """If so, quantization noise would push an update past the norm that the privacy noise assumes."""
        return any(isinstance(strategy, _CLIENT_SIDE_CLIPPING) for strategy in self.strategies)

    def check_privacy_noise(self, min_updates: int) -> None:
        """Raise `InputError` if a strategy scales its privacy noise for another number of updates."""
        for strategy in self.strategies:
            if (count := getattr(strategy, "num_sampled_clients", min_updates)) != min_updates:
                raise InputError(
                    f"{type(strategy).__name__} scales its noise for num_sampled_clients={count}, "
                    f"but each round aggregates min_updates={min_updates} updates; make them equal"
                )


def find_strategy_call() -> StrategyCall:
    """Return the innermost `Strategy.start` call on the stack."""
    for frame, _ in walk_stack(currentframe()):
        if frame.f_code.co_name == "start" and isinstance(strategy := frame.f_locals.get("self"), Strategy):
            strategies = [strategy]
            while isinstance(wrapped := getattr(strategies[-1], "strategy", None), Strategy):
                strategies.append(wrapped)
            return StrategyCall(strategies, frame.f_locals.get("timeout"))
    return StrategyCall([], None)
