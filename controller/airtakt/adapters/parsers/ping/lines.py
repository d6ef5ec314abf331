"""Classifies a line of ping output by its structure, which is the same in every locale."""

import re
from enum import Enum, auto
from math import nan
from typing import NamedTuple


class LineKind(Enum):
    """What a line of ping output states."""

    HEADER = auto()
    """Starts a run. `sequence` is the run's first number, or None if its lines are unnumbered."""
    REPLY = auto()
    DUPLICATE = auto()
    OUTSTANDING = auto()
    """Request `sequence` was unanswered when the next request was sent."""
    FAILURE = auto()
    """A timeout, an ICMP error or a corrupt reply. Without `sequence`, any sentence qualifies."""
    SEND_ERROR = auto()
    """The local host could not send a request, whose number the line omits."""
    SUMMARY_TITLE = auto()
    SUMMARY = auto()
    """`values` are the sent count, the received count and the duration in seconds (NaN if absent)."""
    DELAY_LIST = auto()
    """The output of `fping -C`. `values` are the delays in seconds, with NaN for a loss."""
    INFORMATION = auto()
    MALFORMED = auto()
    UNRECOGNIZED = auto()


class PingLine(NamedTuple):
    """A classified line, without its timestamp prefix."""

    kind: LineKind
    address: str = ""
    sequence: int | None = None
    delay_s: float = nan
    host_name: str = ""
    """The target as the user wrote it, if the line states it."""
    values: tuple[float, ...] = ()


_NUMBER = r"\d{1,9}(?:[.,]\d{1,9})?"
_ADDRESS = re.compile(
    r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}|(?<![0-9a-zA-Z])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}(?:%\d+)?"
)
_SEQUENCE = re.compile(r"(?:icmp_[sr]eq[= ]| seq=)(\d{1,9})")
# The delay is the last field, followed by a unit in the locale's language and by flags in parentheses.
_NUMBERED_DELAY = re.compile(
    rf"[=<] ?({_NUMBER}) ?([mu]?s(?:ec)?|[^\x00-\x7f][^\s\d=(.,]{{0,7}})\.?(\s*\(.*)?$"
)
_UNNUMBERED_DELAY = re.compile(rf"[=<] ?({_NUMBER}) ?([^\s\d=<.,]{{1,8}})( TTL ?=\d*)?$")
_BARE_DELAY = re.compile(rf": ({_NUMBER}) ?ms$")
_UNIX_HEADER = re.compile(r"(H?)PING6?(?:\(.* -->)? ([^\s(]+)")
_UNIX_SUMMARY = re.compile(r"\D*(\d{1,12})[^\d=]*[,\uff0c\u3001][^\d=]*(\d{1,12})[^\d=][^=]*%(.*)")
_WINDOWS_TOTAL = re.compile(r"= *(\d{1,12})")
_FPING_LINE = re.compile(r"(\S+) +: (.+)")
_FPING_PACKET = re.compile(rf"\[(\d{{1,9}})\], (?:\d+ bytes, ({_NUMBER}) ms|(timed out))?")
_FPING_SUMMARY = re.compile(r"xmt/rcv/%\w+ = (\d{1,12})/(\d{1,12})/")
_INFORMATION = re.compile(
    r"(?i).*[:\uff1a]$|\^C$|(?:control|ctrl|strg)\W|.*\(\d+% |.*\d/\d.*/|f?ping6?: |ICMP "
    r"|\d+ bytes from |pipe \d"
)
_SECONDS_PER_UNIT = {"s": 1.0, "sec": 1.0, "us": 1e-6, "usec": 1e-6, "\u00b5s": 1e-6}


def classify_line(text: str) -> PingLine:
    """Return the kind and the fields of one stripped, non-empty line."""
    if sequence_match := _SEQUENCE.search(text):
        return _classify_numbered_line(text, sequence_match)
    if (match := _FPING_LINE.fullmatch(text)) and (line := _classify_fping_line(match[1], match[2])):
        return line
    if text.startswith("---"):
        return PingLine(LineKind.SUMMARY_TITLE, host_name=text.strip("- ").partition(" ")[0])
    address_match = _ADDRESS.search(text.rpartition("-->")[2])
    address = address_match[0] if address_match else ""
    if (match := _UNIX_HEADER.match(text)) and address:
        # iputils counts from 1. The other implementations count from 0 and put a colon after the address.
        counts_from_zero = match[1] or re.search(r"\)(?: from \S+)?: \d|-->", text)
        return PingLine(LineKind.HEADER, address, 0 if counts_from_zero else 1, host_name=match[2])
    if address and (line := _classify_addressed_line(text, address)):
        return line
    if line := _classify_summary(text):
        return line
    # A sentence in a legacy code page may end in a full stop that did not decode.
    is_sentence = text.endswith((".", "\u3002")) or "\ufffd" in text[-2:]
    if re.match(r"ping6?: send(msg|to): ", text):
        return PingLine(LineKind.SEND_ERROR)
    if text.startswith(("PING:", "Request timed out")) or (
        is_sentence and not re.search(r"(?i)\bping|%\W", text)
    ):
        return PingLine(LineKind.FAILURE, address)
    return PingLine(LineKind.INFORMATION if _INFORMATION.match(text) else LineKind.UNRECOGNIZED)


