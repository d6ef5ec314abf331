"""Request and response types of a power allocation, and rule evaluation on a batch."""

from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt.core.errors import InputError
from airtakt.core.sensors import rules
from airtakt.core.sensors.rules import PaperRule, PowerTable
from airtakt.core.table import ColumnTable, define_column
from airtakt.core.telemetry import MAX_DURATION_S, MAX_TIME_S

_MIN_GAIN_LIN = 1e-100


@dataclass(frozen=True, kw_only=True, eq=False)
class Samples(ColumnTable):
    """One row for each sample that is about to be sent."""

    queue_delay_s: Floats = define_column(np.float64, 0, MAX_DURATION_S)
    gain_lin: Floats = define_column(np.float64, 0, 1e3, missing=nan)
    """Channel power gain. If zero or NaN, the sample gets maximum power and is marked infeasible."""
    gap_s: Floats = define_column(np.float64, -2 * MAX_TIME_S, 2 * MAX_TIME_S, missing=nan)
    """Inter-arrival time since the sensor's previous sample. Negative or NaN is treated as zero."""


def validate_indices(device: ArrayLike, names: tuple[str, ...], samples: Samples) -> Ints:
    """Return `device` as an index array.

    Raises `InputError` unless it holds one valid index into `names` per sample.
    """
    indices = np.asarray(device)
    if indices.shape != (len(samples),) or (len(indices) and indices.dtype.kind not in "iu"):
        raise InputError(
            f"sensor indices have shape={indices.shape}, dtype={indices.dtype}, but there are "
            f"{len(samples)} rows; pass one whole number per row"
        )
    if len(indices) and not 0 <= indices.item(indices.argmin()) <= indices.item(indices.argmax()) < len(
        names
    ):
        row = ((indices < 0) | (indices >= len(names))).argmax()
        raise InputError(
            f"row {row} is of sensor {indices[row]}, but there are {len(names)} sensors; "
            "sensor indices count from 0"
        )
    return indices.astype(np.intp)


class Allocation(NamedTuple):
    """Transmit power in watts for each sample, and whether the sample's constraints are feasible."""

    power_w: Floats
    feasible: Bools


@np.errstate(over="ignore")
def apply_rule(rule: PowerTable | PaperRule, samples: Samples, backlog: Floats | float = 0.0) -> Allocation:
    """Return the transmit power in watts and the feasibility of eq. 8 for each sample.

    `backlog` is the virtual queue Z of each sample's sensor; only `PaperRule` uses it.
    """
    queue_s, gain_lin = samples.queue_delay_s, np.fmax(samples.gain_lin, _MIN_GAIN_LIN)
    gap_s = np.fmax(samples.gap_s, 0)
    if isinstance(rule, PaperRule):
        power_w = rules.compute_paper_power_w(rule, queue_s, gain_lin, gap_s, backlog)
    else:
        power_w = rules.compute_table_power_w(rule, queue_s, gain_lin, gap_s)
    # A rule that enforces eq. 8 has met it wherever the power is below the limit.
    enforces_deadline = isinstance(rule, PaperRule) or rule.keeps_deadline
    feasible = (power_w < rule.link.max_power_w) & enforces_deadline
    if len(rows := (~feasible).nonzero()[0]):
        feasible[rows] = rules.can_meet_deadline(rule.link, rule.deadline_s, queue_s[rows], gain_lin[rows])
    return Allocation(power_w, feasible)


class TableOffer(NamedTuple):
    """A class's power table with its version and infeasible constraints, as sent to sensors."""

    table: PowerTable
    version: int
    """Number of completed fits."""
    out_of_reach: tuple[str, ...]
