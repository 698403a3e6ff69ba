"""Requests to an object store, through obstore."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import certifi
import obstore
from obstore.store import AzureStore, GCSStore, S3Store

from quantserve.checkpoint.sources.address import AZURE_ACCOUNT, Address, variable
from quantserve.checkpoint.sources.store_errors import changed, explained, misconfigured

RETRIES = 8

_STORES = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_OTHER_SETTINGS = {"s3": ("AWS_REGION",), "gs": (), "az": (AZURE_ACCOUNT,)}
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", re.ASCII)


class StoredObject(NamedTuple):
    name: str  # below the address
    size: int
    etag: str


class StoreClient:
    def __init__(self, address: Address, *, patient: bool = True) -> None:
        self._address = address
        _check_variables(address)
        with explained(address, connecting=True):
            self._store: Any = _STORES[address.scheme](
                address.bucket,
                prefix=address.prefix or None,
                config=_settings(address),
                client_options=_client_options(address, patient),
                retry_config={"max_retries": RETRIES if patient else 0},
            )

    def objects(self, *, recursive: bool) -> Iterator[StoredObject]:
        with explained(self._address):
            pages: Iterable[Any]
            if recursive:
                pages = obstore.list(self._store, chunk_size=1000)
            else:
                pages = [obstore.list_with_delimiter(self._store)["objects"]]
            for page in pages:
                for found in page:
                    if found["path"]:  # consoles keep an empty object for the folder itself
                        yield StoredObject(found["path"], found["size"], found["e_tag"] or "")

    def read(self, stored: StoredObject, start: int, stop: int) -> memoryview:
        """Bytes of the object that was listed, and never of one that has replaced it."""
        with explained(self._address, stored.name):
            reply = obstore.get(self._store, stored.name, options={"range": (start, stop), "if_match": stored.etag})
            # Some servers ignore If-Match, and Azure lists ETags without their quotes.
            is_same = (reply.meta["e_tag"] or "").strip('"') == stored.etag.strip('"')
            if not is_same or reply.meta["size"] != stored.size:
                raise changed(self._address, stored.name)
            return memoryview(reply.bytes())


def _check_variables(address: Address) -> None:
    if address.endpoint and not _ENDPOINT.fullmatch(address.endpoint):
        name = next(filter(variable, address.service.endpoints))
        raise misconfigured(address, f"Write {name} as https://HOST:PORT, with no user or query.")
    for name in address.service.credentials:
        if name != "GOOGLE_SERVICE_ACCOUNT_KEY" and not variable(name).isprintable():  # that one is JSON
            raise misconfigured(address, f"{name} has a line break or a control character inside it. Remove that.")


def _client_options(address: Address, patient: bool) -> Any:
    options: dict[str, Any] = {"allow_http": address.endpoint.startswith("http://")}
    # On a slow line a request may take long. Only one that stalls is tried again.
    options |= {"timeout": "1h", "read_timeout": "30s"} if patient else {"timeout": "3s"}
    if not variable("SSL_CERT_FILE"):  # a slim image has no CAs of its own, and without any obstore does not start
        options["root_certificate"] = certifi.contents()
    return options


def _settings(address: Address) -> Any:
    """obstore takes variables as they are, and a line break in one would spoil every signature."""
    service = address.service
    names = (*service.credentials, *_OTHER_SETTINGS[address.scheme])
    settings = {name: variable(name) for name in names} | {service.endpoints[0]: address.endpoint}
    return {name.lower(): value for name, value in settings.items() if value}
