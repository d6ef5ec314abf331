"""Parses what `ping -D`, `ts`, `date`, PowerShell, Docker Compose or syslog puts at the start of a line."""

import re
from math import inf, isnan, nan

from airtakt.adapters.parsers.dates import DATE_FORMATS, parse_date_s

DAY_S = 86_400

_EPOCH_PREFIX = re.compile(r"\[(\d{1,11}[.,]\d{1,9})\]:? ?|\[?(\d{10})[.,]?(\d{0,9})\]?[:,;]?\s(?:- )?")
_CLOCK_PREFIX = re.compile(
    r"\[?(?P<date>[^:=\[\]]{1,40}?(?:\s|(?<=\d)[T_]))??(?P<hours>\d\d?):(?P<minutes>\d\d):(?P<seconds>\d\d(?:[.,]\d+)?)"
    r"(?: ?(?P<meridiem>[AaPp])[Mm]\b)?(?:Z| ?(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?"
    r"(?: [A-Z]{2,5}(?= \d{4}\b|[\]:]| -))?(?: (?P<year>20\d\d)(?=[\]:]| \D| \d+ bytes|$))?"
    r"\]?(?:$|(?:\s*[-:,;|>])?\s|[,;|])"
)
_CONTAINER_PREFIX = re.compile(r"([A-Za-z][\w.-]*) +\|(?: |$)")
_SYSLOG_PREFIX = re.compile(r"(\S+) [\w./-]+\[\d+\]:")


class PrefixParser:
    """Splits the prefixes off the lines of one input.

    If the first date is absent, lacks a year or is ambiguous, times count from midnight of the first day.
    """

    def __init__(self) -> None:
        self._date_formats: list[str] | None = None
        self._date, self._midnight_s, self._time_of_day_s = "", 0.0, 0.0

    def split_line(self, line: str) -> tuple[str, float, str]:
        """Return the container or host that a log names, the timestamp in seconds (or NaN) and the text."""
        origin = _CONTAINER_PREFIX.match(line := line.strip())
        timestamp_s, text = self._split_timestamp(line[origin.end() :].strip() if origin else line)
        if not isnan(timestamp_s) and (host := _SYSLOG_PREFIX.match(text)):
            origin, text = host, text[host.end() :].strip()
        return origin[1] if origin else "", timestamp_s, text

    def _split_timestamp(self, line: str) -> tuple[float, str]:
        if match := _EPOCH_PREFIX.match(line):
            return float(match[1].replace(",", ".") if match[1] else f"{match[2]}.{match[3]}"), line[
                match.end() :
            ].strip()
        if not (match := _CLOCK_PREFIX.match(line)):
            return nan, line
        hours = int(match["hours"])
        if match["meridiem"]:
            hours = hours % 12 + 12 * (match["meridiem"] in "Pp")
        time_of_day_s = hours * 3600 + int(match["minutes"]) * 60 + float(match["seconds"].replace(",", "."))
        self._advance_date(f"{(match['date'] or '').rstrip('T_')} {match['year'] or ''}", time_of_day_s)
        zone = match["zone_hours"] or "+00"
        zone_s = int(zone) * 3600 + int(zone[0] + (match["zone_minutes"] or "0")) * 60
        return self._midnight_s + time_of_day_s - zone_s, line[match.end() :].strip()

    def _advance_date(self, date: str, time_of_day_s: float) -> None:
        if self._date_formats is None:
            midnights_s = {spelling: parse_date_s(date, spelling) for spelling in DATE_FORMATS}
            is_unambiguous = len(set(midnights_s.values()) - {inf}) == 1
            self._date_formats = [key for key, value in midnights_s.items() if is_unambiguous and value < inf]
        if not self._date_formats:
            self._midnight_s += DAY_S * (time_of_day_s < self._time_of_day_s - DAY_S / 2)
        elif date != self._date:
            midnight_s = min(parse_date_s(date, spelling) for spelling in self._date_formats)
            self._midnight_s = midnight_s if midnight_s < inf else self._midnight_s
        self._date, self._time_of_day_s = date, time_of_day_s
