"""`airtakt feed`: stream telemetry into a daemon."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli import connection
from airtakt.cli import source_options as source
from airtakt.cli.options import DEFAULT_ADDRESS, AsJson, Overrides, Seed, reject_options
from airtakt.core.errors import InputError

app = typer.Typer()

_SCENARIO_OPTIONS = frozenset({"--rounds", "--seed", "--set"})


@app.command("feed")
def feed_source(
    context: typer.Context,
    location: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A capture, a recording, a scenario, a ws://, udp:// or stamp:// address, or - for a pipe.",
        ),
    ],
    address: connection.DaemonAddress = DEFAULT_ADDRESS,
    site: connection.SiteName = "default",
    delay_bound_s: source.DelayBound = None,
    survival_time_s: source.SurvivalTime = None,
    period_s: source.Period = None,
    role: source.DeviceRole = None,
    sensor_class: Annotated[
        str, typer.Option("--sensor-class", metavar="NAME", help="The class of the sensors.")
    ] = "",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace devices with a different configuration.")
    ] = False,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The source's name in bindings and metrics.")
    ] = "",
    follow: Annotated[
        bool, typer.Option("--follow", help="Read a file live, as it grows or is rewritten.")
    ] = False,
    lateness_s: source.Lateness = None,
    open_to_network: Annotated[
        bool, typer.Option("--open-to-network", help="Let udp:// listen beyond loopback.")
    ] = False,
    target_pairs: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="NAME=HOST:PORT", help="A further device to probe. Repeatable."),
    ] = None,
    packet_bytes: Annotated[
        int | None, typer.Option("--packet-bytes", help="The probe's UDP payload size.  [default: 44]")
    ] = None,
    dscp: Annotated[
        int | None, typer.Option("--dscp", help="The probe's DSCP, 0 to 63.  [default: 0]")
    ] = None,
    speed: Annotated[
        float | None,
        typer.Option("--speed", min=1e-3, max=1e9, help="Multiple of real time.  [default: unthrottled]"),
    ] = None,
    batch_rows: Annotated[
        int, typer.Option("--batch-size", min=1, max=100_000, help="Rows per batch.")
    ] = 20_000,
    format_name: source.FormatName = None,
    device: source.DeviceName = "",
    direction: source.DirectionName = None,
    columns: source.Columns = None,
    lost_values: source.LostValues = None,
    observed_from: source.ObservedFrom = None,
    observed_until: source.ObservedUntil = None,
    time_unit: source.TimeUnit = None,
    delay_unit: source.DelayUnit = None,
    cell: source.Cell = None,
    round_count: Annotated[
        int | None,
        typer.Option("--rounds", min=1, help="Scenario rounds.  [default: in real time, until interrupted]"),
    ] = None,
    seed: Seed = 0,
    overrides: Overrides = None,
    as_json: AsJson = False,
    tls_ca: connection.TlsCa = None,
    tls_certificate: connection.TlsCertificate = None,
    tls_key: connection.TlsKey = None,
    token_file: connection.TokenFile = None,
) -> None:
    """Stream a capture, a live RAN, a recording or a scenario into a daemon.

    With --delay-bound or --role, the source's devices are added to the inventory. Without them,
    the inventory is unchanged.
    """
    from airtakt.adapters.ingest.files import is_recording
    from airtakt.cli.output import print_json, print_message, show_progress, stdout
    from airtakt.workflows.feed import SourceFeed, feed_recording

    device_template = source.build_device_template(
        role, delay_bound_s, survival_time_s, period_s, sensor_class
    )
    settings = source.build_source_settings(
        columns,
        location=location,
        name=name,
        format=format_name,
        follow=follow,
        lateness_s=lateness_s,
        open_to_network=open_to_network,
        targets=_parse_targets(target_pairs) if target_pairs else None,
        packet_bytes=packet_bytes,
        dscp=dscp,
        device=device,
        direction=direction,
        lost_values=lost_values,
        observed_from=observed_from,
        observed_until=observed_until,
        time_unit=time_unit,
        delay_unit=delay_unit,
        period_s=period_s,
        cell=cell,
    )
    with connection.connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        if not settings.is_live and _is_scenario(Path(location)):
            from airtakt.workflows.feed_twin import feed_scenario
            from airtakt_twin.scenario import load_scenario

            scenario = load_scenario(location, overrides)
            reject_options(context, source.CAPTURE_OPTIONS, "a scenario")
            result = feed_scenario(
                scenario, client, seed, speed, round_count, overwrite=overwrite, on_message=print_message
            )
        elif is_recording(Path(location)):
            reject_options(context, source.CAPTURE_OPTIONS | _SCENARIO_OPTIONS, "a recording")
            result = feed_recording(
                Path(location), client, speed, overwrite=overwrite, track_progress=show_progress
            )
        else:
            reject_options(context, _SCENARIO_OPTIONS, "a capture or a live source")
            feed = SourceFeed(
                settings,
                client,
                device_template,
                overwrite=overwrite,
                track_progress=show_progress,
                on_message=print_message,
            )
            result = feed.run(batch_rows, speed)
    if as_json:
        print_json(result)
    else:
        stdout.print("\n".join([result["summary"], *result["notes"]]), soft_wrap=True)


def _parse_targets(pairs: list[str]) -> dict[str, str]:
    targets = {name: address for name, _, address in (pair.rpartition("=") for pair in pairs)}
    if "" in targets or len(targets) < len(pairs):
        raise InputError("--target lacks a name or repeats one; use NAME=HOST:PORT once for each device")
    return targets


def _is_scenario(path: Path) -> bool:
    """Return whether `path` is a TOML file or a preset name: no suffix, no directory and no such file."""
    return path.suffix.lower() == ".toml" or not (path.suffix or path.parent.name or path.is_file())
