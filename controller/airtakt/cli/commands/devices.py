"""`airtakt devices`: list or update a site's inventory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airtakt.cli.bindings import parse_binding
from airtakt.cli.connection import (
    DaemonAddress,
    SiteName,
    TlsCa,
    TlsCertificate,
    TlsKey,
    TokenFile,
    connect_client,
)
from airtakt.cli.options import DEFAULT_ADDRESS, AsJson
from airtakt.core.errors import InputError
from airtakt.core.formatting import format_count, format_names
from airtakt.core.inventory import Binding, Device, Requirement

if TYPE_CHECKING:
    from airtakt.wire.client import Client

app = typer.Typer()


@app.command("devices")
def list_or_update_devices(
    devices_path: Annotated[
        Path | None,
        typer.Option("--put", metavar="FILE", help="Add or replace the [[devices]] of a TOML file."),
    ] = None,
    binding_pairs: Annotated[
        list[str] | None,
        typer.Option(
            "--bind",
            metavar="NAME=LABEL",
            help="Bind a label, imsi:NUMBER, ip:ADDRESS or rnti:CELL:0xRNTI, to a device. "
            "An unknown NAME is added as a learner.",
        ),
    ] = None,
    source: Annotated[
        str, typer.Option("--source", metavar="NAME", help="Bind in this source only.", show_default=False)
    ] = "",
    move: Annotated[
        bool, typer.Option("--move", help="Let --bind take a label from another device.")
    ] = False,
    share: Annotated[
        bool, typer.Option("--share", help="Let --bind share a label with another device on the same UE.")
    ] = False,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Propose learners' RNTIs from their traffic in recent rounds.")
    ] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Bind what --suggest proposes.")] = False,
    removed_names: Annotated[
        list[str] | None, typer.Option("--remove", metavar="NAME", help="Remove a device.")
    ] = None,
    removed_class_names: Annotated[
        list[str] | None,
        typer.Option("--remove-class", metavar="NAME", help="Remove a sensor class that has no sensors."),
    ] = None,
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: SiteName = "default",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """List a running daemon's devices, or update them."""
    from airtakt.cli.output import print_json, print_table
    from airtakt.workflows.devices import update_devices

    bindings = [parse_binding(pair, "--bind", source) for pair in binding_pairs or ()]
    has_changes = bool(devices_path or bindings or removed_names or removed_class_names)
    if move + share > bool(bindings):
        raise InputError("pass at most one of --move and --share, together with --bind")
    if (apply and not suggest) or (suggest and has_changes):
        raise InputError("use --suggest alone or with --apply; it cannot be combined with another update")
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        if suggest:
            _suggest_bindings(client, apply=apply, as_json=as_json)
            return
        if not has_changes:
            devices = client.devices()
            if as_json:
                print_json({"devices": [_serialize_device(device) for device in devices]})
            else:
                header = ("name", "role", "requirement", "bindings")
                print_table(f"Devices of site {site}", header, map(_format_row, devices))
            return
        result = update_devices(
            client,
            devices_path,
            bindings,
            removed_names or (),
            removed_class_names or (),
            "move" if move else "share" if share else "refuse",
        )
    if as_json:
        print_json({"device_count": result.device_count, "new_learners": result.new_learners})
    else:
        note = f"; added as learners: {format_names(result.new_learners)}" if result.new_learners else ""
        print(f"site {site} has {format_count(result.device_count, 'device')}{note}")


def _suggest_bindings(client: "Client", *, apply: bool, as_json: bool) -> None:
    from airtakt.cli.output import print_json, print_table
    from airtakt.cli.status_view import convert_message
    from airtakt.core.suggestion import MIN_CONFIDENCE
    from airtakt.workflows.devices import update_devices

    matches = client.suggest_bindings()
    proposed = [match for match in matches if match.confidence >= MIN_CONFIDENCE]
    uncertain_names = [match.device for match in matches if match.confidence < MIN_CONFIDENCE]
    if apply:
        bindings = [(match.device, Binding(label=match.label, source=match.source)) for match in proposed]
        update_devices(client, None, bindings, ())
    if as_json:
        print_json(
            {
                "suggestions": list(map(convert_message, proposed)),
                "uncertain": uncertain_names,
                "applied": apply,
            }
        )
        return
    if proposed:
        print_table(
            "Bound" if apply else "Suggested bindings (add --apply to bind them)",
            ("learner", "label", "source", "confidence"),
            ((match.device, match.label, match.source, f"{match.confidence:.3f}") for match in proposed),
        )
    if uncertain_names:
        print(f"Not yet distinguishable: {format_names(uncertain_names)}. Run more rounds.")
    if not matches:
        print("No suggestions. They need unbound RNTIs, and two rounds per learner since the daemon started.")


def _serialize_device(device: Device) -> dict[str, Any]:
    return {
        "name": device.name,
        "role": device.role,
        "requirement": _serialize_requirement(device.requirement) if device.requirement else None,
        "sensor_class": device.sensor_class,
        "bindings": [
            {"label": binding.label, "source": binding.source, "shared": binding.shared}
            for binding in device.bindings
        ],
    }


def _serialize_requirement(requirement: Requirement) -> dict[str, Any]:
    return {
        "delay_bound_s": requirement.delay_bound_s,
        "survival_time_s": requirement.survival_time_s,
        "downlink_delay_bound_s": requirement.downlink_delay_bound_s,
        "availability": requirement.availability,
        "sensitivity": requirement.sensitivity,
        "period_s": requirement.period_s,
    }


def _format_row(device: Device) -> tuple[str, ...]:
    description = device.sensor_class
    if requirement := device.requirement:
        description = (
            f"{requirement.availability} within {1e3 * requirement.delay_bound_s:g} ms, "
            f"survival time {1e3 * requirement.survival_time_s:g} ms"
        )
    bindings = (
        binding.label + (f" in {binding.source}" if binding.source else "") for binding in device.bindings
    )
    return device.name, device.role, description, ", ".join(bindings)
