"""The reductions equal NumPy's for any memory layout."""

import numpy as np
import pytest

from airtakt.core.reductions import count_true, find_max, find_min, has_all, has_any


@pytest.mark.parametrize("true_share", [0, 0.01, 0.99, 1])
@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_mask_reductions_equal_numpy(true_share, row_count):
    records = np.ones((row_count, 3), [("value", float), ("flag", bool)])
    records["flag"] = np.random.default_rng(0).random(records.shape) < true_share

    for mask in (records["flag"], records["flag"].T, records["flag"][::-2, 1]):
        assert (has_any(mask), has_all(mask), count_true(mask)) == (mask.any(), mask.all(), mask.sum())


@pytest.mark.parametrize("last_value", [0.5, np.inf, np.nan])
def test_extrema_equal_numpy(last_value):
    matrix = np.random.default_rng(0).standard_normal((5, 4))
    matrix[-1, -1] = last_value

    for values in (matrix, matrix.T, matrix[::-2, -1]):
        np.testing.assert_equal((find_min(values), find_max(values)), (values.min(), values.max()))