def _classify_numbered_line(text: str, sequence_match: re.Match[str]) -> PingLine:
    before, after = text[: sequence_match.start()], text[sequence_match.end() :]
    sequence = int(sequence_match[1])
    # In a truncated line, the start of a translated word after the TTL would resemble a unit.
    if match := _NUMBERED_DELAY.search(re.sub(r"(ttl|hlim)=\d+", "", after)):
        address, flags = "".join(_ADDRESS.findall(before)[-1:]), match[3] or ""
        if "DUP" in text:
            return PingLine(LineKind.DUPLICATE)
        if "CHECKSUM" in flags or ("!" in flags and "DIFFERENT" not in flags):
            return PingLine(LineKind.FAILURE, address, sequence)
        delay_s = _parse_number(match[1]) * _SECONDS_PER_UNIT.get(match[2], 1e-3)
        return PingLine(LineKind.REPLY, address, sequence, delay_s)
    if not re.search(r"\d", before):
        return PingLine(LineKind.OUTSTANDING, sequence=sequence)
    # A reply starts with its size, so without a delay it is truncated, possibly within its number.
    if before[0].isdigit() or not after or re.search(r"[a-z]=\d", after):
        return PingLine(LineKind.MALFORMED)
    return PingLine(LineKind.FAILURE, sequence=sequence)


def _classify_fping_line(host_name: str, text: str) -> PingLine | None:
    if match := _FPING_PACKET.match(text):
        if not (match[2] or match[3]):
            return PingLine(LineKind.MALFORMED)
        kind, delay_s = (
            (LineKind.REPLY, _parse_number(match[2]) / 1e3) if match[2] else (LineKind.FAILURE, nan)
        )
        return PingLine(kind, sequence=int(match[1]), delay_s=delay_s, host_name=host_name)
    if match := _FPING_SUMMARY.match(text):
        return PingLine(LineKind.SUMMARY, host_name=host_name, values=(int(match[1]), int(match[2]), nan))
    if text.startswith("duplicate for"):
        return PingLine(LineKind.DUPLICATE)
    cells = text.split()
    if all(re.fullmatch(rf"-|{_NUMBER}", cell) for cell in cells) and (len(cells) > 1 or "." in host_name):
        delays_s = tuple(nan if cell == "-" else _parse_number(cell) / 1e3 for cell in cells)
        return PingLine(LineKind.DELAY_LIST, host_name=host_name, values=delays_s)
    return None


def _classify_addressed_line(text: str, address: str) -> PingLine | None:
    """Classify the header and the replies of Windows ping and PsPing."""
    if text.endswith((":", "\uff1a")):
        # The header also states the payload size. The title of the statistics has only the address.
        if not re.search(r"\d", _ADDRESS.sub("", text)):
            return PingLine(LineKind.INFORMATION)
        name_match = re.search(r"(\S+) \[", text)
        return PingLine(LineKind.HEADER, address, host_name=name_match[1] if name_match else address)
    match = _UNNUMBERED_DELAY.search(text) if re.search(r"[:\uff1a]\s", text) else None
    # Over IPv4 the size precedes the delay, so a truncated line could end in the size and a word.
    if match and not (match[3] or ":" in address or match[2] == "ms"):
        match = None
    if match := match or _BARE_DELAY.search(text):
        return PingLine(LineKind.REPLY, address, delay_s=_parse_number(match[1]) / 1e3)
    return PingLine(LineKind.MALFORMED) if "=" in text else None


def _classify_summary(text: str) -> PingLine | None:
    if match := _UNIX_SUMMARY.fullmatch(text):
        duration = re.search(r"(\d{1,12}) ?[^\s\d]{1,8}$", match[3])
        duration_s = int(duration[1]) / 1e3 if duration else nan
        return PingLine(LineKind.SUMMARY, values=(int(match[1]), int(match[2]), duration_s))
    totals = list(map(int, _WINDOWS_TOTAL.findall(text)))
    if len(totals) == 2 and re.search(r"\d,$", text):  # Some locales wrap the line before the lost count.
        return PingLine(LineKind.SUMMARY, values=(totals[0], totals[1], nan))
    if len(totals) != 3:
        return None
    # Sent = received + lost. The line with minimum, maximum and mean delay satisfies that only with zeros.
    if totals[0] and totals[0] == totals[1] + totals[2]:
        return PingLine(LineKind.SUMMARY, values=(totals[0], totals[1], nan))
    return PingLine(LineKind.INFORMATION)


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))
