"""Keeps web pages away from a server that has no key.

A browser lets any page POST to any address, and names the page in `Origin`. A page can also point its own host name
at 127.0.0.1 and then read the answers (DNS rebinding), which shows in `Host`.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from quantserve.api.errors import ApiError

# What containers call the machine that they run on. Nobody can register these.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class OriginCheck:
    def __init__(self, allowed_origins: Sequence[str], host: str) -> None:
        self._origins = allowed_origins
        self._hosts = {host.lower(), *_CONTAINER_HOSTS, *map(_host_of, allowed_origins)} - {""}

    def __call__(self, headers: Headers, *, on_loopback: bool) -> None:
        """A server on another address has names that we cannot know, so only its `Origin` is checked."""
        if "*" in self._origins:
            return
        origin, host = headers.get("origin"), headers.get("host")
        if origin is not None and origin not in self._origins and not is_loopback(_host_of(origin)):
            raise _refusal(f"the web page at {origin!r:.200}")
        if on_loopback and host is not None:
            name = _host_of(f"//{host}")
            if name not in self._hosts and not is_loopback(name) and name not in ("0.0.0.0", "::"):
                raise _refusal(f"requests for the host {host!r:.200}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _refusal(whom: str) -> ApiError:
    message = f"This server has no key, so it refuses {whom}. Start it with --api-key, or with --allowed-origins."
    return ApiError(403, message, code="foreign_origin")
