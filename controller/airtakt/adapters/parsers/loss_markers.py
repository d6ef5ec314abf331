"""Decides which rows of a packet CSV are losses, from a status column or from words instead of a delay."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from itertools import islice
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from airtakt.adapters.parsers.delimited.layout import normalize_header
from airtakt.adapters.parsers.delimited.reader import map_cells
from airtakt.core.arrays import Bools, Floats
from airtakt.core.errors import InputError

FLAG_SAMPLE_CELLS = 200
TRUE_VALUES = frozenset({"1", "1.0", "1,0", "true", "t", "yes", "y", "x", "wahr", "ja", "100", "100%"})
FALSE_VALUES = frozenset({"0", "0.0", "0,0", "false", "f", "no", "n", "falsch", "nein", "0%"})
ARRIVAL_FLAG_NAMES = (
    "delivered",
    "received",
    "success",
    "ok",
    "arrived",
    "reachable",
    "alive",
    "replied",
    "responded",
)
LOSS_FLAG_NAMES = (
    "lost",
    "dropped",
    "loss",
    "timeout",
    "timedout",
    "missed",
    "failed",
    "error",
    "unreachable",
)

_DELIVERED_WORDS = re.compile(
    r"ok|received|delivered|success(ful)?|succeeded|reply|late|up|alive|reachable|none|noerror"
)
_NETWORK_LOSS_WORDS = re.compile(r"timeout|timedout|unreachable|lost|drop")
_LOST_WORDS = re.compile(
    rf"{_NETWORK_LOSS_WORDS.pattern}|loss|fail|error|expired|exceeded|refused|missing|corrupt"
    r"|^no(t|n)?(reply|response|answer|received|delivered|ok)|^true(up|down)$|^(inf(inity)?|down)$"
)


class PacketOutcome(IntEnum):
    """What a cell states about its packet."""

    UNKNOWN = 0
    DELIVERED = 1
    LOST = 2


def classify_status(cell: str) -> PacketOutcome:
    """Return the outcome that a word such as `TimedOut` states regardless of its column."""
    word = normalize_header(cell).replace("_", "")
    if not cell or _DELIVERED_WORDS.fullmatch(word):
        return PacketOutcome.DELIVERED
    return PacketOutcome.LOST if _LOST_WORDS.search(word) or cell[0] in "*>" else PacketOutcome.UNKNOWN


def is_flag_column(cells: Sequence[str]) -> bool:
    """Return whether nearly all non-empty `cells` are booleans or known status words."""
    counts = Counter(islice((cell.lower() for cell in cells if cell), FLAG_SAMPLE_CELLS))
    flag_count = sum(
        count
        for value, count in counts.items()
        if value in TRUE_VALUES | FALSE_VALUES or classify_status(value)
    )
    return 10 * flag_count >= 9 * sum(counts.values())


def has_loss_words(cells: Sequence[str]) -> bool:
    """Return whether a cell states a packet loss, as opposed to an error of any kind."""
    return any(_NETWORK_LOSS_WORDS.search(cell.lower().replace(" ", "")) for cell in set(cells))


class LossClassifier:
    """Interprets status cells. `lost_values` are the user's own markers; with them, none is unknown."""

    def __init__(self, header: str, lost_values: Sequence[str]) -> None:
        self._header = header
        self._lost_values = set(map(_normalize_cell, lost_values))
        name = normalize_header(header).replace("_", "")
        self._lost_flags = (
            FALSE_VALUES
            if name.endswith(ARRIVAL_FLAG_NAMES) and "unreachable" not in name
            else TRUE_VALUES
            if name.endswith(LOSS_FLAG_NAMES)
            else frozenset[str]()
        )
        self._delivered_value: str | None = None

    def find_lost_rows(self, cells: pa.Array, delay_s: Floats) -> Bools:
        """Return which rows the status `cells` mark as lost.

        An unknown value means delivered if it is the only one with a measured delay, and lost if it has none.
        Raises InputError otherwise.
        """
        outcomes = map_cells(cells, self._classify_cell)
        is_unknown = outcomes == PacketOutcome.UNKNOWN
        if not is_unknown.any():
            return np.asarray(outcomes == PacketOutcome.LOST)
        is_measured = (outcomes != PacketOutcome.LOST) & np.isfinite(delay_s) & (delay_s != 0)
        measured_values = {_normalize_cell(cell) for cell in cells.filter(is_measured).unique().to_pylist()}
        measured_values |= {self._delivered_value} if self._delivered_value is not None else set()
        unknown_values = sorted(value for value in measured_values if not self._classify_cell(value))
        if unknown_values and len(measured_values) > 1:
            raise InputError(
                f"column {self._header!r} contains {' and '.join(map(repr, unknown_values[:3]))}, which may "
                "mean delivered or lost; name each value that means lost with --lost-value, or ignore the "
                "column with --column lost="
            )
        self._delivered_value = next(iter(unknown_values), self._delivered_value)
        is_delivered = map_cells(cells, lambda cell: _normalize_cell(cell) == self._delivered_value) > 0
        return np.asarray((outcomes == PacketOutcome.LOST) | (is_unknown & ~is_delivered))

    def find_loss_markers(self, cells: pa.Array, values: Floats) -> Bools:
        """Return which cells of a delay or receive time column mark a loss. `values` is infinite for text."""
        if self._lost_values:
            is_lost = map_cells(cells, lambda cell: _normalize_cell(cell) in self._lost_values) > 0
        else:
            is_lost = np.zeros(len(values), bool)
        if (is_text := np.isinf(values)).any():
            is_lost[is_text] |= map_cells(cells.filter(is_text), classify_status) == PacketOutcome.LOST
        return is_lost

    def _classify_cell(self, cell: str) -> PacketOutcome:
        value = _normalize_cell(cell)
        if value in self._lost_values:
            return PacketOutcome.LOST
        if self._lost_flags and value in TRUE_VALUES | FALSE_VALUES:
            return PacketOutcome.LOST if value in self._lost_flags else PacketOutcome.DELIVERED
        return classify_status(cell) or (
            PacketOutcome.DELIVERED if self._lost_values else PacketOutcome.UNKNOWN
        )


def _normalize_cell(cell: str | None) -> str:
    """Return one spelling for a word, and for a number such as 0 and 0.00."""
    value = " ".join(normalize("NFKC", cell or "").lower().split())
    return f"{float(value.replace(',', '.')):.15g}" if re.fullmatch(r"-?\d+([.,]\d*)?", value) else value
