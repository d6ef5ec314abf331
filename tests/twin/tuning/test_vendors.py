"""Vendor syntax, with the keys, units and defaults of each vendor's source or manual."""

import json
import re

import pytest
import yaml

from airtakt.core.errors import InputError
from airtakt_twin.scenario import load_scenario
from airtakt_twin.tuning.changes import ChangeSet
from airtakt_twin.tuning.vendors import format_vendor_settings
from airtakt_twin.tuning.vendors.ocudu_files import OcuduFile, apply_files, list_fixed_keys, match_cells

RANGES = [[0, 40], [40, 106]]
CONFIG = """\
# Hall 3.
cell_cfg:
  channel_bandwidth_MHz: 40       # Licensed.
  plmn: "00101"
  pusch:
    p0_nominal_with_grant: -90    # Measured.

# One entry per radio.
cells:
  - pci: 12  # East

  # The loading dock.
  - pci: 11

log:
  all_level: warning
"""


def make_changes(profile, both=None, **settings):
    before = load_scenario("strict", [f"ran.profile={profile}", "cells.count=2", "carrier.tdd_pattern=DDDSU"])
    before = before.apply_overrides({"ran.cell_ids": [11, 12]})
    overrides = {"ran.uplink": both or {}, "ran.downlink": both or {}}
    return ChangeSet(
        before, before.apply_overrides(overrides | {k.replace("__", "."): v for k, v in settings.items()})
    )


