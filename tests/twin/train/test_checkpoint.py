"""The checkpoint format. The fixture was written in version 1, after two of three training steps."""

import shutil
from dataclasses import asdict, field, fields, make_dataclass, replace
from pathlib import Path

import onnx
import pytest
import torch
from tests.support.scenarios import RELEASED_PRESET, make_small_scenario

from airtakt.core.errors import InputError
from airtakt.core.features.set_state import LEARNERS
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.train import checkpoint_v1
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.checkpoint import CHECKPOINT_VERSION, Checkpoint
from airtakt_twin.train.sac import SacSettings
from airtakt_twin.train.stored_weights import restore_optimizer
from airtakt_twin.train.trainer import Trainer, TrainingJob

FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint_1"


def make_job(settings_class=SacSettings, **changes):
    config = replace(
        AGENT_CONFIGS["set"],
        sac=settings_class(**asdict(AGENT_CONFIGS["set"].sac) | {"hidden": 4, "batch_size": 8} | changes),
        episode_rounds=8,
        episodes_per_step=1,
        critic_warm_up_updates=0,
        validations=1,
        validation_episodes=1,
        validation_rounds=6,
    )
    return TrainingJob(scenario=make_small_scenario(*RELEASED_PRESET), agent_config=config, rounds=24, seed=7)


def read_weights(model):
    initializers = onnx.load_from_string(model).graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}


@pytest.fixture(params=[1, CHECKPOINT_VERSION])
def directory(request, tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "checkpoint")
    if request.param > 1:
        checkpoint = Checkpoint(directory, make_job().to_settings())
        state = {key: value for key, value in checkpoint.load().items() if key not in ("identity", "counts")}
        checkpoint.save(1, list(checkpoint.load_trajectories(2))[1:], state)
    return directory


def test_training_resumes_with_the_released_values(directory):
    trainer = Trainer(make_job(), directory)
    assert trainer.curves.training_reward == [(5, -0.5191879570484161), (10, -0.42324667125940324)]
    weights = read_weights(trainer.export_current_policy().model)
    assert weights.keys() > read_weights(torch.load(FIXTURE / "state.pt")["playing"]).keys()
    assert weights["actor.direct.weight"][0, :3] == pytest.approx([-0.004816525, -0.00489103, -0.004903532])
    assert not weights["actor.direct.weight"][0, LEARNERS.width :].any()
    with create_executor(workers=1) as pool:
        trainer.run(pool)
    assert [rounds for rounds, _ in trainer.curves.validation_reward] == [
        10,
        trainer.curves.temperature[2][0],
    ]
    assert Trainer(make_job(), directory).export_best_policy({}) == trainer.export_best_policy({})


def test_settings_fields_can_be_added_and_reordered(directory, monkeypatch):
    reordered = [
        (item.name, item.type, field(default=item.default)) for item in reversed(fields(SacSettings))
    ]
    extended = make_dataclass("Extended", [("added", int, field(default=3)), *reordered], frozen=True)
    layouts = checkpoint_v1._LAYOUTS
    monkeypatch.setitem(layouts, extended, layouts[SacSettings])
    state = Checkpoint(directory, make_job(extended).to_settings()).load()
    assert (state["step"], state["update_count"], state["round_count"]) == (2, 6, 10)
    for job in (make_job(extended, added=4), make_job(discount=0.4), replace(make_job(), seed=8)):
        with pytest.raises(InputError, match="other settings"):
            Checkpoint(directory, job.to_settings()).load()


def test_a_newer_version_is_refused(tmp_path):
    torch.save({"version": CHECKPOINT_VERSION + 1}, tmp_path / "state.pt")
    with pytest.raises(InputError, match=f"checkpoint version {CHECKPOINT_VERSION + 1}.*upgrade"):
        Checkpoint(tmp_path, make_job().to_settings()).load()


def test_optimizer_state_follows_reordered_parameters():
    first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
    original, reordered = torch.optim.Adam([first, second]), torch.optim.Adam([second, first])
    (first + 2 * second).backward()
    original.step()
    restore_optimizer(reordered, original.state_dict(), ["first", "second"], ["second", "first"])
    assert [reordered.state[item]["exp_avg"].item() for item in (first, second)] == pytest.approx([0.1, 0.2])
