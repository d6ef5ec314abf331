import numpy as np

from airtakt.core.rounds import Plan
from airtakt.core.telemetry import Packets
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.factory import Factory


def make_paper_factory(seed=0, **changes):
    """Return a factory of the `paper` preset. The keyword `mac__decode_slots` sets `mac.decode_slots`."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return Factory(load_scenario("paper").apply_overrides(changes), seed)


def make_flat_cell_factory(snr_db, **sections):
    """Return a single-cell factory without fading, with rank-1 downlink SINR `snr_db` per device."""
    settings = {"cells": {"count": 1}, "learners": {"learner": {"count": 1}}, "training": {"min_updates": 1}}
    factory = Factory(Scenario.from_settings(settings | sections), 0)
    noise_w = 10 ** ((-174 + 9 - 30) / 10) * 360e3
    factory.world.links.gain_lin[:, 0] = 10 ** (np.array(snr_db) / 10) * noise_w / (2 * 0.5 / 106)
    factory.world.fading[0::2], factory.world.fading[1::2] = 1, 4  # Two equal, orthogonal layers.
    return factory


def make_plan(factory, devices=None, **fields):
    """Return a plan for the next round. `devices` holds names or indices; the default is the first n."""
    request = factory.request()
    devices = range(request.min_updates) if devices is None else devices
    names = tuple(name if isinstance(name, str) else factory.scenario.learner_names[name] for name in devices)
    defaults = {
        "min_updates": request.min_updates,
        "timeout_s": request.timeout_s,
        "download_bits": (32,) * len(names),
        "upload_bits": (32,) * len(names),
    }
    return Plan(run=request.run, round=request.round, devices=names, policy="test", **defaults | fields)


def join_packets(batches):
    return Packets.join([batch.packets for batch in batches])


def has_equal_columns(first, second):
    return all(np.array_equal(values, vars(second)[name], True) for name, values in vars(first).items())
