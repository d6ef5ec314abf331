import os
import ssl
from datetime import UTC, datetime, timedelta
from http.client import HTTPSConnection
from ipaddress import ip_address
from queue import SimpleQueue

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from tests.support.hall import DEVICES, is_serving, make_request, wait_until
from tests.support.rpc_methods import METHODS

from airtakt.core.errors import InputError
from airtakt.daemon.process import DaemonProcess
from airtakt.wire.address import Address
from airtakt.wire.client import Client
from airtakt.wire.connection import Credentials

TOKENS = {name: f"secret-of-the-{name}-0123456789" for name in ("read", "report", "admin", "north")}
METHODS_BY_PERMISSION = {
    "read": {"GetStatus", "ListDevices", "GetPowerTable", "SuggestBindings"},
    "report": {
        "ReportTelemetry",
        "StreamTelemetry",
        "PlanRound",
        "StartRound",
        "FinishRound",
        "AllocatePower",
        "StreamPower",
        "ExchangeTails",
    },
    "admin": {
        "UpdateInventory",
        "SetPolicy",
        "RollBackPolicy",
        "RemoveSite",
        "EndSource",
        "HoldTraining",
        "ResumeTraining",
        "ScheduleMaintenance",
        "EndMaintenance",
    },
}
TOKEN_CONFIG = """
log_level = "debug"
grpc.tls = { certificate = "daemon.pem", key = "daemon.key" }
metrics.tls = { certificate = "daemon.pem", key = "daemon.key" }
sites = { default = {}, north = {} }
clients = [
    { name = "read", token_file = "read.token", rights = ["read"] },
    { name = "report", token_env = "REPORT", rights = ["report"] },
    { name = "admin", token_env = "ADMIN", rights = ["admin"] },
    { name = "north", token_env = "NORTH", rights = ["read", "report", "admin"], sites = ["north"] },
]
"""
MUTUAL_TLS_CONFIG = """
grpc.tls = { certificate = "daemon.pem", key = "daemon.key", client_ca = "ca.pem" }
metrics.tls = { certificate = "daemon.pem", key = "daemon.key", client_ca = "ca.pem" }
clients = [{ name = "operator", certificate_name = "operator", rights = ["read"] }]
"""


