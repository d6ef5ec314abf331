import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from tests.support.scenarios import SMALL_OPTIONS, make_small_scenario

from airtakt.adapters.recording import read_events
from airtakt.core.errors import InputError
from airtakt.core.events import PlannedRound
from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.policy.onnx import OnnxPolicy
from airtakt.workflows.recorded_rounds import read_trajectories
from airtakt_twin.sim.live import feed_rounds
from airtakt_twin.sim.workers import create_executor, ignore_progress
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.explorer import is_warm_up
from airtakt_twin.train.trainer import Trainer, TrainingJob


def make_small_job(network="set", **job_options):
    config = replace(
        AGENT_CONFIGS[network],
        episode_rounds=10,
        episodes_per_step=2,
        critic_warm_up_updates=5,
        validations=2,
        validation_episodes=2,
        validation_rounds=6,
    )
    return TrainingJob(scenario=make_small_scenario(), agent_config=config, rounds=100, **job_options)


def run_training(job, directory, report_progress=ignore_progress, **executor_options):
    trainer = Trainer(job, directory)
    with create_executor(**executor_options or {"workers": 1}) as pool:
        trainer.run(pool, report_progress)
    return trainer.export_best_policy({}), trainer.curves


def make_interrupt_callback(step):
    def report_progress(done, total):
        if done == step:
            raise KeyboardInterrupt

    return report_progress


@pytest.mark.parametrize("network", ["set", "paper"])
def test_a_stopped_training_resumes_to_the_same_bytes(network, tmp_path):
    job = make_small_job(network)
    with pytest.raises(KeyboardInterrupt):
        run_training(job, tmp_path / "stopped", make_interrupt_callback(3))
    steps = []
    resumed = run_training(job, tmp_path / "stopped", lambda done, total: steps.append(done))
    assert steps == [3, 4]
    assert resumed == run_training(job, tmp_path / "whole")


def test_a_checkpoint_of_other_settings_is_kept_and_refused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training(make_small_job(), tmp_path, make_interrupt_callback(1))
    before = (tmp_path / "state.pt").read_bytes()
    with pytest.raises(InputError, match="other settings"):
        Trainer(make_small_job(seed=1), tmp_path)
    assert (tmp_path / "state.pt").read_bytes() == before


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_policy(cluster, tmp_path):
    address, workers = cluster

    def kill_first_worker(done, total):
        if done == 2:
            workers[0].kill()

    on_cluster = run_training(make_small_job(), tmp_path / "dask", kill_first_worker, scheduler=address)
    assert [worker.poll() for worker in workers] == [-9, None]
    assert on_cluster == run_training(make_small_job(), tmp_path / "local")


def test_fine_tunes_on_a_daemons_recording(start_daemon, tmp_path):
    daemon = start_daemon(
        '[sites.default.recording]\npath = "site.arrows"\n[sites.default.rules]\nexplore = true'
    )
    with daemon.create_client() as client:
        rounds = list(islice(feed_rounds(make_small_scenario(), client), 9))
    daemon.stop()
    recording = tmp_path / "site.arrows"
    observed = [
        event.decision.observation for _, event in read_events(recording) if isinstance(event, PlannedRound)
    ]
    (trajectory,) = read_trajectories(recording, EXTENDED_SET_SCHEMA)
    warm_up = sum(map(is_warm_up, observed))
    assert 0 < warm_up < 6
    np.testing.assert_equal(trajectory.observations, observed[warm_up:])
    busy_s = np.array([outcome.delay_s - plan.start_after_s for plan, outcome in rounds[:-1]])
    turn_credits = trajectory.rewards[:, 0] - np.log(busy_s[:warm_up].min() / busy_s[warm_up:])
    assert turn_credits == pytest.approx(0.5, abs=0.5 + 1e-6)

    command = [
        sys.executable,
        "-m",
        "airtakt",
        "train",
        "paper",
        *SMALL_OPTIONS,
        "--out",
        "tuned.onnx",
        "--json",
    ]
    command += ["--from", "sac", "--recording", "site.arrows", "--rounds", "1", "--workers", "1"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=tmp_path).stdout)
    assert "--recording site.arrows" in OnnxPolicy.from_file(tmp_path / result["policy"]).metadata["command"]
    assert (tmp_path / result["curves"]).read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "tuned.checkpoint").exists()
    repeated = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (repeated.returncode, "--overwrite" in repeated.stderr) == (2, True)
