"""What clients do during a pause or a hold, and what the status says about jobs."""

import asyncio
from dataclasses import replace

import pytest
from tests.support.hall import ARM, DEVICES, get_site_status, make_batch, make_outcome, make_request

from airtakt.core.errors import InputError
from airtakt.core.telemetry import Packets
from airtakt.wire.async_client import AsyncClient

STRICT_ARM = replace(ARM, requirement=replace(ARM.requirement, availability=0.999))


def make_clean_batch(number):
    batch = make_batch(number)
    return replace(batch, packets=Packets(**vars(batch.packets) | {"delay_s": [0.005] * 100}))


def run_harmful_round(client):
    """Run a round that overdraws the budget of `STRICT_ARM`, and report batches 0 and 1."""
    client.update_inventory([STRICT_ARM, *DEVICES[1:]])
    client.report(make_clean_batch(0))
    plan = client.plan_round(make_request(0))
    client.report(make_batch(1))
    client.finish_round(make_outcome(plan))


def test_client_that_only_sleeps_cannot_train_through_a_hold(client):
    client.update_inventory(DEVICES)
    assert client.plan_round(make_request(0)).start_after_s == 0
    client.hold_training(duration_s=3600)
    for number in (0, 1):  # A repeated request, and a new one.
        assert 3500 < client.plan_round(make_request(number)).start_after_s <= 3600
    client.hold_training()
    for number in (0, 2):
        with pytest.raises(InputError, match="airtakt resume"):
            client.plan_round(make_request(number))


@pytest.mark.parametrize("duration_s", [None, 3600])
def test_waiting_client_starts_once_the_hold_is_lifted(client, duration_s):
    client.update_inventory(DEVICES)
    client.hold_training(duration_s)
    sleeps_s, first_plans = [], []

    def resume_during_third_sleep(sleep_s):
        sleeps_s.append(sleep_s)
        if len(sleeps_s) == 3:
            client.resume_training()

    plan = client.start_round(make_request(0), sleep=resume_during_third_sleep, on_plan=first_plans.append)
    assert sleeps_s == [1, 1, 1]
    assert "hold" in " ".join(first_plans[0].reasons)
    assert plan.devices == first_plans[0].devices
    assert 0 < plan.start_after_s < 600


def test_waiting_client_starts_when_the_measured_budget_has_accrued(client):
    run_harmful_round(client)
    first_plans, numbers = [], iter(range(2, 1000))
    client.start_round(
        make_request(1),
        sleep=lambda _: client.report(make_clean_batch(next(numbers))),
        on_plan=first_plans.append,
    )
    assert next(numbers) - 2 == pytest.approx(first_plans[0].start_after_s, abs=1)
    assert first_plans[0].start_after_s > 60


def test_async_client_waits_for_the_minimum_pause(start_daemon):
    daemon = start_daemon("[sites.default]\nrules = { min_pause_s = 0.2 }")

    async def start_first_round():
        async with AsyncClient(daemon.address) as client:
            await client.update_inventory(DEVICES)
            return await client.start_round(make_request(0))

    assert asyncio.run(start_first_round()).start_after_s >= 0.2


def test_status_shows_the_cost_of_a_job_and_points_to_tune(client, shared_daemon, airtakt):
    run_harmful_round(client)
    assert not get_site_status(client).jobs[0].pauses_dominate
    client.plan_round(make_request(1))
    [job] = get_site_status(client).jobs
    assert (job.run, job.rounds, job.duration_s, job.pauses_dominate) == ("job", 1, 1.5, True)
    downtime_s = shared_daemon.get_metric("airtakt_job_downtime_seconds", site=client.site, run="job")
    assert downtime_s == job.downtime_s == pytest.approx(0.035)
    assert "airtakt tune" in airtakt("status", "--to", shared_daemon.address, "--site", client.site).stdout


def test_status_and_metrics_name_a_harmful_learner(client, shared_daemon):
    client.update_inventory(DEVICES)
    client.report(make_clean_batch(0))
    number = 1
    for round_number in range(15):
        plan = client.plan_round(make_request(round_number))
        for _ in range(int(plan.start_after_s) + (plan.start_after_s > 0)):
            client.report(make_clean_batch(number))
            number += 1
        client.report((make_batch if "cam-7" in plan.devices else make_clean_batch)(number))
        number += 1
        client.finish_round(make_outcome(plan, plan.start_after_s + 1))
    [entry] = get_site_status(client).harmful_learners
    assert (entry.learner, entry.device, entry.direction) == ("cam-7", "arm", "uplink")
    downtime_s = shared_daemon.get_metric("airtakt_urllc_learner_downtime_seconds", learner="cam-7")
    assert downtime_s == pytest.approx(0.035)
