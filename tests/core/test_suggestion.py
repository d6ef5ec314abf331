import json

import numpy as np
import pytest
from identity_suggestions import run_episode
from tests.support.scenarios import RELEASED_PRESET

from airtakt.core.inventory import Device, Role
from airtakt.core.suggestion import MIN_CONFIDENCE
from airtakt.core.telemetry import Radio, Telemetry, Transfers, format_rnti_label

START_S = 1.75e9


def test_named_learners_are_correct_on_the_twin():
    results, _ = run_episode(
        "paper", [*RELEASED_PRESET, "reports.unreported_share=0.2"], seed=7, is_flower=False
    )
    named = [is_correct for confidence, is_correct in results if confidence >= MIN_CONFIDENCE]
    assert len(named) >= 8
    assert all(named)


@pytest.mark.parametrize("ran_start_s", [START_S, 0])
def test_suggest_binds_distinguishable_learners_only(client, shared_daemon, airtakt, ran_start_s):
    """`c` and `d` always train together, and `e` is on no reported UE."""
    names, options = tuple("abcde"), ("--to", shared_daemon.address, "--site", client.site, "--json")
    client.update_inventory([Device(name=name, role=Role.LEARNER) for name in names])
    is_selected = (np.random.default_rng(0).random((4, 20)) < 0.4)[[0, 1, 2, 2, 3]]
    throughput_bps = np.zeros((4, 20, 10))
    throughput_bps[is_selected[:4], 3:6] = 1e6
    rnti_index, second = np.divmod(np.arange(4 * 200), 200)
    radio = Radio(
        device=3 - rnti_index,
        direction=0 * second,
        end_s=ran_start_s + second + 1,
        interval_s=1 + 0 * second,
        throughput_bps=throughput_bps.ravel(),
    )
    learner, round_index = is_selected.nonzero()
    durations_s = {
        name: [value] * len(learner) for name, value in (("total_s", 5), ("upload_s", 3), ("download_s", 1))
    }
    transfers = Transfers(
        device=learner, end_s=START_S + 10 * round_index + 6, download_bytes=0 * learner, **durations_s
    )
    labels = tuple(format_rnti_label(1, 0x4601 + index) for index in range(4))
    header = {"epoch": 0, "sequence": 0}
    client.report(
        Telemetry(source="gnb", complete_until_s=ran_start_s + 200, names=labels, radio=radio, **header)
    )
    client.report(
        Telemetry(source="job", complete_until_s=START_S + 200, names=names, transfers=transfers, **header)
    )

    result = json.loads(airtakt("devices", "--suggest", "--apply", *options).stdout)
    assert [(match["device"], match["label"]) for match in result["suggestions"]] == [
        ("a", labels[3]),
        ("b", labels[2]),
    ]
    assert {"c", "d"} <= set(result["uncertain"])
    assert [device.name for device in client.devices() if device.bindings] == ["a", "b"]
