import pytest

from airtakt_twin.tuning import search
from airtakt_twin.tuning.trials import Condition


@pytest.fixture
def short_search(monkeypatch):
    """Run every stage of the search with few episodes."""
    monkeypatch.setattr(search, "SCREENING_SEED_COUNT", 1)
    monkeypatch.setattr(search, "BEAM_WIDTHS", (1,))
    monkeypatch.setattr(search, "HALVING_RUNGS", ((3, 1, 10),))
    monkeypatch.setattr(search, "JOB_ROUND_COUNT", 10)
    monkeypatch.setattr(search, "CONFIRMATION_SEED_COUNTS", {Condition.NOMINAL: 2, Condition.PERTURBED: 1})
