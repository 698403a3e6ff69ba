"""A machine downloads the files of its own pipeline stages, and no others."""

import json
import pickle
import re

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from quantserve.collectives import Group
from quantserve.errors import CheckpointError
from quantserve.models.reference import run_reference
from quantserve.plan.fetch import fetch_weights
from quantserve.plan.load import load_model
from quantserve_kernels.reference import ReferenceOps
from tests.support.checkpoints import save
from tests.support.fixtures import TINY
from tests.support.hub import REPO, Hub
from tests.support.threaded_ranks import plan_for, reference_logprobs

TOKENS = [1, 2, 3]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def publish(hub, fixture, folder, shards=None):
    """By default with a file for each tensor."""
    tensors = {}
    for file in (TINY.parent / fixture).glob("model*.safetensors"):
        tensors |= load_file(file)
    save(folder, json.loads((TINY.parent / fixture / "config.json").read_text()), tensors, shards or len(tensors))
    hub.publish(folder)


def on_another_machine(plan, monkeypatch, cache):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    return pickle.loads(pickle.dumps(plan))


def held(plan):
    checkpoint = plan.checkpoint
    return {name for name, info in checkpoint.tensors.items() if checkpoint.files.has(info.file)}


def load(plan, rank):
    return load_model(plan, rank, ReferenceOps(torch.device("cpu"), torch.float32), Group())


@pytest.mark.parametrize("fixture", ["tiny/gptq-4bit-actorder", "experts/qwen3moe-fp8-block", "experts/gptoss-mxfp4"])
def test_each_stage_loads_and_verifies_from_its_own_files_alone(hub, tmp_path, monkeypatch, fixture):
    publish(hub, fixture, tmp_path / "model")
    planned = plan_for(REPO, pipeline=2)
    hidden = None
    for rank, share in enumerate(planned.ranks):
        plan = on_another_machine(planned, monkeypatch, tmp_path / str(rank))
        fetch_weights(plan, [rank])
        assert {int(layer) for name in held(plan) for layer in re.findall(r"layers\.(\d+)", name)} == set(share.layers)
        hub.requests.clear()
        load(plan, rank)
        found = run_reference(plan.checkpoint, plan.model.stage(share.layers), [TOKENS], hidden)
        hidden = found.hidden
        assert hub.requests == []
    assert torch.equal(found.logprobs[0], reference_logprobs(plan_for(TINY.parent / fixture), TOKENS))


def test_a_tensor_in_a_file_that_was_left_is_read_by_range(hub, tmp_path):
    publish(hub, "tiny/base", tmp_path / "model", shards=8)
    plan = plan_for(REPO, pipeline=2)
    fetch_weights(plan, [0])
    name = min(plan.checkpoint.tensors.keys() - held(plan))
    assert torch.equal(plan.checkpoint.read(name), load_file(TINY / "base/model.safetensors")[name])


def test_stages_that_share_a_cache_fill_it_for_a_start_without_the_hub(hub, tmp_path):
    publish(hub, "tiny/base", tmp_path / "model", shards=8)
    for rank in range(2):
        fetch_weights(plan_for(REPO, pipeline=2), [rank])
    hub.outage = 503
    fetch_weights(plan_for(REPO, pipeline=2, revision=hub.head), [0])


def test_only_the_last_rank_fetches_the_draft(hub, tmp_path):
    hub.publish(TINY / "base")
    plan = plan_for(TINY / "gptq-4bit", pipeline=2, speculative_config={"model": REPO})
    for rank, copies in ((0, 0), (1, 1)):
        fetch_weights(plan, [rank])
        assert len(list(tmp_path.glob("cache/*/snapshots/*/model.safetensors"))) == copies


def test_a_stages_damaged_file_is_found(hub, tmp_path):
    publish(hub, "tiny/base", tmp_path / "model", shards=8)
    plan = plan_for(REPO, pipeline=2)
    with open(hf_hub_download(REPO, plan.checkpoint.tensors["model.embed_tokens.weight"].file), "r+b") as file:
        file.truncate(1000)
    with pytest.raises(CheckpointError, match="has 1,000 bytes"):
        fetch_weights(plan, [0])
