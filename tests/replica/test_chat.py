"""`Engine.chat` says what the server says, and what transformers says."""

import asyncio
import base64
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer

from quantserve import Engine, QuantServeError
from quantserve.replica.backend import mailbox
from quantserve.replica.backend.images import ImageReader
from tests.support.answers import NO_THINKING
from tests.support.checkpoints import editing_json
from tests.support.fixtures import EXACT
from tests.support.serve_process import serve_process
from tests.support.tiny_models import noise_image, save_tiny_model
from tests.support.tokenizers import END, TEMPLATES, save_tokenizer

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": CITY}}]
SETTINGS = EXACT | {"verify": False, "kv_cache_memory_bytes": "16Mi"}
FLAGS = ["--kernels", "reference", "--dtype", "float32", "--device", "cpu", "--kv-cache-memory-bytes", "16Mi"]
PHOTO_BYTES = 84 * 56 * 3


def photo(width=84):
    file = io.BytesIO()
    noise_image(width, 56).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    vocab_size = save_tokenizer(folder, TEMPLATES["hermes"])
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    save_tiny_model(folder, "qwen2_5_vl", image_token=token("<|image_pad|>"), vocab_size=vocab_size)
    defaults = {"eos_token_id": token(END), "do_sample": True, "temperature": 0.7, "top_k": 5, "max_new_tokens": 40}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"repetition_penalty": 1.3}))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, **SETTINGS, max_total_pixel_bytes=2 * PHOTO_BYTES) as engine:
        yield engine


def test_it_gives_what_the_server_gives(folder, engine):
    thinks = {"logit_bias": {str(engine._replica.tokenizer.encode("<think>")[0]): 100}, "max_tokens": 3}
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    cases = {
        "defaults": (HELLO, {}),
        "choices": (HELLO, {"n": 3, "temperature": 1.5, "top_k": -1, "stop": ["e"], "priority": -1}),
        "logprobs": (HELLO, {"logprobs": True, "top_logprobs": 2, "max_tokens": 4}),
        "reasoning": (HELLO, thinks),
        "schema": (HELLO, {"response_format": schema} | NO_THINKING),
        "call": (HELLO, {"tools": TOOLS, "tool_choice": TOOLS[0], "max_tokens": 90} | NO_THINKING),
        "photo": (photo(), {}),
    }
    ours = {name: engine.chat(messages, seed=5, **more) for name, (messages, more) in cases.items()}
    assert ours["reasoning"][0].reasoning and ours["logprobs"][0].logprobs
    assert ours["call"][0].finish_reason == "tool_calls"
    with serve_process(folder, *FLAGS, "--no-verify") as server:
        for name, (messages, more) in cases.items():
            body = {"messages": messages, "seed": 5, "return_token_ids": True} | more
            choices = server.http.post("/v1/chat/completions", json=body).json()["choices"]
            for out, choice in zip(ours[name], choices, strict=True):
                assert_same(out, choice)


def assert_same(out, choice):
    message = choice["message"]
    assert (out.token_ids, out.finish_reason) == (choice["token_ids"], choice["finish_reason"])
    assert (out.text, out.reasoning) == (message["content"] or "", message.get("reasoning", ""))
    calls = [{"name": call.name, "arguments": call.arguments} for call in out.tool_calls]
    assert calls == [call["function"] for call in message.get("tool_calls", ())]
    entries = choice["logprobs"]["content"] if choice["logprobs"] else ()
    for scored, entry in zip(out.logprobs, entries, strict=True):
        assert (scored.token, scored.logprob) == (entry["token"], pytest.approx(entry["logprob"], abs=1e-4))
        assert [each.token for each in scored.top] == [each["token"] for each in entry["top_logprobs"]]


