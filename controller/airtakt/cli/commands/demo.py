"""`airtakt demo`: run a temporary daemon against the twin."""

from typing import Annotated

import typer

from airtakt.cli.options import AsJson, Overrides, Seed

app = typer.Typer()

INTERACTIVE_SPEED = 8.0
"""Simulated seconds per real second when standard error is a terminal."""


@app.command("demo")
def run_demo(
    round_count: Annotated[
        int, typer.Option("--rounds", min=1, max=1000, help="Learning rounds to run.")
    ] = 30,
    seed: Seed = 0,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run a real daemon against the twin of the paper's factory, and compare with random selection.

    Then show what a gNB's settings do for URLLC. The daemon and the twin use free ports on loopback, and
    no files remain.
    """
    from airtakt.cli import demo_view
    from airtakt.cli.output import print_json, show_progress, stderr
    from airtakt.workflows import demo

    result = demo.run_demo(
        round_count,
        seed,
        overrides,
        speed=INTERACTIVE_SPEED if stderr.is_terminal else 0.0,
        track_progress=show_progress,
        on_ready=demo_view.print_header,
        on_round=demo_view.print_round,
    )
    by_settings = demo.compare_gnb_settings(round_count, seed)
    if as_json:
        print_json(demo_view.serialize_demo_result(result, by_settings))
    else:
        demo_view.print_summary(result)
        demo_view.print_gnb_settings(by_settings)
