"""API keys, the browser origin check, and TLS."""

import datetime
import ssl
import urllib.error
import urllib.request

import grpc
import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pointserve import Client, errors
from pointserve_gateway.settings import Settings
from tests.support.servers import Server

WRITE_KEY, READ_KEY = "writer-secret", "reader-secret"


def make_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server_with_keys():
    with Server("--read-key", READ_KEY, env={"POINTSERVE_API_KEY": f"old-secret,{WRITE_KEY}"}) as server:
        yield server


@pytest.mark.parametrize("key", [WRITE_KEY, READ_KEY])
def test_key_authenticates_on_both_protocols(server_with_keys, scan, key):
    assert server_with_keys.post(scan, make_auth_header(key)).status_code == 200
    with server_with_keys.create_client(key) as client:
        assert len(client.segment(scan).labels) == len(scan)
        assert next(client.stream([scan])).error is None


@pytest.mark.parametrize("key", [None, "wrong-secret", WRITE_KEY[:-1]])
def test_only_probes_respond_without_valid_key(server_with_keys, scan, key):
    headers = make_auth_header(key) if key else {}
    rejection = server_with_keys.post(scan, headers)
    assert (rejection.status_code, rejection.headers["www-authenticate"]) == (401, "Bearer")
    statuses = [
        server_with_keys.http.get(path, headers=headers).status_code
        for path in ("/v1/models", "/metrics", "/healthz", "/readyz")
    ]
    assert statuses == [401, 401, 200, 200]
    with server_with_keys.create_client(key) as client:
        for call in (lambda: client.segment(scan), client.models, lambda: list(client.stream([scan]))):
            with pytest.raises(errors.Unauthenticated):
                call()
    with grpc.insecure_channel(server_with_keys.address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING


def test_read_only_key_cannot_use_write_methods(server_with_keys):
    assert server_with_keys.http.delete("/v1/models", headers=make_auth_header(READ_KEY)).status_code == 403
    assert server_with_keys.http.delete("/v1/models", headers=make_auth_header(WRITE_KEY)).status_code == 405


def test_keys_are_never_logged(server_with_keys, scan):
    server_with_keys.post(scan, make_auth_header(WRITE_KEY), api_key=WRITE_KEY)
    server_with_keys.post(scan, make_auth_header("wrong-secret"))
    assert '"caller":"key-2"' in server_with_keys.log
    assert (
        "secret"
        not in server_with_keys.log + server_with_keys.http.get("/metrics", headers=make_auth_header(READ_KEY)).text
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gateway.example"])
def test_settings_reject_public_host_without_keys(host):
    with pytest.raises(errors.InvalidInput, match="--allow-keyless"):
        Settings(host=host)
    with pytest.raises(errors.InvalidInput, match="not empty"):
        Settings(host=host, api_keys=("",))
    assert "secret" not in repr(Settings(host=host, api_keys=(WRITE_KEY,)))
    assert Settings(host=host, allow_keyless=True).host == host


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_keyless_server_rejects_foreign_host_and_origin(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_tls_serves_both_protocols(tmp_path, scan):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, certificate = serialization.Encoding.PEM, tmp_path / "tls.crt"
    certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )

    with Server("--tls-cert", certificate, "--tls-key", tmp_path / "tls.key") as server:
        ssl_context = ssl.create_default_context(cafile=certificate)
        assert (
            httpx.get(f"https://localhost:{server.port}/readyz", verify=ssl_context, trust_env=False).status_code == 200
        )
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl_context)
        )
        with pytest.raises(urllib.error.HTTPError, match="400") as early_response:
            opener.open(f"https://localhost:{server.port}/v1/segment?unknown=1", bytes(20_000_000))
        early_response.value.close()
        with Client(server.address.replace("127.0.0.1", "localhost"), tls=certificate) as client:
            assert len(client.segment(scan).labels) == len(scan)
        with server.create_client(retries=0) as plaintext_client, pytest.raises(errors.Unavailable):
            plaintext_client.segment(scan)
