"""The Prometheus text exposition format, rendered from arrays.

prometheus_client escapes and sorts the labels of every sample, which for a site's thousands of series would
delay plans by tens of milliseconds. Here a row's labels are escaped once for all its families.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import orjson
from numpy.typing import ArrayLike
from prometheus_client import Metric

CHUNK_BYTES = 2**16


class MetricFamily(NamedTuple):
    """A snapshot of the values, so it can be rendered after the site has changed."""

    name: str
    kind: str
    help: str
    rows: Sequence[str]
    """The suffix of `name` for each series, as in `{label="value"}` or `_sum{label="value"}`."""
    values: list[float]
    """One for each row. A row whose value is not finite has no series."""


def format_labels(values: Mapping[str, object]) -> str:
    """Return `name="value"` pairs, escaped and comma-separated."""
    return ",".join([f'{name}="{_escape_label_value(value)}"' for name, value in values.items()])


def format_label_rows(shared_labels: str, columns: Mapping[str, Iterable[object]]) -> list[str]:
    """Return one label set per row: `shared_labels` plus one label from each equal-length column."""
    template = "{" + shared_labels.replace("%", "%%") + "".join([f',{name}="%s"' for name in columns]) + "}"
    return list(map(template.__mod__, zip(*map(_escape_column, columns.values()), strict=True)))


def _escape_column(values: Iterable[object]) -> list[str]:
    texts = list(map(str, values))
    joined = "".join(texts)
    return texts if _escape_label_value(joined) == joined else list(map(_escape_label_value, texts))


def _escape_label_value(value: object) -> str:
    return str(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def make_family(name: str, help_text: str, rows: Sequence[str], values: ArrayLike) -> MetricFamily:
    """Return the family `airtakt_<name>`: a counter if `name` ends in `_total`, otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    numbers = (
        [float(values)] if isinstance(values, int | float) else np.asarray(values, float).ravel().tolist()
    )
    return MetricFamily(f"airtakt_{name}", kind, help_text, rows, numbers)


def convert_metric(metric: Metric) -> MetricFamily:
    """Convert a prometheus_client metric to a `MetricFamily`."""
    name = metric.name + "_total" * (metric.type == "counter")
    rows = [
        f"{sample.name.removeprefix(name)}{{{format_labels(sample.labels)}}}" for sample in metric.samples
    ]
    return MetricFamily(
        name, metric.type, metric.documentation, rows, [float(sample.value) for sample in metric.samples]
    )


class CounterBaseline:
    """Offsets restored counters so that they start from zero.

    After a crash they are restored slightly below their last scraped value. Prometheus treats any decrease as
    a reset to zero, and would count their entire history again.
    """

    def __init__(self, families: Iterable[MetricFamily]) -> None:
        self._values = {
            family.name: {
                row: value for row, value in zip(family.rows, family.values, strict=True) if value > 0
            }
            for family in families
            if family.kind != "gauge"
        }

    def subtract_from(self, family: MetricFamily) -> None:
        """Subtract the values restored at start-up from `family.values`, in place."""
        if not (baselines := self._values.get(family.name)):
            return
        for index, row in enumerate(family.rows):
            # A lower value means that the device was removed and re-added.
            if family.values[index] < baselines.get(row, 0):
                baselines.pop(row, None)
            family.values[index] -= baselines.get(row, 0)


class MetricsPage:
    """Groups each family's samples from all sites under one HELP and TYPE header."""

    def __init__(self) -> None:
        self._lines: dict[str, list[bytes]] = {}

    def add(self, family: MetricFamily) -> None:
        """Append the finite samples of `family`."""
        if not family.rows:
            return
        name = family.name
        numbers = orjson.dumps(family.values).decode()[1:-1].split(",")  # Much faster than repr.
        pairs = zip(family.rows, numbers, strict=True)
        if text := "".join([f"{name}{row} {number}\n" for row, number in pairs if number != "null"]):
            if name not in self._lines:
                self._lines[name] = [f"# HELP {name} {family.help}\n# TYPE {name} {family.kind}\n".encode()]
            self._lines[name].append(text.encode())

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the page in chunks of about `CHUNK_BYTES`. Copying all of it at once would delay RPCs."""
        chunk = bytearray()
        for text in chain.from_iterable(self._lines.values()):
            chunk += text
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)

    def count_bytes(self) -> int:
        """Return the total length of the chunks."""
        return sum(map(len, chain.from_iterable(self._lines.values())))
