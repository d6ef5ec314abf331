from collections import Counter

import numpy as np
import pytest
from tests.support.sites import ScriptedSite

from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import BARE, Rules

CELLS = np.arange(18) % 3


def make_site():
    return ScriptedSite(np.linspace(20, 16, 18), CELLS)


def count_by_cell(scripted, plan):
    counts = Counter(CELLS[scripted.names.index(name)] for name in plan.devices)
    return [counts[cell] for cell in range(3)]


@pytest.mark.parametrize("fastest_cell", [0, 1, 2, None])
def test_it_settles_on_the_fastest_cell_load(fastest_cell):
    """Loading `fastest_cell` shortens a round, and loading any other cell lengthens it."""
    scripted = make_site()
    controller = Controller(scripted.site, load_policy("cell-search"), BARE)

    def compute_duration_s(plan):
        counts = count_by_cell(scripted, plan)
        return 1.0 if max(counts) == 2 else 0.7 if np.argmax(counts) == fastest_cell else 1.5

    plans = [scripted.run_round(controller, 6, round_duration_s=compute_duration_s)[0] for _ in range(14)]
    assert {compute_duration_s(plan) for plan in plans[7:]} == {1.0 if fastest_cell is None else 0.7}


def test_under_the_floor_it_balances_the_cells_around_the_due_learners():
    scripted = make_site()
    controller = Controller(scripted.site, load_policy("cell-search"), Rules(guard=False))
    plans = [scripted.run_round(controller, 6)[0] for _ in range(30)]
    assert not any(plan.added_by_floor for plan in plans[1:])
    assert {name for plan in plans for name in plan.devices} == set(scripted.names)
    assert np.median([np.ptp(count_by_cell(scripted, plan)) for plan in plans]) <= 1
