"""Reads delimited text, with detection of separator, decimal mark, title rows and timestamp format."""

from airtakt.adapters.parsers.delimited.reader import CsvReader

__all__ = ["CsvReader"]
