"""The input of a policy: one request at one site, with commonly used estimates."""

from collections.abc import Collection
from functools import cached_property, partial
from itertools import repeat

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, Records, fill_nan
from airtakt.core.codec.rates import compute_mean_upload_noise, estimate_upload_bits
from airtakt.core.errors import InputError
from airtakt.core.reductions import has_all, has_any
from airtakt.core.rounds import FULL_BITS, RoundRequest, round_up_bit_width
from airtakt.core.selection import compute_cumulative_cell_load
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.network import LINK_MEASURES
from airtakt.core.state.site import Site

STALE_AFTER_S = 30.0
RESOURCE_ELEMENTS_PER_PRB_S = 12 * 12 * 2000  # Twelve data symbols a slot, at 30 kHz spacing.
DEFAULT_PRBS = 106
MAX_BACKOFF_EXPONENT = 6

LINK_QUALITY = ("reference_sinr_db", "cqi", "sinr_db", "mcs", "rsrp_dbm")
"""Measures from which a link's SINR can be estimated, in order of preference."""
_TO_SINR_SLOPE = (1.0, 1.9, 1.0, 1.0, 1.0)
_TO_SINR_OFFSET_DB = (0.0, -7.0, 0.0, -5.0, 110.0)
_QUALITY_COLUMNS = np.array([LINK_MEASURES.index(name) for name in LINK_QUALITY])
_UNREPORTED_CELL = np.full((1, 2), np.nan)


