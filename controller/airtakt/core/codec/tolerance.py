"""Measures how much upload noise a job tolerates, from the updates of its last round."""

import numpy as np

from airtakt.core.codec.container import Tensor, Tensors
from airtakt.core.codec.downloads import DownloadEncoder

LOW_FEEDBACK_GAIN = 0.05
"""Above this `feedback_gain`, noise reaches the loss, and the tolerance falls in proportion."""
MAX_AVERAGING_ERROR = 0.01
"""The relative squared error up to which the model's change counts as the mean of the updates."""


class UpdateStatistics:
    """Accumulates the updates to the encoder's current model. Memory: one model copy."""

    def __init__(self, encoder: DownloadEncoder) -> None:
        tensors = encoder.version.tensors
        self._model = {name: encoder.model[name] for name, tensor in tensors.items() if tensor.step}
        self._weighted_sums = {
            name: np.zeros(tensor.shape, np.promote_types(tensor.dtype, np.float32))
            for name, tensor in self._model.items()
        }
        self._total_weight = self._true_energy = self._decoded_energy = 0.0

    def add_update(self, tensors: Tensors, weight: float, true_energy: float | None = None) -> None:
        """Add a learner's decoded `tensors` with its aggregation `weight` and `DecodedUpload.energy`."""
        decoded_energy = 0.0
        for name, weighted_sum in self._weighted_sums.items():
            update = self._subtract_model(name, tensors)
            decoded_energy += float(np.vdot(update, update))
            update *= weight
            weighted_sum += update
        self._total_weight += weight
        self._decoded_energy += weight**2 * decoded_energy
        self._true_energy += weight**2 * (decoded_energy if true_energy is None else true_energy)

    def compute_noise_tolerance(self, new_model: Tensors, feedback_gain: float) -> float | None:
        """Return `RoundRequest.noise_tolerance`, given the aggregated `new_model`.

        It is the energy of the aggregated update over the summed energies of its terms: n for identical
        updates, 1 for uncorrelated ones, and less as they cancel near convergence. Independent noise of this
        relative variance in every update has the aggregate's energy. None if there is no update, or if
        `new_model` is not their weighted mean: a median, for one, does not average noise out.
        """
        if not self._true_energy > 0:
            return None
        aggregate_energy = error_energy = 0.0
        for name, weighted_sum in self._weighted_sums.items():
            error = self._subtract_model(name, new_model) * self._total_weight - weighted_sum
            aggregate_energy += float(np.vdot(weighted_sum, weighted_sum))
            error_energy += float(np.vdot(error, error))
        if not error_energy <= MAX_AVERAGING_ERROR * aggregate_energy < np.inf:
            return None
        # Quantization noise inflates only the terms' own energies, not their cross products.
        coherence = 1 + (aggregate_energy - self._decoded_energy) / self._true_energy
        return max(0.0, coherence) * LOW_FEEDBACK_GAIN / max(feedback_gain, LOW_FEEDBACK_GAIN)

    def _subtract_model(self, name: str, tensors: Tensors) -> Tensor:
        model, tensor = self._model[name], tensors.get(name)
        tensor = model if tensor is None or tensor.shape != model.shape else tensor
        difference: Tensor = np.subtract(tensor, model, dtype=self._weighted_sums[name].dtype)
        return difference
