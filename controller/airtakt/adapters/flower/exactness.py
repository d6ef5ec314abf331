"""Finds the arrays that must arrive exactly. Flower's messages do not mark buffers or frozen parameters."""

from collections.abc import Collection

import numpy as np

from airtakt.core.codec.container import Tensor, Tensors

TRAINED_MEMORY_ROUNDS = 3
"""An array that no learner has changed for this many rounds is frozen."""
ROUNDING_ULPS = 64
"""Bounds the rounding error of a strategy's weighted mean of equal values."""


class ExactnessTracker:
    """An array may be quantized only if training has recently changed it and it never held integers."""

    def __init__(self, frozen: Collection[str] | None) -> None:
        """With `frozen`, all other arrays count as trained from the start."""
        self._frozen = frozen
        self._round_count = 0
        self._last_changed_round: dict[str, int] = {}
        self._integer_dtypes: dict[str, np.dtype[np.generic]] = {}
        self._untrained_values: dict[str, Tensor] = {}

    def find_exact_names(self, model: Tensors) -> set[str]:
        """Return the names of the tensors in `model` that must not be quantized."""
        return {name for name in model if name in self._integer_dtypes or not self._is_trained(name)}

    def remove_rounding_errors(self, model: Tensors) -> dict[str, Tensor]:
        """Return the corrected tensors of `model`, for those that averaging alone has altered.

        FedAvg turns an index of 3 into the float64 2.9999999999999996, which a node truncates to 2.
        """
        self._record_integer_dtypes(model)
        corrected = {}
        for name in self.find_exact_names(model):
            if (tensor := model[name]).dtype.kind != "f":
                continue
            dtype, expected = self._integer_dtypes.get(name), self._untrained_values.get(name)
            if dtype is not None and np.isfinite(tensor).all():
                expected = np.asarray(np.rint(tensor), dtype)
            tolerance = min(ROUNDING_ULPS * float(np.finfo(tensor.dtype).eps), 0.01)
            if (
                expected is not None
                and expected.shape == tensor.shape
                and np.allclose(tensor, expected, tolerance, 0)
            ):
                corrected[name] = expected
        return corrected

    def record_round(self, model: Tensors, changed_names: Collection[str]) -> None:
        """Record that a round's counted replies changed `changed_names` of `model`."""
        self._round_count += 1
        self._last_changed_round |= dict.fromkeys(changed_names, self._round_count)
        self._untrained_values = {name: tensor for name, tensor in model.items() if name not in changed_names}

    def find_changed_names(self, model: Tensors, reply: Tensors) -> set[str]:
        """Return the names of the tensors whose values differ between `model` and `reply`."""
        self._record_integer_dtypes(reply)
        return {
            name
            for name, tensor in reply.items()
            if name in model
            and tensor is not model[name]
            and not np.array_equal(tensor, model[name], equal_nan=True)
        }

    def _is_trained(self, name: str) -> bool:
        if self._frozen is not None and name.partition("/")[2] in self._frozen:
            return False
        last_round = self._last_changed_round.get(name, None if self._frozen is None else 0)
        return last_round is not None and self._round_count - last_round < TRAINED_MEMORY_ROUNDS

    def _record_integer_dtypes(self, tensors: Tensors) -> None:
        self._integer_dtypes |= {
            name: each.dtype for name, each in tensors.items() if each.dtype.kind in "iub"
        }
