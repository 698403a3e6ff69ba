"""A hub on the loopback interface, with just the routes that huggingface_hub downloads through."""

import hashlib
import json
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import constants

from quantserve.checkpoint.sources import hub_retry

REPO = "org/model"


def private_tls(folder):
    """A server's context, and the certificate that a client must trust."""
    key, certificate = folder / "key.pem", folder / "ca.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hub "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls, certificate


class Hub(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.commits, self.head = {}, None
        self.requests, self.bytes_sent = [], 0
        self.outage = None  # a status, or "hang up"
        self.gated = self.ignores_ranges = False
        self.refused_files = set()
        self.first_answer = None  # to each request that is new: a status with its headers, or "cut"
        self.seen = set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, folder):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def stand_in(self, monkeypatch, home):
        """Be this process's hub, with an empty cache under `home` and no token."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_retry, "WAITS", (0, 0))
        monkeypatch.delenv("HF_TOKEN", raising=False)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        listing = re.fullmatch(rf"/api/models/{REPO}/revision/(.+)", path)
        download = re.fullmatch(rf"/{REPO}/resolve/([^/]+)/(.+)", path)
        if hub.outage:
            return hub.outage == "hang up" or self.reply(hub.outage)
        request = self.command, self.path, self.headers.get("Range")
        self.is_first = hub.first_answer and request not in hub.seen
        hub.seen.add(request)
        if self.is_first and hub.first_answer != "cut":
            return self.reply(*hub.first_answer)
        if token == "fine-grained":
            return self.reply(403, {"X-Error-Message": "Please enable access to public gated repositories"})
        if token == "expired":
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if not (listing or download):
            return self.reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        commit = (listing or download)[1].replace("main", hub.head)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.reply(200, body=json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())
        if hub.gated and token != "accepted":
            return self.reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        if download[2] in hub.refused_files and self.command == "GET":
            return self.reply(400)
        data = files[download[2]]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and not hub.ignores_ranges:
            return self.reply(206, headers, data[int(span[1]) : int(span[2]) + 1])
        return self.reply(200, headers, data)

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.server.first_answer == "cut" and self.is_first:
            body = body[: len(body) // 2]
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass
