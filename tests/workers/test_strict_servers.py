"""Redis behind TLS, and an S3 server that is stricter than the one in the other tests."""

import io
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kombu.exceptions import OperationalError

from tests.support.servers import Server, free_port, redis_server
from workers.queue import check_broker, make_celery
from workers.settings import Settings
from workers.store.blob_backends.s3 import S3Backend


@contextmanager
def redis_with_tls(folder, certified_name):
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", f"subjectAltName={certified_name}"], check=True)
    files = "--tls-cert-file", certificate, "--tls-key-file", key
    with redis_server(port, "--port", 0, "--tls-port", port, "--tls-auth-clients", "no", *files):
        yield f"rediss://127.0.0.1:{port}/0", certificate


def test_the_brokers_certificate_is_checked(tmp_path):
    with redis_with_tls(tmp_path, "IP:127.0.0.1") as (url, certificate):
        check_broker(make_celery(Settings(data_dir=tmp_path, broker_url=f"{url}?ssl_ca_certs={certificate}")))
        with pytest.raises(OperationalError, match="certificate verify failed"):
            check_broker(make_celery(Settings(data_dir=tmp_path, broker_url=url)))


@pytest.mark.extended
@pytest.mark.parametrize(("name", "is_trusted"), [("IP:127.0.0.1", False), ("DNS:other.invalid", True)])
def test_a_wrong_certificate_is_refused(tmp_path, name, is_trusted):
    with redis_with_tls(tmp_path, name) as (url, certificate):
        url = f"{url}?ssl_ca_certs={certificate}" if is_trusted else url
        with Server(tmp_path, "--workers", 0, broker_url=url) as api:
            assert "broker" in api.http.get("/readyz").json()["detail"]


@pytest.mark.extended
def test_jobs_run_over_a_trusted_certificate(tmp_path, example):
    with (
        redis_with_tls(tmp_path, "IP:127.0.0.1") as (url, certificate),
        Server(tmp_path, targets="tosa", broker_url=f"{url}?ssl_ca_certs={certificate}") as server,
    ):
        server.assert_whole(server.job(server.submit(example, "tosa"), wait=60))


class StrictS3(BaseHTTPRequestHandler):
    """An S3 server that rejects checksums, and whose user lacks s3:ListBucket."""

    protocol_version = "HTTP/1.1"

    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def has_checksum(self):
        return any("checksum" in name.lower() or "trailer" in name.lower() for name in self.headers)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.has_checksum():
            return self.answer(501, b"<Error><Code>NotImplemented</Code></Error>")
        self.server.objects[self.path] = body
        return self.answer(200)

    def do_GET(self):
        if self.path not in self.server.objects or self.has_checksum():
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        return self.answer(200, self.server.objects[self.path])

    def do_HEAD(self):
        self.do_GET()


def test_an_s3_server_without_checksums_or_listing(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    with ThreadingHTTPServer(("127.0.0.1", 0), StrictS3) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        backend, digest = S3Backend("s3://models/prefix", f"http://127.0.0.1:{server.server_port}"), "ab" * 32
        backend.check()
        backend.tidy(before=0)
        assert not backend.has(digest)
        backend.put(digest, io.BytesIO(b"weights"))
        assert (backend.has(digest), b"".join(backend.read(digest))) == (True, b"weights")
        server.shutdown()
