"""Deployments that were reported to fail on vLLM: their flags, on tiny checkpoints of the same awkward shapes."""

import base64
import io
import json
import shlex
from contextlib import contextmanager

import pytest
import torch
import transformers as tf
from PIL import Image

from quantserve.text.meta import convert_ranks
from tests.support.checkpoints import editing_json, editing_tensors, random_llama, randomize, write_checkpoint
from tests.support.encoders import bnb_nf4
from tests.support.meta import write_meta
from tests.support.serve_process import metric, serve_process
from tests.support.tiny_models import add_mtp_head, build_tiny_model, edit_config, random_tokens, true_logprobs
from tests.support.tokenizers import TEMPLATES, save_tokenizer

PROMPT = random_tokens(20)
IMAGE_PAD = 3  # in save_tokenizer's vocabulary
SIZES = {"vocab_size": 352, "intermediate_size": 3 * 128, "max_position_embeddings": 32768}
GREEDY = {"model": "row", "temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}


@contextmanager
def served(flags):
    """Random weights fail the language checks, so verification only warns; its other checks must pass."""
    arguments = shlex.split(f"{flags} --host 127.0.0.1 --served-model-name row --verify-warn-only")
    with serve_process(*arguments) as server:
        assert "slow reference" not in server.log()
        assert server.http.get("/internal/status").json()["verification"]["kl"] < 0.01
        yield server


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_follows(truth, tokens, logprobs):
    """The tokens are the truth's best or close to it, with the truth's probabilities."""
    rows = truth[-len(tokens) - 1 : -1]
    chosen = rows.gather(1, torch.tensor(tokens)[:, None])[:, 0]
    for found in (torch.tensor(logprobs), rows.amax(1)):
        assert (found - chosen).square().mean() / 2 < 0.01  # errors of this size make a KL of 0.01


def assert_completes(server, written):
    [choice] = post(server, "/v1/completions", prompt=PROMPT, logprobs=0, **GREEDY)["choices"]
    tokens = choice["token_ids"]
    assert_follows(written.logprobs(PROMPT + tokens), tokens, choice["logprobs"]["token_logprobs"])


def drafted_tokens(server):
    post(server, "/v1/completions", prompt=PROMPT, **GREEDY)
    return metric(server, "vllm:spec_decode_num_draft_tokens_total")


def test_qwen1_5_gptq(tmp_path):
    model = randomize(build_tiny_model("qwen2", num_key_value_heads=4, **SIZES))
    written = write_checkpoint(tmp_path, model, "gptq")
    with editing_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors.setdefault(name.replace("scales", "bias"), torch.zeros_like(tensors[name][0]))
    edit_config(tmp_path, remove=["dtype"], torch_dtype="float16")
    save_tokenizer(tmp_path)
    with served(f"--model {tmp_path}") as server:
        assert_completes(server, written)


@pytest.mark.parametrize("eager", ["", "--enforce-eager"])
def test_llama_3_rounded_to_nf4_while_loading(tmp_path, eager):
    model = random_llama(vocab_size=352)
    write_checkpoint(tmp_path, model)
    save_tokenizer(tmp_path)
    flags = f"{tmp_path} --dtype half --load-format bitsandbytes --quantization bitsandbytes {eager}"
    with served(flags) as server:
        assert_completes(server, write_checkpoint(tmp_path / "rounded", model, bnb_nf4(double=False)))


def test_qwen2_5_vl_mixed_bitsandbytes(tmp_path):
    model = randomize(build_tiny_model("qwen2_5_vl", IMAGE_PAD, **SIZES))
    left_alone = {r"layers\.0\.mlp\.up_proj": None, r"layers\.1\.self_attn\.k_proj": None}
    written = write_checkpoint(tmp_path, model, "bnb-nf4", only=r"(proj|qkv)$", per_module=left_alone)
    with editing_tensors(tmp_path) as tensors:  # the published names
        for name in list(tensors):
            tensors[name.replace("language_model.", "").replace("model.visual", "visual")] = tensors.pop(name)
    with editing_json(tmp_path) as config:
        config |= config.pop("text_config") | {"model_type": "qwen2_5_vl", "architectures": config["architectures"]}
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    processor = tf.Qwen2VLImageProcessorPil()
    processor.save_pretrained(tmp_path)
    save_tokenizer(tmp_path / "other")
    flags = (
        f"{tmp_path} --tokenizer {tmp_path}/other --gpu-memory-utilization 0.90 --max_model_len 32768 "
        "--max-num-batched-tokens 32768 --max-num-seqs 32 --generation-config config --quantization bitsandbytes "
        "--load-format bitsandbytes"
    )
    image, file = Image.effect_mandelbrot((140, 84), (-2, -1, 1, 1), 20).convert("RGB"), io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with served(flags) as server:
        assert_completes(server, written)
        [choice] = post(server, "/v1/chat/completions", messages=messages, logprobs=True, **GREEDY)["choices"]

    text = f"<|im_start|>user\n{'<|image_pad|>' * 15}<|im_end|>\n<|im_start|>assistant\n"
    tokens = tf.PreTrainedTokenizerFast.from_pretrained(tmp_path / "other").encode(text) + choice["token_ids"]
    is_image = (torch.tensor([tokens]) == IMAGE_PAD).int()
    with torch.no_grad():
        truth = true_logprobs(
            written.model, tokens, mm_token_type_ids=is_image, **processor([image], return_tensors="pt")
        )
    assert_follows(truth, choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]])


