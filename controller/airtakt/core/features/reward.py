"""The reward of a round (Ganjalizadeh et al., eq. 14)."""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.state.site import Site

MIN_BUDGET_ACCRUAL_S = 1.0
URLLC_WEIGHT = 0.5
"""The paper's nu."""


def compute_urllc_reward(availability: Floats, required: Floats) -> float:
    """Return 1 if all measured flows meet `required`, decaying exponentially with the largest shortfall.

    The paper's zeta is 100 at a requirement of 0.99. Here it is 1 / (1 - requirement), which is equal at 0.99
    and gives stricter requirements the precision that the paper specifies.
    """
    shortfall = (required - availability) / np.maximum(1 - required, 1e-9)
    return float(np.exp(-np.fmax.reduce(shortfall, initial=0)))


def compute_budget_share(site: Site, run: str) -> float:
    """Return how much of the error budgets the last round of `run` used, from 0 to 1.

    It is 1 - exp(-x), where x sums each flow's downtime over its budget before the round. That budget counts
    as at least what accrues in `MIN_BUDGET_ACCRUAL_S`.
    """
    downtime_s = site.availability.flows["downtime_s"] - site.find_job(run).flows["downtime_at_plan_s"]
    budget_s = np.maximum(site.budgets.balance_s + downtime_s, site.budgets.rate * MIN_BUDGET_ACCRUAL_S)
    return float(-np.expm1(-(downtime_s / budget_s).sum()))


def compute_delay_reward(delay_s: float, timeout_s: float) -> float:
    """Return the unused fraction of `timeout_s`, in [0, 1]."""
    return max(timeout_s - delay_s, 0) / timeout_s


def compute_reward(availability: Floats, required: Floats, delay_s: float, timeout_s: float) -> float:
    """Return the weighted reward. `availability` is per flow over the round, NaN if unmeasured."""
    urllc = compute_urllc_reward(availability, required)
    return URLLC_WEIGHT * urllc + (1 - URLLC_WEIGHT) * compute_delay_reward(delay_s, timeout_s)
