"""The real `quantserve serve` with a draft, a picture and an adapter, against transformers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

tf = pytest.importorskip("transformers", reason="transformers writes these checkpoints and gives their truth")
from tests.support.checkpoints import editing_tensors, random_llama, randomize, write_checkpoint  # noqa: E402
from tests.support.serve_process import metric, serve_process  # noqa: E402
from tests.support.tiny_models import add_mtp_head, build_tiny_model, noise_image, random_tokens  # noqa: E402
from tests.support.tokenizers import save_tokenizer  # noqa: E402

IMAGE_PAD = 3  # in save_tokenizer's vocabulary
VOCABULARY = 352
PROMPTS = [random_tokens(20), random_tokens(3, seed=1), random_tokens(5, seed=2) * 8]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
# Random weights fail the language checks. The cache is small, since other tests share the GPU.
FLAGS = "--served-model-name m --verify-warn-only --max-num-seqs 4 --max-model-len 512 --max-num-batched-tokens 32"


def served(folder, device, *flags):
    save_tokenizer(folder)
    return serve_process(folder, "--device", device.type, *FLAGS.split(), *flags)


def post(server, route, **body):
    response = server.http.post(route, json=GREEDY | body)
    assert response.status_code == 200, response.text + server.log()
    return response.json()["choices"][0]


@torch.no_grad()
def assert_follows(model, prompt, tokens, logprobs, **inputs):
    """The tokens are the truth's best or close to it, with the truth's probabilities."""
    logits = model(torch.tensor([prompt + tokens]), use_cache=False, **inputs).logits
    truth = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    chosen = truth[range(len(tokens)), tokens]
    for found in torch.tensor(logprobs), truth.amax(1):
        assert (found - chosen).square().mean() / 2 < 0.01  # errors of this size make a KL of 0.01


def assert_completes(server, models):
    """All at once, so that steps mix prompts with decoding, and one name with another."""
    assert "slow reference" not in server.log()
    assert server.http.get("/internal/status").json()["verification"]["kl"] < 0.01
    jobs = [(name, prompt) for prompt in PROMPTS for name in models]
    with ThreadPoolExecutor(len(jobs)) as pool:
        choices = pool.map(lambda job: post(server, "/v1/completions", model=job[0], prompt=job[1], logprobs=0), jobs)
        for (name, prompt), choice in zip(jobs, choices, strict=True):
            assert_follows(models[name], prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.gpu
def test_a_draft_model(tmp_path, device):
    model = random_llama(vocab_size=VOCABULARY)
    written = write_checkpoint(tmp_path / "target", model, "gptq")
    write_checkpoint(tmp_path / "draft", model, "modelopt-fp8")  # close enough that some guesses hold
    save_tokenizer(tmp_path / "draft")
    speculation = {"model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    with served(tmp_path / "target", device, "--speculative-config", json.dumps(speculation)) as server:
        assert_completes(server, {"m": written.model})
        post(server, "/v1/completions", prompt=PROMPTS[0])
        assert metric(server, "vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.gpu
def test_an_mtp_head_on_a_recurrent_model(tmp_path, device):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = randomize(build_tiny_model("qwen3_5", IMAGE_PAD, vocab_size=VOCABULARY, **layers))
    written = write_checkpoint(tmp_path, model, "modelopt-nvfp4", only=r"language_model.*_proj$")
    with editing_tensors(tmp_path) as tensors:
        add_mtp_head(tensors)
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    with served(tmp_path, device, "--language-model-only", "--speculative-config", speculation) as server:
        post(server, "/v1/completions", prompt=PROMPTS[0])
        assert metric(server, "vllm:spec_decode_num_draft_tokens_total") > 0
        assert_completes(server, {"m": written.model})


@pytest.mark.gpu
def test_a_picture(tmp_path, device):
    model = randomize(build_tiny_model("qwen2_5_vl", IMAGE_PAD, vocab_size=VOCABULARY))
    written = write_checkpoint(tmp_path, model, "bnb-nf4", only=r"(proj|qkv)$")
    processor = tf.Qwen2VLImageProcessorPil()
    processor.save_pretrained(tmp_path)
    image, file = noise_image(140, 84), io.BytesIO()
    image.save(file, "PNG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    with served(tmp_path, device) as server:
        choice = post(server, "/v1/chat/completions", messages=[{"role": "user", "content": [part]}], logprobs=True)

    text = f"<|im_start|>user\n{'<|image_pad|>' * 15}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tf.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(text)
    tokens, logprobs = choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]
    is_image = (torch.tensor([prompt + tokens]) == IMAGE_PAD).int()
    pixels = processor([image], return_tensors="pt")
    assert_follows(written.model, prompt, tokens, logprobs, mm_token_type_ids=is_image, **pixels)


@torch.no_grad()
def merge_random_adapter(model, folder):
    """Writes it as PEFT does, which a GPU's machine may lack."""
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            down = torch.randn(8, module.in_features) * module.in_features**-0.5
            up = 0.2 * torch.randn(module.out_features, 8)
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            module.weight += up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def test_an_adapter_beside_its_base(tmp_path, device):
    """It also runs with no GPU, on the native kernels, which keeps this file's own code tried."""
    model = random_llama(vocab_size=VOCABULARY)
    base, copy = (write_checkpoint(tmp_path / "base", model, "awq").model for _ in range(2))
    adapted = merge_random_adapter(copy, tmp_path / "adapter")
    with served(tmp_path / "base", device, "--lora-modules", f"tuned={tmp_path / 'adapter'}") as server:
        assert_completes(server, {"m": base, "tuned": adapted})
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
        choice = post(server, "/v1/completions", prompt="Well?", response_format=schema, ignore_eos=False)
        assert json.loads(choice["text"]) in ("yes", "no")
