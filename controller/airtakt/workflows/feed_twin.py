"""Feeding a simulated scenario into a daemon."""

from contextlib import suppress
from itertools import islice
from statistics import median

from airtakt.adapters.identity.registration import fetch_inventory_index, reject_device_changes
from airtakt.wire.client import Client
from airtakt.workflows.callbacks import MessageCallback
from airtakt.workflows.feed import LIVE_RETRY_S, FeedResult
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.live import feed_rounds


def feed_scenario(
    scenario: Scenario,
    client: Client,
    seed: int,
    speed: float | None,
    round_count: int | None,
    *,
    overwrite: bool,
    on_message: MessageCallback,
) -> FeedResult:
    """Run `round_count` rounds planned by the daemon, or run until interrupted if it is None.

    `speed` is a multiple of real time. It defaults to unthrottled with a `round_count` and to 1 without.
    Raises `InputError` if a configured device would change and `overwrite` is false.
    """
    configured_devices = fetch_inventory_index(client).devices
    client.retry_for_s = LIVE_RETRY_S
    if configured_devices and not overwrite:
        reject_device_changes(
            configured_devices, [*Factory(scenario, seed).inventory, *scenario.sensors.inventory]
        )
    delays_s = []
    on_message(f"Starting the twin of {scenario.name} ...")
    with suppress(KeyboardInterrupt):
        rounds = feed_rounds(scenario, client, seed, speed or (0 if round_count else 1))
        for plan, outcome in islice(rounds, round_count):
            delays_s.append(outcome.delay_s)
            on_message(
                f"round {plan.round}: {len(plan.devices)} devices by {plan.policy}, {outcome.delay_s:.2f} s"
            )
    median_s = median(delays_s) if delays_s else None
    summary = f"Fed {len(delays_s):,} rounds" + (f"; median delay {median_s:.3f} s." if median_s else ".")
    return {
        "format": "scenario",
        "rounds": len(delays_s),
        "delay_median_s": median_s,
        "summary": summary,
        "notes": [],
    }
