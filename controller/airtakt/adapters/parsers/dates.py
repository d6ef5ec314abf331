"""Parses calendar dates in the spellings that logs and spreadsheets use."""

import re
from datetime import UTC, datetime
from math import inf

DATE_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y", "%a %b %d %Y"),
    *("%A %B %d %Y", "%A %d %B %Y"),
)


def parse_date_s(text: str, date_format: str) -> float:
    """Return the date's midnight (UTC) in epoch seconds, ignoring punctuation, or infinity if invalid."""
    try:
        words = " ".join(re.findall(r"\w+", text))
        return datetime.strptime(words, date_format).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return inf
