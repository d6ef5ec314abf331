"""The paper's decision process (section V-A) as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any, Literal

import gymnasium
import numpy as np
from numpy.typing import NDArray

from airtakt.core.errors import InputError
from airtakt.core.features.observation import FEATURE_CLIP_LIMIT
from airtakt.core.features.situation import Situation
from airtakt.core.state.availability import compute_availability
from airtakt.core.state.site import get_flow_identity
from airtakt.core.telemetry import Direction
from airtakt.policy.baselines import FunctionPolicy
from airtakt.policy.onnx import SCHEMAS
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.scenario.halls import MAX_LEARNER_COUNT
from airtakt_twin.sim.convergence import Convergence
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory

Vector = NDArray[np.float32]


class FactoryEnv(gymnasium.Env[Vector, Vector]):
    """One step is one round. The action is a score in [-1, 1] per learner.

    Learners are ordered by name. With random halls, the spaces fit the largest hall: surplus scores are
    ignored and surplus features are zero. `state` selects the paper's observation or the flattened set
    network features, the default for random halls. `reward` maps a step's `info` to its reward; the default
    is equation 14. An episode is truncated after `rounds`, and terminates earlier when the round count of
    `convergence` is reached.
    """

    def __init__(
        self,
        scenario: str | Scenario = "paper",
        *,
        rounds: int = 50,
        state: Literal["paper", "set"] | None = None,
        reward: Callable[[dict[str, Any]], float] | None = None,
        convergence: Convergence | None = None,
    ) -> None:
        self._scenario = load_scenario(scenario) if isinstance(scenario, str) else scenario
        is_random = self._scenario.random_hall
        state = state or ("set" if is_random else "paper")
        if state not in SCHEMAS:
            raise InputError(f"state is {state!r}; use {' or '.join(SCHEMAS)}")
        if is_random and state == "paper":
            raise InputError('state="paper" needs one fixed hall, but random_hall is true; use state="set"')
        self._schema, self._reward = SCHEMAS[state], reward
        self._rounds, self._convergence = rounds, convergence
        learner_count = len(self._scenario.sample_for_episode(0).learner_names)
        self._action = np.zeros(max(learner_count, MAX_LEARNER_COUNT * is_random), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, self._action.shape)
        self.observation_space = gymnasium.spaces.Box(
            -FEATURE_CLIP_LIMIT, FEATURE_CLIP_LIMIT, self.reset()[0].shape
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Vector, dict[str, Any]]:
        """Start a new episode. `info["learners"]` lists the learner names in action order."""
        super().reset(seed=seed)
        policy = FunctionPolicy("agent", lambda situation: self._action[situation.learners])
        self._episode = Episode(Factory(self._scenario, int(self.np_random.integers(2**62, 2**63))), policy)
        min_updates = self._episode.request.min_updates
        self._rounds_to_converge = (
            self._convergence.count_rounds(min_updates) if self._convergence else np.inf
        )
        self._round_count = 0
        return self._build_observation(), {"learners": self._episode.site.inventory.learners}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        """Run one round. Raises `InputError` unless `action` has one score per learner."""
        if np.shape(action) != self._action.shape:
            raise InputError(
                f"the action has shape {np.shape(action)}; give {len(self._action)} scores, one per learner"
            )
        self._action = np.asarray(action)
        site = self._episode.site
        previous_flows = site.availability.flows.copy()
        result = self._episode.step()
        self._round_count += 1
        self._rounds_to_converge -= not result.outcome.timed_out
        downtime_s, observed_s = (
            site.availability.flows[counter] - previous_flows[counter]
            for counter in ("downtime_s", "observed_s")
        )
        availability = compute_availability(downtime_s, observed_s)
        flows = {row: get_flow_identity(site, row) for row in np.flatnonzero(observed_s).tolist()}
        info = {
            "delay_s": result.outcome.delay_s,
            "timed_out": result.outcome.timed_out,
            "selected": result.decision.plan.devices,
            "downtime_s": float(downtime_s.sum()),
            "availability": {
                f"{device}/{Direction(direction).name.lower()}": float(availability[row])
                for row, (device, direction) in flows.items()
            },
        }
        return (
            self._build_observation(),
            float(self._reward(info)) if self._reward else result.reward,
            self._rounds_to_converge <= 0,
            self._round_count >= self._rounds,
            info,
        )

    def _build_observation(self) -> Vector:
        situation = Situation(self._episode.site, self._episode.request)
        features = self._schema.features(situation)
        if features.ndim == 1:
            return features.astype(np.float32)
        rows = np.zeros((len(self._action), features.shape[1]), np.float32)  # Zeros for absent learners.
        rows[situation.learners] = features
        return rows.ravel()


gymnasium.register("airtakt/Factory-v0", f"{__name__}:FactoryEnv")
