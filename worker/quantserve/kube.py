"""A small asynchronous client of the Kubernetes API that speaks plain JSON, for the operator and the gateway."""

from __future__ import annotations

import json
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from kubernetes import config
from kubernetes.client import Configuration

from quantserve.errors import QuantServeError

Object = dict[str, Any]

_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=5)


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}" + (f"/{name}" if name else "")


MODELS = Kind("quantserve.dev/v1alpha1", "quantmodels")
PODS = Kind("v1", "pods")


class ApiError(QuantServeError):
    """The API server refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# Everything that a call can raise when the API server is away or unwilling.
API_FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)


class Kube:
    """Connects as the pod's ServiceAccount, or else by the kubeconfig. Make it inside a running event loop."""

    def __init__(self) -> None:
        self._config = _load_configuration()
        tls = ssl.create_default_context(cafile=self._config.ssl_ca_cert)
        if self._config.cert_file:
            tls.load_cert_chain(self._config.cert_file, self._config.key_file)
        if not self._config.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls, limit=0), timeout=_TIMEOUT)

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self, method: str, path: str, content_type: str = "application/json", **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body is still unread. `options` are aiohttp's."""
        # Asked for each time, because tokens are rotated.
        headers = {auth["key"]: auth["value"] for auth in self._config.auth_settings().values()}
        headers["Content-Type"] = content_type
        async with self._session.request(method, self._config.host + path, headers=headers, **options) as response:
            if not response.ok:
                text = await response.text()
                is_status = response.content_type == "application/json"
                raise ApiError(response.status, json.loads(text).get("message", text) if is_status else text)
            yield response

    async def call(self, method: str, path: str, body: Object | None = None, **options: Any) -> Object:
        async with self.open(method, path, data=body and json.dumps(body), **options) as response:
            return json.loads(await response.read())

    async def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        return await self._unless(404, "GET", kind.path(namespace, name))

    async def select(self, kind: Kind, namespace: str | None = None, labels: str = "") -> list[Object]:
        return (await self.call("GET", kind.path(namespace), params={"labelSelector": labels}))["items"]

    async def create(self, kind: Kind, body: Object) -> None:
        """Does nothing if the object exists."""
        await self._unless(409, "POST", kind.path(body["metadata"]["namespace"]), body)

    async def patch(self, kind: Kind, namespace: str, name: str, changes: Object) -> None:
        await self.call("PATCH", kind.path(namespace, name), changes, content_type="application/merge-patch+json")

    async def delete(self, kind: Kind, namespace: str, name: str, grace_seconds: int | None = None) -> None:
        """Does nothing if the object is gone."""
        await self._unless(404, "DELETE", kind.path(namespace, name), {"gracePeriodSeconds": grace_seconds})

    async def _unless(self, status: int, method: str, path: str, body: Object | None = None) -> Object | None:
        try:
            return await self.call(method, path, body)
        except ApiError as error:
            if error.status != status:
                raise
            return None


def _load_configuration() -> Configuration:
    configuration = Configuration()
    load = config.load_incluster_config if "KUBERNETES_SERVICE_HOST" in os.environ else config.load_kube_config
    try:
        load(client_configuration=configuration)
    except config.ConfigException as error:
        raise QuantServeError(f"Found no Kubernetes cluster ({error}). Run this in a pod, or set KUBECONFIG.") from None
    return configuration
