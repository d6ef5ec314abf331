"""Parses the replies of an Amarisoft gNB to `ue_get` (with `stats`), `stats` and `config_get`."""

import re
from collections.abc import Iterable, Iterator
from math import isfinite, nan
from typing import Any

import numpy as np

from airtakt.adapters.parsers.context import MALFORMED, ParseContext, ParsedTables
from airtakt.adapters.parsers.json_objects import iter_json_objects, to_floats
from airtakt.adapters.parsers.reports import build_radio_table, mask_unmeasured, register_rnti_labels
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats, fill_nan
from airtakt.core.telemetry import CellLoad, Direction, Radio

DEFAULT_PERIOD_S = 1.0

_MESSAGE_START = re.compile(rb"(?<=\n)\{")
_PREFIXES = {Direction.UPLINK: "ul", Direction.DOWNLINK: "dl"}


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the radio and cell load rows of each block, counting malformed replies in `context`."""
    cell_configs: dict[str, Any] = {}
    for messages in iter_json_objects(blocks, _MESSAGE_START, context):
        ues: list[dict[str, Any]] = []
        loads: list[tuple[Any, ...]] = []
        for message in messages:
            try:
                if message["message"] == "config_get":
                    cell_configs = dict(message.get("nr_cells") or {})
                elif message["message"] in ("ue_get", "stats"):
                    time_s = float(message.get("utc") or message["time"])
                    if not isfinite(time_s):
                        raise ValueError(time_s)
                    # The first entry of `cells` is the primary cell.
                    ues += [ue | ue["cells"][0] | {"end_s": time_s} for ue in message.get("ue_list", ())]
                    loads += [*_iter_loads(message.get("cells", {}), cell_configs, time_s)]
                    context.last_report_time_s = time_s
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
                context.skip(MALFORMED)
        yield [
            *([_build_radio(ues, context)] if ues else []),
            *([_build_cell_load(loads, context)] if loads else []),
        ]


def _iter_loads(cells: dict[str, Any], configs: dict[str, Any], time_s: float) -> Iterator[tuple[Any, ...]]:
    for cell_id, stats in cells.items():
        for direction, prefix in _PREFIXES.items():
            if total_prbs := configs.get(cell_id, {}).get(f"n_rb_{prefix}"):
                yield (
                    time_s,
                    cell_id,
                    direction,
                    total_prbs,
                    float(total_prbs) * stats.get(f"{prefix}_use_avg", nan),
                )


def _build_radio(ues: list[dict[str, Any]], context: ParseContext) -> Radio:
    def get_field(key: str) -> Floats:
        return to_floats([ue.get(key) for ue in ues])

    # The manual does not say which period the block counters cover, so they are not read. The last MCS and
    # SNR of a link without traffic may be arbitrarily old.
    uplink, downlink = (
        {
            "throughput_bps": (throughput_bps := get_field(f"{prefix}_bitrate")),
            "mcs": mask_unmeasured(throughput_bps > 0, get_field(f"{prefix}_mcs")),
        }
        for prefix in _PREFIXES.values()
    )
    uplink |= {
        "sinr_db": mask_unmeasured(uplink["throughput_bps"] > 0, get_field("pusch_snr")),
        "rank": mask_unmeasured(get_field("ul_rank") != 0, get_field("ul_rank")),
    }
    downlink |= {"cqi": get_field("cqi"), "rank": mask_unmeasured(get_field("ri") != 0, get_field("ri"))}
    cell = get_field("cell_id")
    shared = {
        "device": register_rnti_labels(cell, get_field("rnti"), context),
        "cell": cell,
        "end_s": get_field("end_s"),
        "interval_s": np.full(len(ues), DEFAULT_PERIOD_S),
        # Without `amf_ue_id`, the NG connection is not yet set up.
        "ran_ue_id": np.where(get_field("amf_ue_id") >= 0, fill_nan(get_field("ran_ue_id"), -1), -1),
        "amf_ue_id": fill_nan(get_field("amf_ue_id"), -1),
    }
    return build_radio_table(context, shared, uplink, downlink)


def _build_cell_load(loads: list[tuple[Any, ...]], context: ParseContext) -> CellLoad:
    names = ("end_s", "cell", "direction", "total_prbs", "used_prbs")
    columns = {name: to_floats(values) for name, values in zip(names, zip(*loads, strict=True), strict=True)}
    return context.build_table(CellLoad, columns | {"interval_s": np.full(len(loads), DEFAULT_PERIOD_S)})