def create_certificate(tls_directory, file, name, signer=None, key=None):
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, issuer_key = signer or (subject, key)
    certificate = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(1))
        .not_valid_after(now + timedelta(1))
        .add_extension(x509.BasicConstraints(ca=not signer, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    (tls_directory / f"{file}.pem").write_bytes(certificate.public_bytes(pem))
    (tls_directory / f"{file}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    )
    return subject, key


@pytest.fixture(scope="module")
def tls_directory(tmp_path_factory):
    tls_directory = tmp_path_factory.mktemp("secrets")
    authority = create_certificate(tls_directory, "ca", "authority")
    for name in ("daemon", "operator", "unlisted"):
        create_certificate(tls_directory, name, name, authority)
    create_certificate(tls_directory, "self-signed", "operator")
    (tls_directory / "read.token").write_text(TOKENS["read"] + "\r\n", "utf-8-sig")
    return tls_directory


def start_with_config(tls_directory, config):
    (tls_directory / "daemon.toml").write_text(config)
    return DaemonProcess(
        tls_directory / "daemon.toml", env=os.environ | {k.upper(): v for k, v in TOKENS.items()}
    )


@pytest.fixture(scope="module")
def secured_daemon(tls_directory):
    with start_with_config(tls_directory, TOKEN_CONFIG) as daemon:
        yield daemon


@pytest.fixture
def create_client(secured_daemon, tls_directory):
    def create_client(token, site="default"):
        credentials = Credentials(ca=(tls_directory / "ca.pem").read_bytes(), token=token)
        return secured_daemon.create_client(site, credentials=credentials, retry_for_s=0)

    return create_client


def find_methods_with_status(client, code):
    """Return the names of the RPCs that fail with `code` for an empty request."""
    names = set()
    for method in METHODS:
        call = client.channel.stream_stream(method.path)(iter([b""]), timeout=10, metadata=client.metadata)
        try:
            list(call)
        except grpc.RpcError as error:
            names |= {method.name} if error.code() == code else set()
    return names


def scrape_metrics(daemon, tls_directory, token="", certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(tls_directory / "ca.pem")
    if certificate:
        context.load_cert_chain(tls_directory / f"{certificate}.pem", tls_directory / f"{certificate}.key")
    connection = HTTPSConnection(daemon.metrics_address, context=context, timeout=10)
    connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.parametrize("token", ["", "not-a-token-of-this-daemon"])
def test_every_rpc_except_health_requires_a_valid_token(create_client, token):
    with create_client(token) as client:
        assert find_methods_with_status(client, grpc.StatusCode.UNAUTHENTICATED) == {
            method.name for method in METHODS
        }
        assert is_serving(client)


@pytest.mark.parametrize("permission", METHODS_BY_PERMISSION)
def test_each_permission_grants_only_its_rpcs(create_client, permission):
    with create_client(TOKENS[permission]) as client:
        denied = find_methods_with_status(client, grpc.StatusCode.PERMISSION_DENIED)
    assert {method.name for method in METHODS} - denied == METHODS_BY_PERMISSION[permission]


def test_unauthenticated_call_is_rejected_before_its_request_is_read(create_client):
    empty_queue = SimpleQueue()
    with create_client("") as client, pytest.raises(grpc.RpcError) as rejection:
        client.channel.stream_unary("/airtakt.v1.AdminService/SetPolicy")(iter(empty_queue.get, None), 30)
    empty_queue.put(None)
    assert rejection.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_permissions_are_scoped_to_sites(create_client):
    with create_client(TOKENS["north"], "north") as client:
        client.update_inventory(DEVICES)
        assert client.plan_round(make_request(0)).devices
        denied = find_methods_with_status(client, grpc.StatusCode.PERMISSION_DENIED)
        assert {method.name for method in METHODS} - denied == {"GetStatus"}
    with create_client(TOKENS["north"], "") as client:
        assert [site.name for site in client.status().sites] == ["north"]
    for site in ("default", "no-such-site"):
        with (
            create_client(TOKENS["north"], site) as client,
            pytest.raises(PermissionError, match=r"lacks the right .* its sites \(north\)"),
        ):
            client.status()


def test_metrics_require_read_permission_and_are_filtered_by_site(secured_daemon, tls_directory):
    assert [
        scrape_metrics(secured_daemon, tls_directory, token)[0] for token in ("", "wrong", TOKENS["admin"])
    ] == [401, 401, 403]
    assert 'site="default"' in scrape_metrics(secured_daemon, tls_directory, TOKENS["read"])[1]
    _, body = scrape_metrics(secured_daemon, tls_directory, TOKENS["north"])
    assert 'site="north"' in body
    assert 'site="default"' not in body


def test_plaintext_client_cannot_connect(secured_daemon):
    with (
        secured_daemon.create_client(retry_for_s=0) as client,
        pytest.raises(ConnectionError, match="agree on TLS"),
    ):
        client.status()


@pytest.mark.parametrize(
    ("host", "files", "remedy"),
    [
        ("localhost", {"ca": "ca.pem"}, "subjectAltName"),
        ("127.0.0.1", {"ca": "self-signed.pem"}, "provide its CA"),
        ("127.0.0.1", {"ca": "ca.pem", "certificate": "operator.pem", "key": "unlisted.key"}, "key matches"),
    ],
)
def test_handshake_error_includes_remedy(secured_daemon, tls_directory, host, files, remedy):
    credentials = Credentials(**{key: (tls_directory / file).read_bytes() for key, file in files.items()})
    with (
        Client(
            secured_daemon.address.replace("127.0.0.1", host), credentials=credentials, retry_for_s=0
        ) as client,
        pytest.raises(ConnectionError, match=remedy),
    ):
        client.status()


def test_empty_ca_file_does_not_disable_tls():
    with pytest.raises(InputError, match="CA is not PEM"):
        Credentials(ca=b"")


def test_cli_reads_credentials_from_files(secured_daemon, tls_directory, airtakt):
    options = ["--to", secured_daemon.address, "--tls-ca", tls_directory / "ca.pem"]
    assert "Site north" in airtakt("status", *options, "--token-file", tls_directory / "read.token").stdout


def test_tokens_are_not_logged(secured_daemon, create_client):
    for token in (TOKENS["report"], "secret-of-nobody-0123456789"):
        with create_client(token) as client, pytest.raises(PermissionError):
            client.status()
    assert "call rejected" in secured_daemon.read_log()
    assert "secret-of" not in secured_daemon.read_log()


def test_mutual_tls_authenticates_by_certificate_name(tls_directory):
    def create_client(name):
        files = {"ca": "ca.pem"} | ({"certificate": f"{name}.pem", "key": f"{name}.key"} if name else {})
        credentials = Credentials(**{key: (tls_directory / file).read_bytes() for key, file in files.items()})
        return daemon.create_client(credentials=credentials, retry_for_s=0)

    with start_with_config(tls_directory, MUTUAL_TLS_CONFIG) as daemon:
        with create_client("operator") as client:
            assert client.devices() == []
        for name, error in (
            ("unlisted", PermissionError),
            ("self-signed", ConnectionError),
            ("", ConnectionError),
        ):
            with create_client(name) as client, pytest.raises(error):
                client.devices()
        assert [
            scrape_metrics(daemon, tls_directory, certificate=name)[0] for name in ("operator", "unlisted")
        ] == [
            200,
            401,
        ]
        with pytest.raises((ssl.SSLError, ConnectionError)):
            scrape_metrics(daemon, tls_directory)


def test_renewed_certificate_is_served_without_restart(tmp_path):
    def check_both_listeners():
        credentials = Credentials(ca=(tmp_path / "ca.pem").read_bytes())
        with daemon.create_client(credentials=credentials, retry_for_s=0) as client:
            return client.devices() == [] and scrape_metrics(daemon, tmp_path)[0] == 200

    create_certificate(tmp_path, "daemon", "daemon", create_certificate(tmp_path, "ca", "authority"))
    files = 'tls = { certificate = "daemon.pem", key = "daemon.key" }'
    with start_with_config(tmp_path, f"grpc.{files}\nmetrics.{files}") as daemon:
        rsa_key = rsa.generate_private_key(65537, 2048)
        create_certificate(
            tmp_path, "next", "daemon", create_certificate(tmp_path, "next-ca", "next authority"), rsa_key
        )
        (tmp_path / "next.pem").rename(tmp_path / "daemon.pem")
        wait_until(lambda: daemon.read_log().count("certificate reload failed") == 2)
        assert check_both_listeners()

        (tmp_path / "next.key").rename(tmp_path / "daemon.key")
        (tmp_path / "next-ca.pem").rename(tmp_path / "ca.pem")
        wait_until(lambda: daemon.read_log().count("certificate renewed") == 2)
        assert check_both_listeners()
        assert check_both_listeners()  # gRPC fetches the new certificate only once.


def test_mismatched_key_is_named_in_startup_error(tls_directory):
    with pytest.raises(ChildProcessError, match=r"code 2: .*unlisted.key for TLS"):
        start_with_config(tls_directory, 'grpc.tls = { certificate = "daemon.pem", key = "unlisted.key" }')


def test_token_enables_tls_for_non_loopback_address():
    credentials = Credentials(token=TOKENS["read"])
    assert credentials.to_channel_credentials(Address("127.0.0.1", 1)) is None
    assert credentials.to_channel_credentials(Address("daemon.example", 1)) is not None
    assert "secret" not in repr(credentials)
    with pytest.raises(InputError, match="printable ASCII"):
        Credentials(token="two\nlines")