def test_it_gives_what_transformers_gives(folder, engine):
    tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(folder)
    model = tf.Qwen2_5_VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    conversations = [HELLO, [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "日本語?"}]]
    for messages, out in zip(conversations, engine.chat(conversations, temperature=0), strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        truth = model.generate(prompt, do_sample=False)[0, prompt.shape[1] :].tolist()
        assert (out.token_ids, out.text) == (truth, tokenizer.decode(truth, skip_special_tokens=True))


def test_generate_takes_none_of_the_models_defaults(engine):
    neutral = {"temperature": 1, "top_k": 0, "repetition_penalty": 1, "max_tokens": 16}
    assert engine.generate("Hello", seed=1) == engine.generate("Hello", seed=1, **neutral)


def test_threads_and_event_loops_may_call_it(engine):
    def ask(_=None):
        return engine.chat(photo(), seed=1, max_tokens=3)

    async def in_a_notebook():
        return ask()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [asyncio.run(in_a_notebook())] * 4


def test_a_batch_decodes_no_more_images_than_the_limit_holds(engine, monkeypatch):
    token_engine, decode = engine._replica.engine, ImageReader.decode
    submit, decoded, finished, held = token_engine.submit, [], [], []

    def counting_decode(*arguments):
        decoded.append(arguments)
        held.append(len(decoded) - len(finished))
        return decode(*arguments)

    def counting_submit(request, outbox):
        def note(outputs):
            finished.extend(output for output in outputs if output.finish_reason)
            outbox(outputs)

        submit(request, note)

    monkeypatch.setattr(ImageReader, "decode", counting_decode)
    monkeypatch.setattr(token_engine, "submit", counting_submit)
    assert len(engine.chat([photo()] * 6, max_tokens=8)) == 6
    assert max(held) <= 2


def test_ctrl_c_cancels_every_choice(engine, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    cancelled, cancel = [], engine._replica.engine.cancel
    monkeypatch.setattr(engine._replica.engine, "cancel", lambda id: (cancelled.append(id), cancel(id)))
    monkeypatch.setattr(mailbox, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.chat([HELLO, HELLO], n=2)
    assert len(set(cancelled)) == 4


@pytest.mark.parametrize(
    ("conversations", "parameters", "message"),
    [
        ("Hello", {}, "list of messages"),
        ([HELLO, []], {}, "messages"),
        ([{"role": "user", "content": b"Hello"}], {}, "JSON"),
        (HELLO, {"temperature": 3}, "temperature must be from 0 to 2"),
        (HELLO, {"max_tokens": 512}, "maximum context length"),
        (HELLO, {"made_up": 1}, "made_up"),
        (HELLO, {"stream": True}, "stream"),
        (photo(width=280), {}, "max-total-pixel-bytes"),
    ],
)
def test_a_bad_chat_is_named(engine, conversations, parameters, message):
    with pytest.raises(QuantServeError, match=message):
        engine.chat(conversations, **parameters)


def test_a_bad_generation_config_stops_only_a_chat_that_would_use_it(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0}')
    with Engine(tmp_path, **SETTINGS) as engine:
        (continued,) = engine.generate("Be brief.", seed=1, max_tokens=4)
        with pytest.raises(QuantServeError, match="repetition_penalty"):
            engine.chat(HELLO)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with Engine(tmp_path, **SETTINGS, generation_config="vllm", chat_template=template) as engine:
        assert engine.chat(HELLO[:1], seed=1, max_tokens=4) == [continued]


def test_a_mark_in_the_models_stop_strings_ends_an_answer_under_a_grammar(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with editing_json(tmp_path, "generation_config.json") as settings:
        settings["stop_strings"] = ["<|im_start|>"]
    mark = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|im_start|>")
    number = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    with Engine(tmp_path, **SETTINGS) as engine:
        (out,) = engine.chat(HELLO, seed=1, response_format=number, logit_bias={mark: 100}, **NO_THINKING)
    assert (out.token_ids[-1], out.finish_reason) == (mark, "stop")


def test_a_token_that_the_model_suppresses_is_never_sampled(folder, engine, tmp_path):
    settings = {"temperature": 0, "max_tokens": 1, "logit_bias": {70: 100, 71: 50}, **NO_THINKING}
    assert engine.chat(HELLO, **settings)[0].token_ids == [70]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with editing_json(tmp_path, "generation_config.json") as defaults:
        defaults["suppress_tokens"] = [70, 10**9]
    with Engine(tmp_path, **SETTINGS) as suppressing:
        assert suppressing.chat(HELLO, **settings)[0].token_ids == [71]


def test_half_a_surrogate_pair_is_refused(engine):
    with pytest.raises(QuantServeError, match="surrogate"):
        engine.generate("a\ud800")