@pytest.fixture
def load_config(tmp_path):
    def write_and_load(text):
        (path := tmp_path / "gnb.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return OcuduFile(path)

    return write_and_load


def test_ocudu_yaml():
    link = {"prb_ranges": RANGES, "target_bler": 0.0001, "outer_loop_limit_db": 19, "mcs_table": 3}
    changes = make_changes("ocudu", link, ran__uplink__power_offset_db=6, carrier__tdd_pattern="DDSUU")
    shared = {"mcs_table": "qam64lowse", "olla_target_bler": 0.0001}
    assert yaml.safe_load(format_vendor_settings(changes).text) == {
        "cell_cfg": {
            "pusch": shared
            | {"olla_snr_inc_step": 0.0001, "olla_max_snr_offset": 19, "p0_nominal_with_grant": -74},
            "pdsch": shared | {"olla_cqi_inc_step": 0.0001, "olla_max_cqi_offset": 10},
            "tdd_ul_dl_cfg": {"dl_ul_tx_period": 5, "nof_dl_slots": 2, "nof_ul_slots": 2},
        },
        "cells": [
            {"pci": pci} | {channel: {"start_rb": first, "end_rb": end} for channel in ("pusch", "pdsch")}
            for pci, (first, end) in zip((11, 12), RANGES, strict=True)
        ],
    }


def test_oai_keys():
    link = {"prb_ranges": [[20, 106]] * 2, "urllc_prb_ranges": [[0, 10], [10, 20]], "target_bler": 0.01}
    changes = make_changes(
        "oai", link, ran__uplink__min_mcs=9, ran__downlink__mcs_table=1, carrier__tdd_pattern="DDDDSUUUUU"
    )
    text, notes = format_vendor_settings(changes)
    assert {
        "ul_min_mcs = 9;",
        "dl_bler_target_lower = 0.005;",
        "ul_bler_target_upper = 0.015;",
        "force_256qam_off = 1;",
        "dl_UL_TransmissionPeriodicity = 6;",  # 5 ms
        "nrofUplinkSlots = 5;",
        "bwp_list = ({ scs = 1; bwpStart = 20; bwpSize = 86; }, { scs = 1; bwpStart = 10; bwpSize = 10; });",
    } <= set(text.splitlines())
    assert any("ci trigger_bwp_switch 2" in note for note in notes)


def test_amarisoft_members():
    changes = make_changes(
        "amarisoft",
        {"prb_ranges": RANGES, "urllc_mcs_table": 3, "outer_loop_limit_db": 19},
        ran__uplink__urllc_max_mcs=6,
        ran__downlink__max_rank=1,
    )
    blocks = re.split(r"/\*.*\*/", format_vendor_settings(changes).text)[1:]
    common, _, second = (json.loads(f"{{{block.strip().rstrip(',')}}}") for block in blocks)
    assert common == {"pusch": {"ul_snr_adapt_amp": 19}, "pdsch": {"n_layer": 1, "cqi_adapt_amp": 10}}
    part = {"ul_bwp_rb_start": 40, "ul_bwp_l_crb": 66}
    assert second["first_active_ul_bwp_id"] == 1
    assert second["ul_bwp"] == [
        {"bwp_id": 1} | part,
        {"bwp_id": 2, "pusch": {"mcs_table": "qam64LowSE", "max_mcs": 6}} | part,
    ]


def test_the_generic_table_has_every_change():
    changes = make_changes("generic", ran__uplink__prb_ranges=RANGES, ran__downlink__urllc_max_mcs=6)
    assert changes.format_table()[1] == [
        ["Maximum MCS of URLLC devices", "downlink", "28", "6"],
        ["PRBs of PCI 11", "uplink", "0-105", "0-39"],
        ["PRBs of PCI 12", "uplink", "0-105", "40-105"],
    ]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_patch_only_adds_lines_and_reads_back_as_the_tuned_scenario(load_config, encode):
    changes = make_changes("ocudu", {"prb_ranges": RANGES, "target_bler": 0.001, "max_mcs": 20})
    file = load_config(encode(CONFIG))
    text = file.patch(changes, match_cells([file], changes.after)[0])
    lines = iter(text.splitlines())
    assert all(line in lines for line in CONFIG.splitlines())
    for comment in ("# One entry per radio.\ncells:", "  # The loading dock.\n  - pci: 11", "\n\nlog:"):
        assert comment in text
    assert yaml.safe_load(text)["cells"][0]["pdsch"] == {"start_rb": 40, "end_rb": 106}  # PCI 12.
    assert apply_files([load_config(text)], changes.before).ran.model_dump() == changes.after.ran.model_dump()


def test_a_patch_keeps_the_indentation(load_config):
    text = "cell_cfg:\n    pdsch:\n        nof_harqs: 8\ncells:\n- pci: 11\n- pci: 12\n"
    patched = load_config(text).patch(make_changes("ocudu", ran__downlink__max_mcs=9), [0, 1])
    assert patched == text.replace("8\n", "8\n        max_ue_mcs: 9\n")


def test_the_file_replaces_the_scenarios_settings(load_config):
    tuned = make_changes("ocudu", {"prb_ranges": RANGES, "target_bler": 0.001}).after
    assert apply_files([load_config(CONFIG)], tuned).ran.downlink.model_dump(exclude_none=True) == {}


def test_the_power_target_moves_from_the_files_value(load_config):
    file = load_config(
        CONFIG.replace("  - pci: 11\n", "  - pci: 11\n    pusch: {p0_nominal_with_grant: -80}\n")
    )
    patched = yaml.safe_load(file.patch(make_changes("ocudu", ran__uplink__power_offset_db=6), [1, 0]))
    assert patched["cell_cfg"]["pusch"] == {"p0_nominal_with_grant": -84}
    assert patched["cells"] == [{"pci": 12}, {"pci": 11, "pusch": {"p0_nominal_with_grant": -74}}]


def test_cells_that_share_an_anchor_get_their_own_ranges(load_config):
    file = load_config(
        "cells:\n- &first\n  pci: 11\n  pdsch: &shared\n    nof_harqs: 8\n- <<: *first\n  pci: 12\n"
    )
    cells = yaml.safe_load(file.patch(make_changes("ocudu", {"prb_ranges": RANGES}), [0, 1]))["cells"]
    assert [cell["pdsch"] for cell in cells] == [
        {"nof_harqs": 8, "start_rb": a, "end_rb": b} for a, b in RANGES
    ]
    assert [cell["pusch"]["start_rb"] for cell in cells] == [0, 40]


def test_closed_loop_power_control_is_left_alone(load_config):
    file = load_config("cell_cfg:\n  pusch:\n    enable_cl_loop_pw_control: true\n")
    assert list_fixed_keys([file]) == {"ran.uplink.power_offset_db"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither cell_cfg nor cells"),
        ("cells: [", "is not YAML"),
        (CONFIG.encode("utf-16"), "is not YAML in UTF-8"),
        ("cells: 3", "must be mappings"),
        (CONFIG.replace("pci: 11", "pci: 13"), "needs PCI 11"),
        (CONFIG.replace("MHz: 40", "MHz: 20"), "bandwidth_mhz = 20 but the scenario has 40"),
        (CONFIG.replace("p0_nominal_with_grant", "mcs_table"), "mcs_table is -90"),
        (CONFIG.replace("pci: 11", "{pci: 11, pdsch: {max_ue_mcs: 9}}"), "differ in ran.downlink.max_mcs"),
    ],
)
def test_unusable_files_are_refused(load_config, text, message):
    with pytest.raises(InputError, match=message):
        apply_files([load_config(text)], make_changes("ocudu").before)
