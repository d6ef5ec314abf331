from dataclasses import replace

import pytest
from tests.support.hall import (
    DEVICES,
    LEARNERS,
    get_site_status,
    make_batch,
    make_outcome,
    make_request,
    run_rounds,
)

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.state.site import Site
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller


def test_daemon_plans_match_in_process_controller(client):
    site = Site()
    site.update_inventory(DEVICES)
    controller = Controller(site, load_policy("default"))
    client.update_inventory(DEVICES)
    for number in range(15):
        round_request = make_request(number, bit_widths={"cam-7": (4, 8)})
        site.ingest(make_batch(number))
        plan = controller.decide(round_request).plan
        controller.commit(round_request, plan)

        client.report(make_batch(number))
        assert client.plan_round(round_request) == plan
        assert client.finish_round(make_outcome(plan)) == controller.finish(plan, make_outcome(plan))
        assert not plan.fallback


def test_plan_and_finish_are_idempotent(client, shared_daemon):
    client.update_inventory(DEVICES)
    first, *_ = run_rounds(client, range(12))

    assert client.plan_round(make_request(0)) == first
    assert client.finish_round(make_outcome(first)) == client.finish_round(make_outcome(first, delay_s=9))
    assert get_site_status(client).rounds == 12
    assert sum(device.rounds_counted for device in get_site_status(client).devices) == 12 * 3
    assert shared_daemon.get_metric("airtakt_training_delay_seconds_sum", site=client.site) == 12 * 1.5


def test_conflicting_request_for_planned_round_is_rejected(client):
    client.update_inventory(DEVICES)
    client.plan_round(make_request(0))
    with pytest.raises(InputError, match="new run name"):
        client.plan_round(make_request(0, min_updates=4))


def test_rejected_outcome_can_be_resubmitted(client):
    client.update_inventory(DEVICES)
    plan = client.plan_round(make_request(0))
    with pytest.raises(InputError, match="not in the plan"):
        client.finish_round(replace(make_outcome(plan), counted=("arm",)))
    with pytest.raises(InputError, match="no stored plan"):
        client.finish_round(replace(make_outcome(plan), round=1))

    client.finish_round(make_outcome(plan))
    assert sum(device.rounds_counted for device in get_site_status(client).devices) == 3


def test_min_updates_above_learner_count_is_rejected(client):
    client.update_inventory(DEVICES)
    with pytest.raises(InputError, match="min_updates is 9 but 8"):
        client.plan_round(make_request(0, min_updates=9))
    assert get_site_status(client).rounds == 0


def test_inventory_update_is_atomic(client):
    client.update_inventory(LEARNERS)
    slow, fast = (Device(name=name, role=Role.SENSOR, sensor_class=name) for name in ("slow", "fast"))
    with pytest.raises(InputError, match="unknown class 'fast'"):
        client.update_inventory([slow, fast], remove=["cam-0"], sensor_classes=[SensorClass(name="slow")])
    with pytest.raises(InputError, match="unknown class 'slow'"):
        client.update_inventory([slow])
    assert client.devices() == LEARNERS

    assert client.update_inventory([slow], remove=["cam-0"], sensor_classes=[SensorClass(name="slow")]) == 8
    assert client.devices() == [*LEARNERS[1:], slow]


def test_rejected_first_call_creates_no_site(client):
    with pytest.raises(InputError, match="min_updates"):
        client.plan_round(make_request(0))
    with pytest.raises(InputError, match="there is no site"):
        client.status()


def test_sites_are_independent(shared_daemon):
    with shared_daemon.create_client("north") as north, shared_daemon.create_client("south") as south:
        north.update_inventory(LEARNERS[:3])
        south.update_inventory(LEARNERS[3:6])
        assert set(north.plan_round(make_request(0)).devices) == {"cam-0", "cam-1", "cam-2"}
        assert set(south.plan_round(make_request(0)).devices) == {"cam-3", "cam-4", "cam-5"}