@pytest.mark.parametrize(
    ("method", "flags", "has_tower"),
    [
        ("mtp", "--tensor-parallel-size 2 --distributed-executor-backend mp", True),
        (
            "qwen3_next_mtp",
            "--kv-cache-dtype fp8_e4m3 --max-num-seqs=1 --reasoning-parser qwen3 --enable-auto-tool-choice "
            "--tool-call-parser qwen3_coder",
            False,
        ),
    ],
    ids=["two ranks", "one rank"],
)
def test_qwen3_5_nvfp4_with_mtp(tmp_path, monkeypatch, method, flags, has_tower):
    torch.manual_seed(0)  # `randomize` would double every norm, which here multiplies by 1 + w
    model = build_tiny_model("qwen3_5", IMAGE_PAD, initializer_range=0.1, **SIZES).eval()
    # The tower's MLP is five groups wide.
    written = write_checkpoint(tmp_path, model, "modelopt-nvfp4", only=r"(_proj(_qkv|_z)?|linear_fc\d)$")
    with editing_tensors(tmp_path) as tensors:
        add_mtp_head(tensors)
        for name in [name for name in tensors if "visual" in name and not has_tower]:
            del tensors[name]
    save_tokenizer(tmp_path, TEMPLATES["qwen3_coder"])
    speculation = json.dumps({"method": method, "num_speculative_tokens": 1})
    flags = (
        f"{tmp_path} {flags} --trust-remote-code --gpu-memory-utilization 0.85 --max-model-len 8192 "
        f"--quantization modelopt --language-model-only --speculative-config '{speculation}'"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    with served(flags) as server:
        assert drafted_tokens(server) > 0
        assert_completes(server, written)


def write_meta_model(folder, kind):
    written = write_meta(folder, random_llama(vocab_size=512), kind)
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tokenizer.model").write_text("".join(ranks))
    return written


@pytest.mark.parametrize("kind", ["spinquant", "qlora"])
def test_meta_int4(tmp_path, kind):
    written = write_meta_model(tmp_path, kind)
    flags = "--gpu-memory-utilization 0.99 --tensor-parallel-size 1 --pipeline-parallel-size 1 --compilation-config 3"
    with served(f"{tmp_path} {flags}") as server:
        assert_completes(server, written)
        answer = post(server, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **GREEDY)
        assert answer["usage"]["completion_tokens"] == 12


def test_meta_int4_drafts_for_a_tensor_parallel_llama(tmp_path):
    write_meta_model(tmp_path / "draft", "spinquant")
    written = write_checkpoint(tmp_path, random_llama(vocab_size=512))
    convert_ranks(tmp_path / "draft/tokenizer.model").save(str(tmp_path / "tokenizer.json"))
    speculation = json.dumps({"model": str(tmp_path / "draft"), "num_speculative_tokens": 2})
    flags = f"{tmp_path} -tp 2 --distributed-executor-backend mp --speculative-config '{speculation}'"
    with served(flags) as server:
        assert drafted_tokens(server) > 0
        assert_completes(server, written)
