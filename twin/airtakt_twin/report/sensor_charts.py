"""Figures 2 to 5 of the sensor paper."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy.stats import genpareto

from airtakt.core.arrays import Floats
from airtakt.core.sensors.classes import SensorClass
from airtakt_twin.report.plot import COLOURS, SECONDARY_COLOUR, TEXT_COLOUR, Plot
from airtakt_twin.reproduction.sensors import BEST_LOG_V, LOG_VS, TRUE_MODEL, Reproduction
from airtakt_twin.sim.sensors.studies import QUEUE_THRESHOLDS_S

_VS_PER_MW = np.power(10, LOG_VS)
_TABLE_I = SensorClass()


def make_power_chart(sensors: Reproduction) -> Plot:
    """Return Figure 2: mean power and age cost against V."""

    def draw_figure(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, width_ratios=(1.7, 1))
        for name, label in (("power_w", "The paper's rule"), ("least_power_w", "Its lower bound, eq. 8")):
            left.plot(_VS_PER_MW, 1e6 * _compute_curve(sensors, name), "o-", label=label)
        for result, colour in zip(sensors.fitted_rules, COLOURS[2:], strict=False):
            power_uw = 1e6 * result.mean_power_w
            left.axhline(power_uw, color=colour, linestyle="--", label=f"{result.rule}: {power_uw:.1f} µW")
        left.set(title="Mean transmit power", ylabel="µW", yscale="log")
        left.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        figure.legend(loc="outside lower center", ncols=4)
        right.plot(_VS_PER_MW, _compute_curve(sensors, "peak_age_s"), "o-")
        right.axhline(_TABLE_I.age_cost_limit, color=SECONDARY_COLOUR, linewidth=1)
        right.set(title="Mean age cost, and its limit", ylabel="Seconds")
        _configure_v_axes(left, right)

    return Plot(
        draw_figure,
        "Power and age cost against V. The dotted line is the published best V. Dashed rules have no V.",
    )


def make_delay_chart(sensors: Reproduction) -> Plot:
    """Return Figure 3: mean age and delays against V."""

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots()
        curves_s = {
            "Peak age": _compute_curve(sensors, "peak_age_s"),
            "Stay at the controller": _compute_curve(sensors, "stay_s"),
            "End-to-end delay": _compute_curve(sensors, "airtime_s")
            + _compute_curve(sensors, "queue_delay_s"),
            "Airtime": _compute_curve(sensors, "airtime_s"),
            "Queuing delay": _compute_curve(sensors, "queue_delay_s"),
        }
        for label, curve_s in curves_s.items():
            axes.plot(_VS_PER_MW, 1e3 * curve_s, "o-", label=label)
        axes.set(title="Mean age and delays", ylabel="Milliseconds", ylim=(0, None))
        _configure_v_axes(axes)
        figure.legend(loc="outside right center")

    return Plot(draw_figure, "Age and delays against V.", 3.2)


def make_queue_chart(sensors: Reproduction) -> Plot:
    """Return Figure 4: the CCDF of the queuing delay."""

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots()
        for log_v in (LOG_VS[0], BEST_LOG_V, LOG_VS[-1]):
            means, ccdf = sensors.sweep[log_v]
            label = f"log V = {log_v:g}, peak age {1e3 * means['peak_age_s'].mean():.0f} ms"
            axes.plot(QUEUE_THRESHOLDS_S[ccdf > 0], ccdf[ccdf > 0], label=label)
        axes.plot(
            _TABLE_I.queue_limit_s,
            _TABLE_I.violation_probability,
            "x",
            c=TEXT_COLOUR,
            ms=8,
            label="Requirement",
        )
        axes.set(title="Share of samples that wait longer", xlabel="Queuing delay, s", yscale="log")
        figure.legend(loc="outside right center")

    return Plot(
        draw_figure,
        "The queuing delay's tail. A curve keeps the requirement if it passes below the cross.",
        3.2,
    )


def make_model_chart(sensors: Reproduction) -> Plot:
    """Return Figure 5: the true and estimated tail models."""

    def draw_figure(figure: Figure) -> None:
        axes, excess = figure.subplots(), np.linspace(0, 10, 401)
        axes.plot(
            excess,
            genpareto.sf(excess, TRUE_MODEL[1], scale=TRUE_MODEL[0]),
            "--",
            c=TEXT_COLOUR,
            label="True",
        )
        for label, (scale, shape) in sensors.tail_models.items():
            axes.plot(excess, genpareto.sf(excess, shape, scale=scale), label=label)
        axes.set(title="Share of excesses that are larger", xlabel="Excess of -ln(gap) over the threshold")
        axes.set(yscale="log", ylim=(1e-5, 1))
        figure.legend(loc="outside right center")

    return Plot(
        draw_figure, "True and estimated tail models, from one draw of 80 exceedances at each sensor.", 3.2
    )


def _configure_v_axes(*panels: Axes) -> None:
    for axes in panels:
        axes.set(xscale="log", xlabel="V, per mW")
        axes.axvline(10**BEST_LOG_V, color=SECONDARY_COLOUR, linewidth=1, linestyle=":")


def _compute_curve(sensors: Reproduction, name: str) -> Floats:
    return np.array([point.means[name].mean() for point in sensors.sweep.values()])
