"""An admission webhook that does what a mesh's injector does: it puts a proxy first in each pod that asks for one."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from e2e.support.cluster import LOCAL_IMAGE, kubectl, run, wait_for

LABELS = {"mesh": "on"}
PROXY = {
    "name": "proxy",
    "image": LOCAL_IMAGE,  # which sleeps until it is told to stop
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}


class Injector(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        patch = json.dumps([{"op": "add", "path": "/spec/containers/0", "value": PROXY}]).encode()
        response = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
        review["response"] = response | {"uid": review.pop("request")["uid"]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


@contextmanager
def injecting(folder):
    """The tests share the API server's network, so it finds the webhook on loopback."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    subject = ["-subj", "/CN=mesh", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", certificate, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Injector) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        webhook = {
            "name": "mesh.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "objectSelector": {"matchLabels": LABELS},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}/",
                "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
            },
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        kubectl("create", "-f", "-", input=kind | {"metadata": {"name": "mesh"}, "webhooks": [webhook]})
        try:
            wait_for("the API server to call the webhook", _injects)
            yield
        finally:
            kubectl("delete", "mutatingwebhookconfiguration", "mesh")
            server.shutdown()


def _injects():
    probe = ["run", "probe", "--image=none", "--labels=mesh=on", "--dry-run=server", "-o", "json"]
    return '"proxy"' in kubectl(*probe, namespace="default").stdout
