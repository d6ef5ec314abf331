"""Softmax regression on 8 x 8 images."""

import numpy as np
from numpy.typing import NDArray

PIXELS, CLASSES = 64, 10
STEPS, LEARNING_RATE = 10, 0.5


def train_weights(weights: NDArray, images: NDArray, labels: NDArray) -> tuple[NDArray, float]:
    """Run `STEPS` steps of gradient descent. Return the new weights and the last loss."""
    one_hot = np.eye(CLASSES, dtype=np.float32)[labels]
    for _ in range(STEPS):
        exponentials = np.exp(images @ weights)
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        weights = weights - LEARNING_RATE * images.T @ (probabilities - one_hot) / len(labels)
    return weights, float(-np.log((probabilities * one_hot).sum(axis=1)).mean())


def compute_accuracy(weights: NDArray, images: NDArray, labels: NDArray) -> float:
    return float(np.mean((images @ weights).argmax(axis=1) == labels))
