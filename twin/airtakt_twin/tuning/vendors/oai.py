"""OpenAirInterface's keys (`doc/MAC/mac-usage.md`, `openair2/GNB_APP/MACRLC_nr_paramdef.h`)."""

import math

import numpy as np

from airtakt_twin.engine.link_adaptation import BLER_BOUNDS
from airtakt_twin.radio.channel import compute_noise_w
from airtakt_twin.tuning.changes import ChangeSet

_PREFIXES, _QAM256_OFF_KEYS = ("ul", "dl"), ("force_UL256qam_off", "force_256qam_off")
_PERIODS_MS = (0.5, 0.625, 1, 1.25, 2, 2.5, 5, 10)
"""`dl_UL_TransmissionPeriodicity` is an index into these."""


def format_settings(changes: ChangeSet) -> str:
    """Return libconfig lines, under comments that name their sections. Each cell is one gNB process."""
    mac: dict[str, object] = {}
    gnb: dict[str, object] = {}
    for direction, prefix in enumerate(_PREFIXES):
        for key, value in changes.get_link_changes(direction).items():
            if key == "mcs_table":
                gnb[_QAM256_OFF_KEYS[direction]] = int(value == 1)
            elif key == "max_rank":
                (gnb if direction else mac)["maxMIMO_layers" if direction else "ul_max_layers"] = value
            elif key == "target_bler":
                for name, factor in zip(("lower", "upper"), BLER_BOUNDS, strict=True):
                    mac[f"{prefix}_bler_target_{name}"] = np.format_float_positional(round(factor * value, 9))
            else:
                mac[f"{prefix}_{key}"] = value
    if changes.power_step_db:
        mac["pusch_TargetSNRx10"] = 10 * _compute_target_snr_db(changes)
    sections = {"MACRLCs of every cell": mac, "gNBs of every cell": gnb}
    carrier = changes.after.carrier
    if changes.has_new_tdd_pattern:
        sections["gNBs.servingCellConfigCommon of every cell"] = {
            "dl_UL_TransmissionPeriodicity": _PERIODS_MS.index(
                round(len(carrier.tdd_pattern) * carrier.slot_s * 1e3, 3)
            ),
            "nrofDownlinkSlots": carrier.tdd_pattern.count("D"),
            "nrofUplinkSlots": carrier.tdd_pattern.count("U"),
        }
    if changes.has_new_ranges:
        numerology = round(math.log2(carrier.subcarrier_spacing_khz / 15))
        for label, urllc_range, other_range in zip(changes.cell_labels, *changes.get_ranges(0), strict=True):
            parts = [
                f"{{ scs = {numerology}; bwpStart = {first}; bwpSize = {end - first}; }}"
                for first, end in [other_range, urllc_range][: 1 + changes.has_urllc_bandwidth_part]
            ]
            sections[f"gNBs of {label}"] = {"first_active_bwp": 1, "bwp_list": f"({', '.join(parts)})"}
    return "\n".join(
        f"# In {title}\n" + "".join(f"{key} = {value};\n" for key, value in keys.items())
        for title, keys in sections.items()
        if keys
    )


def list_notes(changes: ChangeSet) -> list[str]:
    """Return what applying the settings needs, and what is unverified."""
    notes = ["OpenAirInterface reads these keys at start: restart each gNB, which disconnects its devices."]
    if changes.has_new_ranges:
        notes.append("Unverified: bandwidth parts that exclude the SSB, which not every device supports.")
    if changes.has_urllc_bandwidth_part:
        notes.append(
            "After each attach or handover, move every URLLC device to bandwidth part 2 with the telnet "
            "command `ci trigger_bwp_switch 2 RNTI`. Unverified: disjoint bandwidth parts under load."
        )
    return notes


def _compute_target_snr_db(changes: ChangeSet) -> int:
    scenario = changes.after
    noise_w = (
        compute_noise_w(scenario, np.array(scenario.cells.noise_figure_db)) * 180e3 / scenario.carrier.prb_hz
    )
    return round(changes.p0_dbm - 30 - 10 * math.log10(noise_w))
