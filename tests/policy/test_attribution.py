"""Finding and excluding the learners that cause downtime."""

import numpy as np
import pytest
from tests.support.sites import ScriptedSite

from airtakt.core.inventory import Device, Role
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller


def make_site(policy, learner_count):
    scripted = ScriptedSite(np.linspace(20, 0, learner_count), np.arange(learner_count) % 2, required=0.99)
    return scripted, Controller(scripted.site, load_policy(policy))


def get_harmful_names(site):
    return {site.inventory.learners[learner] for learner in site.attribution.findings["learner"]}


@pytest.mark.parametrize("policy", ["sac", "balanced"])
@pytest.mark.parametrize(("learner_count", "min_updates"), [(6, 2), (20, 5), (50, 15), (12, 10)])
@pytest.mark.parametrize("harmful", ["l000", "l001"])
def test_sole_harmful_learner_is_excluded_within_15_rounds(policy, learner_count, min_updates, harmful):
    scripted, controller = make_site(policy, learner_count)

    def run_rounds(round_count):
        return [
            scripted.run_round(controller, min_updates, lambda plan: 0.06 * (harmful in plan.devices))[0]
            for _ in range(round_count)
        ]

    run_rounds(15)
    assert get_harmful_names(scripted.site) == {harmful}
    assert scripted.site.attribution.findings["downtime_s"][0] == pytest.approx(0.06, abs=0.001)
    plans = run_rounds(15)
    assert not any(harmful in plan.devices for plan in plans)
    assert sum(plan.start_after_s for plan in plans[1:]) == 0
    assert f"{harmful} adds 0.06 s of downtime a round to robot (uplink)" in " ".join(plans[-1].reasons)


def test_two_harmful_learners_are_found_and_survive_an_inventory_change():
    scripted, controller = make_site("balanced", 20)
    for _ in range(45):
        scripted.run_round(controller, 5, lambda plan: 0.05 * len({"l000", "l003"} & set(plan.devices)))
    scripted.site.update_inventory([Device(name="a", role=Role.LEARNER)], ["l002"])
    assert get_harmful_names(scripted.site) == {"l000", "l003"}


@pytest.mark.parametrize("probability", [0.3, 0.7, 1.0])
def test_harm_that_is_independent_of_the_selection_excludes_no_learner_for_long(probability):
    (scripted, controller), rng = make_site("balanced", 20), np.random.default_rng(0)
    blaming_round_count = 0
    for _ in range(100):
        scripted.run_round(controller, 5, lambda plan: 0.06 * (rng.random() < probability))
        blaming_round_count += bool(get_harmful_names(scripted.site))
    assert blaming_round_count <= (0 if probability == 1 else 10)


def test_repaired_learner_is_admitted_again():
    scripted, controller = make_site("balanced", 6)
    for _ in range(15):
        scripted.run_round(controller, 2, lambda plan: 0.06 * ("l000" in plan.devices))
    plans = [scripted.run_round(controller, 2)[0] for _ in range(105)]
    assert ["l000" in plans[index].devices for index in (0, 80)] == [False, False]
    assert any("l000" in plan.devices for plan in plans[-5:])
