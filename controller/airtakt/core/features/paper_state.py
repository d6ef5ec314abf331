"""The state of Ganjalizadeh et al., section V-A: one flat vector for a site of fixed size.

Each measure covers the time since the last plan. As in the paper, a learner that did not participate has no
SINR and no delays.
"""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.observation import Feature, FeatureBlock, Schema
from airtakt.core.features.situation import Situation
from airtakt.core.state.availability import DIRECTIONS

_DIRECTION_NAMES = ("uplink", "downlink")
_SINR = Feature(10, 10, optional=True)
_DELAY = Feature(0.002, 0.002, optional=True)


def _expand_directions(features: dict[str, Feature]) -> dict[str, Feature]:
    return {
        f"{direction}_{name}": feature for name, feature in features.items() for direction in _DIRECTION_NAMES
    }


def _split_directions(measures: dict[str, Floats]) -> dict[str, Floats]:
    return {
        f"{direction}_{name}": values[:, index]
        for name, values in measures.items()
        for index, direction in enumerate(_DIRECTION_NAMES)
    }


URLLC = FeatureBlock(
    {
        "cell": Feature(1.5, 2),
        **_expand_directions(
            {
                "packet_error_ratio": Feature(0, 0.02),
                "mean_downtime_s": Feature(0, 0.01),
                "log_buffer_bytes": Feature(0, 5),
                "sinr_p1_db": _SINR,
                "sinr_p5_db": _SINR,
                "sinr_p50_db": _SINR,
                "delay_p50_s": _DELAY,
                "delay_p95_s": _DELAY,
                "delay_p99_s": _DELAY,
            }
        ),
    }
)
LEARNERS = FeatureBlock(
    {
        "selected": Feature(),
        **_expand_directions(
            {
                "transfer_s": Feature(1, 1, optional=True),
                "log_buffer_bytes": Feature(0, 10),
                "sinr_p5_db": _SINR,
                "sinr_p50_db": _SINR,
                "sinr_p95_db": _SINR,
            }
        ),
    }
)
CELLS = FeatureBlock(_expand_directions({"urllc_prbs": Feature(0, 10), "learning_prbs": Feature(50, 50)}))


def _compute_features(situation: Situation) -> Floats:
    site = situation.site
    links, loads, history = site.network.links, site.network.loads, site.history
    urllc, learners = (
        slice(len(site.inventory.urllc)),
        slice(len(site.inventory.urllc), site.inventory.first_sensor),
    )
    sinr_db = site.network.sinr_samples.compute_percentiles(2 * learners.stop, (1, 5, 50, 95)).reshape(
        -1, 2, 4
    )
    delay_s = site.delay_samples.compute_percentiles(DIRECTIONS * urllc.stop, (50, 95, 99)).reshape(
        -1, DIRECTIONS, 3
    )
    log_buffer_bytes = np.log1p(links.get_last("buffer_bytes"))
    packets, missed, outages, downtime_s = (
        site.get_increase_since_plan(name).reshape(-1, DIRECTIONS)
        for name in ("packets", "missed", "outages", "downtime_s")
    )
    transfer_s = np.hstack([history.transfers.get_last("upload_s"), history.transfers.get_last("download_s")])

    urllc_values = _split_directions(
        {
            "packet_error_ratio": missed / np.maximum(packets, 1),
            "mean_downtime_s": downtime_s / np.maximum(outages, 1),
            "log_buffer_bytes": log_buffer_bytes[urllc],
            **{f"sinr_p{p}_db": sinr_db[urllc, :, i] for i, p in enumerate((1, 5, 50))},
            **{f"delay_p{p}_s": delay_s[..., i] for i, p in enumerate((50, 95, 99))},
        }
    )
    learner_values = _split_directions(
        {
            "transfer_s": np.where(situation.job.learners["counted"][:, None], transfer_s, np.nan),
            "log_buffer_bytes": log_buffer_bytes[learners],
            **{f"sinr_p{p}_db": sinr_db[learners, :, i] for i, p in enumerate((5, 50, 95), 1)},
        }
    )
    cell_values = _split_directions({name: loads.get_mean(name) for name in ("urllc_prbs", "learning_prbs")})
    blocks = (
        URLLC.scale(urllc.stop, urllc_values | {"cell": site.network.get_cell_rows()[urllc].astype(float)}),
        LEARNERS.scale(
            len(history.learners), learner_values | {"selected": situation.job.learners["selected"]}
        ),
        CELLS.scale(len(loads.records), cell_values),
    )
    return np.concatenate(blocks, axis=None)


PAPER_SCHEMA = Schema("paper", 1, {"urllc": URLLC, "learners": LEARNERS, "cells": CELLS}, _compute_features)
