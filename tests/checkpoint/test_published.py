"""What makers put in a repository besides the model that we read."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from quantserve.checkpoint import fetch_checkpoint, open_checkpoint
from quantserve.checkpoint.files import LocalFiles
from quantserve.checkpoint.own_code import find_own_code
from quantserve.errors import CheckpointError
from tests.support.checkpoints import save
from tests.support.hub import REPO, Hub

TENSORS = {"a": torch.ones(2), "b": torch.ones(2)}


def add_mistrals_layout(folder):
    name = "consolidated-00001-of-00001.safetensors"
    save_file({"tok_embeddings.weight": torch.ones(2)}, folder / name)
    index = {"weight_map": {"tok_embeddings.weight": name}}
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps(index))
    (folder / "params.json").write_text("{}")


@pytest.mark.parametrize(
    ("tokenizers", "fetched"),
    [
        (["tokenizer.json", "tekken.json"], "tokenizer.json"),
        (["tekken.json"], "tekken.json"),
        (["tiktoken.model", "tokenization_kimi.py"], "tiktoken.model"),
    ],
)
def test_a_second_copy_is_neither_downloaded_nor_a_problem(tmp_path, monkeypatch, tokenizers, fetched):
    folder = tmp_path / "model"
    save(folder, {}, TENSORS, shards=2)
    wanted = {path.name for path in folder.iterdir()} | {fetched, "chat_template.json", "chat_template.jinja"}
    shutil.copytree(folder, tmp_path / "copy").rename(folder / "original")
    add_mistrals_layout(folder)
    (folder / "metal").mkdir()
    for name in [*tokenizers, "metal/model.bin", "chat_template.json", "chat_template.jinja"]:
        (folder / name).write_text(name)
    with Hub() as hub:
        hub.publish(folder)
        hub.stand_in(monkeypatch, tmp_path)
        checkpoint = open_checkpoint(REPO)
        assert fetch_checkpoint(checkpoint) == checkpoint.warnings == []
    assert checkpoint.tensors.keys() == TENSORS.keys()
    cached = {str(path.relative_to(checkpoint.files.folder)) for path in checkpoint.files.folder.rglob("*")}
    assert cached == wanted | {"params.json", "consolidated.safetensors.index.json"}


def test_mistrals_layout_is_read_around_and_refused_alone(tmp_path):
    save(tmp_path, {}, TENSORS, shards=2)
    add_mistrals_layout(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert open_checkpoint(str(tmp_path)).tensors.keys() == TENSORS.keys()
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    with pytest.raises(CheckpointError, match="Mistral's own layout"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("{:05}-of-00002", range(3)), ("{:05}-of-000003", range(1, 4)), ("{}-of-11", range(1, 12))],
    ids=["gpt-oss", "DeepSeek", "Kimi"],
)
def test_each_makers_shards_are_found_without_their_index(tmp_path, name, numbers):
    (tmp_path / "config.json").write_text("{}")
    for number in numbers:
        save_file({str(number): torch.ones(1)}, tmp_path / f"model-{name.format(number)}.safetensors")
    checkpoint = open_checkpoint(str(tmp_path))
    assert (checkpoint.problems, set(checkpoint.tensors)) == ([], set(map(str, numbers)))


def test_infinity_is_a_number_in_either_spelling(tmp_path):
    save(tmp_path, {"time_step_limit": [0.0, math.inf]}, TENSORS)
    assert open_checkpoint(str(tmp_path)).config["time_step_limit"] == [0, math.inf]
    transformers.NemotronHConfig(time_step_limit=(0.0, math.inf)).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert open_checkpoint(str(tmp_path)).config["time_step_limit"] == [0, math.inf]


@pytest.mark.parametrize(
    ("config", "model", "is_stock"),
    [
        ("configuration_deepseek.DeepseekV3Config", "modeling_deepseek.DeepseekV3ForCausalLM", True),
        ("configuration_kimi_k25.KimiK25Config", "modeling_kimi_k25.KimiK25ForConditionalGeneration", True),
        ("configuration_nemotron_h.NemotronHConfig", "modeling_nemotron_h.NemotronHForCausalLM", True),
        ("microsoft/Phi-3--configuration_phi3.Phi3Config", "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM", True),
        ("configuration_phi3.Phi3Config", "modeling_phi3.BunnyPhi3ForCausalLM", False),
        ("configuration_deepseek.DeepseekV3Config", "org/tuned--modeling_tuned.DeepseekV3ForCausalLM", False),
    ],
)
def test_only_code_that_transformers_has_taken_in_is_served(tmp_path, config, model, is_stock):
    save(tmp_path, {"auto_map": {"AutoConfig": config, "AutoModelForCausalLM": model}}, TENSORS)
    for reference in (config, model):
        (tmp_path / f"{reference.rpartition('--')[2].partition('.')[0]}.py").touch()
    codes = [problem.code for problem in open_checkpoint(str(tmp_path)).problems]
    assert codes == ([] if is_stock else ["custom_code"])


@pytest.mark.parametrize(("module", "is_kimis"), [("tokenization_kimi", True), ("tokenization_other", False)])
def test_only_kimis_tokenizer_code_is_stood_in_for(tmp_path, module, is_kimis):
    (tmp_path / f"{module}.py").touch()
    settings = {"auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]}}
    assert (find_own_code(LocalFiles(tmp_path), settings, ["AutoTokenizer"]) is None) == is_kimis
