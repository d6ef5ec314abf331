import pytest

from airtakt.core.errors import InputError
from airtakt.core.events import BindingExpiry, SiteState, apply_event
from airtakt.core.inventory import Binding, Device, Requirement, Role
from airtakt.core.state.site import Site
from airtakt.core.state.unresolved import find_unresolved_devices
from airtakt.core.telemetry import Packets, Radio, Telemetry
from airtakt.workflows.devices import bind_labels

RNTI, OTHER_RNTI, WALL_CLOCK_S = "rnti:1:0x4601", "rnti:1:0x4602", 1.75e9


def make_learner(name, label=RNTI, **options):
    return Device(name=name, role=Role.LEARNER, bindings=(Binding(label=label, **options),))


def make_batch(times_s, cqi=7, *, label=RNTI, ran_ue_id=-1, epoch=0, source="gnb", **fields):
    ones = [1] * len(times_s)
    columns = {
        "direction": ones,
        "interval_s": ones,
        "cqi": [cqi] * len(ones),
        "ran_ue_id": [ran_ue_id] * len(ones),
    }
    radio = Radio(device=[0] * len(ones), end_s=times_s, **columns)
    header = {"source": source, "epoch": epoch, "sequence": int(times_s[-1]), "complete_until_s": times_s[-1]}
    return Telemetry(names=(label,), radio=radio, **header, **fields)


def ingest_with_expiry(site, batch):
    if labels := site.network.rnti_bindings.find_expired(batch, site.inventory):
        apply_event(SiteState(site), BindingExpiry(labels))
    site.ingest(batch)


def get_cqi(site, name):
    return site.network.links.get_last("cqi")[site.inventory.rows[name], 1]


@pytest.mark.parametrize(
    ("start_s", "first_id", "elapsed_s", "fields", "expected_reason"),
    [
        (WALL_CLOCK_S, -1, [9], {}, None),
        (WALL_CLOCK_S, -1, [11], {}, "rnti_absent"),
        (WALL_CLOCK_S, -1, [1, 2, 20], {}, "rnti_absent"),
        (WALL_CLOCK_S, -1, [11], {"label": OTHER_RNTI}, "rnti_absent"),
        (WALL_CLOCK_S, -1, [1], {"ran_restarted": True}, "gnb_restarted"),
        (WALL_CLOCK_S, -1, [3], {"epoch": 1}, None),
        (WALL_CLOCK_S, -1, [-60], {"epoch": 1}, "gnb_restarted"),
        (WALL_CLOCK_S, 4, [30], {"ran_ue_id": 4}, None),
        (WALL_CLOCK_S, 4, [6], {"ran_ue_id": 4, "epoch": 1}, "gnb_restarted"),
        (WALL_CLOCK_S, 4, [1], {"ran_ue_id": 5}, "ngap_id_changed"),
        (500, 4, [-499], {"ran_ue_id": 4, "epoch": 1}, None),
        (500, 4, [-499], {"ran_ue_id": 1, "epoch": 1}, "ngap_id_changed"),
        (5, -1, [1], {"epoch": 1}, "gnb_restarted"),
    ],
)
def test_rnti_binding_expires_before_a_reused_rnti_is_ingested(
    start_s, first_id, elapsed_s, fields, expected_reason
):
    previous, site = Site(), Site()
    for each in (previous, site):
        each.update_inventory([make_learner("cam")])
    ingest_with_expiry(previous, make_batch([start_s], ran_ue_id=first_id))
    site.restore(previous.export_state())
    ingest_with_expiry(site, make_batch([start_s + offset_s for offset_s in elapsed_s], 2, **fields))
    assert site.network.rnti_bindings.expiry_reasons.get("cam") == expected_reason
    assert (get_cqi(site, "cam"), len(site.devices["cam"].bindings)) == (
        (7, 0) if expected_reason else (2, 1)
    )
    assert find_unresolved_devices(site) == ["cam"] * bool(expected_reason)


def test_restart_of_another_gnb_keeps_the_binding():
    site = Site()
    site.update_inventory([make_learner("cam")])
    ingest_with_expiry(site, make_batch([1]))
    ingest_with_expiry(site, make_batch([1], label=OTHER_RNTI, source="second", ran_restarted=True))
    assert site.devices["cam"].bindings


@pytest.mark.parametrize(
    ("label", "reported"),
    [
        ("imsi:001010000000042", {"identities": ("imsi:001010000000042 ip:10.45.0.9",)}),
        ("imsi-001010000000042", {"identities": ("imsi:001010000000042",)}),
        ("imsi:001010000000042", {"label": "imsi:1010000000042"}),
        ("IP:2001:DB8:0:9::abcd", {"identities": ("imsi:1 ip:2001:db8:0:9::9",)}),
        (RNTI, {}),
    ],
)
def test_devices_on_one_ue_share_its_link(label, reported):
    site, requirement = Site(), Requirement(delay_bound_s=0.02, survival_time_s=0)
    control = Device(name="agv", role=Role.URLLC, requirement=requirement, bindings=(Binding(label=label),))
    learners = [make_learner(name, label, shared=label == RNTI) for name in ("cam", "lidar")]
    site.update_inventory([control, *learners, make_learner("other", "imsi:43")])
    site.ingest(make_batch([1], **reported))
    assert [get_cqi(site, name) for name in ("agv", "cam", "lidar")] == [7, 7, 7]
    assert (site.network.unbound, find_unresolved_devices(site)) == (
        {},
        ["other"] * ("identities" in reported),
    )
    packets = Packets(device=[0], sent_s=[1.0], delay_s=[0.001])
    site.ingest(
        Telemetry(source="plc", epoch=0, sequence=0, complete_until_s=2, names=(label,), packets=packets)
    )
    assert site.availability.flows["packets"].sum() == 1


def test_identity_applies_to_its_batch_only():
    site = Site()
    site.update_inventory([make_learner("cam", "imsi:42")])
    site.ingest(make_batch([1], identities=("imsi:42",)))
    site.ingest(make_batch([12], 2, identities=("",)))
    assert (get_cqi(site, "cam"), find_unresolved_devices(site)) == (7, ["cam"])


def test_bind_takes_a_label_only_if_told_to():
    devices = {"a": make_learner("a", source="gnb"), "b": make_learner("b", OTHER_RNTI)}
    taken = [("b", Binding(label=RNTI.upper()))]
    with pytest.raises(InputError, match="bound to 'a'; add --move"):
        bind_labels(devices, taken, "refuse")
    assert bind_labels(devices, taken, "move")["a"].bindings == ()
    site = Site()
    site.update_inventory((devices | bind_labels(devices, taken, "share")).values())
    assert site.inventory.find_link_devices("gnb", RNTI) == ["a", "b"]
    swapped = [("a", Binding(label=OTHER_RNTI, source="gnb")), ("b", Binding(label=RNTI))]
    assert bind_labels(devices, swapped, "refuse").keys() == {"a", "b"}
    with pytest.raises(InputError, match="set shared"):
        site.update_inventory([make_learner("c", source="gnb")])
