from math import exp, inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airtakt.core.errors import InputError
from airtakt.core.features.set_state import compute_input_coverage
from airtakt.core.inventory import Binding, Device, Role
from airtakt.core.selection import select_devices
from airtakt.core.state.network import MAX_UNBOUND, RADIO_TIME_CONSTANT_S
from airtakt.core.state.samples import SampleBuffer
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Packets, Radio, Telemetry


def make_radio_batch(number, names, rows, source="ran"):
    """`rows` are (device, end_s, cqi)."""
    device, end_s, cqi = zip(*rows, strict=True)
    radio = Radio(device=device, direction=[1] * len(rows), end_s=end_s, interval_s=[1] * len(rows), cqi=cqi)
    return Telemetry(
        source=source, epoch=0, sequence=number, complete_until_s=max(end_s), names=names, radio=radio
    )


def make_learner(name, *labels):
    return Device(name=name, role=Role.LEARNER, bindings=tuple(Binding(label=label) for label in labels))


@given(st.lists(st.sampled_from([0.0, 4.0, 15.0, nan]), min_size=1, max_size=30), st.integers(1, 9))
def test_measurements_do_not_depend_on_batching_order_or_duplicates(values, batch_size):
    site, rows = Site(), [(0, float(second), value) for second, value in enumerate(values)]
    site.update_inventory([make_learner("a")])
    for start in range(0, len(rows), batch_size):
        site.ingest(make_radio_batch(start, ("a",), rows[: start + batch_size][::-1] * 2))
    links, measured = site.network.links, [row for row in rows if not np.isnan(row[2])]
    weights = [exp(second / RADIO_TIME_CONSTANT_S) for _, second, _ in measured]
    mean = np.average([value for *_, value in measured], weights=weights) if measured else nan
    _, last_s, last = measured[-1] if measured else (0, nan, nan)
    age_s = site.compute_age_s(links.records)[0, 1, links.measures.index("cqi")]
    assert (links.get_mean("cqi")[0, 1], links.get_last("cqi")[0, 1], age_s) == pytest.approx(
        (mean, last, len(values) - 1 - last_s), nan_ok=True
    )


def test_binding_a_label_moves_its_measurements_to_the_device():
    site = Site()
    site.update_inventory([make_learner("press")])
    site.ingest(make_radio_batch(0, ("rnti:1:0x4601", "rnti:1:0x4602"), [(0, 1.0, 9.0), (1, 1.0, 3.0)]))
    assert compute_input_coverage(site)["link_sinr_db"] == "missing"
    site.update_inventory([make_learner("press", "rnti:1:0x4602"), make_learner("lathe")])
    assert list(site.network.unbound) == [("ran", "rnti:1:0x4601")]
    np.testing.assert_equal(site.network.links.get_last("cqi")[:, 1], [nan, 3.0, 9.0])
    assert [compute_input_coverage(site)[name] for name in ("link_sinr_db", "cqi")] == ["derived", "measured"]


def test_unbound_labels_are_bounded():
    site = Site()
    for number in range(3):
        names = tuple(f"{number}-{k}" for k in range(700))
        site.ingest(make_radio_batch(number, names, [(k, float(number), float(number)) for k in range(700)]))
    assert len(site.network.links.records) == MAX_UNBOUND
    assert site.network.links.get_last("cqi")[site.network.unbound["ran", "2-0"], 1] == 2


def test_rejected_inventory_update_is_atomic():
    site = Site()
    site.update_inventory([make_learner("a", "x")])
    with pytest.raises(InputError, match="bound to both"):
        site.update_inventory([make_learner("c"), make_learner("b", "x")])
    with pytest.raises(InputError, match="nope"):
        site.update_inventory([make_learner("c"), Device(name="s", role=Role.SENSOR, sensor_class="nope")])
    assert list(site.devices) == ["a"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"device": [0, 0], "sent_s": [1.0]}, "sent_s has 1 values"),
        ({"device": [0], "sent_s": [nan]}, "sent_s is nan in row 0"),
        ({"device": [0, 0], "sent_s": [1, 2], "delay_s": [nan, inf]}, "delay_s is inf in row 1"),
        ({"device": [0], "sent_s": [1.7e12]}, "sent_s is 1700000000000"),
    ],
)
def test_validation_error_names_the_column(columns, message):
    with pytest.raises(InputError, match=message):
        Packets(**columns)


def test_percentiles_match_numpy():
    rng, samples = np.random.default_rng(0), SampleBuffer()
    keys, values = rng.integers(0, 3, 999), rng.random(999).astype(np.float32)
    for part in np.array_split(np.arange(999), 4):
        samples.add(keys[part], values[part])
    expected = [np.percentile(values[keys == key], (1, 50, 99), method="inverted_cdf") for key in range(3)]
    np.testing.assert_equal(samples.compute_percentiles(4, (1, 50, 99)), [*expected, [nan] * 3])


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.0, 0.5, -0.1, 0.2], {0, 1, 3}),
        ([-0.9, -0.2, 0.1, -0.3], {1, 2}),
        ([-0.5, nan, -0.5, -0.5], {0, 2}),
    ],
)
def test_selection_is_equation_13(scores, expected):
    assert set(select_devices(np.array(scores), 2)) == expected
