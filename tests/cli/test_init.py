import tomllib

import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError
from airtakt.daemon.config import load_config
from airtakt.workflows.attachments import Adapters


def run_init(path, *options):
    assert CliRunner().invoke(app, ["init", str(path), *options], catch_exceptions=False).exit_code == 0
    return load_config(path)


@pytest.mark.parametrize("ran", ["ocudu", "SRSRAN", "oai", "amarisoft"])
def test_config_has_the_given_devices_with_any_names(tmp_path, ran):
    name, path = 'arm "7"\\ #ü]', tmp_path / "site.toml"
    options = ["--ran", ran, "--core", "open5gs", "--site", "hall 1.a", "--probe", "--delay-bound", "20ms"]
    config = run_init(
        path, *options, "--urllc", f"{name}=ip:2001:db8::9", "--learner", "cam=imsi:001010000000001"
    )
    site, adapters = config.sites["hall 1.a"], Adapters(config, path)
    assert [(device.name, device.role) for device in site.devices] == [(name, "urllc"), ("cam", "learner")]
    assert site.devices[0].requirement.delay_bound_s == 0.02
    assert adapters.sources["hall 1.a"][1].settings.reflectors == {name: ("2001:db8::9", 862)}
    assert bool(adapters.cores["hall 1.a"].log_readers) == (ran in ("ocudu", "SRSRAN"))


def test_default_config_names_only_the_gnb_and_its_commented_tables_are_valid(tmp_path):
    path = tmp_path / "site.toml"
    site = run_init(path, "--ran", "ocudu").sites["default"]
    assert (len(site.sources), site.core, site.devices) == (1, None, ())
    lines = path.read_text().splitlines()
    path.write_text(
        "\n".join(line.removeprefix("# ") if " = " in line or "# [" in line else line for line in lines)
    )
    assert {"core", "devices", "recording"} < tomllib.loads(path.read_text())["sites"]["default"].keys()
    assert len(Adapters(load_config(path), path).sources["default"]) == 2
    with pytest.raises(InputError, match="--overwrite"):
        run_init(path, "--ran", "oai")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--urllc", "agv"], "delay bound"),
        (["--delay-bound", "5ms"], "add --urllc"),
        (["--learner", "cam=imsi:12x"], "digits"),
        (["--learner", "cam=ip:10.45.0"], "one address"),
        (["--learner", "cam", "--learner", "cam=imsi:1"], "twice"),
        (["--probe"], "ip:ADDRESS"),
        (["--amf", "ftp://amf"], "metrics address"),
        (["--gnb-log", "gnb.log"], "--core"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_init(tmp_path / "site.toml", "--ran", "ocudu", *options)
    assert not list(tmp_path.iterdir())
