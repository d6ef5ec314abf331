"""The guard's pacing on a scripted site, whose downtime per round is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.sites import ScriptedSite

from airtakt.core.features.situation import Situation
from airtakt.core.inventory import Binding
from airtakt.core.rounds import Protection, RoundOutcome
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Direction, Packets, Telemetry
from airtakt.policy.baselines import Balanced
from airtakt.policy.controller import Controller
from airtakt.policy.rules import Rules

WINDOW_S = 300


def make_site(required=0.99, rules=None):
    scripted = ScriptedSite(np.linspace(20, 0, 3), required=required)
    return scripted, Controller(scripted.site, Balanced(), rules)


def run_rounds(scripted, controller, round_count, downtime_s, **options):
    """Run rounds of all learners, so that no exclusion is possible, and return their plans."""
    return [
        scripted.run_round(controller, 3, lambda plan: downtime_s, **options)[0] for _ in range(round_count)
    ]


def get_counters(scripted):
    flows = scripted.site.availability.flows
    return np.array([flows["downtime_s"][0], flows["observed_s"][0]])


def get_pause_s(scripted, controller, stale_sources=()):
    return controller.decide(scripted.make_request(3), stale_sources).plan.start_after_s


def sum_pauses_s(plans):
    return sum(plan.start_after_s for plan in plans)


@pytest.mark.parametrize(("guard", "low", "high"), [(False, 0.945, 0.955), (True, 0.99, 0.992)])
def test_guard_meets_requirement_that_unguarded_training_violates(guard, low, high):
    scripted, controller = make_site(rules=Rules(guard=guard))
    plans = run_rounds(scripted, controller, 120, 0.05)
    assert low <= scripted.site.availability.compute_cumulative()[0] < high
    assert {plan.protection for plan in plans} == {Protection.PROTECTED if guard else Protection.OFF}


def test_harmless_job_never_pauses_even_after_a_reboot():
    scripted, controller = make_site(0.9999)
    plans = run_rounds(scripted, controller, 10, 0)
    scripted.advance_time(5)
    scripted.advance_time(35, downtime_s=30)
    assert sum_pauses_s(plans + run_rounds(scripted, controller, 10, 0)) == 0


def test_costly_resumptions_lead_to_long_bursts():
    scripted, controller = make_site(0.999)
    burst_rounds = 0

    def compute_downtime_s(plan):
        nonlocal burst_rounds
        burst_rounds = 1 if plan.start_after_s else burst_rounds + 1
        return 0.03 * (burst_rounds <= 3)

    plans = [scripted.run_round(controller, 3, compute_downtime_s)[0] for _ in range(60)]
    assert sum(plan.start_after_s > 0 for plan in plans) == 1
    # One round to detect the harm and one resumption; a pause before each round would cost 1.8 s.
    assert get_counters(scripted)[0] == pytest.approx(4 * 0.03, abs=0.001)


def test_last_round_of_a_job_saves_for_no_burst():
    scripted, controller = make_site(0.999)
    run_rounds(scripted, controller, 1, 0.03)
    last_pause_s = controller.decide(scripted.make_request(3, remaining_rounds=1)).plan.start_after_s
    assert last_pause_s == pytest.approx(2 * 0.03 / 0.00095 - 3, abs=0.1)
    assert get_pause_s(scripted, controller) == 0.9 * WINDOW_S


def test_recurring_debt_is_repaid_however_long_that_takes():
    scripted, controller = make_site(0.999)
    run_rounds(scripted, controller, 3, 0.9)
    before = get_counters(scripted)
    plans = run_rounds(scripted, controller, 4, 0.9)
    downtime_s, observed_s = get_counters(scripted) - before
    assert downtime_s / observed_s == pytest.approx(0.001, rel=0.15)
    assert {plan.protection for plan in plans} == {Protection.PROTECTED}
    assert plans[-1].start_after_s > 3 * WINDOW_S


@pytest.mark.parametrize("in_round", [False, True])
@pytest.mark.parametrize("outage_count", [1, 3])
def test_reboot_neither_disables_the_guard_nor_stops_training_for_hours(in_round, outage_count):
    scripted, controller = make_site(0.999)
    scripted.advance_time(100)
    if in_round:
        run_rounds(scripted, controller, 1, 1.0)
    for _ in range(outage_count):
        scripted.advance_time(31, downtime_s=30)
    assert not scripted.site.budgets.unreachable.any()
    assert get_pause_s(scripted, controller) <= 2 * WINDOW_S
    before = get_counters(scripted)
    run_rounds(scripted, controller, 30, 0.06)
    downtime_s, observed_s = get_counters(scripted) - before
    assert downtime_s / observed_s < 0.0011
    assert observed_s < 30 * 0.06 / 0.00095 + 3 * WINDOW_S


def test_device_that_is_down_does_not_stop_a_harmless_job():
    scripted, controller = make_site()
    scripted.advance_time(60, downtime_s=60)
    plans = run_rounds(scripted, controller, 20, 0, idle_loss=1.0)
    assert sum_pauses_s(plans) == 0
    assert {plan.protection for plan in plans} == {Protection.UNPROTECTED}


def test_learning_adds_a_tenth_to_the_downtime_of_an_unreachable_flow():
    scripted, controller = make_site(0.999)
    for _ in range(60):
        scripted.advance_time(1, downtime_s=0.05)
    assert scripted.site.budgets.unreachable[0]
    before = get_counters(scripted)
    plans = run_rounds(scripted, controller, 60, 0.06, idle_loss=0.05)
    downtime_s, observed_s = get_counters(scripted) - before
    assert downtime_s / observed_s == pytest.approx(0.055, abs=0.001)
    assert plans[-1].protection == Protection.UNPROTECTED
    assert "even without learning" in " ".join(plans[-1].reasons)
    assert scripted.site.budgets.compute_reported_s()[0] <= 0


def test_repaired_flow_is_reachable_again_without_idle_time():
    scripted, controller = make_site(0.999)
    for _ in range(60):
        scripted.advance_time(1, downtime_s=0.05)
    assert run_rounds(scripted, controller, WINDOW_S + 20, 0)[-1].protection == Protection.PROTECTED


def test_explicit_pause_limit_gives_an_unprotected_plan():
    scripted, controller = make_site(0.9999, Rules(max_pause_s=5))
    plan = run_rounds(scripted, controller, 2, 0.5)[-1]
    assert (plan.start_after_s, plan.protection) == (5, Protection.UNPROTECTED)
    assert controller.compute_wait_s(plan, waited_s=5) == 0


def test_site_that_never_had_packet_records_trains_unprotected():
    scripted, _ = make_site()
    site = Site()
    site.update_inventory(scripted.site.devices.values())
    plan = Controller(site, Balanced()).decide(scripted.make_request(3)).plan
    assert (plan.start_after_s, plan.protection) == (0, Protection.UNPROTECTED)


def test_one_stale_direction_is_unprotected():
    scripted, controller = make_site()
    packets = Packets(
        device=[0, 0], direction=[Direction.DOWNLINK] * 2, sequence=[0, 1], sent_s=[0, 0.01], delay_s=[0, 0]
    )
    scripted.site.ingest(
        Telemetry(
            source="plc", epoch=0, sequence=0, complete_until_s=0.015, names=("robot",), packets=packets
        )
    )
    assert controller.decide(scripted.make_request(3)).plan.protection == Protection.PROTECTED
    plan = controller.decide(scripted.make_request(3), ["plc"]).plan
    assert plan.protection == Protection.UNPROTECTED
    assert "robot (downlink)" in " ".join(plan.reasons)


@pytest.mark.parametrize("live_round_count", [1, 3, 20])
@pytest.mark.parametrize("stale_sources", [(), ("hall",)], ids=["not yet stale", "stale"])
def test_rounds_without_records_keep_the_pacing(live_round_count, stale_sources):
    scripted, controller = make_site(0.999)
    run_rounds(scripted, controller, live_round_count, 0.06)
    pauses_s = []
    for scripted.rounds in range(100, 140):
        request = scripted.make_request(3)
        plan = controller.decide(request, stale_sources).plan
        controller.commit(request, plan, stale_sources)
        outcome = RoundOutcome(
            run="test", round=plan.round, delay_s=plan.start_after_s + 1, counted=plan.devices
        )
        controller.finish(plan, outcome)
        pauses_s.append(plan.start_after_s)
    required_s = 40 * 0.06 / 0.001
    assert sum(pauses_s) >= required_s - WINDOW_S
    assert not stale_sources or sum(pauses_s) <= 1.2 * required_s


def test_maintenance_keeps_the_pacing_and_does_not_block_a_waiting_round():
    scripted, controller = make_site(0.999)
    run_rounds(scripted, controller, 20, 0.06)
    scripted.site.set_maintenance(None)
    plans = run_rounds(scripted, controller, 20, 0.06)
    assert sum_pauses_s(plans) == pytest.approx(20 * 0.06 / 0.00095, rel=0.1)
    assert {plan.protection for plan in plans} == {Protection.PROTECTED}
    controller.commit(request := scripted.make_request(3), plan := controller.decide(request).plan)
    assert controller.compute_wait_s(plan, plan.start_after_s) == 0


history_steps = st.lists(
    st.tuples(
        st.sampled_from(["idle", "first", "second"]),
        st.sampled_from([0, 0, 0.02, 0.1, 0.9]),
        st.integers(1, 40),
    ),
    max_size=14,
)


@settings(max_examples=60)
@given(history_steps, st.sampled_from([0.99, 0.999]), st.booleans(), st.floats(0, 1), st.integers(3, 90))
def test_losing_a_source_a_binding_or_the_daemon_never_shortens_a_pause(
    steps, required, is_periodic, waited_share, elapsed_s
):
    scripted, controller = make_site(required)
    site, robot = scripted.site, scripted.site.devices["robot"]
    if not is_periodic:
        site.update_inventory([replace(robot, requirement=replace(robot.requirement, period_s=None))])
    for run, downtime_s, duration_s in steps:
        if run == "idle":
            scripted.advance_time(duration_s, downtime_s)
        else:
            run_rounds(scripted, controller, 1, downtime_s, run=run)
    request = scripted.make_request(3, run="first")
    pause_s = controller.decide(request).plan.start_after_s

    stale_plan = controller.decide(request, ["hall"]).plan
    assert stale_plan.start_after_s >= pause_s
    assert stale_plan.protection == Protection.UNPROTECTED

    restarted = Controller(Site(), Balanced())
    restarted.site.update_inventory(site.devices.values())
    restarted.restore(controller.export_state())
    plan = restarted.decide(request, ["hall"]).plan
    assert plan.start_after_s >= pause_s
    restarted.commit(request, plan, ["hall"])
    waited_s = plan.start_after_s * waited_share
    assert restarted.compute_wait_s(plan, waited_s, ["hall"]) >= pause_s - waited_s - 1e-6

    site.update_inventory([replace(site.devices["robot"], bindings=(Binding(label="old label"),))])
    scripted.robot_label = "new label"
    scripted.advance_time(elapsed_s)
    assert controller.decide(request).plan.start_after_s >= pause_s - elapsed_s


def test_waiting_round_learns_that_its_pause_has_become_shorter():
    scripted, controller = make_site(0.999)
    run_rounds(scripted, controller, 1, 0.06)
    plan = controller.decide(request := scripted.make_request(3)).plan
    controller.commit(request, plan)
    scripted.advance_time(10)
    assert controller.compute_wait_s(plan, 10) == pytest.approx(plan.start_after_s - 10)
    assert controller.compute_wait_s(plan, 20, ["hall"]) == pytest.approx(plan.start_after_s - 20)
    robot = scripted.site.devices["robot"]
    scripted.site.update_inventory([replace(robot, requirement=replace(robot.requirement, availability=0.9))])
    scripted.advance_time(5)
    assert controller.compute_wait_s(plan, 15) == 0


def test_situation_exposes_the_remaining_budgets():
    scripted, _ = make_site(0.99)
    scripted.advance_time(99, downtime_s=0.2)
    budget_s = Situation(scripted.site, scripted.make_request(1)).budget_s
    assert budget_s[0, Direction.UPLINK] == pytest.approx(0.95 * 0.01 * 100 - 0.2, abs=0.001)
    assert np.isnan(budget_s[0, Direction.DOWNLINK])
