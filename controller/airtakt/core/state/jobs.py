"""The state of each training job: its learners' history and queues, its open round and its costs."""

from dataclasses import dataclass
from math import inf, log, nan

import numpy as np

from airtakt.core.arrays import Ints, Records, State, fill_nan, reindex_records
from airtakt.core.records import make_default_record, restore_records
from airtakt.core.state.over_selection import FailureEstimator

MAX_UNATTRIBUTED_TIMEOUTS = 3
"""Rounds without any delivered update increment a learner's `timeouts` only up to this value."""
BEST_DURATION_DRIFT = 0.01
"""Added to `best_log_s` each round, so that old minima expire when conditions change."""

DEFAULT_JOB_LEARNER_RECORD = make_default_record(
    {
        "selected": False,
        "counted": False,
        "rounds_selected": 0,
        "rounds_counted": 0,
        "last_round": -1,
        "timeouts": 0,
        "loss": nan,
        "samples": nan,
        "best_log_s": nan,
        "usual_log_s": nan,
        "queue": nan,
    }
)
"""A stored record.

`selected` and `counted` refer to the job's last round, and `last_round` is the last round that selected the
learner. `timeouts` counts consecutive rounds that timed out waiting for it. `best_log_s` and `usual_log_s`
are the minimum and the moving average of the log duration of its rounds. `queue` is its virtual queue under
the participation floor, NaN until it is first eligible.
"""

DEFAULT_JOB_FLOW_RECORD = make_default_record(
    {
        # The traffic of the job's previous round and of its latest, on the flow's observed-time clock.
        "previous_start_s": -inf,
        "previous_end_s": -inf,
        "start_s": -inf,
        "end_s": -inf,
        # The flow's counters and status when the latest round was planned.
        "observed_at_plan_s": 0.0,
        "downtime_at_plan_s": 0.0,
        "unmonitored_at_plan": False,
        # Downtime: of the whole job; since its last round closed; the part of that before the open round.
        "downtime_s": 0.0,
        "round_downtime_s": 0.0,
        "late_downtime_s": 0.0,
        # The two largest downtimes of recent rounds, decayed.
        "peak_s": 0.0,
        "second_peak_s": 0.0,
        # The mean downtime and sample count of the first rounds after a pause, and of further rounds.
        "resumption_cost_s": 0.0,
        "resumption_samples": 0.0,
        "further_cost_s": 0.0,
        "further_samples": 0.0,
        # The budget that the next round needs, and the budget that the job's last pause set aside.
        "required_s": 0.0,
        "reserved_s": 0.0,
    }
)
"""A stored record."""


@dataclass(slots=True)
class JobCounters:
    """The scalar state of a job. The attribute names are part of the state format."""

    planned_rounds: int = 0
    finished_rounds: int = 0
    duration_s: float = 0.0
    """The total delay of the finished rounds, with their pauses."""
    guard_pause_s: float = 0.0
    """The part of `duration_s` that the guard imposed."""
    model_bytes: float = 2e6
    is_active: bool = False
    """Whether the job has planned a round recently."""
    open_round: int = -1
    """The number of the round that awaits its outcome, or -1."""
    open_pause_s: float = 0.0
    open_guard_pause_s: float = 0.0
    open_timeout_s: float = 0.0
    open_clock_s: float = 0.0
    """`ErrorBudgets.clock_s` when the open round was planned."""
    last_closed_index: int = -1
    """The site-wide index of the job's last round in the attribution log."""
    burst_rounds: int = 0
    """The rounds since the last pause."""
    burst_pause_s: float = 0.0
    """The accrual time that the next burst needs to amortize its resumption."""
    round_pause_s: float = 0.0
    """The accrual time that one of its rounds has cost on average, for the worst flow."""
    mean_duration_s: float = 0.0
    queue_position: int = 0
    """Reservations are served in ascending order of this value."""
    # The speed check: decayed round counts and mean log durations, and their pooled squared deviations.
    policy_weight: float = 0.0
    policy_log_s: float = 0.0
    fallback_weight: float = 0.0
    fallback_log_s: float = 0.0
    squared_deviations: float = 0.0


