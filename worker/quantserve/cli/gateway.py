"""`quantserve gateway`."""

import asyncio
import gc
import signal

import uvloop

from quantserve.api.logs import configure_logging
from quantserve.api.options import ServerOptions
from quantserve.cli.flags import with_options
from quantserve.gateway.cluster import ClusterDiscovery
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.service import Gateway
from quantserve.kube import Kube


@with_options
def gateway(server_options: ServerOptions, options: GatewayOptions) -> None:
    """Route HTTP and gRPC to the QuantModels of a cluster. The Helm chart runs this."""
    configure_logging(server_options.log_format)
    gc.freeze()  # or full collections would pause every stream to walk the imports
    uvloop.run(_run(server_options, options))


async def _run(server_options: ServerOptions, options: GatewayOptions) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    api = Kube()
    try:
        discovery = ClusterDiscovery(api, options.namespace, options.worker_key_secret)
        await Gateway(discovery, server_options, options).run(stop)
    finally:
        await api.close()
