"""Converts text cells to floats: an empty cell to NaN, an invalid one to infinity, which tables reject."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError

MISSING_VALUE_MARKERS = [
    "",
    "-",
    "--",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "nat",
    "null",
    "none",
    "lost",
    "timeout",
    "dropped",
]

_SPACING = "^<|[%\\s'\u00a0\u202f\u2019]"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"


def _make_grouped_pattern(group_separator: str, mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}(\{group_separator}\d{{3}})+(\{mark}\d*)?$"


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the decimal mark if some cell is unambiguous (17,5 is; 1,234 is not), or else None."""
    for mark, other_mark in (".,", ",."):
        decimal_pattern, ambiguous_pattern = (
            re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?"),
            re.compile(_make_grouped_pattern(mark, other_mark)),
        )
        grouped_pattern, unambiguous_pattern = (
            re.compile(_make_grouped_pattern(other_mark, mark)),
            re.compile(rf"\{mark}|\{other_mark}.*\{other_mark}"),
        )
        for cell in cells:
            if (decimal_pattern.fullmatch(cell) and not ambiguous_pattern.match(cell)) or (
                grouped_pattern.match(cell) and unambiguous_pattern.search(cell)
            ):
                return mark
    return None


def infer_decimal_mark(header: str, cells: Sequence[str], all_cells: Sequence[str], separator: str) -> str:
    """Return a column's decimal mark, inferred from `cells`, then `all_cells`, then `separator`.

    Raises InputError if a comma could be either a decimal mark or a thousands separator.
    """
    if mark := detect_decimal_mark(cells) or detect_decimal_mark(all_cells):
        return mark
    ambiguous_cell = next((cell for cell in cells if re.match(_make_grouped_pattern(",", "."), cell)), None)
    if ambiguous_cell and separator != ";":
        raise InputError(
            f"in column {header!r} the comma of {ambiguous_cell!r} may mark decimals or thousands; "
            "save the file with decimal points and no thousands separator"
        )
    return "," if ambiguous_cell else "."


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Return the cells in lower case, without surrounding whitespace or quotes."""
    return pc.utf8_lower(pc.utf8_trim(cells, ' \t"\u00a0'))


def is_blank(normalized_cells: pa.Array) -> pa.Array:
    """Return which normalized cells are null or a missing-value marker."""
    return pc.or_(pc.is_null(normalized_cells), pc.is_in(normalized_cells, pa.array(MISSING_VALUE_MARKERS)))


def to_numbers(cells: pa.Array, mark: str) -> Floats:
    """Parse `cells` as floats with the decimal mark `mark`. Missing becomes NaN, and invalid infinity."""
    canonical = cells if mark == "." else _convert_decimal_commas(cells)
    try:
        return _cast_to_floats(canonical)
    except pa.ArrowInvalid:
        pass
    cells = normalize_cells(pc.utf8_normalize(cells, "NFKC"))
    canonical = pc.replace_substring(pc.replace_substring_regex(cells, _SPACING, ""), "\u2212", "-")
    canonical = (
        _strip_group_separators(canonical, ",", ".") if mark == "." else _convert_decimal_commas(canonical)
    )
    # If the sampled rows were all integers, a later 17,5 is still a decimal.
    canonical = pc.replace_substring(canonical, ",", ".")
    parseable = pc.if_else(pc.match_substring_regex(canonical, _NUMBER), canonical, "inf")
    return _cast_to_floats(pc.if_else(is_blank(cells), "nan", parseable))


def _convert_decimal_commas(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(_strip_group_separators(cells, ".", ","), ",", ".")


def _strip_group_separators(cells: pa.Array, group_separator: str, mark: str) -> pa.Array:
    if not pc.any(pc.greater_equal(pc.find_substring(cells, group_separator), 0)).as_py():
        return cells
    return pc.if_else(
        pc.match_substring_regex(cells, _make_grouped_pattern(group_separator, mark)),
        pc.replace_substring(cells, group_separator, ""),
        cells,
    )


def _cast_to_floats(cells: pa.Array) -> Floats:
    return np.array(pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False))
