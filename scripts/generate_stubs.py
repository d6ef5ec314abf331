"""Generate controller/airtakt/v1 from proto/, or with --check verify that it is up to date."""

import argparse
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
STUB_DIRECTORY = ROOT / "controller/airtakt/v1"
STUB_PATTERN = "*_pb2*.py*"


def generate_stubs() -> dict[str, bytes]:
    """Run protoc and return the content of each generated file by name."""
    proto_paths = sorted(map(str, (ROOT / "proto").rglob("*.proto")))
    path_with_plugins = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with TemporaryDirectory() as output_directory:
        output_options = [
            f"--{kind}_out={output_directory}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
        ]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *output_options, *proto_paths],
            env=os.environ | {"PATH": path_with_plugins},
            check=True,
        )
        return {file.name: file.read_bytes() for file in Path(output_directory).rglob(STUB_PATTERN)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check_only = parser.parse_args().check
    expected = generate_stubs()
    existing = {file.name: file.read_bytes() for file in STUB_DIRECTORY.glob(STUB_PATTERN)}
    stale_names = sorted(name for name in expected | existing if expected.get(name) != existing.get(name))
    if check_only and stale_names:
        sys.exit(f"stale stubs: {', '.join(stale_names)}; run `python scripts/generate_stubs.py`")
    for name in stale_names:
        if name in expected:
            (STUB_DIRECTORY / name).write_bytes(expected[name])
        else:
            (STUB_DIRECTORY / name).unlink()


if __name__ == "__main__":
    main()
