"""Self-validating columnar tables, which apply the same constraints to every source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from airtakt.core.arrays import Bools, Ints
from airtakt.core.errors import InputError
from airtakt.core.reductions import find_max, find_min


class Column(NamedTuple):
    """A column's dtype, valid range and missing-value sentinel (None if the column is required)."""

    dtype: np.dtype[Any]
    low: float
    high: float
    missing: float | None

    def mask_valid_values(self, values: np.ndarray[Any, Any]) -> Bools:
        """Return a mask of the `values` within range. NaN is valid in an optional float column."""
        if self.missing is not None and self.dtype.kind == "f":
            return ~((values < self.low) | (values > self.high))  # Both comparisons are false for NaN.
        return (values >= self.low) & (values <= self.high)


def define_column(dtype: DTypeLike, low: float, high: float, missing: float | None = None) -> Any:
    """Return a dataclass field that declares a table column."""
    return field(default=(), metadata={"column": Column(np.dtype(dtype), low, high, missing)})


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnTable:
    """Columns of equal length, passed as arrays or lists. Optional columns may be omitted.

    Raises `InputError` if lengths differ or a value is out of range.
    """

    def __post_init__(self) -> None:
        columns = vars(self)
        row_count = max(map(len, columns.values()))
        for name, spec in self.get_columns().items():
            if spec.missing is not None and not len(columns[name]):
                columns[name] = np.empty(row_count, spec.dtype)
                columns[name].fill(spec.missing)
                continue
            values = np.asarray(columns[name])
            if values.shape != (row_count,):
                raise InputError(
                    f"{self._format_column_name(name)} has {len(values)} values "
                    f"but the table has {row_count} rows; pass one value a row"
                )
            if row_count:
                self._check_range(name, spec, values)
            columns[name] = values.astype(spec.dtype, copy=False)

    def _check_range(self, name: str, spec: Column, values: np.ndarray[Any, Any]) -> None:
        if spec.low <= find_min(values) and find_max(values) <= spec.high:  # False with any NaN.
            return
        is_valid = spec.mask_valid_values(values)
        if not is_valid[row := is_valid.argmin()]:
            raise InputError(
                f"{self._format_column_name(name)} is {values[row]} in row {row}; "
                f"it must lie between {spec.low:g} and {spec.high:g}"
            )

    def _format_column_name(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Ints | Bools | slice, **replaced: Ints) -> Self:
        """Return the selected `rows`, with the columns in `replaced` substituted. Skips validation."""
        part = object.__new__(type(self))
        vars(part).update({name: values[rows] for name, values in vars(self).items()}, **replaced)
        return part

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts` in order."""
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in cls.get_columns()}
        )

    @classmethod
    @cache
    def get_columns(cls) -> dict[str, Column]:
        """Return the column specifications by name."""
        return {entry.name: entry.metadata["column"] for entry in fields(cls)}

    @classmethod
    def mask_valid_rows(cls, columns: Mapping[str, ArrayLike]) -> Bools:
        """Return a mask of the rows that pass validation, so that parsers can skip and count the others."""
        masks = [
            cls.get_columns()[name].mask_valid_values(np.asarray(values)) for name, values in columns.items()
        ]
        return np.asarray(np.logical_and.reduce(masks))
