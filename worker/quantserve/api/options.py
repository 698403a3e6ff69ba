"""The flags of the HTTP and gRPC front, and of a replica's text handling. Cheap to import."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantserve.errors import OptionError
from quantserve.options import TextOptions
from quantserve.settings import flag_name, option, parse_size

MIB = 1 << 20
_GRPC_PORT = 8001
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:\[\]-]*", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# The names that `text.tools` knows, which is not cheap to import.
TOOL_PARSERS = (
    *("deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "granite", "granite4", "hermes", "kimi_k2"),
    *("llama3_json", "llama4_json", "minimax_m2", "mistral", "nemotron_json", "openai", "phi4_mini_json"),
    *("qwen3_coder", "qwen3_xml"),
)
REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "granite", "kimi_k2", "minimax_m2"),
    *("minimax_m2_append_think", "mistral", "nano_v3", "nemotron_v3", "openai_gptoss", "qwen3", "super_v3"),
)


def _parse_origins(values: Sequence[str]) -> tuple[str, ...]:
    """Origins as a browser spells them. Each value is one origin or, as in vLLM, a JSON list of them."""
    origins = []
    for value in values:
        try:
            listed = json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError:
            raise ValueError('must be origins, or a JSON list such as ["https://chat.example.com"]') from None
        for entry in listed:
            origin = str(entry).strip().lower()
            if not _ORIGIN.fullmatch(origin):
                origin = origin.removesuffix("/")
            if not _ORIGIN.fullmatch(origin):
                raise ValueError("must be * or origins such as https://chat.example.com, with no path")
            scheme = origin.partition(":")[0]
            origins.append(origin.removesuffix(_DEFAULT_PORTS.get(scheme, "")))
    return tuple(origins)


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The HTTP port.", minimum=0, maximum=65535)
    grpc_port: int = option(_GRPC_PORT, "The gRPC port; 8002 if --port is 8001.", minimum=0, maximum=65535)
    api_key: tuple[str, ...] = option((), "A key that clients must send; may repeat. Default: $QUANTSERVE_API_KEY.")
    allowed_origins: tuple[str, ...] = option(
        (), "A web page's origin that may call this server, or *; may repeat.", parse=_parse_origins
    )
    ssl_certfile: str | None = option(None, "A PEM certificate chain: serve HTTP and gRPC over TLS.")
    ssl_keyfile: str | None = option(None, "The certificate's PEM private key.")
    max_body_bytes: int = option(32 * MIB, "The largest request.", minimum=1, parse=parse_size)
    max_json_depth: int = option(64, "The deepest nesting of JSON in a request.", minimum=8, maximum=127)
    max_n: int = option(256, "The most answers to one request: n times the number of prompts.", minimum=1)
    max_schema_bytes: int = option(
        MIB // 2, "The most JSON schema in one request, tools included.", minimum=1, parse=parse_size
    )
    log_format: str = option("text", "How to write logs.", choices=("text", "json"))

    def __post_init__(self) -> None:
        # An unset shell variable must not mean every address, or no TLS.
        for name in ("host", "ssl_certfile", "ssl_keyfile"):
            if getattr(self, name) == "":
                raise OptionError(f"{flag_name(name)} is empty. Give a value, or leave the flag out.")
        if self.port == self.grpc_port == _GRPC_PORT:  # a usual choice for a second vLLM, which has no gRPC
            object.__setattr__(self, "grpc_port", _GRPC_PORT + 1)
        if self.port and self.port == self.grpc_port:
            raise OptionError(f"--port and --grpc-port are both {self.port}. Change one.")

    def read_certificate(self) -> tuple[bytes, bytes] | None:
        """The private key and the chain."""
        chain, key = self.ssl_certfile, self.ssl_keyfile
        if not chain and not key:
            return None
        if not chain or not key:
            raise OptionError("TLS needs both --ssl-certfile and --ssl-keyfile.")
        self.tls_context()
        try:
            return Path(key).read_bytes(), Path(chain).read_bytes()
        except OSError as error:
            raise self._bad_certificate(error) from None

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile or "", self.ssl_keyfile, password="")
        except OSError as error:
            raise self._bad_certificate(error) from None
        return context

    def _bad_certificate(self, error: OSError) -> OptionError:
        remedy = "They must be a PEM certificate and its unencrypted key."
        return OptionError(f"Cannot use {self.ssl_certfile} and {self.ssl_keyfile} for TLS: {error}. {remedy}")


@dataclass(frozen=True)
class ChatOptions(TextOptions):
    tool_call_parser: str = option("auto", "How the model writes tool calls.", choices=("auto", *TOOL_PARSERS))
    enable_auto_tool_choice: bool = option(True, "Let the model decide whether to call a tool.")
    reasoning_parser: str = option(
        "auto", "How the model marks its reasoning.", choices=("auto", "none", *REASONING_PARSERS)
    )
    allowed_media_domains: tuple[str, ...] = option((), "A host that images may be fetched from; may repeat.")
    max_images: int = option(16, "The most images in one request.", minimum=0)
    max_image_bytes: int = option(20 * MIB, "The largest image file.", minimum=1, parse=parse_size)
    max_image_pixels: int = option(50_000_000, "The most pixels in an image, before it is scaled down.", minimum=1)
    max_total_image_bytes: int = option(
        512 * MIB, "The most bytes of image files in all requests together.", minimum=1, parse=parse_size
    )
    max_total_pixel_bytes: int = option(
        1024 * MIB, "The most bytes of decoded images in all requests together.", minimum=1, parse=parse_size
    )
    max_queued_requests: int = option(1024, "The most answers that may wait for their turn.", minimum=1)
