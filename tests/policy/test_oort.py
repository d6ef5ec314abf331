import numpy as np
import pytest

from airtakt.core.inventory import Device, Role
from airtakt.core.rounds import RoundOutcome, RoundRequest
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Telemetry, Transfers
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import BARE

NAMES = tuple(f"learner-{number:02}" for number in range(20))


def run_rounds(rounds, duration_s=None, loss=lambda round_, number: 1.0, policy="oort"):
    """Return the controller and the selection mask `[round, learner]`."""
    site, duration_s = Site(), np.ones(len(NAMES)) if duration_s is None else duration_s
    site.update_inventory(Device(name=name, role=Role.LEARNER) for name in NAMES)
    controller, selected = Controller(site, load_policy(policy), BARE), np.zeros((rounds, len(NAMES)), bool)
    for round_ in range(rounds):
        request = RoundRequest(run="run", round=round_, min_updates=5)
        plan = controller.decide(request).plan
        assert controller.decide(request).plan == plan
        controller.commit(request, plan)
        indices = [NAMES.index(name) for name in plan.devices]
        selected[round_, indices] = True
        transfers = Transfers(device=indices, end_s=[round_] * len(indices), total_s=duration_s[indices])
        site.ingest(
            Telemetry(
                source="s",
                epoch=0,
                sequence=round_,
                complete_until_s=round_,
                names=NAMES,
                transfers=transfers,
            )
        )
        losses = {NAMES[number]: loss(round_, number) for number in indices}
        outcome = RoundOutcome(run="run", round=round_, delay_s=1, counted=plan.devices[:5], loss=losses)
        controller.finish(plan, outcome)
    return controller, selected


@pytest.mark.parametrize(("policy", "count"), [("oort", 5), ("oort:7", 7)])
def test_explores_all_learners_first_and_always_selects_count(policy, count):
    _, selected = run_rounds(12, policy=policy)
    assert (selected.sum(axis=1) == count).all()
    assert selected[:4].any(axis=0).all()


def test_selects_highest_loss_at_equal_speed():
    _, selected = run_rounds(30, loss=lambda round_, number: 10.0 if number % 4 == 0 else 1.0)
    assert (selected[10:] == (np.arange(20) % 4 == 0)).all()


def test_selects_fastest_at_equal_loss():
    _, selected = run_rounds(30, duration_s=np.where(np.arange(20) < 15, 10.0, 1.0))
    assert (selected[10:] == (np.arange(20) >= 15)).all()


def test_staleness_term_reselects_equal_learners():
    _, selected = run_rounds(40)
    assert selected[10:].any(axis=0).all()


@pytest.mark.parametrize(("trend", "steps"), [(0.99, 2), (1.01, 0)])
def test_the_pacer_allows_longer_rounds_only_when_utility_falls(trend, steps):
    start = load_policy("oort").pacer.quantile
    controller, _ = run_rounds(61, loss=lambda round_, number: trend**round_)
    assert controller.policy.pacer.quantile == pytest.approx(start + 0.1 * steps)
