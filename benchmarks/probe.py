"""Probes 100 devices every 10 ms on loopback, with the sender and the reflectors pinned to one core.

Loopback drops nothing, so every loss and all downtime would be false.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time

from airtakt.daemon.process import DaemonProcess

AIRTAKT = [sys.executable, "-m", "airtakt"]


def start_on_one_core(*arguments: str) -> subprocess.Popen[bytes]:
    """Start an airtakt command with `--json` on the first available core."""
    core = str(min(os.sched_getaffinity(0)))
    return subprocess.Popen(["taskset", "-c", core, *AIRTAKT, *arguments, "--json"], stdout=subprocess.PIPE)


def stop_process(process: subprocess.Popen[bytes]) -> tuple[dict[str, int], float]:
    """Interrupt `process`, and return its JSON result and its CPU seconds, including start-up."""
    assert process.stdout
    process.send_signal(signal.SIGTERM)
    result = json.loads(process.stdout.read())
    usage = os.wait4(process.pid, 0)[2]
    return result, usage.ru_utime + usage.ru_stime


def main() -> None:
    """Print the losses, the downtime, the observed share of time and the CPU cost."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    with DaemonProcess() as daemon, daemon.create_client() as client:
        reflector = start_on_one_core("reflect", *["--listen=127.0.0.1:0"] * options.devices)
        assert reflector.stdout
        addresses = json.loads(reflector.stdout.readline())["listen"]
        targets = [f"--target=robot-{index}={address}" for index, address in enumerate(addresses)]
        feed = start_on_one_core(
            "feed", "stamp://", *targets, "--period=10ms", "--delay-bound=20ms", f"--to={daemon.address}"
        )
        try:
            while feed.poll() is None and not client.status().sites[0].flows:
                time.sleep(0.1)
            start_s = time.monotonic()
            time.sleep(options.seconds)
            duration_s = time.monotonic() - start_s
            sent, feed_cpu_s = stop_process(feed)
        finally:
            reflected, reflector_cpu_s = stop_process(reflector)
        flows = client.status().sites[0].flows
        missed = [s.value for s in daemon.scrape_samples() if s.name == "airtakt_urllc_missed_packets_total"]
    print(f"{len(flows)} devices: {sent['records']:,} packets sent, {reflected['reflected']:,} reflected")
    print(f"lost or later than 20 ms: {sum(missed):.0f}; downtime {sum(f.downtime_s for f in flows):.3f} s")
    print(
        f"observed {min(flow.observed_s for flow in flows):.1f} s of about {duration_s:.0f} s", sent["notes"]
    )
    for name, cpu_s in (("sender", feed_cpu_s), ("reflectors", reflector_cpu_s)):
        print(f"{name}: {1e6 * cpu_s / sent['records']:.0f} us of CPU per packet, including start-up")


if __name__ == "__main__":
    main()
