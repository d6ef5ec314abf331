"""Lookup tables for link adaptation and the PHY."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.engine.state import CQI, MCS, RecordTable, make_table
from airtakt_twin.radio import block_errors, nr
from airtakt_twin.radio.channel import SUB_BANDS
from airtakt_twin.scenario.link_adaptation import LinkAdaptation
from airtakt_twin.scenario.network import Phy

OUT_OF_RANGE_DB = 2.0
"""Assumed SINR offset of CQI 0 below CQI 1."""


class LinkTables(NamedTuple):
    """The fields of `World` with the same names."""

    mcs: RecordTable
    cqi: RecordTable
    mcs_sinr_db: Floats
    cqi_sinr_lin: Floats
    block_bits: Ints
    prb_elements: Ints


def build_link_tables(
    adaptations: Sequence[LinkAdaptation], phy: Phy, prbs: int, prb_elements: Ints
) -> LinkTables:
    """Build the MCS, CQI and transport block size tables of `adaptations`, for a carrier with `prbs` PRBs.

    `prb_elements[TTI format, table]` is the number of data resource elements per PRB.
    """
    table_count = len(adaptations)
    mcs, cqi = make_table(MCS, table_count, 2 * SUB_BANDS), make_table(CQI, table_count, SUB_BANDS)
    mcs_sinr_db = np.full((table_count, 2 * SUB_BANDS), np.inf, np.float32)
    cqi_sinr_lin = np.full((table_count, SUB_BANDS), np.inf, np.float32)
    block_bits = np.zeros((*prb_elements.shape, 2 * SUB_BANDS, 2, prbs + 1), np.int32)
    for index, adaptation in enumerate(adaptations):
        schemes, levels = nr.get_mcs_table(adaptation.mcs_table), nr.get_cqi_table(adaptation.mcs_table)
        scheme_db, level_db = _compute_table_thresholds_db(
            adaptation.mcs_table, adaptation.threshold_bits, adaptation.threshold_bler
        )
        count, (scheme_beta, level_beta) = len(scheme_db), _compute_table_betas(adaptation.mcs_table)
        mcs.efficiency[index, :count] = schemes.efficiency
        mcs.beta[index, :count] = scheme_beta
        mcs.inverse_gap_lin[index, :count] = 10 ** (
            -phy.receiver_loss_db / 10
        ) / block_errors.compute_coding_gap_lin(schemes)
        mcs.code_block_bits[index, :count] = nr.get_max_code_block_bits(schemes.code_rate)
        mcs_sinr_db[index, : count - 1] = scheme_db[1:] + phy.receiver_loss_db
        mcs_sinr_db[index, : min(adaptation.min_mcs, count - 1)] = -np.inf
        mcs_sinr_db[index, adaptation.max_mcs :] = np.inf

        cqi.efficiency[index, 1:] = levels.efficiency
        cqi.beta[index] = level_beta
        cqi.sinr_db[index] = np.append(level_db[0] - OUT_OF_RANGE_DB, level_db) + phy.receiver_loss_db
        cqi_sinr_lin[index, :-1] = 10 ** (cqi.sinr_db[index, 1:] / 10)

        block_bits[:, index, :count, :, 1:] = nr.compute_transport_block_bits(
            schemes.bits_per_symbol[:, None, None],
            schemes.code_rate[:, None, None],
            layers=[[1], [2]],
            prbs=np.arange(1, prbs + 1),
            elements=prb_elements[:, index, None, None, None],
        )
    for table in (mcs, cqi):
        table.exponent_factor = -1 / np.maximum(table.beta, 1)
    return LinkTables(mcs, cqi, mcs_sinr_db.reshape(-1, SUB_BANDS), cqi_sinr_lin, block_bits, prb_elements)


@cache
def _compute_table_betas(table: int) -> tuple[Floats, Floats]:
    """Return the EESM beta of each MCS and of each CQI. CQI 0 has that of CQI 1."""
    mcs, cqi = nr.get_mcs_table(table), nr.get_cqi_table(table)
    return block_errors.compute_eesm_beta(mcs), np.pad(block_errors.compute_eesm_beta(cqi), (1, 0), "edge")


@lru_cache(maxsize=64)
def _compute_table_thresholds_db(table: int, bits: int, bler: float) -> tuple[Floats, Floats]:
    mcs, cqi = nr.get_mcs_table(table), nr.get_cqi_table(table)
    return (
        block_errors.compute_thresholds_db(mcs, bits, bler),
        block_errors.compute_thresholds_db(cqi, bits, bler),
    )
