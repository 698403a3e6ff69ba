"""Adapters that PEFT writes, and what PEFT computes with them."""

import copy
import warnings

import peft
import torch
import transformers as tf

from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve_kernels.weight import QuantWeight
from tests.support.fixtures import TINY
from tests.support.tiny_models import save_quantized_model
from tests.support.tokenizers import save_tokenizer

BASE = TINY / "base"
KINDS = {
    "plain": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "patterns": {
        "r": 6,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"layers.1.self_attn.q_proj": 70, "down_proj": 3},
        "alpha_pattern": {r"layers\.0\..*v_proj": 11},
    },
    "embeddings": {"r": 4, "lora_alpha": 8, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "replaced": {
        "r": 4,
        "target_modules": ["k_proj"],
        "modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"],
    },
    "dora": {"r": 4, "lora_alpha": 8, "use_dora": True, "target_modules": ["q_proj", "gate_proj", "down_proj"]},
}


def dense_model(folder):
    """transformers' model of a tiny fixture's weights, dequantized."""
    model = tf.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    for module, stored in make_plan(make_options(folder)).weights.items():
        weight = stored.load(*map(range, stored.shape))
        model.get_submodule(module).weight.data = (
            weight.dequantize() if isinstance(weight, QuantWeight) else weight
        ).float()
    return model


def save_adapter(folder, model, *, seed=0, size=0.06, **config):
    """One that is far from doing nothing."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM", **config))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += size * (3 if parameter.ndim == 1 else 1) * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return folder


def peft_logprobs(model, adapter, ids):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return (
            peft.PeftModel.from_pretrained(copy.deepcopy(model), adapter)(torch.tensor([ids])).logits[0].log_softmax(-1)
        )


def save_tuned_llama(folder):
    """A random one in int4, with a tokenizer, and an adapter in `tuned`."""
    model = save_quantized_model(folder, "llama", vocab_size=512, max_position_embeddings=128)
    save_tokenizer(folder)
    save_adapter(folder / "tuned", model, **KINDS["plain"])
    return folder
