"""The floor with learners that report their loss and their number of examples."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.sites import ScriptedSite

from airtakt.core.rounds import RoundOutcome
from airtakt.policy.baselines import Balanced, Random
from airtakt.policy.controller import Controller
from airtakt.policy.rules import Rules

ROUNDS = 100


def run_rounds(scripted, n, loss=lambda round_: {}, samples=lambda round_: {}, share=None):
    """Return the mask `[round, learner]` of counted updates. Reports are keyed by learner index."""
    controller = Controller(scripted.site, Balanced(), Rules(floor_share=share))
    counted = np.zeros((ROUNDS, len(scripted.names)), bool)
    for scripted.rounds in range(ROUNDS):
        request = scripted.make_request(n)
        plan = controller.decide(request).plan
        controller.commit(request, plan)
        indices = [scripted.names.index(name) for name in plan.devices]
        counted[scripted.rounds, indices] = True
        reports = {
            field_name: {
                scripted.names[k]: value for k, value in reported(scripted.rounds).items() if k in indices
            }
            for field_name, reported in (("loss", loss), ("samples", samples))
        }
        outcome = RoundOutcome(run=plan.run, round=plan.round, delay_s=1, counted=plan.devices, **reports)
        controller.finish(plan, outcome)
    return counted


@pytest.mark.parametrize("field_name", ["loss", "samples"])
@pytest.mark.parametrize(("factor", "share"), [(1, 0.1), (1.5, 0.1 + 0.4 * (1.5 / 1.025 - 1)), (100, 0.5)])
def test_slow_learner_with_higher_utility_gets_larger_share(field_name, factor, share):
    reported = dict.fromkeys(range(19), 10) | {19: int(10 * factor)}
    counted = run_rounds(ScriptedSite(np.linspace(20, 0, 20)), 6, **{field_name: lambda round_: reported})
    assert counted[20:, 19].mean() == pytest.approx(share, abs=0.015)
    assert counted[20:, 18].mean() == pytest.approx(0.1, abs=0.015)


def test_the_cells_slowest_learners_share_a_round():
    counted = run_rounds(ScriptedSite(np.repeat(np.linspace(20, 0, 10), 4), np.arange(40) % 4), 12)
    assert set(counted[:, 36:].sum(axis=1)) == {0, 4}
    assert counted[:10].any(axis=0).all()


def test_fast_unexplored_learners_are_selected_early():
    first_round = run_rounds(ScriptedSite(np.linspace(20, 0, 20)), 6).argmax(axis=0)
    assert first_round[:12].max() <= 2
    assert first_round[-1] >= 5


def test_over_selection_is_dropped_only_if_it_displaces_a_due_learner():
    scripted = ScriptedSite(np.array([20.0, 15, 10, 5]))
    controller = Controller(scripted.site, Random(4))
    results = [scripted.run_round(controller, 3) for _ in range(50)]
    assert len(results[0][0].devices) == 4
    assert all((len(plan.devices) == 3) == ("l003" in outcome.counted) for plan, outcome in results)
    assert sum("l003" in outcome.counted for _, outcome in results) == 5


@settings(max_examples=25)
@given(
    st.integers(2, 30),
    st.integers(1, 10),
    st.none() | st.floats(0.01, 1),
    st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=40),
    st.lists(st.integers(0, 10**15), min_size=1, max_size=40),
)
def test_no_report_reduces_another_learners_share(learners, n, share, losses, counts):
    def make_rotating_reports(values):
        return lambda round_: {k: values[(k + round_ // 7) % len(values)] for k in range(learners)}

    n = min(n, learners)
    counted = run_rounds(
        ScriptedSite(np.linspace(20, 0, learners)),
        n,
        make_rotating_reports(losses),
        make_rotating_reports(counts),
        share,
    )
    min_share = min(0.1, n / (2 * learners)) if share is None else min(share, n / learners)
    assert counted.sum(axis=0).min() >= min_share * ROUNDS - 2
