"""A certificate that is renewed while the server runs."""

import ssl
import subprocess

import grpc
import httpx
import pytest

from quantserve.api import tls
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from tests.support.scripted import eventually, scripted_server


def issue(folder):
    folder.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -out tls.crt -keyout tls.key"
    names = ["-subj", f"/CN={folder.name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder


def clients(running, folder):
    """Of both protocols, which trust only the certificate in `folder`."""
    context = ssl.create_default_context(cafile=folder / "tls.crt")
    http = httpx.Client(base_url=running.url.replace("http", "https"), verify=context)
    credentials = grpc.ssl_channel_credentials((folder / "tls.crt").read_bytes())
    return http, grpc.secure_channel(running.target, credentials, [("grpc.use_local_subchannel_pool", 1)])


def are_served(http, channel):
    return http.get("/v1/models").is_success and InferenceStub(channel).ListModels(pb.ListModelsRequest()).models


def test_new_connections_get_a_renewed_certificate_and_open_ones_go_on(text_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tls, "RELOAD_SECONDS", 0.01)
    caplog.set_level("INFO", tls.__name__)
    old, new = issue(tmp_path / "old"), issue(tmp_path / "new")
    chain, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    for file in (chain, key):
        file.write_bytes((old / file.name).read_bytes())
    with scripted_server(text_folder, ssl_certfile=str(chain), ssl_keyfile=str(key)) as running:
        chain.write_bytes((new / "tls.crt").read_bytes())
        eventually(lambda: "the old certificate stays" in caplog.text)
        before = clients(running, old)
        assert are_served(*before)

        key.write_bytes((new / "tls.key").read_bytes())
        eventually(lambda: "get the new certificate" in caplog.text)
        after, late = clients(running, new), clients(running, old)
        assert are_served(*after) and are_served(*before)
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            are_served(*late)
        for client in (*before, *after, *late):
            client.close()
