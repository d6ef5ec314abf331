"""Detects the input format from its content and dispatches to the parser."""

import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import chain

from airtakt.adapters.ingest import files
from airtakt.adapters.parsers.context import ParseContext, ParsedTables, UnknownFormatError
from airtakt.adapters.parsers.ping.parser import is_ping_output
from airtakt.adapters.settings import Format, SourceSettings
from airtakt.core.errors import InputError

LIVE_HEAD_LINES = 6
"""Lines of a live CSV to buffer before detecting its columns: the header and several rows."""

SUPPORTED_FORMATS = (
    "The supported formats are packet and outage CSV, ping, fping, irtt, nlmt, srsRAN or OCUDU metrics, "
    "OpenAirInterface statistics, Amarisoft API replies and SCOPE CSV"
)

_SIGNATURES: dict[Format, tuple[bytes, ...]] = {
    "irtt": (rb'"round_trips"\s*:', rb'"oneway_trips"\s*:'),
    "amarisoft": (rb'"message"\s*:\s*"ue_get"',),
    "srsran": (
        rb"""ue_list["']\s*:""",
        rb"""cell_metrics["']\s*:""",
        rb"metrics_subscribe|rlc_metrics|du_high|app_resource_usage",
    ),
    "oai": (
        rb"Frame\.Slot \d",
        rb"UE RNTI \w",
        rb"lsch_rounds \d",
        rb"\[(NR_MAC|NR_PHY|GNB_APP|UTIL|HW|LIBCONFIG|CONFIG)\]",
        rb'CMDLINE: "',
    ),
    "ping": (
        rb"icmp_[sr]eq[= ]\d",
        rb"bytes from \S+ seq=\d",
        rb"ms TTL=\d",
        rb" : (\[\d+\], |xmt/rcv/)",
    ),
    "scope": (rb"(?i)\A.{0,4096}?(dl.?n.?samples|tx.?brate.?downlink)",),
}
# Unsupported inputs that are detected as the given format, with their error messages.
_UNSUPPORTED_SIGNATURES: dict[Format, dict[bytes, str]] = {
    "srsran": {
        rb'"cell_container"': "srsRAN 4G metrics are unsupported; use srsRAN Project or OCUDU",
    },
    "csv": {
        rb'\A\W*\{\s*"': "the JSON is neither srsRAN metrics nor irtt output",
        rb"pci +rnti[ |]+cqi": "srsRAN's console table is unsupported; see docs/sources/srsran.md",
        rb"seq=\d+ (rtt|sd)=": "irtt or nlmt console output is unsupported; use the JSON from option -o",
        rb"[ot]wping statistics|seq_no=\d": "the output of owping and twping is unsupported",
        rb"Interval +Transfer +B": "the output of iperf has no per-packet records",
        rb"Loss% +Snt|traceroute to ": "the output of mtr and traceroute is unsupported",
        rb"\A(\xd4\xc3\xb2\xa1|\x4d\x3c\xb2\xa1|\n\r\r\n.{4}M<)": "pcap input; export its packets as CSV",
        rb"\A(PK\x03\x04|PAR1|\xd0\xcf\x11\xe0)": "workbook, ZIP or Parquet input; export it as CSV",
    },
}
_PARSER_MODULES: dict[Format, str] = {"csv": "packet_csv", "outages": "outage_log", "ping": "ping.parser"}


def detect_format(head: bytes) -> Format | None:
    """Return the format whose signature occurs in `head`, or None."""
    # Search a short prefix first: it nearly always suffices, but a gNB log may start with unrelated lines.
    for prefix in (head[: 2**14], head):
        for format_name, patterns in _SIGNATURES.items():
            if any(re.search(pattern, prefix, re.DOTALL) for pattern in patterns):
                return format_name
    return "ping" if is_ping_output(head[: 2**14]) else None


def parse_input(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the parsed tables of each block, in input order, and set `context.format`.

    Raises InputError for empty, unsupported or ambiguous input.
    """
    blocks, head = files.convert_utf16(blocks), b""
    format_name = settings.format or (
        "srsran" if settings.scheme else "oai" if "nrMAC" in settings.location else None
    )
    context.format = format_name or ""
    for block in blocks if format_name in (None, "csv", "scope", "ping") else ():
        head += block
        if not settings.is_live or head.count(b"\n") >= LIVE_HEAD_LINES or len(head) >= files.BLOCK_BYTES:
            break
        if block and (format_name or detect_format(head)) not in (None, "csv", "scope"):
            break
        yield []
    if not (format_name or head.strip()):
        if settings.is_live:
            return
        raise InputError("the input is empty")
    context.format = format_name = format_name or detect_format(head) or "csv"
    for pattern, message in _UNSUPPORTED_SIGNATURES.get(format_name, {}).items():
        if re.search(pattern, head[: 2**14]):
            raise InputError(f"{message}. {SUPPORTED_FORMATS}")
    parser = import_module(f"airtakt.adapters.parsers.{_PARSER_MODULES.get(format_name, format_name)}")
    try:
        for tables in parser.parse_blocks(chain([head] if head else [], blocks), settings, context):
            if (settings.observed_from or settings.observed_until) and context.format != "outages":
                raise InputError(
                    "--observed-from and --observed-until apply only to an outage log; omit them"
                )
            yield tables
    except UnknownFormatError as error:
        cause = error if settings.format else f"the format is not recognized. Read as CSV, {error}"
        raise InputError(f"{cause}. {SUPPORTED_FORMATS}") from None
