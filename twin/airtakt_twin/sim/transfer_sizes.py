"""The sizes of a round's transfers when no real model is trained."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import log2

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.codec.downloads import MAX_HISTORY_LENGTH
from airtakt.core.rounds import Plan, RoundRequest

# Fitted to the delta codec's output for a multilayer perceptron on digits.
FULL_DOWNLOAD_BITS = 4.1
DOWNLOAD_VARIANCE_PER_ROUND = 1.2
NOISE_TOLERANCE = 1.5


class TransferSizeModel:
    """Every transfer has the size that its plan expects. `airtakt learn` substitutes real messages."""

    def complete_request(self, request: RoundRequest, held_rounds: Mapping[str, int | None]) -> RoundRequest:
        """Add the delta codec's fields to `request`.

        `held_rounds` maps each learner that supports the codec to the round whose model it holds, or None.
        """
        download_bits = {
            name: estimate_download_bits(None if held is None else request.round - held)
            for name, held in held_rounds.items()
        }
        tolerance = NOISE_TOLERANCE if request.round else None
        return replace(request, delta_download_bits=download_bits, noise_tolerance=tolerance)

    def compute_transfer_bits(self, plan: Plan) -> Floats:
        """Return the bits per weight of `plan`'s transfers, as `[(download, upload), device]`."""
        return np.array(plan.get_transfer_bits(), float)


@lru_cache(maxsize=256)
def estimate_download_bits(staleness_rounds: int | None) -> float:
    """Return the bits per weight for a learner whose model is `staleness_rounds` old. None: it has none."""
    if staleness_rounds is None or staleness_rounds > MAX_HISTORY_LENGTH:
        return FULL_DOWNLOAD_BITS
    return 0.5 * log2(1 + DOWNLOAD_VARIANCE_PER_ROUND * staleness_rounds)
