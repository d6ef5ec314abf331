"""Bounded views of a site's jobs and harmful learners, for the status and the metrics."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.state.site import Site, get_flow_identity
from airtakt.daemon.views import DIRECTION_NAMES

MAX_LISTED_JOBS = 8
MIN_DOMINANT_PAUSE_S = 30.0


class JobRow(NamedTuple):
    """The totals of one job. The fields are those of `airtakt.v1.JobStatus`."""

    run: str
    active: bool
    rounds: int
    duration_s: float
    guard_pause_s: float
    downtime_s: float
    pauses_dominate: bool


class HarmfulLearnerRow(NamedTuple):
    """A learner that harms a flow. The fields are those of `airtakt.v1.HarmfulLearner`."""

    learner: str
    device: str
    direction: str
    downtime_s: float


def list_jobs(site: Site) -> list[JobRow]:
    """Return the `MAX_LISTED_JOBS` most recently planned jobs, newest first."""
    rows = []
    for job in islice(reversed(site.jobs.values()), MAX_LISTED_JOBS):
        counters = job.counters
        # The pause of the open round counts too: it may be the job's first and longest.
        open_pause_s = counters.open_guard_pause_s * (counters.open_round >= 0)
        pause_s, total_s = counters.guard_pause_s + open_pause_s, counters.duration_s + open_pause_s
        rows.append(
            JobRow(
                job.run,
                counters.is_active,
                counters.finished_rounds,
                counters.duration_s,
                counters.guard_pause_s,
                float(job.flows["downtime_s"].sum()),
                pause_s > max(total_s / 2, MIN_DOMINANT_PAUSE_S),
            )
        )
    return rows


def list_harmful_learners(site: Site, max_count: int) -> list[HarmfulLearnerRow]:
    """Return at most `max_count` pairs of a learner and a flow that it harms, by descending downtime."""
    findings, rows = site.attribution.findings, []
    for finding in findings[np.argsort(-findings["downtime_s"])][:max_count]:
        device, direction = get_flow_identity(site, int(finding["flow"]))
        learner = site.inventory.learners[finding["learner"]]
        rows.append(
            HarmfulLearnerRow(learner, device, DIRECTION_NAMES[direction], float(finding["downtime_s"]))
        )
    return rows


def get_longest_queues(site: Site) -> Floats:
    """Return each learner's longest floor queue over the active jobs and the latest job, or NaN."""
    queues = np.full(len(site.inventory.learners), np.nan)
    for job in (*site.active_jobs, *islice(reversed(site.jobs.values()), 1)):
        np.fmax(queues, job.learners["queue"], out=queues)
    return queues
