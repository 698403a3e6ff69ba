"""How long /health and another client's stream stall while the heaviest requests are answered; print JSON lines.

    python -m benchmarks.stalls [CASE ...] [--FLAG=VALUE ...]

It starts `quantserve serve` and a gateway, and sends each case to both. The model has SmolLM2's vocabulary, a context
of 32,768 tokens and two tiny random layers, so that what stalls a stream is the serving path and not the matmuls.
The cases with an image go to a tiny Qwen2.5-VL.
"""

import base64
import contextlib
import gc
import http.client
import io
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import uvloop
from PIL import Image

from benchmarks.gateway import run_gateway
from quantserve.bench.serving import HOST, free_ports, is_healthy
from quantserve_proto import inference_pb2 as pb
from tests.support.serve_process import serve_process

MODEL = "instant"
CONTEXT = 32768
MIB = 1 << 20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": MODEL, "temperature": 0}  # drawing for many rows would lengthen the step itself
LOGPROBS = {"messages": HELLO, "n": 64, "max_tokens": 512, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
EACH_PROMPT = {"n": 1, "max_tokens": 32, "ignore_eos": True, "logprobs": 20}


def properties(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{n}": {"type": "string", "maxLength": 9 + n} for n in range(count)}}


def schema(value: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"messages": HELLO, "max_tokens": 32, "structured_outputs": {"json": value}, **more}


def tools(count: int) -> list[dict[str, Any]]:
    return [{"name": f"f{n}", "input_schema": {"properties": {f"p{n}": {"type": "integer"}}}} for n in range(count)]


def largest_image(mode: str) -> list[dict[str, Any]]:
    """Just under 50 million pixels, in a file of 17 to 20 MB."""
    picture = Image.new(mode, (7070, 7070))
    picture.paste(Image.frombytes("RGB", (7070, 800), random.Random(0).randbytes(3 * 7070 * 800)))
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


# By name: the route, or a gRPC method; the body; and the status that it must get.
CASES: dict[str, Callable[[], tuple[str, Any, int]]] = {
    "idle": lambda: (COMPLETIONS, {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True}, 200),
    "most values": lambda: (CHAT, {"messages": HELLO, "max_tokens": 1, "metadata": [0.5] * (2**21 - 99)}, 200),
    "longest text": lambda: (CHAT, {"messages": [{"role": "user", "content": "<é " * (8 * MIB - 99)}]}, 400),
    "longest prompt": lambda: (COMPLETIONS, {"prompt": "<é " * (8 * MIB - 99)}, 400),
    "widest prompt": lambda: (COMPLETIONS, {"prompt": "a " * (16 * MIB - 99) + "😀"}, 400),  # 128 MiB as a str
    "longest templated text": lambda: (CHAT, {"messages": [{"role": "user", "content": "<a " * (2 * MIB // 3)}]}, 400),
    "most messages": lambda: ("/v1/responses", {"input": HELLO * 16384}, 400),
    "most token ids": lambda: (COMPLETIONS, {"prompt": [7] * (2**21 - 99)}, 400),
    "tokenize": lambda: ("/tokenize", {"prompt": "a " * (2**18 - 99)}, 200),
    "detokenize": lambda: ("/detokenize", {"tokens": [700] * 2**18}, 200),
    "grpc messages": lambda: ("Generate", pb.GenerateRequest(model=MODEL).SerializeToString() + b"\x1a\0" * 2**22, 400),
    "grpc prompt": lambda: (
        "Generate",
        pb.GenerateRequest(model=MODEL, prompt="a " * (16 * MIB - 99)).SerializeToString(),
        400,
    ),
    "largest schema": lambda: (CHAT, schema(properties(4000)), 200),
    "largest enum": lambda: (CHAT, schema({"enum": [f"word {n * 7919}" for n in range(28_000)]}), 200),
    "schema for most choices": lambda: (CHAT, schema(properties(100), n=256, max_tokens=8), 200),
    "slow regex": lambda: (CHAT, {"messages": HELLO, "max_tokens": 40, "guided_regex": "(.{0,1000}a){1000}"}, 200),
    "many tools": lambda: (
        "/v1/messages",
        {"messages": HELLO, "max_tokens": 32, "tools": tools(256), "tool_choice": {"type": "any"}},
        200,
    ),
    "logprobs": lambda: (CHAT, LOGPROBS, 200),
    "logprobs streamed": lambda: (CHAT, LOGPROBS | {"stream": True}, 200),
    "echo": lambda: (COMPLETIONS, {"prompt": [700] * 8000, "echo": True, "logprobs": 20, "max_tokens": 1}, 200),
    "most prompts": lambda: (COMPLETIONS, {"prompt": [[702, n] for n in range(256)], **EACH_PROMPT}, 200),
    "most choices": lambda: (COMPLETIONS, {"prompt": [701] * 8000, "n": 256, "max_tokens": 4}, 200),
    "largest image": lambda: (CHAT, {"messages": largest_image("RGB"), "max_tokens": 1}, 200),
    "transparent image": lambda: (CHAT, {"messages": largest_image("RGBA"), "max_tokens": 1}, 200),
}


def save_model(folder: Path) -> None:
    # Here, so that the other processes of this program do not import torch.
    import transformers

    from tests.support.checkpoints import random_llama, write_checkpoint
    from tests.support.published import SMOL

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, "num_hidden_layers": 2}
    write_checkpoint(folder, random_llama(**sizes, eos_token_id=tokenizer.eos_token_id))


def save_seeing_model(folder: Path) -> None:
    from tokenizers import Tokenizer

    from tests.support import seeing_models
    from tests.support.tokenizers import TEMPLATES, save_tokenizer

    sizes = {"vocab_size": save_tokenizer(folder, TEMPLATES["hermes"]), "max_position_embeddings": CONTEXT}
    image_token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|image_pad|>")
    seeing_models.save_seeing_model(folder, "qwen2_5_vl", image_token=image_token, **sizes)


def post(port: int, path: str, body: bytes) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(HOST, port, timeout=600)
    connection.request("POST", path, body)
    return connection.getresponse()


def watch(port: int, parent: Connection) -> None:
    """The other clients, in a process of their own. They report their longest waits when the parent asks."""
    longest = {"health_ms": 0.0, "stream_ms": 0.0}
    streaming = threading.Event()

    def note(name: str, since: float) -> float:
        now = time.monotonic()
        longest[name] = max(longest[name], round(1000 * (now - since)))
        return now

    def probe() -> None:
        connection = http.client.HTTPConnection(HOST, port)
        while True:
            began = time.monotonic()
            connection.request("GET", "/health")
            connection.getresponse().read()
            note("health_ms", began)
            time.sleep(0.01)

    def stream() -> None:
        body = {"model": MODEL, "prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        while True:
            latest = None  # the wait for a first token is not a stall of a stream
            for line in post(port, COMPLETIONS, json.dumps(body).encode()):
                if line.startswith(b"data: {"):
                    latest = note("stream_ms", latest or time.monotonic())
                    streaming.set()

    for client in (probe, stream):
        threading.Thread(target=client, daemon=True).start()
    streaming.wait()
    parent.send("ready")
    parent.recv()
    parent.send(longest)


def send(ports: tuple[int, int], route: str, body: bytes) -> int:
    if route.startswith("/"):
        reply = post(ports[0], route, body)
        while reply.read(MIB):
            pass
        return reply.status
    with grpc.insecure_channel(f"{HOST}:{ports[1]}") as channel:
        try:
            list(channel.unary_stream(f"/quantserve.v1.Inference/{route}")(body))
        except grpc.RpcError as error:
            return 400 if error.code() == grpc.StatusCode.INVALID_ARGUMENT else 500
    return 200


def measure(ports: tuple[int, int], case: str) -> dict[str, float]:
    route, body, expected = CASES[case]()
    if isinstance(body, dict):
        body = (GREEDY if "n" in body else {"model": MODEL}) | body
        body = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    ours, theirs = multiprocessing.Pipe()
    watcher = multiprocessing.Process(target=watch, args=(ports[0], theirs), daemon=True)
    watcher.start()
    ours.recv()
    began = time.monotonic()
    status = send(ports, route, body)
    seconds = round(time.monotonic() - began, 1)
    time.sleep(0.3)  # freeing what it held may stall too
    ours.send("report")
    longest = ours.recv()
    watcher.join()
    assert status == expected, f"{case} got a {status}"
    return {"seconds": seconds, **longest}


def gateway(*ports: int) -> None:
    gc.freeze()  # as `quantserve gateway` does
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(run_gateway(*ports))


def run_cases(save: Callable[[Path], None], cases: list[str], more_flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        flags = ["--served-model-name", MODEL, "--no-verify", "--kv-cache-memory-bytes", "256Mi", *more_flags]
        with serve_process(folder, *flags, env=os.environ | {"OMP_NUM_THREADS": "1"}) as replica:
            direct = int(replica.url.rpartition(":")[2]), int(replica.target.rpartition(":")[2])
            port, grpc_port, internal_port = free_ports(3)
            front = multiprocessing.Process(target=gateway, args=(port, internal_port, direct[1], grpc_port))
            front.start()
            try:
                while not is_healthy(port):
                    assert front.is_alive()
                    time.sleep(0.1)
                for case in cases:
                    found = {"server": measure(direct, case), "gateway": measure((port, grpc_port), case)}
                    print(json.dumps({"case": case, **found}), flush=True)
            finally:
                os.kill(front.pid, signal.SIGINT)
                front.join()


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    given_flags = [word for word in sys.argv[1:] if word.startswith("--")]
    chosen = [word for word in sys.argv[1:] if word not in given_flags] or list(CASES)
    for saver, named in groupby(chosen, lambda case: save_seeing_model if "image" in case else save_model):
        run_cases(saver, list(named), given_flags)
