"""An input that no parser reads gets the list of supported formats."""

import json
import os
import subprocess
import sys

import pytest

from airtakt.core.errors import InputError


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("--- owping statistics from [a]:1 to [b]:2 ---\nseq_no=0 delay=5.4 ms\n", "owping"),
        ("[ ID] Interval           Transfer     Bitrate\n[  5]   0.00-1.00   sec  1.2 MBytes\n", "iperf"),
        ("HOST: pc   Loss%   Snt   Last\n  1.|-- gateway   0.0%    10    1.2\n", "mtr"),
        (b"\xd4\xc3\xb2\xa1\x02\x00\x04\x00" + bytes(40), "pcap"),
        ("Probing 10.0.0.7:80/tcp - No response - time=2001.2ms\n", "not recognized"),
        (
            "SENT (0.002s) ICMP [10.0.0.2 > 10.0.0.7 Echo request id=1 seq=1] IP [ttl=64 iplen=28 ]\n",
            "not recognized",
        ),
        ("probe 1 took 12 units\nprobe 2 took 14 units\n", "not recognized"),
        ('{"time": 1.0, "ue_list": [{"rnti": 70, "cells": [{"cqi": 9}]}]}\n', "not from srsRAN"),
        ('{"timestamp": 1750000000, "ue_list": [{"rnti": 70, "signal": 9}]}\n', "not from srsRAN"),
    ],
)
def test_message_names_cause_and_supported_formats(read_capture, content, cause):
    with pytest.raises(InputError, match=f"{cause}.*The supported formats are .*ping"):
        read_capture(content)


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_non_ascii_name_is_printed_in_an_ascii_locale(write, options):
    path = write("device,sent,delay_ms\nS\u00fcd,1750000000.0,5\n")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "airtakt", "inspect", path, *options]
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert json.loads(output)["devices"][0]["name"] == "S\u00fcd" if options else b"S\\xfcd" in output
