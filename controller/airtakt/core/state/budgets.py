"""The error budget of each URLLC flow, and the charging of downtime to jobs or to the background.

All times are on a flow's observed-time clock, its `observed_s` counter, which clock steps do not affect.
"""

from collections.abc import Sequence

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, Records, State, find_run_bounds, reindex_records
from airtakt.core.records import make_default_record, restore_records
from airtakt.core.reductions import has_any
from airtakt.core.state.availability import DIRECTIONS, Availability
from airtakt.core.state.background import BLOCK_S, DEFAULT_BACKGROUND_RECORD, BackgroundEstimator
from airtakt.core.state.intervals import Intervals
from airtakt.core.state.jobs import Job
from airtakt.core.state.tracks import get_previous

USABLE_BUDGET_FRACTION = 0.95
"""The usable fraction of the error budget. The rest is a margin for rounds with excess downtime."""
BACKGROUND_SHARE = 0.1
"""Learning may always add this fraction of a flow's background downtime."""
LONG_OUTAGE_S = 2.0
"""After this long in one outage, a flow shows nothing about the harm of rounds."""
PEAK_FACTOR = 2.0
"""A round is charged at most one full budget, or this multiple of the job's second-largest recent cost."""
_CONTIGUITY_TOLERANCE_S = 1e-6

DEFAULT_BUDGET_RECORD = make_default_record(
    {
        "observed_s": 0.0,
        # The requirement's balance, which pays all downtime, and learning's, which pays what rounds add.
        "budget_s": 0.0,
        "learning_budget_s": 0.0,
        "background_rate": 0.0,
        "rounds_downtime_s": 0.0,
        # The latest outage, and whether the rest of it is an isolated event that no round pays for.
        "outage_start_s": -np.inf,
        "outage_end_s": -np.inf,
        "outage_idle_position_s": 0.0,
        "outage_exempt": False,
        # The estimated balance of rounds that no records cover, and whether the flow was unmonitored then.
        "estimated_change_s": 0.0,
        "estimated": False,
    }
)
"""A stored record."""


