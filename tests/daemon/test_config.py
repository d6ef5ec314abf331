import pytest

from airtakt.core.errors import InputError
from airtakt.daemon.check import check_config
from airtakt.daemon.config import load_config
from airtakt.workflows.attachments import Adapters

TLS = 'tls = { certificate = "c.pem", key = "c.key" }'
CLIENT = 'clients = [{ name = "me", token_env = "MY_TOKEN", rights = ["read"] }]'
DEVICE = '[[sites.hall.devices]]\nname = "arm"\n'


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text, encoding="utf-8", **overrides):
        (tmp_path / "daemon.toml").write_text(text, encoding)
        return load_config(tmp_path / "daemon.toml", {tuple(k.split("__")): v for k, v in overrides.items()})

    return load_toml


def test_defaults_use_loopback_and_disable_optional_features(load_toml):
    config = load_toml("[sites.hall]")
    assert config.grpc.address.is_loopback
    assert config.metrics.address.is_loopback
    site = config.sites["hall"]
    assert (site.rules.guard, site.rules.explore, site.recording, site.shadow_policy) == (
        True,
        False,
        None,
        "",
    )


@pytest.mark.parametrize("table", ["grpc", "metrics"])
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "daemon.example"])
def test_non_loopback_requires_tls_and_authentication_or_opt_in(load_toml, table, host):
    listen = f'{table}.listen = "{host}:1"\n'
    for insufficient in ("", f"{table}.{TLS}", CLIENT):
        with pytest.raises(InputError, match=f"{table}.open_to_network = true"):
            load_toml(listen + insufficient)
    for sufficient in (f"{table}.{TLS}\n{CLIENT}", f"{table}.open_to_network = true"):
        assert getattr(load_toml(listen + sufficient), table).listen == f"{host}:1"


def test_unauthenticated_metrics_require_opt_in(load_toml):
    with pytest.raises(InputError, match="open_to_network"):
        load_toml(f'{CLIENT}\n[metrics]\nlisten = "0.0.0.0:1"\nauthenticate = false\n{TLS}')


def test_sites_are_auto_created_only_on_loopback_without_configured_sites(load_toml):
    assert load_toml("").creates_sites
    assert not load_toml("[sites.hall]").creates_sites
    assert not load_toml('grpc = { listen = "0.0.0.0:1", open_to_network = true }').creates_sites
    assert load_toml("sites_on_first_use = true\n[sites.hall]").creates_sites


def test_precedence_is_command_line_then_environment_then_file(load_toml, monkeypatch):
    monkeypatch.setenv("AIRTAKT__GRPC__LISTEN", "127.0.0.1:2")
    monkeypatch.setenv("AIRTAKT__SITES__HALL__RULES__GUARD", "false")
    text = 'grpc.listen = "127.0.0.1:1"\n[sites.Hall]'
    assert load_toml(text).grpc.address.port == 2
    assert load_toml(text).sites["Hall"].rules.guard is False
    assert load_toml(text, grpc__listen="127.0.0.1:3").grpc.address.port == 3


def test_paths_are_relative_to_config_and_bom_and_crlf_are_accepted(load_toml, tmp_path):
    config = load_toml('state_dir = "state"\r\n[sites.hall]\r\npolicy = "mine.onnx"\r\n', "utf-8-sig")
    assert (config.state_dir, config.sites["hall"].policy) == (
        tmp_path / "state",
        str(tmp_path / "mine.onnx"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("listen = ", "is not valid TOML"),
        ("[grpc]\nport = 5", r"grpc\.port is not a known key"),
        ('grpc.listen = "50551"', "not HOST:PORT"),
        ("checkpoint_period_s = inf", "checkpoint_period_s is inf"),
        ("[sites.hall.rules]\nfloor_share = 2", "floor_share is 2.0; it must lie between 0 and 1"),
        ("[sites.hall.rules]\ngaurd = true", r"rules\.gaurd is not a known key"),
        ('[sites.hall]\npolicy = "best"', "site 'hall': there is no policy 'best'"),
        ('[sites.hall.devices]\nname = "arm"', r"write \[\["),
        (DEVICE, r"devices\[0\]\.role is missing"),
        (DEVICE + 'role = "urllc"', "has no requirement"),
        (DEVICE + 'role = "sensor"\nsensor_class = "slow"', "unknown class 'slow'"),
        (DEVICE + 'role = "sensor"\n' + DEVICE + 'role = "learner"', "given twice"),
        ('[[sites.hall.sources]]\nlocation = "gone.csv"', "gone.csv, which is not a file"),
        ('[[sites.hall.sources]]\nlocation = "udp://0.0.0.0:1"', r"sources\[0\].*open_to_network"),
        (CLIENT, "token of client 'me' is missing"),
        (CLIENT.replace("rights", 'sites = ["hal"], rights') + "\n[sites.hall]", "unknown site 'hal'"),
        ('clients = [{ name = "me", rights = [] }]', "exactly one of"),
        ('clients = [{ name = "me", rights = [], certificate_name = "me" }]', "client_ca"),
    ],
)
def test_invalid_config_error_names_the_cause(load_toml, tmp_path, text, message):
    def load_and_check():
        config = load_toml(text)
        Adapters(config, tmp_path / "daemon.toml")
        check_config(config)

    with pytest.raises(InputError, match=message):
        load_and_check()


@pytest.mark.parametrize("key", ["token", "token_env"])
def test_misplaced_secret_is_not_echoed(load_toml, key):
    with pytest.raises(InputError) as rejection:
        check_config(
            load_toml(f'clients = [{{ name = "me", rights = [], {key} = "secret-0123456789abcdef" }}]')
        )
    assert "0123456789abcdef" not in str(rejection.value)


@pytest.mark.parametrize(("name", "key"), [("GRPC__PORT", r"grpc\.port"), ("STATEDIR", "statedir")])
def test_unknown_environment_variable_is_rejected(load_toml, monkeypatch, name, key):
    monkeypatch.setenv(f"AIRTAKT__{name}", "1")
    with pytest.raises(InputError, match=f"{key} is not a known key"):
        load_toml("")
