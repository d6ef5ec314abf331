"""Data encoded by the first release (format version 1) decodes to the values that it decoded to then."""

from pathlib import Path

import numpy as np
import pytest

from airtakt.core.codec import decode

FIXTURE_PATH = Path(__file__).parents[2] / "fixtures/codec/version_1.npz"


@pytest.mark.parametrize("bits", [1, 4, 8, 11, 16, 32])
def test_version_1_decodes_to_the_stored_values(bits):
    with np.load(FIXTURE_PATH) as fixture:
        decoded = decode(fixture[f"encoded_{bits}"].tobytes())
        assert np.array_equal(decoded, fixture[f"decoded_{bits}"])
    assert decoded == pytest.approx(np.sin(np.arange(1030)), abs=2 / (2**bits - 1) + 1e-6)