class Job:
    """The state of the rounds that share a `run` name."""

    def __init__(self, run: str, learner_count: int, flow_count: int) -> None:
        self.run = run
        self.learners: Records = np.full(learner_count, DEFAULT_JOB_LEARNER_RECORD)
        self.flows: Records = np.full(flow_count, DEFAULT_JOB_FLOW_RECORD)
        self.counters = JobCounters()
        self.failures = FailureEstimator()

    @property
    def size_bytes(self) -> int:
        return self.learners.nbytes + self.flows.nbytes

    def reindex(self, previous_learners: Ints, previous_flows: Ints) -> None:
        """Apply an inventory change. Each argument holds the previous indices, -1 for new entries."""
        self.learners = reindex_records(self.learners, previous_learners, DEFAULT_JOB_LEARNER_RECORD)
        self.flows = reindex_records(self.flows, previous_flows, DEFAULT_JOB_FLOW_RECORD)

    def add_plan(self, selected: Ints) -> None:
        """Record that the learners `selected` are planned for the next round."""
        learners = self.learners
        learners["selected"] = learners["counted"] = False
        learners["selected"][selected] = True
        learners["rounds_selected"][selected] += 1
        learners["last_round"][selected] = self.counters.planned_rounds
        self.counters.planned_rounds += 1

    def add_outcome(self, selected: Ints, delivered: Ints, duration_s: float, *, timed_out: bool) -> None:
        """Record a round of the learners `selected` that took `duration_s` without its pause."""
        learners, log_s = self.learners, log(max(duration_s, 1e-3))
        self.counters.finished_rounds += 1
        learners["best_log_s"] += BEST_DURATION_DRIFT
        learners["best_log_s"][selected] = np.fmin(learners["best_log_s"][selected], log_s)
        learners["usual_log_s"][selected] = (fill_nan(learners["usual_log_s"][selected], log_s) + log_s) / 2
        if timed_out:
            # If no update arrived, the cause may be the network or the server.
            penalized = (
                selected
                if len(delivered)
                else selected[learners["timeouts"][selected] < MAX_UNATTRIBUTED_TIMEOUTS]
            )
            learners["timeouts"][penalized] += 1
        else:
            learners["counted"][delivered] = True
            learners["rounds_counted"][delivered] += 1
        learners["timeouts"][delivered] = 0


def export_jobs(jobs: list[Job]) -> State:
    """Return a copy of `jobs` as arrays with one row per job. The keys are part of the state format."""
    if not jobs:
        return {"run": np.zeros(0, str)}
    return {
        "run": np.array([job.run for job in jobs], str),
        "learners": np.stack([job.learners for job in jobs]),
        "flows": np.stack([job.flows for job in jobs]),
        "failure_log_likelihood": np.stack([job.failures.log_likelihood for job in jobs]),
        "failure_weight": np.array([job.failures.failure_weight for job in jobs]),
        **{name: np.array([getattr(job.counters, name) for job in jobs]) for name in JobCounters.__slots__},
    }


def restore_jobs(state: State) -> list[Job]:
    """Invert `export_jobs`. Absent fields take their defaults."""
    jobs = [Job(run, 0, 0) for run in state["run"].tolist()]
    for row, job in enumerate(jobs):
        job.learners = restore_records(state["learners"][row], DEFAULT_JOB_LEARNER_RECORD)
        job.flows = restore_records(state["flows"][row], DEFAULT_JOB_FLOW_RECORD)
        job.counters = JobCounters(
            **{name: state[name][row].item() for name in JobCounters.__slots__ if name in state}
        )
        if "failure_weight" in state:
            job.failures.log_likelihood = state["failure_log_likelihood"][row].copy()
            job.failures.failure_weight = float(state["failure_weight"][row])
    return jobs
