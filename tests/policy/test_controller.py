from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tests.support.sites import ScriptedSite

from airtakt.core.errors import InputError
from airtakt.core.features.situation import Situation
from airtakt.core.inventory import Device, Role
from airtakt.core.rounds import Protection, RoundOutcome
from airtakt.policy.base import PolicyError, Proposal
from airtakt.policy.baselines import Balanced
from airtakt.policy.catalog import load_shipped_policy, split_spec
from airtakt.policy.controller import Controller
from airtakt.policy.rules import BARE, Rules
from airtakt_twin.train.explorer import is_warm_up


class FixedScorePolicy:
    name, needs_radio = "fixed", True

    def __init__(self, scores):
        self.scores = scores

    def propose(self, situation, explore=False):
        if self.scores is None:
            raise PolicyError("inference failed")
        return Proposal(np.resize(self.scores, len(situation)))


any_scores = st.lists(st.floats(), min_size=1, max_size=12)


@settings(max_examples=40)
@given(any_scores, st.integers(2, 12), st.integers(1, 13), st.integers(0, 1000))
def test_any_scores_yield_n_eligible_learners_or_input_error(scores, learners, n, seed):
    rng = np.random.default_rng(seed)
    scripted = ScriptedSite(rng.uniform(-5, 25, learners), rng.integers(0, 3, learners), required=0.99)
    controller = Controller(scripted.site, FixedScorePolicy(scores), Rules(max_pause_s=2))
    for _ in range(15):
        eligible = tuple(name for name in scripted.names if rng.random() < 0.9)
        if len(eligible) < n:
            with pytest.raises(InputError, match="min_updates"):
                controller.decide(scripted.make_request(n, eligible=eligible))
            continue
        unresponsive = [name for name in eligible if rng.random() < 0.05]
        plan, _ = scripted.run_round(
            controller,
            n,
            lambda plan: 0.3 * ("l000" in plan.devices),
            eligible=eligible,
            unresponsive=unresponsive,
        )
        assert n <= len(set(plan.devices)) == len(plan.devices) == len(plan.upload_bits)
        assert set(plan.devices) <= set(eligible)
        assert 0 <= plan.start_after_s <= 2


@settings(max_examples=15)
@example(scores=[0.0], learners=4, n=1, seed=0, causes_downtime=True)
@given(any_scores, st.integers(2, 14), st.integers(1, 14), st.integers(0, 1000), st.booleans())
def test_no_learner_starves_unless_deferred_by_guard(scores, learners, n, seed, causes_downtime):
    rng, n, rounds = np.random.default_rng(seed), min(n, learners), 120
    scripted = ScriptedSite(rng.uniform(-5, 25, learners), rng.integers(0, 3, learners), required=0.99)
    controller = Controller(scripted.site, FixedScorePolicy(scores), Rules(max_pause_s=1))
    counted, deferred = Counter(), set()
    for _ in range(rounds):
        plan, outcome = scripted.run_round(
            controller, n, lambda plan: 0.3 * causes_downtime * ("l000" in plan.devices)
        )
        counted.update(outcome.counted)
        deferred.update(plan.floor_deferred)
    share = min(0.1, n / (2 * learners))
    assert all(counted[name] >= share * rounds - 2 for name in set(scripted.names) - deferred)
    assert causes_downtime or not deferred


def test_unresponsive_learner_does_not_block_training():
    scripted = ScriptedSite(np.linspace(20, 0, 10))
    controller = Controller(scripted.site, Balanced())
    outcomes = [scripted.run_round(controller, 3, unresponsive=["l000", "l009"])[1] for _ in range(200)]
    assert 2 <= sum(outcome.timed_out for outcome in outcomes) <= 14


def test_balanced_minimizes_max_cell_load():
    rng = np.random.default_rng(1)
    scripted = ScriptedSite(rng.uniform(-5, 25, 10), rng.integers(0, 3, 10))
    cost = dict(zip(scripted.names, 1 / np.log2(1 + 10 ** (scripted.sinr_db / 10)), strict=True))

    def compute_max_cell_load(names):
        return np.bincount(
            [scripted.cell[scripted.names.index(name)] for name in names], [cost[name] for name in names]
        ).max()

    plan = Controller(scripted.site, Balanced(), BARE).decide(scripted.make_request(5)).plan
    assert compute_max_cell_load(plan.devices) == pytest.approx(
        min(map(compute_max_cell_load, combinations(scripted.names, 5)))
    )


def test_selection_is_invariant_to_learner_names():
    rng = np.random.default_rng(2)
    sinr_db, cell, selections = rng.uniform(-5, 25, 40), rng.integers(0, 5, 40), []
    for names in ([f"a{k:02}" for k in range(40)], [f"b{k:02}" for k in rng.permutation(40)]):
        scripted = ScriptedSite(sinr_db, cell, names)
        controller = Controller(scripted.site, load_shipped_policy("sac"), BARE)
        plans = [scripted.run_round(controller, 12)[0] for _ in range(9)]
        selections.append([{names.index(name) for name in plan.devices} for plan in plans])
        assert not any(plan.fallback for plan in plans)
    assert selections[0] == selections[1]


