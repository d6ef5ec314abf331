"""Plots of the learning curves."""

from pathlib import Path

from matplotlib.figure import Figure

from airtakt_twin.train.trainer import Curves


def draw_curves(curves: Curves, path: Path) -> None:
    """Write the reward, temperature and multiplier curves to the image file `path`."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    reward, temperature, multiplier = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    reward.plot(*zip(*curves.training_reward, strict=True), alpha=0.5, label="training, with exploration")
    reward.plot(*zip(*curves.validation_reward, strict=True), marker="o", label="validation")
    reward.set(xlabel="Rounds learned from", ylabel="Mean reward")
    reward.legend()
    temperature.semilogy(*zip(*curves.temperature, strict=True))
    temperature.set(xlabel="Rounds learned from", ylabel="Entropy temperature")
    multiplier.plot(*zip(*curves.multiplier, strict=True))
    multiplier.set(xlabel="Rounds learned from", ylabel="Weight of the URLLC term")
    figure.savefig(path, dpi=120)
