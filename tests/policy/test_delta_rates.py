from dataclasses import replace

import numpy as np
import pytest

from airtakt.core.rounds import RoundRequest
from airtakt.policy.catalog import split_spec
from airtakt.policy.rules import Rules
from airtakt.wire.convert import decode_plan, decode_request, encode_plan, encode_request
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.scenario import load_scenario


@pytest.fixture(scope="module")
def episode():
    return EvaluatedPolicy("random+delta").create_episode(load_scenario("paper"), 0)


def make_plan(episode, **changes):
    return episode.controller.decide(replace(episode.request, **changes)).plan


@pytest.mark.parametrize(
    ("tolerance", "min_updates", "expected"), [(None, 15, 0.25), (3, 15, 6), (0.1, 15, 0.2), (10, 2, 4)]
)
def test_mean_noise_falls_with_the_tolerance_and_with_n(episode, tolerance, min_updates, expected):
    plan = make_plan(episode, noise_tolerance=tolerance, min_updates=min_updates)
    assert np.mean(plan.upload_noise) == pytest.approx(expected)


def test_a_larger_download_gets_a_smaller_upload(episode):
    sizes = dict.fromkeys(episode.request.delta_download_bits, 1.0)
    before = make_plan(episode, delta_download_bits=sizes)
    after = make_plan(episode, delta_download_bits=sizes | {before.devices[0]: 6.0})
    assert len(set(before.upload_noise)) > 5
    assert after.expected_download_bits[:2] == (6, 1)
    assert after.expected_upload_bits[0] < before.expected_upload_bits[0]


def test_a_learner_without_the_codec_keeps_its_widths(episode):
    first, second = make_plan(episode).devices[:2]
    plan = make_plan(episode, delta_download_bits={first: 1.0}, bit_widths={second: (16,)})
    assert plan.upload_noise[:3] == (0.25, 0, 0)
    assert plan.get_transfer_bits()[0][:3] == (1, 16, 32)
    assert decode_plan(encode_plan(plan)) == plan
    assert not make_plan(episode, delta_download_bits={}).upload_noise


@pytest.mark.parametrize("tolerance", [None, 0.0, 2.5])
def test_request_fields_cross_the_wire(tolerance):
    request = RoundRequest(
        run="run", round=0, min_updates=1, delta_download_bits={"a": 1.5}, noise_tolerance=tolerance
    )
    assert decode_request(encode_request(request)) == request


def test_fixed_widths_turn_the_codec_off():
    assert split_spec("default")[1].active_delta_noise == 2
    assert not Rules(download_bits=32).active_delta_noise
    assert not split_spec("sac+bits")[1].active_delta_noise
    rules = split_spec("default+bits:4")[1]
    assert (rules.download_bits, rules.upload_bits, rules.active_delta_noise) == (4, 4, 0)


def test_the_twin_sizes_downloads_by_staleness():
    episode = EvaluatedPolicy("random+delta").create_episode(load_scenario("paper"), 0)
    first, second = (set(episode.step().outcome.counted) for _ in range(2))
    for name, bits in episode.request.delta_download_bits.items():
        assert bits == pytest.approx(0.569 if name in second else 0.883 if name in first else 4.1, abs=1e-3)
