"""The server's calls to the daemon. While it is unreachable, rounds wait unless `train_unguarded` is set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from time import monotonic, time, time_ns
from typing import NamedTuple

import numpy as np

from airtakt.adapters.flower.nodes import log
from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.core.rounds import FULL_BITS, Plan, Protection, RoundOutcome, RoundRequest
from airtakt.core.telemetry import Telemetry, Transfers
from airtakt.policy.base import make_round_rng
from airtakt.policy.rules import Rules
from airtakt.wire.client import Client

SOURCE = "flower"
RETRY_INTERVAL_S = 1.0
DAEMON_UNREACHABLE = "daemon_unreachable"
"""The `fallback` of a plan that was sampled locally."""


class TransferTiming(NamedTuple):
    """One row of `Transfers`. The clocks may differ, so download and upload are not timed separately."""

    end_s: float
    compute_s: float
    total_s: float
    download_bytes: float
    upload_bytes: float


class Planner:
    def __init__(self, daemon: Client, sleep: Callable[[float], None], *, train_unguarded: bool) -> None:
        self._daemon, self._sleep, self._train_unguarded = daemon, sleep, train_unguarded
        self.excluded_names: set[str] = set()
        """The names that were not learners at the last inventory query."""

    def start_round(self, request: RoundRequest) -> Plan | None:
        """Return the plan for `request` once the guard and any hold let the round start.

        Return None if too few nodes are learners, or if the daemon stays unreachable for `request.timeout_s`.
        With `train_unguarded`, return a random plan instead of waiting for the daemon.
        """
        started_s, deadline_s = monotonic(), inf

        def handle_plan(plan: Plan) -> None:
            nonlocal deadline_s
            deadline_s = inf  # The daemon answered, so a later outage gets the full timeout again.
            _log_plan(plan)

        while True:
            try:
                if len(eligible := self._register_learners(request.eligible or ())) < request.min_updates:
                    log.warning("airtakt: skipping a round: only %d nodes are learners", len(eligible))
                    return None
                return self._daemon.start_round(
                    replace(request, eligible=eligible),
                    sleep=self._sleep,
                    on_plan=handle_plan,
                    waited_s=monotonic() - started_s,
                )
            except ConnectionError as error:
                if self._train_unguarded:
                    log.warning("airtakt: choosing at random, with no guard for URLLC: %s", error)
                    return _make_random_plan(
                        replace(request, eligible=self._filter_learners(request.eligible or ()))
                    )
                if deadline_s == inf:
                    log.warning("airtakt: waiting up to %g s for the daemon: %s", request.timeout_s, error)
                    deadline_s = monotonic() + request.timeout_s
                if monotonic() >= deadline_s:
                    log.warning("airtakt: skipping a round: the daemon is unreachable; see train_unguarded")
                    return None
                self._sleep(RETRY_INTERVAL_S)

    def finish_round(
        self, plan: Plan, outcome: RoundOutcome, timings: Sequence[tuple[str, TransferTiming]]
    ) -> None:
        """Report a round's `outcome` and transfer `timings`. Failures are logged, not raised."""
        if plan.fallback == DAEMON_UNREACHABLE:
            return
        try:
            if timings:
                self._daemon.report(_build_telemetry(timings))
            self._daemon.finish_round(outcome)
        except (ConnectionError, InputError) as error:
            # A failed report must not discard the updates that have been received.
            log.warning("airtakt: the daemon did not accept the outcome of round %d: %s", plan.round, error)

    def _register_learners(self, names: Sequence[str]) -> tuple[str, ...]:
        """Add unknown `names` to the inventory as learners; return those that are learners."""
        roles = {device.name: device.role for device in self._daemon.devices()}
        if new_names := [name for name in names if name not in roles]:
            try:
                self._daemon.update_inventory([Device(name=name, role=Role.LEARNER) for name in new_names])
                roles |= dict.fromkeys(new_names, Role.LEARNER)
            except PermissionError as error:
                log.warning("airtakt: could not add to the inventory: %s", error)
        self.excluded_names = {
            name for name in (*self.excluded_names, *names) if roles.get(name) != Role.LEARNER
        }
        if excluded := sorted(self.excluded_names.intersection(names)):
            log.warning("airtakt: excluding %s: the inventory has no such learner", ", ".join(excluded))
        return self._filter_learners(names)

    def _filter_learners(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name not in self.excluded_names)


def _log_plan(plan: Plan) -> None:
    rates = zip(plan.devices, *plan.get_transfer_bits(), strict=True)
    log.info(
        "airtakt: sending to %s", ", ".join(f"{name} ({down:.2g}/{up:.2g} bits)" for name, down, up in rates)
    )
    log_reasons = log.warning if plan.protection == Protection.UNPROTECTED else log.info
    log_reasons("airtakt: %s", "; ".join(plan.reasons))


def _make_random_plan(request: RoundRequest) -> Plan:
    eligible, rules = request.eligible or (), Rules()
    devices = tuple(eligible[index] for index in make_round_rng(request).permutation(len(eligible)))
    devices = devices[: request.min_updates]

    def select_widths(bits: int) -> tuple[int, ...]:
        return tuple(bits if bits in request.bit_widths.get(name, ()) else FULL_BITS for name in devices)

    return Plan(
        run=request.run,
        round=request.round,
        devices=devices,
        min_updates=request.min_updates,
        download_bits=select_widths(rules.download_bits),
        upload_bits=select_widths(rules.upload_bits),
        timeout_s=request.timeout_s,
        policy="random",
        fallback=DAEMON_UNREACHABLE,
        protection=Protection.UNPROTECTED,
        reasons=("random answered because the daemon is unreachable",),
    )


def _build_telemetry(timings: Sequence[tuple[str, TransferTiming]]) -> Telemetry:
    names, rows = zip(*timings, strict=True)
    columns = dict(zip(TransferTiming._fields, np.array(rows).T, strict=True))
    return Telemetry(
        source=SOURCE,
        epoch=0,
        sequence=time_ns(),  # Increases across runs too, so they can share the source.
        complete_until_s=time(),
        final=True,  # No batch follows the last round, and the source must not turn stale then.
        names=names,
        transfers=Transfers(device=np.arange(len(names)), **columns),
    )
