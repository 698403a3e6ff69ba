"""`quantserve serve`."""

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import ServeOptions
from quantserve.errors import OptionError
from quantserve.options import EngineOptions


@with_options
def serve(options: EngineOptions, serve: ServeOptions, server: ServerOptions, chat: ChatOptions) -> None:
    """Check, load and verify a model, then serve it over the OpenAI API and gRPC."""
    from quantserve.replica.lifecycle import run_pod

    names = serve.served_model_name or (options.model,)
    if taken := options.adapter_sources.keys() & set(names):
        raise OptionError(f"--lora-modules names an adapter {min(taken)}, as the model is named. Choose another name.")
    run_pod(options, server, chat, names, serve.drain_seconds)
