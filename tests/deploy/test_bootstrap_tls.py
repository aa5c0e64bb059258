"""The secret bootstrap against an API server whose certificates have no key identifiers, as on EKS and MicroK8s."""

import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from pointserve_gateway.bootstrap import generate_missing_keys


def create_certificate(subject, key, issuer_key, extension):
    now = datetime.now(UTC)
    names = map(x509.Name.from_rfc4514_string, ("CN=authority", f"CN={subject}"))
    builder = x509.CertificateBuilder(*names, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    return builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256()).public_bytes(Encoding.PEM)


def create_certificate_authority():
    key = ec.generate_private_key(ec.SECP256R1())
    return key, create_certificate("authority", key, key, x509.BasicConstraints(ca=True, path_length=None))


class SecretHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"metadata": {"resourceVersion": "1"}, "data": {"api-key": "aw=="}}).encode())


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    (authority_key, authority), key = create_certificate_authority(), ec.generate_private_key(ec.SECP256R1())
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    chain = create_certificate("api", key, authority_key, address)
    (tmp_path / "server.pem").write_bytes(chain + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    for name, content in {"ca.crt": authority, "token": b"token", "namespace": b"pointserve"}.items():
        (tmp_path / name).write_bytes(content)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    with HTTPServer(("127.0.0.1", 0), SecretHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        yield tmp_path
        server.shutdown()


def test_bootstrap_accepts_certificates_without_key_identifiers(credentials):
    assert generate_missing_keys(credentials, "pointserve", ["api-key"]) == []


def test_bootstrap_rejects_another_authority(credentials):
    (credentials / "ca.crt").write_bytes(create_certificate_authority()[1])
    with pytest.raises(ssl.SSLCertVerificationError):
        generate_missing_keys(credentials, "pointserve", ["api-key"])


def test_bootstrap_rejects_another_host_name(credentials, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        generate_missing_keys(credentials, "pointserve", ["api-key"])
