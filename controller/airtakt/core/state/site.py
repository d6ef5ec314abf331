"""One site: its measurements and the bookkeeping of its rounds, updated by both the twin and the daemon."""

from collections.abc import Collection, Iterable

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, State, extract_state, map_previous_indices, merge_states
from airtakt.core.errors import InputError
from airtakt.core.reductions import has_all, has_any
from airtakt.core.rounds import FULL_BITS, Plan, RoundOutcome, RoundRequest
from airtakt.core.state import round_costs
from airtakt.core.state.attribution import HarmAttribution
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.budgets import ErrorBudgets
from airtakt.core.state.ingestion import MeasuredSite
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.jobs import Job, export_jobs, restore_jobs
from airtakt.core.state.sources import Receipt
from airtakt.core.telemetry import Telemetry

MAX_INACTIVE_JOBS, MAX_JOBS, MAX_JOB_STATE_BYTES = 32, 256, 64_000_000
"""Beyond these limits the least recently planned job is forgotten. If it returns, it starts as a new job."""
JOB_IDLE_S = 30.0
"""A job becomes inactive, and releases its reserved budget, this long after its traffic has ended."""

_ROUND_COUNTERS = ["packets", "missed", "outages", "downtime_s"]


class Site(MeasuredSite):
    """The inventory of a site and all state derived from its telemetry and rounds."""

    def __init__(self, window_s: float = 300.0) -> None:
        """`window_s` is the length of the availability window, in observed time."""
        super().__init__(window_s)
        self.budgets = ErrorBudgets(self.availability)
        self.attribution = HarmAttribution()
        self.jobs: dict[str, Job] = {}
        """By run, from the least to the most recently planned."""
        self.active_jobs: list[Job] = []
        self._counters_at_plan = np.zeros((len(_ROUND_COUNTERS), 0))

    def ingest(self, batch: Telemetry) -> Receipt:
        """Apply one batch and charge its downtime. Raises `LimitError` past a limit of the site."""
        receipt = super().ingest(batch)
        if self.budgets.apply_telemetry(self.active_jobs):
            now_s = self.budgets.accounts["observed_s"]
            for job in self.active_jobs.copy():
                # A flow that was added after the job's last plan has no interval.
                if has_any((now_s > job.flows["end_s"] + JOB_IDLE_S) & (job.flows["end_s"] > 0)):
                    self._deactivate_job(job)
        return receipt

    def end_source(self, name: str) -> None:
        """Process the buffered packets of the source `name`, and charge their downtime."""
        super().end_source(name)
        self.budgets.apply_telemetry(self.active_jobs)

    def get_learner_indices(self, names: Iterable[str]) -> Ints:
        """Return the learner index of each of `names`, skipping names that are not current learners."""
        index = self.inventory.learner_index
        return np.array([index[name] for name in names if name in index], np.intp)

    def get_increase_since_plan(self, counter: str) -> Floats:
        """Return each flow's increase in `counter` since the last plan of any job."""
        increase: Floats = (
            self.availability.flows[counter] - self._counters_at_plan[_ROUND_COUNTERS.index(counter)]
        )
        return increase

    def find_job(self, run: str) -> Job:
        """Return the job `run`. If it has planned no round, return a new job without adding it."""
        if job := self.jobs.get(run):
            return job
        job = Job(run, len(self.inventory.learners), len(self.budgets.accounts))
        if self.jobs:
            round_costs.inherit_costs(job, next(reversed(self.jobs.values())))
            round_costs.update_requirements(job, self.budgets)
        return job

    def find_open_job(self, run: str, round_: int) -> Job | None:
        """Return the job `run` if `round_` is its open round."""
        job = self.jobs.get(run)
        return job if job and job.counters.open_round == round_ else None

    def find_unmonitored_flows(self, stale_sources: Collection[str] = ()) -> Bools:
        """Return a mask of the flows that have had records, but are stale, down or in maintenance."""
        is_measured = self.find_live_flows(stale_sources) & ~self.availability.flows["in_maintenance"]
        is_stale = (self.budgets.accounts["observed_s"] > 0) & ~is_measured
        unmonitored: Bools = is_stale | self.budgets.in_long_outage
        return unmonitored

    def begin_round(self, request: RoundRequest, plan: Plan, unmonitored: Bools | bool = False) -> Job:
        """Open the round in `plan` and return its job. An earlier open round of that job expires.

        `unmonitored` is the result of `find_unmonitored_flows` for this plan.
        """
        job = self._activate_job(plan.run)
        counters, flows = job.counters, job.flows
        if counters.open_round >= 0:
            self._close_round(job, None)
        selected = self.get_learner_indices(plan.devices)
        self.history.begin_round(selected, request.model_bytes)
        job.add_plan(selected)
        counters.model_bytes, counters.open_round = request.model_bytes, plan.round
        counters.open_pause_s, counters.open_guard_pause_s = plan.start_after_s, 0.0
        counters.open_timeout_s, counters.open_clock_s = plan.timeout_s, self.budgets.clock_s
        self._snapshot_counters()
        flows["observed_at_plan_s"] = self.budgets.accounts["observed_s"]
        flows["downtime_at_plan_s"] = self.availability.flows["downtime_s"]
        flows["unmonitored_at_plan"] = unmonitored
        flows["previous_start_s"], flows["previous_end_s"] = flows["start_s"], flows["end_s"]
        round_costs.schedule_traffic(job, self.budgets, plan.start_after_s)
        self.delay_samples.clear()
        self.network.sinr_samples.clear()
        return job

    def start_round(self, run: str, round_: int, waited_s: float) -> None:
        """Record that a round starts now, `waited_s` after its request. Does nothing unless it is open."""
        if job := self.find_open_job(run, round_):
            self._activate_job(run).counters.open_pause_s = waited_s
            round_costs.schedule_traffic(job, self.budgets, 0.0)

    def end_round(self, plan: Plan, outcome: RoundOutcome) -> tuple[Floats, Floats]:
        """Record `outcome`, and return each flow's downtime and observed time since its job's last plan.

        Raises `InputError` if `outcome` counts a device that is not in `plan`.
        """
        if unplanned := set(outcome.counted).difference(plan.devices):
            raise InputError(
                f"counted names {min(unplanned)[:40]!r}, which was not in the plan of this round"
            )
        job = self.find_job(plan.run)
        counters, is_open = job.counters, job.counters.open_round == plan.round
        pause_s = min(counters.open_pause_s if is_open else plan.start_after_s, outcome.delay_s)
        duration_s = outcome.delay_s - pause_s
        counters.duration_s += outcome.delay_s
        if is_open:
            counters.guard_pause_s += min(counters.open_guard_pause_s, pause_s)
            self._close_round(job, duration_s)

        selected = self.get_learner_indices(plan.devices)
        downtime_s = self.availability.flows["downtime_s"] - job.flows["downtime_at_plan_s"]
        observed_s = self.availability.flows["observed_s"] - job.flows["observed_at_plan_s"]
        if has_any(observed_s != 0.0):
            error_budget_s = self.availability.error_budget_ratio * max(duration_s, 1e-3)
            self.history.add_normalized_downtime(
                selected, float(np.log1p((downtime_s / error_budget_s).sum()))
            )
        self._update_learners(job, plan, outcome, selected, duration_s)
        return downtime_s, observed_s

    def export_state(self) -> State:
        """Return a copy of all state, without the inventory. The keys are part of the state format."""
        return super().export_state() | merge_states(
            budgets=self.budgets.export_state(),
            attribution=self.attribution.export_state(),
            jobs=export_jobs(list(self.jobs.values())),
        )

    def restore(self, state: State) -> None:
        """Restore the result of `export_state` for the devices of the current inventory, matching by name.

        Raises `KeyError` or `ValueError` if `state` is malformed.
        """
        self.budgets.restore_state(extract_state(state, "budgets"))
        self.attribution.restore_state(extract_state(state, "attribution"))
        self.jobs = {job.run: job for job in restore_jobs(extract_state(state, "jobs"))}
        self.active_jobs = [job for job in self.jobs.values() if job.counters.is_active]
        super().restore(state)

    def _activate_job(self, run: str) -> Job:
        job = self.find_job(run)
        self.jobs.pop(run, None)
        self.jobs[run] = job
        if not job.counters.is_active:
            job.counters.is_active = True
            self.active_jobs.append(job)
            inactive_jobs = [other for other in self.jobs.values() if not other.counters.is_active]
            if len(inactive_jobs) > MAX_INACTIVE_JOBS:
                del self.jobs[inactive_jobs[0].run]
            elif len(self.jobs) > min(MAX_JOBS, max(MAX_JOB_STATE_BYTES // (job.size_bytes + 1), 2)):
                self._deactivate_job(self.jobs.pop(next(iter(self.jobs))))
        return job

    def _deactivate_job(self, job: Job) -> None:
        if job.counters.is_active:
            self.active_jobs.remove(job)
        job.counters.is_active, job.counters.burst_rounds = False, 0
        job.flows["reserved_s"] = 0
        round_costs.update_requirements(job, self.budgets)

    def _close_round(self, job: Job, duration_s: float | None) -> None:
        budgets, attribution, counters = self.budgets, self.attribution, job.counters
        downtime_s, late_downtime_s = round_costs.close_round(job, budgets, duration_s)
        attribution.add_late_downtime(counters.last_closed_index, late_downtime_s)
        if has_all(np.isnan(downtime_s)):
            counters.last_closed_index = -1
            return
        counters.last_closed_index = attribution.add_round(
            job.learners["selected"],
            downtime_s,
            counters.mean_duration_s if duration_s is None else duration_s,
        )
        if (
            flow := attribution.update_findings(budgets.rate + budgets.accounts["background_rate"])
        ) is not None:
            for each_job in self.jobs.values():
                round_costs.forget_costs(each_job, flow)
                round_costs.update_requirements(each_job, budgets)

    def _update_learners(
        self, job: Job, plan: Plan, outcome: RoundOutcome, selected: Ints, duration_s: float
    ) -> None:
        delivered, learner_index = self.get_learner_indices(outcome.counted), self.inventory.learner_index
        present = [name in learner_index for name in plan.devices]
        model_share = np.add(*plan.get_transfer_bits())[present] / (2 * FULL_BITS)
        cell = self.network.get_cell_rows()[selected + len(self.inventory.urllc)] + 1
        self.history.update_airtimes(selected, cell, model_share * job.counters.model_bytes)
        self._count_failures(job, outcome, selected, delivered)
        job.add_outcome(selected, delivered, duration_s, timed_out=outcome.timed_out)
        if not outcome.timed_out:
            self.history.learners["rounds_counted"][delivered] += 1
        for field, reported in (("loss", outcome.loss), ("samples", outcome.samples)):
            for name in reported.keys() & learner_index.keys():
                job.learners[field][learner_index[name]] = reported[name]

    def _count_failures(self, job: Job, outcome: RoundOutcome, selected: Ints, delivered: Ints) -> None:
        selected_count = len(selected)
        if not outcome.timed_out:
            straggler_count = self.history.count_stragglers(delivered)
            missing_count = selected_count - len(delivered) + straggler_count
            job.failures.add_round(selected_count, missing_count, is_upper_bound=not straggler_count)
            return
        # Backoff handles a learner that keeps failing. If many fail at once, more load would not help.
        failure_count = int((job.learners["timeouts"][np.setdiff1d(selected, delivered)] == 0).sum())
        if failure_count and selected_count - len(delivered) <= max(selected_count // 4, 2):
            job.failures.add_round(selected_count, failure_count, is_upper_bound=False)

    def _apply_inventory(
        self, roster: InventoryIndex, old_urllc: tuple[str, ...], old_learners: tuple[str, ...]
    ) -> None:
        super()._apply_inventory(roster, old_urllc, old_learners)
        previous_learners = map_previous_indices(old_learners, roster.learners)
        previous_devices = map_previous_indices(old_urllc, roster.urllc)[:, None]
        previous_flows = np.where(
            previous_devices < 0, -1, previous_devices * DIRECTIONS + np.arange(DIRECTIONS)
        ).ravel()
        self.budgets.reindex(previous_flows)
        self.attribution.reindex(previous_learners, previous_flows)
        for job in self.jobs.values():
            job.reindex(previous_learners, previous_flows)
            round_costs.update_requirements(job, self.budgets)
        self._snapshot_counters()

    def _snapshot_counters(self) -> None:
        self._counters_at_plan = np.array([self.availability.flows[name] for name in _ROUND_COUNTERS], float)


def get_flow_identity(site: Site, flow: int) -> tuple[str, int]:
    """Return the device name and `Direction` of a row of `site.availability.flows`."""
    return site.inventory.urllc[flow // DIRECTIONS], flow % DIRECTIONS
