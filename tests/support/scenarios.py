"""A small scenario for tests that run many rounds."""

from airtakt_twin.scenario import load_scenario

SMALL = [
    "cells.count=2",
    "urllc.robot.count=2",
    "learners.learner.count=8",
    "training.min_updates=3",
    "training.model_bytes=2e5",
]
SMALL_OPTIONS = [word for setting in SMALL for word in ("--set", setting)]
RELEASED_PRESET = (
    "phy.cqi_period_s=0.02",
    "mac.uplink_grant_slots=2",
    "services.urllc.max_rank=2",
    "services.urllc.target_bler=0.1",
    "services.urllc.outer_loop_step_db=0.5",
)
"""Overrides that give `paper` its values of release 0.1.0."""


def make_small_scenario(*settings):
    return load_scenario("paper", [*SMALL, *settings])
