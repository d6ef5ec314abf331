"""The manual's links resolve, its commands run, and its architecture page matches the source tree."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import pytest
from tests.support.hall import ARM, DEVICES, wait_until
from tests.support.mock_gnb import find_free_udp_port
from tests.twin.tuning.conftest import short_search  # noqa: F401
from typer.main import get_command
from typer.testing import CliRunner

from airtakt.adapters.recording.schema import VERSION as RECORDING_VERSION
from airtakt.cli.main import app
from airtakt.core.events import Event
from airtakt.core.inventory import Device
from airtakt.daemon.storage.migrations import get_format_version
from airtakt.policy.onnx import FORMAT_VERSION as POLICY_VERSION
from airtakt.wire.address import DEFAULT_ADDRESS
from airtakt_twin.reproduction import sensors

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for pattern in ("*.md", "docs/**/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
}
ARCHITECTURE = PAGES["docs/architecture.md"]

DEDICATED_TESTS = {
    "docs/sources/": "adapters/test_manual.py",
    "docs/real-networks.md": "adapters/identity/test_end_to_end.py",
    "docs/identity.md": "adapters/identity/test_end_to_end.py",
    "docs/calibration.md": "cli/test_calibrate.py",
    "docs/tuning.md": "twin/tuning/test_manual.py",
    "docs/learning.md": "twin/learning/test_manual.py",
    "docs/scenarios.md": "twin/test_manual.py",
    "docs/twin.md": "twin/test_manual.py",
    "docs/sensors.md": "twin/sim/test_sensors_manual.py",
    "docs/probe.md": "test_manual.py",
    "examples/flower/": "adapters/flower/test_example.py",
}
"""By path prefix, the pages whose commands need fixtures of their own, and the module that runs them."""
SKIPPED_BLOCK_PATTERN = r"# Needs |umask 077|export AIRTAKT_TO"
"""A block that needs hardware says so in its first line. `deploy/test_secured.py` runs the TLS blocks."""
SHORT_RUN_OPTIONS = {
    "demo": "--rounds=2",
    "evaluate": "--episodes=1 --rounds=2 --workers=1",
    "sweep": "--episodes=1 --rounds=1 --workers=1 --set=urllc.robot.count=1 --set=learners.learner.count=25",
    "tune": "--workers=1 --set=cells.count=1 --set=urllc.robot.count=1 --set=learners.learner.count=15 "
    "--set=training.model_bytes=1e4",
    "train": "--rounds=2 --workers=1 --set=training.model_bytes=1e4",
    "reproduce": "--only=sensors --packets=10000 --workers=1",
}


def extract_code_blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def extract_commands(text):
    """Return the argument lists of the shell blocks that `SKIPPED_BLOCK_PATTERN` does not match."""
    blocks = [
        block for block in extract_code_blocks(text, "sh") if not re.match(SKIPPED_BLOCK_PATTERN, block)
    ]
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", " ").splitlines()]


def extract_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"


def test_readme_links_every_page():
    pages = [page for page in PAGES if re.fullmatch(r"docs/[^/]+", page)]
    assert [page for page in pages if f"({page})" not in PAGES["README.md"]] == []


@pytest.mark.parametrize("page", PAGES)
def test_named_commands_options_scripts_and_extras_exist(page):
    text, commands = PAGES[page].replace("\\\n", " "), get_command(app).commands
    for name, arguments in re.findall(
        r"(?m)(?:^|`)airtakt ([a-z]+)\b((?<=[a-z]) [^`\n#]*--[^`\n#]*|(?=`))", text
    ):
        options = {option for each in commands[name].params for option in each.opts + each.secondary_opts}
        assert set(re.findall(r" (--[\w-]+)", arguments)) <= options | {"--help"}, name
    assert [
        path
        for path in re.findall(r"\b(?:benchmarks|scripts|tests)/[\w/]+\.py", text)
        if not (ROOT / path).exists()
    ] == []
    for extras in re.findall(r"pip install '\.\[(.*?)\]'", text):
        assert set(extras.split(",")) <= set(PROJECT["project"]["optional-dependencies"])


def test_nothing_installs_airtakt_from_an_index():
    paths = [path for name in ("controller", "twin", "examples") for path in (ROOT / name).rglob("*.py")]
    texts = PAGES | {str(path): path.read_text("utf-8") for path in paths}
    assert [name for name, text in texts.items() if re.search(r"pip install \W?airtakt", text)] == []


def shorten_validation(monkeypatch):
    pytest.importorskip("torch")
    from airtakt_twin.train.agent_config import AGENT_CONFIGS

    for name, config in AGENT_CONFIGS.items():
        short_config = replace(
            config,
            validation_episodes=1,
            validation_rounds=2,
            episodes_per_step=1,
            episode_rounds=6,
            critic_warm_up_updates=1,
        )
        monkeypatch.setitem(AGENT_CONFIGS, name, short_config)


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize(
    "page",
    [
        page
        for page, text in PAGES.items()
        if extract_commands(text) and not page.startswith(tuple(DEDICATED_TESTS))
    ],
)
def test_commands_run(page, shared_daemon, tmp_path, monkeypatch):
    """Run each command with a smaller workload. `make` gets `--dry-run`, and `pip` is not run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRTAKT_TO", shared_daemon.address)
    monkeypatch.setattr(sensors, "reproduce_sensors", partial(sensors.reproduce_sensors, trials=2))
    with shared_daemon.create_client() as client:
        client.update_inventory(
            [*DEVICES, Device(name="robot-1", role=ARM.role, requirement=ARM.requirement)]
        )
    Path("airtakt.toml").write_text(extract_code_blocks(PAGES["docs/operations.md"], "toml")[0])
    Path("quickest.py").write_text(extract_code_blocks(PAGES["docs/policies.md"], "python")[0])
    for program, *arguments in extract_commands(PAGES[page]):
        match program:
            case "airtakt":
                if arguments[0] == "train":
                    shorten_validation(monkeypatch)
                arguments += SHORT_RUN_OPTIONS.get(arguments[0], "").split()
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert (result.exit_code, bool(result.output)) == (0, True), result.output
                for path in re.findall(r"--(?:out|report|csv) (\S+)", " ".join(arguments)):
                    assert Path(path).stat().st_size
            case "grpcurl":
                if not shutil.which(program):
                    pytest.skip("grpcurl is not installed")
                arguments = [each.replace(DEFAULT_ADDRESS, shared_daemon.address) for each in arguments]
                assert b'"devices"' in subprocess.check_output([program, *arguments])
            case "git":
                *arguments, _, output_path = arguments
                shown = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True)
                if shown.returncode:
                    pytest.skip("the checkout lacks the repository's history")
                Path(output_path).write_bytes(shown.stdout)
            case "make":
                assert subprocess.check_output([program, "--dry-run", *arguments], cwd=ROOT)
            case _:
                assert program == "pip", f"no test runs {program}; add one, or start its block with '# Needs'"


