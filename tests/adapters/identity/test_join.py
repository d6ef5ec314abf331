from collections import Counter

import pytest
from tests.support.identity_scenario import IdentityScenario

from airtakt.adapters.identity.core_view import AmfUe, CoreSnapshot, PduAddress
from airtakt.adapters.identity.join import IdentityJoin
from airtakt.adapters.identity.settings import GnbSettings
from airtakt.core.telemetry import Radio, Telemetry

CELL_OF_411, CELL_OF_412 = 411 << 14, 412 << 14
FIRST_UE = AmfUe("imsi:001010000000001", 1, 10, CELL_OF_411, 77)
SECOND_UE = AmfUe("imsi:001010000000002", 1, 11, CELL_OF_412, 78)


def make_batch(time_s, ran_ue_ids=(1,), **fields):
    ones = [1] * len(ran_ue_ids)
    radio = Radio(
        device=range(len(ones)),
        direction=ones,
        end_s=[time_s] * len(ones),
        interval_s=ones,
        ran_ue_id=ran_ue_ids,
    )
    names = tuple(f"rnti:1:0x460{index + 1}" for index in range(len(ones)))
    return Telemetry(
        source="gnb",
        epoch=0,
        sequence=int(time_s),
        complete_until_s=time_s,
        names=names,
        radio=radio,
        **fields,
    )


def join_batch(before, after, gnb=None, ran_ue_ids=(1,)):
    """Return the join after a report between the polls `before` and `after`, and the first label's result."""
    join = IdentityJoin({"gnb": gnb} if gnb else {})
    join.submit_batch(make_batch(0, ran_ue_ids), 0)
    join.apply_poll(before, {}, 0.1, 0.2)
    join.release_batch()
    ready = join.submit_batch(make_batch(2, ran_ue_ids), 2)
    join.apply_poll(after, {}, 2.5, 2.6)
    [batch] = ready or [join.release_batch()]
    result = join.results["gnb"]["rnti:1:0x4601"]
    assert batch.identities[0] == result.identity
    return join, result.reason or result.identity


def test_no_report_is_misattributed_in_1000_scenarios():
    totals = Counter()
    for seed in range(1_000):
        counts = IdentityScenario(seed).run()
        assert (counts["wrong"], counts["unrecovered"]) == (0, 0), seed
        totals.update(counts)
    assert totals["attributed"] > 0.4 * totals["reports"]
    assert min(totals[kind] for kind in ("gnb_restart", "core_restart", "daemon_restart")) > 1_000
    assert totals["wrong_with_last_poll"] > 100  # The scenarios defeat a join that trusts the last poll.


@pytest.mark.parametrize("seed", [1869, 10819], ids=["consecutive stalls", "gNB process between two polls"])
def test_no_report_is_misattributed_in_rare_scenario(seed):
    assert IdentityScenario(seed, duration_s=30).run()["wrong"] == 0


@pytest.mark.parametrize(
    ("gnb_ids", "ues", "gnb", "ran_ue_ids", "expected"),
    [
        ([411], [FIRST_UE], None, (1,), FIRST_UE.imsi_label),
        ([411], [FIRST_UE, FIRST_UE], None, (1,), FIRST_UE.imsi_label),
        ([411, 412], [FIRST_UE, SECOND_UE], GnbSettings(id=412), (1,), SECOND_UE.imsi_label),
        ([411, 412], [FIRST_UE, SECOND_UE], None, (1,), "gnb_id_required"),
        ([411, 411], [FIRST_UE], GnbSettings(id=411), (1,), "duplicate_gnb_id"),
        ([412], [SECOND_UE], GnbSettings(id=411), (1,), "gnb_not_connected"),
        ([411, 822], [FIRST_UE], GnbSettings(id=411), (1,), "gnb_id_bits_required"),
        ([411, 822], [FIRST_UE], GnbSettings(id=411, id_bits=22), (1,), FIRST_UE.imsi_label),
        ([411], [FIRST_UE, SECOND_UE], None, (1,), "ambiguous_connection"),
        ([411], [FIRST_UE], None, (1, 1), "ambiguous_connection"),
        ([411], [FIRST_UE], None, (2,), "unknown_connection"),
        ([411], [FIRST_UE], None, (-1,), "no_ngap_id"),
    ],
)
def test_join_gives_the_identity_or_the_reason(gnb_ids, ues, gnb, ran_ue_ids, expected):
    snapshot = CoreSnapshot(gnb_ids, ues, None)
    assert join_batch(snapshot, snapshot, gnb, ran_ue_ids)[1] == expected


@pytest.mark.parametrize("changed", [{"imsi_label": "imsi:2"}, {"amf_ue_id": 11}, {"tmsi": 1}])
def test_connection_that_changes_around_a_report_is_not_used(changed):
    before, after = (CoreSnapshot([411], [ue], None) for ue in (FIRST_UE, FIRST_UE._replace(**changed)))
    assert join_batch(before, after)[1] == "confirming"


def test_failed_poll_releases_the_batch_without_identities():
    join, result = join_batch(CoreSnapshot([411], [FIRST_UE], None), None)
    assert result == join.explain_labels(["imsi:1"])["imsi:1"] == "amf_unavailable"


def test_reasons_of_idle_unknown_and_ambiguous_subscribers():
    addresses = [
        (FIRST_UE.imsi_label, "ip:10.45.0.2"),
        ("imsi:7", "ip:10.45.0.2"),
        ("imsi:7", "ip:10.45.0.3"),
    ]
    ues = [FIRST_UE, AmfUe("imsi:7"), AmfUe("imsi:8", 5, 12, CELL_OF_411)]
    snapshot = CoreSnapshot([411], ues, [PduAddress(*pair) for pair in addresses])
    join, identity = join_batch(snapshot, snapshot)
    assert identity == FIRST_UE.imsi_label
    expected = {"ip:10.45.0.2": "ambiguous_address", "ip:10.45.0.3": "idle", "IMSI:007": "idle"}
    expected |= {"imsi:8": "not_reported", "imsi:9": "not_registered", "ip:10.45.0.4": "not_registered"}
    assert join.explain_labels(expected) == expected


def test_file_fed_to_a_live_site_is_not_identified():
    join, snapshot = IdentityJoin({}), CoreSnapshot([411], [FIRST_UE], None)
    join.apply_poll(snapshot, {}, 0, 0.1)
    join.submit_batch(make_batch(1), 100)
    join.submit_batch(make_batch(2, final=True), 100.01)
    join.apply_poll(snapshot, {}, 101, 101.1)
    assert [batch.identities for batch in iter(join.release_batch, None)] == [("",), ("",)]


def test_batches_are_released_in_order_if_polls_stop():
    join = IdentityJoin({})
    released = [batch for second in range(30) for batch in join.submit_batch(make_batch(second), second)]
    assert len(released) == 19
    assert [batch.sequence for batch in released + join.release_all()] == list(range(30))
