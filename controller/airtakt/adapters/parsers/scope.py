"""Parses the per-UE metrics CSV of SCOPE, the srsLTE fork used by Colosseum and the ColO-RAN data sets."""

from collections.abc import Iterable, Iterator

import numpy as np

from airtakt.adapters.parsers.context import ParseContext, ParsedTables
from airtakt.adapters.parsers.delimited import CsvReader
from airtakt.adapters.parsers.reports import build_radio_table, mask_unmeasured, register_rnti_labels
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError

DEFAULT_PERIOD_S = 0.25
SUBFRAME_S = 1e-3
CLAMP_MINIMUM = 0.1
"""SCOPE clamps CQI and uplink rate to this minimum, so the value is treated as unmeasured."""

_COLUMN_NAMES = (
    *("imsi", "rnti", "dlcqi", "ulsinr", "sumgrantedprbs"),
    *("dlmcs", "dlnsamples", "dlbufferbytes", "txbratedownlinkmbps", "txpktsdownlink", "txerrorsdownlink"),
    *("ulmcs", "ulnsamples", "ulbufferbytes", "rxbrateuplinkmbps", "rxpktsuplink", "rxerrorsuplink"),
)


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the radio rows of each block.

    Raises InputError without a timestamp and an IMSI or RNTI column.
    """
    reader = CsvReader(blocks, context)
    column_indices = {
        name: column for name in _COLUMN_NAMES if (column := reader.find_column([name])) is not None
    }
    time_column = reader.find_column(["timestamp", "time"])
    if time_column is None or not column_indices.keys() & {"imsi", "rnti"}:
        raise InputError(
            f"SCOPE metrics require Timestamp and IMSI or RNTI columns; {reader.describe_columns()}"
        )
    convert_times = reader.make_time_converter(time_column, settings.time_unit)
    converters = {name: reader.make_number_converter(column) for name, column in column_indices.items()}
    for block in reader.iter_blocks([time_column, *column_indices.values()]):
        end_s = convert_times(block)
        unmeasured = np.full(len(end_s), np.nan)
        cells = {
            name: converters[name](block) if name in column_indices else unmeasured for name in _COLUMN_NAMES
        }
        uplink, downlink = (
            _build_link_columns(cells, "ul", "rx", "uplink"),
            _build_link_columns(cells, "dl", "tx", "downlink"),
        )
        sinr_db, cqi = cells["ulsinr"], cells["dlcqi"]
        uplink |= {
            "sinr_db": mask_unmeasured(sinr_db != 0, sinr_db),
            "samples": cells["ulnsamples"],
            # Without an SINR, no transport block was decoded, and the mean MCS is written as 0.
            "mcs": mask_unmeasured((sinr_db != 0) | (uplink["mcs"] != 0), uplink["mcs"]),
            "throughput_bps": mask_unmeasured(
                cells["rxbrateuplinkmbps"] != CLAMP_MINIMUM, uplink["throughput_bps"]
            ),
        }
        downlink |= {
            "cqi": mask_unmeasured((cqi != CLAMP_MINIMUM) & (cqi != 0), cqi),
            "prbs": cells["sumgrantedprbs"] * SUBFRAME_S / DEFAULT_PERIOD_S,
        }
        shared = {
            "device": _register_devices(cells["imsi"], cells["rnti"], settings.cell or 0, context),
            "cell": np.full(len(end_s), -1 if settings.cell is None else settings.cell),
            "end_s": end_s,
            "interval_s": np.full(len(end_s), DEFAULT_PERIOD_S),
        }
        yield [build_radio_table(context, shared, uplink, downlink)]


def _build_link_columns(
    cells: dict[str, Floats], prefix: str, transfer: str, direction: str
) -> dict[str, Floats]:
    blocks = cells[f"{transfer}pkts{direction}"]
    with np.errstate(invalid="ignore"):
        errors = np.round(blocks * cells[f"{transfer}errors{direction}"] / 100)
    return {
        "mcs": mask_unmeasured((cells[f"{prefix}nsamples"] != 0) & (blocks != 0), cells[f"{prefix}mcs"]),
        "buffer_bytes": cells[f"{prefix}bufferbytes"],
        "throughput_bps": cells[f"{transfer}brate{direction}mbps"] * 1e6,
        "blocks": blocks,
        "block_errors": np.where(errors > blocks, np.inf, errors),
    }


def _register_devices(imsi: Floats, rnti: Floats, cell: int, context: ParseContext) -> Ints:
    """Return label indices by IMSI, which persists across reconnections, or by RNTI if it is unknown."""
    has_imsi = np.isfinite(imsi) & (imsi > 0)
    unique_imsis, inverse = np.unique(imsi[has_imsi], return_inverse=True)
    devices = np.empty(len(imsi), np.int32)
    devices[has_imsi] = np.array(
        [context.register_label(f"imsi:{number:.0f}") for number in unique_imsis], np.int32
    )[inverse]
    devices[~has_imsi] = register_rnti_labels(
        np.full(np.count_nonzero(~has_imsi), float(cell)), rnti[~has_imsi], context
    )
    return devices
