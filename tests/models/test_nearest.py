"""Refusals of architectures that we lack, on the configs and tensor names that transformers writes."""

import json

import pytest
import torch
import transformers as tf

from quantserve.errors import CheckpointError
from quantserve.models.architectures import find_architecture
from quantserve.models.describe.config import Config
from quantserve.models.nearest import FAMILIES, compare
from tests.support.checkpoints import save
from tests.support.threaded_ranks import plan_for

LFM2 = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}


def headers(name, **settings):
    model_class = getattr(tf, name)
    config = model_class.config_class(architectures=[name], **settings)
    saved = json.loads(config.to_json_string(use_diff=False))
    text = config.get_text_config()
    if not hasattr(type(text), "layers_block_type") and getattr(text, "num_hidden_layers", 0) > 6:
        text.num_hidden_layers = 6  # enough to show each kind of layer
    with torch.device("meta"):
        return saved, list(model_class(config).state_dict())


@pytest.mark.parametrize(
    ("name", "lacking", "nearest"),
    [
        ("DeepseekV32ForCausalLM", ["a sparse-attention indexer"], "deepseek_v3"),
        ("GlmMoeDsaForCausalLM", ["a sparse-attention indexer"], "deepseek_v3"),
        ("Llama4ForCausalLM", ["chunked attention"], "mixtral"),
        ("Gemma2ForCausalLM", ["a soft cap on attention scores"], "gemma3"),
        ("JambaForCausalLM", ["Mamba-1 layers"], "nemotron_h"),
        ("Lfm2ForCausalLM", ["short-convolution layers"], "qwen3"),
        ("MiniMaxForCausalLM", ["lightning attention"], "qwen3_next"),
        ("GPT2LMHeadModel", ["LayerNorm", "learned positions"], "llama"),
        ("PhimoeForCausalLM", ["LayerNorm"], "mixtral"),
        ("T5ForConditionalGeneration", ["an encoder", "cross-attention"], "llama"),
        ("Qwen2AudioForConditionalGeneration", ["an audio encoder"], "qwen2"),
        # A tower's LayerNorm and learned positions are not the language model's.
        ("LlavaForConditionalGeneration", [], "qwen2_5_vl"),
        ("Glm4MoeLiteForCausalLM", [], "deepseek_v3"),
        ("OlmoeForCausalLM", [], "qwen3_moe"),
        # Our own families lack nothing, and each is nearest to itself.
        ("Gemma4ForCausalLM", [], "gemma4"),
        ("GptOssForCausalLM", [], "gpt_oss"),
        ("Mistral4ForCausalLM", [], "mistral4"),
        ("NemotronHForCausalLM", [], "nemotron_h"),
        ("Phi3ForCausalLM", [], "phi3"),
    ],
)
def test_headers_show_what_is_lacking_and_the_nearest_family(name, lacking, nearest):
    comparison = compare(*headers(name, **(LFM2 if name.startswith("Lfm2") else {})), FAMILIES)
    assert (comparison.lacking, comparison.nearest) == (lacking, nearest)


def test_only_a_family_that_exists_is_offered():
    comparison = compare(*headers("Glm4MoeLiteForCausalLM"), ["llama", "glm4_moe"])
    assert (comparison.nearest, comparison.extra) == ("glm4_moe", ["latent attention"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("PhimoeForCausalLM", "lacks: LayerNorm. Choose a model of the nearest architecture, MixtralForCausalLM,"),
        ("Qwen2MoeForCausalLM", "a family of its own, with a shared expert and biases in attention. Choose"),
        ("LlamaForSequenceClassification", "only LlamaForCausalLM. It needs what quantserve lacks: a classification"),
        ("MPNetModel", "an encoder of another kind than BERT and XLM-RoBERTa"),
    ],
)
def test_a_plan_has_one_short_problem(tmp_path, name, words):
    config, names = headers(name)
    save(tmp_path, config, {each: torch.zeros(1) for each in names})
    [problem] = plan_for(tmp_path).problems
    assert problem.code == "unsupported_architecture" and name in problem.message
    assert words in problem.message and len(problem.message) < 350


def test_a_model_type_is_not_said_to_be_a_slip_when_the_model_needs_more():
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "other"}
    with pytest.raises(CheckpointError, match="set it to 'llama'"):
        find_architecture(Config(config))
    with pytest.raises(CheckpointError, match=r"lacks: ALiBi\. Choose [^:]*$"):
        find_architecture(Config(config | {"alibi": True}))
