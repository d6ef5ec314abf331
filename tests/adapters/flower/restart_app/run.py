"""Runs the app on a SuperLink and four SuperNodes in the directory given, and restarts one node."""

import signal
import sys
import time
from pathlib import Path

from federation import LocalFederation

signal.signal(signal.SIGTERM, signal.default_int_handler)
directory = Path(sys.argv[1])
(directory / "daemon.toml").write_text("[sites.default]\n")
with LocalFederation(directory) as federation:
    address = federation.start_daemon(directory / "daemon.toml")["listen"]
    federation.start_link()
    for name in "abcd":
        federation.start_node(name, {"name": name})
    run = federation.start_run(Path(__file__).parent, {"daemon": address, "directory": str(directory)})
    while run.poll() is None and not (directory / "restart").exists():
        time.sleep(0.1)
    federation.kill("a")
    federation.start_node("a", {"name": "a"})
    run.wait()