class Situation:
    """Arrays are indexed by eligible learner, in the order of `names`."""

    def __init__(
        self,
        site: Site,
        request: RoundRequest,
        stale_sources: Collection[str] = (),
        bits: int = FULL_BITS,
        delta_noise: float = 0.0,
    ) -> None:
        """`bits` is the download bit width for learners that support it. `delta_noise` is that of `Rules`.

        Raises `InputError` if `request.eligible` contains a non-learner or fewer than `min_updates` learners.
        """
        self.site, self.request, self.stale_sources, self._bits = site, request, stale_sources, bits
        self._delta_noise = delta_noise
        self.learners = _resolve_eligible(site, request)
        """Indices into the inventory's `learners`."""
        self.job = site.find_job(request.run)
        self.queues: Floats | None = None
        """The participation floor's queues with this round's arrivals, or None if the floor is off."""
        self.link_rows = self.learners + len(site.inventory.urllc)

    def __len__(self) -> int:
        return len(self.learners)

    @cached_property
    def names(self) -> tuple[str, ...]:
        learners = self.site.inventory.learners
        return (
            learners
            if len(self) == len(learners)
            else tuple(map(learners.__getitem__, self.learners.tolist()))
        )

    def get_names(self, indices: Ints) -> tuple[str, ...]:
        """Return the names of the eligible learners at `indices`."""
        return tuple(map(self.names.__getitem__, indices.tolist()))

    @cached_property
    def links(self) -> Records:
        return self.site.network.links.records.take(self.link_rows, axis=0)

    @cached_property
    def history(self) -> Records:
        """What the rounds of this job have shown, with the fields of `DEFAULT_JOB_LEARNER_RECORD`."""
        return self.job.learners.take(self.learners)

    @cached_property
    def site_history(self) -> Records:
        """What the rounds of all jobs have shown, with the fields of `DEFAULT_LEARNER_RECORD`."""
        return self.site.history.learners.take(self.learners)

    @cached_property
    def unmonitored_flows(self) -> Bools:
        """Per URLLC flow, whether its records are stale, or it is in a long outage or in maintenance."""
        return self.site.find_unmonitored_flows(self.stale_sources)

    @cached_property
    def budget_s(self) -> Floats:
        """`[URLLC device, direction]`: the downtime that learning may still cause; NaN if never observed.

        Devices are in the order of `site.inventory.urllc`, and a debt is negative.
        """
        budgets = self.site.budgets
        budget_s = budgets.compute_available_s(self.unmonitored_flows)
        return np.where(budgets.accounts["observed_s"] > 0.0, budget_s, np.nan).reshape(-1, DIRECTIONS)

    def link_mean(self, measure: str) -> Floats:
        """Return the moving average of a radio measure, shape `[learner, direction]`; NaN if unmeasured."""
        values: Floats = self.links["mean"][..., LINK_MEASURES.index(measure)]
        return values

    def transfer_mean(self, measure: str) -> Floats:
        """Return the moving average of a transfer measure per learner; NaN if unmeasured."""
        values: Floats = self.site.history.transfers.get_mean(measure)[:, 0][self.learners]
        return values

    @cached_property
    def link_cell(self) -> Ints:
        """The serving cell of every row of the network's `links`, numbered like `site_cell`."""
        return self.site.network.get_cell_rows()

    @cached_property
    def link_neighbour_cell(self) -> Ints:
        """The strongest other cell of every row of the network's `links`."""
        return self.site.network.get_cell_rows("neighbour_cell")

    @cached_property
    def site_cell(self) -> Ints:
        """The serving cell, as a row of the network's `loads`; -1 where none is reported."""
        return self.link_cell[self.link_rows]

    @cached_property
    def neighbour_cell(self) -> Ints:
        """The strongest other cell, numbered like `site_cell`."""
        return self.link_neighbour_cell[self.link_rows]

    @cached_property
    def cell(self) -> Ints:
        """The serving cell, renumbered from 0 over these learners. Those without one share an index."""
        shifted = self.site_cell + 1
        cell: Ints = np.bincount(shifted).nonzero()[0].searchsorted(shifted)
        return cell

    @cached_property
    def cell_sizes(self) -> Ints:
        """The number of learners in each `cell`."""
        return np.bincount(self.cell)

    @cached_property
    def link_age_s(self) -> Floats:
        """The age of the newest link quality measurement; NaN if there is none."""
        age_s = self.site.compute_age_s(self.links, self.stale_sources).T.take(_QUALITY_COLUMNS, axis=0)
        min_age_s: Floats = np.fmin.reduce(age_s.reshape(-1, len(self)))
        return min_age_s

    @property
    def has_fresh_radio(self) -> bool:
        return has_any(self.link_age_s <= STALE_AFTER_S)

    @cached_property
    def has_stale_radio(self) -> Bools:
        """Per learner, whether it has had radio reports, but none within `STALE_AFTER_S`."""
        return self.link_age_s > STALE_AFTER_S

    @cached_property
    def sinr_db(self) -> Floats:
        """`[learner, direction]`: the best available estimate of SINR, NaN if there is none."""
        # The reference SINR is independent of load, so it is preferred for both directions.
        reference_db = self.link_mean(LINK_QUALITY[0])
        sinr_db: Floats = np.fmax(reference_db[:, 0], reference_db[:, 1]).repeat(2).reshape(-1, 2)
        for measure, slope, offset_db in list(
            zip(LINK_QUALITY, _TO_SINR_SLOPE, _TO_SINR_OFFSET_DB, strict=True)
        )[1:]:
            if not has_any(is_unknown := np.isnan(sinr_db)):
                return sinr_db
            np.putmask(sinr_db, is_unknown, self.link_mean(measure) * slope + offset_db)
        return fill_nan(sinr_db, sinr_db[:, ::-1])

    @cached_property
    def delta_download_bits(self) -> Floats:
        """The bits per parameter of each learner's download with the delta codec. NaN if it is not used."""
        if not (self._delta_noise and (bits := self.request.delta_download_bits)):
            return np.full(len(self), np.nan)
        return np.array(list(map(bits.get, self.names, repeat(np.nan))))

    @cached_property
    def payload_bytes(self) -> Floats:
        """The model's size at each learner's width; with the delta codec, the mean of download and upload."""
        if (widths := self.request.bit_widths) and self._bits < FULL_BITS:
            learner_widths = map(widths.get, self.names, repeat(()))
            bits = np.fromiter(map(partial(round_up_bit_width, self._bits), learner_widths), float, len(self))
        else:
            bits = np.full(len(self), FULL_BITS, float)
        if self._delta_noise and self.request.delta_download_bits:
            upload_bits = estimate_upload_bits(compute_mean_upload_noise(self.request, self._delta_noise))
            bits = fill_nan((self.delta_download_bits + upload_bits) / 2, bits)
        payload_bytes: Floats = bits * (self.request.model_bytes / FULL_BITS)
        return payload_bytes

    @cached_property
    def airtime_s(self) -> Floats:
        """The download plus upload time of the model without contention in the learner's cell.

        Estimated from the link's SINR or, without RAN telemetry, from past transfers. Unmeasured learners get
        the median. Each consecutive timeout attributed to a learner doubles its value.
        """
        cell_prbs = np.concatenate([self.site.network.loads.get_mean("total_prbs"), _UNREPORTED_CELL])
        prbs = np.maximum(fill_nan(cell_prbs, DEFAULT_PRBS), 1.0).take(self.site_cell, axis=0)
        sinr_db = np.minimum(np.maximum(self.sinr_db, -15.0), 25.0)
        byte_s = 8.0 / (np.log2(1.0 + 10.0 ** (sinr_db / 10.0)) * RESOURCE_ELEMENTS_PER_PRB_S * prbs)
        airtime_s = self.payload_bytes * (byte_s[:, 0] + byte_s[:, 1])
        if has_all(np.isnan(airtime_s)):
            airtime_s = np.maximum(self.transfer_mean("total_s"), 1e-6) / self.request.min_updates
        airtime_s = impute_median(airtime_s, 1.0)
        if np.count_nonzero(timeouts := self.history["timeouts"]):
            airtime_s *= 2.0 ** np.minimum(timeouts, MAX_BACKOFF_EXPONENT)
        return airtime_s

    @cached_property
    def cell_load_s(self) -> Floats:
        """The total airtime of this learner and all faster learners in its cell."""
        return compute_cumulative_cell_load(self.airtime_s, self.cell, self.airtime_s)


def impute_median(values: Floats, default: float) -> Floats:
    """Return `values` with NaN replaced by the median of the others, or by `default` if all are NaN."""
    unknown = np.isnan(values)
    if not has_any(unknown):
        return values
    known = values[~unknown]
    known.sort()
    return np.where(unknown, known[len(known) // 2] if len(known) else default, values)


def _resolve_eligible(site: Site, request: RoundRequest) -> Ints:
    index = site.inventory.learner_index
    if request.eligible is None or request.eligible == site.inventory.learners:
        learners = np.arange(len(index))
    else:
        try:
            learners = np.array(sorted({index[name] for name in request.eligible}), np.intp)
        except KeyError as error:
            raise InputError(
                f"eligible names {error.args[0][:40]!r}, which is not a learner; add it to the inventory"
            ) from None
    if request.min_updates > len(learners):
        raise InputError(
            f"min_updates is {request.min_updates} but {len(learners)} learners are eligible; "
            "decrease min_updates or add learners to the inventory"
        )
    return learners
