"""Analysis of captures and recordings for `airtakt inspect`."""
