"""Checkpoints of any geometry, in any format, with a truth that owes nothing to quantserve."""

import copy
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.encoders import FORMATS

DECODER_LINEARS = r"layers\.\d+\..*_proj(_qkv|_z)?$"
LLAMA = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_SAFETENSORS_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}
_SAFETENSORS_NAMES |= {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class Written:
    path: str
    model: torch.nn.Module  # transformers' float32 model over the dequantized weights

    @torch.no_grad()
    def logprobs(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)


def random_llama(seed=0, **config):
    """`config` overrides LLAMA."""
    from transformers import LlamaConfig, LlamaForCausalLM

    return randomize(LlamaForCausalLM(LlamaConfig(**LLAMA | config)), seed)


@torch.no_grad()
def randomize(model, seed=0):
    """Rows, runs of columns and whole matrices get different sizes, so that a misplaced scale shows."""
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            values = (
                0.2 * torch.randn_like(parameter) if name.endswith("bias") else 0.6 + 0.8 * torch.rand_like(parameter)
            )
        elif "embed_tokens" in name:
            values = torch.randn_like(parameter) * (0.15 if model.config.tie_word_embeddings else 1)
        else:
            height, width = len(parameter), parameter[0].numel()
            columns = (0.35 * torch.randn(-(-width // 32))).exp().repeat_interleave(32)[:width]
            gain = 2.0 if "lm_head" in name else 0.6 + 0.5 * torch.rand(())
            values = torch.randn(height, width) * (0.3 * torch.randn(height, 1)).exp() * columns * gain / width**0.5
        parameter.copy_(values.view(parameter.shape).bfloat16())
    return model.float().eval()


def encode(tensors, format, *, only=DECODER_LINEARS, per_module=None):
    """The stored tensors, the float32 tensors that they stand for, and the quantization_config.

    A format is None (bfloat16), a key of FORMATS or a Format. It applies to modules that `only` is found in, unless a
    pattern in `per_module` is found first.
    """
    rules = {pattern: _resolve(each) for pattern, each in (per_module or {}).items()} | {only: _resolve(format)}
    stored, truth, by_shape = {}, {}, {}
    torch.manual_seed(0)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        chosen = next((each for pattern, each in rules.items() if re.search(pattern, module)), None)
        if chosen is None or tensor.ndim != 2 or module == name:
            stored[name] = tensor.bfloat16()
            truth[name] = tensor if tensor.is_meta else stored[name].float()
            continue
        key = (chosen.encode, tensor.shape) if tensor.is_meta else name  # the meta device is slow
        if key not in by_shape:
            by_shape[key] = chosen.encode(tensor.float())
        parts, truth[name] = by_shape[key]
        stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
    return stored, truth, rules[only] and copy.deepcopy(rules[only].settings)


def write_checkpoint(folder, model, format=None, *, shards=1, **choices):
    """Any transformers model, under its state_dict's names. `choices` go to `encode`."""
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    stored, truth, settings = encode(tensors, format, **choices)
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    save(folder, config | ({"quantization_config": settings} if settings else {}), stored, shards)
    model = copy.deepcopy(model)
    model.load_state_dict(truth, strict=False)
    return Written(str(folder), model)


def write_sparse(folder, config, shapes, format=None, *, shards=1, **choices):
    """A checkpoint of any size that takes no disk space: true headers, and holes for weights."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    stored, _, settings = encode(tensors, format, **choices)
    save(folder, config | ({"quantization_config": settings} if settings else {}), stored, shards)
    return str(folder)


def shapes_of(model_class, config):
    """For `write_sparse`: what transformers says that a model's tensors are."""
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in model_class(config).state_dict().items()}


def save(folder, config, tensors, shards=1):
    """A module's tensors may land in different shards, as they do in real checkpoints."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    index = {name: files[position * shards // len(tensors)] for position, name in enumerate(tensors)}
    for file in files:
        _save_file({name: tensor for name, tensor in tensors.items() if index[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


@contextmanager
def editing_json(folder, file="config.json"):
    path = Path(folder, file)
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value, indent=2))


@contextmanager
def editing_tensors(folder, file="model.safetensors"):
    path = Path(folder, file)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    _save_file(tensors, path)


def _resolve(format):
    return FORMATS[format] if isinstance(format, str) else format


def _save_file(tensors, path):
    if not any(tensor.is_meta for tensor in tensors.values()):
        return save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = _SAFETENSORS_NAMES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        return file.truncate(8 + len(text) + end)
