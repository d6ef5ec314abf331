"""Pushes the E2SM-KPM reports that an xApp receives to airtakt.

`KpmForwarder.forward` takes the results of `extract_hdr_info` and `extract_meas_data` in srsRAN's oran-sc-ric
for report styles 3 to 5. With --stdin, this script reads them as JSON lines from an xApp that cannot import
airtakt. Without it, it sends one synthetic indication.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from datetime import UTC, datetime
from itertools import count
from math import inf, nan

from airtakt.core.telemetry import Direction, Radio, Telemetry
from airtakt.wire.client import Client

# TS 28.552 measurement name -> direction, `Radio` column and unit conversion factor.
MEASUREMENTS = {
    "DRB.UEThpUl": (Direction.UPLINK, "throughput_bps", 1e3),
    "DRB.UEThpDl": (Direction.DOWNLINK, "throughput_bps", 1e3),
    "RRU.PrbUsedUl": (Direction.UPLINK, "prbs", 1),
    "RRU.PrbUsedDl": (Direction.DOWNLINK, "prbs", 1),
    # Never subscribe to this on srsRAN or OCUDU: the gNB produces one record, for its first UE, and report
    # styles 4 and 5 read past it for the others.
    "CQI": (Direction.DOWNLINK, "cqi", 1),
}
KEY_COLUMNS = ("device", "direction", "end_s", "interval_s")


class KpmForwarder:
    """Forwards the indications of one E2 node.

    The gNB averages PRBs over the slots of one direction, and airtakt over all slots. `slot_shares` are the
    fractions of slots with uplink and with downlink: (1, 1) for FDD. Without them, PRBs are not forwarded.
    """

    def __init__(self, client, node, slot_shares=(nan, nan)):
        self._client, self._node, self._slot_shares = client, node, slot_shares
        self._epoch, self._sequence = time.time_ns(), count()
        self._last_end_s = -inf
        self.invalid_value_count = 0

    def forward(self, header, measurements):
        """Report one indication as a telemetry batch. An out-of-range value is omitted and counted."""
        # oran-sc-ric truncates the start to a whole second. Within it, a report starts where the last ended.
        second_s = header["colletStartTime"].replace(tzinfo=UTC).timestamp()
        start_s = min(max(self._last_end_s, second_s), second_s + 0.999)
        ues, rows = measurements.get("ueMeasData", {}), defaultdict(dict)
        for device, ue in enumerate(ues.values()):
            period_s = ue.get("granulPeriod", measurements.get("granulPeriod", 1000)) / 1e3
            for name in MEASUREMENTS.keys() & ue["measData"].keys():
                direction, column, factor = MEASUREMENTS[name]
                factor *= self._slot_shares[direction] if column == "prbs" else 1
                for number, value in enumerate(ue["measData"][name], 1):
                    if value is None:  # KPM's `noValue`: unmeasured is not zero.
                        continue
                    if Radio.mask_valid_rows({column: float(value * factor)}):
                        rows[device, direction, start_s + number * period_s, period_s][column] = (
                            value * factor
                        )
                    else:
                        self.invalid_value_count += 1
        columns = dict(zip(KEY_COLUMNS, zip(*rows, strict=True), strict=False))
        for _, column, _ in MEASUREMENTS.values():
            columns[column] = [row.get(column, nan) for row in rows.values()]
        self._last_end_s = max(columns.get("end_s", [start_s]))
        batch = Telemetry(
            source=self._node,
            epoch=self._epoch,
            sequence=next(self._sequence),
            complete_until_s=self._last_end_s,
            names=tuple(f"kpm:{ue_id}" for ue_id in ues),
            radio=Radio(**columns),
        )
        self._client.report(batch)


def forward_lines(forwarder, lines):
    """Forward each line `[START_TIME, MEASUREMENTS]`, and copy the xApp's other output to standard error."""
    for line in lines:
        try:
            start_time, measurements = json.loads(line)
            header = {"colletStartTime": datetime.fromisoformat(start_time)}
        except (ValueError, TypeError):
            print(line, end="", file=sys.stderr)
        else:
            forwarder.forward(header, measurements)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="127.0.0.1:50551", help="the daemon's gRPC address")
    parser.add_argument("--stdin", action="store_true", help="read indications from standard input")
    parser.add_argument("--node", default="gnbd_001_001_00019b_0", help="the source name")
    parser.add_argument(
        "--slot-shares", nargs=2, type=float, default=(nan, nan), metavar=("UPLINK", "DOWNLINK")
    )
    options = parser.parse_args()
    with Client(options.address) as client:
        forwarder = KpmForwarder(client, options.node, options.slot_shares)
        if options.stdin:
            forward_lines(forwarder, sys.stdin)
        else:
            values = {"DRB.UEThpDl": [11_312], "DRB.UEThpUl": [170], "RRU.PrbUsedUl": [None]}
            forwarder.forward(
                {"colletStartTime": datetime.now(UTC)}, {"ueMeasData": {0: {"measData": values}}}
            )
    if forwarder.invalid_value_count:
        print(f"Omitted {forwarder.invalid_value_count} out-of-range values.", file=sys.stderr)


if __name__ == "__main__":
    main()
