import tracemalloc

import numpy as np
import pytest
from tests.support.twin import (
    has_equal_columns,
    join_packets,
    make_flat_cell_factory,
    make_paper_factory,
    make_plan,
)

from airtakt.core.errors import InputError
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.factory import Factory

TABLES = ("packets", "radio", "cells", "transfers")


def run_default_round(factory):
    return factory.run_round(make_plan(factory))


@pytest.mark.parametrize("preset", ["paper", "halls"])
def test_the_same_seed_gives_the_same_result(preset):
    factory = Factory(load_scenario(preset), 3)
    (first, outcome), others = (
        run_default_round(factory),
        [Factory(load_scenario(preset), 3), factory.fork(0)],
    )
    for other_batch, other_outcome in map(run_default_round, others):
        assert other_outcome == outcome
        assert all(has_equal_columns(getattr(first, table), getattr(other_batch, table)) for table in TABLES)
    for other in Factory(load_scenario(preset), 4), factory.fork(1):
        assert not has_equal_columns(run_default_round(other)[0].packets, first.packets)


def test_a_counterfactual_predicts_the_round_without_side_effects():
    factory, untouched = (Factory(load_scenario("halls"), 5) for _ in range(2))
    for _ in range(3):
        factory.simulate_counterfactual(make_plan(factory, factory.scenario.learner_names))
        predicted = factory.simulate_counterfactual(make_plan(factory))
        (batch, outcome), (other_batch, other_outcome) = (
            run_default_round(factory),
            run_default_round(untouched),
        )
        assert predicted == outcome == other_outcome
        assert all(has_equal_columns(getattr(batch, table), getattr(other_batch, table)) for table in TABLES)


def test_packets_are_independent_of_reports_and_step_length():
    factory = make_paper_factory()
    stepped, unreported = factory.fork(0), factory.fork(0, radio_reports=False)
    results = []
    for variant, steps_s in (factory, [9]), (stepped, [0.0005, 0.4995, 8.5]), (unreported, [9]):
        packets = join_packets([run_default_round(variant)[0], *map(variant.run_idle, steps_s)])
        results.append(packets.take(np.lexsort((packets.sequence, packets.direction, packets.device))))
    assert has_equal_columns(results[0], results[1])
    assert has_equal_columns(results[0], results[2])


def make_three_learner_factory():
    learners = {"learner": {"compute_s": [3, 1, 2], "count": 3}}
    return make_flat_cell_factory(70, learners=learners, training={"min_updates": 2, "model_bytes": 1000})


def test_a_round_ends_at_the_nth_update_and_the_straggler_continues():
    factory = make_three_learner_factory()
    batch, outcome = factory.run_round(make_plan(factory, range(3), start_after_s=0.5))
    assert outcome.counted == ("learner-01", "learner-02")
    assert outcome.delay_s == pytest.approx(0.5 + 2, abs=0.01)
    assert batch.transfers.compute_s.tolist() == [1, 2]

    batch, outcome = factory.run_round(make_plan(factory, [1, 2]))
    assert outcome.delay_s == pytest.approx(2, abs=0.01)  # The straggler's old update does not count.
    assert batch.transfers.total_s[batch.transfers.device == 0] == pytest.approx([3], abs=0.01)


def test_a_reselected_straggler_restarts():
    factory = make_three_learner_factory()
    factory.run_round(make_plan(factory, range(3)))
    assert factory.run_round(make_plan(factory, [0, 1]))[1].delay_s == pytest.approx(3, abs=0.01)


def test_a_timed_out_round_counts_the_received_updates():
    factory = make_three_learner_factory()
    outcome = factory.run_round(make_plan(factory, range(3), timeout_s=1.5))[1]
    assert (outcome.timed_out, outcome.delay_s, outcome.counted) == (True, 1.5, ("learner-01",))


def test_fewer_bits_shrink_the_transfer():
    factory = make_flat_cell_factory(30)
    transfers = factory.run_round(make_plan(factory, download_bits=(8,), upload_bits=(4,)))[0].transfers
    assert (transfers.download_bytes[0], transfers.upload_bytes[0]) == (5e5, 2.5e5)


def test_compute_times_vary_by_device_and_by_round_as_set():
    learner = {"count": 100, "compute_s": 0.1, "compute_spread": 0.4, "compute_jitter": 0.1}
    factory = make_flat_cell_factory(
        70, learners={"learner": learner}, training={"min_updates": 100, "model_bytes": 1}
    )
    rounds = [run_default_round(factory)[0].transfers for _ in range(10)]
    logs = np.log([transfers.compute_s[np.argsort(transfers.device)] / 0.1 for transfers in rounds])
    assert logs.mean(axis=0).std() == pytest.approx(0.4, rel=0.2)
    assert logs.std(axis=0, ddof=1).mean() == pytest.approx(0.1, rel=0.15)


def test_at_least_min_updates_learners_are_eligible():
    assert 30 < len(make_paper_factory(learners__learner__absent_probability=0.2).request().eligible) < 50
    assert len(make_paper_factory(learners__learner__absent_probability=1).request().eligible) == 15


def test_a_report_grade_omits_unsupported_measurements():
    full, coarse = (make_paper_factory(reports__grade=grade).run_idle(4).radio for grade in ("full", "ocudu"))
    assert (len(full), len(coarse)) == (20 * 120, 4 * 120)
    assert np.isfinite(full.reference_sinr_db[full.direction == 1]).all()
    assert np.isnan(coarse.reference_sinr_db).all()
    assert np.isnan(coarse.sinr_db[coarse.direction == 1]).all()
    assert full.blocks.sum() == coarse.blocks.sum()


def test_reports_are_lost_repeated_and_incomplete_as_set():
    factory = make_paper_factory(reports={"drop_probability": 0.3, "unreported_share": 0.5, "period_s": 0.01})
    radio = factory.run_idle(4).radio
    assert len(set(radio.end_s)) == pytest.approx(0.7 * 400, rel=0.1)
    assert 20 < len(set(radio.device)) < 40
    blocks = make_paper_factory(reports__stale_probability=1).run_idle(2).radio.blocks.reshape(10, -1)
    assert (blocks == blocks[0]).all()


def test_memory_does_not_grow_with_simulated_time():
    factory = make_paper_factory()
    run_default_round(factory)
    tracemalloc.start()
    traced_bytes = []
    for _ in range(3):
        for _ in range(10):
            run_default_round(factory)
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert traced_bytes[-1] - traced_bytes[0] < 100_000  # One round's telemetry is four times that.


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"devices": ["robot-00"]}, "'robot-00', which is not a learner"),
        ({"devices": [1, 1]}, "each device once"),
        ({"upload_bits": (64, 8)}, "bit width"),
        ({"min_updates": 4}, "min_updates"),
        ({"timeout_s": float("nan")}, "timeout_s"),
        ({"start_after_s": 1e9}, "start_after_s"),
    ],
)
def test_an_invalid_plan_is_rejected_before_time_advances(fields, message):
    factory = make_three_learner_factory()
    with pytest.raises(InputError, match=message):
        factory.run_round(make_plan(factory, **fields))
    assert factory.time_s == 0


def test_a_pause_whose_telemetry_would_not_fit_is_refused():
    with pytest.raises(InputError, match="duration_s"):
        make_paper_factory(urllc__robot__period_s=0.0005).run_idle(3000)
