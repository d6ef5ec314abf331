"""Measures parsing throughput and peak memory for each input format.

    python benchmarks/adapters.py [--megabytes 30] [--large-megabytes 1000] [--only NAME ...]

Reads each format at 10 % and 100 % of --megabytes, then one large packet CSV. Rates use CPU time.
"library" converts the file to sorted, deduplicated telemetry, after a warm-up. "inspect" is the full
command, including start-up, availability and percentiles. "feed" sums that command and the daemon.
"plain" is a baseline that only converts the CSV's cells to floats with Python's csv module.
"""

import argparse
import csv
import json
import re
import time
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count, islice
from math import nan
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from commands import run_airtakt, run_python

if TYPE_CHECKING:
    from airtakt.daemon.process import DaemonProcess

START_S = 1_750_000_000
INTERFACES = ("library", "inspect", "feed")
RNTIS = range(0x4601, 0x4609)
random = Random(1)


def format_packet_row(device: int, sequence: int) -> str:
    sent_s, delay_ms = START_S + sequence * 0.01 + device * 1e-4, 5 + random.expovariate(0.2)
    return f"robot-{device},{sequence},{sent_s:.6f},{sent_s + delay_ms / 1e3:.6f},{delay_ms:.3f}\n"


def generate_packet_csv(shuffled: bool = False) -> Iterator[str]:
    yield "device,seq,sent,received,delay_ms\n"
    for step in count():
        sequence = step * 1_000_003 % 4_000_037 if shuffled else step
        yield "".join(format_packet_row(device, sequence) for device in range(10))


def generate_european_csv() -> Iterator[str]:
    yield "Line 3\r\n\r\nSeq;Time;Delay (ms)\r\n"
    for sequence in count():
        timestamp = datetime.fromtimestamp(START_S + sequence * 0.01, UTC)
        delay_ms = f"{random.uniform(5, 25):.3f}".replace(".", ",")
        yield f"{sequence};{timestamp:%d.%m.%Y %H:%M:%S,%f};{delay_ms}\r\n"


def generate_outages() -> Iterator[str]:
    yield "device,start,end\n"
    for number in count():
        start_s = START_S + number
        yield f"robot-{number % 100},{start_s:.3f},{start_s + random.uniform(0.01, 30):.3f}\n"


def generate_ping() -> Iterator[str]:
    for sequence in count(1):
        yield (
            f"[{START_S + sequence * 0.01:.6f}] 64 bytes from 10.45.0.1: icmp_seq={sequence % 2**16} ttl=64 "
            f"time={random.uniform(5, 25):.1f} ms\n"
        )