def test_probe_commands_measure_availability(shared_daemon):
    port, environment = str(find_free_udp_port()), os.environ | {"AIRTAKT_TO": shared_daemon.address}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *(argument.replace("8620", port) for argument in command)],
            env=environment | {"AIRTAKT_SITE": "probe"},
        )
        for command in extract_commands(PAGES["docs/probe.md"])
    ]
    try:
        wait_until(
            lambda: re.search(r'airtakt_source_rows_total\{site="probe".* [1-9]', shared_daemon.scrape()), 120
        )
        assert [process.poll() for process in processes] == [None, None]
    finally:
        for process in processes:
            process.send_signal(signal.SIGTERM)
            process.wait()


@pytest.mark.parametrize("directory", ["controller/airtakt", "twin/airtakt_twin"])
def test_architecture_lists_every_package_in_layer_order(directory):
    table = ARCHITECTURE.partition(f"| `{directory}/` |")[2].partition("\n\n")[0]
    rows = [set(re.findall(r"`(\w+)`", cell)) for cell in re.findall(r"(?m)^\| (.*?) \|", table)]
    sources = (ROOT / directory).rglob("*.py")
    names = {path.relative_to(ROOT / directory).parts[0].removesuffix(".py") for path in sources}
    assert set.union(*rows) == names - {"__init__", "__main__"}
    contracts = PROJECT["tool"]["importlinter"]["contracts"]
    [layers] = [each["layers"] for each in contracts if each.get("containers") == [Path(directory).name]]
    assert rows[: len(layers)] == [set(layer.split(" | ")) for layer in layers]


def test_architecture_names_every_event_and_the_current_format_versions():
    assert [event for event in get_args(Event) if f"`{event.__name__}`" not in ARCHITECTURE] == []
    versions = {"State": get_format_version(), "Recording": RECORDING_VERSION, "Policy": POLICY_VERSION}
    assert [name for name, version in versions.items() if f"| {name} | {version} |" not in ARCHITECTURE] == []
