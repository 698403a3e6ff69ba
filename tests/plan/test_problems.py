"""A bad checkpoint or option ends in problems that name the cause, never in a traceback."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from quantserve.errors import CheckpointError
from tests.support.checkpoints import editing_json, editing_tensors, random_llama, write_checkpoint
from tests.support.fixtures import TINY
from tests.support.threaded_ranks import plan_for
from tests.support.tiny_models import edit_config, save_tiny_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), random_llama(num_hidden_layers=6)).path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def only_problem(plan):
    [problem] = plan.problems
    with pytest.raises(CheckpointError):
        plan.raise_problems()
    return problem.code, problem.message


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "unsupported_architecture", "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported_architecture", "SequenceClassification"),
        ({"architectures": None, "model_type": None}, "unsupported_architecture", "neither"),
        ({"hidden_act": "relu"}, "unsupported_activation", "relu"),
        ({"rope_scaling": {"type": "longrope"}}, "unsupported_rope", "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "invalid_config", "rope_scaling.factor"),
        ({"partial_rotary_factor": 0.5}, "unsupported_rope", "partial_rotary_factor"),
        ({"layer_types": ["mamba"] * 6}, "unsupported_architecture", "mamba"),
        ({"num_key_value_heads": 3}, "invalid_config", "num_key_value_heads"),
        ({"num_hidden_layers": 10**12}, "invalid_config", "num_hidden_layers"),
        ({"hidden_size": "256"}, "invalid_config", "hidden_size"),
        ({"tie_word_embeddings": "false"}, "invalid_config", "tie_word_embeddings"),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused_by_name(folder, changes, code, named):
    edit_config(folder, **changes)
    found, message = only_problem(plan_for(folder))
    assert found == code and named in message


def paths(value, path=()):
    for key, child in value.items():
        yield (*path, key)
        if isinstance(child, dict):
            yield from paths(child, (*path, key))


@pytest.mark.parametrize("kind", ["llama", "qwen2_5_vl", "qwen3_5"])
def test_no_value_in_any_field_raises(tmp_path, kind):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "beta_fast": 32.0, "mrope_section": [4, 6, 6]}
    save_tiny_model(tmp_path, kind, **({} if kind == "qwen3_5" else {"rope_parameters": yarn}))
    text = (tmp_path / "config.json").read_text()
    for *parents, key in paths(json.loads(text)):
        for absurd in (None, 0, 3, 1e-320, 10**400, float("nan"), "x", [[]], {"a": {}}):
            config = section = json.loads(text)
            for parent in parents:
                section = section[parent]
            section[key] = absurd
            (tmp_path / "config.json").write_text(json.dumps(config))
            plan = plan_for(tmp_path)
            assert plan.problems or plan.ranks, (key, absurd)


def test_all_problems_come_at_once(folder):
    with editing_tensors(folder) as tensors:
        del tensors["model.layers.0.mlp.up_proj.weight"], tensors["lm_head.weight"]
        tensors["model.layers.1.input_layernorm.weight"] = torch.ones(3)
        tensors["model.layers.1.self_attn.q_norm.weight"] = torch.ones(64)
        tensors["model.layers.1.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    plan = plan_for(folder, 5, 7, max_model_len=513)
    causes = ["layers.0.mlp.up_proj", "layers.1.input_layernorm", "lm_head", "q_norm", "513", "1 to 4", "1 to 6"]
    assert len(plan.problems) == len(causes)
    for problem, cause in zip(plan.problems, causes, strict=True):
        assert cause in problem.message


def test_a_fault_of_every_layer_is_counted(folder):
    edit_config(folder, intermediate_size=640)
    problems = plan_for(folder).problems
    assert len(problems) == 3 * 4
    assert problems[3].message.endswith("2 more places.")


def test_a_missing_file_is_not_told_again_for_each_tensor(tmp_path):
    write_checkpoint(tmp_path, random_llama(), shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors" in only_problem(plan_for(tmp_path))[1]

    name = "model.layers.0.self_attn.q_proj.weight"
    with editing_tensors(tmp_path, "model-00001-of-00002.safetensors") as tensors:
        del tensors[name]
    with editing_json(tmp_path, "model.safetensors.index.json") as index:
        del index["weight_map"][name]
    _, other = plan_for(tmp_path).problems
    assert name in other.message


def test_mtp_needs_a_head(folder):
    assert only_problem(plan_for(folder, speculative_config={"method": "mtp"}))[0] == "no_mtp_head"


def test_a_sound_plan_survives_pickling(folder):
    edit_config(folder, remove=["architectures"], max_position_embeddings=512.0)
    plan = pickle.loads(pickle.dumps(plan_for(folder, 2, 4)))
    assert (plan.problems, plan.max_model_len) == ([], 512)
    assert [len(rank.layers) for rank in plan.ranks] == [1, 1, 2, 2, 2, 2, 1, 1]


def add_tokenizer(folder, words, specials):
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("words", "specials", "vocab_size", "difference"),
    [
        ("abc", ["<|end|>"], 320, None),
        ("abc", ["<|reserved_0|>", "STOP"], 1024, None),
        ("acb", ["<|end|>"], 320, "token 1 is 'c' there and 'b'"),
        ("abcd", [], 320, "token 3 is 'd'"),
        (None, [], 352, None),
        (None, [], 1024, "1024 tokens"),
    ],
)
def test_the_vocabulary_of_a_draft(folder, tmp_path, words, specials, vocab_size, difference):
    add_tokenizer(folder, "abc", ["<|end|>"])
    draft = tmp_path / "draft"
    save_tiny_model(draft, "llama", vocab_size=vocab_size, max_position_embeddings=64)
    if words:
        add_tokenizer(draft, words, specials)
    plan = plan_for(folder, 2, speculative_config={"model": str(draft)})
    if difference:
        code, message = only_problem(plan)
        assert code == "draft_vocabulary" and difference in message
    else:
        assert (plan.problems, len(plan.draft.ranks), plan.draft.max_model_len) == ([], 1, 512)


@pytest.mark.parametrize(("name", "own", "bits"), [("base", None, 4), ("base", "int8", 8), ("ct-w8a8", None, 8)])
def test_an_unquantized_draft_is_rounded_as_the_target_is(name, own, bits):
    config = {"model": str(TINY / name), "quantization": own}
    plan = plan_for(TINY / "base", quantization="int4", speculative_config=config)
    assert plan.problems == []
    assert int(plan.draft.weights["model.layers.0.mlp.down_proj"].bits_per_weight) == bits


def test_the_problems_of_a_draft_are_the_plans(folder, tmp_path):
    code, message = only_problem(plan_for(folder, speculative_config={"model": str(tmp_path / "absent")}))
    assert code == "model_not_found" and message.startswith("The draft model")


def test_a_null_in_the_rope_section_does_not_hide_the_base(folder):
    edit_config(folder, rope_parameters=None, rope_theta=500000.0)
    rope = plan_for(folder).model.blocks[0].rope
    edit_config(folder, rope_scaling={"type": None, "rope_theta": None})
    assert plan_for(folder).model.blocks[0].rope == rope


@pytest.mark.parametrize("file", ["mtp.safetensors", "model_mtp.safetensors"])
def test_an_mtp_head_may_lie_in_a_file_of_its_own_without_an_index(tmp_path, file):
    save_tiny_model(tmp_path, "qwen3_5")
    with editing_tensors(tmp_path) as tensors:
        save_file({name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}, tmp_path / file)
    plan = plan_for(tmp_path, speculative_config={"method": "mtp"})
    assert plan.problems == [] and plan.model.mtp
