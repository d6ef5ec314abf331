"""Precision and coverage of `airtakt devices --suggest` on the twin, with OCUDU's reports."""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

from airtakt.core.rounds import RoundRequest
from airtakt.core.state.site import Site
from airtakt.core.suggestion import MIN_CONFIDENCE, suggest_bindings
from airtakt.core.telemetry import Telemetry, Transfers, format_rnti_label
from airtakt.core.traffic_history import TrafficHistory
from airtakt.policy.controller import FALLBACK, Controller
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.factory import Factory

CASES = {
    "exact transfer times": ([], False),
    "Flower's transfer times": ([], True),
    "20 % of UEs unreported, 10 % of reports lost": (
        ["reports.unreported_share=0.2", "reports.drop_probability=0.1"],
        False,
    ),
}
FLOWER_POLL_S = 3.0


def add_polling_delays(transfers: Transfers, rng: np.random.Generator) -> Transfers:
    """Return `transfers` as a Flower server times them: in total only, including polling delays."""
    before_s, after_s = rng.uniform(0, FLOWER_POLL_S, len(transfers)), rng.uniform(0, 0.2, len(transfers))
    return replace(
        transfers,
        end_s=transfers.end_s + after_s,
        total_s=transfers.total_s + before_s + after_s,
        download_s=(),
        upload_s=(),
    )


def run_episode(
    scenario_name: str, overrides: list[str], seed: int, *, is_flower: bool, round_count: int = 20
):
    """Return each suggestion's confidence and correctness, and how many learners took part twice."""
    rng = np.random.default_rng(seed)
    factory = Factory(
        load_scenario(scenario_name, ["reports.grade=ocudu", *overrides]).sample_for_episode(seed), seed
    )
    site, history, transfer_counts = Site(), TrafficHistory(), Counter()
    site.update_inventory(factory.inventory)
    controller = Controller(site, FALLBACK)
    rntis = (0x4601 + rng.permutation(len(site.devices))).tolist()
    labels = {name: format_rnti_label(1, rnti) for name, rnti in zip(site.devices, rntis, strict=True)}

    def ingest_batch(batch: Telemetry) -> None:
        transfers = add_polling_delays(batch.transfers, rng) if is_flower else batch.transfers
        transfer_counts.update(batch.names[index] for index in transfers.device)
        ran = replace(batch, source="gnb", names=tuple(map(labels.get, batch.names)))
        for part in (
            replace(ran, packets=Telemetry.packets, transfers=Telemetry.transfers),
            replace(batch, radio=Telemetry.radio, cells=Telemetry.cells, transfers=transfers),
        ):
            site.ingest(part)
            history.add_batch(part, site.network.unbound, batch.complete_until_s)

    ingest_batch(factory.run_idle(2.0))
    for _ in range(round_count):
        request: RoundRequest = factory.request()
        plan = controller.decide(request).plan
        controller.commit(request, plan)
        telemetry, outcome = factory.run_round(plan)
        ingest_batch(telemetry)
        controller.finish(plan, outcome)
    suggestions = suggest_bindings(history.copy_sources(), site.inventory, site.network.unbound)
    results = [(match.confidence, match.label == labels[match.device]) for match in suggestions]
    return results, sum(count >= 2 for count in transfer_counts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=10)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.episodes)
    for scenario_name in ("paper", "halls"):
        for case, (overrides, is_flower) in CASES.items():
            episodes = [run_episode(scenario_name, overrides, seed, is_flower=is_flower) for seed in seeds]
            results = [result for episode_results, _ in episodes for result in episode_results]
            named = [is_correct for confidence, is_correct in results if confidence >= MIN_CONFIDENCE]
            print(
                f"{scenario_name}, {case}: {sum(named)} of {len(named)} named correctly; "
                f"{sum(count for _, count in episodes)} learners took part twice; "
                f"without the threshold, {sum(is_correct for _, is_correct in results)} of {len(results)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
