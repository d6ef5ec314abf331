import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

AIRTAKT = Path(sys.executable).with_name("airtakt")
DEPLOY = Path(__file__).parents[2] / "deploy"
RULE_FILES = [DEPLOY / "prometheus" / name for name in ("recording.yml", "alerts.yml")]
RULES = [
    rule
    for path in RULE_FILES
    for group in yaml.safe_load(path.read_text())["groups"]
    for rule in group["rules"]
]


def find_executable(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def run_command(name, *arguments, **options):
    return subprocess.run(
        [find_executable(name), *arguments], capture_output=True, text=True, timeout=60, **options
    )


def get_output(name, *arguments, **options):
    result = run_command(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
