"""The rounds of a recording, as experience for training."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from airtakt.adapters.recording import read_events
from airtakt.core.decision import Decision
from airtakt.core.errors import InputError
from airtakt.core.events import FinishedRound, PlannedRound, SiteState, StartedRound, apply_event
from airtakt.core.features.observation import Observation, Schema
from airtakt.core.features.reward import compute_budget_share
from airtakt.core.features.situation import Situation
from airtakt.core.state.site import Site
from airtakt.policy.rules import Rules
from airtakt_twin.sim.episode import EpisodeRound
from airtakt_twin.train.replay import Trajectory
from airtakt_twin.train.rollout import build_recorded_trajectory


def read_trajectories(path: Path, schema: Schema) -> list[Trajectory]:
    """Return one trajectory for each run in the recording. Raises `InputError` if there is none."""
    runs = groupby(
        _read_rounds(path, schema), lambda entry: (entry[0].outcome.run, entry[0].decision.plan.min_updates)
    )
    trajectories = []
    for _, run in runs:
        rounds, budget_shares = zip(*run, strict=True)
        if len(rounds) > 1:
            trajectories.append(build_recorded_trajectory(rounds, budget_shares, schema))
    if not (trajectories := [trajectory for trajectory in trajectories if len(trajectory.rewards)]):
        raise InputError(
            f"{path} has fewer than two finished rounds after a run's warm-up (up to five rounds); "
            "record more rounds, or omit this recording"
        )
    return trajectories


def _get_observation(site: Site, event: PlannedRound, schema: Schema) -> Observation:
    """Return the recorded observation if it has `schema`'s columns, otherwise one without floor queues."""
    plan, recorded = event.decision.plan, event.decision.observation
    if recorded and recorded.features.shape[1:] == (len(schema.columns),):
        return recorded
    bits, delta_noise = min(plan.download_bits), Rules().delta_noise if plan.upload_noise else 0
    return schema.observe(Situation(site, event.request, event.stale_sources, bits, delta_noise))


def _read_rounds(path: Path, schema: Schema) -> Iterator[tuple[EpisodeRound, float]]:
    """Yield each round with its budget share. The rounds of any policy can train any model."""
    state = SiteState()
    decisions: dict[tuple[str, int], Decision] = {}
    for _, event in read_events(path):
        if isinstance(event, PlannedRound):
            decisions[event.request.run, event.request.round] = replace(
                event.decision, observation=_get_observation(state.site, event, schema)
            )
        elif isinstance(event, StartedRound) and (decision := decisions.get((event.run, event.round))):
            decisions[event.run, event.round] = replace(decision, plan=event.update_plan(decision.plan))
        apply_event(state, event)
        if isinstance(event, FinishedRound) and (
            decision := decisions.pop((event.outcome.run, event.outcome.round), None)
        ):
            budget_share = compute_budget_share(state.site, event.outcome.run)
            yield EpisodeRound(decision, event.outcome, event.reward), budget_share
