import numpy as np
from tests.support.scenarios import make_small_scenario
from threadpoolctl import threadpool_limits

from airtakt_twin.sim.factory import Factory


def test_reports_do_not_depend_on_the_blas_thread_count():
    def simulate_sinr_db(thread_count):
        with threadpool_limits(thread_count):
            return Factory(make_small_scenario(), 3).run_idle(2).radio.reference_sinr_db

    np.testing.assert_array_equal(simulate_sinr_db(1), simulate_sinr_db(2))
