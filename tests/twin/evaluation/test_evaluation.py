import multiprocessing
import time
from itertools import combinations

import numpy as np
import pytest
from tests.support.scenarios import make_small_scenario

from airtakt.core.errors import InputError
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.episode_result import EpisodeResult, FlowInfo
from airtakt_twin.evaluation.search import FixedSet, search_fixed_set
from airtakt_twin.evaluation.statistics import (
    compute_bootstrap_interval,
    format_summary_table,
    summarize_policies,
)
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.workers import create_executor


def compare_policies(scenario, policies, workers=1, **options):
    with create_executor(workers) as pool:
        return summarize_policies(evaluate_policies(scenario, policies, pool, **options))


def test_the_result_does_not_depend_on_the_number_of_workers():
    one, two = (
        compare_policies(
            make_small_scenario(), ["random", "default", "urllc-only"], workers, episodes=3, rounds=4
        )
        for workers in (1, 2)
    )
    assert one == two
    assert one != compare_policies(
        make_small_scenario(), ["random", "default", "urllc-only"], episodes=3, rounds=4, seed=1
    )


def test_the_shipped_policies_beat_random_selection_on_the_papers_hall():
    _, sac, flat = compare_policies(
        load_scenario("paper"), ["random:15", "sac", "paper-sac"], episodes=4, rounds=20
    )
    assert sac.delay_change < -0.36
    assert flat.delay_change < -0.3
    assert sac.fallback_share == flat.fallback_share == 0


def test_search_comes_close_to_the_best_of_all_sets():
    scenario = make_small_scenario()
    factory = Factory(scenario, 0)

    def measure_mean_round_s(policy):
        episode = Episode(factory.fork(99), policy)
        return np.mean([episode.step().outcome.delay_s for _ in range(10)])

    all_means_s = [
        measure_mean_round_s(FixedSet("", frozenset(names)))
        for names in combinations(scenario.learner_names, 3)
    ]
    assert measure_mean_round_s(search_fixed_set(factory)) < 1.1 * min(all_means_s) < np.median(all_means_s)


def test_a_user_policy_file_is_evaluated(tmp_path):
    path = tmp_path / "last_four.py"
    path.write_text("def scores(situation):\n    return [k - 4 for k in range(len(situation))]\n")
    with create_executor(1) as pool:
        (result,) = evaluate_policies(make_small_scenario(), [str(path)], pool, episodes=1, rounds=3)[
            str(path)
        ]
    assert result.selected_share.tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("policy", "message"),
    [("random:9", "9 devices cannot"), ("paper-sac", "another number of devices"), ("best", "no policy")],
)
def test_a_policy_that_cannot_run_is_refused(policy, message):
    with pytest.raises(InputError, match=message):
        compare_policies(make_small_scenario(), [policy])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def scores(situation)", "SyntaxError.*line 1"),
        ("def scores(situation):\n    return 1 / 0", "ZeroDivisionError.*own.py, line 2"),
        ("def scores(situation):\n    return [1]", "for 8 eligible learners"),
    ],
)
def test_an_invalid_policy_file_raises_without_fallback(code, message, tmp_path):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(InputError, match=message):
        compare_policies(make_small_scenario(), [str(tmp_path / "own.py")])


def test_an_interruption_does_not_wait_for_the_workers():
    def raise_interrupt():
        with create_executor(2) as pool:
            pool.map(time.sleep, [3600] * 3)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        raise_interrupt()
    assert not multiprocessing.active_children()


def test_intervals_cover_the_true_mean():
    samples = np.random.default_rng(0).standard_normal((60, 40))
    bounds = [
        compute_bootstrap_interval(lambda draw, sample=sample: sample[draw].mean(), 40) for sample in samples
    ]
    assert 0.85 <= np.mean([low < 0 < high for low, high in bounds]) < 1
    assert np.mean([high - low for low, high in bounds]) == pytest.approx(2 * 1.96 / 40**0.5, rel=0.1)


def make_episode_results(delay_s, availability, timed_out=(False, False)):
    none = np.zeros(2, bool)
    return [
        EpisodeResult(
            seed=index,
            pause_s=np.zeros(2),
            flows=tuple(FlowInfo(name, name[:-2], "uplink", 0, 0, 0) for name in ("arm-0", "agv-0")),
            delay_s=np.array([delay_s, delay_s + 0.01 * index]),
            selected=np.ones(2),
            timed_out=np.array(timed_out),
            unprotected=none,
            fallback=none,
            availability=np.array([1, availability]),
            required=np.full(2, 0.99),
            sensitivity=np.full(2, 0.02),
            downtime_s=np.zeros(2),
            selected_share=np.ones(1),
            participation=np.ones(1),
            simulated_s=1,
        )
        for index in range(5)
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_censored_times_get_no_verdict(order):
    results = [("censored", make_episode_results(10, 1, (True, True))), ("exact", make_episode_results(1, 1))]
    summaries = summarize_policies(dict(results[::order]))
    assert (summaries[1].verdict, summaries[1].delay_change) == (None, None)
    header, rows = format_summary_table(summaries)
    censored = dict(zip(header, rows[::order][0], strict=True))
    assert (censored["Median round, s"], censored["Timed out"]) == ("≥ 10.00", "100.0%")
    assert rows[1][-1] == "none: timeouts"


def test_violations_are_broken_down_by_group():
    (summary,) = summarize_policies({"rash": make_episode_results(1, 0.9)})
    assert [(each.group, each.violation_share, each.worst_device) for each in summary.violations] == [
        ("arm", 0, "arm-0"),
        ("agv", 1, "agv-0"),
    ]


def test_the_verdict_requires_no_increase_in_violations():
    summaries = summarize_policies(
        {
            "old": make_episode_results(2, 1),
            "new": make_episode_results(1, 1),
            "rash": make_episode_results(1, 0.9),
            "slow": make_episode_results(3, 1),
        }
    )
    assert [summary.verdict for summary in summaries] == [
        None,
        "beats it",
        "faster, harms URLLC more",
        "slower",
    ]
    assert [(summary.violation_share, summary.requirement_met) for summary in summaries[1:3]] == [
        (0, True),
        (0.5, False),
    ]
