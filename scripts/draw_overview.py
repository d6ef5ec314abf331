"""Draw the README's picture: one training job with untuned gNB settings, the guard, and tuned settings.

airtakt tune strict --out tuned.toml
python scripts/draw_overview.py tuned.toml docs/images/overview.png
"""

import argparse
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.report.plot import COLOURS, Plot
from airtakt_twin.scenario import Scenario, load_scenario

SEED, MAX_TIME_S = 0, 1_000


def simulate_job(scenario: Scenario, policy: str, round_count: int) -> np.ndarray:
    """Return the time (s) and the downtime of all flows (ms) after each round that ends by `MAX_TIME_S`."""
    episode, rows = EvaluatedPolicy(policy).create_episode(scenario, SEED), []
    start_s = episode.factory.time_s

    def check_time_limit(_: object) -> None:
        if episode.factory.time_s - start_s > MAX_TIME_S:
            raise TimeoutError

    episode.on_telemetry = check_time_limit
    with suppress(TimeoutError):
        for _ in range(round_count):
            episode.step()
            downtime_s = episode.site.availability.flows["downtime_s"].sum()
            rows.append((episode.factory.time_s - start_s, 1e3 * downtime_s))
    return np.array(rows)


def draw_overview(jobs: dict[str, np.ndarray], round_count: int, figure: Figure) -> None:
    """Draw each job's cumulative downtime and elapsed time against its rounds."""
    downtime_axes, time_axes = figure.subplots(1, 2)
    for (label, rows), colour_index in zip(jobs.items(), (1, 4, 2), strict=True):
        label += f" (stopped at {MAX_TIME_S:,} s)" * (len(rows) < round_count)
        rounds, style = np.arange(1, len(rows) + 1), {"color": COLOURS[colour_index], "marker": "."}
        downtime_axes.plot(rounds, rows[:, 1], label=label, **style)
        time_axes.plot(rounds, rows[:, 0], **style)
    downtime_axes.set(title="Downtime of all control flows, ms", xlabel="Training round")
    time_axes.set(title="Elapsed time, s", xlabel="Training round", yscale="log")
    figure.legend(loc="outside upper center", ncols=len(jobs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tuned_scenario")
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--rounds", type=int, default=50)
    options, untuned = parser.parse_args(), load_scenario("strict")
    cases = {
        "Untuned gNB, no guard": (untuned, "random+bits"),
        "Untuned gNB, guard": (untuned, "random+bits+guard"),
        "After airtakt tune, guard": (load_scenario(options.tuned_scenario), "random+bits+guard"),
    }
    jobs = {label: simulate_job(*case, options.rounds) for label, case in cases.items()}
    for label, rows in jobs.items():
        print(f"{label}: {len(rows)} rounds in {rows[-1, 0]:.1f} s, with {rows[-1, 1]:.0f} ms of downtime")
    plot = Plot(partial(draw_overview, jobs, options.rounds), caption="", height_in=3.0)
    options.output_path.write_bytes(plot.render_image("png"))
