"""`quantserve keys`."""

import asyncio
from dataclasses import dataclass

from quantserve.api.logs import configure_logging
from quantserve.cli.flags import with_options
from quantserve.errors import QuantServeError
from quantserve.gateway.key_secrets import ensure_client_keys, ensure_worker_key
from quantserve.kube import API_FAILURES, Kube
from quantserve.settings import option


@dataclass(frozen=True)
class KeysOptions:
    namespace: str = option("quantserve", "The release's namespace.")
    worker_key_secret: str | None = option(None, "The Secret that must hold a worker key.")
    client_keys_secret: str | None = option(None, "The Secret that must hold a key for each --entry.")
    entry: tuple[str, ...] = option((), "A client key, as NAME or NAME.NAMESPACE[.NAMESPACE]; may repeat.")
    gateway_service: str = option("quantserve-gateway", "While this Service is absent or new, no key is revoked.")


@with_options
def keys(options: KeysOptions) -> None:
    """Make the keys that a release lacks, and revoke those that have left its values. The Helm chart runs this."""
    configure_logging("text")
    asyncio.run(_run(options))


async def _run(options: KeysOptions) -> None:
    kube = Kube()
    try:
        if name := options.worker_key_secret:
            await ensure_worker_key(kube, options.namespace, name)
        if name := options.client_keys_secret:
            await ensure_client_keys(kube, options.namespace, name, options.entry, options.gateway_service)
    except API_FAILURES as error:
        raise QuantServeError(f"Cannot write the keys in {options.namespace}: {str(error) or 'no answer'}") from None
    finally:
        await kube.close()