class ErrorBudgets:
    """The budgets of a site's flows. Array attributes have one entry per flow and follow each batch."""

    def __init__(self, availability: Availability) -> None:
        self._availability = availability
        self._pending_downtime: list[Intervals] = []
        availability.downtime_listeners.append(self._pending_downtime.append)
        self.accounts: Records = np.full(0, DEFAULT_BUDGET_RECORD)
        self.background = BackgroundEstimator()
        self.clock_s = 0.0
        """Time as the outcomes of rounds report it. It stands in for the observed time of stale flows."""
        self.reindex(np.zeros(0, np.intp))

    def reindex(self, previous_flows: Ints) -> None:
        """Apply an inventory change: flow i had index `previous_flows[i]`, or is new if that is -1."""
        self.accounts = reindex_records(self.accounts, previous_flows, DEFAULT_BUDGET_RECORD)
        self.background.reindex(previous_flows)
        self.usable_rate: Floats = USABLE_BUDGET_FRACTION * self._availability.error_budget_ratio
        self._update_rates()
        self._update_balances()
        self._find_unobserved_devices()

    def export_state(self) -> State:
        """Return a copy of the budgets. The keys are part of the state format."""
        return {
            "accounts": self.accounts.copy(),
            "background": self.background.flows.copy(),
            "clock_s": np.array(self.clock_s),
        }

    def restore_state(self, state: State) -> None:
        """Restore the result of `export_state`. Call `reindex` afterwards to match it to the inventory."""
        self.accounts = restore_records(state["accounts"], DEFAULT_BUDGET_RECORD)
        self.background.flows = restore_records(state["background"], DEFAULT_BACKGROUND_RECORD)
        self.clock_s = float(state["clock_s"])

    def compute_available_s(self, unmonitored: Bools) -> Floats:
        """Return what each flow can spend. A flow that has just become `unmonitored` has no surplus."""
        return np.where(
            unmonitored & ~self.accounts["estimated"], np.minimum(self.balance_s, 0), self.balance_s
        )

    def compute_reported_s(self) -> Floats:
        """Return the measured budgets, negative if overdrawn, and at most 0 for unreachable flows."""
        accounts = self.accounts
        return np.where(self.unreachable, np.minimum(accounts["learning_budget_s"], 0), accounts["budget_s"])

    def charge_estimate(self, cost_s: Floats, unmonitored: Bools, elapsed_s: float) -> None:
        """Charge `cost_s` for a round that no records cover. `unmonitored` flows accrue for `elapsed_s`."""
        accounts = self.accounts
        accrued_s = self.compute_available_s(unmonitored) + unmonitored * self.rate * elapsed_s
        balance_s = np.where(unmonitored, np.minimum(accrued_s, self.capacity_s), accrued_s) - cost_s
        accounts["estimated_change_s"] += balance_s - self.balance_s
        accounts["estimated"] |= unmonitored
        self.balance_s: Floats = balance_s

    def apply_telemetry(self, jobs: Sequence[Job]) -> bool:
        """Accrue the newly observed time and charge its downtime. Return whether any time was observed.

        `jobs` are the jobs that may have had traffic in that time.
        """
        accounts, observed_s = self.accounts, self._availability.flows["observed_s"]
        flow = (observed_s > accounts["observed_s"]).nonzero()[0]
        if not len(flow) and not self._pending_downtime:
            return False
        from_s, until_s = accounts["observed_s"][flow], observed_s[flow]
        accounts["observed_s"][flow] = until_s
        if has_any(from_s == 0.0):
            self._find_unobserved_devices()
        elapsed_s, busy_s = until_s - from_s, _compute_busy_s(jobs, flow, from_s, until_s)
        self.background.add_idle_time(flow, np.maximum(elapsed_s - busy_s, 0))
        downtime_s, round_downtime_s = self._attribute_downtime(jobs) if self._pending_downtime else (0, 0)

        # A flow in a long outage accrues nothing; `charge_estimate` paces the rounds meanwhile.
        is_up = ~self._find_long_outages(flow)
        if has_any(starts_block := is_up & (until_s // BLOCK_S > from_s // BLOCK_S)):
            self._estimate_background(flow[starts_block])
        budget_s, learning_s = accounts["budget_s"], accounts["learning_budget_s"]
        if has_any(accounts["estimated_change_s"] != 0.0):
            self._settle_estimates(flow[is_up])
        accrued_s = self.rate[flow] * elapsed_s + accounts["background_rate"][flow] * busy_s
        budget_s[flow] += self.usable_rate[flow] * elapsed_s * is_up
        learning_s[flow] += accrued_s * is_up
        np.minimum(learning_s - round_downtime_s, self.capacity_s, out=learning_s)
        np.minimum(budget_s, self.usable_rate * self._availability.window_s, out=budget_s)
        # Downtime that no round caused can add at most one full budget to the debt.
        np.maximum(budget_s - downtime_s, np.minimum(learning_s, 0) - self.capacity_s, out=budget_s)
        self._update_balances()
        return True

    def _estimate_background(self, flow: Ints) -> None:
        """Update the background rate of each of `flow` from its idle downtime."""
        rates, previous_rates = self.background.compute_rates(flow), self.accounts["background_rate"]
        if rates.any() or previous_rates.any():
            # Without idle time, only the total downtime can show that a flow was repaired.
            previous_rates[flow] = np.fmin(rates, 1 - self._availability.compute_windowed()[flow])
            self._update_rates()

    def _update_rates(self) -> None:
        background_rate = self.accounts["background_rate"]
        self.unreachable: Bools = background_rate > self.usable_rate
        """Whether the flow misses its requirement without learning traffic."""
        self.rate: Floats = np.maximum(self.usable_rate - background_rate, BACKGROUND_SHARE * background_rate)
        """The downtime per second that learning may add."""
        self.capacity_s: Floats = self.rate * self._availability.window_s
        """The most that learning can save up."""

    def _update_balances(self) -> None:
        accounts = self.accounts
        # The requirement's balance cannot recover once the background takes nearly all that it accrues.
        is_exhausted = accounts["background_rate"] * (1 + BACKGROUND_SHARE) > self.usable_rate
        balance_s = np.where(is_exhausted, accounts["learning_budget_s"], accounts["budget_s"])
        self.balance_s = balance_s + accounts["estimated_change_s"]
        self.in_long_outage = self._find_long_outages(slice(None))

    def _find_unobserved_devices(self) -> None:
        is_observed = self.accounts["observed_s"].reshape(-1, DIRECTIONS).any(axis=1)
        self.unobserved_devices: Ints = np.flatnonzero(~is_observed)
        """The indices of the URLLC devices that have never had a packet record."""

    def _find_long_outages(self, flow: Ints | slice) -> Bools:
        accounts = self.accounts
        end_s = accounts["outage_end_s"][flow]
        is_open = end_s >= accounts["observed_s"][flow] - _CONTIGUITY_TOLERANCE_S
        in_long_outage: Bools = is_open & (end_s > accounts["outage_start_s"][flow] + LONG_OUTAGE_S)
        return in_long_outage

    def _settle_estimates(self, flow: Ints) -> None:
        """Drop the estimates for records that were only late, and keep the debt of unmonitored rounds."""
        accounts = self.accounts
        debt_s = np.minimum(accounts["estimated_change_s"][flow], 0) * accounts["estimated"][flow]
        accounts["budget_s"][flow] += debt_s
        accounts["learning_budget_s"][flow] += debt_s
        accounts["estimated_change_s"][flow], accounts["estimated"][flow] = 0, False

    def _attribute_downtime(self, jobs: Sequence[Job]) -> tuple[Floats, Floats]:
        """Charge each pending outage to the jobs that had traffic when it began, or else to the background.

        Return each flow's total charge, and the part that is due to rounds.
        """
        accounts, flow_count = self.accounts, len(self.accounts)
        flow, start_s, end_s, outage_start_s, is_continued = self._pop_outages()
        is_exempt = is_continued & accounts["outage_exempt"][flow]
        accounts["outage_exempt"][flow] = is_exempt
        downtime_s = end_s - start_s
        is_due_to = [_is_busy(job.flows, flow, outage_start_s) for job in jobs]
        job_counts = sum(is_due_to, np.zeros(len(flow)))
        share_s = downtime_s * ~is_exempt / np.maximum(job_counts, 1)
        round_downtime_s = np.zeros(flow_count)
        for job, is_due in zip(jobs, is_due_to, strict=True):
            if has_any(is_due):
                round_downtime_s += self._charge_job(job, flow, share_s * is_due, outage_start_s)
        accounts["rounds_downtime_s"] += round_downtime_s

        # A whole outage counts in the block where it began, so that a long one is a single outlier.
        is_idle, now_s = job_counts == 0, accounts["observed_s"][flow]
        idle_age_s = now_s - outage_start_s - _compute_busy_s(jobs, flow, outage_start_s, now_s)
        position_s = np.maximum(self.background.flows["idle_s"][flow] - idle_age_s, 0)
        position_s = np.where(is_continued, accounts["outage_idle_position_s"][flow], position_s)
        accounts["outage_idle_position_s"][flow] = position_s
        self.background.add_downtime(flow, position_s, downtime_s * is_idle)
        return round_downtime_s + np.bincount(flow, downtime_s * is_idle, flow_count), round_downtime_s

    def _pop_outages(self) -> tuple[Ints, Floats, Floats, Floats, Bools]:
        """Return the pending intervals in order, with their outage's start and whether it began earlier."""
        accounts = self.accounts
        flow, start_s, end_s = map(np.concatenate, zip(*self._pending_downtime, strict=True))
        self._pending_downtime.clear()
        order = np.lexsort((start_s, flow))
        flow, start_s, end_s = flow[order], start_s[order], end_s[order]
        first_rows, last_rows = find_run_bounds(flow)
        flows = flow[first_rows]
        previous_end_s = get_previous(end_s, first_rows, accounts["outage_end_s"][flows])
        is_new = np.abs(start_s - previous_end_s) > _CONTIGUITY_TOLERANCE_S
        first_row_of_outage = np.arange(len(flow)) * is_new
        first_row_of_outage[first_rows] = first_rows
        first_row_of_outage = np.maximum.accumulate(first_row_of_outage)
        outage_start_s = np.where(is_new, start_s, accounts["outage_start_s"][flow])[first_row_of_outage]
        accounts["outage_start_s"][flows] = outage_start_s[last_rows]
        accounts["outage_end_s"][flows] = end_s[last_rows]
        return flow, start_s, end_s, outage_start_s, ~is_new[first_row_of_outage]

    def _charge_job(self, job: Job, flow: Ints, downtime_s: Floats, outage_start_s: Floats) -> Floats:
        """Add `downtime_s` to the job's round, and return each flow's charge within the round's limit."""
        flows = job.flows
        limit_s, previous_s = self.compute_charge_limit_s(job), flows["round_downtime_s"].copy()
        flows["round_downtime_s"] += np.bincount(flow, downtime_s, len(flows))
        is_late = (job.counters.open_round < 0) | (outage_start_s < flows["start_s"][flow])
        flows["late_downtime_s"] += np.bincount(flow, downtime_s * is_late, len(flows))
        charge_s: Floats = np.minimum(flows["round_downtime_s"], limit_s) - np.minimum(previous_s, limit_s)
        self.accounts["outage_exempt"] |= flows["round_downtime_s"] > np.maximum(limit_s, previous_s)
        flows["downtime_s"] += charge_s
        flows["reserved_s"] = np.maximum(flows["reserved_s"] - charge_s, 0)
        return charge_s

    def compute_charge_limit_s(self, job: Job) -> Floats:
        """Return the most that one round of `job` pays. Downtime beyond it is an isolated event."""
        background_s = self.accounts["background_rate"] * job.counters.open_timeout_s
        limit_s: Floats = np.maximum(self.capacity_s + background_s, PEAK_FACTOR * job.flows["second_peak_s"])
        return limit_s


def _is_busy(flows: Records, flow: Ints, time_s: Floats) -> Bools:
    in_round = (time_s >= flows["start_s"][flow]) & (time_s < flows["end_s"][flow])
    in_previous = (time_s >= flows["previous_start_s"][flow]) & (time_s < flows["previous_end_s"][flow])
    is_busy: Bools = in_round | in_previous
    return is_busy


def _compute_busy_s(jobs: Sequence[Job], flow: Ints, from_s: Floats, until_s: Floats) -> Floats:
    """Return how much of each interval has the traffic of at least one of `jobs`."""
    if not jobs:
        return np.zeros(len(flow))
    starts_s = [job.flows[name][flow] for name in ("previous_start_s", "start_s") for job in jobs]
    ends_s = [job.flows[name][flow] for name in ("previous_end_s", "end_s") for job in jobs]
    # Sorting starts and ends separately leaves the union unchanged, and makes the overlaps consecutive.
    start_s = np.minimum(np.maximum(starts_s, from_s), until_s)
    end_s = np.minimum(np.maximum(ends_s, start_s), until_s)
    end_s.sort(axis=0)
    start_s.sort(axis=0)
    start_s[1:] = np.maximum(start_s[1:], end_s[:-1])
    busy_s: Floats = (end_s - start_s).sum(axis=0)
    return busy_s
