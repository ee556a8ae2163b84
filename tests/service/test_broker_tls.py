"""TLS connections to the broker."""

import subprocess

import pytest
from kombu.exceptions import OperationalError

from cilcore.service import broker
from cilcore.settings import Settings
from tests.support.servers import find_free_port, require_executable, wait_until


@pytest.mark.slow
def test_tls_broker_certificate_is_verified(tmp_path, monkeypatch):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    port = find_free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl_command = [require_executable("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*openssl_command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    command = [require_executable("redis-server"), "--bind", "127.0.0.1", "--port", "0", "--save", "", *tls]

    def get_connection_error(options):
        monkeypatch.setenv("CIL_BROKER_URL", f"rediss://127.0.0.1:{port}/0{options}")
        try:
            with broker.make_app(Settings.from_environment()).connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
        except OperationalError as error:
            return str(error)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tmp_path) as server:
        try:
            wait_until(lambda: get_connection_error(f"?ssl_ca_certs={certificate}") is None, 20)
            assert "CERTIFICATE_VERIFY_FAILED" in get_connection_error("")
        finally:
            server.kill()
