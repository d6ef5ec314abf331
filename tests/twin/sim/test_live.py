import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
from tests.support.scenarios import make_small_scenario

from airtakt.adapters.recording import read_events
from airtakt.core.events import PlannedRound
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.sim.live import feed_rounds


def test_daemon_and_training_have_identical_observations_and_plans(start_daemon, tmp_path):
    scenario, rounds = make_small_scenario("urllc.robot.availability=0.9999"), 12
    daemon = start_daemon('[sites.default.recording]\npath = "site.arrows"\n')
    with daemon.create_client() as client:
        served = [plan for plan, _ in islice(feed_rounds(scenario, client, seed=3), rounds)]
    daemon.stop()
    recorded = [
        event for _, event in read_events(tmp_path / "site.arrows") if isinstance(event, PlannedRound)
    ]

    episode = EvaluatedPolicy("default").create_episode(scenario, 3)
    in_process = [episode.step().decision for _ in range(rounds)]
    assert [replace(plan, run="twin-3") for plan in served] == [decision.plan for decision in in_process]
    np.testing.assert_equal(
        [event.decision.observation for event in recorded], [decision.observation for decision in in_process]
    )
    assert not any(plan.fallback == "stale_data" for plan in served)


def test_the_demo_terminates_and_writes_no_files(tmp_path):
    command = [sys.executable, "-m", "airtakt", "demo", "--rounds", "8", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=tmp_path).stdout)
    assert result["rounds"] == 8
    assert 0 < result["delay_median_s"] < result["baselines"][0]["delay_median_s"]
    assert 0.9 < result["worst_availability"] <= 1
    assert 0 < result["peak_aoi_s"] < 1
    assert not list(tmp_path.iterdir())
