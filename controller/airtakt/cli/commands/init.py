"""`airtakt init`: write a starting config."""

from dataclasses import replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.bindings import parse_binding
from airtakt.cli.options import AsJson
from airtakt.cli.source_options import DelayBound, Period, SurvivalTime, build_device_template
from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role

app = typer.Typer()

DEFAULT_AMF, DEFAULT_SMF = "http://127.0.0.5:9090", "http://127.0.0.4:9090"
DEFAULT_GNB_LOG = "/tmp/gnb.log"


class RanKind(StrEnum):
    OCUDU = auto()
    SRSRAN = auto()
    OAI = auto()
    AMARISOFT = auto()


class CoreKind(StrEnum):
    OPEN5GS = auto()


@app.command("init")
def write_starting_config(
    ran: Annotated[RanKind, typer.Option("--ran", case_sensitive=False, help="The gNB's software.")],
    path: Annotated[Path, typer.Argument(metavar="[CONFIG]", help="The file to write.")] = Path(
        "airtakt.toml"
    ),
    ran_location: Annotated[
        str,
        typer.Option(
            "--ran-location", metavar="URL|FILE", help="The gNB's reports.  [default: the RAN's own]"
        ),
    ] = "",
    gnb_log: Annotated[
        Path | None, typer.Option("--gnb-log", help=f"OCUDU's log file.  [default: {DEFAULT_GNB_LOG}]")
    ] = None,
    core: Annotated[
        CoreKind | None, typer.Option("--core", case_sensitive=False, help="The core that identifies UEs.")
    ] = None,
    amf: Annotated[
        str,
        typer.Option("--amf", metavar="URL", help=f"The AMF's metrics address.  [default: {DEFAULT_AMF}]"),
    ] = "",
    smf: Annotated[
        str,
        typer.Option("--smf", metavar="URL", help=f"The SMF's metrics address.  [default: {DEFAULT_SMF}]"),
    ] = "",
    learners: Annotated[
        list[str] | None,
        typer.Option(
            "--learner", metavar="NAME[=LABEL]", help="A learner, such as cam=imsi:NUMBER. Repeatable."
        ),
    ] = None,
    urllc_devices: Annotated[
        list[str] | None,
        typer.Option(
            "--urllc", metavar="NAME[=LABEL]", help="A URLLC device, such as agv=ip:ADDRESS. Repeatable."
        ),
    ] = None,
    delay_bound_s: DelayBound = None,
    survival_time_s: SurvivalTime = None,
    period_s: Period = None,
    has_probe: Annotated[
        bool, typer.Option("--probe", help="Measure each URLLC device with STAMP, at its ip: address.")
    ] = False,
    site: Annotated[str, typer.Option("--site", metavar="NAME", help="The site's name.")] = "default",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a commented config for a RAN, a core and devices."""
    import shlex

    from airtakt.cli.output import print_json
    from airtakt.config.toml import parse_toml
    from airtakt.daemon.check import check_config
    from airtakt.daemon.config import Config, validate_settings
    from airtakt.workflows.attachments import Adapters
    from airtakt.workflows.config_template import RAN_DEFAULTS, SiteDescription, render_config

    ran_name, has_core = "ocudu" if ran == RanKind.SRSRAN else ran.value, bool(core or amf or smf)
    if gnb_log and not (has_core and ran_name == "ocudu"):
        raise InputError("--gnb-log applies only to --ran ocudu with --core open5gs; omit it")
    if not urllc_devices and (delay_bound_s, survival_time_s, period_s) != (None, None, None):
        raise InputError(
            "--delay-bound, --survival-time and --period describe URLLC devices; add --urllc NAME"
        )
    devices = [
        _parse_device(text, "--learner", Device(name="template", role=Role.LEARNER))
        for text in learners or ()
    ]
    if urllc_devices and (
        template := build_device_template(Role.URLLC, delay_bound_s, survival_time_s, period_s)
    ):
        devices[:0] = [_parse_device(text, "--urllc", template) for text in urllc_devices]
    location = ran_location or RAN_DEFAULTS[ran_name][0]
    if "://" not in location:
        location = str(Path(location).expanduser().absolute()) if ran_name == "oai" else f"ws://{location}"
    description = SiteDescription(
        site=site,
        ran=ran_name,
        ran_location=location,
        gnb_log=str((gnb_log or Path(DEFAULT_GNB_LOG)).expanduser().absolute()),
        amf=amf or DEFAULT_AMF * has_core,
        smf=smf or DEFAULT_SMF,
        devices=devices,
        has_probe=has_probe,
    )
    text = render_config(description)
    config = validate_settings(Config, parse_toml(text), path)
    Adapters(config, path)
    check_config(config)
    try:
        with path.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists; name another file, or add --overwrite") from None
    if as_json:
        print_json({"config": str(path)})
    else:
        print(f"Wrote {path}. Next: airtakt doctor {shlex.quote(str(path))}")


def _parse_device(text: str, option: str, template: Device) -> Device:
    if "=" not in text:
        return replace(template, name=text)
    name, binding = parse_binding(text, option)
    return replace(template, name=name, bindings=(binding,))
