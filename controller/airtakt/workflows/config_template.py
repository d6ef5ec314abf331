"""Renders the commented starting config of `airtakt init`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

import orjson

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.wire.address import Address

RAN_SOURCE = "gnb"
STAMP_PORT = 862
DEFAULT_PROBE_PERIOD_S = 0.01
RAN_DEFAULTS = {
    "ocudu": (
        "ws://127.0.0.1:8001",
        "In the gNB's YAML, set metrics.enable_json, metrics.layers.enable_sched and remote_control.enabled.",
    ),
    "oai": ("nrMAC_stats.log", "The gNB writes this file in its working directory."),
    "amarisoft": ("ws://127.0.0.1:9001", "The gNB's com_addr. With com_auth, also set password_file."),
}
"""The default location of each RAN's reports, and how to enable them."""


@dataclass(frozen=True, kw_only=True)
class SiteDescription:
    """The options of `airtakt init`. Paths are absolute."""

    site: str
    ran: str
    ran_location: str
    gnb_log: str
    amf: str
    """Empty for a site without a core."""
    smf: str
    devices: Sequence[Device]
    has_probe: bool


def render_config(description: SiteDescription) -> str:
    """Return the config as TOML. Raises `InputError` if a probe is requested but has no target."""
    table = f"sites.{_format_key(description.site)}"
    lines = [
        "# Check this file offline with `airtakt serve FILE --check`, and against the network with",
        "# `airtakt doctor FILE`. The keys are listed in docs/operations.md and docs/identity.md.",
        "",
        f"[{table}]",
        "# To record for `airtakt calibrate`:",
        '# recording = { path = "site.arrows" }',
        "",
        *_render_core(description, table),
        "",
        f"# Radio reports. {RAN_DEFAULTS[description.ran][1]}",
        f"[[{table}.sources]]",
        f'name = "{RAN_SOURCE}"',
        f"location = {_format_string(description.ran_location)}",
        *{"oai": ['format = "oai"', "follow = true"], "amarisoft": ['format = "amarisoft"']}.get(
            description.ran, []
        ),
        "",
        *_render_probe(description, table),
        "",
        "# Devices that share a UE have the same imsi: or ip: label.",
        *(line for device in description.devices for line in _render_device(device, table)),
    ]
    if not description.devices:
        lines += _format_comments(
            [
                f"[[{table}.devices]]",
                'name = "camera-1"',
                'role = "learner"',
                'bindings = [{ label = "imsi:001010000000001" }]',
            ]
        )
    return "\n".join(lines).rstrip() + "\n"


def _render_core(description: SiteDescription, table: str) -> Iterator[str]:
    yield "# Open5GS 2.7.7 or later maps imsi: and ip: labels to RNTIs. These are its `metrics` addresses."
    lines = [f"[{table}.core]", 'type = "open5gs"']
    if not description.amf:
        yield from _format_comments(
            [*lines, 'amf = "http://127.0.0.5:9090"', 'smf = "http://127.0.0.4:9090"']
        )
        return
    yield from (
        *lines,
        f"amf = {_format_string(description.amf)}",
        f"smf = {_format_string(description.smf)}",
        "",
    )
    yield f"[{table}.core.gnbs.{RAN_SOURCE}]"
    yield "# With several gNBs, set each source's gNB ID. `airtakt doctor` lists them."
    yield "# id = 411"
    if description.ran == "ocudu":
        yield "# In the gNB's YAML, set log.cu_level, log.ngap_level and log.e1ap_level to info."
        yield f"log = {_format_string(description.gnb_log)}"


def _render_probe(description: SiteDescription, table: str) -> Iterator[str]:
    flows = [device for device in description.devices if device.role == Role.URLLC]
    targets = {
        device.name: str(Address(str(ip_address(binding.label[3:].strip())), STAMP_PORT))
        for device in flows
        for binding in device.bindings
        if binding.label.lower().startswith("ip:")
    }
    if description.has_probe and (not flows or len(targets) < len(flows)):
        raise InputError("--probe needs the address of each URLLC device; pass --urllc NAME=ip:ADDRESS")
    period_s = next((flow.requirement.period_s for flow in flows if flow.requirement), None)
    lines = [
        f"[[{table}.sources]]",
        'name = "probe"',
        'location = "stamp://"',
        f"period_s = {period_s or DEFAULT_PROBE_PERIOD_S}",
        f"[{table}.sources.targets]",
        *(
            f"{_format_key(name)} = {_format_string(address)}"
            for name, address in (targets or {"robot-1": "10.45.0.2:862"}).items()
        ),
    ]
    yield "# Availability needs packet records. This probe sends to a STAMP reflector on each device, such as"
    yield "# `airtakt reflect`. For an application's own records, see docs/sources/packets.md."
    yield from lines if description.has_probe else _format_comments(lines)


def _render_device(device: Device, table: str) -> Iterator[str]:
    yield from (f"[[{table}.devices]]", f"name = {_format_string(device.name)}", f'role = "{device.role}"')
    if requirement := device.requirement:
        keys = ("delay_bound_s", "survival_time_s", "period_s", "availability")
        values = (f"{key} = {value}" for key in keys if (value := getattr(requirement, key)) is not None)
        yield f"requirement = {{ {', '.join(values)} }}"
    if device.bindings:
        labels = ", ".join(f"{{ label = {_format_string(binding.label)} }}" for binding in device.bindings)
        yield f"bindings = [{labels}]"
    yield ""


def _format_comments(lines: list[str]) -> list[str]:
    return [f"# {line}" for line in lines]


def _format_string(text: str) -> str:
    """Return `text` as a TOML basic string, whose escapes include those of JSON."""
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def _format_key(key: str) -> str:
    return key if key.isascii() and key.replace("-", "").replace("_", "").isalnum() else _format_string(key)
