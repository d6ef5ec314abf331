"""Run the speed benchmarks sequentially. Baselines that are not installed are skipped with a note."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = (
    "twin",
    "selection",
    "training",
    "daemon",
    "ingest",
    "sensors",
    "adapters",
    "probe",
    "identity",
    "codec",
    "learning",
    "calibration",
)

if __name__ == "__main__":
    failed_names = []
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n=== {name} ===", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)