def generate_irtt() -> Iterator[str]:
    yield '{"round_trips":['
    for sequence in count():
        timestamp = {"wall": START_S * 10**9 + sequence * 10**7, "monotonic": sequence * 10**7}
        timestamps, delay_ns = {"receive": timestamp, "send": timestamp}, random.randrange(10**7, 3 * 10**7)
        delay = {"receive": delay_ns // 2, "rtt": delay_ns, "send": delay_ns // 2}
        trip = {
            "seqno": sequence,
            "lost": "false",
            "timestamps": {"client": timestamps, "server": timestamps},
            "delay": delay,
        }
        yield json.dumps(trip | {"ipdv": delay}, separators=(",", ":")) + ","


def generate_srsran() -> Iterator[str]:
    """Yield frames in the 23.10 layout, the most compact, which has the most reports per megabyte."""
    for second in count(START_S):
        ues = [
            {"pci": 1, "rnti": rnti, "cqi": 12, "ri": 1, "pusch_snr_db": round(random.uniform(5, 30), 5)}
            | {
                f"{side}_{key}": random.randrange(1, 28)
                for side in ("dl", "ul")
                for key in ("mcs", "brate", "nof_ok", "nof_nok")
            }
            | {"dl_bs": 0, "bsr": 0}
            for rnti in RNTIS
        ]
        yield json.dumps({"timestamp": second, "ue_list": [{"ue_container": ue} for ue in ues]})


def generate_oai() -> Iterator[str]:
    for block in count(1):
        yield f"\x1b[0m[NR_MAC] Frame.Slot {block * 128 % 1024}.0\n" + "".join(
            f"UE RNTI {rnti:x} CU-UE-ID 1 in-sync PH 30 dB PCMAX 21 dBm, average RSRP -92 (16 meas)\n"
            f"UE {rnti:x}: dlsch_rounds {block * 90}/{block}/0/0, dlsch_errors 0, pucch0_DTX 0, "
            "BLER 0.07 MCS (1) 7\n"
            f"UE {rnti:x}: ulsch_rounds {block * 40}/{block}/1/1, ulsch_errors 1, ulsch_DTX 7, "
            f"BLER 0.01 MCS (1) 27 (Qm 8 deltaMCS 0 dB) NPRB 5  SNR {random.uniform(5, 30):.1f} dB\n"
            f"UE {rnti:x}: MAC:    TX {block * 9000:14} RX {block * 700:14} bytes\n"
            f"UE {rnti:x}: LCID 1: TX            458 RX           1759 bytes\n"
            for rnti in RNTIS
        )


def generate_scope() -> Iterator[str]:
    yield (
        "Timestamp,IMSI,RNTI,dl_mcs,dl_n_samples,dl_buffer [bytes],tx_brate downlink [Mbps],tx_pkts downlink,"
        "tx_errors downlink (%),dl_cqi,ul_mcs,ul_n_samples,ul_buffer [bytes],rx_brate uplink [Mbps],"
        "rx_pkts uplink,rx_errors uplink (%),ul_sinr,sum_granted_prbs\n"
    )
    for sequence in count():
        time_ms, sinr_db = START_S * 1000 + sequence * 250, random.uniform(5, 30)
        yield f"{time_ms},1010123456002,70,3.5,33,0,0.009,9,0,9,11.3,42,0,0.11,12,0,{sinr_db:.4f},33\n"


GENERATORS = {
    "csv": generate_packet_csv,
    "csv-shuffled": lambda: generate_packet_csv(shuffled=True),
    "csv-european": generate_european_csv,
    "outages": generate_outages,
    "ping": generate_ping,
    "irtt": generate_irtt,
    "srsran": generate_srsran,
    "oai": generate_oai,
    "scope": generate_scope,
}


def write_capture(path: Path, name: str, megabytes: float) -> None:
    size_bytes = 0
    with path.open("w", newline="") as file:
        for text in GENERATORS[name]():
            if (size_bytes := size_bytes + file.write(text)) >= megabytes * 1e6:
                return


def write_large_capture(path: Path, megabytes: float) -> None:
    """Write a packet CSV by repeating one second of rows with shifted timestamps and sequence numbers."""
    template = "".join(
        format_packet_row(device, sequence) for sequence in range(100) for device in range(100)
    )
    template = re.sub(r"(?m)^(robot-\d+),(\d+),", lambda row: f"{row[1]},#{int(row[2]):02},", template)
    with path.open("w") as file:
        file.write(next(generate_packet_csv()))
        for step in count(START_S):
            file.write(template.replace(f"{START_S}.", f"{step}.").replace("#", str(step - START_S)))
            if file.tell() >= megabytes * 1e6:
                return


def measure_library(warm_up: str, path: str) -> None:
    from airtakt.adapters.ingest.sources import TelemetrySource
    from airtakt.adapters.settings import SourceSettings

    for location in (warm_up, path):
        source, start_s = TelemetrySource(SourceSettings(location=location)), time.process_time()
        for _ in source.iter_batches():
            pass
    print(json.dumps([source.parse_context.records, time.process_time() - start_s]))


def measure_csv_baseline_s(path: Path) -> float:
    start_s = time.process_time()
    with path.open(newline="") as file:
        deque(([*map(float, row[1:])] for row in islice(csv.reader(file), 1, None)), 0)
    return time.process_time() - start_s


def measure_interfaces(
    name: str, path: Path, warm_up: Path, daemon: "DaemonProcess", *, large: bool = False
) -> None:
    size_mb = path.stat().st_size / 1e6
    role = ("--role", "learner") if name in ("srsran", "oai", "scope") else ("--delay-bound", "20ms")
    output, _, *inspect = run_airtakt("inspect", path, *role, "--json")
    record_count, results = json.loads(output)["records"], {"inspect": inspect}
    if not large:
        output, *_, peak_mb = run_python(__file__, "--read", warm_up, path)
        results["library"] = json.loads(output)[1], peak_mb
    before_s = daemon.get_metric("process_cpu_seconds_total")
    *_, feed_s, peak_mb = run_airtakt("feed", path, *role, "--to", daemon.address, "--site", path.name)
    results["feed"] = feed_s + daemon.get_metric("process_cpu_seconds_total") - before_s, peak_mb
    cells = (results.get(interface, (nan, nan)) for interface in INTERFACES)
    line = f"{name:13}{size_mb:6.0f}" + "".join(
        f"{record_count / cpu_s / 1e6:14.2f}{size_mb / cpu_s:6.0f}{peak_mb:6.0f}" for cpu_s, peak_mb in cells
    )
    plain_mb_per_s = size_mb / measure_csv_baseline_s(path) if name == "csv" and not large else nan
    print(f"{line}{plain_mb_per_s:11.0f}".replace("nan", "  -"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--large-megabytes", type=float, default=1000, help="0 skips the large file")
    parser.add_argument("--only", nargs="*", choices=GENERATORS, default=list(GENERATORS))
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return measure_library(*options.read)
    from airtakt.daemon.process import DaemonProcess

    print(f"{'':19}" + "".join(f"{interface:>26}" for interface in INTERFACES) + "      plain")
    print(f"{'format':17}MB" + "   M records/s  MB/s  peak" * len(INTERFACES) + "       MB/s")
    with TemporaryDirectory() as directory, DaemonProcess() as daemon:
        for name in options.only:
            small_path, full_path = Path(directory, f"{name}-small"), Path(directory, name)
            for path, megabytes in ((small_path, options.megabytes / 10), (full_path, options.megabytes)):
                write_capture(path, name, megabytes)
                measure_interfaces(name, path, small_path, daemon)
            full_path.unlink()
        if options.large_megabytes:
            write_large_capture(large := Path(directory, "large"), options.large_megabytes)
            measure_interfaces("csv", large, large, daemon, large=True)
    return None


if __name__ == "__main__":
    main()
