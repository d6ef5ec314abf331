"""A tuned scenario in the configuration syntax of its gNB. Nothing here contacts a RAN."""

from typing import NamedTuple

from airtakt_twin.tuning.changes import ChangeSet
from airtakt_twin.tuning.vendors import amarisoft, oai, ocudu


class VendorSettings(NamedTuple):
    text: str
    """Empty for the generic profile, whose settings `ChangeSet.format_table` lists."""
    notes: list[str]
    """What needs a restart or manual work, and what is unverified."""


def format_vendor_settings(changes: ChangeSet) -> VendorSettings:
    """Return the changed settings for the gNB of `changes.after.ran.profile`."""
    notes = [
        "These are the twin's predictions; they were not tried on a live RAN. Record before and after the "
        "change, and compare with `airtakt inspect AFTER.arrows --against BEFORE.arrows`.",
        "The twin schedules control traffic first. Give it a 5QI with a higher priority than learning.",
    ]
    if changes.after.ran.has_prb_ranges:
        notes.append(
            "The twin has no SSB, PRACH or PUCCH. They stay where they are, and take PRBs from the ranges "
            "at the carrier's edges."
        )
    if changes.has_new_tdd_pattern:
        notes.append(
            "The TDD pattern changes in all cells at once. Check that your licence and neighbouring networks "
            "allow it, and that PRACH falls in an uplink slot. --set carrier.tdd_pattern=PATTERN fixes it."
        )
    if any(changes.get_link_changes(direction).get("mcs_table") == 2 for direction in range(2)):
        notes.append("The predictions assume that every device supports 256-QAM.")
    if changes.power_step_db:
        notes.append(
            f"The uplink power target is the scenario's, moved by {changes.power_step_db:+d} dB. If your gNB "
            "has another target, move that one by the same amount."
        )
    vendor = {"ocudu": ocudu, "oai": oai, "amarisoft": amarisoft}.get(changes.after.ran.profile)
    if vendor is None:
        return VendorSettings("", [*notes, "Ask your vendor for the keys, and whether they need a restart."])
    return VendorSettings(vendor.format_settings(changes), [*vendor.list_notes(changes), *notes])
