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
_PAGE_ITEMS = 500
_LARGEST_OBJECT_BYTES = 4 << 20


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

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason  # the Status's, such as AlreadyExists or Conflict, which share a code

    @classmethod
    def of(cls, status: int, body: Object) -> ApiError:
        return cls(status, body.get("message", ""), body.get("reason", ""))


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
                raise ApiError.of(response.status, json.loads(text) if is_status else {"message": text})
            yield response

    async def call(self, method: str, path: str, body: Object | None = None, **options: Any) -> Object:
        async with self.open(method, path, data=body and json.dumps(body), **options) as response:
            return json.loads(await response.read())

    async def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        return await self._unless("NotFound", "GET", kind.path(namespace, name))

    async def select(self, kind: Kind, namespace: str | None = None, labels: str = "") -> list[Object]:
        return [item async for page in self.pages(kind, namespace, {"labelSelector": labels}) for item in page["items"]]

    async def pages(self, kind: Kind, namespace: str | None, query: dict[str, str]) -> AsyncIterator[Object]:
        """One consistent list, a page at a time."""
        params = query | {"limit": str(_PAGE_ITEMS)}
        while True:
            page = await self.call("GET", kind.path(namespace), params=params)
            yield page
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def watch(
        self, kind: Kind, namespace: str | None, query: dict[str, str], version: str, seconds: int
    ) -> AsyncIterator[tuple[str, Object]]:
        """Each event's type and object after `version`, for so many `seconds`."""
        params = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version, "timeoutSeconds": seconds}
        # The server ends a live watch on time, so one that runs over is dead.
        timeout = aiohttp.ClientTimeout(total=1.25 * seconds, connect=5)
        options: dict[str, Any] = {"params": query | params, "timeout": timeout, "read_bufsize": _LARGEST_OBJECT_BYTES}
        async with self.open("GET", kind.path(namespace), **options) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError.of(event["object"].get("code", 500), event["object"])
                yield event["type"], event["object"]

    async def create(self, kind: Kind, body: Object) -> None:
        """Does nothing if the object exists. An unknown field is an error."""
        path = kind.path(body["metadata"]["namespace"])
        await self._unless("AlreadyExists", "POST", path, body, params={"fieldValidation": "Strict"})

    async def apply(self, kind: Kind, body: Object, manager: str) -> None:
        """Server-side apply: creates the object, or makes its fields those of `body`."""
        path = kind.path(body["metadata"]["namespace"], body["metadata"]["name"])
        params = {"fieldManager": manager, "force": "true"}
        await self.call("PATCH", path, body, content_type="application/apply-patch+yaml", params=params)

    async def patch(self, kind: Kind, namespace: str, name: str, changes: Object) -> None:
        """Does nothing if the object is gone."""
        path = kind.path(namespace, name)
        await self._unless("NotFound", "PATCH", path, changes, content_type="application/merge-patch+json")

    async def delete(self, kind: Kind, namespace: str, name: str, grace_seconds: int | None = None) -> None:
        """Does nothing if the object is gone."""
        await self._unless("NotFound", "DELETE", kind.path(namespace, name), {"gracePeriodSeconds": grace_seconds})

    async def _unless(
        self, reason: str, method: str, path: str, body: Object | None = None, **options: Any
    ) -> Object | None:
        try:
            return await self.call(method, path, body, **options)
        except ApiError as error:
            if error.reason != reason:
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
