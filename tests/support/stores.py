"""Real object stores on this machine, and the variables that lead to them.

obstore asks a cloud's metadata service when it has no credentials, so every set of variables here holds some.
"""

import base64
import hmac
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from obstore.store import AzureStore, S3Store

from quantserve.checkpoint.sources import store_client

BUCKET = "models"
PUBLIC_BUCKET = "public"
REGION = "eu-west-3"


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as taken:
        return taken.getsockname()[1]


def use(monkeypatch, variables):
    """Leave this process only these ways to a store."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(store_client, "RETRIES", 0)


def upload(store, folder, prefix):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            store.put(f"{prefix}/{path.relative_to(folder)}", path)


class Server:
    def start(self, command, variables, health):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]} on PATH")
        environment = {"PATH": os.environ["PATH"], **variables}
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(health, trust_env=False).status_code < 500:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"{command[0]} ended with status {self.process.returncode}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Minio(Server):
    def __init__(self, folder, host="127.0.0.1"):
        address = f"{host}:{free_port(host)}"
        self.url = f"http://{address}"
        self.key_id, self.secret = f"id{secrets.token_hex(8)}", secrets.token_hex(16)
        settings = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": self.key_id,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_SITE_REGION": REGION,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",  # or it would look for a newer release
        }
        command = ["minio", "server", "--quiet", "--address", address, str(folder / "data")]
        self.start(command, settings, f"{self.url}/minio/health/cluster")
        try:
            self._make_buckets()
        except BaseException:
            self.__exit__()
            raise

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }

    @property
    def google_variables(self):
        """Google's XML API lists and reads as S3 does, so the public bucket can stand in for one of Google's."""
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        return {
            "GOOGLE_BASE_URL": self.url,
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
            "GOOGLE_SKIP_SIGNATURE": "true",
        }

    def bucket(self, name=BUCKET):
        config = {name.lower(): value for name, value in self.variables.items()}
        config["aws_endpoint_url_s3"] = self.url
        return S3Store(name, config=config, client_options={"allow_http": True})

    def put(self, path, body=""):
        """For what obstore does not write: buckets, policies and odd keys."""
        signing = ["--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{self.key_id}:{self.secret}"]
        request = ["-X", "PUT", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", body]
        subprocess.run(
            ["curl", "-fsS", "--retry", "5", "--noproxy", "*", *signing, *request, f"{self.url}/{path}"], check=True
        )

    def _make_buckets(self):
        self.put(BUCKET)
        self.put(PUBLIC_BUCKET)
        reading = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:ListBucket", "s3:GetObject"],
            "Resource": [f"arn:aws:s3:::{PUBLIC_BUCKET}", f"arn:aws:s3:::{PUBLIC_BUCKET}/*"],
        }
        self.put(f"{PUBLIC_BUCKET}?policy=", json.dumps({"Version": "2012-10-17", "Statement": [reading]}))


class Azurite(Server):
    """Microsoft's emulator of Blob Storage."""

    ACCOUNT = "account"

    def __init__(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/{self.ACCOUNT}"
        self.key = base64.b64encode(secrets.token_bytes(32)).decode()
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", str(folder)]
        command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        self.start(command, {"HOME": str(folder), "AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.key}"}, self.url)

    def variables(self, **credentials):
        assert credentials
        return {"AZURE_STORAGE_ENDPOINT": self.url, "AZURE_STORAGE_ACCOUNT_NAME": self.ACCOUNT, **credentials}

    def sas(self, permissions):
        """An account's shared access signature."""
        fields = {"sp": permissions, "ss": "b", "srt": "sco", "st": "", "se": "2999-01-01T00:00:00Z", "sip": ""}
        fields |= {"spr": "https,http", "sv": "2019-12-12"}
        signed = "\n".join([self.ACCOUNT, *fields.values(), ""])
        fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(self.key), signed.encode(), "sha256")).decode()
        return urlencode({name: value for name, value in fields.items() if value})

    def make_container(self):
        httpx.put(f"{self.url}/{BUCKET}?restype=container&{self.sas('cw')}", trust_env=False).raise_for_status()
        config = {"endpoint": self.url, "account_name": self.ACCOUNT, "account_key": self.key}
        return AzureStore(BUCKET, config=config, client_options={"allow_http": True})
