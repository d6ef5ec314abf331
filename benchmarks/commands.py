"""Time and peak memory of a child process."""

import json
import resource
import subprocess
import sys
import time
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    output: str
    wall_s: float
    cpu_s: float
    peak_mb: float


def run_python(*arguments: object) -> ResourceUsage:
    # A child inherits its parent's peak RSS, so a small intermediate process spawns the command.
    command = [sys.executable, __file__, sys.executable, *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True)
    if completed.returncode:
        sys.exit(f"{' '.join(command[2:])} failed: {completed.stderr}")
    return ResourceUsage(*json.loads(completed.stdout))


def run_airtakt(*arguments: object) -> ResourceUsage:
    return run_python("-m", "airtakt", *arguments)


if __name__ == "__main__":
    start_s = time.perf_counter()
    output = subprocess.check_output(sys.argv[1:], text=True)
    wall_s, rusage = time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        json.dumps(
            ResourceUsage(output, wall_s, rusage.ru_utime + rusage.ru_stime, rusage.ru_maxrss * 1024 / 1e6)
        )
    )