@pytest.mark.parametrize(
    ("scores", "stale", "cause"), [(None, (), "model_failed"), ([0.5], ("hall",), "stale_data")]
)
def test_fallback_plan_reports_its_cause(scores, stale, cause):
    scripted = ScriptedSite(np.array([0.0, 20.0, 10.0]))
    decision = Controller(scripted.site, FixedScorePolicy(scores), BARE).decide(
        scripted.make_request(2), stale
    )
    plan = decision.plan
    assert plan.reasons[0] == f"balanced answered because {decision.fallback_cause}"
    assert (plan.devices, plan.policy, plan.fallback) == (("l001", "l002"), "balanced", cause)


def test_all_learners_return_soon_after_an_outage_of_the_whole_network():
    scripted = ScriptedSite(np.linspace(20, 0, 12))
    controller = Controller(scripted.site, Balanced())
    plans = [scripted.run_round(controller, 10, unresponsive=scripted.names)[0] for _ in range(12)]
    assert "timed out" in plans[-1].reasons[-1]
    assert {name for _ in range(45) for name in scripted.run_round(controller, 10)[1].counted} == set(
        scripted.names
    )


def test_a_plan_is_unprotected_at_the_pause_bound_and_without_records():
    scripted = ScriptedSite(np.zeros(3), required=0.9999)
    controller = Controller(scripted.site, Balanced(), Rules(max_pause_s=5))
    assert controller.decide(scripted.make_request(1), ["hall"]).plan.protection == Protection.UNPROTECTED
    scripted.run_round(controller, 1, lambda plan: 0.5)
    plan = controller.decide(scripted.make_request(1)).plan
    assert (plan.start_after_s, plan.protection) == (5, Protection.UNPROTECTED)


def test_bits_follow_what_each_learner_supports():
    scripted = ScriptedSite(np.array([20.0, 20.0, 20.0, -3.0, -3.0]))
    widths = {"l000": (4, 8, 16), "l001": (16,), "l003": (4, 8), "l004": (2,)}
    plan = Controller(scripted.site, Balanced()).decide(scripted.make_request(5, bit_widths=widths)).plan
    bits = dict(zip(plan.devices, zip(plan.download_bits, plan.upload_bits, strict=True), strict=True))
    assert bits == {"l000": (8, 8), "l001": (16, 16), "l002": (32, 32), "l003": (8, 4), "l004": (32, 32)}


def test_restored_controller_gives_same_plan_after_inventory_change():
    scripted = ScriptedSite(np.linspace(20, 0, 9), np.arange(9) % 2, required=0.99)
    controller = Controller(scripted.site, load_shipped_policy("sac"))
    for _ in range(9):
        scripted.run_round(controller, 3, lambda plan: 0.05)
    state, restored = controller.export_state(), Controller(type(scripted.site)(), load_shipped_policy("sac"))
    scripted.site.update_inventory([Device(name="added", role=Role.LEARNER)], ["l004"])
    restored.site.update_inventory(scripted.site.devices.values())
    restored.restore(state)
    assert restored.decide(scripted.make_request(3)).plan == controller.decide(scripted.make_request(3)).plan


def test_the_reward_is_equation_14():
    scripted = ScriptedSite(np.zeros(2), required=0.99)
    controller, request = Controller(scripted.site, Balanced(), BARE), scripted.make_request(1)
    plan = controller.decide(request).plan
    controller.commit(request, plan)
    scripted.advance_time(2.0, downtime_s=0.06)
    reward = controller.finish(plan, RoundOutcome(run="test", round=0, delay_s=2.0, counted=plan.devices))
    assert reward == pytest.approx(0.5 * np.exp(100 * (0.97 - 0.99)) + 0.5 * (10 - 2) / 10)


def test_unknown_names_are_rejected():
    scripted = ScriptedSite(np.zeros(2))
    with pytest.raises(InputError, match="'ghost', which is not a learner"):
        Situation(scripted.site, scripted.make_request(1, eligible=("ghost",)))
    with pytest.raises(InputError, match="unknown suffix 'flor'"):
        split_spec("sac+flor")
    assert split_spec("sac+guard+floor+delta") == split_spec("default")


@pytest.mark.parametrize(("timeout_s", "trials"), [(10, 2), (2, 0)])
def test_warm_up_probes_each_cell_unless_that_could_time_out(timeout_s, trials):
    scripted = ScriptedSite(np.tile(np.linspace(20, 10, 10), 2), np.repeat([0, 1], 10))
    controller, first_cell_counts = Controller(scripted.site, load_shipped_policy("sac"), BARE), []
    while is_warm_up(controller.decide(scripted.make_request(6, timeout_s=timeout_s)).observation):
        plan, _ = scripted.run_round(controller, 6, timeout_s=timeout_s)
        first_cell_counts.append(sum(name < "l010" for name in plan.devices))
    assert (first_cell_counts[0], len(first_cell_counts)) == (3, 1 + trials)
    assert sorted(count > 3 for count in first_cell_counts[1:]) == [False, True][:trials]
