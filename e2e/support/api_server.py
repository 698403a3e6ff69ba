"""A real API server on loopback, with no nodes or controllers. etcd and kube-apiserver must be on PATH."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CHART = Path(__file__).parents[2] / "charts/quantserve"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def api_server():
    """Yields the path of an admin's kubeconfig, once the QuantModel CRD is served."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("w"))

        def start(program, flags):
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        etcd, port, token = f"http://127.0.0.1:{_free_port()}", _free_port(), secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, stderr=log)
        start(
            "etcd",
            {
                "data-dir": folder / "etcd",
                "unsafe-no-fsync": "true",
                "listen-client-urls": etcd,
                "advertise-client-urls": etcd,
                "listen-peer-urls": f"http://127.0.0.1:{_free_port()}",
            },
        )
        start(
            "kube-apiserver",
            {
                "etcd-servers": etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": port,
                "cert-dir": folder,
                "token-auth-file": folder / "tokens",
                "authorization-mode": "RBAC",
                "service-account-issuer": "test",
                "service-account-key-file": folder / "key",
                "service-account-signing-key-file": folder / "key",
                "disable-admission-plugins": "ServiceAccount",
            },
        )
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        }
        (folder / "config").write_text(json.dumps(config))
        kubectl = ["kubectl", f"--kubeconfig={folder / 'config'}", f"--cache-dir={folder / 'cache'}"]
        deadline = time.monotonic() + 120
        while subprocess.run([*kubectl, "get", "--raw=/readyz"], capture_output=True).returncode:
            assert time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
            time.sleep(0.5)
        crd = subprocess.check_output(["helm", "template", CHART, "--set=image.registry=x", "-s=templates/crd.yaml"])
        subprocess.run([*kubectl, "create", "-f", "-"], input=crd, check=True, stdout=log)
        subprocess.run([*kubectl, "wait", "crd", "--all", "--for=condition=Established"], check=True, stdout=log)
        yield folder / "config"
