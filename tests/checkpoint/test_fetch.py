"""A plan's weights come to the machine that loads them, which need not be the one that made the plan."""

import json
import pickle
import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from quantserve.errors import CheckpointError
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.plan.fetch import fetch_weights
from tests.support.checkpoints import editing_tensors, save
from tests.support.fixtures import TINY
from tests.support.hub import REPO, Hub
from tests.support.weights import load_whole

MODULE = "model.layers.0.mlp.down_proj"
WEIGHTS = "model.safetensors"
STORED = load_file(TINY / "base" / WEIGHTS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.publish(TINY / "base")
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def plan_of(model, **options):
    return make_plan(make_options(model, **options))


def reads_the_base_weights(plan):
    return torch.equal(load_whole(plan.weights[MODULE]), STORED[f"{MODULE}.weight"].float())


def test_the_planned_commit_is_fetched_though_its_branch_has_moved(hub):
    plan = plan_of(REPO)
    hub.publish(TINY / "gptq-4bit")
    fetch_weights(plan)
    hub.outage = 503
    assert reads_the_base_weights(plan)


def test_a_branch_that_was_fetched_once_starts_without_the_hub(hub):
    fetch_weights(plan_of(REPO))
    hub.outage = 503
    plan = plan_of(REPO)
    fetch_weights(plan)
    assert reads_the_base_weights(plan)
    assert [warning.code for warning in plan.warnings] == ["using_cache"]


def test_the_draft_is_fetched_and_named_in_errors(hub):
    plan = plan_of(TINY / "gptq-4bit", speculative_config={"model": REPO})
    hub.refused_files = {WEIGHTS}
    with pytest.raises(CheckpointError, match=f"The draft model {REPO}: "):
        fetch_weights(plan)
    hub.refused_files = set()
    fetch_weights(plan)
    hub.outage = 503
    assert reads_the_base_weights(plan.draft)


def test_nothing_is_fetched_for_a_plan_with_problems(hub, tmp_path):
    with pytest.raises(CheckpointError, match="--tensor-parallel-size"):
        fetch_weights(plan_of(REPO, tensor_parallel_size=64))
    assert not (tmp_path / "cache").exists()


def test_damage_in_the_cache_is_found_though_the_hub_is_sound(hub):
    plan = plan_of(REPO)
    with open(hf_hub_download(REPO, WEIGHTS), "r+b") as file:
        file.truncate(100_000)
    with pytest.raises(CheckpointError, match="truncated"):
        fetch_weights(plan)


def test_a_warning_from_fetching_is_logged_and_kept(hub, caplog):
    plan = plan_of(REPO)
    for name in ("config.json", WEIGHTS):
        hf_hub_download(REPO, name)
    hub.outage = 503
    fetch_weights(plan)
    [warning] = plan.warnings
    assert warning.code == "using_cache"
    assert warning.message in caplog.messages


def test_an_outage_is_told_once_for_a_cache_without_a_listing(hub):
    for name in ("config.json", WEIGHTS):
        hf_hub_download(REPO, name)
    hub.outage = 503
    plan = plan_of(REPO)
    fetch_weights(plan)
    assert [warning.code for warning in plan.warnings] == ["using_cache"]


def test_another_machine_fills_its_own_cache(hub, tmp_path, monkeypatch):
    plan = plan_of(REPO)
    fetch_weights(plan)
    sent = pickle.dumps(plan)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other-cache"))
    received = pickle.loads(sent)
    fetch_weights(received)
    hub.outage = 503
    assert reads_the_base_weights(received)


@pytest.fixture
def received(hub, tmp_path, monkeypatch):
    """A plan of the folder `org/model`, on a machine that has a copy of it under another path."""
    shutil.copytree(TINY / "base", tmp_path / "leader" / REPO)
    monkeypatch.chdir(tmp_path / "leader")
    sent = pickle.dumps(plan_of(REPO))
    monkeypatch.chdir((tmp_path / "leader").rename(tmp_path / "member"))
    return pickle.loads(sent)


def test_another_machine_reads_its_own_folder(received):
    fetch_weights(received)
    assert reads_the_base_weights(received)


def test_other_values_on_another_machine_are_refused(received, tmp_path):
    with editing_tensors(tmp_path / "member" / REPO) as tensors:
        tensors[f"{MODULE}.weight"] = -tensors[f"{MODULE}.weight"]
    with pytest.raises(CheckpointError, match="differ from those that the leader checked"):
        fetch_weights(received)


def test_the_same_values_in_other_files_are_refused(received, tmp_path):
    folder = tmp_path / "member" / REPO
    config = json.loads((folder / "config.json").read_text())
    shutil.rmtree(folder)
    save(folder, config, STORED, shards=2)
    with pytest.raises(CheckpointError, match="differ from those that the leader checked"):
        fetch_weights(received)


def test_a_folder_that_another_machine_lacks_is_not_sought_on_the_hub(received, hub, tmp_path):
    shutil.rmtree(tmp_path / "member" / REPO)
    with pytest.raises(CheckpointError, match="There is no folder"):
        fetch_weights(received)
    assert hub.requests == []
