"""The real server and LocalBackend over an engine that says what a test tells it to."""

import contextlib
import json
import threading
import time
from types import SimpleNamespace

import grpc
import httpx

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.api.server import Server
from quantserve.api.thread import ServerThread
from quantserve.engine.messages import EngineStats, Logprobs, Output
from quantserve.models.vision.images import ImageSpec
from quantserve.models.vision.qwen.images import PixelRangeSpec
from quantserve.replica.backend.local import LocalBackend
from quantserve.replica.variants import Variant, Variants
from quantserve.text.generation import load_generation_defaults
from quantserve.text.grammar_cache import GrammarCache
from quantserve.text.template import load_chat_template
from quantserve.text.tokenizer import load_tokenizer
from tests.support.tokenizers import END

HELLO = [{"role": "user", "content": "Hello"}]
PLACEHOLDER = 3
VISION = SimpleNamespace(
    images=ImageSpec(
        token_id=PLACEHOLDER,
        patch_size=14,
        merge_size=2,
        sizing=PixelRangeSpec(min_pixels=28 * 28, max_pixels=28 * 28 * 64),
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
        resample=3,
    )
)


class ScriptedEngine:
    """Answers every request with `script`: token ids, or an error to fail with. Past its end, a request waits."""

    max_model_len, vocab_size, failure = 4096, 400, None

    def __init__(self, tokenizer, grammars):
        self.grammars = grammars
        self.stats = EngineStats(block_size=16, total_blocks=64)
        self.script, self.requests, self.held = [], [], set()
        self.respond = None  # if set, it gives the text to say from the prompt's
        self._tokenizer = tokenizer

    def say(self, text, end=END):
        self.script = self._tokenizer.encode(text + end, add_special_tokens=False)

    def submit(self, request, outbox):
        if self.respond:
            self.say(self.respond(self._tokenizer.decode(request.prompt, skip_special_tokens=False)))
        self.requests.append(request)
        self.held.add(request.id)
        threading.Thread(target=self._answer, args=(request, outbox, list(self.script)), daemon=True).start()

    def cancel(self, request_id):
        self.held.discard(request_id)

    def _answer(self, request, outbox, script):
        sampling = request.sampling
        for count, token in enumerate(script[len(request.resumed) :], len(request.resumed) + 1):
            if request.id not in self.held:
                return
            if isinstance(token, Exception):
                output = Output(request.id, error=token)
            else:
                ending = "stop" if token in sampling.stop_token_ids else None
                ending = ending or ("length" if count == sampling.max_tokens else None)
                most = sampling.logprobs
                logprobs = None if most is None else [Logprobs(-0.5, (token,)[:most], (-0.5,)[:most])]
                output = Output(request.id, [token], logprobs=logprobs, finish_reason=ending)
            if output.error or output.finish_reason:
                self.held.discard(request.id)
            outbox([output])
            time.sleep(0.0002)


def scripted_replica(folder, vision=None, fingerprint="scripted", chat=None, unserved_tower=None):
    chat = chat or ChatOptions()
    tokenizer = load_tokenizer(folder)
    template = load_chat_template(folder, tokenizer, chat.chat_template)
    generation = load_generation_defaults(folder, tokenizer, chat)
    grammars = GrammarCache(tokenizer, ScriptedEngine.vocab_size)
    model = SimpleNamespace(unserved_tower=unserved_tower)
    plan = SimpleNamespace(vision=vision, model=model, options=None, adapters={}, default_adapter=None, task="generate")
    return SimpleNamespace(
        engine=ScriptedEngine(tokenizer, grammars),
        grammars=grammars,
        variants=Variants(plan, Variant(adapter=None, fingerprint=fingerprint, template=template), {}),
        tokenizer=tokenizer,
        template=template,
        generation=generation,
        plan=plan,
        pooling_prompts=None,
    )


@contextlib.contextmanager
def scripted_server(
    folder, chat=None, vision=None, max_model_len=ScriptedEngine.max_model_len, unserved_tower=None, **options
):
    chat = chat or ChatOptions()
    replica = scripted_replica(folder, vision, chat=chat, unserved_tower=unserved_tower)
    replica.engine.max_model_len = max_model_len
    server = Server(ServerOptions(port=0, grpc_port=0, **options))
    with ServerThread(server) as thread:
        thread.serve(LocalBackend(replica, ["tiny", "org/alias"], chat, server.registry))
        url, target = f"http://127.0.0.1:{server.http_port}", f"127.0.0.1:{server.grpc_port}"
        with httpx.Client(base_url=url, timeout=30, verify=False) as http, grpc.insecure_channel(target) as channel:
            yield SimpleNamespace(
                engine=replica.engine,
                tokenizer=replica.tokenizer,
                server=server,
                thread=thread,
                url=url,
                target=target,
                http=http,
                channel=channel,
            )


def events_of(response):
    """A finished stream's JSON events, and whether it ended with [DONE]."""
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"], data[-1] == "[DONE]"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
