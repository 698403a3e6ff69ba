"""`quantserve serve`."""

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import ServeOptions
from quantserve.options import EngineOptions


@with_options
def serve(options: EngineOptions, serve: ServeOptions, server: ServerOptions, chat: ChatOptions) -> None:
    """Check, load and verify a model, then serve it over the OpenAI API and gRPC."""
    from quantserve.replica.lifecycle import run_pod

    run_pod(options, server, chat, serve.served_model_name or (options.model,), serve.drain_seconds)
