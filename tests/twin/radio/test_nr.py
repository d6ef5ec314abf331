import numpy as np
import pytest

from airtakt_twin.radio import block_errors, nr
from airtakt_twin.radio.block_errors import compute_log
from airtakt_twin.scenario.network import PRBS


@pytest.mark.parametrize("table", [1, 2, 3])
@pytest.mark.parametrize(
    ("file", "lookup"), [("nr_mcs.csv", nr.get_mcs_table), ("nr_cqi.csv", nr.get_cqi_table)]
)
def test_schemes_equal_the_standard(reference, file, lookup, table):
    expected = [(row["qm"], row["rate_x1024"] / 1024) for row in reference(file) if row["table"] == table]
    assert list(zip(*lookup(table), strict=True)) == expected


def test_resource_blocks_equal_the_standard(reference):
    rows = reference("nr_prb.csv")
    for spacing, prbs in PRBS.items():
        assert prbs == {row["bandwidth_mhz"]: row[f"scs{spacing}"] for row in rows if row[f"scs{spacing}"]}


def test_block_sizes_equal_the_vectors(reference):
    for row in reference("nr_tbs_vectors.csv"):
        elements = 12 * row["symbols"] - row["dmrs_re_per_prb"] - row["overhead_re_per_prb"]
        bits = nr.compute_transport_block_bits(
            row["qm"], row["rate_x1024"] / 1024, row["layers"], row["prbs"], elements
        )
        assert bits == row["tbs_bits"], row


def test_small_block_sizes_are_the_standards(reference):
    sizes = nr.compute_transport_block_bits(1, 1, 1, np.arange(1, 3825), 1)
    assert sorted(set(sizes)) == [row["tbs_bits"] for row in reference("nr_tbs_small_table.csv")]


def test_a_transport_block_size_matches_the_formula():
    # 144 x 106 x 948/1024 x 8 x 2 = 226,098 bits; quantised to 55 x 4096; 27 code blocks of whole bytes.
    assert nr.compute_transport_block_bits(8, 948 / 1024, 2, 106, 144) == 8 * 27 * 1044 - 24


def test_error_thresholds_lie_within_half_a_decibel_of_sionnas(reference):
    points = [row for row in reference("bler_sionna_points.csv") if 500 <= row["k_bits"] <= 2000]
    assert len(points) > 100
    errors_db = []
    for point in points:
        scheme = nr.Schemes(np.array([point["qm"]]), np.array([point["rate_x1024"] / 1024]))
        threshold_db = block_errors.compute_thresholds_db(scheme, point["k_bits"], point["bler"])
        errors_db.append(abs(threshold_db[0] - point["snr_db"]))
    print(f"{len(points)} points, worst error {max(errors_db):.2f} dB")
    assert max(errors_db) < 0.5


@pytest.mark.parametrize("table", [1, 2, 3])
def test_thresholds_rise_and_stay_above_shannons_limit(table):
    schemes = nr.get_mcs_table(table)
    long, short = (block_errors.compute_thresholds_db(schemes, bits, 0.01) for bits in (8000, 200))
    above_limit_db = long - 10 * np.log10(2**schemes.efficiency - 1)
    assert (np.diff(long) > 0).all()
    assert (short > long).all()
    assert ((above_limit_db > 1) & (above_limit_db < 3)).all()


@pytest.mark.parametrize("table", [1, 2])
def test_effective_sinr_mapping_has_sionnas_betas(reference, table):
    expected = [row["beta"] for row in reference("eesm_beta.csv") if row["table"] == table]
    assert block_errors.compute_eesm_beta(nr.get_mcs_table(table)) == pytest.approx(expected)


def test_the_inline_logarithm_equals_numpys():
    values = np.append(np.geomspace(1e-27, 1e27, 500), 1 - np.geomspace(1e-7, 0.3, 50))
    assert [compute_log(value) for value in values] == pytest.approx(np.log(values), rel=2e-7)
