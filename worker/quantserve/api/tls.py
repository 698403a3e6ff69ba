"""The servers' certificate, read again as its files change. Open connections keep the one that they began with."""

from __future__ import annotations

import asyncio
import logging
import ssl
from typing import NoReturn

import grpc

from quantserve.api.options import ServerOptions
from quantserve.errors import OptionError

log = logging.getLogger(__name__)

RELOAD_SECONDS = 2.0


class Certificate:
    def __init__(self, options: ServerOptions, pair: tuple[bytes, bytes]) -> None:
        """`pair` is the private key and the chain."""
        self._options = options
        self._pair = pair
        self._context = options.tls_context()
        self._for_grpc = grpc.ssl_server_certificate_configuration([pair])
        self._fault = ""

    def grpc_credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._for_grpc, lambda: self._for_grpc)

    def http_context(self) -> ssl.SSLContext:
        """It hands each handshake to the latest context. Loading into one in use could leave it half changed."""
        context = self._options.tls_context()
        context.sni_callback = lambda connection, *_: setattr(connection, "context", self._context)
        return context

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            self.reload()

    def reload(self) -> None:
        try:
            pair = self._options.read_certificate()
            if pair is not None and pair != self._pair:
                self._context = self._options.tls_context()
                self._pair = pair
                self._for_grpc = grpc.ssl_server_certificate_configuration([pair])
                log.info("New connections get the new certificate in %s", self._options.ssl_certfile)
            self._fault = ""
        except OptionError as error:  # as while only one of the two files is new
            if str(error) != self._fault:
                log.warning("%s Until then the old certificate stays.", error)
            self._fault = str(error)
