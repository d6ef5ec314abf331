"""Modulation and coding schemes and transport block sizes (TS 38.214, 5.1.3 and 5.2.2.1)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from airtakt.core.arrays import Floats, Ints

# fmt: off
# Code rates times 1024, by table and by bits per symbol.
_MCS: dict[int, dict[int, tuple[float, ...]]] = {
    1: {2: (120, 157, 193, 251, 308, 379, 449, 526, 602, 679), 4: (340, 378, 434, 490, 553, 616, 658),
        6: (438, 466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948)},
    2: {2: (120, 193, 308, 449, 602), 4: (378, 434, 490, 553, 616, 658),
        6: (466, 517, 567, 616, 666, 719, 772, 822, 873), 8: (682.5, 711, 754, 797, 841, 885, 916.5, 948)},
    3: {2: (30, 40, 50, 64, 78, 99, 120, 157, 193, 251, 308, 379, 449, 526, 602),
        4: (340, 378, 434, 490, 553, 616), 6: (438, 466, 517, 567, 616, 666, 719, 772)},
}
_CQI: dict[int, dict[int, tuple[float, ...]]] = {
    1: {2: (78, 120, 193, 308, 449, 602), 4: (378, 490, 616), 6: (466, 567, 666, 772, 873, 948)},
    2: {2: (78, 193, 449), 4: (378, 490, 616), 6: (466, 567, 666, 772, 873), 8: (711, 797, 885, 948)},
    3: {2: (30, 50, 78, 120, 193, 308, 449, 602), 4: (378, 490, 616), 6: (466, 567, 666, 772)},
}
_SMALL_BLOCK_BITS = np.array([
    *range(24, 192, 8), *range(192, 384, 16), *range(384, 576, 24), *range(576, 768, 32),
    768, 808, 848, 888, 928, 984, 1032, 1064, *range(1128, 1352, 32), *range(1352, 1928, 64),
    1928, *range(2024, 2281, 64), *range(2408, 2857, 64), 2976, 3104, 3240, 3368, 3496, 3624, 3752, 3824,
])
# fmt: on


class Schemes(NamedTuple):
    """The rows of an MCS or CQI table."""

    bits_per_symbol: Ints
    code_rate: Floats

    @property
    def efficiency(self) -> Floats:
        """Information bits per resource element and layer."""
        return self.bits_per_symbol * self.code_rate


def get_mcs_table(table: int) -> Schemes:
    """Return the rows of MCS table 1, 2 or 3."""
    return _build_schemes(_MCS[table])


def get_cqi_table(table: int) -> Schemes:
    """Return the rows for CQI 1 to 15 of table 1, 2 or 3. CQI 0 means out of range."""
    return _build_schemes(_CQI[table])


def _build_schemes(rates: dict[int, tuple[float, ...]]) -> Schemes:
    return Schemes(np.repeat([*rates], [*map(len, rates.values())]), np.concatenate([*rates.values()]) / 1024)


def compute_transport_block_bits(
    bits_per_symbol: ArrayLike, code_rate: ArrayLike, layers: ArrayLike, prbs: ArrayLike, elements: ArrayLike
) -> Ints:
    """Return the size per clause 5.1.3.2, for `elements` data resource elements per PRB. Broadcasts."""
    factors = [np.asarray(factor) for factor in (prbs, code_rate, bits_per_symbol, layers)]
    bits: Floats = math.prod(factors, start=np.minimum(elements, 156))
    step = 2.0 ** np.maximum(np.floor(np.log2(bits)) - 6, 3)
    small = _SMALL_BLOCK_BITS.take(_SMALL_BLOCK_BITS.searchsorted(bits // step * step), mode="clip")

    step = 2.0 ** (np.floor(np.log2(np.maximum(bits - 24, 1))) - 5)
    with_crc = np.maximum(np.floor((bits - 24) / step + 0.5) * step, 3840) + 24
    high_rate_block_count = np.where(with_crc > 8448, np.ceil(with_crc / 8424), 1)
    code_blocks = np.where(np.less_equal(code_rate, 0.25), np.ceil(with_crc / 3816), high_rate_block_count)
    large = 8 * code_blocks * np.ceil(with_crc / (8 * code_blocks)) - 24
    return np.asarray(np.where(bits <= 3824, small, large), np.int32)


def get_max_code_block_bits(code_rate: Floats) -> Ints:
    """Return the maximum code block size of the LDPC base graph for `code_rate` (TS 38.212, 5.2.2)."""
    return np.where(code_rate <= 0.25, 3824, 8424)
