"""Which tensors may be quantized."""

import numpy as np

from airtakt.core.codec.container import Tensor
from airtakt.core.codec.entropy import iter_chunk_slices

MIN_VECTOR_SIZE = 20_000
"""A shorter vector may hold a layer's variances, which quantization could turn negative."""
MIN_MATRIX_SIZE = 256
MAX_MAGNITUDE = 1e15
"""Keeps a chunk's sum of squares within float32. Larger values are masks rather than weights."""
PARAMETER_SUFFIXES = ("weight", "bias")
STATISTICS_KEYWORDS = ("running_", "moving_")


def is_quantizable(name: str, tensor: Tensor) -> bool:
    """Return whether `tensor` holds ordinary weights, judging by its name, dtype, shape and values.

    False for integral values, normalization statistics, masks with infinities, and for short vectors and
    small matrices unless `name` ends as that of a PyTorch parameter does.
    """
    if tensor.dtype.kind != "f" or any(keyword in name for keyword in STATISTICS_KEYWORDS):
        return False
    min_size = MIN_VECTOR_SIZE if tensor.size in tensor.shape else MIN_MATRIX_SIZE
    if tensor.size < (2 if name.endswith(PARAMETER_SUFFIXES) else min_size):
        return False
    max_magnitude = min(MAX_MAGNITUDE, float(np.finfo(tensor.dtype).max) / 2)
    return not is_integral(tensor) and compute_max_magnitude(tensor) <= max_magnitude


def is_integral(tensor: Tensor) -> bool:
    """Return whether all values of a float `tensor` are whole numbers."""
    flat = np.ravel(tensor)
    return all(np.array_equal(np.rint(flat[chunk]), flat[chunk]) for chunk in iter_chunk_slices(flat.size))


def compute_max_magnitude(tensor: Tensor) -> float:
    """Return the largest absolute value, or NaN if `tensor` contains NaN."""
    return max(float(tensor.max(initial=0)), -float(tensor.min(initial=0)))


def is_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether two arrays have the same dtype, size and bits. NaN equals itself."""
    if (first.dtype, first.size) != (second.dtype, second.size):
        return False
    first, second = np.ravel(first), np.ravel(second)
    return all(first[chunk].tobytes() == second[chunk].tobytes() for chunk in iter_chunk_slices(first.size))
