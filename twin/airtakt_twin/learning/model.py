"""A ReLU network with a softmax output, stored as a flat vector and trained in batches of learners."""

from itertools import pairwise

import numpy as np

from airtakt.core.arrays import Floats, Ints


class FlatMlp:
    def __init__(self, units: tuple[int, ...]) -> None:
        """`units` lists the layer sizes from inputs to classes. With no hidden layer: softmax regression."""
        self._shapes = list(pairwise(units))
        self.size = sum((inputs + 1) * outputs for inputs, outputs in self._shapes)

    def initialize_parameters(self, rng: np.random.Generator) -> Floats:
        """Return Glorot-uniform weights and zero biases."""
        parameters = np.zeros((1, self.size), np.float32)
        for weights, _ in self._split_layers(parameters):
            weights[:] = rng.uniform(-1, 1, weights.shape) * np.sqrt(6 / sum(weights.shape[1:]))
        return parameters.ravel()

    def compute_accuracy(self, parameters: Floats, images: Floats, labels: Ints) -> float:
        """Return the share of `images` that are classified as `labels`."""
        logits = self._compute_activations(parameters[None], images[None])[-1][0]
        return float(np.mean(logits.argmax(axis=1) == labels))

    def apply_sgd_step(
        self, parameters: Floats, images: Floats, labels: Ints, learning_rate: float
    ) -> Floats:
        """One gradient step on each learner's batch. Mutates `parameters`; returns the losses before it.

        Shapes: `[learner, parameter]`, `[learner, example, pixel]` and `[learner, example]`.
        """
        *inputs, logits = self._compute_activations(parameters, images)
        logits -= logits.max(axis=2, keepdims=True)
        log_probabilities = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
        one_hot = labels[..., None] == np.arange(logits.shape[2])
        error = (np.exp(log_probabilities) - one_hot) * np.float32(learning_rate / labels.shape[1])
        for (weights, biases), layer_input in zip(
            self._split_layers(parameters)[::-1], inputs[::-1], strict=True
        ):
            input_error = error @ weights.mT * (layer_input > 0) if layer_input is not images else error
            weights -= layer_input.mT @ error
            biases -= error.sum(axis=1, keepdims=True)
            error = input_error
        losses: Floats = -(log_probabilities * one_hot).sum(axis=2).mean(axis=1)
        return losses

    def _split_layers(self, parameters: Floats) -> list[tuple[Floats, Floats]]:
        """Return views of each layer's weights and biases."""
        layers, start = [], 0
        for inputs, outputs in self._shapes:
            stop = start + (inputs + 1) * outputs
            layer = parameters[:, start:stop].reshape(len(parameters), inputs + 1, outputs)
            layers.append((layer[:, :-1], layer[:, -1:]))
            start = stop
        return layers

    def _compute_activations(self, parameters: Floats, images: Floats) -> list[Floats]:
        """Return each layer's input, then the logits."""
        activations = [images]
        for depth, (weights, biases) in enumerate(self._split_layers(parameters), 1):
            output = activations[-1] @ weights + biases
            activations.append(output if depth == len(self._shapes) else np.maximum(output, 0))
        return activations
