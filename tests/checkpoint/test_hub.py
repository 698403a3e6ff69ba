"""huggingface_hub's real client against a small local hub."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants, file_download, hf_hub_download

from quantserve.checkpoint import fetch_checkpoint, open_checkpoint, side_files
from quantserve.checkpoint.source import hub_source
from quantserve.checkpoint.sources.snapshots import download_model
from quantserve.errors import CheckpointError
from tests.support.checkpoints import save
from tests.support.hub import REPO, Hub, private_tls
from tests.support.threaded_ranks import plan_for

SHARD = "model-00002-of-00002.safetensors"


def write_model(folder, value):
    save(folder, {"value": value}, {name: torch.full((512, 512), value) for name in ("a", "b")}, shards=2)
    for name in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin", "modeling_custom.py"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.publish(write_model(tmp_path / "first", 1.0))
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def fetched(model=REPO, revision=None):
    checkpoint = open_checkpoint(model, revision)
    checkpoint.warnings += fetch_checkpoint(checkpoint)
    return checkpoint


def failure(model=REPO, revision=None):
    with pytest.raises(CheckpointError) as caught:
        fetched(model, revision)
    return caught.value.problems[0].code


def test_headers_are_read_by_range_and_nothing_is_stored(hub, tmp_path):
    checkpoint = open_checkpoint(REPO)
    assert (checkpoint.commit, checkpoint.config, set(checkpoint.tensors)) == (hub.head, {"value": 1.0}, {"a", "b"})
    assert hub.bytes_sent < 150_000 and not (tmp_path / "cache").exists()
    assert checkpoint.fingerprint == fetched().fingerprint


@pytest.mark.parametrize("name", ["tiny/gptq-4bit", "tiny/bnb-nf4-double", "meta/qlora"])
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_plan_from_the_hub_equals_one_from_the_folder(hub, name, ignores_ranges):
    folder = Path(__file__).parents[1] / "fixtures" / name
    hub.publish(folder)
    hub.ignores_ranges = ignores_ranges
    remote, local = plan_for(REPO), plan_for(folder)
    assert (remote.problems, remote.checkpoint.tensors) == ([], local.checkpoint.tensors)
    assert name == "meta/qlora" or len(hub.requests) <= 7  # a zip has a header for each tensor


def test_only_what_is_needed_is_downloaded_and_only_once(hub, caplog):
    with caplog.at_level("INFO", "quantserve"):
        assert fetched().read("b").eq(1).all()
    assert f"Downloading {SHARD} (6 of 6, 1.0 MB)" in caplog.messages
    assert not [path for path in hub.requests if path.endswith((".bin", ".py"))]
    hub.requests.clear()
    assert (side_files(REPO) / "chat_template.jinja").exists()
    fetched()
    assert not [path for path in hub.requests if "/resolve/" in path]


def test_side_files_come_without_the_weights(hub):
    folder = side_files(REPO)
    assert folder.name == hub.head and (folder / "tokenizer.json").exists() and not (folder / SHARD).exists()
    hub.outage = 503
    assert side_files(REPO) == folder
    assert failure() == "hub_unreachable"


def test_a_cached_commit_starts_without_a_single_request(hub):
    commit = fetched().commit
    hub.requests.clear()
    assert fetched(REPO, commit).warnings == []
    assert side_files(REPO, commit).name == commit
    assert hub.requests == []


@pytest.mark.parametrize("outage", [503, 429, "hang up"])
def test_a_cached_branch_outlives_an_outage(hub, outage):
    hub.outage = outage
    assert failure() == "hub_unreachable"
    hub.outage = None
    fetched()
    hub.outage = outage
    checkpoint = fetched()
    assert checkpoint.read("b").eq(1).all() and [warning.code for warning in checkpoint.warnings] == ["using_cache"]


def test_offline_mode_uses_the_cache_or_says_why_it_cannot(hub, monkeypatch):
    fetched()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched().warnings == []
    assert (side_files(REPO) / "tokenizer.json").exists()
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set"):
        fetched("org/other")
    assert hub.requests == []


def test_a_mirrors_password_stays_out_of_messages(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("//", "//me:secret@"))
    hub.outage = 503
    with pytest.raises(CheckpointError, match=hub.url) as caught:
        open_checkpoint(REPO)
    assert "secret" not in str(caught.value)


def test_a_failed_update_leaves_the_cached_commit_in_place(hub, tmp_path):
    old = fetched().commit
    new = hub.publish(write_model(tmp_path / "second", 2.0))
    hub.refused_files = {SHARD}
    assert failure() == "hub_unreachable"
    side_files(REPO)
    hub.outage = 503
    assert fetched().commit == old
    assert failure(revision=new) == "hub_unreachable"
    hub.outage, hub.refused_files = None, set()
    assert fetched().read("b").eq(2).all()


def test_a_shard_that_the_hub_lacks_is_named_before_any_weight_is_fetched(hub):
    del hub.commits[hub.head][SHARD]
    with pytest.raises(CheckpointError, match=SHARD) as caught:
        fetched()
    assert [problem.code for problem in caught.value.problems] == ["missing_file"]
    assert hub.bytes_sent < 150_000


@pytest.mark.parametrize(
    ("model", "revision", "token", "code"),
    [
        ("org/other", None, None, "model_not_found"),
        ("org/other", None, "accepted", "model_not_found"),
        ("org/a--b", None, None, "model_not_found"),
        (REPO, "v9", None, "revision_not_found"),
        (REPO, "../x", None, "revision_not_found"),
        (REPO, None, None, "hub_token_missing"),
        (REPO, None, "expired", "hub_token_missing"),
        (REPO, None, "stranger", "hub_licence_not_accepted"),
        (REPO, None, "fine-grained", "hub_access_denied"),
    ],
)
def test_refusals_are_told_apart(hub, model, revision, token, code, monkeypatch):
    hub.gated = True
    monkeypatch.setenv("HF_TOKEN", token or "")
    assert failure(model, revision) == code
    monkeypatch.setenv("HF_TOKEN", "accepted")
    assert fetched().problems == []


def test_a_refusal_quotes_the_hub_and_is_not_tried_again(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "fine-grained")
    with pytest.raises(CheckpointError, match="enable access to public gated repositories"):
        open_checkpoint(REPO)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("answer", [(429,), (503,), "cut"])
def test_every_request_may_fail_once(hub, monkeypatch, answer):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client has waits of its own
    hub.first_answer = answer
    assert fetched().read("b").eq(1).all()


def test_the_wait_that_the_hub_asks_for_is_kept_within_a_minute(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    for seconds in ("7", "9999"):
        hub.first_answer, hub.seen = (429, {"Retry-After": seconds}), set()
        open_checkpoint(REPO)
    assert set(waits) == {7, 60}


def test_what_a_killed_download_left_is_removed_and_is_no_room(hub, tmp_path, monkeypatch):
    side_files(REPO)
    blobs, locks = tmp_path / "cache/models--org--model/blobs", tmp_path / "cache/.locks/models--org--model"
    (blobs / "killed.0a1b.incomplete").write_bytes(bytes(3_000_000))
    (blobs / "of-an-older-commit").write_bytes(bytes(3_000_000))
    (blobs / "live.0a1b.incomplete").write_bytes(b"so far")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_500_000))
    with FileLock(locks / "live.lock"):
        assert failure() == "disk_full"
    assert [path.name for path in blobs.glob("*.incomplete")] == ["live.0a1b.incomplete"]


def test_pickles_are_fetched_only_where_there_are_no_safetensors(hub, tmp_path):
    hf_hub_download(REPO, "pytorch_model.bin")  # another program's choice
    assert fetched().read("b").eq(1).all()
    (folder := tmp_path / "pickled").mkdir()
    (folder / "config.json").write_text("{}")
    torch.save({"b": torch.full((4,), 2.0)}, folder / "pytorch_model-00001-of-00001.bin")
    (folder / "pytorch_model.bin.index.json").write_text('{"weight_map": {"b": "pytorch_model-00001-of-00001.bin"}}')
    hub.publish(folder)
    assert fetched().read("b").eq(2).all()


def test_a_full_disk_is_seen_beforehand(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_500_000))
    assert failure() == "disk_full"
    assert hub.bytes_sent < 150_000


def test_a_disk_that_fills_meanwhile_is_told_from_an_outage(hub, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_download, "http_get", fail)
    assert failure() == "disk_full"


def test_a_cache_that_cannot_be_written_is_told_from_an_outage(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert failure() == "cache_not_writable"


def fetch_in_a_new_process(tmp_path, **variables):
    """Mirrors, proxies and CAs are set in the environment, which the client reads once."""
    script = f"from quantserve.checkpoint import *; fetch_checkpoint(open_checkpoint({REPO!r}))"
    environment = {"HF_HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_a_mirror_with_a_private_ca(tmp_path):
    tls, certificate = private_tls(tmp_path)
    with Hub(tls) as mirror:
        mirror.publish(write_model(tmp_path / "model", 1.0))
        assert "point SSL_CERT_FILE" in fetch_in_a_new_process(tmp_path, HF_ENDPOINT=mirror.url).stderr
        assert fetch_in_a_new_process(tmp_path, HF_ENDPOINT=mirror.url, SSL_CERT_FILE=str(certificate)).returncode == 0


def test_every_request_goes_through_the_proxy(tmp_path):
    with Hub() as origin, Hub() as proxy:
        proxy.publish(write_model(tmp_path / "model", 1.0))
        assert fetch_in_a_new_process(tmp_path, HF_ENDPOINT=origin.url, HTTP_PROXY=proxy.url).returncode == 0
    assert origin.requests == [] and all(path.startswith(origin.url) for path in proxy.requests)


TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def fill_the_cache_as_another_program_does(hub):
    """With the top-level files that a load needs, and no record of the others."""
    for name in hub.commits[hub.head]:
        if "/" not in name and not name.endswith((".py", ".bin")):
            hf_hub_download(REPO, name)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("cached_before", [False, True])
def test_further_chat_templates_are_downloaded(hub, pinned, cached_before):
    hub.commits[hub.head][TOOL_TEMPLATE] = b"with tools"
    if cached_before:
        fill_the_cache_as_another_program_does(hub)
    revision = hub.head if pinned else None
    fetched(REPO, revision)
    hub.outage = 503
    assert (side_files(REPO, revision) / TOOL_TEMPLATE).read_text() == "with tools"


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("offline", [False, True])
def test_a_cache_without_a_listing_opens_without_the_hub(hub, monkeypatch, pinned, offline):
    hub.commits[hub.head][TOOL_TEMPLATE] = b"with tools"
    fill_the_cache_as_another_program_does(hub)
    hub.outage = 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    revision = hub.head if pinned else None
    checkpoint = fetched(REPO, revision)
    assert checkpoint.problems == [] and checkpoint.read("b").eq(1).all()
    assert (side_files(REPO, revision) / "tokenizer.json").exists()


def test_a_cache_without_a_listing_does_not_hide_an_adapter(hub, monkeypatch):
    hub.commits[hub.head]["adapter_config.json"] = b"{}"
    fill_the_cache_as_another_program_does(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    [problem] = open_checkpoint(REPO).problems
    assert problem.code == "unmerged_adapter" and "start once with the hub" in problem.message


@pytest.mark.parametrize("is_leftover", [False, True])
@pytest.mark.parametrize(
    ("settings_file", "settings", "unused_file", "code"),
    [
        ("adapter_config.json", b"{}", "adapter_model.safetensors", "unmerged_adapter"),
        ("config.json", b'{"auto_map": {"AutoModelForCausalLM": "own.Model"}}', "own.py", "custom_code"),
    ],
)
def test_files_that_stay_on_the_hub_count_in_the_cache_too(
    hub, monkeypatch, settings_file, settings, unused_file, code, is_leftover
):
    hub.commits[hub.head][settings_file] = settings
    if not is_leftover:
        hub.commits[hub.head][unused_file] = b"anything"

    def codes():
        return [problem.code for problem in open_checkpoint(REPO).problems]

    expected = [] if is_leftover else [code]
    assert codes() == expected
    download_model(hub_source(REPO), None, hub.head)
    assert codes() == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert codes() == expected
